"""The cells, about half a beam wide, in which pixels are pooled; smoothing on them, and what it does to their noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # it imports `signal`, which takes a third of a second, only when that is used
from torch import Tensor
from torch.nn import functional

from ...faraday.band import FWHM_PER_SIGMA
from ..noise.pixel_correlation import PixelCorrelation

_KERNEL_SIGMAS = 2.5  # a kernel ends here, and loses 1% of its weight
_BAND_ROWS = 20  # of the banded matrix that are applied at once; more would multiply mostly zeros
_LEAST_COVARIANCE = 2e-3  # of the variance: a lag that adds less is left out of the sum round blanks


def _along_x(values: np.ndarray, kernel: np.ndarray, transposed: bool = False) -> np.ndarray:
    """As products with a banded matrix, which are several times faster than `ndimage`."""
    reach, result = len(kernel) // 2, np.empty_like(values)
    band = scipy.linalg.convolution_matrix(kernel.astype(values.dtype), _BAND_ROWS)
    length = values.shape[-2 if transposed else -1]
    source, target = (values, result) if transposed else (values.reshape(-1, length), result.reshape(-1, length))
    for start in range(0, length, _BAND_ROWS):
        stop = min(start + _BAND_ROWS, length)
        low, high = max(0, start - reach), min(length, stop + reach)
        part = band[low - start + reach : high - start + reach, : stop - start]
        if transposed:
            np.matmul(part.T, source[..., low:high, :], out=target[..., start:stop, :])
        else:
            np.matmul(source[:, low:high], part, out=target[:, start:stop])
    return result


def convolved(values: np.ndarray, kernel: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Real (..., y, x) values correlated with a kernel along y and one along x. Beyond the edges they count as 0."""
    return _along_x(_along_x(np.ascontiguousarray(values), kernel[0], transposed=True), kernel[1])


