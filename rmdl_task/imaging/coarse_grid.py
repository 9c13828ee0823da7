"""A smooth map, held on a coarse grid and interpolated to any pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_NODES_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class CoarseGrid:
    """Maps sampled at every `step`-th pixel: `values[..., j, i]` belongs to the pixel y = j * step, x = i * step."""

    values: np.ndarray
    step: int

    @staticmethod
    def nodes(pixels: int, step: int) -> np.ndarray:
        """Returns the pixels of the nodes along one axis. The last lies on or beyond the last pixel.

        Args:
            pixels: The length of the axis.
            step: The pixels from one node to the next.
        """
        return step * np.arange(-(-(pixels - 1) // step) + 1)

    @classmethod
    def of(
        cls, function: Callable[[np.ndarray, np.ndarray], np.ndarray], shape: tuple[int, int], step: int
    ) -> "CoarseGrid":
        """Samples a function at the nodes.

        Args:
            function: From the pixels x and y, each (node), to values (map, node).
            shape: The image's (y, x).
            step: The pixels from one node to the next.
        """
        ys, xs = (cls.nodes(length, step) for length in shape)
        strips = np.array_split(ys, min(len(ys), 1 + len(ys) * len(xs) // _NODES_AT_ONCE))
        parts = [function(np.tile(xs, len(rows)), rows.repeat(len(xs))).astype(np.float32) for rows in strips]
        return cls(np.concatenate(parts, 1).reshape(-1, len(ys), len(xs)), step)

    def at(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """Interpolates bilinearly to all crossings of some rows and columns.

        Args:
            ys, xs: (row) and (column): whole pixels.

        Returns:
            (..., row, column).
        """
        values = self.values
        for axis, pixels in ((-2, ys), (-1, xs)):
            below, above = pixels // self.step, -(-pixels // self.step)
            share = (pixels / self.step - below).astype(np.float32).reshape(-1, *[1] * (-1 - axis))
            low = values.take(below, axis)
            values = low + share * (values.take(above, axis) - low)
        return values
