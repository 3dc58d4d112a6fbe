"""Strips whose whole window is missing need almost no arithmetic."""

from collections.abc import Callable, Sequence

from haloband.planner.image import Array, Box
from haloband.planner.plan import Plan
from haloband.planner.ranges import ROWS, Span
from haloband.planner.recipe import marker
from haloband.workers.engine import Window


def fill_void(
    plan: Plan,
    windows: Sequence[Window],
    box: Box,
    out: Array,
    run: Callable[[Span, Span, Array], int],
) -> bool:
    """Fills `out` if its window is all missing, and says whether it did.

    Away from the top and bottom such a result repeats from row to row, so `run` makes its first
    rows and the rest are copies. That gives the very bits that computing them would.
    """
    stage, value = plan.stages[-1], marker(plan.recipe.source)
    period = stage.period[ROWS]
    if stage.inputs != (plan.recipe.input,) or box.rows.size < 2 * period:
        return False
    for piece in windows[0].pieces:
        # Most windows show a valid sample in their first row.
        for rows in (Span(0, 1), *Span(1, piece.shape[2]).cuts(16)):
            part = piece[:, :, rows.slice()]
            if not ((part != part) if value is None else (part != part) | (part == value)).all():
                return False
    first = Span(box.rows.start, box.rows.start + period)
    if not stage.is_inner(box.rows) or run(first, box.columns, out[:, :, :period]):
        return False
    for row in range(period):
        out[:, :, period + row :: period] = out[:, :, row : row + 1].copy()
    return True
