"""A real `haloband serve`, as its own process on a free loopback port."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import psutil

import haloband as hb

TOKEN = "a-token-for-tests"
COMMAND = [sys.executable, "-m", "haloband.cli"]
PATIENCE = 120
"""Seconds before a wait fails. No test should come near it, even on a loaded machine."""
BLUR = [{"op": "gaussian", "sigma": 2}]
KERNEL = np.random.default_rng(0).random((5, 5)) / 250 + np.pad([[0.95]], 2)
HEAVY = [{"op": "correlate", "kernel": KERNEL.tolist()}] * 24


def until(condition, pause=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(pause)
    return value


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def blank(path, shape, dtype="uint8"):
    """An image of zeros that takes no room on the disk."""
    np.lib.format.open_memmap(path, "w+", dtype, shape)
    return path


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def problem(response, status):
    """The detail of a problem document with this status."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert (document["type"], document["status"]) == ("about:blank", status)
    assert document["title"]
    assert "\n" not in document["detail"]
    return document["detail"]


class Served:
    def __init__(self, folder, *arguments, rooted=True, environment=None):
        self.folder = Path(folder)
        self.state, self.root = self.folder / "state", self.folder / "data"
        self.root.mkdir(exist_ok=True)
        self.arguments = [*arguments, "--state-dir", self.state]
        self.arguments += ["--data-root", self.root] * rooted
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
        self.environment |= {"HALOBAND_TOKEN": TOKEN, **(environment or {})}
        self.log_file, self.port, self.http = self.folder / "log", 0, None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()
        self.http.close()

    def start(self, ready=True):
        """After the first time, on the same port."""
        starts = len(self.events("listening"))
        command = [*COMMAND, "serve", "--port", str(self.port), *map(str, self.arguments)]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.environment)
        until(lambda: len(self.events("listening")) > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_file.read_text()
        self.url = self.events("listening")[-1]["url"]
        self.port = httpx.URL(self.url).port
        if self.http:
            self.http.close()
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {TOKEN}"},
            timeout=PATIENCE,
            trust_env=False,
        )
        until(lambda: self.http.get("/readyz" if ready else "/healthz").is_success, 0.05)
        return self

    def family(self):
        """The service, its driver, and Ray's processes."""
        service = psutil.Process(self.process.pid)
        return [service, *service.children(recursive=True)]

    def kill(self, number=signal.SIGKILL):
        """Signals the service alone, and returns once all that it started has gone by itself."""
        if self.process.poll() is None:
            family = self.family()
            self.process.send_signal(number)
            try:
                self.process.wait(PATIENCE)
                until(lambda: not any(map(alive, family)))
            finally:
                for process in filter(alive, family):
                    process.kill()
        return self.process.returncode

    def events(self, name=None):
        text = self.log_file.read_text() if self.log_file.exists() else ""
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if name in (None, line["event"])]

    def client(self, **settings):
        return hb.Client(self.url, TOKEN, **settings)

    def upload(self, content, name="image.npy"):
        if isinstance(content, np.ndarray):
            content = npy(content)
        elif isinstance(content, Path):
            content, name = content.read_bytes(), content.name
        response = self.http.post("/v1/files", params={"name": name}, content=content)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def post(self, source, steps=BLUR, key=None, **fields):
        body = {"source": str(source), "steps": steps, **fields}
        return self.http.post(
            "/v1/jobs", json=body, headers={"Idempotency-Key": key} if key else {}
        )

    def submit(self, source, steps=BLUR, key=None, **fields):
        response = self.post(source, steps, key, **fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def submit_endless(self, **fields):
        """A job of minutes, for a test to stop."""
        if not (self.root / "endless.npy").exists():
            blank(self.root / "endless.npy", (8_000_000, 4096))
        fields = {"format": "tiff", "options": {"workers": 2}} | fields
        return self.submit("endless.npy", HEAVY, **fields)

    def status(self, job):
        return self.http.get(f"/v1/jobs/{job}").json()

    def under_way(self, job):
        until(lambda: (status := self.status(job))["progress"] or status["finished"])
        assert self.status(job)["state"] == "running", self.status(job)
        return job

    def wait(self, job, state="succeeded"):
        until(lambda: self.status(job)["finished"])
        status = self.status(job)
        assert status["state"] == state, status
        return status

    def result(self, job):
        self.wait(job)
        response = self.http.get(f"/v1/jobs/{job}/result")
        assert response.status_code == 200, response.text
        return io.BytesIO(response.content)
