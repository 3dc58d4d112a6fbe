"""What every source and target offers, be it a file, an object store or an array.

A source or target is a small, picklable description: Ray actors each open their own reader and
writer from it, so that pixels do not pass through the driver.
"""

from typing import Any, Protocol

from haloband.planner.image import Array, Box, Image, Storage


class Reader(Protocol):
    """Reads boxes, from several threads at once."""

    def read(self, box: Box) -> Array:
        """The pixels of `box`, in the image's type and either byte order. Never written to."""

    def close(self) -> None: ...


class Source(Protocol):
    """An image that can be read. Making one reads no pixels."""

    @property
    def image(self) -> Image: ...

    @property
    def storage(self) -> Storage: ...

    def reader(self) -> Reader: ...


class Writer(Protocol):
    """Writes parts of a result in any order, from several threads and processes at once."""

    def buffer(self, box: Box) -> Array:
        """Where to compute `box`: an array in the result's type, laid out as suits `write`."""

    def write(self, box: Box, pixels: Array) -> Any:
        """Stores a filled `buffer`. Returns a small, picklable receipt for `Target.accept`.

        Writing a box twice is harmless: a retried strip has the same pixels.
        """

    def close(self) -> None: ...


class Target(Protocol):
    """A result that appears whole or not at all. Making one changes nothing."""

    @property
    def storage(self) -> Storage: ...

    def prepare(self) -> None:
        """Makes the hidden place that parts go to. Runs on the driver, before any writer."""

    def writer(self) -> Writer: ...

    def accept(self, box: Box, receipt: Any) -> None:
        """Takes note, on the driver, of a written part. Called once a box, one call at a time."""

    def publish(self) -> None:
        """Makes the result appear, once every part is accepted."""

    def discard(self) -> None:
        """Removes what `prepare` and the writers made."""
