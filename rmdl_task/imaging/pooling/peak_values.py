"""What a peak of pooled power measures: its depth, angle, intensity, fraction and significance."""

import numpy as np
from scipy import ndimage

from ...faraday.band import SPREADS_PER_RESOLUTION
from ...faraday.stokes_i import MIN_SNR
from ..doubts import COUNTERPART_SNR
from .cells import CellSums
from .lattice import Lattice
from .peaks import Peaks, Sweep
from .scales import MIDDLE, NARROW, SCALES, WIDE, BlockNoise, Scale, equivalent_snr

THIN_CURVATURE = (2 * SPREADS_PER_RESOLUTION) ** 2  # the main lobe's power is exp(-this depth^2)
RANDOM_ANGLE_RAD = np.pi / 12**0.5
_LEAST_GAIN = 1.5  # of smooth emission in the narrow kernel; it is 3 for noise as wide as the beam
_COUNTERPART_FRACTION = 0.01  # a choice: faint, patchy emission that is less polarised is more often the instrument's
_POINT_BEAMS = 2.0  # from further off, a point source adds under half as much to the widest kernel


def _power_err(excess: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The error of a mean power that holds the signal `excess`: from signal times noise, and from noise squared."""
    return 2 * np.sqrt(excess.clip(0) / samples[0] + 1 / samples[1])


def _noise_level(sweep: Sweep, highest: dict[Scale, np.ndarray], coherent_beams: float) -> np.ndarray:
    """(y, x): the local variance of the noise over the stated one, and at least 1."""
    # A mean of many powers would take a few per cent of extra noise, or interference in one channel, for a source. The
    # level is the channels' power less the highest peak: that of the wide mean, or that of each cell if it leaves less.
    cells, noise = sweep.cells, sweep.noise
    total, channels = cells.total_power[coherent_beams] * noise.precision[coherent_beams], cells.channels.clip(2)
    # A peak may lie midway between two samples.
    gain = float(cells.response.variance_at_zero) * float(np.exp(THIN_CURVATURE * np.diff(sweep.depths)[0] ** 2 / 4))
    beside_wide_peak = noise.mean(total, WIDE) - gain * (highest[Scale(coherent_beams, WIDE)] - 2)
    # The share that noise keeps beside its own highest peak, from Rice's level crossings.
    kept = (0.56 / (3.5 * sweep.depths[-1])) ** (1 / (channels - 1))
    beside_own_peak = noise.mean((total - gain * highest[Scale(coherent_beams, 0)]) / kept, WIDE)
    return (np.minimum(beside_wide_peak, beside_own_peak) / noise.mean(2 * channels, WIDE).clip(1e-6)).clip(1)


def _speckle_level(peaks: Peaks, lattice: Lattice) -> np.ndarray:
    """(peak): the variance, over the stated one, of whatever changes from beam to beam at that place and depth.

    Calibration residuals and sidelobes do. In units of the noise, smoothing raises the power of smooth emission by a
    known gain, and that of streaks, which are smooth along one axis at most, by its root. That tells them apart.
    """
    gain = max(_LEAST_GAIN, float(lattice.covariance(0).max() / lattice.covariance(NARROW).max()))
    speckle_gain = gain**0.5
    pairs = (peaks.middle_power, peaks.smoothed_middle_power), (peaks.wide_power, peaks.smoothed_wide_power)
    excess = np.max([gain * (plain - 2) - (smoothed - 2) for plain, smoothed in pairs], 0) / (gain - speckle_gain)
    return (1 + speckle_gain * excess / 2).clip(1)


def _compact(peaks: Peaks, highest: dict[Scale, np.ndarray], noise: BlockNoise) -> np.ndarray:
    """(peak): whether one faint point source nearby gives a peak of the widest kernels most of its power."""
    compact = np.zeros(len(peaks.cell), bool)
    side = 2 * np.round(_POINT_BEAMS * noise.lattice.beam_cells).astype(int) + 1
    for number, scale in enumerate(SCALES):
        if scale.power_beams == WIDE:
            top = ndimage.maximum_filter(highest[Scale(scale.coherent_beams, 0)] * noise.clear, side)
            # The share of a point source's peak power that is left in the mean over the kernel.
            share = 1 / (1 + 2 * WIDE**2 / (1 + scale.coherent_beams**2))
            compact |= (peaks.scale == number) & (share * (top.ravel()[peaks.cell] - 2) > (peaks.power - 2) / 2)
    return compact


def _stokes_i(sums: CellSums, noise: BlockNoise, peaks: Peaks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each peak: Stokes I as an rms over the peak's kernel, its error, and its mean over the narrowest kernel."""
    # That mean is 0 unless it is significant, and NaN without Stokes I.
    product, weight, variance = sums.stokes_i
    with np.errstate(all="ignore"):
        variance = variance / weight / weight * noise.lattice.variance(sums.count, 0) / sums.count
        parts = np.nan_to_num([weight > 0, product / weight, (product / weight) ** 2 - variance, variance], posinf=0)
        intensity = np.empty((2, len(peaks.cell)), np.float32)
        for beams in (NARROW, MIDDLE, WIDE):
            which = np.array([scale.intensity_beams == beams for scale in SCALES])[peaks.scale]
            means = noise.mean(parts, beams).reshape(4, -1)[:, peaks.cell[which]]
            mean, square, variance = means[1:] / means[0]
            error = np.sqrt(variance / noise.samples(0, beams)[0].ravel()[peaks.cell[which]])
            intensity[:, which] = np.where(mean > MIN_SNR * error, np.sqrt(np.maximum(square, mean**2)), np.nan), error
        cover, mean, _, variance = noise.mean(parts, NARROW).reshape(4, -1)[:, peaks.cell]
        error = np.sqrt(variance / cover / noise.samples(0, NARROW)[0].ravel()[peaks.cell])
        return intensity[0], intensity[1], mean / cover * (mean / cover > COUNTERPART_SNR * error)


def measure_peaks(
    peaks: Peaks, highest: dict[Scale, np.ndarray], sweep: Sweep, sums: CellSums
) -> dict[str, np.ndarray]:
    """Turns the powers of a sweep's peaks into physical values, each with an entry a peak.

    Depths are in resolutions, angles in radians, and intensities in the flux unit. Errors are of the noise alone.
    """
    levels = {beams: _noise_level(sweep, highest, beams) for beams in (0, NARROW)}
    cells, noise, cell = sweep.cells, sweep.noise, peaks.cell

    def at_peaks(by_scale: list[np.ndarray]) -> np.ndarray:
        return np.stack(by_scale).reshape(len(SCALES), -1, cells.count.size)[peaks.scale, :, cell].T

    (level,) = at_peaks([levels[min(scale.coherent_beams, NARROW)] for scale in SCALES])
    samples = at_peaks(list(sweep.samples))
    excess = (peaks.power / level - 2).clip(1e-3)
    curvature = peaks.curvature.clip(0.1 * THIN_CURVATURE, 1.2 * THIN_CURVATURE)
    depth_err = np.sqrt((excess / samples[0] + 2 * (1 - 1 / samples[0]) / samples[1]) / curvature) / excess

    # A cell of n pixels holds n^2 times the power of one.
    with np.errstate(all="ignore"):
        unit = np.median(cells.noise[cells.noise > 0]) if cells.noise.any() else np.float32(1)
        gain = np.nan_to_num((cells.count * unit / cells.noise) ** 2 * noise.precision[0], posinf=0)
    beams = [scale.intensity_beams for scale in SCALES]
    (gain,) = at_peaks([noise.mean(gain, width) for width in beams])
    plain_samples = at_peaks([noise.samples(0, width) for width in beams])
    plain_level = levels[0].ravel()[cell]
    # Fitting the depth adds one part of noise to the two of Q and U.
    plain = peaks.plain_power / plain_level - 2 - 1 / plain_samples[0]
    error = _power_err(plain, plain_samples)
    # The root of a noisy power is low by its variance over twice the root; and it cannot be told from 0 below that.
    root = np.sqrt(np.maximum(plain + error**2 / (4 * np.maximum(plain, error)), error / 4))
    flux_unit = unit * np.sqrt(plain_level / (gain * peaks.sensitivity).clip(1e-12))
    pol_int, pol_int_err = flux_unit * root, flux_unit * error / (2 * np.sqrt(np.maximum(plain, error)))
    total, total_err, local_total = _stokes_i(sums, noise, peaks)
    counterpart = (local_total > pol_int - pol_int_err) & (pol_int > _COUNTERPART_FRACTION * total)
    speckle = np.maximum(level, _speckle_level(peaks, noise.lattice))

    lever = cells.response.reference
    phase_err = 1 / np.sqrt((peaks.phase_power / levels[NARROW].ravel()[cell] - 2).clip(0.3))
    return {
        "depth": peaks.depth,
        "depth_err": depth_err,
        "angle": (peaks.phase / 2 - peaks.depth * lever) % np.pi,
        "angle_err": np.hypot(phase_err / 2, lever * depth_err).clip(0, RANDOM_ANGLE_RAD),
        "pol_int": pol_int,
        "pol_int_err": pol_int_err,
        "frac_pol": pol_int / total,
        "frac_pol_err": np.hypot(pol_int_err, pol_int * total_err / total) / total,
        "snr": equivalent_snr(peaks.power / level, samples[1]),
        "snr_over_speckle": equivalent_snr(peaks.power / speckle, samples[1]),
        "counterpart": counterpart | np.isnan(local_total),
        "compact": _compact(peaks, highest, noise),
        "scale_number": peaks.scale,
        "offset": peaks.offset,
        "amplitude": np.sqrt(excess),
        "amplitude_err": _power_err(excess, samples) / (2 * np.sqrt(excess)),
        "inner_share": (peaks.inner_power / level - 2) / excess,
    }
