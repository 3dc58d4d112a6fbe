"""The leaf for everything else: each thread works out its own samples, wherever they come from.

It runs pointwise steps, pooling, resizing, shuffles, depthwise layers and changes of layout.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from haloband.planner.gpu.schedule import Launch
from haloband.planner.ops import Window
from haloband.planner.ranges import COLUMNS, ROWS
from haloband.workers.gpu.leaves.code import Call, Value
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import Site
from haloband.workers.gpu.leaves.view import Place, Run

WARPS = 4
LONG_SUM = 64


def choices(site: Site, launch: Launch) -> Iterator[Callable[[], Call]]:
    # A few long sums leave most of the card idle, unless each thread takes only one.
    count = (
        site.frames * launch.node.channels * math.prod(s.size for s in site.spans[launch.target])
    )
    ops = (node.op for node in launch.inlined)
    loops = any(isinstance(op, Window) and op.weights[0].size > LONG_SUM for op in ops)
    sparse = loops and count < 2048 * site.card.processors
    for samples in (128, 256, 512) if sparse else (1024, 512, 2048):
        yield partial(_call, site, launch, samples)


def _call(site: Site, launch: Launch, samples: int) -> Call:
    reader = Reader(site, launch)
    place, programs = tiling(reader, samples)
    reader.finish(place)()
    return reader.code.call("gather", programs, WARPS)


def tiling(reader: Reader, samples: int) -> tuple[Place, int]:
    """A program's tile of so many samples, and how many programs there are."""
    code, site, launch = reader.code, reader.site, reader.launch
    channels, rows, columns = launch.node.channels, reader.rows.size, reader.columns.size
    views = [site.target(launch), *(site.views[n] for n in launch.reads if n.channels == channels)]
    deep = min(power_of_two(channels), 64 if views[0].interleaved else 16)
    deep = deep if any(view.interleaved for view in views) else 1
    # Few widths are told apart, so that few kernels are compiled.
    wide = min(256 if columns > 96 else 32 if columns > 8 else 4, samples // deep)
    wide = min(wide, 16) if deep >= 16 and all(view.interleaved for view in views) else wide
    tall = samples // (deep * wide)
    counts = [
        -(-length // size) for length, size in ((channels, deep), (columns, wide), (rows, tall))
    ]
    # Channels come last where they lie apart, so that programs sweep memory in order.
    rest = code.program()
    block, rest = rest.digit(counts[0]) if deep > 1 else (rest, rest)
    across, rest = rest.digit(code.number("across", counts[1]))
    down, rest = rest.digit(code.number("down", counts[2]))
    block, frame = (block, rest) if deep > 1 else rest.digit(channels)
    channel = block * deep + code.lanes(deep, 2, 3)
    y, x = down * tall + code.lanes(tall, 0, 3), across * wide + code.lanes(wide, 1, 3)
    mask = (y < code.number("rows", rows)) & (x < in_fours(reader, columns)) & (channel < channels)
    run = Run(x, reader.columns.start, 1)
    place = Place(frame, channel, y + reader.start(ROWS), x + reader.start(COLUMNS), mask, run)
    return place, site.frames * counts[0] * counts[1] * counts[2]


def in_fours(reader: Reader, count: int) -> Value:
    """`count` as an argument. If four divides it the compiler is told, and masks whole vectors."""
    unit = 1 if count % 4 else 4
    return reader.code.number("count", count // unit) * unit


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
