"""Choosing among tiles that give the same bits. What timing has shown is kept on disk, by card."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import torch

from haloband.planner.errors import RefusedError
from haloband.workers.caches import folder
from haloband.workers.cores import usable_cores
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.kernels import Launches, kernel
from haloband.workers.gpu.leaves.code import Call

REPEATS = 5
BETTER = 0.97
"""Another tile must take under this share of the usual one's time."""


class Tuned:
    """One launch, with the tile on record for it, or else its leaf's first that fits the card."""

    def __init__(self, card: Card, choices: Iterable[Callable[[], Call]]) -> None:
        self._card, self._choices = card, [cache(choice) for choice in choices]
        usual = self._choices[0]()
        # Launches of about the same size share a record.
        key = repr((card.name, usual.source, len(self._choices), usual.programs.bit_length() // 2))
        self._record = folder("tuning") / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._number, self.settled = 0, False
        with contextlib.suppress(OSError, ValueError):
            self._number, self.settled = int(self._record.read_text()) % len(self._choices), True

    @property
    def call(self) -> Call:
        return self._choices[self._number]()

    def fit(self) -> None:
        """Passes over tiles that need more shared memory than the card has."""
        while kernel(self._card, self.call.source) is None:
            self._number += 1
            if self._number == len(self._choices):
                raise RefusedError(
                    f"{self._card.name} has too little shared memory: set device to cpu"
                )

    def calls(self) -> list[Call]:
        return [choice() for choice in self._choices]

    def tune(self, slots: Sequence[int], stream: int) -> None:
        """Times each tile on the strip at hand, whose results it writes. Keeps the best."""
        times = {
            number: _time(Launches(self._card, [call]), slots, stream)
            for number, call in enumerate(self.calls())
            if kernel(self._card, call.source)
        }
        best = min(
            times, key=lambda number: times[number] * (BETTER if number == self._number else 1)
        )
        self._number, self.settled = best, True
        with contextlib.suppress(OSError):
            self._record.write_text(str(best))


def compile_all(card: Card, calls: Iterable[Call]) -> None:
    """Several at once: most of the work is outside Python."""
    sources = list(dict.fromkeys(call.source for call in calls))
    with ThreadPoolExecutor(usable_cores(), "haloband-compile") as pool:
        list((pool.map if sources[1:] else map)(lambda source: kernel(card, source), sources))


def _time(launch: Launches, slots: Sequence[int], stream: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for mark in marks:
        launch(slots, stream)
        mark.record()
    marks[-1].synchronize()
    return min(float(start.elapsed_time(end)) for start, end in pairwise(marks))
