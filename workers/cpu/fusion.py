"""Grouping a stage's nodes, so that pointwise ones ride on a leaf's stores."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from haloband.planner.graph import Node, ordered, readers
from haloband.planner.image import Array
from haloband.planner.ops import Join, Pad, Pointwise, Rescale, pointwise
from haloband.workers.cpu.abi import MAX_VIEWS, Instruction

MOST_MEMBERS = 24
"""A formula is repeated for every register of a tile, so long ones are cut."""


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Pointwise | Rescale)


@dataclass(eq=False)
class Group:
    """At most one operation, and pointwise nodes that no other group reads."""

    base: Node | None
    members: list[Node] = field(default_factory=list)
    """Readers first: the first is the group's result."""

    def operands(self) -> list[Node]:
        """What the members read from outside the group."""
        inside = {self.base, *self.members}
        read = (node for member in reversed(self.members) for node in member.inputs)
        return [node for node in dict.fromkeys(read) if node not in inside]

    def formula(
        self, total: Callable[[Rescale], Array]
    ) -> tuple[tuple[Instruction, ...], tuple[Array, ...]]:
        """Instructions, and the constants that they number."""
        code = [Instruction("tile")] if self.base else []
        values = {self.base: 0}
        constants: list[Array] = []

        def add(function: str, *arguments: int) -> int:
            code.append(Instruction(function, arguments))
            return len(code) - 1

        def constant(numbers: Array) -> int:
            constants.append(numbers)
            return add("scalar" if numbers.size == 1 else "vector", len(constants) - 1)

        for view, node in enumerate(self.operands(), 2 if self.base else 1):
            values[node] = add("view", view)
        for node in reversed(self.members):
            op, inputs = node.op, [values[source] for source in node.inputs]
            if isinstance(op, Rescale):
                values[node] = add("rescale", constant(total(op)), *inputs)
            else:
                assert isinstance(op, Pointwise)
                arguments = [inputs[a] if isinstance(a, int) else constant(a) for a in op.arguments]
                values[node] = add(op.function, *arguments)
        return tuple(code), tuple(constants)


def fuse(nodes: Sequence[Node], given: Collection[Node]) -> dict[Node, Group]:
    """Groups by their result."""
    read_by = readers(nodes)
    groups: dict[Node, Group] = {}
    member_of: dict[Node, Group] = {}
    for node in reversed(nodes):
        if node in given or isinstance(node.op, Pad | Join):
            continue
        owners = {member_of.get(reader) for reader in read_by[node]}
        group = owners.pop() if len(owners) == 1 else None
        if group and (node.dtype, node.channels) != (
            group.members[0].dtype,
            group.members[0].channels,
        ):
            group = None
        if is_pointwise(node):
            crowded = group and len({*group.operands(), *node.inputs}) >= MAX_VIEWS
            if not group or crowded or len(group.members) == MOST_MEMBERS:
                group = groups[node] = Group(None)
            group.members.append(node)
            member_of[node] = group
        elif group and not group.base:
            group.base = node
        else:
            groups[node] = Group(node)
    return groups


def ignoring_holes(nodes: Sequence[Node], given: Collection[Node]) -> Node | None:
    """The last node with plain filters that only watch for holes; None if there are none."""
    if not any(
        isinstance(node.op, Rescale) and node.op.plain for node in nodes if node not in given
    ):
        return None
    copies = {node: node for node in given}

    def copy(node: Node) -> Node:
        inputs = tuple(copies[source] for source in node.inputs)
        return Node(node.op, inputs, node.channels, node.size, node.dtype)

    for node in nodes:
        if node in copies:
            continue
        if isinstance(node.op, Rescale) and node.op.plain:
            for part in ordered(node.op.plain, copies):
                if part not in copies:
                    copies[part] = copy(part)
            copies[node] = pointwise("watch", copies[node.op.plain])
        else:
            copies[node] = copy(node)
    return copies[nodes[-1]]
