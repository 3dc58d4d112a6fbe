"""Dealing work out: each item once, in order, to whoever is idle."""

import numpy as np
import pytest

from haloband.workers.leases import Shares, owner


@pytest.mark.parametrize("seed", range(50))
def test_every_item_is_taken_once_whoever_asks(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 6, random.integers(1, 12))
    runs = [[(run, item) for item in range(size)] for run, size in enumerate(sizes)]
    workers = int(random.integers(1, 8))
    shares, taken = Shares(runs, workers), []
    for worker in range(workers):
        own = [size for run, size in enumerate(sizes) if owner(run, len(runs), workers) == worker]
        assert shares.owned(worker) == sum(own)
    # Workers past those planned for have joined late.
    while (item := shares.take(int(random.integers(workers + 2)))) is not None:
        taken.append(item)
        assert shares.left == sum(sizes) - len(taken)
    assert sorted(taken) == [item for run in runs for item in run]


def test_an_idle_worker_takes_over_the_far_half_and_moves_down():
    shares = Shares([range(2), range(2, 10)], 2)
    assert [shares.take(0) for _ in range(6)] == [0, 1, 6, 7, 8, 9]
    assert shares.take(1) == 2
