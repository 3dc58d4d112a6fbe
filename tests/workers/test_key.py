"""Resume records and batch receipts stay valid for as long as the bits do."""

from types import SimpleNamespace

import haloband as hb
from haloband.planner.options import parse_options
from haloband.workers.resume import key


def test_a_job_has_the_key_that_the_first_release_gave_it(monkeypatch):
    monkeypatch.setattr(key, "host_unit", lambda: SimpleNamespace(name="avx2"))
    monkeypatch.setattr(key, "stamp_of", lambda place: "1")
    steps = hb.Pipeline(["gaussian:sigma=2", "correlate:kernel=[[1,2]]"]).steps
    options = parse_options({"dtype": "same", "memory": "1GiB"})
    place, source = SimpleNamespace(address="a.tif"), SimpleNamespace(revision=0, sides={})
    assert key.job_key(place, source, key.digest(steps), options) == (
        "ba9aa6a41ba661d058b2a94dbd8609528935f674c2a3dd1f651840d5da0ec6be"
    )
