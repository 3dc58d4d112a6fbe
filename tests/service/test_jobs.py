"""Jobs from upload to result, on a real service."""

import io
import json
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
import zarr
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from scipy import ndimage

import haloband as hb
from haloband.planner.options import parse_options
from haloband.service.admission import capped
from haloband.service.settings import Limits
from haloband.workers.threads import Threads
from tests.service.running import BLUR, HEAVY, TOKEN, blank, npy, problem, until
from tests.workers.formats.helpers import SAMPLES, names_in, noise, sample

ARRAY = noise((120, 90), "uint16")
BLURRED = hb.Pipeline(BLUR)
PHOTO = noise((60, 80, 3))


def encoded(array, format):
    Image.fromarray(array).save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_landsat_scene_through_curl_matches_scipy(service, tmp_path):
    def curl(path, *arguments):
        options = ["--silent", "--fail", "--noproxy", "*", "-H", f"Authorization: Bearer {TOKEN}"]
        return subprocess.check_output(["curl", *options, *arguments, service.url + path])

    source = sample("geotiff_landsat_6band_u8.tif")
    file = json.loads(curl("/v1/files?name=scene.tif", "--data-binary", f"@{source}"))["id"]
    body = {"source": file, "steps": BLUR, "options": {"workers": 2, "bands": 2}}
    job = json.loads(curl("/v1/jobs", "-d", json.dumps(body)))["id"]
    last = curl(f"/v1/jobs/{job}/events").split(b"data: ")[-1]
    report = json.loads(last)["report"]
    assert report["bands"] == 2
    assert report["halo_bytes"] > 0 or report["workers"] == 1
    curl(f"/v1/jobs/{job}/result", "-o", tmp_path / "out.tif")
    expected = ndimage.gaussian_filter(tifffile.imread(source).astype(float), 2, axes=(0, 1))
    np.testing.assert_allclose(tifffile.imread(tmp_path / "out.tif"), expected, rtol=2e-6)


def test_a_job_gives_the_bits_of_an_array_call(service):
    response = service.post(service.upload(ARRAY), options={"bands": 7})
    job = response.json()["id"]
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    assert response.headers["location"] == f"/v1/jobs/{job}"
    np.testing.assert_array_equal(np.load(service.result(job)), BLURRED(ARRAY))
    status = service.status(job)
    assert (status["progress"], status["error"], status["attempts"]) == (1, None, 1)
    assert (status["report"]["shape"], status["report"]["bands"]) == ([120, 90], 7)
    assert status["created"] <= status["started"] <= status["finished"]


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.glob("*")) or ["any"])
def test_every_sample_gives_the_result_of_a_local_run_and_previews(service, name, tmp_path):
    options = {"region": "0:200,0:200"} if "large" in name else {}
    try:
        hb.plan(sample(name), BLUR)
    except hb.RefusedError as error:
        options["axes"] = str(error).split("'")[1]
    with service.client() as client:
        job = client.submit(sample(name), BLUR, **options)
        report = job.wait()
        job.download(tmp_path / "theirs")
    hb.run(sample(name), tmp_path / "ours", BLUR, format=report.format, **options)
    for side in ("ours", "theirs"):
        axes = report.axes if "Z" in report.axes else None
        hb.run(tmp_path / side, tmp_path / f"{side}.npy", [], axes=axes)
    assert (tmp_path / "ours.npy").read_bytes() == (tmp_path / "theirs.npy").read_bytes()
    for of in ("result", "source"):
        response = service.http.get(f"/v1/jobs/{job.id}/preview", params={"of": of})
        assert response.status_code == 200, response.text
        assert Image.open(io.BytesIO(response.content)).format == "PNG"


