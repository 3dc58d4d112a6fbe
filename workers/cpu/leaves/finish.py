"""A tile's last act: its formula (bias, activation, residual and so on), then the store."""

from haloband.workers.cpu.leaves.emitter import Index
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.functions import FINDS_HOLES, FUNCTIONS


class Finish:
    """Finishes vectors of the output that start at one sample, or whole lanes past it."""

    def __init__(self, call: Call, y: Index, x: Index, channel: Index) -> None:
        self.call, self.x, self.channel = call, x, channel
        used = {0, *(step.arguments[0] for step in call.variant.formula if step.function == "view")}
        self.addresses = {
            index: call.views[index].row(y) + call.views[index].offset(x, channel)
            for index in sorted(used)
        }

    def __call__(self, sums: Vector | None, lanes: Index = 0, mask: Vector | None = None) -> None:
        call = self.call
        values: list[Vector] = []
        for function, arguments in call.variant.formula:
            if function == "tile":
                assert sums is not None
                value = sums
            elif function == "view":
                value = call.views[arguments[0]].load(self._address(arguments[0], lanes), mask)
            elif function in ("scalar", "vector"):
                value = self._constant(function, arguments[0], lanes)
            else:
                operands = [values[index] for index in arguments]
                value = FUNCTIONS[function](*operands)
                if function in FINDS_HOLES:
                    found = FINDS_HOLES[function](*operands)
                    call.emit.flag(
                        lambda: call.header.field("holes"), found & mask if mask else found
                    )
            values.append(value)
        call.views[0].store(self._address(0, lanes), values[-1], mask)

    def _address(self, view: int, lanes: Index) -> Scalar:
        return self.addresses[view] + self.call.views[view].lane_pitch * lanes

    def _constant(self, kind: str, number: int, lanes: Index) -> Vector:
        """`call.constants` lists their addresses. Those by channel repeat past their end."""
        call, emit = self.call, self.call.emit
        address, size = emit.read(call.constants + number * 8), emit.dtype.itemsize
        if kind == "scalar":
            return emit.read(address, emit.dtype).splat(emit.lanes)
        if call.variant.along == "x":
            channel = emit.read(call.header.field("plane")) + self.channel
            return emit.read(address + channel * size, emit.dtype).splat(emit.lanes)
        if call.variant.along == "flat":
            return emit.load(address + emit.index(self.x + lanes) % call.channels * size)
        return emit.load(address + (self.channel + lanes) * size)
