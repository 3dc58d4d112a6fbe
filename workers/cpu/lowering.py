"""Lowering a stage: which leaves run, in which layout, and which rows pass through a ring."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from haloband.planner.graph import Node, Op, Spread, ordered
from haloband.planner.image import Array
from haloband.planner.layers.channels import Concat, select
from haloband.planner.ops import Pad, Rescale, function_of
from haloband.planner.ranges import COLUMNS, Span, ceil_to
from haloband.planner.stages import Stage
from haloband.workers.cpu.abi import MAX_VIEWS
from haloband.workers.cpu.fusion import Group, fuse
from haloband.workers.cpu.packing import PACKERS, packer
from haloband.workers.cpu.tasks import AS_IS, COPY, Columns, External, Held, Relayout, Task, Upright

EDGE = 16
"""Columns that need padding are split off at multiples of this, which keeps stores aligned."""
ON_LOAD = ("copy", "known", "known_square", "square", "validity")


class Lowering:
    """`nodes` is the lowered graph. Its last node writes the stage's result."""

    def __init__(
        self,
        stage: Stage,
        output: Node,
        inputs: Mapping[Node, Held],
        result: Held,
        total: Callable[[Rescale], Array],
    ) -> None:
        self._stage, self._total = stage, total
        self.externals = {
            node: Node(External(held), (), self._channels(node), node.size, node.dtype)
            for node, held in inputs.items()
        }
        self._lowered = {
            node: each.then(Task(False, AS_IS, base=Upright())) if inputs[node].upright else each
            for node, each in self.externals.items()
        }
        self._fetched: dict[tuple[object, ...], Node] = {}
        self._margins: set[Node] = set()
        self._nominal = _layouts(output, stage)
        nodes = ordered(output, inputs)
        groups = fuse(nodes, inputs)
        for node in nodes:
            if node in groups:
                self._lowered[node] = self._group(node, groups[node])
            elif isinstance(node.op, Concat) and node not in inputs:
                self._lowered[node] = self._concatenated(node)
        self.nodes = ordered(self._written(output, result))

    def _concatenated(self, node: Node) -> Node:
        interleaved = self._nominal[node]
        parts = (
            self._fetch(part, interleaved).then(Task(interleaved, COPY)) for part in node.inputs
        )
        return Node(node.op, tuple(parts), node.channels, node.size, node.dtype)

    def _operand(self, node: Node, root: Node, interleaved: bool, *, flat: bool) -> Node:
        """`node` as a formula for `root` reads it."""
        if flat and node.channels < root.channels:
            widened = select(node, [0] * root.channels)
            self._nominal[widened] = False
            self._lowered[widened] = self._group(widened, Group(widened))
            node = widened
        fetched = self._fetch(node, interleaved)
        held = root_of(fetched).op
        broken = flat and isinstance(held, External) and not held.held.dense(fetched.channels)
        return self._fetch(node, interleaved, ring=True) if broken else fetched

    def _channels(self, node: Node) -> int:
        return 1 if self._stage.planewise else node.channels

    def _group(self, root: Node, group: Group) -> Node:
        formula, constants = group.formula(self._total)
        operands, base = group.operands(), group.base
        interleaved = self._nominal[base or root] and self._channels(root) > 1
        task = Task(interleaved, formula, constants, base.op if base else None)
        flat = interleaved and packer(task.base).runs_flat(task.base)
        others = tuple(self._operand(node, root, interleaved, flat=flat) for node in operands)

        def make(*first: Node) -> Node:
            return Node(task, first + others, self._channels(root), root.size, root.dtype)

        if not base:
            return make()
        source = base.inputs[0]
        chooser = packer(base.op)
        raw = source.inputs[0] if self._rides_on_loads(source) else source
        converts = chooser.converts(base.op, interleaved)
        lying = self._where_it_lies(raw, interleaved) if converts else None
        if converts and chooser.in_place(base.op):
            task, source = (
                replace(task, on_load=function_of(source) if raw is not source else "copy"),
                raw,
            )
            if lying and (parts := self._split(source, lying, base, interleaved)):
                return _joined({span: make(node) for span, node in parts.items()})
        if lying and len(others) + 3 <= MAX_VIEWS:
            task, others = replace(task, ahead=len(others) + 1), (*others, lying)
        return make(self._fetch(source, interleaved, ring=True))

    def _rides_on_loads(self, node: Node) -> bool:
        if node in self.externals or function_of(node) not in ON_LOAD:
            return False
        # An input that is narrowed as it is loaded could be rounded once, and elsewhere twice.
        return node.dtype.itemsize >= node.inputs[0].dtype.itemsize

    def _where_it_lies(self, source: Node, interleaved: bool) -> Node | None:
        """`source` with only its rows padded, if it is a dense input of the stage."""
        padding = source.op if isinstance(source.op, Pad) and source not in self.externals else None
        external = self.externals.get(source.inputs[0] if padding else source)
        if not external or not isinstance(external.op, External):
            return None
        if not external.op.held.dense(external.channels) or not _suits(external, interleaved):
            return None
        return external.then(padding, size=source.size) if padding else external

    def _split(self, source: Node, lying: Node, base: Node, interleaved: bool) -> dict[Span, Node]:
        """Inputs by output column, if enough of them need no padding."""
        padding, external, width = lying.op, root_of(lying), base.size[COLUMNS]
        if not isinstance(padding, Pad):
            return {Span(0, width): lying}
        assert isinstance(external.op, External)
        held = external.op.held
        reach = base.op.reach(COLUMNS, 0)
        unit = reach.tile if reach.tile > 1 else EDGE
        left = ceil_to(max(0, -(-padding.before[COLUMNS] // reach.step)), unit)
        fitting = (padding.before[COLUMNS] + external.size[COLUMNS] - reach.size) // reach.step + 1
        right = width if fitting >= width else fitting - fitting % unit
        if right - left < 8 * EDGE or (
            padding.border == "constant" and not _holds(held, padding.value)
        ):
            return {}
        parts = {Span(left, right): lying}
        for span in (Span(0, left), Span(right, width)):
            if span.size:
                parts[span] = self._padded(source, interleaved, private=True)
        return parts

    def _fetch(self, node: Node, interleaved: bool, *, ring: bool = False) -> Node:
        """`node`, readable in the given layout; with `ring`, also dense and converted."""
        if node not in self._lowered:
            op = node.op
            assert isinstance(op, Pad)
            key: tuple[object, ...] = (
                node.inputs[0],
                op.before,
                op.after,
                op.border,
                op.value,
                interleaved,
                ring,
            )
            if key not in self._fetched:
                crops = max(op.before + op.after) <= 0
                self._fetched[key] = (
                    self._fetch(node.inputs[0], interleaved, ring=ring).then(op, size=node.size)
                    if crops
                    else self._padded(node, interleaved)
                )
            return self._fetched[key]
        lowered = self._lowered[node]
        if _suits(lowered, interleaved) and not (ring and isinstance(lowered.op, External)):
            return lowered
        if (key := (node, interleaved)) not in self._fetched:
            self._fetched[key] = _copy(lowered, interleaved)
        return self._fetched[key]

    def _padded(self, node: Node, interleaved: bool, *, private: bool = False) -> Node:
        """A `Pad` node. Its columns are written into the margins of its input's ring."""
        op, source = node.op, node.inputs[0]
        assert isinstance(op, Pad)
        if op.border == "wrap":
            return self._wrapped(node, op, interleaved)
        if private:
            inner = _copy(self._lowered[source], interleaved)
        else:
            inner = self._fetch(source, interleaved, ring=True)
        has_margins = max(op.before[COLUMNS], op.after[COLUMNS]) > 0
        if isinstance(inner.op, Pad) or (has_margins and inner in self._margins):
            inner = _copy(inner, interleaved)
        if has_margins:
            self._margins.add(inner)
        return inner.then(op, size=node.size)

    def _wrapped(self, node: Node, op: Pad, interleaved: bool) -> Node:
        """The far columns are not in any ring, so each repeat is loaded from the input."""
        external = self.externals[node.inputs[0]]
        width, whole = external.size[COLUMNS], Span(0, node.size[COLUMNS])
        parts = {}
        for start in range(op.before[COLUMNS] % width - width, whole.stop, width):
            if (span := Span(start, start + width).overlap(whole)).size:
                moved = Pad((op.before[0], start), (op.after[0], 0), "wrap")
                parts[span] = _copy(external.then(moved, size=node.size), interleaved)
        return _joined(parts)

    def _written(self, output: Node, result: Held) -> Node:
        """The node that writes the result: the last leaf itself, if it can."""
        lowered = self._lowered.get(root_of(output) if output not in self._lowered else output)
        interleaved = is_interleaved(lowered) if lowered else self._nominal[output]
        last = self._fetch(output, interleaved)
        wanted, dense = result.interleaved(last.channels), result.dense(last.channels)
        task = last.inputs[0].op if isinstance(last.op, Columns) else last.op
        if isinstance(task, Task) and _suits(last, wanted):
            runs = dense if wanted else result.column_pitch == result.dtype.itemsize
            if not task.base or runs:
                return last
        return _copy(last, wanted)


def _layouts(output: Node, stage: Stage) -> dict[Node, bool]:
    """Whether each node is interleaved, were the source laid out as its axes say.

    Leaves are chosen by this. It looks at the whole graph, and not at strides or at where stages
    are cut, so neither can change the bits.
    """
    found: dict[Node, bool] = {}
    for node in ordered(output):
        images = [source for source in node.inputs if not isinstance(source.op, Spread)]
        inherited = found[max(images, key=lambda n: n.channels)] if images else stage.interleaved
        chooser = PACKERS.get(type(node.op))
        found[node] = chooser.interleaved(node, inherited, stage) if chooser else inherited
    return found


def root_of(node: Node) -> Node:
    """The node whose rows a chain of paddings looks at."""
    while isinstance(node.op, Pad):
        node = node.inputs[0]
    return node


def is_interleaved(node: Node) -> bool:
    op: Op = root_of(node).op
    if isinstance(op, External):
        return op.held.interleaved(node.channels)
    if isinstance(op, Task):
        return op.interleaved
    return is_interleaved(root_of(node).inputs[0])


def _suits(node: Node, interleaved: bool) -> bool:
    op = root_of(node).op
    # One pixel spread over an image is as good as any layout.
    either = node.channels == 1 or (
        isinstance(op, External) and not op.held.column_pitch and not interleaved
    )
    return either or is_interleaved(node) == interleaved


def _copy(node: Node, interleaved: bool) -> Node:
    if _suits(node, interleaved):
        return node.then(Task(interleaved and node.channels > 1, COPY))
    return node.then(Task(interleaved, AS_IS, base=Relayout()))


def _joined(parts: dict[Span, Node]) -> Node:
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return first
    return Node(
        Columns(tuple(parts)), tuple(parts.values()), first.channels, first.size, first.dtype
    )


def _holds(held: Held, value: float) -> bool:
    """Whether a padding row in the input's own type can stand for `value`."""
    with np.errstate(all="ignore"):
        return (
            bool(np.array(value).astype(held.dtype) == np.float64(value)) and value != held.marker
        )
