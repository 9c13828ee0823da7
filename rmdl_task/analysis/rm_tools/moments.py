"""The moments of cleaned Faraday spectra, as they are used in Faraday tomography."""

import numpy as np

GAUSSIAN_AREA = (np.pi / (4 * np.log(2))) ** 0.5  # over its peak and its FWHM


@np.errstate(divide="ignore", invalid="ignore")
def faraday_moments(
    spectra: np.ndarray, depths_radm2: np.ndarray, fwhm_radm2: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Computes the moments of the modulus of each spectrum, over the depths at which it reaches `least`.

    Args:
        spectra: (pixel, depth): complex, per RMSF, in the flux unit.
        depths_radm2: (depth), evenly spaced.
        fwhm_radm2: (pixel): of the Gaussian with which each was restored.
        least: (pixel), in the flux unit.

    Returns:
        (pixel): the integral over the area of that Gaussian, which is an intensity; and the mean and the standard
        deviation in depth, in rad/m2. They are NaN where no depth reaches `least`.
    """
    modulus = np.abs(spectra)
    pixel, cell = np.nonzero(modulus >= least[:, None])
    weight, depth = modulus[pixel, cell], depths_radm2[cell]
    total = np.bincount(pixel, weight, len(modulus))
    mean = np.bincount(pixel, weight * depth, len(modulus)) / total
    variance = np.bincount(pixel, weight * (depth - mean[pixel]) ** 2, len(modulus)) / total
    integral = np.where(total > 0, total * (depths_radm2[1] - depths_radm2[0]), np.nan)
    return integral / (GAUSSIAN_AREA * fwhm_radm2), mean, np.sqrt(variance)
