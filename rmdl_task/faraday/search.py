"""Find the Faraday depth that best matches a spectrum, by correlating it with channel-averaged thin templates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .batched import PerPixel, joined, power, times_i, without_common
from .response import Response
from .vectorised import ROW_BLOCK, highest_cell

_STEPS_PER_RESOLUTION = 5  # a peak between two loses 5% of its power, which interpolation restores
_MAIN_LOBE = 0.8  # resolutions to either side, where the RMSF of a filled band has its first null
_TEMPLATE_BLOCK = 2**21  # channels times depths made at once
_KEPT_BLOCKS = 4  # more than this are made again on each use, to bound memory
# A template that is almost a common column keeps this share of its power, so that rounding cannot make a peak.
LEAST_SHARE_LEFT = 0.01


@dataclass(frozen=True)
class Peak(PerPixel):
    """A peak of each pixel's Faraday spectrum."""

    depth: Tensor  # (pixel), in resolutions
    snr: Tensor  # (pixel)


class DepthSearch(ABC):
    """Searches depths from -max_depth to max_depth, in units of the resolution.

    Its methods take `data`, `weight` and `common` as `Spectra` holds them.
    """

    def __init__(self, response: Response, max_depth: float, half: int, cpu_cells: int, spare: int = 0) -> None:
        """With `half` steps to either side. `cpu_cells` (pixels times depths) keeps the work in a CPU's cache.

        The subclass gives `spare` further cells after the last depth, which hold no power.
        """
        self.response, self.max_depth, self.step = response, max_depth, max_depth / half
        cell, last = torch.arange(2 * half + 1 + spare, device=response.offset.device), 2 * half
        self._cells = self.step * (cell - half)
        self.depths = self._cells[: last + 1]
        self._chunk = max(32, (2**26 if cell.is_cuda else cpu_cells) // len(cell))
        self._variance = response.depth_variance(self._cells) if response.covariance.correlation else None
        # Each cell between its neighbours, which are mirrored at the ends.
        self._neighbours = (last - (last - torch.stack([cell - 1, cell, cell + 1], 1).abs()).abs()).clamp_min(0)

    @abstractmethod
    def _power(self, weighted: Tensor) -> Tensor:
        """(pixel, depth): the squared modulus of each template's inner product with `weighted`."""

    @abstractmethod
    def _template_power(self, weight_sq: Tensor) -> Tensor:
        """(pixel or 1, depth): the squared norm of each weighted template."""

    def snr_squared(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> Tensor:
        """(pixel, depth): how far chi^2 falls if a thin component is fitted at that depth."""
        return joined(list(self._chunks(data, weight, common)))[:, : len(self.depths)]

    def _chunks(self, data: Tensor, weight: Tensor, common: Tensor | None) -> Iterator[Tensor]:
        """The squared S/N (pixel, cell) of as many pixels at a time as stay in the cache."""
        pixels = max(1, data.shape[-1])
        size = -(-pixels // -(-pixels // self._chunk)) | 1  # odd, as rows a power of 2 apart collide in the cache
        for start in range(0, pixels, size):
            part = (..., slice(start, start + size))
            yield self._in_all_cells(data[part], weight[part], None if common is None else common[part])

    def _in_all_cells(self, data: Tensor, weight: Tensor, common: Tensor | None) -> Tensor:
        norm = self._template_power(weight.square())
        if common is not None:
            lost = sum((2 - power(column))[:, None] * self._power(column * weight) for column in common)
            norm = torch.maximum(norm - lost, LEAST_SHARE_LEFT * norm)
        if self._variance is not None:
            norm *= self._variance
        return self._power(without_common(data, common) * weight) / norm.clamp_min_(1e-20)

    def _highest(self, snr_sq: Tensor) -> tuple[Tensor, Tensor]:
        """The highest cell of each pixel, and (pixel, 3) the samples before, at and after it."""
        cell = highest_cell(snr_sq)
        return cell, snr_sq.gather(1, self._neighbours.index_select(0, cell))

    def _interpolated_peak(self, highest: list[tuple[Tensor, Tensor]]) -> Peak:
        """The top of a Gaussian through each pixel's three samples."""
        cell, samples = map(joined, zip(*highest, strict=True))
        left, best, right = samples.T.contiguous().clamp_min(1e-20).log()
        # A neighbour in a null is no part of that Gaussian.
        left, right = left.clamp(best - 3, best), right.clamp(best - 3, best)
        shift = 0.5 * (right - left) / (2 * best - left - right).clamp_min(1e-6)
        return Peak((cell + shift) * self.step - self.max_depth, (best / 2 + shift * (right - left) / 8).exp())

    def peak(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> Peak:
        """Finds the depth at which a thin component fits each spectrum best, and the S/N of that component.

        Args:
            data: (2, channel, pixel): Q and U over their noise.
            weight: (channel, pixel): `Spectra.weight`.
            common: (column, 2, channel, pixel): the instrument terms that are allowed for, if any.
        """
        return self._interpolated_peak([self._highest(snr_sq) for snr_sq in self._chunks(data, weight, common)])

    def two_highest_peaks(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> tuple[Peak, Peak]:
        """The highest peak, and the highest point outside its main lobe."""
        reach, first, second = int(_MAIN_LOBE / self.step + 0.5), [], []
        lobe = torch.arange(-reach, reach + 1, device=data.device)
        for snr_sq in self._chunks(data, weight, common):
            first.append(self._highest(snr_sq))
            outside = snr_sq.scatter(1, (first[-1][0][:, None] + lobe).clamp_(0, len(self.depths) - 1), 0.0)
            cell = highest_cell(outside)
            samples = snr_sq.gather(1, self._neighbours.index_select(0, cell))
            second.append((cell, samples * outside.gather(1, cell[:, None]).sign()))
        return self._interpolated_peak(first), self._interpolated_peak(second)


class MatrixSearch(DepthSearch):
    """One real matrix product, which is the fastest way for few channels or few depths."""

    def __init__(self, response: Response, max_depth: float) -> None:
        half = max(2, math.ceil(max_depth * _STEPS_PER_RESOLUTION))
        super().__init__(response, max_depth, half, 2**17 if half < 256 else 2**20, -(2 * half + 1) % ROW_BLOCK)
        self._blocks = self._cells.split(max(1, _TEMPLATE_BLOCK // len(response.offset)))
        self._kept = [self._templates(block) for block in self._blocks[:_KEPT_BLOCKS]]

    def _templates(self, depths: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.response.template(depths, (depths < self.max_depth + self.step / 2).to(depths.dtype))
        return torch.stack([shape, times_i(shape)]).flatten(1, 2), shape.square().sum(0).add_(1e-12)

    def _all_templates(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._kept
        yield from map(self._templates, self._blocks[_KEPT_BLOCKS:])

    def _power(self, weighted: Tensor) -> Tensor:
        rows = weighted.flatten(0, 1).T
        parts = ((rows @ real, rows @ imag) for (real, imag), _ in self._all_templates())
        return joined([real.square_().addcmul_(imag, imag) for real, imag in parts], 1)

    def _template_power(self, weight_sq: Tensor) -> Tensor:
        return joined([weight_sq.T @ size for _, size in self._all_templates()], 1)
