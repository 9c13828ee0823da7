"""RM-Tools' transform from channels to depths: at every depth, or at few and interpolated to the rest."""

from functools import cached_property
from types import FunctionType, SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from RMutils.util_RM import do_rmsynth_planes

from ...faraday.band import Band

_MATRIX_CHANNELS, _MATRIX_CELLS = 512, 2**22  # beyond these, RM-Tools' NUFFT is faster or the matrix too large
# A Faraday spectrum holds no detail finer than the span of lambda^2 allows. With samples twice as close as that needs,
# 18 neighbours give the depths between them to the rounding of float32.
_OVERSAMPLING, _TAPS = 2, 18
_GROUP = 4  # blocks; the fastest measured for strides of 4 to 20
# RM-Tools' function forces a garbage collection at each call, of 0.1 s once torch is loaded. This copy of it does not.
_rmsynth_planes = FunctionType(
    do_rmsynth_planes.__code__,
    do_rmsynth_planes.__globals__ | {"gc": SimpleNamespace(collect=lambda: 0)},
    argdefs=do_rmsynth_planes.__defaults__,
)


class Transform:
    """The weighted sum over channels, by RM-Tools at each of `depths_radm2`, which are even and symmetric about 0."""

    def __init__(self, band: Band, depths_radm2: np.ndarray) -> None:
        self.band, self.depths_radm2 = band, depths_radm2
        self.samples = len(depths_radm2)  # how many depths RM-Tools computes
        self.by_matrix = len(band) <= _MATRIX_CHANNELS and len(band) * self.samples <= _MATRIX_CELLS

    @cached_property
    def _matrix(self) -> np.ndarray:
        # The transform is linear, so RM-Tools' answer for each unit spectrum turns it into a matrix product.
        # For few channels that is some 20 times faster than its NUFFT on every pixel.
        return self._by_rm_tools(np.eye(len(self.band), dtype=complex))

    def _by_rm_tools(self, weighted: np.ndarray) -> np.ndarray:
        band = self.band
        channels = weighted.real, weighted.imag, band.lambda_sq_m2
        # Without lambda0^2 each tile would get its own.
        result = _rmsynth_planes(*channels, self.depths_radm2, np.ones(len(band)), band.lambda0_sq_m2, 64, 1e-7)
        # It takes the mean where we need the sum, and drops the pixel axis if there is one pixel.
        return (len(band) * result.FDFcube.reshape(self.samples, -1).T).astype(np.complex64, order="C")

    def __call__(self, weighted: np.ndarray) -> np.ndarray:
        """Transforms weighted Q + iU (channel, pixel) into Faraday spectra (pixel, depth)."""
        return weighted.T @ self._matrix if self.by_matrix else self._by_rm_tools(weighted.astype(complex))

    def peak(self, weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Finds the depth cell (pixel) and the modulus (pixel) of the peaks of weighted Q + iU (channel, pixel)."""
        return highest(self(weighted))


class InterpolatedTransform:
    """A `Transform` for which RM-Tools computes every `stride`-th depth, and the rest are interpolated."""

    def __init__(self, band: Band, depths_radm2: np.ndarray, stride: int) -> None:
        self.cells, self.stride, step = len(depths_radm2), stride, depths_radm2[1] - depths_radm2[0]
        # Each sample stands in the middle of a block of cells. The blocks overhang the axis at both ends.
        side = -(-(self.cells // 2 - (stride - 1) // 2) // stride)
        self.overhang = side * stride + stride // 2 - self.cells // 2
        reach = side + _TAPS // 2
        self._coarse = Transform(band, stride * step * np.arange(-reach, reach + 1.0))
        self.samples, self.by_matrix = self._coarse.samples, self._coarse.by_matrix
        # A peak can fall no faster than this towards the sample of its block (Bernstein's inequality), with a margin.
        self._least_share = 0.95 * float(np.cos((stride // 2 + 0.5) * step * np.ptp(band.lambda_sq_m2)))
        # The weights that best rebuild a block from the samples around it, for any lambda^2 within the band.
        turn = -2j * step * (np.linspace(band.lambda_sq_m2.min(), band.lambda_sq_m2.max(), 256) - band.lambda0_sq_m2)
        known, wanted = stride * (np.arange(_TAPS + 1) - _TAPS // 2), np.arange(stride) - stride // 2
        weights = np.linalg.lstsq(np.exp(np.outer(turn, known)), np.exp(np.outer(turn, wanted)), rcond=1e-8)[0]
        self._weights = weights.astype(np.complex64)
        self._group_weights = np.hstack([np.pad(self._weights, ((n, _GROUP - 1 - n), (0, 0))) for n in range(_GROUP)])

    def __call__(self, weighted: np.ndarray) -> np.ndarray:
        samples = self._coarse(weighted)
        # One wide product for several blocks at once is much faster than a narrow one for each.
        samples = np.pad(samples, ((0, 0), (0, -(self.samples - _TAPS) % _GROUP)))
        around = np.ascontiguousarray(sliding_window_view(samples, _TAPS + _GROUP, 1)[:, ::_GROUP])
        blocks = around.reshape(-1, _TAPS + _GROUP) @ self._group_weights
        return blocks.reshape(len(around), -1)[:, self.overhang : self.overhang + self.cells]

    def peak(self, weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Finds the peaks as `Transform.peak` does, interpolating only the blocks that could hold one."""
        samples = self._coarse(weighted)
        modulus = np.abs(samples)[:, _TAPS // 2 : -(_TAPS // 2)]
        # The outermost samples may lie beyond the axis, and an end can be the highest cell without being a peak.
        possible = modulus >= self._least_share * modulus[:, 1:-1].max(1, keepdims=True)
        possible[:, [0, 1, -2, -1]] = True
        pixel, block = np.divmod(np.flatnonzero(possible), possible.shape[1])
        values = sliding_window_view(samples, _TAPS + 1, 1)[pixel, block] @ self._weights
        values[block == 0, : self.overhang] = 0
        last = possible.shape[1] - 1
        values[block == last, self.cells + self.overhang - last * self.stride :] = 0
        within, height = highest(values)
        modulus.fill(-1)
        modulus[pixel, block] = height
        cell = np.zeros(modulus.shape, np.int32)
        cell[pixel, block] = block * self.stride + within - self.overhang
        best = np.arange(len(modulus)), modulus.argmax(1)
        return cell[best].clip(0, self.cells - 1), modulus[best]


def highest(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cell with the highest modulus in each row, and that modulus."""
    modulus = np.abs(spectra)
    cell = modulus.argmax(1)
    return cell, modulus[np.arange(len(modulus)), cell]


def fastest_transform(band: Band, depths_radm2: np.ndarray) -> Transform | InterpolatedTransform:
    """Chooses interpolation, unless the depths are already sparse or the channels too few for it to gain."""
    spacing_radm2 = np.pi / (_OVERSAMPLING * np.ptp(band.lambda_sq_m2))
    stride = min(int(spacing_radm2 / (depths_radm2[1] - depths_radm2[0])), len(depths_radm2) // 4)
    if stride < 2 or len(band) <= 2 * _TAPS:
        return Transform(band, depths_radm2)
    return InterpolatedTransform(band, depths_radm2, stride)
