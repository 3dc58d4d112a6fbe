"""`hb.Client` and `haloband run --server`."""

import contextlib
import inspect
import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import threading

import numpy as np
import onnx
import pytest
import tifffile
import zarr
from onnx import helper, numpy_helper
from PIL import Image

import haloband as hb
from tests.service.running import BLUR, COMMAND, HEAVY, PATIENCE, TOKEN, problem
from tests.workers.formats import helpers
from tests.workers.formats.helpers import SAMPLES, names_in, noise
from tests.workers.formats.test_datasets import assert_is_blurred_rain, write_dataset

ARRAY = noise((300, 200), "uint16")
BLURRED = hb.Pipeline(BLUR)


@pytest.fixture
def client(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", ARRAY)
    with service.client() as client:
        yield client


def uploads(service):
    return set((service.state / "held").glob("file-*"))


def test_it_takes_the_options_of_a_local_run():
    local = [*inspect.signature(hb.run).parameters]
    remote = [*inspect.signature(hb.Client.run).parameters][1:]
    assert remote == [name for name in local if name not in ("cluster", "scratch")]
    submit = [*inspect.signature(hb.Client.submit).parameters][1:]
    assert {*submit, "progress"} == set(remote)


def test_a_run_is_like_a_local_one(service, client, tmp_path):
    np.save("in.npy", ARRAY.astype("float32"))
    np.savetxt("kernel.txt", [[1, 2], [3, 4]])
    steps = [
        "gaussian:sigma=[1,2],mode=constant,cval=NaN",
        {"op": "correlate", "kernel": "kernel.txt", "origin": (0, -1)},
        {"op": "conv2d", "weight": noise((2, 1, 3, 3), "float32"), "bias": [1, 2], "padding": 1},
    ]
    options = {"nodata": float("nan"), "memory": "64MiB", "region": np.s_[5:250, :], "bands": 3}
    before, seen = uploads(service), []
    hb.run("in.npy", "local.npy", steps, **options)
    for pipeline in (steps, hb.Pipeline(steps)):
        report = client.run(
            tmp_path / "in.npy",
            "out.npy",
            pipeline,
            overwrite=True,
            progress=seen.append,
            **options,
        )
        np.testing.assert_array_equal(np.load("out.npy"), np.load("local.npy"))
        assert (report.shape, report.bands) == ((2, 245, 200), 3)
        assert seen == sorted(seen)
        assert seen.pop() == 1
        seen.clear()
    assert names_in(tmp_path) == ["in.npy", "kernel.txt", "local.npy", "out.npy"]
    assert uploads(service) == before


def test_zarr_goes_up_and_comes_down_as_a_folder(client):
    zarr.create_array("in.zarr", data=ARRAY, chunks=(64, 64))
    for _ in range(2):
        client.run("in.zarr", "out.zarr", BLUR, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array("out.zarr")[...], BLURRED(ARRAY))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.fits.fz", {"dtype": "same"}),
        ("out.ome.zarr", {"format": "zarr2"}),
        ("OUT.TIFF", {"format": "tif"}),
        ("out.dat", {"format": "npy"}),
    ],
)
def test_a_targets_name_means_what_it_does_here(client, tmp_path, name, options):
    def contents(folder):
        files = [path for path in (tmp_path / folder).rglob("*") if path.is_file()]
        return {path.relative_to(tmp_path / folder): path.read_bytes() for path in files}

    for folder, run in (("local", hb.run), ("remote", client.run)):
        (tmp_path / folder).mkdir()
        run("in.npy", f"{folder}/{name}", BLUR, workers=1, **options)
    assert contents("remote") == contents("local") != {}


def test_a_store_goes_up_with_all_that_its_links_lead_to(client, tmp_path):
    zarr.create_array("in.zarr", data=ARRAY, chunks=(64, 64))
    (tmp_path / "in.zarr/c/1").rename(tmp_path / "row")
    (tmp_path / "in.zarr/c/1").symlink_to(tmp_path / "row")
    client.run("in.zarr", "out.npy", BLUR)
    np.testing.assert_array_equal(np.load("out.npy"), BLURRED(ARRAY))
    (tmp_path / "row").rename(tmp_path / "gone")
    with pytest.raises(hb.RefusedError, match="No such file"):
        client.upload("in.zarr")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_a_variable_goes_up_with_its_coordinates(client, version):
    write_dataset("in.zarr", version, "packed")
    client.run("in.zarr/rain", "out.tif", helpers.BLUR, nodata=-999 if version == 2 else None)
    assert_is_blurred_rain("out.tif")


