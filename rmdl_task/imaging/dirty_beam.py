"""Bringing what CLEAN left in the residual from the dirty beam to a Gaussian one.

Faint polarised emission is under CLEAN's threshold in every channel. It is then seen through the PSF, while its flux is
counted in Gaussian beams. With W the transform of the PSF and G that of the Gaussian, the residual is filtered by
G W / (W^2 + e^2): G / W where there are data, and 0 where there are none.
"""

import numpy as np
from scipy import fft

# e is this share of the usual W. Spacings with less weight are given up, so the noise of none grows over five times.
_LEAST_WEIGHT = 0.1
# Of the filter, to either side. With WSClean's PSFs a relic 25 beams long needs the first for its flux to 1%.
_REACH_BEAMS, _MOST_REACH_PIXELS = 40, 384  # the second keeps the least block within the least memory limit
_GAUSSIAN_SIGMAS = 6  # beyond which a beam is under float32's precision


def filter_reach(beam_pixels: float, shape: tuple[int, int]) -> int:
    """The pixels to either side from which `residual_kernel` draws, for a beam of this FWHM in an image (y, x)."""
    least = _GAUSSIAN_SIGMAS * beam_pixels
    return int(max(least, min(_REACH_BEAMS * beam_pixels, _MOST_REACH_PIXELS, max(shape))))


def gaussian_kernel(covariance_pixels2: np.ndarray) -> np.ndarray:
    """(y, x): a beam with this covariance in (x, y) and a peak of 1, which turns Jy/pixel into Jy/beam."""
    reach = int(_GAUSSIAN_SIGMAS * covariance_pixels2.diagonal().max() ** 0.5) + 1
    lags = np.stack(np.meshgrid(*[np.arange(-reach, reach + 1)] * 2), -1)
    return np.exp(-0.5 * ((lags @ np.linalg.inv(covariance_pixels2)) * lags).sum(-1)).astype(np.float32)


def _transform(kernel: np.ndarray, peak: tuple[int, ...], size: int) -> np.ndarray:
    """Of a symmetric kernel whose middle is the pixel `peak`, on a square grid of this side."""
    padded = np.zeros((size, size), np.float32)
    padded[np.ix_(*(np.arange(length) - at for length, at in zip(kernel.shape, peak, strict=True)))] = kernel
    return fft.rfft2(padded).real


def residual_kernel(psf: np.ndarray, covariance_pixels2: np.ndarray, reach: int, for_points: bool) -> np.ndarray:
    """The (y, x) kernel that turns a residual in Jy per dirty beam into Jy per Gaussian beam.

    Args:
        psf: (y, x), with a peak of 1 and no blanks, reaching no further than `reach` from that peak.
        covariance_pixels2: That of the Gaussian beam, in (x, y).
        reach: The kernel's pixels to either side.
        for_points: Makes the flux of a point source exact, as a fit of the Gaussian measures it, and not that of
            extended emission. The two differ by the share of the beam's spacings that were not observed.
    """
    size, beam = fft.next_fast_len(3 * reach, real=True), gaussian_kernel(covariance_pixels2)
    weight = _transform(psf, np.unravel_index(psf.argmax(), psf.shape), size)
    wanted = _transform(beam, (len(beam) // 2,) * 2, size)
    core = wanted > wanted.max() / 2
    # e falls as G does, so that a PSF that is the Gaussian itself changes nothing.
    least = _LEAST_WEIGHT * np.percentile(weight[core] / wanted[core], 75) * wanted.clip(1e-6 * wanted.max())
    response = (1 + _LEAST_WEIGHT**2) * wanted * weight / (weight**2 + least**2)
    if for_points:
        mirrored = np.where(np.arange(wanted.shape[1]) > 0, 2, 1) * wanted  # half of the plane stands for both
        response *= (mirrored * wanted).sum() / (mirrored * response * weight).sum()
    lags = np.arange(-reach, reach + 1)
    return fft.irfft2(response.astype(np.float32), (size, size))[np.ix_(lags, lags)]


def convolved_part(values: np.ndarray, kernel: np.ndarray, inner: tuple[slice, slice]) -> np.ndarray:
    """The `inner` part of (y, x) values convolved with a square kernel of odd side. Blanks count as 0."""
    reach = len(kernel) // 2
    # What wraps round may fall anywhere but on the inner part.
    size = [
        fft.next_fast_len(max(length - part.start, part.stop, reach + 1) + reach, real=True)
        for length, part in zip(values.shape, inner, strict=True)
    ]
    spectrum = fft.rfft2(np.nan_to_num(values), size)
    spectrum *= fft.rfft2(kernel, size)
    found = fft.irfft2(spectrum, size, overwrite_x=True)
    return found[reach:, reach:][inner].copy()
