"""The mean and the scatter of the RMs of background sources, and which RMs are fit for such statistics."""

import numpy as np

from ...faraday.flags import Flag
from ...faraday.noise.median import median_variance

SURE_MARGIN = 1.5  # noise passes the threshold by that S/N in 1e-4 of its false detections
_STRAY_SIGMA = 5.0
_DOUBTFUL = Flag.POOR_FIT | Flag.BEYOND_RANGE | Flag.AMBIGUOUS_RM | Flag.UNPHYSICAL | Flag.EDGE | Flag.BLENDED
_LEAST_SOURCES = 3  # for a scatter


def is_doubtful(flags: np.ndarray, rm_resolutions: np.ndarray) -> np.ndarray:
    """Tells which sources have flags that put their RM in doubt. Leakage does so only near RM 0.

    Args:
        flags: (source): whole numbers.
        rm_resolutions: (source): the observed RM over the resolution in Faraday depth.

    Returns:
        A mask (source).
    """
    return (flags & _DOUBTFUL != 0) | ((flags & Flag.LEAKAGE != 0) & (np.abs(rm_resolutions) < 1))


def without_false_detections(rm_radm2: np.ndarray, noise_radm2: np.ndarray, sure: np.ndarray) -> np.ndarray:
    """Selects the secure RMs, and the marginal ones that lie near those.

    A false detection can lie anywhere in the range that was searched, so that one would swamp a variance.

    Args:
        rm_radm2, noise_radm2: (source): the RMs and their 1-sigma errors.
        sure: (source): a mask of those that are well above the threshold.

    Returns:
        A mask (source).
    """
    if not sure.any():
        return sure
    away = np.abs(rm_radm2 - np.median(rm_radm2[sure]))
    return sure | (away < _STRAY_SIGMA * np.sqrt(median_variance(away[sure] ** 2, dof=1) + noise_radm2**2))


def scatter_with_error(variance: float, variance_err: float) -> dict[str, float]:
    """Converts a variance to `rm_scatter`. Its error reaches the top of the 1-sigma interval, and so is finite at 0."""
    return {"rm_scatter": variance**0.5, "rm_scatter_err": (variance + variance_err) ** 0.5 - variance**0.5}


def mean_with_error(values: np.ndarray, errors: np.ndarray) -> tuple[float, float]:
    """Computes the plain mean of independent sources.

    Args:
        values, errors: (source): the values and their 1-sigma errors, in one unit.

    Returns:
        The mean and its error. That comes from their scatter, or from their own errors if those give more.
    """
    variance = max(np.mean(errors**2), values.var(ddof=1) if len(values) > 1 else 0.0)
    return float(values.mean()), float(variance / len(values)) ** 0.5


def source_scatter(rm_radm2: np.ndarray, noise_radm2: np.ndarray) -> dict[str, float]:
    """Estimates the standard deviation of the sources' RMs, without their noise.

    Args:
        rm_radm2, noise_radm2: (source): the RMs and their 1-sigma errors.

    Returns:
        `rm_scatter` and `rm_scatter_err` in rad/m2, or nothing if there are too few sources. The error includes that of
        drawing so few sources from the screen.
    """
    if len(rm_radm2) < _LEAST_SOURCES:
        return {}
    variance = max(0.0, rm_radm2.var(ddof=1) - np.mean(noise_radm2**2))
    # The variance of one source's term: as measured, or that of Gaussian RMs, which a few sources cannot undercut.
    terms = (rm_radm2 - rm_radm2.mean()) ** 2 - noise_radm2**2
    term_variance = max(terms.var(), 2 * np.mean((variance + noise_radm2**2) ** 2))
    return scatter_with_error(variance, (term_variance / (len(rm_radm2) - 1)) ** 0.5)
