"""Scripts and the relay, with a card whose copies happen as late as CUDA's order allows."""

import ctypes
import math
import signal
import threading
import time
from itertools import chain

import numpy as np
import pytest

from haloband.planner.gpu.memory import RING_BYTES
from haloband.workers.cpu.abi import RING_SLOTS
from haloband.workers.gpu.porters import Porter
from haloband.workers.gpu.relay import Calls, Lines, lane_record
from haloband.workers.gpu.script import Address, Run, Script

FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)


class LateCard:
    def __init__(self, fault=0, both_ways=False):
        self.queued, self.done, self.marks = [], 0, {}
        self.ring = np.zeros(RING_BYTES, np.uint8)
        self.functions = [
            FUNCTION(lambda *copy: self.queued.append(copy) or fault),
            FUNCTION(lambda event, *_: self.marks.update({event: len(self.queued)}) or 0),
            FUNCTION(lambda event, *_: self.run(self.marks.get(event, 0)) or 0),
        ]
        self.calls = Calls(*(ctypes.cast(each, ctypes.c_void_p).value for each in self.functions))
        ring = self.ring.ctypes.data, RING_BYTES, range(RING_SLOTS)
        self.lane = lane_record(*ring, both_ways=both_ways)

    def there_and_back(self, sent, back, there, outer, pinned=False):
        """Gives CUDA's code."""
        moves = [
            Lines(array, outer, there.shape[1]).moves(
                self.calls, array.ctypes.data, Address(0), up=array is sent, pinned=pinned
            )
            for array in (sent, back)
        ]
        return Script(Run([*chain(*moves)])).play([there.ctypes.data], 0, self.lane.ctypes.data)

    def run(self, until):
        for copy in self.queued[self.done : until]:
            ctypes.memmove(*copy)
        self.done = max(self.done, until)


@pytest.mark.parametrize(
    ("shape", "outer", "spare"),
    [
        ((1, 1, 1, 1), 3, 15),
        ((2, 3, 500, 2001), 3, 15),
        ((1, 2, 40, 8191), 3, 1),
        ((1, 2, 140, 9001), 3, 7),
        ((2, 700, 1600, 3), 2, 0),
        ((1, 1, 3, 2_500_000), 3, 0),
        ((1, 1, 2, 1_000_000), 3, 1_500_000),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_lines_go_up_and_come_down_whole(shape, outer, spare, gaps, pinned):
    def array():
        whole = np.zeros([n + gaps * (axis <= outer) for axis, n in enumerate(shape)], np.uint8)
        return whole[tuple(map(slice, shape))][:: 1 - 2 * gaps]

    sent, back, card = array(), array(), LateCard()
    sent[...] = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    line = math.prod(shape[outer:])
    there = np.zeros((sent.size // line, line + spare), np.uint8)
    assert card.there_and_back(sent, back, there, outer, pinned) == 0
    assert np.array_equal(there[:, :line].reshape(shape), sent)
    assert np.array_equal(back, sent)
    assert np.count_nonzero(back.base) == back.size
    assert card.ring.any() != (pinned and not gaps and not spare)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_result_comes_down_whole_while_the_next_window_goes_up(pinned):
    size, card = 3 * RING_BYTES // 2, LateCard(both_ways=True)
    sent = np.random.default_rng(0).integers(0, 256, (3, size), np.uint8)
    back, (window, result) = np.zeros_like(sent), np.zeros_like(sent[:2])
    lines = Lines(sent[0], 0, size)

    def moves(host, there, **how):
        return lines.moves(card.calls, host.ctypes.data, there.ctypes.data, **how)

    # A copy within the card stands for the leaves.
    leaves = moves(window, result, up=True, pinned=True)
    runs = []
    for source, target in zip(sent, back, strict=True):
        asking, taking = moves(target, result, up=False, pinned=pinned)
        runs.append(Run(moves(source, window, up=True, pinned=pinned), [*leaves, asking], [taking]))
    assert Script(*runs).play((), 0, card.lane.ctypes.data) == 0
    assert np.array_equal(back, sent)


def test_a_fault_ends_a_script():
    sent, card = np.ones((1, 1, 1, 16), np.uint8), LateCard(fault=700)
    assert card.there_and_back(sent, sent.copy(), sent[0, 0].copy(), 3) == 700
    assert len(card.queued) == 1


def test_threads_share_a_scripts_runs_whatever_signals_come():
    sent, card = np.arange(200 * 16, dtype=np.int32).reshape(200, 1, 1, 1, 16), LateCard()
    there, lines, threads = np.zeros_like(sent), Lines(sent[0], 3, 64), set()

    @FUNCTION
    def queue(*copy):
        threads.add(threading.get_ident())
        for thread in threads:
            signal.pthread_kill(thread, signal.SIGUSR1)
        card.queued.append(copy)
        time.sleep(0.001)
        return 0

    calls = card.calls._replace(queue=ctypes.cast(queue, ctypes.c_void_p).value)
    moves = (
        lines.moves(calls, Address(0, at), Address(1, at), up=True, pinned=True)
        for at in range(0, sent.nbytes, 64)
    )
    script, porters = Script(*map(Run, moves)), [Porter(int), Porter(int)]
    players = [(0, card.lane.ctypes.data, sent.ctypes.data, there.ctypes.data)] * 3
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        assert [script.share(porters, players) for _ in range(2)] == [0, 0]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (len(threads), len(card.queued), len(set(card.queued))) == (3, 400, 200)
    card.done = 0
    card.run(200)
    assert np.array_equal(there, sent)
