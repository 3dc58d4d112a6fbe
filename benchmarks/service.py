"""The service on loopback, warm, beside a bare FastAPI server that only moves the same bytes.

python -m benchmarks.service [run] [queued] [shapes] [status] [cancel] [transfer] [--gib 4]
"""

import argparse
import asyncio
import contextlib
import functools
import http.client
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

import numpy as np
import onnx
import psutil
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse

import haloband as hb
from tests.models import Net
from tests.service.running import BLUR, TOKEN, Served, blank, npy, until

IMAGE = np.random.default_rng(0).random((512, 512), "float32")
MIB = 1 << 20
SHAPES = {
    "tiny": ((61, 67), "uint8", "YX", ".png"),
    "photograph": ((1511, 2003, 3), "uint8", "YXC", ".jpg"),
    "usual": ((2003, 2011), "uint16", "YX", ".tif"),
    "ten times usual": ((6337, 6343), "uint16", "YX", ".tif"),
    "very wide": ((37, 200_003), "float32", "YX", ".npy"),
    "very tall": ((200_003, 37), "float32", "YX", ".npy"),
    "one row": ((1, 1_000_003), "float32", "YX", ".npy"),
    "97 channels": ((251, 257, 97), "uint16", "YXC", ".npy"),
    "2,003 frames": ((2003, 31, 37), "uint8", "NYX", ".npy"),
    "network": ((251, 257), "float32", "YX", ".npy"),
}
"""The shape, type, axes and suffix of a source. Its result has the same."""


def serve_bare(descriptor, folder):
    app, path = FastAPI(), Path(folder) / "bare"

    @app.post("/echo")
    async def echo(request: Request):
        return Response(await request.body())

    @app.post("/upload")
    async def upload(request: Request, synced: bool):
        with path.open("wb") as file:
            async for piece in request.stream():
                file.write(piece)
            if synced:
                await asyncio.to_thread(os.fsync, file.fileno())

    @app.get("/download")
    async def download():
        response = FileResponse(path)
        response.chunk_size = MIB
        return response

    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


@contextlib.contextmanager
def bare_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start = "import sys; from benchmarks.service import serve_bare; serve_bare(*sys.argv[1:])"
        command = [sys.executable, "-c", start, str(listener.fileno()), folder]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield Caller(listener.getsockname()[1])
            finally:
                process.kill()


class Caller(http.client.HTTPConnection):
    """A client that costs little, so that the server is what is timed."""

    def __init__(self, port):
        super().__init__("127.0.0.1", port)

    def begin(self, method, path, body=None, **headers):
        self.request(method, path, body, {"Authorization": f"Bearer {TOKEN}", **headers})
        response = self.getresponse()
        if response.status >= 300:
            raise SystemExit(f"{path}: {response.read()}")
        return response

    def call(self, method, path, body=None, **headers):
        return self.begin(method, path, body, **headers).read()

    def drain(self, path):
        response, buffer, size = self.begin("GET", path), bytearray(MIB), 0
        while count := response.readinto(buffer):
            size += count
        return size


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(seconds):
    middle, high, most = 1e3 * np.percentile(seconds, [50, 99, 100])
    return f"median {middle:.2f} ms, p99 {high:.2f} ms, most {most:.2f} ms"


def run(service, ours, bare, _):
    body, path = npy(IMAGE), "/v1/run?name=in.npy&step=gaussian:sigma=2"
    np.testing.assert_array_equal(
        np.load(io.BytesIO(ours.call("POST", path, body))), hb.Pipeline(BLUR)(IMAGE)
    )
    works = (lambda: ours.call("POST", path, body), lambda: bare.call("POST", "/echo", body))
    mine, echo = np.array([[timed(work) for work in works] for _ in range(550)])[50:].T
    print(f"/v1/run: {spread(mine)}; echo: {spread(echo)}")
    print(f"/v1/run adds {1e3 * (median(mine) - median(echo)):.2f} ms")


def finished(ours, body):
    job = json.loads(ours.call("POST", "/v1/jobs", body))["id"]
    if b'"succeeded"' not in ours.call("GET", f"/v1/jobs/{job}/events"):
        raise SystemExit("a job failed")
    return job


def queued(service, ours, bare, _):
    body = json.dumps({"source": service.upload(IMAGE), "steps": BLUR})
    job = functools.partial(finished, ours, body)
    print(f"submission to succeeded: {spread([timed(job) for _ in range(320)][20:])}")
    large = service.under_way(service.submit_endless())
    print(f"the same beside a large job: {spread([timed(job) for _ in range(35)][5:])}")
    ours.call("DELETE", f"/v1/jobs/{large}")


def shapes(service, ours, bare, _):
    """The same job through each interface. `echo` only moves the source there and back."""
    net = Net(1, 1, "h", "w")
    x = net.Relu(net.conv("x", 1, 48))
    for _ in range(5):
        x = net.Relu(net.conv(x, 48, 48))
    onnx.save(net.model(net.conv(x, 48, 1)), service.root / "net.onnx")
    print(f"{'median ms':16}", *(f"{name:>11}" for name in INTERFACES))
    with service.client() as client:
        for name, case in SHAPES.items():
            step = (
                f"onnx:model={service.root / 'net.onnx'}"
                if name == "network"
                else "unsharp:sigma=2"
            )
            seconds = through_each(service, ours, bare, client, step, *case)
            print(f"{name:16}", *(f"{1e3 * each:11.1f}" for each in seconds), flush=True)


