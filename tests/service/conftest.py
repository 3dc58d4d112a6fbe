import uuid

import pytest

from tests.service.running import Served


@pytest.fixture(scope="session")
def shared_service(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("service")) as served:
        yield served


@pytest.fixture
def service(shared_service):
    """One service for many tests. Each ends with no job unfinished and no error in the log."""
    seen = len(shared_service.events())
    yield shared_service
    for state in ("queued", "running"):
        for job in shared_service.http.get("/v1/jobs", params={"state": state}).json()["jobs"]:
            shared_service.http.delete(f"/v1/jobs/{job['id']}")
    assert [event for event in shared_service.events()[seen:] if event["level"] == "error"] == []


@pytest.fixture
def folder(service):
    """An empty folder under the data root."""
    (made := service.root / uuid.uuid4().hex).mkdir()
    return made
