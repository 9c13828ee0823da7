"""RM-Tools' two measures of Faraday complexity, for one spectrum."""

import numpy as np
from RMutils.util_RM import measure_fdf_complexity, measure_qu_complexity


def sigma_add(
    freq_hz: np.ndarray,
    polarisation: np.ndarray,
    sigma: np.ndarray,
    amplitude: float,
    angle_deg: float,
    rm_radm2: float,
) -> float:
    """The scatter about a thin source, beyond the noise and in its units. The spectrum should be flat, as Q/I is."""
    with np.errstate(all="ignore"):
        found = measure_qu_complexity(
            freq_hz, polarisation.real, polarisation.imag, sigma, sigma, amplitude, angle_deg, rm_radm2
        )[0]
    return float(found["sigmaAddC"])


def second_moment_radm2(depths_radm2: np.ndarray, clean_components: np.ndarray) -> float:
    return float(measure_fdf_complexity(depths_radm2, clean_components)) if clean_components.any() else np.nan
