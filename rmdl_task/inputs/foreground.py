"""The Galactic foreground that `galactic_rm` names, for any source."""

import logging
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from astropy.coordinates import SkyCoord

from ..errors import InputError
from ..imaging.coarse_grid import CoarseGrid
from ..parset.options import Settings
from . import galactic
from .cubes.sky import SkyGrid

log = logging.getLogger(__name__)


class Foreground(Protocol):
    @property
    def origin(self) -> str:
        """Where a map came from, for the products' headers; empty for a number."""

    def at(self, positions: SkyCoord) -> np.ndarray:
        """(2, position): the RM and its error, rad/m2."""

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        """The same over an image."""


@dataclass(frozen=True)
class UniformForeground:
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


def open_foreground(settings: Settings, on_sky: bool) -> Foreground | None:
    """None if there is none. `on_sky` says whether the source's spectra have positions."""
    if isinstance(settings.galactic_rm, tuple):
        return UniformForeground(*settings.galactic_rm)
    if not isinstance(settings.galactic_rm, str):
        return UniformForeground(settings.galactic_rm)
    if settings.galactic_rm == "none":
        return None
    if on_sky:
        return galactic.open_sky(settings.galactic_rm)
    if not settings.spectra:
        raise InputError(
            f"galactic_rm = {settings.galactic_rm} needs sky positions, which arrays and images without a sky WCS "
            "have not. Set it to a number in rad/m2, or none."
        )
    log.info("Text spectra have no position, so the Galactic RM map is skipped. Give positions to use it.")
    return None
