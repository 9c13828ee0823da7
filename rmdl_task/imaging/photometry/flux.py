"""The intensities in a region, from each of its pixels' own spectra, so that pooling moves no flux in or out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from ...faraday.band import TYPICAL_INDEX, Band
from ...faraday.flags import Flag
from ...faraday.response import Response
from ...faraday.search import DepthSearch
from ...faraday.spectra import Spectra
from ...faraday.stokes_i import MIN_SNR, fit_total_intensity
from ..blocks import Block
from ..doubts import CLEANED_CHANNEL_SNR, UNCLEANED_FLUX_ERR, UNCLEANED_INDEX_ERR
from ..noise.pixel_correlation import PixelCorrelation
from ..pooling.lattice import Lattice
from ..pooling.peak_values import THIN_CURVATURE
from ..pooling.scales import equivalent_snr
from ..weights import inverse_variance, stokes_i_sums, weighted
from .controls import Controls, control_offsets
from .pixels import ring_reach, thin_amplitudes, unbiased_intensity

_SEARCHED_PIXELS = 1024  # at once
_FALSE_POWER_RATE = 2e-3  # of empty regions whose mean power passes for emission
# The share of the flux from the excess power that is added, and its error. The root of a mean power equals the mean of
# even emission, and is above that of patchy emission. The estimate from the rings is below either.
_MISSED_SHARE, _MISSED_SHARE_ERR = 0.8, 0.35
_LIMIT_SIGMA = 1.645  # 95%
_SIGNIFICANT = 3.0  # sigma
_NEAREST_RM_BEAMS = 3.0  # a choice: a pixel without an RM is measured at the nearest one within so many beams


class PixelSpectra(NamedTuple):
    """The spectra of some pixels of a block. Arrays are (channel, pixel) in the flux unit, with NaN for flags."""

    places: np.ndarray  # (pixel): in the flattened block
    spectra: Spectra
    sigma: np.ndarray  # of Q or U
    i: np.ndarray | None
    sigma_i: np.ndarray | None


def stacked_depth(search: DepthSearch, parts: Iterable[Spectra]) -> float:
    """Finds the depth at which many spectra together hold the most power.

    Args:
        search: The depths to try.
        parts: The whitened spectra, in any number of groups.

    Returns:
        The depth, in resolutions.
    """
    power = torch.zeros_like(search.depths)
    for part in parts:
        for start in range(0, len(part), _SEARCHED_PIXELS):
            spectra = part.take(slice(start, start + _SEARCHED_PIXELS)).with_artefact()
            power += search.snr_squared(spectra.data, spectra.weight, spectra.common).sum(0)
    return float(search.depths[power.argmax()])


def _filled_rm(rm: np.ndarray, typical_rm: float, lattice: Lattice) -> np.ndarray:
    """Fills the blanks of a map of RMs with the nearest RM; or with `typical_rm`, where none is near."""
    if np.isnan(rm).all():
        return np.full_like(rm, typical_rm)
    beams, nearest = ndimage.distance_transform_edt(
        np.isnan(rm), 1 / np.array(lattice.beam_pixels), return_indices=True
    )
    return np.where(beams < _NEAREST_RM_BEAMS, rm[*nearest], np.float32(typical_rm))


@dataclass
class _Undetected:
    """Sums over the pixels that have no RM."""

    pixels: int = 0
    intensity: float = 0.0  # from `unbiased_intensity`
    noise: float = 0.0
    power: float = 0.0  # in units of the stated variance
    level: float = 0.0  # the variance that the rest of each spectrum shows, in the same units
    pairs: float = 0.0  # the correlation of the noise's power, over all pairs of pixels

    def missed_intensity(self, channels: int, correlation: PixelCorrelation, least_snr: float) -> tuple[float, float]:
        """Estimates from their excess power the summed intensity that `intensity` misses, in the flux unit.

        Returns:
            The estimate, which is 0 unless the signal reaches `least_snr`; and its 95% upper limit.
        """
        if not self.pixels or not self.level > 0:
            return 0.0, 0.0
        # The level is measured too, from the other channels.
        samples = max(1.0, self.pixels**2 / self.pairs * (1 - 1 / channels))
        power = self.power / self.level
        summed_snr = max(0.0, self.intensity / self.noise) * max(1.0, self.pixels / correlation.area_pixels) ** 0.5
        significant = np.hypot(equivalent_snr(np.array(power), np.array(samples)), summed_snr) >= least_snr
        excess = max(0.0, power - 2)
        excess_limit = excess + _LIMIT_SIGMA * 2 * ((1 + 2 * excess) / samples) ** 0.5
        from_power = np.sqrt(np.array([excess, excess_limit]) * self.level / self.pixels) * self.noise
        missed, limit = (from_power - self.intensity).clip(0)
        return missed * significant, limit


class RegionFlux:
    """Sums a region block by block, and then gives its mean intensities."""

    def __init__(self, band: Band, response: Response, lattice: Lattice, typical_rm: float) -> None:
        """Starts the sums at 0.

        Args:
            band, response: The channels, and their response to a Faraday depth.
            lattice: The beam, and the correlation of the noise between pixels.
            typical_rm: In rad/m2. A pixel is measured at this depth if no pixel near it has an RM.
        """
        self.band, self.response, self.lattice, self.typical_rm = band, response, lattice, typical_rm
        self._pixels, self._bright, self._faint, self._variance = 0, 0.0, 0.0, 0.0
        self._pixels_i, self._stokes_i, self._variance_i = 0, 0.0, 0.0
        self._spectrum_i = np.zeros((2, len(band)))  # the weighted sum of Stokes I, and that of the weights
        self._ring_i = np.zeros((2, len(band)))  # the same, of the empty pixels round the region
        self._undetected, self._offsets = _Undetected(), control_offsets(len(band))
        self._controls = Controls(len(self._offsets))
        self._uncleaned = self._uncleaned_i = 0.0  # the sums of P and of I, up to where CLEAN would have reached
        self._cleaned_snr = CLEANED_CHANNEL_SNR * len(band) ** 0.5

    @staticmethod
    def margin(lattice: Lattice) -> int:
        """Returns the pixels by which a block must reach beyond its inner part."""
        return ring_reach(lattice.correlation) + int(_NEAREST_RM_BEAMS * max(lattice.beam_pixels)) + 1

    def add(
        self,
        read: Callable[[np.ndarray], Iterable[PixelSpectra]],
        pooled: dict[str, np.ndarray],
        inside: np.ndarray,
        inner: Block,
    ) -> None:
        """Adds the region's pixels in the `inner` part of a block.

        Args:
            read: Gives the spectra of the pixels in a (y, x) mask of the block.
            pooled: The block's maps (y, x), as from `with_bright_pixels`; and `brightest_rm`, in rad/m2, at which
                pixels are measured.
            inside: (y, x): a mask of its pixels that are in the region and have data.
            inner: The part of the block to add.
        """
        counted = np.zeros_like(inside)
        counted[inner] = inside[inner]
        depth = (_filled_rm(pooled["brightest_rm"], self.typical_rm, self.lattice) / self.band.resolution_radm2).ravel()
        amplitude, (noise, level) = np.zeros(inside.size, np.complex64), np.zeros((2, inside.size), np.float32)
        total = np.zeros((3, inside.size), np.float32)
        controls = np.zeros((len(self._offsets), inside.size), np.complex64)
        near = ndimage.maximum_filter(counted, 2 * ring_reach(self.lattice.correlation) + 1)
        for places, spectra, sigma, i, sigma_i in read(near):
            fit = thin_amplitudes(spectra, torch.from_numpy(depth[places]), self._offsets)
            amplitude[places], noise[places], level[places], controls[:, places] = fit
            if i is not None and sigma_i is not None:
                total[:, places] = stokes_i_sums(self.response, i, sigma_i, inverse_variance(i, sigma))
                weight = inverse_variance(i, sigma_i) * counted.ravel()[places]
                self._spectrum_i += weighted(i, weight).sum(1), weight.sum(1)
                empty = ~inside.ravel()[places] & (np.abs(i) < _SIGNIFICANT * sigma_i)
                weight = inverse_variance(i, sigma_i) * empty
                self._ring_i += weighted(i, weight).sum(1), weight.sum(1)
        parts = amplitude, np.nan_to_num(noise, posinf=0), level, np.nan_to_num(controls, copy=False)
        fitted = (part.reshape(*part.shape[:-1], *inside.shape) for part in parts)
        self._add_polarisation(tuple(fitted), pooled, inside, counted, inner)
        self._add_stokes_i(total.reshape(3, *inside.shape), inside, inner)

    def _add_polarisation(
        self,
        fitted: tuple[np.ndarray, ...],
        pooled: dict[str, np.ndarray],
        inside: np.ndarray,
        counted: np.ndarray,
        inner: Block,
    ) -> None:
        """Adds the maps `fitted` by `thin_amplitudes`. `counted` is the part of `inside` that lies in `inner`."""
        (amplitude, noise, level, controls), correlation = fitted, self.lattice.correlation
        has_rm, bright, flags = np.isfinite(pooled["rm"]), pooled["scale"] == 1, pooled["flags"].astype(int)
        faint = unbiased_intensity(amplitude, noise, has_rm, correlation)
        # A pixel's own RM is not quite the pooled one, at which it was measured.
        depth_variance = np.nan_to_num(pooled["rm_err"] ** 2 - pooled["rm_noise"] ** 2) / self.band.resolution_radm2**2
        faint *= (1 + 2 * THIN_CURVATURE * depth_variance * (flags & Flag.AMBIGUOUS_RM == 0)) ** 0.25
        not_leakage = has_rm | (flags & Flag.LEAKAGE == 0)
        faint *= not_leakage
        self._pixels += int(counted.sum())
        self._bright += float(pooled["pol_int"][counted & bright].sum(dtype=float))
        self._faint += float(faint[counted & ~bright].sum(dtype=float))
        self._variance += correlation.variance_of_sum(np.where(bright, pooled["pol_int_err"], noise) * inside, inner)
        self._controls.add(controls, noise, inside & ~bright, inside & not_leakage & ~has_rm, inner, correlation)
        pol_int = np.where(bright, pooled["pol_int"], faint)
        self._uncleaned += float(np.minimum(pol_int, self._cleaned_snr * noise)[counted].sum(dtype=float))

        sums, undetected = self._undetected, counted & not_leakage & ~has_rm & (noise > 0)
        sums.pixels += int(undetected.sum())
        sums.intensity += faint[undetected].sum(dtype=float)
        sums.noise += noise[undetected].sum(dtype=float)
        sums.power += np.sum(np.abs(amplitude[undetected] / noise[undetected]) ** 2, dtype=float)
        sums.level += np.nansum(level[undetected], dtype=float)
        sums.pairs += PixelCorrelation(correlation.by_lag**2).variance_of_sum(
            1.0 * (inside & not_leakage & ~has_rm), inner
        )

    def _add_stokes_i(self, sums: np.ndarray, inside: np.ndarray, inner: Block) -> None:
        """Adds the maps (3, y, x) of `stokes_i_sums`."""
        valid = inside & (sums[1] > 0)
        with np.errstate(all="ignore"):
            stokes_i, errors = (np.where(valid, part / sums[1], 0) for part in (sums[0], sums[2] ** 0.5))
        self._pixels_i += int(valid[inner].sum())
        self._stokes_i += float(stokes_i[inner].sum(dtype=float))
        self._uncleaned_i += float(np.minimum(stokes_i, self._cleaned_snr * errors)[inner].sum(dtype=float))
        self._variance_i += self.lattice.correlation.variance_of_sum(errors, inner)

    def _bowl(self) -> np.ndarray:
        """How far Stokes I lies below 0 round the region (channel), as a line in ln frequency, in the flux unit."""
        # Emission on larger scales than the shortest baselines see sits in such a bowl, which deepens with frequency.
        (product, weight), log_freq = self._ring_i, self.response.log_freq[:, 0].numpy()
        if (seen := weight > 0).sum() < 2:
            return np.zeros(len(weight))
        line = np.polyfit(log_freq[seen], product[seen] / weight[seen], 1, w=weight[seen] ** 0.5)
        return -np.polyval(line, log_freq).clip(max=0)

    def _index(self, added: np.ndarray | float = 0.0) -> tuple[float, float]:
        """The spectral index of the region's mean Stokes I plus `added`, and its error; NaN where it is too faint."""
        product, weight = self._spectrum_i
        with np.errstate(all="ignore"):
            mean = product / weight + added
            error = weight**-0.5 * (np.sqrt(self._variance_i * weight.sum()) / self._pixels_i)
        values, sigma = (torch.tensor(part[:, None], dtype=torch.float32) for part in (mean, error))
        total = fit_total_intensity(Spectra.whiten(self.response, values, values, sigma), values, sigma)
        return float(total.index), float(total.index_err)

    def means(self, searched_radm2: float, from_imager: bool, may_be_uncleaned: bool) -> dict[str, float]:
        """Computes the region's mean intensities at the reference frequency, and its polarised fraction.

        Args:
            searched_radm2: How far to either side `typical_rm` was sought in these same data, or else 0.
            from_imager: Whether the errors should allow for an interferometer's missing spacings.
            may_be_uncleaned: Whether they should allow for the dirty beam.

        Returns:
            The values, named as the columns of `apertures.fits` are, with intensities in the flux unit. What cannot be
            measured is left out. `uncleaned` says whether the error from the dirty beam outweighs the noise.
        """
        columns, index_bias = {}, 1.0
        variance_factor, false_intensity = self._controls.excess(searched_radm2 > 0)
        uncleaned, uncleaned_i = (may_be_uncleaned * max(0.0, part) for part in (self._uncleaned, self._uncleaned_i))
        if self._pixels_i:
            index, index_err = self._index()
            # What a template with the typical index makes of a source with this one.
            log_freq = self.response.log_freq[:, 0].numpy()
            weight = self.band.inverse_variance * np.exp(2 * TYPICAL_INDEX * log_freq)
            index_bias = float(np.average(np.exp(np.nan_to_num(index - TYPICAL_INDEX) * log_freq), weights=weight))
            columns = {"stokes_i_index": index, "stokes_i_index_err": index_err}
            columns["stokes_i_mean"] = self._stokes_i / index_bias / self._pixels_i
            columns["stokes_i_mean_err"] = (
                (variance_factor * max(self._variance_i, 0)) ** 0.5 / index_bias / self._pixels_i
            )
        least_snr = self.band.false_alarm_snr(searched_radm2, _FALSE_POWER_RATE)
        missed, missed_limit = self._undetected.missed_intensity(len(self.band), self.lattice.correlation, least_snr)
        # The excess power of noise on large scales passes for emission as its intensity does.
        missed *= self._undetected.intensity > _SIGNIFICANT * false_intensity or not false_intensity
        measured = self._bright + self._faint / index_bias
        error = (variance_factor * max(self._variance, 0) + false_intensity**2) ** 0.5
        columns["pol_int_mean"] = (measured + _MISSED_SHARE * missed / index_bias) / self._pixels
        columns["pol_int_mean_err"] = np.hypot(error, _MISSED_SHARE_ERR * missed) / self._pixels
        columns["pol_int_limit"] = (measured + max(missed_limit / index_bias, _LIMIT_SIGMA * error)) / self._pixels
        if self._pixels_i and (total := columns["stokes_i_mean"]) > MIN_SNR * columns["stokes_i_mean_err"]:
            columns["frac_pol"] = fraction = columns["pol_int_mean"] / total
            columns["frac_pol_err"] = (
                np.hypot(columns["pol_int_mean_err"], fraction * columns["stokes_i_mean_err"]) / total
            )
        if from_imager and "frac_pol" in columns:
            columns |= self._errors_with_bowl(columns)
        columns["uncleaned"] = (
            uncleaned > _SIGNIFICANT * error or uncleaned_i > _SIGNIFICANT * max(self._variance_i, 0) ** 0.5
        )
        return self._with_dirty_beam_errors(columns, uncleaned, uncleaned_i) if columns["uncleaned"] else columns

    def _errors_with_bowl(self, columns: dict[str, float]) -> dict[str, float]:
        """Widens each error by the change that filling the bowl would make. P may have lost the same share as I."""
        bowl = self._bowl()
        share = np.average(bowl, weights=self._spectrum_i[1]) / columns["stokes_i_mean"]
        added = {name: share * columns[name] for name in ("pol_int_mean", "stokes_i_mean", "frac_pol")}
        added["stokes_i_index"] = self._index(bowl)[0] - columns["stokes_i_index"]
        return {f"{name}_err": np.hypot(columns[f"{name}_err"], more) for name, more in added.items()}

    def _with_dirty_beam_errors(
        self, columns: dict[str, float], uncleaned: float, uncleaned_i: float
    ) -> dict[str, float]:
        """Widens the errors and the limit, for the sums of P and of Stokes I that may be uncleaned."""
        added = {"pol_int_mean": UNCLEANED_FLUX_ERR * uncleaned / self._pixels}
        if self._stokes_i > 0:
            share, share_i = (
                min(1.0, part / max(whole, 1e-30))
                for part, whole in ((uncleaned, columns["pol_int_mean"] * self._pixels), (uncleaned_i, self._stokes_i))
            )
            added["stokes_i_mean"] = UNCLEANED_FLUX_ERR * share_i * columns["stokes_i_mean"]
            added["stokes_i_index"] = UNCLEANED_INDEX_ERR * share_i
            # Stokes I is cleaned deeper than Q and U, so their errors need not cancel.
            added["frac_pol"] = UNCLEANED_FLUX_ERR * share * columns.get("frac_pol", np.nan)
        limit = {"pol_int_limit": columns["pol_int_limit"] + _LIMIT_SIGMA * added["pol_int_mean"]}
        return (
            columns
            | limit
            | {f"{name}_err": np.hypot(columns[f"{name}_err"], added[name]) for name in added if name in columns}
        )
