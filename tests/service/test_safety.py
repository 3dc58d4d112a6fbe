"""What a default service refuses. Every path and server named here is the test's own."""

import contextlib
import socket
import stat
import subprocess

import httpx
import numpy as np
import psutil
import pytest
import tifffile
import zarr

from haloband.service.settings import Limits
from tests.service.running import BLUR, COMMAND, HEAVY, PATIENCE, TOKEN, problem, until
from tests.workers.formats.helpers import names_in, noise

ARRAY = noise((40, 30))


@pytest.fixture
def anonymous(service):
    with httpx.Client(base_url=service.url, trust_env=False, timeout=PATIENCE) as client:
        yield client


@contextlib.contextmanager
def begun(service, path, size, token=TOKEN):
    """A request whose body is announced and not sent."""
    with socket.create_connection(("127.0.0.1", service.port), PATIENCE) as connection:
        head = f"Host: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {size}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
        yield connection


def test_every_v1_route_needs_the_token(service, anonymous):
    paths = anonymous.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1")]
    assert len(routes) > 10
    wrong = ["Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é".encode()]
    for method, path in routes:
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            response = anonymous.request(method, path, params={"token": TOKEN}, headers=headers)
            problem(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"
    for path in ("/", "/docs", "/healthz", "/readyz", "/metrics", "/swagger/swagger-ui.css"):
        assert anonymous.get(path).status_code == 200


@pytest.mark.parametrize("path", ["/v1/files", "/v1/jobs", "/v1/plan", "/v1/run?step=sobel"])
def test_the_token_and_the_size_are_checked_before_the_body_is_read(service, path):
    with begun(service, path, 1000, token="wrong") as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"
    with begun(service, path, 1 << 50) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_unstated_size_is_cut_off_at_the_limit(service):
    pieces = (b" " * (1 << 20) for _ in range(9))
    assert "body limit" in problem(service.http.post("/v1/jobs", content=pieces), 413)


def test_a_broken_upload_leaves_nothing(service):
    held = set(names_in(service.state / "held"))
    with begun(service, "/v1/files", 9 << 20) as connection:
        connection.sendall(bytes(5 << 20))
        until(lambda: set(names_in(service.state / "held")) - held)
    until(lambda: not set(names_in(service.state / "held")) - held)


def test_an_empty_upload_and_a_wrong_method_are_refused(service):
    assert "empty" in problem(service.http.post("/v1/files"), 422)
    problem(response := service.http.put("/v1/jobs"), 405)
    assert response.headers["allow"] == "GET, HEAD, POST"


def test_other_hosts_and_origins_are_refused(service):
    for host in ("other.example", "localhost.other.example", "127.0.0.1@other.example", ""):
        for path in ("/", "/v1/jobs"):
            problem(service.http.get(path, headers={"Host": host}), 400)
    for host in ("localhost", f"LOCALHOST:{service.port}", "[::1]:80"):
        assert service.http.get("/v1/jobs", headers={"Host": host}).status_code == 200
    for origin in ("http://other.example", "null", "http://127.0.0.1:1", f"{service.url}.example"):
        response = service.http.post("/v1/files", headers={"Origin": origin}, content=b"x")
        problem(response, 403)
        assert "access-control-allow-origin" not in response.headers
    assert service.http.get("/v1/jobs", headers={"Origin": service.url}).status_code == 200


def test_every_socket_is_on_loopback_and_the_state_is_private(service):
    found = [each for process in service.family() for each in process.net_connections("inet")]
    addresses = {end.ip for each in found for end in (each.laddr, each.raddr) if end}
    assert any(each.status == psutil.CONN_LISTEN for each in found)
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    for path in (service.state, service.state / "held", service.state / "jobs.sqlite"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert "HALOBAND_TOKEN" not in service.family()[1].environ()


def test_no_path_leads_out_of_the_data_root(service, folder, tmp_path):
    np.save(secret := tmp_path / "secret.npy", ARRAY)
    (sibling := service.root.with_name("data-too")).mkdir()
    np.save(sibling / "secret.npy", ARRAY)
    (folder / "link.npy").symlink_to(secret)
    (folder / "dangling.npy").symlink_to(tmp_path / "new.npy")
    (folder / "away").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    zarr.create_array(folder / "store.zarr", data=ARRAY)
    (folder / "store.zarr/c/0/0").unlink()
    (folder / "store.zarr/c/0/0").symlink_to(secret)
    inside = ["link.npy", "dangling.npy", "away/secret.npy", "loop/../link.npy", "store.zarr"]
    outside = [secret, tmp_path / "absent.npy", "../data-too/secret.npy", "../state/jobs.sqlite"]
    source, options = service.upload(ARRAY), {"overwrite": True, "format": "npy"}
    for path in [*(f"{folder.name}/{name}" for name in inside), *map(str, outside)]:
        for response in (
            service.post(path),
            service.post(source, target=path, options=options),
            service.post(source, [{"op": "correlate", "kernel": path}]),
            service.post(source, [f"conv2d:weight=[[[[1]]]],bias={path}"]),
            service.http.post("/v1/plan", json={"source": path, "steps": BLUR}),
            service.http.post("/v1/run", params={"step": f"convolve:kernel={path}"}, content=b"x"),
        ):
            assert "leads outside" in problem(response, 422), path
    assert names_in(tmp_path) == ["secret.npy"]
    np.testing.assert_array_equal(np.load(secret), ARRAY)


def test_an_image_cannot_refer_to_a_file_outside(service, folder, tmp_path):
    tifffile.imwrite(tmp_path / "secret.tif", ARRAY + 1, metadata=None)
    sizes = 'SizeX="30" SizeY="40" SizeC="1" SizeZ="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}>'
    data = f'<TiffData><UUID FileName="{tmp_path}/secret.tif">urn:uuid:2</UUID></TiffData>'
    xml = (
        f'<?xml version="1.0"?><OME UUID="urn:uuid:1"><Image>{pixels}{data}</Pixels></Image></OME>'
    )
    tifffile.imwrite(folder / "a.ome.tif", 0 * ARRAY, description=xml, metadata=None)
    zarr.create_array(tmp_path / "secret.zarr", data=ARRAY + 1)
    levels = [{"datasets": [{"path": "../" * 20 + str(tmp_path / "secret.zarr")}]}]
    zarr.create_group(folder / "b.zarr", attributes={"multiscales": levels})
    for name in ("a.ome.tif", "b.zarr"):
        response = service.post(folder / name, [], format="npy")
        if response.status_code != 422:
            assert not np.load(service.result(response.json()["id"])).any()


def test_a_side_file_cannot_lie_outside(service, folder, tmp_path):
    tifffile.imwrite(folder / "held.tif", np.ones((9, 9), "uint8"))
    (folder / "in.tif").symlink_to("held.tif")
    (tmp_path / "secret").write_text("2 0 0 -2 1 -1")
    for name in ("in.tfw", "held.tfw"):
        (folder / name).symlink_to(tmp_path / "secret")
        assert "leads outside" in problem(service.post(folder / "in.tif"), 422)
        (folder / name).unlink()


def test_a_side_file_needs_an_image_that_no_job_is_reading(service):
    def put(file):
        return service.http.put(f"/v1/files/{file}/wld", content=b"2 0 0 -2 1 -1")

    problem(put(f"file-{'0' * 32}"), 404)
    file = service.upload(np.ones((9, 9)))
    steps = [{"op": "conv2d", "weight": [[[[1]]]], "padding": [32_000, 100]}] * 24
    service.submit(file, [*steps, *HEAVY], format="tiff")
    problem(put(file), 409)
    assert [path.name for path in (service.state / "held" / file).iterdir()] == ["data.npy"]


def test_a_link_made_after_submission_is_refused_when_the_job_runs(service, folder, tmp_path):
    ahead = [service.submit_endless() for _ in range(2)]
    (folder / "in.npy").hardlink_to(service.root / "endless.npy")
    job = service.submit(folder / "in.npy", HEAVY, format="tiff", options={"workers": 2})
    (folder / "in.npy").unlink()
    np.save(tmp_path / "secret.npy", ARRAY)
    (folder / "in.npy").symlink_to(tmp_path / "secret.npy")
    service.http.delete(f"/v1/jobs/{ahead[0]}")
    assert "leads outside" in service.wait(job, "failed")["error"]
    problem(service.http.get(f"/v1/jobs/{job}/preview?of=source"), 422)


def test_no_url_is_allowed_by_default(service):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        source = service.upload(ARRAY)
        for url in (f"http://{address}/a.npy", f"s3://{address}/a.npy", f"file://{service.root}/a"):
            for response in (
                service.post(url),
                service.post(source, target=url),
                service.post(source, [{"op": "correlate", "kernel": url}]),
            ):
                assert "allowed prefix" in problem(response, 422)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"steps": [{"op": "blur"}]}, "unknown step 'blur'"),
        ({"steps": [{"op": "gaussian"}]}, "sigma"),
        ({"steps": [{"op": "gaussian", "sigma": True}]}, "sigma"),
        ({"steps": [{"op": "gaussian", "sigma": 2, "sgima": 2}]}, "unknown argument"),
        ({"steps": ["gaussian:sigma=1e9"]}, "limit"),
        ({"steps": ["disk:radius=3000"]}, "weights limit"),
        ({"steps": ["disk:radius=1e300"]}, "weights limit"),
        ({"steps": ["disk:radius=1000"] * 5}, "weights limit"),
        ({"steps": ["abs"] * 257}, "steps limit"),
        ({"steps": [{"op": "correlate", "kernel": nested(20)}]}, "nesting limit"),
        ({"steps": ['correlate:kernel="\\ud800"']}, "control character"),
        ({"steps": "sobel"}, "steps"),
        ({"source": "a" * 5000}, "text limit"),
        ({"source": "a\0b"}, "control character"),
        ({"source": "absent.tif"}, "cannot read 'absent.tif'"),
        ({"source": "~/absent.tif"}, "cannot read '~/absent.tif'"),
        ({"target": "."}, "data root itself"),
        ({"target": "no/folder.tif"}, "no folder 'no'"),
        ({"format": "gif"}, "unknown format"),
        ({"format": "png", "steps": ["sobel"]}, "scale"),
        ({"format": "png", "options": {"format": "npy"}}, "differ"),
        ({"options": {"cluster": "local"}}, "cannot set cluster"),
        ({"options": {"scratch": "here"}}, "cannot set scratch"),
        ({"options": {"bands": 5000}}, "bands limit"),
        ({"options": {"bands": 41}}, "rows"),
        ({"options": {"memory": 1}}, "memory allows"),
        ({"option": {}}, "'option' was unexpected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_job_is_refused_at_submission(service, fields, cause):
    body = {"source": service.upload(ARRAY), "steps": BLUR} | fields
    newest = service.http.get("/v1/jobs?limit=1").json()["next"]
    for route in ("/v1/jobs", "/v1/plan"):
        detail = problem(service.http.post(route, json=body), 422)
        assert cause in detail
        assert str(service.folder) not in detail
    assert service.http.get("/v1/jobs?limit=1").json()["next"] == newest


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b"9" * 9000], ids=len)
def test_a_body_that_is_no_job_is_refused(service, body):
    problem(service.http.post("/v1/jobs", content=body), 422)


