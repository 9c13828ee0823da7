"""The noise on a region's own scale, from the same measurement at Faraday depths where there is no emission."""

import numpy as np

from ...faraday.noise.median import median_variance
from ..blocks import Block
from ..noise.pixel_correlation import PixelCorrelation
from .pixels import unbiased_intensity

_MOST_CONTROLS = 16
_NEAREST = 2.5  # resolutions from a pixel's own depth, which is clear of the main lobe and the first sidelobe
# The significance, in sigma, that is asked of a false intensity and of an excess variance. The second is higher because
# its estimate has a long tail: plain noise passes either in 1% of regions.
_SIGNIFICANT = 2.3, 3.0
# The error of the median of n values times the root of n, for Gaussian and for exponential ones.
_MEDIAN_ERR = 1.25, 1.44


def control_offsets(channels: int) -> np.ndarray:
    """Returns the control depths (control), in resolutions from a pixel's own.

    A band holds about one for each channel.
    """
    side = _NEAREST + np.arange(np.clip(channels // 2 - 2, 1, _MOST_CONTROLS // 2))
    return np.r_[-side, side].astype(np.float32)


class Controls:
    """Sums over a region's faint pixels at each control depth, block by block."""

    def __init__(self, count: int) -> None:
        self._sum, self._variance = np.zeros(count, complex), 0.0  # of P, and what the correlation implies for it
        # The same for the intensity of the pixels without an RM.
        self._intensity, self._intensity_variance = np.zeros(count), 0.0

    def add(
        self,
        amplitudes: np.ndarray,
        noise: np.ndarray,
        faint: np.ndarray,
        undetected: np.ndarray,
        inner: Block,
        correlation: PixelCorrelation,
    ) -> None:
        """Adds the `inner` part of a block.

        Args:
            amplitudes: (control, y, x): the complex P at each depth, in the flux unit.
            noise: (y, x): their rms.
            faint: (y, x): a mask of the region's pixels that are not bright.
            undetected: (y, x): a mask of those that have no RM either.
            inner: The part of the block to add.
            correlation: That of the noise between pixels.
        """
        self._sum += (amplitudes * faint)[:, *inner].sum((1, 2))
        self._variance += correlation.variance_of_sum(noise * faint, inner)
        if undetected[inner].any():
            for number, amplitude in enumerate(amplitudes):
                intensity = unbiased_intensity(amplitude, noise, np.zeros_like(faint), correlation)
                self._intensity[number] += (intensity * undetected)[inner].sum()
            self._intensity_variance += correlation.variance_of_sum(noise * undetected, inner)

    def excess(self, searched: bool) -> tuple[float, float]:
        """Estimates what noise on scales beyond the measured correlation does to a sum of intensities.

        `searched` says that the undetected pixels were measured at the depth where they hold the most power.

        Returns:
            The factor on the sum's variance; and the false intensity that such noise leaves in the undetected pixels,
            where it turns a pixel and its ring alike. They are 1 and 0 unless that noise is significant.
        """
        if not self._variance > 0:
            return 1.0, 0.0
        factor, root = float(median_variance(np.abs(self._sum) ** 2)) / self._variance, len(self._sum) ** 0.5
        false_intensity = float(np.median(self._intensity))
        biased = false_intensity > _SIGNIFICANT[0] * _MEDIAN_ERR[0] * max(self._intensity_variance, 0) ** 0.5 / root
        if not biased and factor < 1 + _SIGNIFICANT[1] * _MEDIAN_ERR[1] / root:
            return 1.0, 0.0
        return max(1.0, factor), max(0.0, float(self._intensity.max()) if searched else false_intensity)