@pytest.mark.parametrize(
    ("kind", "step", "fields", "format", "dtype"),
    [
        ("png", "gaussian:sigma=2", {}, "tiff", "float32"),
        ("png", "sobel", {}, "tiff", "float32"),
        ("png", "threshold:value=9", {}, "png", "uint8"),
        ("png", "gaussian:sigma=2", {"options": {"dtype": "same"}}, "png", "uint8"),
        ("png", "gaussian:sigma=2", {"format": "png"}, "png", "uint8"),
        ("jpeg", "gaussian:sigma=2", {"options": {"dtype": "same"}}, "tiff", "uint8"),
        ("jpeg", "gaussian:sigma=2", {"options": {"format": "jpg"}}, "jpeg", "uint8"),
    ],
)
def test_the_default_format_loses_nothing(service, kind, step, fields, format, dtype):
    job = service.submit(service.upload(encoded(PHOTO, kind), "wrong.npy"), [step], **fields)
    report = service.wait(job)["report"]
    assert (report["format"], report["dtype"]) == (format, dtype)
    response = service.http.get(f"/v1/jobs/{job}/result")
    assert response.headers["content-type"] == f"image/{format}"


def test_zarr_travels_as_zip(service, tmp_path):
    job = service.submit(service.upload(ARRAY), format="zarr")
    zipfile.ZipFile(archive := service.result(job)).extractall(tmp_path)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], BLURRED(ARRAY))
    again = service.wait(service.submit(service.upload(archive.getvalue(), "x.zip")))
    assert again["result_name"] == "x-result.zarr.zip"


def test_ranges_of_a_result(service):
    job = service.submit(service.upload(ARRAY))
    whole, url = service.result(job).getvalue(), f"/v1/jobs/{job}/result"
    for asked, part in [("10-99", whole[10:100]), ("-5", whole[-5:]), ("200-", whole[200:])]:
        response = service.http.get(url, headers={"Range": f"bytes={asked}"})
        assert (response.status_code, response.content) == (206, part)
    response = service.http.get(url, headers={"Range": f"bytes={len(whole)}-"})
    problem(response, 416)
    assert response.headers["content-range"] == f"bytes */{len(whole)}"
    assert service.http.head(url).headers["content-length"] == str(len(whole))


@pytest.mark.parametrize("size", [1, (2 << 20) - 1, (40 << 20) + 3])
def test_an_upload_is_stored_exactly(service, size):
    content = np.random.default_rng(size).bytes(size)
    pieces = (content[at : at + 700_001] for at in range(0, size, 700_001))
    stored = service.http.post("/v1/files?name=a.bin", content=pieces).json()
    assert stored["size"] == size
    assert (service.state / "held" / stored["id"] / "data.bin").read_bytes() == content
    assert service.http.delete(f"/v1/files/{stored['id']}").status_code == 204
    assert not (service.state / "held" / stored["id"]).exists()


def test_kernels_come_from_uploads_and_from_the_data_root(service, folder):
    kernel = np.array([[1.0, 2, 0], [0, -3, 5]])
    np.save(folder / "kernel.npy", kernel)
    uploaded, source = service.upload(b"1,2,0\n0,-3,5\n", "k.CSV"), service.upload(ARRAY)
    for step in (
        {"op": "correlate", "kernel": uploaded},
        {"op": "correlate", "kernel": kernel.tolist()},
        f"correlate:kernel={folder.name}/kernel.npy",
    ):
        found = np.load(service.result(service.submit(source, [step])))
        np.testing.assert_array_equal(found, hb.correlate(ARRAY, kernel))


def test_deleting_a_job_spares_the_callers_target(service, folder):
    np.save(folder / "in.npy", ARRAY)
    job = service.submit(f"{folder.name}/in.npy", target=f"{folder.name}/out.tif")
    assert service.wait(job)["result_name"] is None
    assert "own target" in problem(service.http.get(f"/v1/jobs/{job}/result"), 409)
    assert service.http.get(f"/v1/jobs/{job}/preview").status_code == 200
    assert service.http.delete(f"/v1/jobs/{job}").status_code == 204
    problem(service.http.get(f"/v1/jobs/{job}"), 404)
    assert names_in(folder) == ["in.npy", "out.tif"]
    np.testing.assert_array_equal(tifffile.imread(folder / "out.tif"), BLURRED(ARRAY))
    assert "exists" in problem(service.post(folder / "in.npy", target=str(folder / "out.tif")), 422)


