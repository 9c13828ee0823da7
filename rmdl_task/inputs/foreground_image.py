"""An image of RMs, on any grid, as the Galactic foreground."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.wcs.utils import pixel_to_pixel

from ..errors import InputError
from ..imaging.coarse_grid import CoarseGrid
from ..imaging.interpolation import corners, mean_of_valid
from .cubes.image import Image, Planes
from .cubes.opening import open_image
from .cubes.sky import SkyGrid
from .cubes.stack import ALL, written_unit
from .healpix_file import ERROR_NAME, to_radm2

log = logging.getLogger(__name__)
_NODES_PER_IMAGE_PIXEL = 16  # interpolating between these misses under 2% of a step between the image's pixels


@dataclass(frozen=True)
class ImageForeground:
    """A `Foreground` that is interpolated bilinearly in an image."""

    values: np.ndarray  # (2, y, x): the RM and its error, rad/m2
    grid: SkyGrid
    origin: str

    def _at_pixels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        inside = self.grid.holds(x, y)
        rows, columns, weights = corners(np.where(inside, x, 0), np.where(inside, y, 0), self.grid.shape)
        return mean_of_valid(self.values[:, rows, columns], weights * inside, 1)

    def at(self, positions: SkyCoord) -> np.ndarray:
        return self._at_pixels(*self.grid.wcs.world_to_pixel(positions))

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        if grid.matches(self.grid):
            return CoarseGrid(self.values, 1)
        step = max(1, int(self.grid.pixel_deg / grid.pixel_deg / _NODES_PER_IMAGE_PIXEL))
        return CoarseGrid.of(
            lambda x, y: self._at_pixels(*pixel_to_pixel(grid.wcs, self.grid.wcs, x, y)), grid.shape, step
        )


def _planes(image: Image) -> list[np.ndarray]:
    """Reads the image's one or two planes (y, x). After a single one comes any extension that is named as an error."""
    spectral, stokes = (image.length(axis) for axis in (image.axes.spectral, image.axes.stokes))
    if spectral * stokes > 2:
        raise ValueError(f"it has {spectral * stokes} planes")
    planes = [plane for at in range(stokes) for plane in Planes(image.array, image.axes, at).read(ALL, ALL, ALL)]
    if len(planes) == 1 and image.path.is_file():
        with fits.open(image.path) as file:
            errors = [hdu.data for hdu in file[1:] if hdu.is_image and ERROR_NAME.search(hdu.name.lower())]
            planes += [np.array(error, np.float32).reshape(image.shape) for error in errors[:1]]
    return planes


def read_image(path: Path, scratch: Path, origin: str) -> ImageForeground:
    """Reads a foreground whose first plane is the RM, and any second its error. Raises `ValueError` with the cause."""
    image = open_image(path, scratch)
    (rm, *error), factor = _planes(image), to_radm2(written_unit(image), "it")
    if error and (error[0] < 0).any():
        raise ValueError("its second plane is partly negative, so it is not an error")
    if not (grid := SkyGrid.of(image)).on_sky:
        raise InputError(
            f"galactic_rm = {path} has no sky WCS. If it has the pixels of the cubes, copy theirs into it."
        )
    log.info("The Galactic RM is the image %s, and its error %s.", path.name, "its second plane" if error else "is 0")
    return ImageForeground(np.stack([rm, error[0] if error else 0 * rm]) * np.float32(factor), grid, origin)