def test_side_files_go_with_their_image(service, client, folder, tmp_path):
    Image.fromarray(ARRAY).save("in.png")
    tifffile.imwrite("in.png.msk", (ARRAY > 99) * np.uint8(255))
    (tmp_path / "in.pgw").write_text("2 0 0 -2 1 -1")
    (tmp_path / "in.png.aux.xml").write_text("<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    shutil.copy("in.png", folder / "held")
    (folder / "in.png").symlink_to("held")
    for name in ("in.png.msk", "in.pgw", "in.png.aux.xml"):
        shutil.copy(name, folder)
    hb.run("in.png", "local.tif", BLUR, dtype="same", workers=1)
    for source in ("in.png", f"server:{folder.name}/in.png"):
        job = client.submit(source, BLUR, dtype="same", workers=1)
        assert job.wait().format == "tiff"
        job.download("out.tif", overwrite=True)
        with helpers.gdal("local.tif") as local, helpers.gdal("out.tif") as made:
            assert made.profile == local.profile
            np.testing.assert_array_equal(made.read(), local.read())
            assert (made.crs.to_epsg(), made.res, made.nodata) == (32633, (2, 2), 65535)


def network(path):
    """A model whose weights are in a file beside it."""
    two = helper.make_node("Constant", [], ["two"], value=numpy_helper.from_array(np.float32(2)))
    layers = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        two,
        helper.make_node("Mul", ["c", "two"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, c, None, None])
        for n, c in (("x", 1), ("y", 2))
    )
    weights = [numpy_helper.from_array(noise((2, 1, 3, 3), "float32"), "w")]
    model = helper.make_model(
        helper.make_graph(layers, "g", [x], [y], weights),
        opset_imports=[helper.make_opsetid("", 13)],
    )
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_a_network_travels_with_its_external_weights(client, tmp_path):
    pipeline = hb.Pipeline.load(network(tmp_path / "net.onnx"))
    for steps in (pipeline, ["onnx:model=net.onnx"], ["net.onnx"]):
        client.run("in.npy", "out.npy", steps, overwrite=True)
        np.testing.assert_array_equal(np.load("out.npy"), pipeline(ARRAY))
        assert next(client.jobs()).steps == ["onnx"]


def test_a_real_network_gives_the_local_bits(client):
    if not (model := SAMPLES.parent / "models" / "espcn_x3.onnx").exists():
        pytest.skip("the sample models are not beside the checkout")
    pipeline = hb.Pipeline.load(model)
    client.run("in.npy", "out.npy", pipeline)
    np.testing.assert_array_equal(np.load("out.npy"), pipeline(ARRAY))


def test_a_model_cannot_read_weights_from_outside(service, folder, tmp_path):
    source, model = service.upload(ARRAY), network(folder / "net.onnx")
    service.wait(service.submit(source, [{"op": "onnx", "model": str(model)}]))
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    (folder / "weights.bin").symlink_to(tmp_path / "weights.bin")
    problem(service.post(source, [{"op": "onnx", "model": str(model)}]), 422)
    proto = onnx.load(model, load_external_data=False)
    for location in (tmp_path / "weights.bin", f"../{source}/data.npy"):
        proto.graph.initializer[0].external_data[0].value = str(location)
        uploaded = service.upload(proto.SerializeToString(), "net.onnx")
        detail = problem(service.post(source, [{"op": "onnx", "model": uploaded}]), 422)
        assert detail.startswith("net.onnx")


def test_paths_on_the_server_and_jobs_to_come_back_to(service, client, folder):
    np.save(folder / "in.npy", ARRAY)
    client.run(f"server:{folder.name}/in.npy", f"server:{folder.name}/out.tif", BLUR)
    np.testing.assert_array_equal(tifffile.imread(folder / "out.tif"), BLURRED(ARRAY))
    job = client.job(client.submit(client.upload("in.npy"), BLUR).id)
    assert job.wait().shape == ARRAY.shape
    assert next(client.jobs()).id == job.id
    assert len([*client.jobs()]) == len(service.http.get("/v1/jobs?limit=500").json()["jobs"])
    job.download("out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), BLURRED(ARRAY))
    job.delete()
    with pytest.raises(hb.RefusedError, match="no such job"):
        job.status()


def test_waiting_ends_with_a_timeout_or_a_cancellation(service, client):
    job = client.job(service.submit_endless())
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.3)
    job.cancel()
    with pytest.raises(hb.CancelledError):
        job.wait()


