"""Rectangles of an image, for work that needs the neighbours of each pixel."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np


class Block(NamedTuple):
    """A rectangle of rows and columns. It can index a (y, x) array."""

    ys: slice
    xs: slice

    @property
    def key(self) -> str:
        """A name for it that can be a file's."""
        return f"block_{self.ys.start}-{self.ys.stop}_{self.xs.start}-{self.xs.stop}"

    @property
    def shape(self) -> tuple[int, int]:
        """The number of its rows and of its columns."""
        return self.ys.stop - self.ys.start, self.xs.stop - self.xs.start

    def within(self, outer: "Block") -> "Block":
        """Returns the same rectangle, counted from the corner of `outer`."""
        return Block(
            *(slice(span.start - frame.start, span.stop - frame.start) for span, frame in zip(self, outer, strict=True))
        )

    def placed_in(self, outer: "Block") -> "Block":
        """Takes a rectangle that is counted from the corner of `outer` back to the whole image. It undoes `within`."""
        return Block(
            *(slice(span.start + frame.start, span.stop + frame.start) for span, frame in zip(self, outer, strict=True))
        )

    def overlap(self, other: "Block") -> "Block | None":
        """Returns the rectangle that both cover, or None if there is none."""
        sides = zip(self, other, strict=True)
        shared = Block(
            *(slice(max(first.start, second.start), min(first.stop, second.stop)) for first, second in sides)
        )
        return shared if min(shared.shape) > 0 else None

    def padded(self, margin: Sequence[int] | np.ndarray, shape: tuple[int, int]) -> tuple["Block", "Block"]:
        """Adds a margin, as far as the image goes.

        Args:
            margin: The pixels to add on each side, along y and along x.
            shape: The image's (y, x).

        Returns:
            The larger block, and this one counted from its corner.
        """
        sides = zip(self, margin, shape, strict=True)
        outer = Block(
            *(slice(max(0, span.start - int(pad)), min(end, span.stop + int(pad))) for span, pad, end in sides)
        )
        return outer, self.within(outer)

    def scaled(self, cell: tuple[int, int], shape: tuple[int, int]) -> "Block":
        """Converts a block of cells to the block of their pixels.

        Args:
            cell: The pixels of one cell, along y and along x.
            shape: The image's (y, x) in pixels, at which the last cells are cut.
        """
        sides = zip(self, cell, shape, strict=True)
        return Block(*(slice(span.start * size, min(end, span.stop * size)) for span, size, end in sides))

    def split(self, side: int) -> list["Block"]:
        """Cuts it into nearly equal blocks, with no side longer than `side`."""
        edges = []
        for span in self:
            count = -(-(span.stop - span.start) // side)
            edges.append(np.linspace(span.start, span.stop, count + 1).round().astype(int).tolist())
        return [Block(slice(*ys), slice(*xs)) for ys, xs in product(*map(pairwise, edges))]


def blocks_of(shape: tuple[int, int], side: int) -> list[Block]:
    """Cuts an image into nearly equal blocks.

    Args:
        shape: The image's (y, x).
        side: The longest side of a block, in pixels.
    """
    return Block(slice(0, shape[0]), slice(0, shape[1])).split(side)
