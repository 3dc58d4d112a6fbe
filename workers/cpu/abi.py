"""The records that Python hands to machine code, and the descriptions that code is built from.

A leaf is `leaf(call, arena, top, bottom)`. It makes rows `top` to `bottom` and columns `call.left`
to `call.right` of its output, for every channel. It touches no sample outside them, pads nothing,
and allocates nothing. The bits of a sample never depend on which call made it.
"""

from typing import Literal, NamedTuple

import numpy as np

MAX_VIEWS = 6
LINE = 64
"""Bytes in a cache line."""
CONSTANT = -1 << 62
"""In place of a column to copy: the padding's constant."""
ROWS = 4
"""The most rows in a tile whose vectors run along rows."""
ROWS_SLACK = 2 * ROWS
"""For each unit of stride, a row table repeats its last entry this often: a ragged tile reads past
the last row, and so does a prefetch."""


def _integers(names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names.split()]


VIEW = np.dtype([*_integers("rows shift channel_pitch column_pitch"), ("marker", np.uint64)])
"""Any tensor. Sample (c, y, x) is at `table[y] + shift + c * channel_pitch + x * column_pitch`,
where `table` lies `rows` bytes into the arena. Each of its entries points into a ring, a core, a
halo or a shared padding row. `marker` holds the bits of the value that means missing."""

CALL = np.dtype(
    [
        *_integers("function fronts lead left right channels constants scratch"),
        *_integers("weights table count inputs groups height width"),
        *_integers("kernel_y kernel_x stride_y stride_x dilation_y dilation_x phase_y phase_x"),
        *_integers("output_y output_x planes products plane_pitch"),
        ("views", VIEW, MAX_VIEWS),
    ]
)
"""One leaf on one column block. View 0 is the output; the operation's inputs follow, and then
the other operands of its formula. `height` and `width` are the first input's; `scratch` is an
offset into the arena. A leaf with rows of scratch finds their pitch in `plane_pitch`. Otherwise,
what `weights`, `table`, `count` and the last three integers hold is up to the leaf."""

PROGRAM = np.dtype(
    _integers("calls blocks length steps patience planes entries entry_count tables")
)
"""`blocks` runs of `length` calls, and the entries from which the row `tables` are filled."""

ENTRY = np.dtype(_integers("slot row"))
SLOT = np.dtype(_integers("address frame_pitch plane_pitch row_pitch"))
"""An array that rows lie in. Slots come last in the arena's header and change with every strip."""
ARENA_SLOT, ABSOLUTE_SLOT, OUTPUT_SLOT = range(3)

HEADER = np.dtype(_integers("clipped unfinished holes plane"))
"""The start of a thread's arena. `unfinished` counts calls back into Python that failed."""

TILE = np.dtype(
    [
        *_integers("rows columns output_rows output_columns pitch down across"),
        *_integers("transform exact signed"),
        *((name, np.float64) for name in ("area", "gain", "norm")),
    ]
)
"""A Fourier tile. `pitch` is the bytes between panels, `down` and `across` are tables of passes,
`transform` and `exact` are functions, and `gain` and `norm` are the kernel's L1 and L2 norms."""
PASS = np.dtype(_integers("radix span turns"))
"""Butterflies of `radix` points that are `span` apart; `turns` holds their twiddle factors."""
RADICES = (2, 3, 4, 6, 8)
INNERMOST = 8

PLANES = np.dtype(
    _integers(
        "address frames channels rows columns frame_pitch channel_pitch row_pitch column_pitch"
    )
)
"""A strip that a statistic is gathered from."""
SUM_DIGITS, SUM_BITS, SUM_UNIT = 68, 32, -1074
"""An exact sum has so many digits of so many bits, and counts in units of 2 to this power."""

Along = Literal["x", "flat", "channels"]
"""What a vector's lanes run along. `flat` is a whole row of interleaved pixels."""

GIVEN_SLOTS = 3
"""A GPU's script has these before its first. The first holds zero, or else CUDA's fault."""
LAUNCH = np.dtype(_integers("launch kernel programs threads shared stream"))
"""One kernel. `launch` is CUDA's function."""
RELAY = np.dtype(
    [
        *_integers("memmove queue record wait"),
        *_integers("host middle_count inner_count outer_stride middle_stride inner_stride"),
        *_integers("lines line pitch there lane stream pinned up asks copies"),
    ]
)
"""One move over the bus, in bytes. It starts with functions: CUDA's copy and its event's two are
the last. The host's lines lie along up to three axes. On the card they are `pitch` apart. A move
down first `asks` for as much as the ring holds, and then `copies` that and the rest."""
RING_SLOTS = 4
LANE = np.dtype([*_integers("ring slot turns upward"), ("events", np.int64, RING_SLOTS)])
"""Pinned slots of `slot` bytes, and an event for each. A move takes `turns` with so many: from
the first on the way down, and from number `upward` on the way up."""
SEMAPHORE = 64
"""Bytes, with room to spare."""
PORTER = np.dtype(
    [*((name, np.uint8, SEMAPHORE) for name in ("go", "done")), *_integers("wait post call")]
)
"""A thread that makes a `call` for another. `wait` and `post` are the semaphores' functions."""


class Access(NamedTuple):
    """How a view's samples are loaded or stored."""

    dtype: str
    along: Along
    stride: int | None = 1
    """Samples from one lane to the next; None if only known at run time."""
    marked: bool = False
    """Whether the view's marker stands for NaN."""
    on_load: str = "copy"
    """A pointwise function of what is loaded."""
    prefetched: bool = False
    """Whether it lies outside the arena, and the leaf should ask for its next rows early."""
    streams: bool = False
    """Whether whole vectors are stored at aligned addresses, past the cache."""
    counts: bool = False
    """Whether samples that do not fit an integer are counted."""


class Instruction(NamedTuple):
    """`function` of earlier values; or a load: of the `tile`, a `view`, a `scalar` or `vector`."""

    function: str
    arguments: tuple[int, ...] = ()


class Variant(NamedTuple):
    """Everything that a leaf's machine code depends on, the vector unit aside."""

    leaf: str
    """Its module, under `leaves`."""
    dtype: str = "<f4"
    views: tuple[Access, ...] = ()
    formula: tuple[Instruction, ...] = ()
    """Turns a tile's sums into what is stored. Its last value is the result."""
    shape: tuple[int, ...] = ()
    """Figures that the leaf's module explains."""
    reduces: str = "sum"
    """How the samples of a window, or of a pixel, become one."""

    @property
    def along(self) -> Along:
        return self.views[0].along