@dataclass(frozen=True, eq=False)
class Lattice:
    """The grid of cells, about half a beam wide, with the beam and the correlation of the noise between pixels."""

    beam_pixels: tuple[float, float]  # FWHM along y and x
    correlation: PixelCorrelation

    @classmethod
    def of(cls, beam_covariance_pixels2: np.ndarray, correlation: PixelCorrelation) -> "Lattice":
        """Makes the lattice for a beam. A tilted beam is treated as an upright one of the same area.

        Args:
            beam_covariance_pixels2: (2, 2): the covariance of the Gaussian beam, in (x, y).
            correlation: That of the noise between pixels.
        """
        sigma = np.sqrt(beam_covariance_pixels2.diagonal())
        x, y = FWHM_PER_SIGMA * sigma * (np.linalg.det(beam_covariance_pixels2) ** 0.5 / sigma.prod()) ** 0.5
        return cls((max(1.0, float(y)), max(1.0, float(x))), correlation)

    @cached_property
    def cell(self) -> tuple[int, int]:
        """The size of a cell in pixels, along y and x."""
        y, x = (max(1, int(width / 2 + 0.75)) for width in self.beam_pixels)
        return y, x

    @property
    def cell_pixels(self) -> int:
        return self.cell[0] * self.cell[1]

    @property
    def beam_cells(self) -> np.ndarray:
        return np.divide(self.beam_pixels, self.cell)

    @property
    def beam_area_pixels(self) -> float:
        return float(np.pi / (4 * np.log(2)) * np.prod(self.beam_pixels))

    @property
    def noise_beams(self) -> float:
        """The FWHM of the noise's correlation."""
        return self.correlation.fwhm_pixels / float(np.prod(self.beam_pixels)) ** 0.5

    def cells_in(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The number of cells along y and x that cover a map of this `shape` (y, x) in pixels."""
        return -(-shape[0] // self.cell[0]), -(-shape[1] // self.cell[1])

    def binned(self, values: np.ndarray) -> np.ndarray:
        """The sums over each cell of (..., y, x) pixels, which start at a cell's corner."""
        (high, wide), (rows, columns) = self.cell, self.cells_in(values.shape[-2:])
        lines = np.zeros((*values.shape[:-2], rows, values.shape[-1]), np.float32)
        for part in (values[..., row::high, :] for row in range(high)):
            lines[..., : part.shape[-2], :] += part
        sums = np.zeros((*lines.shape[:-1], columns), np.float32)
        for part in (lines[..., column::wide] for column in range(wide)):
            sums[..., : part.shape[-1]] += part
        return sums

    def reach(self, beams: float) -> np.ndarray:
        """The cells along y and x to either side that a kernel of this FWHM takes in."""
        return np.ceil(_KERNEL_SIGMAS * beams * self.beam_cells / FWHM_PER_SIGMA - 0.5).astype(int).clip(beams > 0)

    def kernel(self, beams: float) -> tuple[np.ndarray, np.ndarray]:
        """A Gaussian of this FWHM along y and along x, each of unit sum."""
        y, x = (
            16 ** -((np.arange(-reach, reach + 1) / max(beams * width, 1e-3)) ** 2)
            for reach, width in zip(self.reach(beams), self.beam_cells, strict=True)
        )
        return y / y.sum(), x / x.sum()

    def smoothed(self, values: np.ndarray, beams: float) -> np.ndarray:
        """(..., y, x) values on the cells, smoothed by a Gaussian with a FWHM of so many `beams`."""
        return convolved(values, self.kernel(beams)) if beams else values

    def smoothed_cubes(self, cubes: Tensor, beams: float) -> Tensor:
        """`smoothed` for (cube, y, x, depth), on which torch's convolution of each depth is four times faster."""
        depths, smoothed = cubes.shape[-1], cubes.permute(0, 3, 1, 2)
        for kernel, shape in zip(self.kernel(beams), ((-1, 1), (1, -1)), strict=True):
            taps = cubes.new_tensor(kernel).view(shape).repeat(depths, 1, 1, 1)
            smoothed = functional.conv2d(
                smoothed, taps, padding=[length // 2 for length in taps.shape[2:]], groups=depths
            )
        return smoothed.permute(0, 2, 3, 1).contiguous()

    @cached_property
    def _cell_covariance(self) -> np.ndarray:
        """The covariance, by lag in cells, of sums over whole cells of pixels with unit variance."""
        by_pixel = scipy.signal.convolve(
            self.correlation.by_lag, np.outer(*(size - np.abs(np.arange(1 - size, size)) for size in self.cell))
        )
        y, x = (length // 2 % size for length, size in zip(by_pixel.shape, self.cell, strict=True))
        return by_pixel[y :: self.cell[0], x :: self.cell[1]]

    def covariance(self, beams: float) -> np.ndarray:
        """`_cell_covariance` after smoothing by a kernel with a FWHM of so many `beams`."""
        pairs = np.outer(*(np.convolve(part, part) for part in self.kernel(beams)))
        return scipy.signal.convolve2d(self._cell_covariance, pairs)

    def variance(self, count: np.ndarray, beams: float) -> np.ndarray:
        """Computes the variance (y, x) of the smoothed sums over cells, for pixels of unit variance.

        Args:
            count: (y, x): the number of pixels that count in each cell. The others are 0.
            beams: The FWHM of the smoothing, or 0 for none.
        """
        covariance, kernel, full = self._cell_covariance, self.kernel(beams), self.cell_pixels
        middle, share = np.array(covariance.shape) // 2, (count / full).astype(np.float32)
        within = (covariance[*middle] - full) / max(1, full * (full - 1))
        cell_variance = (count + count * (count - 1) * within).astype(np.float32)
        variance = convolved(cell_variance, (kernel[0] ** 2, kernel[1] ** 2))
        lags, variance_floor = np.minimum(middle, 2 * self.reach(beams)), 0.25 * variance
        padded, whole = np.pad(share, np.c_[lags, lags]), self.covariance(beams).max()
        counted = covariance[*middle] * np.square(kernel[0]).sum() * np.square(kernel[1]).sum()
        for lag in np.argwhere(np.ones(2 * lags + 1))[: np.prod(2 * lags + 1) // 2] - lags:
            pair = [
                part * np.pad(part, abs(step))[abs(step) + step :][: len(part)]
                for part, step in zip(kernel, lag, strict=True)
            ]
            added = 2 * covariance[*(middle + lag)] * pair[0].sum() * pair[1].sum()
            if abs(added) > _LEAST_COVARIANCE * whole:
                other = padded[lags[0] + lag[0] :, lags[1] + lag[1] :][: len(share), : share.shape[1]]
                variance += np.float32(2 * covariance[*(middle + lag)]) * convolved(share * other, (pair[0], pair[1]))
                counted += added
        return np.maximum(variance * np.float32(whole / counted), variance_floor)

    def samples(self, coherent_beams: float, power_beams: float) -> tuple[float, float]:
        """Counts the independent values in a weighted mean over cells.

        Args:
            coherent_beams: The FWHM by which the noise was smoothed first.
            power_beams: The FWHM of the mean's weights.

        Returns:
            The number for a mean of the smoothed noise, and that for a mean of its power.
        """
        covariance = self.covariance(coherent_beams)
        correlation, kernel = covariance / covariance.max(), np.outer(*self.kernel(power_beams))
        first, second = (
            1 / float((kernel * scipy.signal.fftconvolve(kernel, correlation**order, "same")).sum()) for order in (1, 2)
        )
        return max(1.0, first), max(1.0, second)
