"""The mean and the scatter of the RMs of background sources, and which RMs are fit for such statistics."""

import numpy as np

from ...faraday.flags import Flag
from ...faraday.noise.median import median_variance

SURE_MARGIN = 1.5  # noise passes the threshold by that S/N in 1e-4 of its false detections
_STRAY_SIGMA = 5.0
_DOUBTFUL = Flag.POOR_FIT | Flag.BEYOND_RANGE | Flag.AMBIGUOUS_RM | Flag.UNPHYSICAL | Flag.EDGE | Flag.BLENDED
_LEAST_SOURCES = 3  # for a scatter


def is_doubtful(flags: np.ndarray, rm_resolutions: np.ndarray) -> np.ndarray:
    """Whether the flags of each source put its observed RM in doubt. Leakage does so only near RM 0."""
    return (flags & _DOUBTFUL != 0) | ((flags & Flag.LEAKAGE != 0) & (np.abs(rm_resolutions) < 1))


def without_false_detections(rm_radm2: np.ndarray, noise_radm2: np.ndarray, sure: np.ndarray) -> np.ndarray:
    """Which RMs count: the `sure` ones, and the marginal ones that lie near those.

    A false detection can lie anywhere in the range that was searched, so that one would swamp a variance.
    """
    if not sure.any():
        return sure
    away = np.abs(rm_radm2 - np.median(rm_radm2[sure]))
    return sure | (away < _STRAY_SIGMA * np.sqrt(median_variance(away[sure] ** 2, dof=1) + noise_radm2**2))


def scatter_with_error(variance: float, variance_err: float) -> dict[str, float]:
    """`rm_scatter`, and as its error the distance to the top of the 1-sigma interval, which is finite at 0."""
    return {"rm_scatter": variance**0.5, "rm_scatter_err": (variance + variance_err) ** 0.5 - variance**0.5}


def mean_with_error(values: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """The plain mean of independent sources, and its error: from their scatter, or their own errors if that is more."""
    variance = max(np.mean(errors**2), values.var(ddof=1) if len(values) > 1 else 0.0)
    return float(values.mean()), float(variance / len(values)) ** 0.5


def source_scatter(rm_radm2: np.ndarray, noise_radm2: np.ndarray) -> dict[str, float]:
    """The standard deviation of the sources' RMs less their noise, as `scatter_with_error` gives it; none of too few.

    Its error includes that of drawing so few sources from the screen.
    """
    if len(rm_radm2) < _LEAST_SOURCES:
        return {}
    variance = max(0.0, rm_radm2.var(ddof=1) - np.mean(noise_radm2**2))
    # The variance of one source's term: as measured, or that of Gaussian RMs, which a few sources cannot undercut.
    terms = (rm_radm2 - rm_radm2.mean()) ** 2 - noise_radm2**2
    each = max(terms.var(), 2 * np.mean((variance + noise_radm2**2) ** 2))
    return scatter_with_error(variance, (each / (len(rm_radm2) - 1)) ** 0.5)
