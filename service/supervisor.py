"""Keeping a driver alive: the process that holds Ray and runs jobs.

Ray ends a process whose cluster has gone, and jobs compete for its interpreter, so it is not the
process that answers HTTP. The two exchange JSON, a message a line, over a socket pair.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
from typing import Any, Protocol

import psutil

from haloband.service import metrics
from haloband.service.logs import log, logger
from haloband.service.settings import Settings
from haloband.workers.cores import usable_cores

Message = dict[str, Any]

START_SECONDS = 180
SILENCE_SECONDS = 20
"""A driver reports twice a second. After this long without a word, it is replaced."""
STOP_SECONDS = 5
LONGEST_PAUSE = 10
LONGEST_LINE = 16 << 20


class Listener(Protocol):
    def driver_ready(self) -> None: ...

    def driver_said(self, message: Message) -> None: ...

    def driver_lost(self) -> None: ...


class Supervisor:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings, self._listener = settings, listener
        self._writer: asyncio.StreamWriter | None = None
        self.capacity = usable_cores()
        """Of the cluster, when last heard from."""
        self.gpus: int | None = None
        """Likewise, but only of a cluster that was joined."""

    @property
    def ready(self) -> bool:
        return self._writer is not None

    def send(self, action: str, job: str) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(json.dumps({"action": action, "job": job}).encode() + b"\n")

    async def run(self) -> None:
        """Until cancelled."""
        pause = 0.1
        while True:
            try:
                served = await self._run_driver()
            except Exception:
                served = False
                logger.exception("driver failed")
            metrics.RESTARTS.inc()
            self._listener.driver_lost()
            pause = 0.1 if served else min(4 * pause, LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _run_driver(self) -> bool:
        """Returns when the driver has gone, with whether it was ever ready."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=LONGEST_LINE)
        with contextlib.closing(writer):
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "haloband.service.driver", str(theirs.fileno())),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    limit=LONGEST_LINE,
                    pass_fds=[theirs.fileno()],
                    cwd=self._settings.state_dir,
                    env={k: v for k, v in os.environ.items() if k != "HALOBAND_TOKEN"},
                    # Ctrl-C in a terminal must reach the service alone, which then stops this.
                    start_new_session=True,
                )
            assert process.stdout
            relay = asyncio.create_task(_relay(process.stdout))
            try:
                writer.write(self._settings.model_dump_json().encode() + b"\n")
                await self._listen(reader, writer)
                log("driver lost", logging.WARNING)
                return self.ready
            except asyncio.CancelledError:
                writer.close()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), STOP_SECONDS)
                raise
            finally:
                self._writer = None
                metrics.CLUSTER_READY.set(0)
                _kill_session(process.pid)
                await process.wait()
                await asyncio.wait([relay], timeout=1)
                relay.cancel()

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(TimeoutError, ConnectionError, asyncio.IncompleteReadError):
            while True:
                async with asyncio.timeout(SILENCE_SECONDS if self.ready else START_SECONDS):
                    message = json.loads(await reader.readuntil())
                if message["event"] != "alive":
                    self._listener.driver_said(message)
                    continue
                self.capacity, self.gpus = message["capacity"], message["gpus"]
                if not self.ready:
                    self._writer = writer
                    metrics.CLUSTER_READY.set(1)
                    log("ready", workers=self.capacity, driver=message["pid"])
                    self._listener.driver_ready()


async def _relay(output: asyncio.StreamReader) -> None:
    async for line in output:
        if text := line.decode(errors="replace").rstrip():
            log("driver output", logging.WARNING, text=text)


def _kill_session(leader: int) -> None:
    """Ends the driver and all that it started. Some of Ray would linger for a minute."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
