"""How far a pixel's own value lies from the mean over a kernel, measured from the pooled map round it.

Second differences over two beams give the local strength of the structure, once their noise is taken out. A Kolmogorov
spectrum seen through the beam carries that down to the scale of each kernel. Gradients cost a centred kernel nothing,
and second differences do not see them.
"""

from functools import cache

import numpy as np
from scipy import special

from ...faraday.band import FWHM_PER_SIGMA
from .lattice import Lattice, convolved
from .scales import SCALES

_LAG_BEAMS = 2.0
_REGION_BEAMS, _SPOT_BEAMS = 12.0, 3.0  # FWHMs: the first measures the strength to about 20%, the second finds steps
_SPOT_SIGMA = 2.0
_PRIOR_WEIGHT = 0.2  # of the typical strength, in noise-free samples: it decides only on tiny patches
_KERNELS_SQ = np.array([scale.kernel_sq for scale in SCALES])


def _covariance(distance_beams: np.ndarray | float, width_sq: np.ndarray | float) -> np.ndarray:
    """Up to a constant, between Kolmogorov fields smoothed by Gaussians whose FWHMs squared sum to `width_sq`."""
    return -(width_sq ** (5 / 6)) * special.hyp1f1(
        -5 / 6, 1, -((FWHM_PER_SIGMA * distance_beams) ** 2) / (2 * width_sq)
    )


@cache
def _missed_by_offset() -> tuple[np.ndarray, np.ndarray]:
    """Offsets in sigmas of the kernel; and (scale, offset), the mean square of a pixel's value less the pooled one."""
    offsets, kernel_sq = np.linspace(0, 2, 21), _KERNELS_SQ[:, None]
    between = _covariance(offsets * np.sqrt(kernel_sq) / FWHM_PER_SIGMA, 2 + kernel_sq)
    return offsets, _covariance(0, 2.0) + _covariance(0, 2 + 2 * kernel_sq) - 2 * between


def margin(lattice: Lattice) -> np.ndarray:
    """The cells along y and x, to either side, on which `missed_variance` depends."""
    return lattice.reach(_REGION_BEAMS) + np.ceil(_LAG_BEAMS * lattice.beam_cells).astype(int)


def shifted(values: np.ndarray, lag: np.ndarray) -> np.ndarray:
    """(y, x): the values at this lag from each place; NaN beyond the edges."""
    reach = np.abs(lag)
    padded = np.pad(values, np.c_[reach, reach], constant_values=np.nan)
    return padded[reach[0] + lag[0] :, reach[1] + lag[1] :][: len(values), : values.shape[1]]


def largest_step(values: np.ndarray) -> np.ndarray:
    """(y, x): from each cell to any of the four beside it; 0 where there is none."""
    steps = [np.abs(shifted(values, lag) - values) for lag in np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])]
    return np.nan_to_num(np.fmax.reduce(steps))


def gradient_variance(lattice: Lattice, values: np.ndarray, scale_number: np.ndarray, jump: float) -> np.ndarray:
    """(y, x): the variance that the slope of the pooled values gives them within the kernel of each intensity."""
    slope_sq = np.zeros_like(values)
    for axis, lag in enumerate(np.diag(np.round(lattice.beam_cells).astype(int))):
        steps = np.stack([side * (shifted(values, side * lag) - values) for side in (-1, 1)])
        valid = np.abs(steps) < jump
        slope_sq += (
            np.where(valid, steps, 0).sum(0) / valid.sum(0).clip(1) * lattice.beam_cells[axis] / lag[axis]
        ) ** 2
    beams = np.array([each.intensity_beams for each in SCALES])[np.nan_to_num(scale_number).astype(int)]
    return slope_sq * (beams / FWHM_PER_SIGMA) ** 2


def missed_variance(
    lattice: Lattice, maps: tuple[np.ndarray, ...], typical: float, jump: float, period: float | None = None
) -> np.ndarray:
    """(y, x): the variance of a pixel's true value about the pooled one, beside that of the noise.

    Args:
        maps: The pooled values, the errors of their noise, their places in `SCALES`, and the
            offsets of their kernels' centroids.
        typical: The rms that a kernel of 1.7 beams is taken to miss where it cannot be measured.
        jump: Larger steps are edges between sources, across which nothing was pooled.
        period: That of values that are angles.
    """
    values, noise, scale_number, offset = maps
    if np.isnan(values).all():
        return values
    offsets, missed_by_offset = _missed_by_offset()
    prior = typical**2 / missed_by_offset[1, 0]
    noise_sq = lattice.noise_beams**2
    pair_sq, own_sq = _KERNELS_SQ[:, None] + _KERNELS_SQ, noise_sq + 2 * _KERNELS_SQ
    sums = np.zeros((3, *values.shape), np.float32)
    for direction in np.array([[0, 1], [1, 0], [0.7, 0.7], [0.7, -0.7]]):
        lag = np.round(_LAG_BEAMS * direction * lattice.beam_cells).astype(int)
        steps = np.stack([shifted(values, side * lag) - values for side in (-1, 1)])
        if period:
            steps = (steps + period / 2) % period - period / 2
        valid = (np.abs(steps) < jump).all(0)
        errors, scales = ([shifted(part, side * lag)[valid] for side in (-1, 0, 1)] for part in (noise, scale_number))
        beams, factors, of_noise, of_signal = np.hypot(*lag / lattice.beam_cells), (0.5, -1, 0.5), 0.0, 0.0
        for first, second in np.ndindex(3, 3):
            distance, pair = beams * abs(first - second), (scales[first].astype(int), scales[second].astype(int))
            shared = np.exp(-((FWHM_PER_SIGMA * distance) ** 2) / (2 * (noise_sq + pair_sq)))
            shared *= np.sqrt(np.outer(own_sq, own_sq)) / (noise_sq + pair_sq)
            factor = factors[first] * factors[second]
            of_noise += factor * errors[first] * errors[second] * shared[pair]
            of_signal += factor * _covariance(distance, 2 + pair_sq)[pair]
        strength = (steps[:, valid].mean(0) ** 2 - of_noise) / of_signal
        scatter = of_noise / of_signal + prior
        sums[:, valid] += np.stack([strength / scatter**2, scatter**-2, scatter**0]) * np.float32(prior**2)

    def around(beams: float) -> tuple[np.ndarray, np.ndarray]:
        """The strength, and its error. About two second differences a beam are independent."""
        y, x = (part / part.max() for part in lattice.kernel(beams))
        total, weight, _ = convolved(sums, (y, x)) / (2 * np.prod(lattice.beam_cells))
        return (total + _PRIOR_WEIGHT * prior) / (weight + _PRIOR_WEIGHT), prior * np.sqrt(2 / (weight + 1e-6))

    (region, _), (spot, spot_err) = around(_REGION_BEAMS), around(_SPOT_BEAMS)
    strength = np.maximum(region.clip(0), spot - _SPOT_SIGMA * np.hypot(spot_err, 0.7 * region))
    place = np.interp(np.nan_to_num(offset), offsets, np.arange(len(offsets))).round().astype(int)
    return strength * missed_by_offset[np.nan_to_num(scale_number).astype(int), place]
