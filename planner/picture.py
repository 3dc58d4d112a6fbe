"""A plan as an SVG picture: the source cut into cores, and beside it each band's window."""

from collections.abc import Iterator
from xml.sax.saxutils import escape

from haloband.planner.memory import describe_bytes
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span

MOST_BANDS = 24
"""Of more bands than this, the first and last half as many are drawn."""
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")
LEFT, TOP, HEIGHT, IMAGE_WIDTH, GAP = 80, 100, 480, 240, 36
LINE = 14
"""The room that a label needs."""
STYLE = (
    "text{font:12px sans-serif;fill:#222}.title{font-size:15px;font-weight:bold}"
    ".halo{fill-opacity:.3;stroke-dasharray:3 2}.middle{text-anchor:middle}.end{text-anchor:end}"
)


def picture(plan: Plan) -> str:
    source, half = plan.recipe.source, MOST_BANDS // 2
    bands = list(range(plan.bands)) if plan.bands <= MOST_BANDS else []
    bands = bands or [*range(half), *range(plan.bands - half, plan.bands)]
    pitch = max(30, min(80, 400 // len(bands)))
    width = max(LEFT + IMAGE_WIDTH + 2 * GAP + pitch * len(bands), 640)
    deepest = max(sum(halo.size for halo in plan.band(band).halos) for band in bands)
    title = (
        f"{'x'.join(map(str, source.shape))} {source.axes} {source.dtype.name} in "
        f"{_count(plan.bands, 'band')}, on {_count(plan.workers, 'worker')}"
    )
    facts = (
        f"Up to {_count(deepest, 'halo row')} a band. "
        f"A worker is predicted to need {describe_bytes(plan.peak_memory)}."
    )
    key = "Solid: the core that a band owns. Pale: the halos that it reads from its neighbours."
    if len(bands) < plan.bands:
        facts += f" The first and last {half} bands are drawn."
    height, windows = TOP + HEIGHT + 50, LEFT + IMAGE_WIDTH + GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(20, 28, title, "title"),
        _text(20, 48, facts),
        _text(20, height - 18, key),
        _text(LEFT, TOP - 26, "Rows of the source"),
        _text(windows, TOP - 26, "The window of each band"),
        f'<rect x="{LEFT}" y="{TOP}" width="{IMAGE_WIDTH}" height="{HEIGHT}" fill="#ddd"/>',
        *_row_labels(plan, bands),
    ]
    for place, band in enumerate(bands):
        parts += _band(plan, band, windows + place * pitch, pitch - 8)
    return "\n".join([*parts, "</svg>\n"])


def _band(plan: Plan, band: int, x: int, width: int) -> Iterator[str]:
    rows, color = plan.band(band), COLORS[band % len(COLORS)]

    def block(kind: str, span: Span, x: int, width: int) -> str:
        top, bottom = (_y(plan, row) for row in span)
        # A few rows of a tall image would be invisible, so they grow away from the core.
        size = max(bottom - top, 3 if kind == "halo" else 0.5)
        top = bottom - size if span.stop <= rows.core.start else top
        outline = f' stroke="{color}"' if kind == "halo" else ""
        return (
            f'<rect class="{kind}" x="{x}" y="{top:.2f}" width="{width}" height="{size:.2f}" '
            f'fill="{color}"{outline}><title>band {band} {kind} [{span.start}, {span.stop})'
            "</title></rect>"
        )

    yield block("rows", rows.core, LEFT, IMAGE_WIDTH)
    yield block("core", rows.core, x, width)
    yield from (block("halo", halo, x, width) for halo in rows.halos)
    yield _text(x + width / 2, TOP - 8, str(band), "middle")


def _row_labels(plan: Plan, bands: list[int]) -> Iterator[str]:
    last, free = plan.recipe.source.height, 0.0
    for row in (plan.cores[band].start for band in bands):
        if free <= (y := _y(plan, row)) <= TOP + HEIGHT - LINE:
            free = y + LINE
            yield _text(LEFT - 8, y + 4, str(row), "end")
    yield _text(LEFT - 8, TOP + HEIGHT + 4, str(last), "end")


def _y(plan: Plan, row: int) -> float:
    return TOP + HEIGHT * row / plan.recipe.source.height


def _text(x: float, y: float, text: str, kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