def test_deleting_a_job_removes_its_stored_result(service):
    service.wait(job := service.submit(service.upload(ARRAY)))
    assert (service.state / "held" / job / "result").exists()
    assert service.http.delete(f"/v1/jobs/{job}").status_code == 204
    assert not (service.state / "held" / job).exists()
    for suffix in ("", "/result", "/preview", "/events"):
        problem(service.http.get(f"/v1/jobs/{job}{suffix}"), 404)
    problem(service.http.delete(f"/v1/jobs/{job}"), 404)


def test_a_job_that_meets_a_corrupt_tile_fails_with_the_cause(service):
    tifffile.imwrite(file := io.BytesIO(), ARRAY, tile=(32, 32), compression="zlib")
    content = bytearray(file.getvalue())
    content[len(content) // 2 : len(content) // 2 + 200] = bytes(200)
    status = service.wait(
        job := service.submit(service.upload(bytes(content), "bad.tif")), "failed"
    )
    assert status["error"].startswith("cannot read 'bad.tif'")
    assert "failed" in problem(service.http.get(f"/v1/jobs/{job}/result"), 409)
    assert "too late" in problem(service.http.post(f"/v1/jobs/{job}/cancel"), 409)
    until(lambda: not (service.state / "held" / job).exists())


def test_one_key_gives_one_job_however_requests_race(service, folder):
    source, target = service.upload(ARRAY), f"{folder.name}/out.npy"
    with ThreadPoolExecutor(8) as pool:
        jobs = set(pool.map(lambda _: service.submit(source, key="race", target=target), range(24)))
    assert len(jobs) == 1
    assert service.wait(job := jobs.pop())["attempts"] == 1
    respaced = json.dumps({"target": target, "steps": BLUR, "source": source}, indent=3)
    again = service.http.post("/v1/jobs", content=respaced, headers={"Idempotency-Key": "race"})
    assert (again.json()["id"], again.json()["state"]) == (job, "succeeded")
    assert "different job" in problem(service.post(source, ["sobel"], key="race"), 422)


def test_pages_of_the_list_hold_each_job_once(service):
    source = service.upload(ARRAY)
    made = [service.submit(source) for _ in range(5)]
    first = service.http.get("/v1/jobs?limit=2").json()
    service.submit(source)
    second = service.http.get(f"/v1/jobs?limit=3&cursor={first['next']}").json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == made[::-1]
    assert service.http.get("/v1/jobs?limit=500&state=cancelled").json()["next"] is None
    assert "limit" in problem(service.http.get("/v1/jobs?limit=0"), 422)


def test_events_show_bands_filling_and_end_with_the_job(service):
    job, seen = service.submit_endless(options={"bands": 2}), []
    with service.http.stream("GET", f"/v1/jobs/{job}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        for line in filter(lambda line: line.startswith("data:"), stream.iter_lines()):
            seen.append(json.loads(line[5:]))
            if len({status["progress"] for status in seen}) > 3:
                service.http.post(f"/v1/jobs/{job}/cancel")
    assert seen[-1]["state"] == "cancelled"
    running = [status for status in seen if status["bands"]]
    assert [s["progress"] for s in running] == sorted(s["progress"] for s in running)
    bands = running[-1]["bands"]
    assert (bands[0]["rows"][0], bands[0]["rows"][1], bands[1]["rows"][1]) == (
        0,
        bands[1]["rows"][0],
        1,
    )
    done = sum(band["progress"] * np.diff(band["rows"])[0] for band in bands)
    assert done == pytest.approx(running[-1]["progress"], rel=0.05)


def test_cancelling_leaves_nothing_and_frees_the_target(service, folder):
    target = f"{folder.name}/out.tif"
    job = service.under_way(service.submit_endless(target=target))
    assert job in problem(service.post(service.upload(ARRAY), target=target), 409)
    for _ in range(2):
        assert service.http.post(f"/v1/jobs/{job}/cancel").json()["state"] == "cancelled"
    service.wait(service.submit(service.upload(ARRAY), target=target))
    assert names_in(folder) == ["out.tif"]
    np.testing.assert_array_equal(tifffile.imread(folder / "out.tif"), BLURRED(ARRAY))


def test_small_jobs_pass_large_ones_that_fill_their_lane(service):
    large = [service.submit_endless() for _ in range(3)]
    service.under_way(large[0])
    source = service.upload(ARRAY)
    for job in [service.submit(source) for _ in range(3)]:
        np.testing.assert_array_equal(np.load(service.result(job)), BLURRED(ARRAY))
    assert [service.status(job)["state"] for job in large] == ["running", "running", "queued"]
    assert service.http.delete(f"/v1/jobs/{large[0]}").status_code == 204
    service.under_way(large[2])
    until(lambda: not (service.state / "held" / large[0]).exists())


def test_a_file_that_a_job_needs_cannot_be_deleted(service):
    kernel = service.upload(np.ones((3, 3)))
    blank(service.root / "wide.npy", (200_000, 16_384))
    job = service.submit("wide.npy", [f"correlate:kernel={kernel}", *HEAVY], format="tiff")
    problem(service.http.delete(f"/v1/files/{kernel}"), 409)
    service.http.post(f"/v1/jobs/{job}/cancel")
    assert service.http.delete(f"/v1/files/{kernel}").status_code == 204
    assert "upload it again" in problem(service.post(kernel), 422)


def test_the_plan_is_that_of_a_local_call(service, tmp_path):
    np.save(tmp_path / "in.npy", ARRAY)
    options = {"bands": 3, "workers": 1}
    body = {"source": service.upload(ARRAY), "steps": BLUR, "options": options}
    plan = service.http.post("/v1/plan", json=body).json()
    assert plan["band_rows"] == hb.plan(tmp_path / "in.npy", BLUR, **options).to_dict()["band_rows"]


def test_a_tiny_job_does_not_go_through_ray(service):
    source, steps = service.upload(ARRAY), ["standardize", *BLUR]
    results = [service.result(service.submit(source, steps, options=o)) for o in ({}, {"bands": 2})]
    assert results[0].read() == results[1].read()
    actors = [each for each in service.family() if "ray::" in " ".join(each.cmdline())]
    assert actors
    try:
        for actor in actors:
            actor.suspend()
        assert service.wait(service.submit(source))["report"]["retries"] == 0
        assert all(actor.status() == psutil.STATUS_STOPPED for actor in actors)
    finally:
        for actor in actors:
            actor.resume()


def test_a_suffix_is_a_known_one_and_for_stored_results_only(service):
    source = service.upload(ARRAY)
    assert service.wait(service.submit(source, suffix=".ome.tif"))["format"] == "ome-tiff"
    assert "suffix" in problem(service.post(source, suffix="/../x.tif"), 422)
    assert "leave suffix out" in problem(service.post(source, suffix=".fz", target="a.fits"), 422)


def test_resources_above_the_services_are_capped(service):
    job = service.submit(
        service.upload(ARRAY), options={"workers": 4000, "memory": "9TiB", "bands": 64}
    )
    assert service.wait(job)["report"]["workers"] <= service.events("ready")[-1]["workers"]


def test_memory_options_are_lowered_to_the_limits():
    asked = parse_options({"memory": "9TiB", "device_memory": "9TiB"})
    lowered = capped(asked, Limits(memory="1GiB", device_memory="2GiB"), Threads())
    assert (lowered.memory, lowered.device_memory) == (1 << 30, 2 << 30)


def test_metrics_and_logs_follow_a_job_and_hold_no_secret(service):
    def metric(name, **labels):
        families = text_string_to_metric_families(service.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    before = metric("haloband_jobs_finished_total", state="succeeded")
    job = service.submit(service.upload(npy(ARRAY), "secret-name.npy"))
    service.wait(job)
    until(lambda: metric("haloband_jobs_finished_total", state="succeeded") > before)
    assert metric("haloband_requests_total", route="/v1/jobs/{id}", status="200") > 0
    assert metric("haloband_cluster_ready") == 1
    service.http.get(f"/v1/{TOKEN}?token={TOKEN}")
    events = [event["event"] for event in service.events() if event.get("job") == job]
    assert [e for e in events if e != "request"] == ["job queued", "job started", "job succeeded"]
    log = service.log_file.read_text()
    assert all(json.loads(line)["time"] for line in log.splitlines())
    for text in (log, service.http.get("/metrics").text):
        assert TOKEN not in text
        assert "secret-name" not in text
