"""Linking a lowered stage: machine code, packed weights and a call record for every leaf."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.channels import Concat
from haloband.planner.ops import Join, Pad, Window
from haloband.planner.ranges import COLUMNS, Span, fold
from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Access, Along, Variant
from haloband.workers.cpu.cache import leaf_address
from haloband.workers.cpu.lowering import Lowering, is_interleaved, root_of
from haloband.workers.cpu.packing import packer
from haloband.workers.cpu.packing.base import Packed, Request
from haloband.workers.cpu.tasks import External, Held, Relayout, Task
from haloband.workers.cpu.unit import host_unit

STREAMED_ROW = 2048
"""Bytes. A shorter row has too few whole cache lines between its ends."""


class Link(NamedTuple):
    """A leaf, ready but for the strip that it runs on."""

    record: Array
    """An `abi.CALL`."""
    rows: Node
    """It runs on the rows that this node makes."""
    columns: Node
    """It runs on the columns wanted of this node, as far as they are `within`."""
    within: Span
    views: tuple[tuple[Node, Node], ...]
    """For each view, the node that gives its rows and the one that gives its columns."""
    packed: Packed
    arrays: tuple[Array, ...]
    """What the record points to."""
    channel: int = 0
    """The first that it writes, of the tensor that it is a part of."""


@dataclass(eq=False)
class Linked:
    lowering: Lowering
    result: Held
    planes: int
    """Channels that run one after another, each as a tensor of one channel."""

    def __post_init__(self) -> None:
        self.nodes = self.lowering.nodes
        self.joins = {p: n for n in self.nodes if isinstance(n.op, Join) for p in n.inputs}
        self.links = [link for node in self.nodes for link in self._link(node)]

    def home(self, node: Node) -> Node:
        """The node whose ring or array holds the samples of `node`."""
        root = root_of(node)
        return self.joins.get(root, root)

    def held(self, node: Node) -> Held | None:
        """None if `node` is in a ring."""
        home = self.home(node)
        if home is self.nodes[-1]:
            return self.result
        return home.op.held if isinstance(home.op, External) else None

    def _link(self, node: Node) -> Iterator[Link]:
        if isinstance(node.op, Task):
            yield self._task(node, node.op)
        elif isinstance(node.op, Pad) and not self.held(node):
            yield from self._margins(node, node.op)

    def _task(self, node: Node, task: Task) -> Link:
        views, windows = (node, *node.inputs), (1, 1 + (task.ahead or 0))
        stride = task.base.stride[COLUMNS] if isinstance(task.base, Window) else 1

        def variant(
            leaf: str, along: Along | tuple[Along, ...], shape: tuple[int, ...] = ()
        ) -> Variant:
            lanes = (along,) * len(views) if isinstance(along, str) else along
            accesses = [
                self._access(view, direction, node, stride if index in windows else 1)
                for index, (view, direction) in enumerate(zip(views, lanes, strict=True))
            ]
            accesses[1] = accesses[1]._replace(on_load=task.on_load)
            for index in {0, *windows}:
                accesses[index] = accesses[index]._replace(prefetched=bool(self.held(views[index])))
            return Variant(leaf, node.dtype.str, tuple(accesses), task.formula, shape)

        pixels = (
            [v for v in views if is_interleaved(v)] if isinstance(task.base, Relayout) else views
        )
        dense = all(self._dense(view, node.channels) for view in pixels)
        result = self.held(node)
        streams = bool(
            result
            and result.large
            and result.dtype == node.dtype
            and result.dense(node.channels)
            and node.size[COLUMNS] * result.column_pitch >= STREAMED_ROW
        )
        request = Request(node, task.interleaved, dense, streams, variant)
        # A vector of per-channel constants may start at any channel.
        repeats = node.channels * self.planes + 4 * host_unit().lanes(node.dtype)
        with np.errstate(over="ignore"):
            constants = [
                np.resize(c, repeats if c.size > 1 else 1).astype(node.dtype)
                for c in task.constants
            ]
        packed = packer(task.base).pack(task.base, request)
        addresses = np.array([constant.ctypes.data for constant in constants], np.int64)
        record, arrays = _record(packed, {**_geometry(node, task), "constants": addresses})
        for index, view in enumerate(views):
            if (held := self.held(view)) and held.marker is not None:
                record["views"]["marker"][index] = _bits(held)
        places = tuple((self.joins.get(view, view),) * 2 for view in views)
        whole, channel = Span(0, node.size[COLUMNS]), self._first_channel(node)
        return Link(record, node, node, whole, places, packed, (*arrays, *constants), channel)

    def _first_channel(self, node: Node) -> int:
        join = self.joins.get(node)
        if not join or not isinstance(join.op, Concat):
            return 0
        return sum(part.channels for part in join.inputs[: join.inputs.index(node)])

    def _dense(self, view: Node, channels: int) -> bool:
        held = self.held(view)
        whole = view.channels == self.home(view).channels == channels
        return whole and (held is None or held.dense(channels))

    def _access(self, view: Node, along: Along, reader: Node, step: int) -> Access:
        held = self.held(view)
        dtype = held.dtype if held else view.dtype
        stride: int | None = 1
        if along == "channels" and view.channels == 1 < reader.channels:
            stride = 0
        elif along == "x":
            pitch = (held.column_pitch if held else dtype.itemsize) * step
            stride = pitch // dtype.itemsize
            if pitch % dtype.itemsize or not 0 <= stride <= 4:
                stride = None
        return Access(
            dtype.str,
            along,
            stride,
            bool(held and held.marker is not None),
            counts=bool(held and held.counts),
        )

    def _margins(self, node: Node, op: Pad) -> Iterator[Link]:
        source, before = node.inputs[0], op.before[COLUMNS]
        width = source.size[COLUMNS]
        sides = [s for s in (Span(0, before), Span(before + width, node.size[COLUMNS])) if s.size]
        for side in sides:
            origins = fold(np.arange(*side) - before, width, op.border)
            with np.errstate(over="ignore"):
                fields: dict[str, int | Array] = {
                    "channels": node.channels,
                    "phase_x": side.start,
                    "table": np.where(origins < 0, abi.CONSTANT, origins + before),
                    "weights": np.array([op.value]).astype(node.dtype),
                }
            packed = Packed(Variant("margins", node.dtype.str))
            record, arrays = _record(packed, fields)
            yield Link(record, source, node, side, ((source, node),), packed, arrays)


def _geometry(node: Node, task: Task) -> dict[str, int]:
    """The fields of a call that every leaf reads in the same way."""
    pairs = {"output": node.size}
    if isinstance(op := task.base, Window):
        pairs |= {"kernel": op.weights.shape[-2:], "stride": op.stride, "dilation": op.dilation}
    fields = {
        f"{name}_{axis}": n
        for name, pair in pairs.items()
        for axis, n in zip("yx", pair, strict=True)
    }
    height, width = node.inputs[0].size
    return fields | {"channels": node.channels, "groups": 1, "height": height, "width": width}


def _record(packed: Packed, common: Mapping[str, int | Array]) -> tuple[Array, tuple[Array, ...]]:
    record, fields = np.zeros((), abi.CALL), {**common, **packed.fields}
    record["function"] = leaf_address(packed.variant)
    for name, value in fields.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
    return record, tuple(value for value in fields.values() if isinstance(value, np.ndarray))


def _bits(held: Held) -> int:
    """The marker as a sample in this machine's byte order."""
    sample = np.array(held.marker, held.dtype.newbyteorder("="))
    return int(sample.view(f"u{held.dtype.itemsize}"))
