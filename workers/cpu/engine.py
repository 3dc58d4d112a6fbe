"""Computing a box of a stage's result from windows of its inputs, on the calling thread."""

import struct
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from haloband.planner.image import Array, Box
from haloband.planner.ops import Input, Rescale
from haloband.planner.ranges import Span, ceil_to
from haloband.planner.stages import Stage
from haloband.workers.cpu import abi
from haloband.workers.cpu.buffers import aligned
from haloband.workers.cpu.cache import leaf_function
from haloband.workers.cpu.exact import failures
from haloband.workers.cpu.fusion import ignoring_holes
from haloband.workers.cpu.linking import Linked
from haloband.workers.cpu.lowering import Lowering
from haloband.workers.cpu.program import Pieces, Program
from haloband.workers.cpu.tasks import Held
from haloband.workers.engine import Window, all_weight, as_real, blank

KEPT_ARENA = 64 << 20
"""A thread keeps an arena of up to this many bytes for its next job."""
KEPT_PROGRAMS = 256
STREAMED_BYTES = 6 << 20
"""A strip of this size would leave the cache before anyone read it."""
DRIVER = abi.Variant("driver")
_COUNTS = struct.Struct("2q")
_SLOT = struct.Struct("4q")
_ABSOLUTE = _SLOT.pack(0, 0, 0, 1)
_HEADER = bytes(abi.HEADER.itemsize)


class Runnable(NamedTuple):
    careful: int
    quick: int
    arena: int
    """Bytes."""
    programs: tuple[Program, ...]


class Arena(threading.local):
    """A thread's rings, row tables and scratch."""

    size = 0

    def reserve(self, size: int) -> None:
        self.bytes = aligned(size)
        self.size, self.address, self.memory = size, self.bytes.ctypes.data, self.bytes.data

    def trim(self) -> None:
        if self.size > KEPT_ARENA:
            self.reserve(0)


arena = Arena()


class Launch(NamedTuple):
    """A program, and the arrays of one strip."""

    runnable: Runnable
    slots: list[tuple[int, int, int, int]]
    """Each an `abi.SLOT`: the result's, and then those of the windows' pieces."""
    frames: int

    def run(self, inputs: int = 0, result: int = 0) -> int:
        """On arrays that lie so many bytes further on. Returns the samples clipped."""
        careful, quick, size, _ = self.runnable
        if arena.size < size:
            arena.reserve(size)
        header, moved = [_HEADER, _SLOT.pack(arena.address, 0, 0, 1), _ABSOLUTE], result
        for address, frame, plane, row in self.slots:
            header.append(_SLOT.pack(address + moved, frame, plane, row))
            moved = inputs
        packed = b"".join(header)
        arena.memory[: len(packed)] = packed
        leaf_function(DRIVER)(careful, arena.address, quick, self.frames)
        clipped, unfinished = _COUNTS.unpack_from(arena.memory)
        if unfinished:
            raise failures.__dict__.pop("error", KeyboardInterrupt())
        return int(clipped)


