"""Images cut from a run's cubes: a range of Faraday depths, and a strip of depth against position."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .maps import Maps

_VOXELS_AT_ONCE = 2**23
_COMBINATIONS: dict[str, Callable] = {"peak": np.max, "mean": np.mean, "sum": np.sum}


class DepthRange(Maps):
    """A run's maps, among which each cube is read as one image: the peak, mean or sum of some of its planes."""

    def __init__(self, folder: Path, prefix: str, box: tuple[slice, slice], planes: slice, combination: str) -> None:
        """Opens the maps of a finished run.

        Args:
            folder, prefix: Those of the run.
            box: The rows and columns to read.
            planes: The indices of the depths to combine.
            combination: "peak", "mean" or "sum".
        """
        super().__init__(folder, prefix, box)
        self.planes, self.combine = planes, _COMBINATIONS[combination]

    def read(self, name: str, ys: slice, xs: slice = slice(None)) -> np.ndarray:
        """Reads a map, or the combined planes of a cube.

        Args:
            name: The product's name.
            ys, xs: The rows and columns, within the box.

        Returns:
            (y, x), in the product's unit.
        """
        if len(self._array(name).shape) == 2:
            return super().read(name, ys, xs)
        rows = range(self.shape[0])[ys]
        step = max(1, _VOXELS_AT_ONCE // (self.shape[1] * (self.planes.stop - self.planes.start)))
        strips = (rows[start : start + step] for start in range(0, len(rows), step))
        parts = (self.read_cube(name, self.planes, slice(part.start, part.stop, part.step), xs) for part in strips)
        return np.concatenate([self.combine(part, 0) for part in parts])


def strip_of(maps: Maps, name: str, planes: slice, ends: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples a cube along a straight line, at the nearest pixels and about a pixel apart.

    Args:
        maps, name: The run's products, and the name of a cube among them.
        planes: The indices of the depths to read.
        ends: (2, 2): x and y of the line's start, and of its end, in pixels from 0.
        width: How many pixels are averaged across the line.

    Returns:
        The values (depth, position), NaN where all pixels are blank; and x and y (2, position) of the positions.
    """
    length = float(np.hypot(*(along := ends[1] - ends[0])))
    middle = np.linspace(ends[0], ends[1], 1 + max(1, round(length))).T
    across = np.outer([-along[1], along[0]], np.arange(width) - (width - 1) / 2) / length
    x, y = np.floor(middle[..., None] + across[:, None] + 0.5).astype(int)
    inside = (x >= 0) & (x < maps.shape[1]) & (y >= 0) & (y < maps.shape[0])
    values = np.full((planes.stop - planes.start, *x.shape), np.nan, np.float32)
    for row in np.unique(y[inside]).tolist():
        columns = x[here := inside & (y == row)]
        line = maps.read_cube(name, planes, slice(row, row + 1), slice(int(columns.min()), int(columns.max()) + 1))
        values[:, here] = line[:, 0, columns - columns.min()]
    with warnings.catch_warnings(action="ignore"):
        return np.nanmean(values, -1), middle
