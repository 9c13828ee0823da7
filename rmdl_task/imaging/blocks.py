"""Rectangles of an image, for work that needs the neighbours of each pixel."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np


class Block(NamedTuple):
    ys: slice
    xs: slice

    @property
    def key(self) -> str:
        return f"block_{self.ys.start}-{self.ys.stop}_{self.xs.start}-{self.xs.stop}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.ys.stop - self.ys.start, self.xs.stop - self.xs.start

    def within(self, outer: "Block") -> "Block":
        """Counted from the corner of `outer`."""
        return Block(
            *(slice(own.start - its.start, own.stop - its.start) for own, its in zip(self, outer, strict=True))
        )

    def placed_in(self, outer: "Block") -> "Block":
        """The inverse of `within`."""
        return Block(
            *(slice(own.start + its.start, own.stop + its.start) for own, its in zip(self, outer, strict=True))
        )

    def overlap(self, other: "Block") -> "Block | None":
        sides = zip(self, other, strict=True)
        shared = Block(*(slice(max(own.start, its.start), min(own.stop, its.stop)) for own, its in sides))
        return shared if min(shared.shape) > 0 else None

    def padded(self, margin: Sequence[int] | np.ndarray, shape: tuple[int, int]) -> tuple["Block", "Block"]:
        """With this margin along y and x, so far as an image of that shape goes; and its own place in that."""
        sides = zip(self, margin, shape, strict=True)
        outer = Block(*(slice(max(0, own.start - int(by)), min(end, own.stop + int(by))) for own, by, end in sides))
        return outer, self.within(outer)

    def scaled(self, cell: tuple[int, int], shape: tuple[int, int]) -> "Block":
        """The pixels of a block of cells, in an image of this shape."""
        sides = zip(self, cell, shape, strict=True)
        return Block(*(slice(own.start * size, min(end, own.stop * size)) for own, size, end in sides))

    def split(self, side: int) -> list["Block"]:
        """Nearly equal blocks that cover it, with no side longer than `side`."""
        edges = (
            np.linspace(own.start, own.stop, 1 - (own.start - own.stop) // side).round().astype(int).tolist()
            for own in self
        )
        return [Block(slice(*ys), slice(*xs)) for ys, xs in product(*map(pairwise, edges))]


def blocks_of(shape: tuple[int, int], side: int) -> list[Block]:
    """Those that cover an image of this shape."""
    return Block(slice(0, shape[0]), slice(0, shape[1])).split(side)
