"""Gathering spectra into batches: those that differ only in which channels they have lost share a band."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..analysis.batch import Batch
from ..faraday.band import MIN_CHANNELS, Band
from ..faraday.noise.correlation import with_correlation
from .quick_median import quick_median
from .spectrum import Spectrum

_SAME_CENTRE = 1e-3  # of a channel's width: 0.2 degrees of phase where the channel loses half the signal
_SAME_WIDTH = 0.03  # of the median channel; single widths are only inferred, and differ beside a gap
_RECENT_GRIDS = 32  # tried for each spectrum, which keeps the time linear where no two spectra share their channels
# The networks and the fit's priors work in units of the shared resolution, so a spectrum joins only those whose own
# is within this factor, and whose reference wavelength is within this share of the spread of lambda^2.
_RESOLUTION_FACTOR, _REFERENCE_SHARE = 1.25, 0.5


@dataclass
class _Grid:
    """The channels that some spectra have between them."""

    freq_hz: np.ndarray
    width_hz: np.ndarray
    rows: list[int] = field(default_factory=list)

    def nearest(self, freq_hz: np.ndarray) -> np.ndarray:
        return np.searchsorted((self.freq_hz[1:] + self.freq_hz[:-1]) / 2, freq_hz)

    def admit(self, spectrum: Spectrum) -> bool:
        """Grows to hold the spectrum, if half its channels are the grid's and the others fall in gaps."""
        nearest = self.nearest(spectrum.freq_hz)
        width_hz = self.width_hz[nearest]
        apart = np.abs(spectrum.freq_hz - self.freq_hz[nearest]) / np.minimum(width_hz, spectrum.width_hz)
        shared = apart < _SAME_CENTRE
        if shared.mean() < 0.5 or (apart[~shared] < 0.9).any():
            return False
        if abs(quick_median(spectrum.width_hz[shared] / width_hz[shared]) - 1) > _SAME_WIDTH:
            return False
        if not shared.all():
            places = np.searchsorted(self.freq_hz, spectrum.freq_hz[~shared])
            self.freq_hz = np.insert(self.freq_hz, places, spectrum.freq_hz[~shared])
            self.width_hz = np.insert(self.width_hz, places, spectrum.width_hz[~shared])
        return True


def _grids(spectra: list[Spectrum]) -> list[_Grid]:
    grids: list[_Grid] = []
    for row in sorted(range(len(spectra)), key=lambda row: -len(spectra[row])):
        if len(spectrum := spectra[row]) < MIN_CHANNELS:
            break
        grid = next((grid for grid in grids[-_RECENT_GRIDS:] if grid.admit(spectrum)), None)
        if grid is None:
            grids.append(grid := _Grid(spectrum.freq_hz, spectrum.width_hz))
        grid.rows.append(row)
    return grids


def _alike(spectra: list[Spectrum], rows: list[int]) -> list[list[int]]:
    """The rows, split by how far their own resolution and reference wavelength are from the usual ones."""
    mean, spread = np.array([spectra[row].lambda_sq_moments_m2 for row in rows]).T
    coarseness = np.round(np.log(spread / np.median(spread)) / np.log(_RESOLUTION_FACTOR))
    shift = np.round((mean - np.median(mean)) / (_REFERENCE_SHARE * np.median(spread) * _RESOLUTION_FACTOR**coarseness))
    groups = defaultdict(list)
    for row, *key in sorted(zip(rows, coarseness, shift, strict=True)):
        groups[tuple(key)].append(row)
    return list(groups.values())


def _batch(spectra: list[Spectrum], rows: list[int], grid: _Grid) -> tuple[Band, Batch]:
    """Spectra with too few channels stay blank."""
    values, lambda0_sq_m2 = np.full((len(rows), 5, len(grid.freq_hz)), np.nan, np.float32), np.full(len(rows), np.nan)
    for place, spectrum in enumerate(spectra[row] for row in rows):
        if len(spectrum) >= MIN_CHANNELS:
            values[place][:, grid.nearest(spectrum.freq_hz)] = spectrum.values
            lambda0_sq_m2[place] = spectrum.lambda_sq_moments_m2[0]
    inverse_variance = np.nan_to_num(values[np.isfinite(lambda0_sq_m2), 2].astype(float) ** -2)
    inverse_variance = (inverse_variance / inverse_variance.sum(1, keepdims=True)).sum(0)
    used = inverse_variance > 0
    band = Band.of(grid.freq_hz[used], grid.width_hz[used], inverse_variance[used] ** -0.5)
    q, u, sigma, i, sigma_i = np.ascontiguousarray(values[..., used].transpose(1, 2, 0))
    total = {"i": i, "sigma_i": sigma_i} if np.isfinite(i).any() else {}
    return with_correlation(band, q + 1j * u, sigma), Batch(
        np.array(rows), q, u, sigma, own_lambda0_sq_m2=lambda0_sq_m2, **total
    )


def share_bands(spectra: list[Spectrum]) -> tuple[list[Band], list[Batch]]:
    """Bands, and a batch on each, whose rows are places in `spectra`. At least one spectrum must be usable."""
    groups = [(rows, grid) for grid in _grids(spectra) for rows in _alike(spectra, grid.rows)]
    # Spectra with and without Stokes I get different flags, so they do not share a batch.
    has_i = [bool(np.isfinite(spectrum.values[3]).any()) for spectrum in spectra]
    groups = [
        (same, grid)
        for rows, grid in groups
        for kind in (True, False)
        if (same := [row for row in rows if has_i[row] == kind])
    ]
    groups[0][0].extend(row for row, spectrum in enumerate(spectra) if len(spectrum) < MIN_CHANNELS)
    bands, batches = zip(*(_batch(spectra, rows, grid) for rows, grid in groups), strict=True)
    return list(bands), list(batches)
