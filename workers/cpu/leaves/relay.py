"""`relay(job, 0, 0, 0)`: moves lines of bytes to or from a card, through a ring of pinned slots.

One slot is copied while others travel. `job` is an `abi.RELAY`.
"""

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, integers_at, record_at, tile
from haloband.workers.cpu.leaves.vector import Scalar
from haloband.workers.cpu.unit import Unit

job_at = record_at(abi.RELAY)


def _call(emit: Emitter, function: Scalar, a: Scalar, b: Scalar, c: Scalar, last: Scalar) -> None:
    """A function of fewer arguments does not look at the registers that hold the rest."""
    emit.invoke(function, a, b, c, emit.index(abi.BY_ADDRESS), last)


def build(unit: Unit, variant: Variant) -> Leaf:
    call = tile(unit, variant.dtype, _call)

    def relay(at: int, _: int, __: int, ___: int) -> None:
        job = job_at(at)
        events, size = integers_at(job.events), (job.lines - 1) * job.pitch + job.line
        count = (size + job.slot - 1) // job.slot
        # On the way down, the first slots are asked for before any is copied.
        for number in range(0 if job.up else -job.slots, count):
            turn = (number + job.slots) % job.slots
            slot, start = job.ring + turn * job.slot, number * job.slot
            stop = min(start + job.slot, size)
            if number >= 0:
                call(job.wait, events[turn], 0, 0, 0)
                for line in range(start // job.pitch, (stop - 1) // job.pitch + 1):
                    outer, inner = line // job.inner_count, line % job.inner_count
                    host = job.host + inner * job.inner_stride
                    host += outer % job.middle_count * job.middle_stride
                    host += outer // job.middle_count * job.outer_stride
                    first = line * job.pitch
                    low, high = max(first, start), min(first + job.line, stop)
                    own, staged = host + low - first, slot + low - start
                    if high > low:
                        to, of = (staged, own) if job.up else (own, staged)
                        call(job.copy, to, of, high - low, 0)
            start += 0 if job.up else job.slots * job.slot
            if start < size:
                to, of = (job.there + start, slot) if job.up else (slot, job.there + start)
                call(job.queue, to, of, min(job.slot, size - start), job.stream)
                call(job.record, events[turn], job.stream, 0, 0)

    return relay
