"""RM-Tools' measures of the highest peak, for many spectra at once.

Its `measure_FDF_parms` takes one spectrum a call, and a sixth as long as RMCLEAN itself. The tests hold these values
equal to that function's.
"""

import numpy as np
from RMutils.util_RM import calc_parabola_vertex

from ...faraday.fitting.measure import NOISE_BIAS

_DEBIASED_SNR = 5.0  # RM-Tools' default


@np.errstate(divide="ignore", invalid="ignore")
def measure_peaks(
    spectra: np.ndarray,
    depths_radm2: np.ndarray,
    fwhm_radm2: np.ndarray,
    lambda_sq_m2: np.ndarray,
    counted: np.ndarray,
    lambda0_sq_m2: np.ndarray,
) -> dict[str, np.ndarray]:
    """Fits a parabola to the highest peak of each Faraday spectrum.

    Args:
        spectra: (pixel, depth): complex, in units of their noise.
        depths_radm2: (depth).
        fwhm_radm2: (pixel): the width of the RMSF.
        lambda_sq_m2: (channel).
        counted: (channel, pixel): whether a pixel has that channel.
        lambda0_sq_m2: (pixel): the reference wavelength squared of each spectrum's phases.

    Returns:
        Arrays (pixel) under RM-Tools' names: the RM and its error in rad/m2, the debiased amplitude in units of the
        noise, the angle at wavelength 0 and its error in degrees, and the S/N.
    """
    modulus, pixel = np.abs(spectra), np.arange(len(spectra))
    cell = 1 + modulus[:, 1:-1].argmax(1)
    points = [(depths_radm2[index], modulus[pixel, index].astype(float)) for index in (cell - 1, cell, cell + 1)]
    rm_radm2, snr = calc_parabola_vertex(*(value for point in points for value in point))
    # Where an end of the axis is higher still, the parabola can peak anywhere.
    inside = np.abs(rm_radm2) <= np.abs(depths_radm2).max()
    place = np.interp(np.where(inside, rm_radm2, 0), depths_radm2, np.arange(len(depths_radm2)))
    below = place.astype(int).clip(max=len(depths_radm2) - 2)
    value = spectra[pixel, below] + (place - below) * (spectra[pixel, below + 1] - spectra[pixel, below])
    rm_radm2, height = (np.where(inside, part, np.nan) for part in (rm_radm2, snr))

    channels = counted.sum(0)
    variance_m4 = (lambda_sq_m2**2 @ counted - (lambda_sq_m2 @ counted) ** 2 / channels) / (channels - 1)
    # Brentjens & de Bruyn (2005), Eq. A.20.
    angle_factor_sq = (channels - 1 + channels * lambda0_sq_m2**2 / variance_m4) / (channels - 2)
    return {
        "phiPeakPIfit_rm2": rm_radm2,
        "dPhiPeakPIfit_rm2": fwhm_radm2 / (2 * height),
        "ampPeakPIfitEff": np.where(snr >= _DEBIASED_SNR, np.sqrt(height**2 - NOISE_BIAS), height),
        "polAngle0Fit_deg": np.degrees(np.angle(value) / 2 - rm_radm2 * lambda0_sq_m2) % 180,
        "dPolAngle0Fit_deg": np.degrees(np.sqrt(angle_factor_sq) / (2 * np.abs(height))),
        "snrPIfit": snr,
    }
