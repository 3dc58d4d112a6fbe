"""Draws every ratio that other benchmarks printed, one row for each of their logs.

python -m benchmarks.chart PICTURE LOG...
"""

import re
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

RATIO = re.compile(r" ms +([\d.]+)x")
TICKS = [1 / 64, 1 / 16, 1 / 4, 1, 2, 4, 16, 64]


def main() -> None:
    picture, *logs = map(Path, sys.argv[1:])
    figure = Figure(figsize=(8, 0.9 + 0.55 * len(logs)), layout="constrained")
    axes, names = figure.subplots(), []
    for row, log in enumerate(logs):
        ratios = np.array(RATIO.findall(log.read_text()), float).clip(TICKS[0], TICKS[-1])
        mean, jitter = np.exp(np.log(ratios).mean()), np.random.default_rng(0).random(len(ratios))
        colours = np.where(ratios < 1, "#c8442c", "#2a6fb0")
        axes.scatter(ratios, row - 0.25 + jitter / 2, 12, colours, alpha=0.6, linewidths=0)
        axes.vlines(mean, row - 0.38, row + 0.38, "black")
        names.append(f"{log.stem.replace('_', ' ')} ({len(ratios)})")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(TICKS, [f"{tick:g}x" if tick >= 1 else f"1/{1 / tick:g}" for tick in TICKS])
    axes.set_yticks(range(len(logs)), names)
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over haloband's. Bars are geometric means.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main()
