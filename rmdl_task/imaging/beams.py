"""Gaussian beams, and smoothing from one to another.

A beam is an array of the major and minor FWHM and the position angle, in degrees. Beams are (..., 3).
"""

import numpy as np
from scipy import fft, optimize

from ..faraday.band import FWHM_PER_SIGMA

_SAME_BEAM = 2e-3  # a choice: beams whose covariances differ by less than this share are the same


def covariance_deg2(beams: np.ndarray) -> np.ndarray:
    """Converts beams (..., 3) to covariance matrices (..., 2, 2), in degrees^2 along east and north."""
    major, minor, angle = beams[..., 0] / FWHM_PER_SIGMA, beams[..., 1] / FWHM_PER_SIGMA, np.radians(beams[..., 2])
    axes = np.stack(
        [
            np.stack([major * np.sin(angle), major * np.cos(angle)], -1),
            np.stack([minor * np.cos(angle), -minor * np.sin(angle)], -1),
        ],
        -1,
    )
    return axes @ axes.swapaxes(-1, -2)


def covariance_pixels2(beam: np.ndarray, to_sky: np.ndarray) -> np.ndarray:
    """Converts beams to covariance matrices on the pixel grid.

    Args:
        beam: (..., 3), in degrees.
        to_sky: (2, 2): turns a step in pixels (x, y) into degrees east and north.

    Returns:
        (..., 2, 2), in pixels^2 along x and y.
    """
    to_pixels = np.linalg.inv(to_sky)
    return to_pixels @ covariance_deg2(beam) @ to_pixels.T


def differs(beams: np.ndarray, common: np.ndarray) -> np.ndarray:
    """Tells whether beams differ from another by more than the precision with which people copy a beam.

    Args:
        beams: (..., 3), in degrees.
        common: (3), in degrees.

    Returns:
        A mask (...).
    """
    target = covariance_deg2(common)
    return np.abs(covariance_deg2(beams) - target).max((-1, -2)) > _SAME_BEAM * np.linalg.eigvalsh(target)[0]


def holds(larger: np.ndarray, beam: np.ndarray) -> bool:
    """Tells whether one beam can be smoothed to another, to the precision with which people copy a beam.

    Args:
        larger, beam: (3), in degrees: the beam after the smoothing, and the one before it.
    """
    covariance = covariance_deg2(beam)
    return bool(
        np.linalg.eigvalsh(covariance_deg2(larger) - covariance)[0] >= -_SAME_BEAM * np.linalg.eigvalsh(covariance)[1]
    )


def common_beam(beams: np.ndarray) -> np.ndarray:
    """Finds the beam (3) of least area to which all of these (beam, 3) can be smoothed, in degrees."""
    largest = beams[(beams[:, 0] * beams[:, 1]).argmax()]
    if not differs(beams, largest).any():
        return largest
    # In these axes the largest beam is a circle. Any shape of unit determinant is then scaled until it holds them all.
    root = np.linalg.cholesky(covariance_deg2(largest))
    covariances = np.linalg.inv(root) @ covariance_deg2(beams) @ np.linalg.inv(root).T

    def shape(stretch: np.ndarray) -> np.ndarray:
        return np.sqrt(1 + stretch @ stretch) * np.eye(2) + [[stretch[0], stretch[1]], [stretch[1], -stretch[0]]]

    def area(stretch: np.ndarray) -> float:
        half_trace = (shape(-stretch) * covariances).sum((1, 2)) / 2
        return float((half_trace + np.sqrt((half_trace**2 - np.linalg.det(covariances)).clip(0))).max())

    search = {"initial_simplex": 0.1 * np.eye(3, 2, -1), "xatol": 1e-5, "fatol": 1e-6}
    best = optimize.minimize(area, np.zeros(2), method="Nelder-Mead", options=search)
    if area(np.zeros(2)) < 1 + 1e-6:
        return largest
    variances, axes = np.linalg.eigh(root @ (best.fun * shape(best.x)) @ root.T)
    major, minor = FWHM_PER_SIGMA * variances[::-1] ** 0.5
    angle_deg = np.degrees(np.arctan2(*axes[:, 1]))
    return np.array([major, minor, (angle_deg + 90) % 180 - 90])


def area_ratio(larger: np.ndarray, beam: np.ndarray) -> float:
    """Returns the area of one beam over that of another.

    Args:
        larger, beam: (3), in degrees: the numerator and the denominator.
    """
    return float(larger[0] * larger[1] / (beam[0] * beam[1]))


def convolve(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolves a (y, x) plane with a Gaussian of unit sum, whose covariance in pixels (x, y) is `kernel`.

    It is done in the Fourier plane, where a kernel narrower than a pixel is still exact.
    """
    reach = int(5 * np.sqrt(max(kernel.diagonal().max(), 0))) + 2
    size = [fft.next_fast_len(length + reach, real=True) for length in plane.shape]
    ky, kx = fft.fftfreq(size[0]).astype(np.float32)[:, None], fft.rfftfreq(size[1]).astype(np.float32)
    (xx, xy), (_, yy) = (-2 * np.pi**2 * kernel).astype(np.float32)
    taper = np.exp(np.clip(xx * kx**2 + 2 * xy * kx * ky + yy * ky**2, -40, 0))
    spectrum = fft.rfft2(plane, size)
    spectrum *= taper
    return fft.irfft2(spectrum, size, overwrite_x=True)[: plane.shape[0], : plane.shape[1]]


def smoothing_cover(valid: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Computes the share of a smoothing kernel that lies on valid pixels.

    Args:
        valid: (y, x): a mask.
        kernel: (2, 2): the Gaussian's covariance, in pixels^2 along x and y.

    Returns:
        (y, x), from 0 to 1; NaN at the pixels that are not valid.
    """
    return np.where(valid, convolve(valid.astype(np.float32), kernel), np.float32(np.nan))


def smooth(plane: np.ndarray, beam: np.ndarray, common: np.ndarray, to_sky: np.ndarray, per_beam: bool) -> np.ndarray:
    """Smooths a plane from its own beam to a larger one.

    Blanks stay blank, and their neighbours are means over what is left.

    Args:
        plane: (y, x), with NaN for blanks.
        beam, common: (3), in degrees: its beam, and the larger one.
        to_sky: (2, 2): turns a step in pixels (x, y) into degrees east and north.
        per_beam: Whether the unit is per beam, as Jy/beam is. The result is then per new beam.
    """
    kernel, valid = covariance_pixels2(common, to_sky) - covariance_pixels2(beam, to_sky), np.isfinite(plane)
    smoothed = convolve(np.where(valid, plane, 0), kernel) / smoothing_cover(valid, kernel)
    return (area_ratio(common, beam) if per_beam else 1.0) * smoothed


def edge_noise(valid: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Computes the factor by which `smooth` leaves more noise beside blanks and edges.

    The square of a Gaussian kernel, which weights the variance, has half the kernel's covariance.

    Args:
        valid: (y, x): a mask.
        kernel: (2, 2): the Gaussian's covariance, in pixels^2 along x and y.

    Returns:
        (y, x), at least 1.
    """
    valid = valid.astype(np.float32)
    return (np.sqrt(convolve(valid, kernel / 2).clip(1e-6)) / convolve(valid, kernel).clip(1e-3)).clip(1)
