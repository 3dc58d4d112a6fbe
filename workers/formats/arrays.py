"""Arrays in this process, as a source and as a target."""

from dataclasses import dataclass
from typing import Any, Self

from haloband.planner.image import IN_MEMORY, Array, Box, Image, Storage


@dataclass(eq=False)
class ArrayImage:
    """An array that boxes are read from or computed into, with no copy."""

    image: Image
    array: Array
    storage: Storage = IN_MEMORY

    def __post_init__(self) -> None:
        self._arranged = self.image.arrange(self.array)

    def read(self, box: Box) -> Array:
        return self._arranged[self.image.select(box)]

    buffer = read

    def reader(self) -> Self:
        return self

    writer = reader

    def write(self, box: Box, pixels: Array) -> None:
        """The pixels are already in place."""

    def accept(self, box: Box, receipt: Any) -> None: ...

    def prepare(self) -> None: ...

    def publish(self) -> None: ...

    def discard(self) -> None: ...

    def close(self) -> None: ...
