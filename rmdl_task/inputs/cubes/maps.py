"""Masks and noise maps: one plane, on the grid of the cubes or on another."""

import logging
import warnings
from pathlib import Path

from ...errors import InputError
from ..files import find_files
from .disk_array import DiskArray
from .image import Axes, Planes, scratch_file
from .opening import open_image
from .sky import SkyGrid

log = logging.getLogger(__name__)


def open_map(pattern: str, key: str, grid: SkyGrid, scratch: Path, interpolation: str) -> Planes:
    path = find_files(pattern, key)[0]
    image = open_image(path, scratch)
    planes, own = Planes(image.array, image.axes), SkyGrid.of(image)
    if (count := image.length(image.axes.spectral) * image.length(image.axes.stokes)) > 1:
        raise InputError(f"{key} = {path} has {count} planes. Give a single image.")
    if grid.matches(own) or (own.shape == grid.shape and not (own.on_sky and grid.on_sky)):
        return planes
    if not (own.on_sky and grid.on_sky):
        raise InputError(
            f"{key} = {path} has shape {own.shape} and the cubes {grid.shape}, with no sky WCS to match them by. "
            "Regrid it."
        )
    from reproject import reproject_interp

    log.info("Regridding %s onto the cubes.", path.name)
    values = planes.read(slice(1), slice(None), slice(None))[0]
    array = DiskArray.create(scratch_file(scratch), grid.shape)
    rows, overlaps = max(1, 2**20 // grid.shape[1]), False
    for start in range(0, grid.shape[0], rows):
        strip = grid.cut(slice(start, min(start + rows, grid.shape[0])), slice(0, grid.shape[1]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            part, footprint = reproject_interp((values, own.wcs), strip.wcs, shape_out=strip.shape, order=interpolation)
        array.append(part)
        overlaps |= bool(footprint.any())
    if not overlaps:
        raise InputError(f"{key} = {path} does not overlap the cubes on the sky. Give an image of this field.")
    return Planes(array, Axes(1, 2, None, None))
