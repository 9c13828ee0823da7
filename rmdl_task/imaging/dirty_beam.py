"""Bringing what CLEAN left in the residual from the dirty beam to a Gaussian one.

Faint polarised emission is under CLEAN's threshold in every channel. It is then seen through the PSF, while its flux is
counted in Gaussian beams. With W the transform of the PSF and G that of the Gaussian, the residual is filtered by
G W / (W^2 + e^2): G / W where there are data, and 0 where there are none.
"""

from functools import lru_cache, partial

import numpy as np
from scipy import fft

# e is this share of the usual W. Spacings with less weight are given up, so the noise of none grows over five times.
_LEAST_WEIGHT = 0.1
# Of the filter, to either side. With WSClean's PSFs a relic 25 beams long needs the first for its flux to 1%.
_REACH_BEAMS, _MOST_REACH_PIXELS = 40, 384  # the second keeps the least block within the least memory limit
_GAUSSIAN_SIGMAS = 6  # beyond which a beam is under float32's precision


def filter_reach(beam_pixels: float, shape: tuple[int, int]) -> int:
    """Returns how many pixels to either side `residual_kernel` should reach.

    Args:
        beam_pixels: The beam's FWHM.
        shape: The image's (y, x).
    """
    least = _GAUSSIAN_SIGMAS * beam_pixels
    return int(max(least, min(_REACH_BEAMS * beam_pixels, _MOST_REACH_PIXELS, max(shape))))


def gaussian_kernel(covariance_pixels2: np.ndarray) -> np.ndarray:
    """Draws a beam (y, x) with a peak of 1, from its covariance (2, 2) in x and y. It turns Jy/pixel into Jy/beam."""
    reach = int(_GAUSSIAN_SIGMAS * covariance_pixels2.diagonal().max() ** 0.5) + 1
    lags = np.stack(np.meshgrid(*[np.arange(-reach, reach + 1)] * 2), -1)
    return np.exp(-0.5 * ((lags @ np.linalg.inv(covariance_pixels2)) * lags).sum(-1)).astype(np.float32)


def _transform(kernel: np.ndarray, peak: tuple[int, ...], size: int) -> np.ndarray:
    """The Fourier transform, on a square grid of side `size`, of a symmetric kernel centred on the pixel `peak`."""
    padded = np.zeros((size, size), np.float32)
    padded[: kernel.shape[0], : kernel.shape[1]] = kernel
    return np.ascontiguousarray(fft.rfft2(np.roll(padded, np.negative(peak), (0, 1))).real)


@lru_cache(2)
def _gaussian_transform(covariance_pixels2: tuple[float, ...], size: int) -> np.ndarray:
    beam = gaussian_kernel(np.reshape(covariance_pixels2, (2, 2)))
    return _transform(beam, (len(beam) // 2,) * 2, size)


def _filter(psf: np.ndarray, covariance_pixels2: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the filter, W and G, on half of the Fourier plane of a square grid."""
    weight = _transform(psf, divmod(int(psf.argmax()), psf.shape[1]), size)
    gaussian = _gaussian_transform(tuple(covariance_pixels2.ravel()), size)
    core = gaussian > gaussian.max() / 2
    # e falls as G does, so that a PSF that is the Gaussian itself changes nothing.
    floor = _LEAST_WEIGHT * np.percentile(weight[core] / gaussian[core], 75) * gaussian.clip(1e-6 * gaussian.max())
    return (1 + _LEAST_WEIGHT**2) * gaussian * weight / (weight**2 + floor**2), weight, gaussian


def _share_kept(response: np.ndarray, gaussian: np.ndarray, source: np.ndarray) -> float:
    """The share of its peak that a source with the transform `source` keeps, with `response` for `gaussian`."""
    mirrored = (
        np.where(np.arange(gaussian.shape[1]) > 0, np.float32(2), np.float32(1)) * source
    )  # half of the plane stands for both
    return float((mirrored * response).sum() / (mirrored * gaussian).sum())


def extended_share(psf: np.ndarray, covariance_pixels2: np.ndarray, source_beams: float) -> float:
    """Computes the share of its peak that an extended source keeps. The rest is on spacings that were not observed.

    Args:
        psf: (y, x), with a peak of 1 and no blanks.
        covariance_pixels2: (2, 2): that of the Gaussian beam, in x and y.
        source_beams: The FWHM of a Gaussian source, in beams.
    """
    size = fft.next_fast_len(2 * max(*psf.shape, len(gaussian_kernel(covariance_pixels2))), real=True)
    response, weight, gaussian = _filter(psf, covariance_pixels2, size)
    # The floor keeps the power clear of denormal numbers, which are slow.
    source = (gaussian / gaussian.max()).clip(1e-20**source_beams**-2) ** source_beams**2
    return _share_kept(response * weight, gaussian, source)


def residual_kernel(psf: np.ndarray, covariance_pixels2: np.ndarray, reach: int, for_points: bool) -> np.ndarray:
    """Computes the (y, x) kernel that turns a residual in Jy per dirty beam into Jy per Gaussian beam.

    Args:
        psf: (y, x), with a peak of 1 and no blanks, reaching no further than `reach` from that peak.
        covariance_pixels2: That of the Gaussian beam, in (x, y).
        reach: The kernel's pixels to either side.
        for_points: Makes the flux of a point source exact, as a fit of the Gaussian measures it, and not that of
            extended emission. The two differ by the share of the beam's spacings that were not observed.
    """
    size = fft.next_fast_len(3 * reach, real=True)
    response, weight, gaussian = _filter(psf, covariance_pixels2, size)
    if for_points:
        response /= _share_kept(response * weight, gaussian, gaussian)
    kernel = fft.irfft2(response.astype(np.float32), (size, size))
    return np.roll(kernel, reach, (0, 1))[: 2 * reach + 1, : 2 * reach + 1]


class Convolver:
    """Convolves images with a square kernel of odd side, whose transform it keeps for the next image."""

    def __init__(self, kernel: np.ndarray) -> None:
        self.reach, self._transform = len(kernel) // 2, lru_cache(1)(partial(fft.rfft2, kernel))

    def __call__(self, values: np.ndarray, inner: tuple[slice, slice]) -> np.ndarray:
        """Convolves (y, x) values, and returns the rows and columns `inner` of the result. Blanks count as 0."""
        # What wraps round may fall anywhere but on the inner part.
        size = tuple(
            fft.next_fast_len(max(length - part.start, part.stop, self.reach + 1) + self.reach, real=True)
            for length, part in zip(values.shape, inner, strict=True)
        )
        spectrum = fft.rfft2(values if np.isfinite(values).all() else np.nan_to_num(values), size)
        spectrum *= self._transform(size)
        return fft.irfft2(spectrum, size, overwrite_x=True)[self.reach :, self.reach :][inner].copy()