def test_a_progress_function_that_raises_stops_the_job(service, client):
    def progress(done):
        raise ZeroDivisionError

    service.http.delete(f"/v1/jobs/{service.submit_endless()}")
    with pytest.raises(ZeroDivisionError):
        client.run("server:endless.npy", "out.tif", HEAVY, progress=progress)
    assert next(client.jobs()).state == "cancelled"


def test_refusals_change_nothing(service, client, tmp_path):
    before = uploads(service)
    for arguments, cause in [
        (("in.npy", "in.npy", BLUR), "exists"),
        (("absent.npy", "out.npy", BLUR), "cannot read 'absent.npy'"),
        ((".", "out.npy", BLUR), "not a Zarr store"),
        (("in.npy", "out.png", ["sobel"]), "scale"),
        (("in.npy", "out.gif", BLUR), "cannot tell a format"),
    ]:
        with pytest.raises(hb.RefusedError, match=cause):
            client.run(*arguments)
    with hb.Client(service.url, "wrong") as other, pytest.raises(hb.RefusedError, match="token"):
        other.run("in.npy", "out.npy", BLUR)
    with pytest.raises(hb.RefusedError, match="URL"):
        hb.Client("127.0.0.1:8000", TOKEN)
    assert names_in(tmp_path) == ["in.npy"]
    assert uploads(service) == before


class Cutter(socketserver.ThreadingTCPServer):
    """A proxy that breaks connections once each, at the points that `cuts` names."""

    daemon_threads = True

    def __init__(self, port, cuts):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.cuts, self.requests = port, cuts, []

    def finish_request(self, near, _):
        with socket.create_connection(("127.0.0.1", self.port)) as far:
            threading.Thread(target=self.pump, args=(far, near), daemon=True).start()
            self.pump(near, far)

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.requests += [data] * data.startswith((b"GET /", b"POST /"))
                if cut := next((cut for cut in self.cuts if cut in data), None):
                    self.cuts.remove(cut)
                    sink.sendall(data[: data.index(cut)])
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_a_connection_may_break_at_any_stage(service, client):
    expected, jobs = BLURRED(ARRAY), len([*client.jobs()])
    middles = [row.tobytes()[:16] for row in (*ARRAY[100:104], *expected[200:204])]
    cuts = [*middles, b"HTTP/1.1 202", b"data: {"]
    with Cutter(service.port, cuts) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            with hb.Client(f"http://127.0.0.1:{proxy.server_address[1]}", TOKEN) as flaky:
                flaky.run("in.npy", "out.npy", BLUR)
        finally:
            proxy.shutdown()
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    assert sum(request.startswith(b"POST /v1/files") for request in proxy.requests) > 1
    assert sum(request.startswith(b"POST /v1/jobs ") for request in proxy.requests) == 2
    assert any(b"\r\nRange: bytes=" in request for request in proxy.requests)
    assert len([*client.jobs()]) == jobs + 1


def test_it_gives_up_on_a_port_that_does_not_answer():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            hb.Client(f"http://127.0.0.1:{closed.getsockname()[1]}", TOKEN, patience=0.2) as client,
            pytest.raises(hb.JobError, match="gave up"),
        ):
            client.job("any").status()


def command(service, *arguments):
    return subprocess.Popen(
        [*COMMAND, "run", *arguments, "--server", service.url],
        env=os.environ | {"HALOBAND_TOKEN": TOKEN},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_command_line(service, client):
    arguments = ["in.npy", "out.tif", "gaussian:sigma=2", "--bands=2", "--json"]
    out, progress = (process := command(service, *arguments)).communicate()
    assert (process.returncode, json.loads(out)["bands"]) == (0, 2)
    assert "100%" in progress
    np.testing.assert_array_equal(tifffile.imread("out.tif"), BLURRED(ARRAY))
    _, error = (process := command(service, *arguments, "--cluster=local")).communicate()
    assert (process.returncode, error.count("\n")) == (2, 1)


def test_ctrl_c_cancels_the_job(service, client, tmp_path):
    # A shell's background job, as this suite may be, would pass on that it ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    service.http.delete(f"/v1/jobs/{service.submit_endless()}")
    (tmp_path / "steps.json").write_text(json.dumps({"steps": HEAVY}))
    with command(service, "server:endless.npy", "out.tif", "steps.json") as process:
        assert process.stderr.readline().endswith("20%\n")
        job = next(client.jobs())
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
    service.wait(job.id, "cancelled")
    assert names_in(tmp_path) == ["in.npy", "steps.json"]
