"""Plans for large clusters."""

import zarr

import haloband as hb


def test_a_million_squared_is_planned_for_a_thousand_workers(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**6, 10**6), chunks=(512, 512), dtype="u2")

    def plan(workers, **options):
        return hb.plan(tmp_path / "in.zarr", ["disk:radius=20"], workers=workers, **options)

    plans = [plan(workers, cluster="local") for workers in (10, 100, 1000)]
    efficiencies = [plan(1).seconds / each.workers / each.seconds for each in plans]
    assert 1.01 > efficiencies[0] > efficiencies[1] > efficiencies[2] > 0
    largest = plans[-1]
    outputs = [largest.outputs(largest.phases[-1], band) for band in range(1000)]
    assert [span.start for span in outputs] + [10**6] == [0] + [span.stop for span in outputs]
    assert all(span.size and span.start % 512 == 0 for span in outputs)
