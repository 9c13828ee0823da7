"""Reading a run's own maps back, a strip or a few pixels at a time."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from ..inputs.cubes.disk_array import DiskArray
from ..inputs.cubes.sky import SkyGrid

_STRIP_PIXELS = 2**21


class Maps:
    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix
        self.header = fits.getheader(self._path("noise"))
        self.shape = self.header["NAXIS2"], self.header["NAXIS1"]
        self._arrays: dict[str, DiskArray] = {}

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}.fits"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    @property
    def grid(self) -> SkyGrid:
        return SkyGrid(WCS(self.header, fix=False), self.shape)

    def _array(self, name: str) -> DiskArray:
        if name not in self._arrays:
            with fits.open(self._path(name)) as file:
                dtype = ">i2" if file[0].header["BITPIX"] == 16 else ">f4"
                self._arrays[name] = DiskArray(self._path(name), file[0].fileinfo()["datLoc"], dtype, self.shape)
        return self._arrays[name]

    def strips(self) -> list[slice]:
        rows = max(1, _STRIP_PIXELS // self.shape[1])
        return [slice(start, min(start + rows, self.shape[0])) for start in range(0, self.shape[0], rows)]

    def read(self, name: str, ys: slice, xs: slice = slice(None)) -> np.ndarray:
        return self._array(name).read((ys, xs))

    def step_for(self, side_pixels: int) -> int:
        return -(-max(self.shape) // side_pixels)

    def overview(self, name: str, side_pixels: int) -> np.ndarray:
        """Every n-th pixel, so that no side is longer than `side_pixels`."""
        step = self.step_for(side_pixels)
        return np.concatenate(
            [
                self.read(name, slice(ys.start + -ys.start % step, ys.stop, step), slice(None, None, step))
                for ys in self.strips()
            ]
        )

    def finite(self, name: str) -> np.ndarray:
        """(3, pixel): the values that are not blank in a sparse map, and their y and x."""
        parts = [np.zeros((3, 0))]
        for ys in self.strips() if name in self else []:
            values = self.read(name, ys)
            y, x = np.nonzero(np.isfinite(values))
            parts.append(np.stack([values[y, x], y + ys.start, x]))
        return np.concatenate(parts, 1)

    def at(self, name: str, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """NaN for pixels off the map, and for a map that the run did not make."""
        values = np.full(len(y), np.nan, np.float32)
        for ys in self.strips() if name in self else []:
            if (inside := (y >= ys.start) & (y < ys.stop) & (x >= 0) & (x < self.shape[1])).any():
                values[inside] = self.read(name, ys)[y[inside] - ys.start, x[inside]]
        return values
