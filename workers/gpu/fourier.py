"""Overlap-save correlation through cuFFT, with two more exact paths behind it.

A pair of tiles whose rounding could show is transformed again in float64, and transforms of where
its zeros and NaN lie settle what they reach. Any result that is still in doubt is summed directly.
Each choice rests on the pair alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch

from haloband.planner.gpu.memory import EXACT_SHARE, pairs_at_once
from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import FLOAT64
from haloband.planner.image import Array
from haloband.planner.ops import TRUSTED, Fourier
from haloband.workers.gpu.kernels import Launches
from haloband.workers.gpu.leaves import fourier as leaves
from haloband.workers.gpu.leaves.code import INT32, Call
from haloband.workers.gpu.leaves.fourier import Pairs
from haloband.workers.gpu.leaves.pairs import Grid, gains_of, spectrum, trusted
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import Site


class Transforms:
    """The launches of one `Fourier` node."""

    def __init__(self, site: Site, launch: Launch) -> None:
        self._site, self._launch, self._node = site, launch, launch.node
        assert isinstance(launch.node.op, Fourier)
        self._op, self._kernel = launch.node.op, launch.node.op.weights[0]
        self._gains, self._signed = gains_of(self._kernel), self._kernel.min() < 0
        self._count = Grid(Reader(site, launch), launch.node).count
        self._every = site.card.constant(np.arange(self._count, dtype=INT32))
        self._calls = cache(partial(_calls, site, launch))
        self._movers: dict[tuple[np.dtype[Any], int], list[Launches]] = {}

    def __call__(self, slots: Sequence[int], stream: int) -> None:
        card, dtype, batch = self._site.card, self._node.dtype, pairs_at_once(self._node)
        table = card.empty((self._count, leaves.LOWEST + 1), np.dtype(f"i{dtype.itemsize}")).zero_()
        self._through(self._quick, self._every, batch, dtype, slots, table)
        doubtful = np.flatnonzero(~self._trusted(leaves.extremes(table.cpu().numpy().copy())))
        if doubtful.size:
            pairs = torch.from_numpy(doubtful.astype(INT32)).to(card.device)
            doubts: list[torch.Tensor] = []
            batch = math.ceil(batch / EXACT_SHARE)
            self._through(
                lambda work: self._exact(work, doubts), pairs, batch, FLOAT64, slots, table
            )
            if torch.stack(doubts).any():
                self._direct(slots, stream)

    def _through(
        self,
        transform: Callable[[torch.Tensor], torch.Tensor],
        pairs: torch.Tensor,
        batch: int,
        dtype: np.dtype[Any],
        slots: Sequence[int],
        table: torch.Tensor,
    ) -> None:
        card = self._site.card
        work, stream = card.empty((batch, *self._op.transform, 2), dtype), card.stream()
        for first, count in _batches(len(pairs), batch):
            if count < batch:
                work[count:] = 0
            rest = pairs.data_ptr() + first * INT32.itemsize, table.data_ptr()
            fill, empty = self._moving(dtype, count)
            fill([*slots, work.data_ptr(), *rest], stream)
            results = transform(work)
            empty([*slots, results.data_ptr(), *rest], stream)
            del results

    def _moving(self, dtype: np.dtype[Any], count: int) -> list[Launches]:
        """What fills so many pairs, and what empties them."""
        if (dtype, count) not in self._movers:
            calls = (call._replace(programs=count * call.programs) for call in self._calls(dtype))
            self._movers[dtype, count] = [Launches(self._site.card, [call]) for call in calls]
        return self._movers[dtype, count]

    def _trusted(self, extremes: Array) -> Array:
        peak, smallest, faintest, negative, highest, lowest = extremes.T
        level = np.where((negative > 0) | self._signed, faintest, smallest)
        with np.errstate(all="ignore"):
            found: Array = trusted((peak, level, highest, lowest), self._gains, self._node.dtype)
        return found

    def _quick(self, work: torch.Tensor) -> torch.Tensor:
        return self._correlated(work, "kernel", lambda: self._kernel)

    def _exact(self, work: torch.Tensor, doubts: list[torch.Tensor]) -> torch.Tensor:
        """Results in doubt become infinite."""
        finite = work.nan_to_num(0, 0, 0)
        results = self._quick(finite)
        floor = (
            TRUSTED[self._node.dtype.itemsize]
            * self._gains[0]
            * finite.abs_().amax((1, 2, 3), True)
        )
        doubtful = ~(results.abs() >= floor)
        del finite
        unreached = ~self._reached(work != 0)
        results.masked_fill_(unreached, 0)
        if (infinite := work.isinf()).any():
            doubtful |= self._reached(infinite)
        results.masked_fill_(doubtful & ~unreached, math.inf)
        if (holes := work.isnan()).any():
            results.masked_fill_(self._reached(holes), math.nan)
        doubts.append(results[:, : self._op.outputs(0), : self._op.outputs(1)].isinf().any())
        return results

    def _reached(self, chosen: torch.Tensor) -> torch.Tensor:
        """The outputs that have a tap on a `chosen` sample."""
        return self._correlated(chosen.double(), "reach", lambda: self._kernel != 0) > 0.5

    def _correlated(
        self, work: torch.Tensor, name: str, kernel: Callable[[], Array]
    ) -> torch.Tensor:
        pairs = torch.view_as_complex(work)

        def uploaded() -> torch.Tensor:
            gains = spectrum(self._op, kernel())
            return self._site.card.constant(gains.astype(f"c{pairs.element_size()}"))

        gains = self._site.made_once(self._node, (name, pairs.dtype), uploaded)
        results = torch.fft.ifft2(torch.fft.fft2(pairs).mul_(gains), norm="forward")
        return torch.view_as_real(results.contiguous())

    @cached_property
    def _direct(self) -> Launches:
        return Launches(self._site.card, [leaves.direct(self._site, self._launch)])


def _calls(site: Site, launch: Launch, dtype: np.dtype[Any]) -> tuple[Call, Call]:
    return Pairs(site, launch, dtype).fill(), Pairs(site, launch, dtype).empty()


def _batches(count: int, size: int) -> Iterator[tuple[int, int]]:
    return ((first, min(size, count - first)) for first in range(0, count, size))
