"""Timing haloband and its peers in turn, in one run."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Work = Callable[[], Any]


def best_times(works: Mapping[str, Work], seconds: float = 0.25) -> dict[str, float]:
    """The best time of each, over two turns that together take about `seconds` for each."""
    best = dict.fromkeys(works, math.inf)
    for turn in range(2):
        for name, work in works.items():
            if turn and best[name] > max(seconds, 2 * min(best.values())):
                continue
            # Lets the threads of the one before stop spinning.
            time.sleep(0.02)
            end = time.perf_counter() + seconds / 2
            while (start := time.perf_counter()) < end:
                work()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def check_agree(name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> None:
    """Integers may differ by the peer's rounding; floats by `tolerance` of their L2 norm."""
    rows = slice(None, None, max(1, len(ours) // 200))
    a, b = ours[rows].astype(float), np.asarray(theirs).reshape(ours.shape)[rows].astype(float)
    if ours.dtype.kind in "iu":
        agree = np.abs(a - b).mean() <= 0.5
    else:
        agree = np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)
    if not agree:
        raise SystemExit(f"{name}: the results differ")


@dataclass
class Table:
    """Prints a line for each case, and then the ratios' geometric mean and minimum."""

    seconds: float = 0.25
    ratios: dict[str, float] = field(default_factory=dict)

    def compare(
        self,
        name: str,
        ours: Work,
        peers: Mapping[str, Work],
        note: Callable[[float], str] = lambda _: "",
        tolerance: float = 1e-4,
    ) -> None:
        result = ours()
        for peer, work in peers.items():
            check_agree(f"{name} beside {peer}", result, work(), tolerance)
        del result
        times = best_times({"haloband": ours, **peers}, self.seconds)
        mine = times.pop("haloband")
        fastest = min(times, key=times.__getitem__)
        self.ratios[name] = times[fastest] / mine
        print(
            f"{name:44} {mine * 1e3:9.3f} ms  {fastest:12} {times[fastest] * 1e3:9.3f} ms "
            f"{self.ratios[name]:6.2f}x  {note(mine)}",
            flush=True,
        )

    def summary(self) -> None:
        worst = min(self.ratios, key=self.ratios.__getitem__)
        mean = math.exp(np.mean(np.log(list(self.ratios.values()))))
        print(
            f"{len(self.ratios)} cases: geometric mean {mean:.2f}x, "
            f"least {self.ratios[worst]:.2f}x ({worst})"
        )
