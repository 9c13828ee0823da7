"""The search for many channels and many depths: grid the channels in lambda^2, and transform."""

import math

import numpy as np
import torch
from scipy import sparse, special
from torch import Tensor
from torch.nn import functional

from .band import SPEED_OF_LIGHT_M_S, TYPICAL_INDEX, Band
from .batched import SparseRows, anywhere
from .response import Response
from .search import DepthSearch, MatrixSearch
from .vectorised import squared_modulus

# A Kaiser-Bessel kernel of 6 taps, on a grid 1.17 times finer than the range needs, aliases about 1% of a peak.
_TAPS, _OVERSAMPLING = 6, 1.17
_BETA = math.pi * ((_TAPS / _OVERSAMPLING * (_OVERSAMPLING - 0.5)) ** 2 - 0.8) ** 0.5  # Beatty et al. (2005), Eq. 5
_STEPS_PER_RESOLUTION = 2.4  # at the least; the interpolated S/N is then good to 2%
_WIDTH_GROUPS = 12  # of channels that lose signal alike, which gives each template's norm to 1%
_SAME_WEIGHT = 1e-5  # the rounding of float32 sums
# From these channels and resolutions on, the transform is faster than the matrix product on one x86 core.
_MANY_CHANNELS, _WIDE_RANGE = 48, 8.0


def _fast_length(at_least: float) -> int:
    return min(odd * 2 ** math.ceil(math.log2(at_least / odd)) for odd in (1, 3, 5))


class FFTSearch(DepthSearch):
    def __init__(self, band: Band, response: Response, max_depth: float) -> None:
        self._length = _fast_length(2 * max_depth * _STEPS_PER_RESOLUTION * _OVERSAMPLING)
        half = int(self._length / (2 * _OVERSAMPLING))
        super().__init__(response, max_depth, half, 3 * 2**16)
        self._range = slice(self._length // 2 - half, self._length // 2 + half + 1)
        gridding = self._gridding(band)
        self._channels, self._starts, self._taps = (
            torch.tensor(part, device=self.depths.device)
            for part in (gridding.indices, gridding.indptr[:-1], gridding.data.astype(np.float32))
        )
        # The kernel's transform tapers the depths; it is undone along with each template's norm.
        root = (_BETA**2 - (math.pi * _TAPS * self.depths / self.step / self._length) ** 2).sqrt()
        taper = _TAPS * root.sinh() / root / special.i0(_BETA)
        width = response.half_width[:, 0]
        place = (width / width.min()).log()
        group = (place / place.max().clamp_min(1e-6) * (_WIDTH_GROUPS - 1)).round().long()
        member = functional.one_hot(group, _WIDTH_GROUPS).float()
        self._group_sums = SparseRows((member * (2 * TYPICAL_INDEX * response.log_freq).exp()).T)
        turn = 2 * (width @ member / member.sum(0).clamp_min(1))[:, None] * self.depths
        self._group_power = ((turn / math.pi).sinc() * taper).square() + 1e-6

    def _gridding(self, band: Band) -> sparse.csr_array:
        """(cell, channel): each channel's own width in lambda^2, convolved with the kernel."""
        freq_hz, weights = band.quadrature(self.max_depth * band.resolution_radm2)
        lambda_sq = (SPEED_OF_LIGHT_M_S / freq_hz) ** 2 * band.resolution_radm2
        position = (lambda_sq - lambda_sq.min()) * self._length * self.step / math.pi + _TAPS / 2
        cell = np.floor(position).astype(int) + np.arange(1 - _TAPS // 2, 1 + _TAPS // 2)[:, None, None]
        kernel = special.i0(_BETA * (1 - (2 * (cell - position) / _TAPS) ** 2).clip(0) ** 0.5) / special.i0(_BETA)
        # Alternating signs put depth 0 in the middle of the transform.
        values = kernel * (1 - 2 * (cell % 2)) * weights[:, None] * (freq_hz / band.reference_hz) ** TYPICAL_INDEX
        channel = np.broadcast_to(np.arange(len(band)), cell.shape)
        return sparse.coo_array((values.ravel(), (cell.ravel() % self._length, channel.ravel()))).tocsr()

    def _power(self, weighted: Tensor) -> Tensor:
        pairs = torch.view_as_real(torch.complex(weighted[0], weighted[1])).flatten(1)
        grid = functional.embedding_bag(self._channels, pairs, self._starts, mode="sum", per_sample_weights=self._taps)
        spectrum = torch.fft.fft(torch.view_as_complex(grid.unflatten(1, (-1, 2))).T, self._length, 1)
        return squared_modulus(spectrum)[:, self._range]

    def _template_power(self, weight_sq: Tensor) -> Tensor:
        groups = self._group_sums(weight_sq)
        # Neighbours in a cube mostly have the same weights, once their own noise is taken out.
        differ = anywhere((groups - groups[:, :1]).abs_() > _SAME_WEIGHT * groups)
        return (groups if differ else groups[:, :1]).T @ self._group_power


def depth_search(band: Band, response: Response, max_depth: float) -> DepthSearch:
    """Makes the faster kind of search for this band, from minus to plus `max_depth` resolutions."""
    if len(band) > _MANY_CHANNELS and max_depth > _WIDE_RANGE:
        return FFTSearch(band, response, max_depth)
    return MatrixSearch(response, max_depth)