INTERFACES = ("echo", "hb.run", "/v1/run", "queued", "Client.run", "preview")


def through_each(service, ours, bare, client, step, shape, dtype, axes, suffix):
    source, target = service.folder / f"in{suffix}", service.folder / f"out{suffix}"
    noise = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    np.save(service.folder / "noise.npy", noise)
    options = {"axes": axes, "dtype": "same", "format": {".jpg": "jpeg"}.get(suffix)}
    options = {name: value for name, value in options.items() if value}
    hb.run(service.folder / "noise.npy", source, BLUR, overwrite=True, **options)
    content, query = source.read_bytes(), urlencode(options | {"step": step})
    body = json.dumps({"source": service.upload(source), "steps": [step], "options": options})
    jobs = []
    works = [
        lambda: bare.call("POST", "/echo", content),
        lambda: hb.run(source, target, [step], overwrite=True, **options),
        lambda: ours.call("POST", f"/v1/run?{query}", content),
        lambda: jobs.append(finished(ours, body)),
        lambda: client.run(source, target, [step], overwrite=True, **options),
        lambda: ours.call("GET", f"/v1/jobs/{jobs[-1]}/preview"),
    ]
    turns = 3 if noise.size > 5e6 else 7
    return np.median([[timed(work) for work in works] for _ in range(1 + turns)][1:], axis=0)


def status(service, ours, bare, _):
    job, seconds = service.under_way(service.submit_endless(options={})), []
    psutil.cpu_percent()
    for _ in range(1000):
        seconds.append(timed(lambda: ours.call("GET", f"/v1/jobs/{job}")))
        time.sleep(0.003)
    print(f"status, with the cores {psutil.cpu_percent():.0f}% busy: {spread(seconds)}")
    ours.call("DELETE", f"/v1/jobs/{job}")


def cancel(service, ours, bare, _):
    seconds = []
    for _ in range(3):
        job = service.under_way(service.submit_endless())
        start = time.perf_counter()
        ours.call("POST", f"/v1/jobs/{job}/cancel")
        until(lambda job=job: not (service.state / "held" / job).exists())
        seconds.append(time.perf_counter() - start)
    print(f"from cancel until the workers have stopped and all is removed: {spread(seconds)}")


def transfer(service, ours, bare, gib):
    """One large file at a time is on the disk, and each timing starts with nothing to flush."""
    size, process = int(gib * (1 << 30)), service.family()[0]
    piece, length = np.random.default_rng(0).bytes(MIB), {"Content-Length": str(size)}
    idle = process.memory_info().rss

    def rate(work):
        os.sync()
        return size / MIB / timed(work)

    def send(caller, path):
        return caller.call("POST", path, (piece for _ in range(size // MIB)), **length)

    theirs = {}
    for synced in (False, True):
        (service.folder / "bare").unlink(missing_ok=True)
        theirs[synced] = rate(lambda synced=synced: send(bare, f"/upload?synced={synced}"))
    bare.drain("/download")
    their_download = rate(lambda: bare.drain("/download"))
    (service.folder / "bare").unlink()

    answers = []
    upload = rate(lambda: answers.append(send(ours, "/v1/files")))
    ours.call("DELETE", f"/v1/files/{json.loads(answers[0])['id']}")
    blank(service.root / "large.npy", (size // 16384, 16384))
    client = service.client()
    client_upload = rate(lambda: answers.append(client.upload(service.root / "large.npy")))
    ours.call("DELETE", f"/v1/files/{answers[1]}")
    service.wait(job := service.submit("large.npy", ["scale:offset=7"], options={"dtype": "same"}))
    first = rate(lambda: ours.drain(f"/v1/jobs/{job}/result"))
    download = rate(lambda: ours.drain(f"/v1/jobs/{job}/result"))
    client_download = rate(lambda: client.job(job).download(service.folder / "fetched"))
    (service.folder / "fetched").unlink()
    ours.call("DELETE", f"/v1/jobs/{job}")

    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(
        f"upload of {gib:g} GiB, synced: {upload:.0f} MiB/s; "
        f"{upload / theirs[False]:.0%} of bare ({theirs[False]:.0f} MiB/s), "
        f"{upload / theirs[True]:.0%} of bare with a sync ({theirs[True]:.0f} MiB/s)\n"
        f"download: {download:.0f} MiB/s; {download / their_download:.0%} of bare "
        f"({their_download:.0f} MiB/s); from a cold disk {first:.0f} MiB/s\n"
        f"by hb.Client: upload {client_upload:.0f} MiB/s, "
        f"download to a synced file {client_download:.0f} MiB/s\n"
        f"extra memory at the peak: {(1024 * int(peak) - idle) / MIB:.0f} MiB"
    )


CASES = {case.__name__: case for case in (transfer, run, queued, shapes, status, cancel)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--gib", type=float, default=4)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        bare_server(folder) as bare,
        Served(folder) as service,
    ):
        for name in arguments.cases or CASES:
            CASES[name](service, Caller(service.port), bare, arguments.gib)


if __name__ == "__main__":
    main()
