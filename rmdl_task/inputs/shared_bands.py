"""Gathering spectra into batches: those that differ only in which channels they have lost share a band."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..faraday.band import SPREADS_PER_RESOLUTION, Band
from ..faraday.noise.correlation import with_correlation
from .ionosphere import log_unknown_rm, names_a_method
from .quick_median import quick_median
from .source import KnownLeakage
from .spectrum import Spectrum
from .spectrum_file import SpectrumFile, StoredBatch, nearest_channels

_SAME_CENTRE = 1e-3  # of a channel's width: 0.2 degrees of phase where the channel loses half the signal
_SAME_WIDTH = 0.03  # of the median channel; single widths are only inferred, and differ beside a gap
_RECENT_GRIDS = 32  # tried for each spectrum, which keeps the time linear where no two spectra share their channels
# The networks and the fit's priors work in units of the shared resolution, so a spectrum joins only those whose own
# is within this factor, and whose reference wavelength is within this share of the spread of lambda^2.
_RESOLUTION_FACTOR, _REFERENCE_SHARE = 1.25, 0.5
# A band also has one depth of leakage and one estimate of it. These are the steps in which its spectra may differ: in
# resolutions, half of what the fit allows a bright term; and as a factor, for estimates above the least that matters.
_LEAKAGE_DEPTH_STEP, _LEAKAGE_FACTOR, _LEAST_LEAKAGE = 0.05, 1.5, 0.005
_SAMPLE_VOXELS = 240_000  # on which the channels' correlation is measured


@dataclass
class _Grid:
    """The channels that some spectra have between them."""

    freq_hz: np.ndarray
    width_hz: np.ndarray
    receiver: np.ndarray

    def admit(self, spectrum: Spectrum) -> bool:
        """Grows to hold the spectrum, if half its channels are the grid's and the others fall in gaps."""
        nearest = nearest_channels(self.freq_hz, self.receiver, spectrum)
        width_hz = self.width_hz[nearest]
        apart = np.abs(spectrum.freq_hz - self.freq_hz[nearest]) / np.minimum(width_hz, spectrum.width_hz)
        apart[spectrum.receiver != self.receiver[nearest]] = np.inf
        shared = apart < _SAME_CENTRE
        if shared.mean() < 0.5 or (apart[~shared] < 0.9).any():
            return False
        if abs(quick_median(spectrum.width_hz[shared] / width_hz[shared]) - 1) > _SAME_WIDTH:
            return False
        if not shared.all():
            places = np.searchsorted(self.freq_hz, spectrum.freq_hz[~shared])
            self.freq_hz = np.insert(self.freq_hz, places, spectrum.freq_hz[~shared])
            self.width_hz = np.insert(self.width_hz, places, spectrum.width_hz[~shared])
            self.receiver = np.insert(self.receiver, places, spectrum.receiver[~shared])
        return True

    def band(self, used: np.ndarray | slice = slice(None), noise: np.ndarray | float = 1.0) -> Band:
        band = Band.of(self.freq_hz[used], self.width_hz[used], noise)
        return replace(band, receiver=self.receiver[used] if self.receiver[used].any() else None)


def _grids(spectra: SpectrumFile, rows: np.ndarray) -> tuple[list[_Grid], np.ndarray]:
    """Returns the grids that these rows need, and the index (row) of each one's grid."""
    grids: list[_Grid] = []
    numbers, order = np.empty(len(rows), int), np.argsort(-spectra.entries["channels"][rows], kind="stable")
    for place, spectrum in zip(order, spectra.each(rows[order]), strict=True):
        recent = range(max(0, len(grids) - _RECENT_GRIDS), len(grids))
        numbers[place] = next((number for number in recent if grids[number].admit(spectrum)), len(grids))
        if numbers[place] == len(grids):
            grids.append(_Grid(spectrum.freq_hz, spectrum.width_hz, spectrum.receiver))
    return grids, numbers


