"""The Galactic foreground that `galactic_rm` names, for any source."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits

from ..errors import InputError
from ..imaging.coarse_grid import CoarseGrid
from ..parset.options import Settings
from . import galactic
from .cubes.sky import SkyGrid
from .files import find_files
from .foreground_catalogue import read_catalogues
from .foreground_image import read_image
from .positions import is_position_title
from .table_file import format_by_ending

log = logging.getLogger(__name__)


class Foreground(Protocol):
    """A model of the Galactic RM over the sky."""

    @property
    def origin(self) -> str:
        """Where a map came from, for the products' headers; empty for a number."""

    def at(self, positions: SkyCoord) -> np.ndarray:
        """Returns the RM and its 1-sigma error at these positions, as (2, position) in rad/m2."""

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        """Returns the RM and its error over an image, as two maps in rad/m2."""


@dataclass(frozen=True)
class UniformForeground:
    """A `Foreground` that is the same everywhere."""

    rm_radm2: float
    error_radm2: float = 0.0

    @property
    def origin(self) -> str:
        return ""

    def at(self, positions: SkyCoord) -> np.ndarray:
        return np.outer([self.rm_radm2, self.error_radm2], np.ones(len(positions)))

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        corners = np.multiply.outer([self.rm_radm2, self.error_radm2], np.ones((2, 2)))
        return CoarseGrid(corners.astype(np.float32), max(grid.shape))


def _kind_of_file(path: Path) -> str:
    """Tells whether a file holds an "image", a "catalogue" or a "healpix" map."""
    if path.is_dir():
        return "image"
    if format_by_ending(path) != "fits" and path.suffix != ".fz":
        with path.open("rb") as file:
            start = file.read(6)
        if start != b"SIMPLE":
            return "healpix" if b"HDF" in start else "catalogue"
    with warnings.catch_warnings(action="ignore"), fits.open(path) as file:
        if any(hdu.is_image and len(hdu.shape) >= 2 for hdu in file):
            return "image"
        titles = (title for hdu in file[1:] for title in hdu.header["TTYPE*"].values())
        return "catalogue" if any(map(is_position_title, titles)) else "healpix"


def _open_named(name: str, scratch: Path) -> Foreground:
    """Opens the default map, or the foreground in the files that `name` matches."""
    if name == "hutschenreuter":
        return galactic.open_sky(name)
    paths = find_files(name, "galactic_rm")
    with galactic.refusing(name):
        if (kinds := set(map(_kind_of_file, paths))) == {"catalogue"}:
            return read_catalogues(paths, galactic.origin_of(paths, name))
        if len(paths) > 1:
            raise ValueError(f"it matches {len(paths)} files, and only catalogues can be combined")
        if kinds == {"image"}:
            return read_image(paths[0], scratch, galactic.origin_of(paths, name))
    return galactic.open_sky(str(paths[0]))


def check_cover(values: np.ndarray) -> None:
    """Refuses a foreground (2, ...) that is blank at all of the data, and warns if it is at some."""
    if (blank := np.isnan(values[0])).all():
        raise InputError("galactic_rm is blank at the data, or does not reach them. Give one that covers this field.")
    if blank.any():
        log.warning("Warning: %.3g%% of the positions have no Galactic RM, and so no residual RM.", 100 * blank.mean())


def open_foreground(settings: Settings, on_sky: bool, scratch: Path) -> Foreground | None:
    """Opens the foreground that `galactic_rm` names.

    Args:
        settings: The run's parset values.
        on_sky: Whether the source's spectra have positions.
        scratch: A folder into which a compressed or CASA image is unpacked.

    Returns:
        The foreground. It is None for `none`, and for a map where text spectra have no positions.

    Raises:
        InputError: If it cannot be read, or needs positions that arrays or images lack.
    """
    if isinstance(settings.galactic_rm, tuple):
        return UniformForeground(*settings.galactic_rm)
    if not isinstance(settings.galactic_rm, str):
        return UniformForeground(settings.galactic_rm)
    if settings.galactic_rm == "none":
        return None
    if on_sky:
        return _open_named(settings.galactic_rm, scratch)
    if not settings.spectra:
        raise InputError(
            f"galactic_rm = {settings.galactic_rm} needs sky positions, which arrays and images without a sky WCS "
            "have not. Set it to a number in rad/m2, or none."
        )
    log.info("Text spectra have no position, so the Galactic RM map is skipped. Give positions to use it.")
    return None
