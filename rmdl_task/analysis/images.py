"""The interfaces through which stages on maps read the input images, and the maps of earlier stages."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ..faraday.band import Band
from ..imaging.blocks import Block
from ..imaging.noise.pixel_correlation import PixelCorrelation
from .batch import Batch
from .corrections import calibrated

# Several strips are read at once, since each channel takes a call to the system. So many voxels take about 20 MB.
_READ_VOXELS = 2**20


class Images(Protocol):
    """Cubes with a known noise. Rows and columns are counted within `box`."""

    @property
    def band(self) -> Band:
        """The channels of the cubes."""

    @property
    def box(self) -> Block:
        """The part of the cubes that the maps cover."""

    @property
    def beam_pixels(self) -> float:
        """The beam's major FWHM, or a guess if the images state none."""

    @property
    def from_imager(self) -> bool:
        """Whether their files show that an interferometer's imager made them."""

    @property
    def may_be_uncleaned(self) -> bool:
        """Whether an imager made them, and their faint emission is still seen through its dirty beam."""

    def read(self, ys: slice, xs: slice) -> Batch:
        """Reads the spectra of these rows and columns, row by row."""

    def rows_at_once(self, columns: int, multiple: int = 1) -> int:
        """Returns how many rows of this many `columns` to read in one go, as a `multiple` of some number."""

    def beam_and_correlation(self, phi_max_radm2: float) -> tuple[np.ndarray, PixelCorrelation]:
        """Returns the beam's covariance (2, 2) in pixels^2, and the noise's correlation between pixels."""


class ProductMaps(Protocol):
    """A run's maps, by the names of the products."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, ys: slice, xs: slice = ...) -> np.ndarray:
        """Reads these rows and columns of one map, as (y, x)."""

    def strips(self) -> list[slice]:
        """Returns groups of rows that cover the maps, each of which fits in memory."""


def read_strips(images: Images, block: Block, wanted: np.ndarray, multiple: int = 1) -> Iterator[tuple[slice, Batch]]:
    """Yields each strip of the block that holds a `wanted` (y, x) pixel: its rows in the block, and its spectra.

    They are corrected for leakage and the ionosphere. A strip has a `multiple` of rows, unless it is the last.
    """
    columns = block.shape[1]
    step = images.rows_at_once(columns, multiple)
    rows_a_read = step * max(1, _READ_VOXELS // (step * columns * len(images.band)))
    for first in range(0, len(wanted), rows_a_read):
        last = min(first + rows_a_read, len(wanted))
        strips = [slice(start, min(start + step, last)) for start in range(first, last, step)]
        if not (strips := [rows for rows in strips if wanted[rows].any()]):
            continue
        top = strips[0].start
        batch = images.read(slice(block.ys.start + top, block.ys.start + strips[-1].stop), block.xs)
        for rows in strips:
            yield rows, calibrated(batch.take(slice((rows.start - top) * columns, (rows.stop - top) * columns)))