def _groups(keys: np.ndarray) -> list[np.ndarray]:
    """Groups the indices of the equal columns of `keys` (key, index), in the order of their first members."""
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=1)
    groups = np.split(np.argsort(inverse.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    return [groups[number] for number in np.argsort(first)]


def _alike(entries: np.ndarray, depth_radm2: np.ndarray, share: np.ndarray, corrected: np.ndarray) -> list[np.ndarray]:
    """Groups the indices of spectra that are alike in their resolution, reference wavelength and leakage."""
    # Spectra with and without Stokes I get different flags, so they are not alike either.
    mean, spread = entries["mean_m2"], entries["spread_m2"]
    coarseness = np.round(np.log(spread / np.median(spread)) / np.log(_RESOLUTION_FACTOR))
    shift = np.round((mean - np.median(mean)) / (_REFERENCE_SHARE * np.median(spread) * _RESOLUTION_FACTOR**coarseness))
    depth = np.round(
        (depth_radm2 - np.median(depth_radm2)) * np.median(spread) / SPREADS_PER_RESOLUTION / _LEAKAGE_DEPTH_STEP
    )
    level = np.ceil(np.log(np.maximum(share / _LEAST_LEAKAGE, 1)) / np.log(_LEAKAGE_FACTOR))
    return _groups(np.array([coarseness, shift, depth, level, corrected, entries["has_i"]], np.int32))


def sample_of(rows: np.ndarray, band: Band) -> np.ndarray:
    """Thins `rows` evenly, until their spectra fit in a small sample with all the channels of `band`."""
    return rows[:: max(1, len(rows) * len(band) // _SAMPLE_VOXELS)]


def _batch(spectra: SpectrumFile, rows: np.ndarray, blank_rows: np.ndarray, grid: _Grid) -> tuple[Band, StoredBatch]:
    """Builds the band that these rows share, with their mean weights, and their batch."""
    inverse_variance = np.zeros(len(grid.freq_hz))
    for spectrum in spectra.each(rows):
        weight = spectrum.values[2].astype(float) ** -2
        inverse_variance[nearest_channels(grid.freq_hz, grid.receiver, spectrum)] += weight / weight.sum()
    used, all_rows = inverse_variance > 0, np.r_[rows, blank_rows]
    band = grid.band(used, inverse_variance[used] ** -0.5)
    batch = StoredBatch(spectra.path, all_rows, spectra.entries[all_rows], band, spectra.entries["has_i"][rows[0]])
    sample = batch.take(sample_of(np.arange(len(rows)), band))
    return with_correlation(band, sample.q + 1j * sample.u, sample.sigma), batch


def on_grids(spectra: SpectrumFile, rows: np.ndarray) -> Iterator[tuple[Band, StoredBatch]]:
    """Yields these rows in groups that share their channels, each after its band. The bands have equal weights."""
    grids, numbers = _grids(spectra, rows)
    for members in _groups(numbers[None]) if len(rows) else ():
        band, entries = grids[numbers[members[0]]].band(), spectra.entries[rows[members]]
        yield band, StoredBatch(spectra.path, rows[members], entries, band, entries["has_i"].any())


def share_bands(
    spectra: SpectrumFile, details: dict[str, np.ndarray]
) -> tuple[list[Band], list[StoredBatch], list[KnownLeakage]]:
    """Groups the spectra into bands, and returns those with the batch and the leakage of each.

    At least one spectrum must be usable; the unusable ones join the first band. `details` are those of `TableSource`,
    which may give each row's leakage and the ionospheric RM that was removed from it.
    """
    usable, blank = np.flatnonzero(spectra.usable), np.flatnonzero(~spectra.usable)
    removed, share, subtracted, error = (
        details.get(name, np.full(len(spectra), np.nan))
        for name in ("ionosphere_rm", "leakage", "leakage_removed", "leakage_err")
    )
    corrected = subtracted >= 0
    if "ionosphere" in details:
        unknown = set(details["ionosphere"][usable[np.isnan(removed[usable])]].tolist())
        if any(names_a_method(method.decode()) for method in unknown):
            log_unknown_rm()
    depth_radm2, share = -np.nan_to_num(removed), np.nan_to_num(share)
    grids, numbers = _grids(spectra, usable)
    bands, batches, leakage = list[Band](), [], []
    for on_grid in _groups(numbers[None]):
        rows = usable[on_grid]
        for places in _alike(spectra.entries[rows], depth_radm2[rows], share[rows], corrected[rows]):
            members = rows[places]
            band, batch = _batch(spectra, members, blank[:0] if bands else blank, grids[numbers[on_grid[0]]])
            bands.append(band)
            batches.append(replace(batch, leakage_err=error[batch.row]) if (error[members] > 0).any() else batch)
            leakage.append(
                KnownLeakage(float(np.median(depth_radm2[members])), float(share[members].max()), corrected[members[0]])
            )
    return bands, batches, leakage
