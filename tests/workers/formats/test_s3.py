"""Sources and targets on a real S3 server, on loopback and with made-up keys."""

import io
import itertools
import os
import threading

import boto3
import numpy as np
import pytest
import tifffile
import zarr
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

import haloband as hb
from haloband.workers.formats import s3
from tests.workers.formats.helpers import BLUR, COPY, names_in, noise

ARRAY = noise((300, 400), "uint16")
BUCKETS = (f"bucket{number}" for number in itertools.count())


class Unlogged(WSGIRequestHandler):
    def log(self, *_):
        pass


class Front:
    """moto's S3, behind a record of requests and a way to fail some."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.requests, self.fault = [], lambda environ: None

    def __call__(self, environ, start):
        self.requests.append(environ)
        if status := self.fault(environ):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start(status, [("Content-Length", "0")])
            return []
        return self.app(environ, start)


@pytest.fixture(scope="module")
def server():
    front = Front()
    listener = make_server("127.0.0.1", 0, front, threaded=True, request_handler=Unlogged)
    thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
    thread.start()
    front.url = f"http://127.0.0.1:{listener.server_port}"
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    front.client = boto3.client("s3", endpoint_url=front.url, region_name="us-east-1", **keys)
    yield front
    front.client.close()
    listener.shutdown()
    thread.join()
    listener.server_close()


class Bucket:
    def __init__(self, client):
        self.client, self.name = client, next(BUCKETS)
        client.create_bucket(Bucket=self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, path):
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                key = str(file.relative_to(path.parent))
                self.client.put_object(Bucket=self.name, Key=key, Body=file.read_bytes())
        return self / path.name

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        keys = [entry["Key"] for entry in listed]
        return {k: self.client.get_object(Bucket=self.name, Key=k)["Body"].read() for k in keys}

    def read(self, name, folder):
        for key, data in self.contents().items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(data)
        if name.endswith(".zarr"):
            return zarr.open_array(folder / name)[...]
        return (np.load if name.endswith(".npy") else tifffile.imread)(folder / name)


@pytest.fixture
def bucket(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    server.fault = lambda environ: None
    return Bucket(server.client)


def write(path, array):
    if path.suffix == ".zarr":
        zarr.create_array(path, data=array, chunks=(128, 256))
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array, tile=(64, 64), compression="zlib")
    else:
        np.save(path, array)
    return path


@pytest.mark.parametrize("suffix", [".npy", ".tif", ".zarr"])
def test_bucket_to_bucket(suffix, bucket, tmp_path):
    source, scratch = bucket.put(write(tmp_path / f"in{suffix}", ARRAY)), tmp_path / "scratch"
    scratch.mkdir()
    target = bucket / f"a b/out{suffix}"
    hb.run(source, target, COPY, scratch=scratch)
    with pytest.raises(hb.RefusedError, match="exists"):
        hb.run(source, target, BLUR)
    hb.run(source, target, BLUR, bands=5, overwrite=True, scratch=scratch)
    np.testing.assert_array_equal(bucket.read(f"a b/out{suffix}", tmp_path), BLUR(ARRAY))
    assert not [key for key in bucket.contents() if "haloband" in key]
    assert not names_in(scratch)


def test_a_pyramid_in_a_bucket(bucket, tmp_path):
    source = write(tmp_path / "in.npy", ARRAY)
    for target in (bucket / "out.zarr", tmp_path / "local.zarr"):
        hb.run(source, target, BLUR, pyramid=True)
    hb.run(bucket / "out.zarr", tmp_path / "out.npy", COPY, level=1)
    expected = zarr.open_array(tmp_path / "local.zarr/1")[...]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_a_large_file_travels_in_parts(bucket, server, tmp_path):
    array = noise((1700, 2000), "float32")
    hb.run(write(tmp_path / "in.npy", array), bucket / "big.npy", COPY)
    assert any("partNumber=3" in request["QUERY_STRING"] for request in server.requests)
    hb.run(bucket / "big.npy", tmp_path / "out.npy", BLUR)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), BLUR(array))


@pytest.mark.parametrize("suffix", [".npy", ".tif"])
def test_a_region_fetches_little(suffix, bucket, server, tmp_path):
    array = noise((3000, 2000), "uint16")
    source = bucket.put(write(tmp_path / f"in{suffix}", array))
    server.requests.clear()
    hb.run(source, tmp_path / "out.npy", BLUR, region="1000:1100,500:600")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), BLUR(array)[1000:1100, 500:600])
    ranges = [
        r["HTTP_RANGE"][6:].split("-") for r in server.requests if r["REQUEST_METHOD"] == "GET"
    ]
    assert len(ranges) < 20
    assert sum(int(stop) - int(start) for start, stop in ranges) < array.nbytes / 8


@pytest.mark.parametrize("suffix", [".tif", ".zarr"])
def test_failed_requests_are_tried_again(suffix, bucket, server, tmp_path):
    source = bucket.put(write(tmp_path / f"in{suffix}", ARRAY))
    count = itertools.count()
    server.fault = lambda environ: "503 Slow Down" if next(count) % 9 == 3 else None
    hb.run(source, bucket / f"out{suffix}", BLUR)
    server.fault = lambda environ: None
    assert next(count) > 4
    np.testing.assert_array_equal(bucket.read(f"out{suffix}", tmp_path), BLUR(ARRAY))


@pytest.mark.parametrize(
    ("name", "denied"),
    [("out.tif", "/out.tif"), ("out.zarr", "result/c/1"), ("out.zarr", "zarr/c/1")],
)
def test_a_failed_overwrite_leaves_the_old_target(name, denied, bucket, server, tmp_path):
    source = write(tmp_path / "in.npy", ARRAY)
    hb.run(source, bucket / name, COPY, chunks=256)
    before, refusals = bucket.contents(), ["403 Forbidden"]

    def fault(environ):
        aimed = environ["REQUEST_METHOD"] == "PUT" and denied in environ["PATH_INFO"]
        return refusals.pop() if aimed and refusals else None

    server.fault = fault
    with pytest.raises(hb.JobError, match="cannot write"):
        hb.run(source, bucket / name, BLUR, chunks=256, overwrite=True)
    assert bucket.contents() == before


def test_refusals(bucket, tmp_path):
    source = write(tmp_path / "in.npy", ARRAY)
    bucket.client.put_object(Bucket=bucket.name, Key="out.zarr/notes.txt", Body=io.BytesIO(b"x"))
    for given, target, cause in [
        (bucket / "absent.tif", tmp_path / "out.tif", "no such file"),
        (source, bucket / "out.zarr", "not just an array store"),
        (source, "s3://absent/out.tif", "cannot write"),
        (source, bucket / "../out.tif", "s3://bucket/key"),
    ]:
        with pytest.raises(hb.RefusedError, match=cause):
            hb.run(given, target, BLUR, overwrite=True)


def test_no_credentials_means_unsigned_requests(monkeypatch):
    """A client left to find its own would ask a metadata address. This one makes no request."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert s3.connect("bucket").config["skip_signature"] == "true"


