"""The `mask` key: an image, or a region file."""

from pathlib import Path

import numpy as np

from ...imaging.blocks import Block
from ..disk_space import check_disk_space
from ..files import find_files
from ..region_areas import read_areas
from ..region_file import region_format
from .disk_array import DiskArray
from .image import Axes, Planes, scratch_file
from .maps import open_map
from .sky import SkyGrid

_STRIP_PIXELS = 2**19


def open_mask(pattern: str, grid: SkyGrid, scratch: Path) -> Planes:
    """Opens or draws an image on `grid` that is not zero where pixels are to be processed."""
    paths = find_files(pattern, "mask")
    if len(paths) > 1 or not region_format(paths[0]):
        return open_map(pattern, "mask", grid, scratch, "nearest-neighbor")
    areas, (rows, columns) = read_areas(paths[0], "mask", grid), grid.shape
    check_disk_space(scratch, 4 * rows * columns, "Drawing the mask")
    array, step = DiskArray.create(scratch_file(scratch), (1, rows, columns)), max(1, _STRIP_PIXELS // columns)
    for start in range(0, rows, step):
        strip = Block(slice(start, min(start + step, rows)), slice(0, columns))
        inside = np.zeros(strip.shape, bool)
        for area in areas:
            if part := area.bounds(strip):
                inside[part.within(strip)] |= area.covers(part)
        array.append(inside)
    return Planes(array, Axes(1, 2, 3, None))
