"""What a peak of pooled power measures: its depth, angle, intensity, fraction and significance."""

import numpy as np

from ...faraday.band import SPREADS_PER_RESOLUTION
from ...faraday.stokes_i import MIN_SNR
from .cells import CellSums
from .peaks import Peaks, Sweep
from .scales import MIDDLE, NARROW, SCALES, WIDE, BlockNoise, Scale, equivalent_snr

THIN_CURVATURE = (2 * SPREADS_PER_RESOLUTION) ** 2  # the main lobe's power is exp(-this depth^2)
RANDOM_ANGLE_RAD = np.pi / 12**0.5


def _power_err(excess: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Of a mean power that holds this signal: its product with the noise, and the power of the noise."""
    return 2 * np.sqrt(excess.clip(0) / samples[0] + 1 / samples[1])


def _noise_level(sweep: Sweep, highest: dict[Scale, np.ndarray], coherent_beams: float) -> np.ndarray:
    """(y, x): how many times its stated variance the noise has here, or 1. A mean of many powers would take a few
    per cent for a source, and interference in one channel too. It is what the channels hold beside the highest
    peak: of the wide mean, or of each cell where the RM changes, whichever leaves less.
    """
    cells, noise = sweep.cells, sweep.noise
    total, channels = cells.total_power[coherent_beams] * noise.precision[coherent_beams], cells.channels.clip(2)
    # A peak may lie midway between two samples.
    gain = float(cells.response.variance_at_zero) * float(np.exp(THIN_CURVATURE * np.diff(sweep.depths)[0] ** 2 / 4))
    common = noise.mean(total, WIDE) - gain * (highest[Scale(coherent_beams, WIDE)] - 2)
    # The share that noise keeps beside its own highest peak, from Rice's level crossings.
    kept = (0.56 / (3.5 * sweep.depths[-1])) ** (1 / (channels - 1))
    own = noise.mean((total - gain * highest[Scale(coherent_beams, 0)]) / kept, WIDE)
    return (np.minimum(common, own) / noise.mean(2 * channels, WIDE).clip(1e-6)).clip(1)


def _stokes_i(sums: CellSums, noise: BlockNoise, peaks: Peaks) -> tuple[np.ndarray, np.ndarray]:
    """Stokes I and its error at each peak. It is an rms over the kernel, as the polarised intensity is."""
    product, weight, variance = sums.stokes_i
    with np.errstate(all="ignore"):
        variance = variance / weight / weight * noise.lattice.variance(sums.count, 0) / sums.count
        parts = np.nan_to_num([weight > 0, product / weight, (product / weight) ** 2 - variance, variance], posinf=0)
        found = np.empty((2, len(peaks.cell)), np.float32)
        for beams in (NARROW, MIDDLE, WIDE):
            which = np.array([scale.intensity_beams == beams for scale in SCALES])[peaks.scale]
            means = noise.mean(parts, beams).reshape(4, -1)[:, peaks.cell[which]]
            mean, square, variance = means[1:] / means[0]
            error = np.sqrt(variance / noise.samples(0, beams)[0].ravel()[peaks.cell[which]])
            found[:, which] = np.where(mean > MIN_SNR * error, np.sqrt(np.maximum(square, mean**2)), np.nan), error
    return found[0], found[1]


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

    (level,), samples = (
        at_peaks([levels[min(scale.coherent_beams, NARROW)] for scale in SCALES]),
        at_peaks(list(sweep.samples)),
    )
    excess = (peaks.power / level - 2).clip(1e-3)
    curvature = peaks.curvature.clip(0.1 * THIN_CURVATURE, 1.2 * THIN_CURVATURE)
    depth_err = np.sqrt((excess / samples[0] + 2 * (1 - 1 / samples[0]) / samples[1]) / curvature) / excess

    # A cell of n pixels holds n^2 times the power of one.
    with np.errstate(all="ignore"):
        unit = np.median(cells.noise[cells.noise > 0]) if cells.noise.any() else np.float32(1)
        gain = np.nan_to_num((cells.count * unit / cells.noise) ** 2 * noise.precision[0], posinf=0)
    beams = [scale.intensity_beams for scale in SCALES]
    (gain,), plain_samples = (
        at_peaks([noise.mean(gain, b) for b in beams]),
        at_peaks([noise.samples(0, b) for b in beams]),
    )
    plain_level = levels[0].ravel()[cell]
    # Fitting the depth adds one part of noise to the two of Q and U.
    plain = peaks.plain_power / plain_level - 2 - 1 / plain_samples[0]
    error = _power_err(plain, plain_samples)
    # The root of a noisy power is low by its variance over twice the root; and it cannot be told from 0 below that.
    root = np.sqrt(np.maximum(plain + error**2 / (4 * np.maximum(plain, error)), error / 4))
    flux_unit = unit * np.sqrt(plain_level / (gain * peaks.sensitivity).clip(1e-12))
    pol_int, pol_int_err = flux_unit * root, flux_unit * error / (2 * np.sqrt(np.maximum(plain, error)))
    total, total_err = _stokes_i(sums, noise, peaks)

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
        "scale_number": peaks.scale,
        "offset": peaks.offset,
        "amplitude": np.sqrt(excess),
        "amplitude_err": _power_err(excess, samples) / (2 * np.sqrt(excess)),
        "inner_share": (peaks.inner_power / level - 2) / excess,
    }