class Engine:
    """Runs one stage. It builds a program once for each kind of strip."""

    def __init__(self, stage: Stage) -> None:
        self._stage: Stage = proxy(stage)
        self._lock = threading.Lock()
        self._linked: dict[Hashable, list[Linked]] = {}
        self._runnables: dict[Hashable, Runnable] = {}

    def bind(
        self,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Array,
        marker: float | None,
        counts: bool,
    ) -> Launch:
        """For real arrays, which must outlive the launch's run."""
        key = (
            rows,
            columns,
            marker,
            counts,
            out.dtype,
            out.flags.aligned,
            out.strides[1::2],
            *[(w.rows, w.columns, w.pieces[0].dtype, w.pieces[0].strides[1::2]) for w in windows],
        )
        runnable = self._runnables.get(key) or self._build(
            key, windows, rows, columns, out, marker, counts
        )
        planewise, slots = self._stage.planewise, []
        for array in (out, *[piece for window in windows for piece in window.pieces]):
            frame, plane, row, _ = array.strides
            slots.append((array.ctypes.data, frame, plane * planewise, row))
        return Launch(runnable, slots, len(out))

    def _build(
        self,
        key: Hashable,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Array,
        marker: float | None,
        counts: bool,
    ) -> Runnable:
        stage = self._stage
        helds = tuple(
            self._held(window.pieces[0], node.op.marker if isinstance(node.op, Input) else None)
            for node, window in zip(stage.inputs, windows, strict=True)
        )
        rounds, large = out.dtype.kind != "f", out.nbytes >= STREAMED_BYTES and out.flags.aligned
        result = self._held(out, marker if rounds else None)
        result = result._replace(large=large, counts=counts and rounds)
        placing = stage.placing(rows, (window.rows for window in windows))
        kind = (placing, columns, helds, result, *(window.columns for window in windows))
        with self._lock:
            if len(self._runnables) > KEPT_PROGRAMS:
                self._runnables.clear()
            if kind not in self._runnables:
                if (helds, result) not in self._linked:
                    self._linked[helds, result] = self._link(helds, result)
                self._runnables[kind] = self._lay_out(
                    self._linked[helds, result], windows, rows, columns
                )
            runnable = self._runnables[key] = self._runnables[kind]
            return runnable

    def _held(self, array: Array, marker: float | None) -> Held:
        _, channel, row, column = array.strides
        single = self._stage.planewise or array.shape[1] == 1
        upright = row == array.itemsize and abs(column) >= abi.LINE
        return Held(array.dtype, 0 if single else channel, column, marker, upright=upright)

    def _link(self, helds: Sequence[Held], result: Held) -> list[Linked]:
        stage = self._stage
        inputs = dict(zip(stage.inputs, helds, strict=True))
        planes = stage.output.channels if stage.planewise else 1
        outputs = (stage.output, ignoring_holes(stage.nodes, inputs))
        return [
            Linked(Lowering(stage, output, inputs, result, self._total), result, planes)
            for output in outputs
            if output
        ]

    def _lay_out(
        self, links: list[Linked], windows: Sequence[Window], rows: Span, columns: Span
    ) -> Runnable:
        slot, pieces = abi.OUTPUT_SLOT + 1, {}
        for node, window in zip(self._stage.inputs, windows, strict=True):
            pieces[node] = Pieces(slot, window.rows, window.columns)
            slot += len(window.pieces)
        programs = tuple(
            Program(
                self._stage,
                linked,
                rows,
                columns,
                {linked.lowering.externals[n]: p for n, p in pieces.items()},
            )
            for linked in links
        )
        tables = abi.HEADER.itemsize + slot * abi.SLOT.itemsize
        memory = ceil_to(tables + sum(program.table_bytes for program in programs), 64)
        addresses, size = [0, 0], 0
        for index, program in enumerate(programs):
            addresses[index], end = program.lay_out(tables, memory, max(p.steps for p in programs))
            tables, size = tables + program.table_bytes, max(size, end)
        return Runnable(addresses[0], addresses[1], size, programs)

    def _total(self, op: Rescale) -> Array:
        return all_weight(op, self._stage.interleaved, Processor().run)


_engines: WeakKeyDictionary[Stage, Engine] = WeakKeyDictionary()


def engine_of(stage: Stage) -> Engine:
    return _engines.get(stage) or _engines.setdefault(stage, Engine(stage))


class Processor:
    """The CPU's leaves."""

    def __init__(self) -> None:
        leaf_function(DRIVER)

    def run(
        self,
        stage: Stage,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Array,
        marker: float | None = None,
        counts: bool = False,
    ) -> int:
        target = as_real(out) if out.dtype.kind == "c" else out
        windows = [_uniform(window) for window in windows]
        clipped = engine_of(stage).bind(windows, rows, columns, target, marker, counts).run()
        if target is not out and not np.may_share_memory(target, out):
            out.real, out.imag = target[:, 0::2], target[:, 1::2]
        return clipped

    def blank(self, stage: Stage, box: Box) -> Array:
        return blank(stage, box)

    def close(self) -> None:
        """Each thread trims its own arena."""


def _uniform(window: Window) -> Window:
    """`window` with real pieces that one view describes: they differ in their rows alone."""
    pieces = window.pieces
    if (
        len(pieces) > 1
        and len({(p.dtype, *p.strides[1 + 2 * (p.shape[1] == 1) :: 2]) for p in pieces}) > 1
    ):
        ends = np.cumsum([span.size for span in window.rows])
        pieces = np.split(np.concatenate(pieces, axis=2), ends[:-1], axis=2)
    if pieces[0].dtype.kind == "c":
        pieces = [as_real(piece) for piece in pieces]
    return window if pieces is window.pieces else window._replace(pieces=pieces)
