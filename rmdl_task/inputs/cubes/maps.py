"""Masks and noise maps: images or cubes, on the grid of the cubes or on another."""

import logging
import warnings
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..disk_space import check_disk_space
from ..files import find_files
from .disk_array import DiskArray
from .image import Axes, Image, Planes, scratch_file
from .opening import open_image
from .sky import SkyGrid

log = logging.getLogger(__name__)
_STRIP_PIXELS = 2**20


def on_grid(image: Image, stokes_plane: int, key: str, grid: SkyGrid, scratch: Path, interpolation: str) -> Planes:
    """Returns all channels of one Stokes plane, regridded into `scratch` if they are not on `grid` already."""
    planes, image_grid = Planes(image.array, image.axes, stokes_plane), SkyGrid.of(image)
    if grid.has_pixels_of(image_grid):
        return planes
    if not (image_grid.on_sky and grid.on_sky):
        raise InputError(
            f"{key} = {image.path} has other pixels than the cubes, and no sky WCS in both to match them by. Its shape "
            f"is {image_grid.shape}, and theirs {grid.shape}. Regrid it, or copy their WCS into its header."
        )
    from reproject import reproject_interp

    log.info("Regridding %s onto the cubes.", image.path.name)
    count = image.length(image.axes.spectral)
    check_disk_space(scratch, 4 * count * int(np.prod(grid.shape)), f"Regridding {key}")
    array = DiskArray.create(scratch_file(scratch), (count, *grid.shape))
    rows, overlaps = max(1, _STRIP_PIXELS // grid.shape[1]), False
    for channel in range(count):
        values = planes.read(slice(channel, channel + 1), slice(None), slice(None))[0]
        for start in range(0, grid.shape[0], rows):
            strip = grid.cut(slice(start, min(start + rows, grid.shape[0])), slice(0, grid.shape[1]))
            with warnings.catch_warnings(action="ignore"):
                part, footprint = reproject_interp(
                    (values, image_grid.wcs), strip.wcs, shape_out=strip.shape, order=interpolation
                )
            array.append(part)
            overlaps |= bool(footprint.any())
    if not overlaps:
        raise InputError(f"{key} = {image.path} does not overlap the cubes on the sky. Give an image of this field.")
    return Planes(array, Axes(1, 2, 3, None))


def open_map(pattern: str, key: str, grid: SkyGrid, scratch: Path, interpolation: str) -> Planes:
    """Opens a single image on `grid`.

    `interpolation` is reproject's name for it, and `key` names the file in messages.
    """
    paths = find_files(pattern, key)
    image = open_image(paths[0], scratch)
    if (count := len(paths) * image.length(image.axes.spectral) * image.length(image.axes.stokes)) > 1:
        raise InputError(f"{key} = {pattern} has {count} planes. Give a single image.")
    return on_grid(image, 0, key, grid, scratch, interpolation)
