"""`launch(record, length, fault, 0)`: queues a kernel. Its arguments follow an `abi.LAUNCH`."""

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Record, integers_at, tile
from haloband.workers.cpu.leaves.vector import Scalar
from haloband.workers.cpu.unit import Unit

FIELDS = abi.LAUNCH.itemsize // 8


def _queue(emit: Emitter, at: Scalar, arguments: Scalar, fault: Scalar) -> None:
    job = Record(emit, at, abi.LAUNCH, fixed=False)
    sizes = (job.programs, 1, 1, job.threads, 1, 1, job.shared)
    emit.attempt(fault, job.launch, job.kernel, *sizes, job.stream, arguments, 0)


def build(unit: Unit, variant: Variant) -> Leaf:
    queue = tile(unit, variant.dtype, _queue)

    def launch(at: int, length: int, fault: int, _: int) -> None:
        arguments = at + 8 * length
        for number in range(FIELDS, length):
            integers_at(arguments)[number - FIELDS] = at + 8 * number
        queue(at, arguments, fault)

    return launch
