"""`play(script, work, taken, most)`: takes up to `most` runs of a GPU's script, and plays them.

A script holds its count of runs, the words of scratch that start `work`, the bounds of each run's
three parts, and the address of each step. The slots follow the scratch. A step is pairs of words:
first its leaf and its length, and then a slot and an offset for each word of the leaf's record. It
is played as `leaf(record, length, fault, 0)`, with as many words again free after the record.
"""

from numba.extending import register_jitable

from haloband.workers.cpu.abi import GIVEN_SLOTS, Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_leaf, integers_at, tile
from haloband.workers.cpu.leaves.vector import I64, Scalar
from haloband.workers.cpu.unit import Unit

PARTS = 3


def _take(emit: Emitter, count: Scalar, into: Scalar) -> None:
    word = emit.builder.inttoptr(count.value, I64.as_pointer())
    emit.store(into, count.new(emit.builder.atomic_rmw("add", word, I64(1), "monotonic")))


def build(unit: Unit, variant: Variant) -> Leaf:
    take = tile(unit, variant.dtype, _take)
    invoke = tile(unit, variant.dtype, call_leaf)

    @register_jitable  # type: ignore[untyped-decorator]
    def play_part(at: int, work: int, part: int) -> None:
        script, record, bounds = integers_at(at), integers_at(work), integers_at(at + 16)
        steps, fault = integers_at(at + 8 * (3 + PARTS * script[0])), work + 8 * script[1]
        slots = integers_at(fault + 8 * GIVEN_SLOTS)
        for number in range(bounds[part], bounds[part + 1]):
            if integers_at(fault)[0]:
                return
            step = integers_at(steps[number])
            for word in range(step[1]):
                record[word] = slots[step[2 * word + 2]] + step[2 * word + 3]
            invoke(step[0], work, step[1], fault, 0)

    def play(at: int, work: int, taken: int, most: int) -> None:
        runs, unfinished = integers_at(at)[0], 0
        for run in range(most):
            if taken:
                take(taken, work)
                run = integers_at(work)[0]
            if run >= runs:
                break
            play_part(at, work, PARTS * run)
            if unfinished:
                play_part(at, work, unfinished)
            play_part(at, work, PARTS * run + 1)
            unfinished = PARTS * run + 2
        if unfinished:
            play_part(at, work, unfinished)

    return play