@pytest.mark.parametrize("suffix", [".tif", ".zarr"])
def test_an_interrupted_job_resumes_on_actors_until_its_source_changes(
    suffix, bucket, tmp_path, embedded
):
    image = np.random.default_rng(0).random((256, 64), np.float32)
    blur, source, target = (
        hb.Pipeline(["gaussian:sigma=2"]),
        bucket / "in.npy",
        bucket / f"o{suffix}",
    )
    options = {"bands": 8, "chunks": 32, "scratch": tmp_path, "overwrite": True}

    def upload(array):
        np.save(file := io.BytesIO(), array)
        bucket.client.put_object(Bucket=bucket.name, Key="in.npy", Body=file.getvalue())

    def stop(done):
        if done >= 0.5:
            raise KeyboardInterrupt

    for later, kept in ((image, 128), (image + 1, 0)):
        upload(image)
        with pytest.raises(KeyboardInterrupt):
            hb.run(source, target, blur, workers=1, progress=stop, **options)
        upload(later)
        assert hb.run(source, target, blur, cluster=embedded, **options).rows_resumed == kept
        listing = bucket.client.list_objects_v2(Bucket=bucket.name)["Contents"]
        assert {entry["Key"].split("/")[0] for entry in listing} == {"in.npy", f"o{suffix}"}
        assert not any(tmp_path.iterdir())
        hb.run(target, tmp_path / "back.npy", [])
        assert np.array_equal(np.load(tmp_path / "back.npy"), blur(later))
        (tmp_path / "back.npy").unlink()


def test_side_files_in_a_bucket_that_may_not_be_listed(bucket, server, tmp_path):
    band = f'<PAMRasterBand band="1"><NoDataValue>{ARRAY[9, 9]}</NoDataValue></PAMRasterBand>'
    for name in ("in.tif.aux.xml", "out.tif.aux.xml"):
        (tmp_path / name).write_text(f"<PAMDataset>{band}</PAMDataset>")
        bucket.put(tmp_path / name)
    source = bucket.put(write(tmp_path / "in.tif", ARRAY))
    hb.run(source, bucket / "out.tif", COPY)
    keys = sorted(bucket.contents())
    assert keys == ["in.tif", "in.tif.aux.xml", "out.tif"]
    server.fault = lambda e: e["PATH_INFO"].rpartition("/")[2] not in keys and "403 Forbidden"
    hb.run(source, tmp_path / "out.npy", COPY)
    np.testing.assert_array_equal(np.isnan(np.load(tmp_path / "out.npy")), ARRAY[9, 9] == ARRAY)


@pytest.mark.parametrize("suffix", [".tif", ".zarr"])
def test_keys_with_marks_that_urls_escape(suffix, bucket, tmp_path):
    source = bucket.put(write(tmp_path / f"in 100% [é]#1+2{suffix}", ARRAY))
    for _ in range(2):
        hb.run(source, bucket / (name := f"out 100% [é]#1+2{suffix}"), BLUR, overwrite=True)
    assert {key.partition("/")[0] for key in bucket.contents()} == {source.rpartition("/")[2], name}
    np.testing.assert_array_equal(bucket.read(name, tmp_path), BLUR(ARRAY))
