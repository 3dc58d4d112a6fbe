"""`relay(job, length, fault, 0)`: moves lines of bytes to or from a card. `job` is an `abi.RELAY`.

They pass through a lane's ring of pinned slots. One slot is copied while others travel.
"""

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import LINE, Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, record_at, tile
from haloband.workers.cpu.leaves.vector import Scalar
from haloband.workers.cpu.unit import Unit

job_at, lane_at = record_at(abi.RELAY), record_at(abi.LANE)
WAYS = 4
"""A core reads several places at once faster than one."""
AHEAD = 2048
LONG = 8192
"""Bytes of a run that is copied past the cache."""


def _call(
    emit: Emitter, fault: Scalar, function: Scalar, a: Scalar, b: Scalar, c: Scalar, d: Scalar
) -> None:
    """A function of fewer arguments does not look at the registers that hold the rest."""
    emit.attempt(fault, function, a, b, c, d)


def _copy(emit: Emitter, memmove: Scalar, to: Scalar, of: Scalar, size: Scalar) -> None:
    with emit.when(size >= LONG):
        head = (0 - to) & LINE - 1
        part = (size - head) // (2 * LINE * WAYS) * (2 * LINE)
        end = head + part * WAYS
        with emit.loop(head, head + part, 2 * LINE) as first:
            for way in range(WAYS):
                for offset in range(0, 2 * LINE, emit.unit.width):
                    at = first + part * way + offset
                    if not offset % LINE:
                        emit.prefetch(of + at + AHEAD)
                    emit.stream(to + at, emit.load(of + at))
        emit.invoke(memmove, to, of, head)
        emit.invoke(memmove, to + end, of + end, size - end)
    with emit.when(size < LONG):
        emit.invoke(memmove, to, of, size)


def build(unit: Unit, variant: Variant) -> Leaf:
    call, copy = (tile(unit, variant.dtype, body, inline=False) for body in (_call, _copy))
    drain = tile(unit, variant.dtype, lambda emit, _: emit.drain())

    def relay(at: int, _: int, fault: int, __: int) -> None:
        job = job_at(at)
        lane, size = lane_at(job.lane), (job.lines - 1) * job.pitch + job.line
        # Pinned bytes are their own slot.
        slot = size if job.pinned else lane.slot
        count = (size + slot - 1) // slot
        chunk = min(slot, ((size + count - 1) // count + LINE - 1) // LINE * LINE)
        for number in range(-lane.turns * job.asks, count * job.copies):
            turn = (number + lane.turns) % lane.turns + lane.upward * job.up
            held, start = job.host if job.pinned else lane.ring + turn * slot, number * chunk
            stop = min(start + chunk, size)
            if number >= 0:
                call(fault, job.wait, lane.events[turn], 0, 0, 0)
            if number >= 0 and not job.pinned:
                for line in range(start // job.pitch, (stop - 1) // job.pitch + 1):
                    outer, inner = line // job.inner_count, line % job.inner_count
                    host = job.host + inner * job.inner_stride
                    host += outer % job.middle_count * job.middle_stride
                    host += outer // job.middle_count * job.outer_stride
                    first = line * job.pitch
                    low, high = max(first, start), min(first + job.line, stop)
                    own, staged = host + low - first, held + low - start
                    if high > low:
                        to, of = (staged, own) if job.up else (own, staged)
                        copy(job.memmove, to, of, high - low)
                drain(0)
            start += 0 if job.up else lane.turns * chunk
            if start < size:
                to, of = (job.there + start, held) if job.up else (held, job.there + start)
                call(fault, job.queue, to, of, min(chunk, size - start), job.stream)
                call(fault, job.record, lane.events[turn], job.stream, 0, 0)

    return relay
