"""The relay, with a card whose copies happen as late as CUDA's order allows."""

import ctypes
import math

import numpy as np
import pytest

from haloband.planner.gpu.memory import RING_BYTES
from haloband.workers.relay import SLOTS, Calls, Relay

FUNCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


class LateCard:
    def __init__(self):
        self.queued, self.done, self.marks = [], 0, {}
        self.ring = np.zeros(RING_BYTES, np.uint8)
        self.functions = [
            FUNCTION(lambda *copy: self.queued.append(copy)),
            FUNCTION(lambda event, *_: self.marks.update({event: len(self.queued)})),
            FUNCTION(lambda event, *_: self.run(self.marks.get(event, 0))),
        ]
        calls = Calls(*(ctypes.cast(each, ctypes.c_void_p).value for each in self.functions))
        self.relay = Relay(calls, self.ring.ctypes.data, range(SLOTS))

    def run(self, until):
        for copy in self.queued[self.done : until]:
            ctypes.memmove(*copy)
        self.done = max(self.done, until)


@pytest.mark.parametrize(
    ("shape", "outer", "spare"),
    [
        ((1, 1, 1, 1), 3, 15),
        ((2, 3, 500, 2001), 3, 15),
        ((2, 700, 1600, 3), 2, 0),
        ((1, 1, 3, 2_500_000), 3, 0),
        ((1, 1, 2, 1_000_000), 3, 1_500_000),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_lines_go_up_and_come_down_whole(shape, outer, spare, gaps):
    def array():
        whole = np.zeros([n + gaps * (axis <= outer) for axis, n in enumerate(shape)], np.uint8)
        return whole[tuple(map(slice, shape))][:: 1 - 2 * gaps]

    sent, back, card = array(), array(), LateCard()
    sent[...] = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    line = math.prod(shape[outer:])
    there = np.zeros((sent.size // line, line + spare), np.uint8)
    card.relay.move(sent, outer, line + spare, there.ctypes.data, 0, up=True)
    card.relay.move(back, outer, line + spare, there.ctypes.data, 0, up=False)
    assert np.array_equal(there[:, :line].reshape(shape), sent)
    assert np.array_equal(back, sent)
    assert np.count_nonzero(back.base) == back.size
