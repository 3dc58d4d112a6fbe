"""The table of operations, each with the packer that chooses its leaf."""

from haloband.planner import ops
from haloband.planner.boxes import BoxSum
from haloband.planner.graph import Op
from haloband.planner.layers.channels import Reduce, Shuffle
from haloband.planner.layers.pooling import Maximum
from haloband.planner.layers.resampling import Resample
from haloband.planner.layers.winograd import Winograd
from haloband.workers.cpu.packing.base import Packer
from haloband.workers.cpu.packing.box import BoxPacker
from haloband.workers.cpu.packing.conv import ConvPacker
from haloband.workers.cpu.packing.fourier import FourierPacker
from haloband.workers.cpu.packing.layout import RelayoutPacker, UprightPacker
from haloband.workers.cpu.packing.moves import ReducePacker, ResamplePacker, ShufflePacker
from haloband.workers.cpu.packing.stencil import StencilPacker
from haloband.workers.cpu.packing.winograd import WinogradPacker
from haloband.workers.cpu.tasks import Relayout, Upright

PACKERS: dict[type, Packer] = {
    type(None): Packer(),
    Relayout: RelayoutPacker(),
    Upright: UprightPacker(),
    ops.Stencil: StencilPacker(),
    BoxSum: BoxPacker(),
    ops.Fourier: FourierPacker(),
    Maximum: StencilPacker(),
    Winograd: WinogradPacker(),
    Resample: ResamplePacker(),
    Shuffle: ShufflePacker(),
    Reduce: ReducePacker(),
    ops.Conv: ConvPacker(),
}


def packer(op: Op | None) -> Packer:
    return PACKERS[type(op)]
