"""`rally(calls, count, 0, 0)`: makes several calls of leaves at once, and waits for them all.

Each is six words: an `abi.PORTER`, a leaf and its arguments. This thread makes the first.
`rally(porter, 0, 0, 0)` is what a porter's thread runs, for ever.
"""

from numba.extending import register_jitable

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, call_leaf, integers_at, record_at, tile
from haloband.workers.cpu.unit import Unit

porter_at = record_at(abi.PORTER)
CALL = 6 * 8
GO, DONE = 0, abi.SEMAPHORE
"""Bytes into a porter."""


def build(unit: Unit, variant: Variant) -> Leaf:
    invoke = tile(unit, variant.dtype, call_leaf)
    attempt = tile(unit, variant.dtype, lambda emit, fault, call, a: emit.attempt(fault, call, a))

    @register_jitable  # type: ignore[untyped-decorator]
    def make(at: int) -> None:
        call = integers_at(at)
        invoke(call[1], call[2], call[3], call[4], call[5])

    @register_jitable  # type: ignore[untyped-decorator]
    def wait(porter: int, which: int) -> None:
        # A signal ends a wait early. The word after a semaphore is its waiter's own.
        fault = porter + which + abi.SEMAPHORE - 8
        integers_at(fault)[0] = 1
        while integers_at(fault)[0]:
            integers_at(fault)[0] = 0
            attempt(fault, porter_at(porter).wait, porter + which)

    def rally(at: int, count: int, _: int, __: int) -> None:
        while not count:
            wait(at, GO)
            make(porter_at(at).call)
            invoke(porter_at(at).post, at + DONE, 0, 0, 0)
        for call in range(at + CALL, at + count * CALL, CALL):
            porter = integers_at(call)[0]
            porter_at(porter).call = call
            invoke(porter_at(porter).post, porter + GO, 0, 0, 0)
        make(at)
        for call in range(at + CALL, at + count * CALL, CALL):
            wait(integers_at(call)[0], DONE)

    return rally
