"""What a rolled stencil reads: which samples of a row, and where whole vectors of them lie."""

import numpy as np

from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import Node
from haloband.planner.ops import Stencil
from haloband.planner.ranges import COLUMNS, ROWS, Span
from haloband.workers.gpu.leaves.reader import Reader


def passes_of(launch: Launch, base: Node) -> list[Node]:
    """A rolled stencil, after the pass along the row that feeds it if that is inlined."""
    source = base.inputs[0]
    return [source, base] if source in launch.inlined and isinstance(source.op, Stencil) else [base]


def taps_of(node: Node) -> list[tuple[int, int]]:
    """Column by column, so that a sample is finished with soon after it is first used."""
    op = node.op
    assert isinstance(op, Stencil)
    return [(y, x) for x, y in np.argwhere((op.weights[0].T != 0) | (not op.skips_zeros)).tolist()]


class Term:
    def __init__(self, reader: Reader, node: Node, depth: int, lanes: int) -> None:
        """A pixel of a row has `depth` samples, and a thread makes `lanes` samples."""
        loading = passes_of(reader.launch, node)[0]
        self.node, self.along = node, loading if loading.reaches[ROWS][0].size == 1 else None
        """The stencil, and its pass along the row if it has or is one."""
        self.source, self.height = loading.inputs[0], node.reaches[ROWS][0].size
        self.offsets = sorted(
            {lane + x * depth for lane in range(lanes) for _, x in taps_of(loading)}
        )
        """Of the samples that a thread reads, from the first that it writes."""
        held, shift, there = reader.behind(self.source, COLUMNS)
        view, left = reader.site.views[held], reader.columns.start
        aligned = (
            phase
            for phase in range(lanes if view.holds_runs(depth) else 0)
            if view.vector((left - shift) * depth - phase, depth) >= lanes
        )
        phase = next(aligned, None)
        self.aligned, self.phase = phase is not None, phase or 0
        """Whether any vector is, and how far before a thread's first sample that starts."""
        low, high = min(self.offsets, default=0), max(self.offsets, default=0)
        low -= (low + self.phase) % lanes
        high += lanes - 1 - (high + self.phase) % lanes
        self.clear = Span((there.start - left) * depth - low, (there.stop - left) * depth - high)
        """The first samples of the threads that read no padding."""
