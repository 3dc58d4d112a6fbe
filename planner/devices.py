"""Where leaves run. Algorithms are chosen for a device, so each device has its own bits."""

from dataclasses import dataclass

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options

GPU_SIDE = 1 << 28
"""Leaves on a GPU count rows, and the samples of a row, in 32 bits."""


@dataclass(frozen=True)
class Device:
    gpu: bool = False
    half: bool = False
    """Whether layers with many channels round what they multiply to float16."""


CPU = Device()


def device_for(options: Options) -> Device:
    if options.device == "cpu":
        if options.precision != "float32":
            raise RefusedError("precision float16 needs a GPU: set device to cuda")
        return CPU
    return Device(gpu=True, half=options.precision == "float16")