def test_decoded_size_and_planned_work_are_limited(service, folder):
    zarr.create_array(
        folder / "vast.zarr", shape=(1 << 21, 1 << 20), chunks=(1024, 1024), dtype="u1"
    )
    assert "decoded limit" in problem(
        service.post(folder / "vast.zarr", options={"region": "0:9,0:9"}), 422
    )
    zarr.create_array(
        folder / "big.zarr", shape=(1 << 19, 1 << 19), chunks=(1024, 1024), dtype="u1"
    )
    steps = [{"op": "conv2d", "weight": np.ones((512, 1, 3, 3)).tolist()}]
    steps += [{"op": "conv2d", "weight": np.ones((1, 512, 15, 15), int).tolist()}]
    assert "work limit" in problem(service.post(folder / "big.zarr", steps), 422)
    assert service.http.get("/v1/limits").json() == Limits().model_dump()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(service, tmp_path):
    pickled = service.upload(np.array([[Trap(tmp_path / "sprung")]]))
    problem(service.post(pickled), 422)
    problem(service.post(service.upload(ARRAY), [{"op": "correlate", "kernel": pickled}]), 422)
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    "name", ["../../x.npy", 'a"\r\nX-Set: 1.npy', "'); DROP TABLE jobs;--", "é漢\0"]
)
def test_a_file_name_stays_text(service, name):
    file = service.upload(ARRAY, name)
    job = service.submit(file)
    assert service.wait(job)["name"] == name
    assert names_in(service.state / "held" / file) in (["data"], ["data.npy"])
    response = service.http.get(f"/v1/jobs/{job}/result")
    assert "x-set" not in response.headers
    assert "/" not in response.headers["content-disposition"]


def test_a_download_link_gives_one_result_and_nothing_else(service, anonymous):
    mine, other = (service.submit(service.upload(ARRAY)) for _ in range(2))
    content = service.result(mine).getvalue()
    url = service.http.post(f"/v1/jobs/{mine}/link").json()["url"]
    assert anonymous.get(url).content == content
    _, _, _, moment, signature = url.split("/")
    for changed in (url.replace(mine, other), url.replace(moment, "9" + moment), url[:-1] + "é"):
        problem(anonymous.get(changed), 403)
    assert signature not in service.log_file.read_text()


def test_a_service_that_would_be_unsafe_does_not_start(service, tmp_path):
    for arguments, cause in [
        (["--data-root", tmp_path], "overlap"),
        (["--allow-url", "s3://"], "cannot allow"),
        (["--limit", "uplaod=1"], "unknown limit"),
        (["--state-dir", service.state], "another service"),
        (["--port", service.port], "cannot listen"),
    ]:
        command = [*COMMAND, "serve", "--port=0", "--state-dir", tmp_path / "state", *arguments]
        done = subprocess.run(map(str, command), capture_output=True, text=True, timeout=PATIENCE)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr
    assert names_in(tmp_path) == []
