"""RM-Tools' two measures of Faraday complexity, for one spectrum."""

import numpy as np
from RMutils.util_RM import cdf_percentile, measure_fdf_complexity

from ...faraday.band import SPEED_OF_LIGHT_M_S

_TRIAL_SHARES = np.arange(1, 1001) / 1000  # of the residuals' range: RM-Tools' grid, on which its value depends


def sigma_add(
    freq_hz: np.ndarray,
    polarisation: np.ndarray,
    sigma: np.ndarray,
    amplitude: float,
    angle_deg: float,
    rm_radm2: float,
) -> float:
    """The scatter about a thin source, beyond the noise and in its units. The spectrum should be flat, as Q/I is.

    It is RM-Tools' `sigmaAddC`: the posterior median, for a prior that is flat in the logarithm. RM-Tools sums over the
    channels for each trial value, which takes 60 ms, but whitened residuals enter only by their sum of squares.
    """
    thin = amplitude * np.exp(2j * (np.radians(angle_deg) + rm_radm2 * (SPEED_OF_LIGHT_M_S / freq_hz) ** 2))
    residuals = ((polarisation - thin) / sigma).view(float)
    if not np.isfinite(residuals).all():
        return np.nan
    trials = _TRIAL_SHARES * (np.ptp(residuals) + 2)  # the range includes an error bar at each end
    variance = 1 + trials**2
    log_posterior = -np.log(trials) - (len(residuals) * np.log(variance) + residuals @ residuals / variance) / 2
    below = np.exp(log_posterior - log_posterior.max()).cumsum()
    return float(cdf_percentile(trials, below / below[-1]))


def second_moment_radm2(depths_radm2: np.ndarray, clean_components: np.ndarray) -> float:
    return float(measure_fdf_complexity(depths_radm2, clean_components)) if clean_components.any() else np.nan
