"""Reading a run's own maps back, a strip or a few pixels at a time."""

from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

from ..inputs.cubes.disk_array import DiskArray
from ..inputs.cubes.sky import SkyGrid
from .fits_writer import stored_dtype
from .products import PRODUCTS, check_declared

_STRIP_PIXELS = 2**21
_CLASSES = ("cnn_class", "qufit_model")  # which have no mean


class Maps:
    """A name that is no product's raises `KeyError`."""

    def __init__(self, folder: Path, prefix: str, box: tuple[slice, slice] | None = None) -> None:
        """With `box`, just these rows and columns, from which all pixels are then counted."""
        self.folder, self.prefix = folder, prefix
        self.header = fits.getheader(self._path("noise"))
        self._whole = self.header["NAXIS2"], self.header["NAXIS1"]
        self._box = box or (slice(0, self._whole[0]), slice(0, self._whole[1]))
        self.shape = self._box[0].stop - self._box[0].start, self._box[1].stop - self._box[1].start
        self._arrays: dict[str, DiskArray] = {}

    def _path(self, name: str) -> Path:
        check_declared([name])
        return self.folder / f"{self.prefix}{name}.fits"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    @property
    def grid(self) -> SkyGrid:
        return SkyGrid(WCS(self.header, fix=False), self._whole).cut(*self._box)

    def _array(self, name: str) -> DiskArray:
        if name not in self._arrays:
            with fits.open(self._path(name)) as file:
                dtype, start = stored_dtype(file[0].header), file[0].fileinfo()["datLoc"]
                self._arrays[name] = DiskArray(self._path(name), start, dtype, file[0].shape)
        return self._arrays[name]

    def strips(self, multiple: int = 1) -> list[slice]:
        rows = multiple * max(1, _STRIP_PIXELS // self.shape[1] // multiple)
        return [slice(start, min(start + rows, self.shape[0])) for start in range(0, self.shape[0], rows)]

    def read(self, name: str, ys: slice, xs: slice = slice(None)) -> np.ndarray:
        return self._array(name).read(self._in_file(ys, xs))

    def _in_file(self, ys: slice, xs: slice) -> tuple[slice, ...]:
        spans = [range(edge.start, edge.stop)[part] for edge, part in zip(self._box, (ys, xs), strict=True)]
        return tuple(slice(span.start, span.stop, span.step) for span in spans)

    def depths_radm2(self, name: str) -> np.ndarray:
        """Those of a cube's planes."""
        header = fits.getheader(self._path(name))
        return header["CRVAL3"] + header["CDELT3"] * (np.arange(header["NAXIS3"]) + 1 - header["CRPIX3"])

    def read_cube(self, name: str, planes: slice, ys: slice, xs: slice) -> np.ndarray:
        """(depth, y, x)."""
        return self._array(name).read((planes, *self._in_file(ys, xs)))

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

    def binned(self, name: str, side_pixels: int) -> np.ndarray:
        """Like `overview`, with the mean of each block's values, so that no small source falls between the pixels."""
        step, product, parts = self.step_for(side_pixels), PRODUCTS[name], []
        if step == 1 or product.is_angle or product.is_flags or name in _CLASSES:
            return self.overview(name, side_pixels)
        for ys in self.strips(step):
            values = self.read(name, ys)
            sums = np.stack([np.nan_to_num(values), np.isfinite(values)])
            for axis in (1, 2):
                sums = np.add.reduceat(sums, np.arange(0, sums.shape[axis], step), axis)
            parts.append(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))
        return np.concatenate(parts)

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
