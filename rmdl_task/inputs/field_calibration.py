"""The `field_calibration` key: a field's own solution, placed on the sky."""

import logging
from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.wcs import WCS

from ..analysis.batch import Batch
from ..faraday.band import Band
from ..imaging.field_calibration.solution import MIN_CALIBRATORS, FieldSolution, solve_field
from ..imaging.positions import mean_direction_deg, unit_vectors
from ..parset.options import Settings
from .cubes.sky import SkyGrid
from .leakage import Places

log = logging.getLogger(__name__)
_NARROWEST_FIELD_DEG, _WIDEST_FIELD_DEG = 0.01, 20.0  # from its centre. That of the MWA reaches 15
_TABLE_SIDE_PIXELS = 1000


@dataclass(frozen=True, eq=False)
class SolvedField:
    """A field's solved leakage and cross-hand phase, with the grid on which they were solved."""

    solution: FieldSolution  # whose positions are pixels of the grid
    grid: SkyGrid  # that of the cubes, or one that holds a table's sources

    def position(self, places: Places) -> np.ndarray:
        """Converts sky positions, or pixels (x, y), to the x + iy (place) that the solution takes."""
        x, y = places if isinstance(places, tuple) else self.grid.wcs.world_to_pixel(places)
        return x + 1j * y

    def error_within_grid(self, places: SkyCoord) -> np.ndarray:
        """Returns `LeakagePattern.error` at these places, or 0 where they are off the grid."""
        position, pattern = self.position(places), self.solution.leakage
        return np.where(self.grid.holds(position.real, position.imag), pattern.error(position) if pattern else 0, 0)

    @property
    def corrects(self) -> bool:
        """Whether any leakage or cross-hand phase was found."""
        return bool(self.solution.leakage or self.solution.mirror)

    def describe(self) -> str:
        """Says what was found, in words for the log and the report."""
        solution, phrases = self.solution, []
        if pattern := solution.leakage:
            largest = np.abs(pattern.at(solution.freq_hz, solution.position).mean(0)).max()
            leftover = np.median(pattern.error(solution.position))
            phrases.append(f"leakage of up to {100 * largest:.2g}% was removed, to about {100 * leftover:.2g}%")
        if solution.mirror:
            phase_deg = solution.mirror.phase_deg(solution.freq_hz).mean()
            phrases.append(f"a cross-hand phase of {phase_deg:.0f} degrees was removed")
        return f"from {len(solution.position)} sources: {'; '.join(phrases) or 'none shows, so nothing was changed'}"


def grid_around(ra_deg: np.ndarray, dec_deg: np.ndarray) -> SkyGrid | None:
    """Builds a grid that holds these positions; None if they are too close together or too far apart to be a field."""
    vectors = unit_vectors(ra_deg, dec_deg)
    centre_deg = mean_direction_deg(vectors)
    radius_deg = np.degrees(np.arccos((vectors @ unit_vectors(*np.array(centre_deg))).min().clip(-1, 1)))
    if not _NARROWEST_FIELD_DEG < radius_deg < _WIDEST_FIELD_DEG:
        return None
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---ARC", "DEC--ARC"], centre_deg
    wcs.wcs.crpix = [_TABLE_SIDE_PIXELS / 2] * 2
    wcs.wcs.cdelt = np.array([-2.02, 2.02]) * radius_deg / _TABLE_SIDE_PIXELS
    return SkyGrid(wcs, (_TABLE_SIDE_PIXELS,) * 2)


def solve_on_grid(
    batch: Batch,
    band: Band,
    grid: SkyGrid,
    position: np.ndarray,
    settings: Settings,
    removed_rm_radm2: np.ndarray | float,
    with_leakage: bool,
) -> SolvedField | None:
    """Solves the field from these calibrators, and logs the result. It is None if they are too few.

    Args:
        batch, band: The calibrators' spectra, and their channels.
        grid: The grid that the solution is tied to.
        position: (source): x + iy in pixels of the `grid`.
        settings: They give `band_edges`.
        removed_rm_radm2: The ionosphere's RM that another program has taken out of each, or NaN.
        with_leakage: False if the leakage is already out of the spectra.
    """
    if len(batch) < MIN_CALIBRATORS or batch.i is None:
        return None
    observed = (batch.q + 1j * batch.u) * np.exp(2j * np.outer(band.lambda_sq_m2, np.nan_to_num(removed_rm_radm2)))
    solution = solve_field(band, observed, batch.sigma, batch.i, position, settings.band_edges or (), with_leakage)
    solved = SolvedField(solution, grid)
    log.info("Field calibration, %s.", solved.describe())
    return solved
