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
    """Estimates the scatter about a thin source beyond the noise, in units of the noise.

    It is RM-Tools' `sigmaAddC`: the posterior median, for a prior that is flat in the logarithm. RM-Tools sums over the
    channels for each trial value, which takes 60 ms, but whitened residuals enter only by their sum of squares.

    Args:
        freq_hz: (channel).
        polarisation: (channel): Q + iU. The spectrum should be flat, as Q/I and U/I are.
        sigma: (channel): the rms of Q or U, in the same unit.
        amplitude, angle_deg, rm_radm2: The thin source's intensity in that unit, its angle at wavelength 0, and its RM.
    """
    thin = amplitude * np.exp(2j * (np.radians(angle_deg) + rm_radm2 * (SPEED_OF_LIGHT_M_S / freq_hz) ** 2))
    residuals = ((polarisation - thin) / sigma).view(float)
    if not np.isfinite(residuals).all():
        return np.nan
    trials = _TRIAL_SHARES * (np.ptp(residuals) + 2)  # the range includes an error bar at each end
    variance = 1 + trials**2
    log_posterior = -np.log(trials) - (len(residuals) * np.log(variance) + residuals @ residuals / variance) / 2
    cumulative = np.exp(log_posterior - log_posterior.max()).cumsum()
    return float(cdf_percentile(trials, cumulative / cumulative[-1]))


def second_moment_radm2(depths_radm2: np.ndarray, clean_components: np.ndarray) -> float:
    """Returns the rms width in depth of one spectrum's clean components (depth), or NaN if it has none."""
    return float(measure_fdf_complexity(depths_radm2, clean_components)) if clean_components.any() else np.nan
