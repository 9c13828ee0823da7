"""Find the Faraday depth that best matches a spectrum, by correlating it with channel-averaged thin templates."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .batched import PerPixel, joined, power, times_i, without_common
from .response import Response

_STEPS_PER_RESOLUTION = 5  # a peak between two loses 5% of its power, which interpolation restores
_MAIN_LOBE = 0.8  # resolutions to either side, where the RMSF of a filled band has its first null
_TEMPLATE_BLOCK = 2**21  # channels times depths made at once
_KEPT_BLOCKS = 4  # more than this are made again on each use, to bound memory
# A template that is almost a common column keeps this share of its power, so that rounding cannot make a peak.
LEAST_SHARE_LEFT = 0.01


@dataclass(frozen=True)
class Peak(PerPixel):
    depth: Tensor
    snr: Tensor


def _highest_cell(snr_sq: Tensor) -> Tensor:
    """(pixel, 1). On a CPU numpy finds it ten times faster than torch."""
    return snr_sq.argmax(1, True) if snr_sq.is_cuda else torch.from_numpy(snr_sq.numpy().argmax(1, keepdims=True))


class DepthSearch(ABC):
    """Searches depths from -max_depth to max_depth, in units of the resolution.

    Its methods take `data`, `weight` and `common` as `Spectra` holds them.
    """

    def __init__(self, response: Response, max_depth: float, half: int, cpu_cells: int) -> None:
        """With `half` steps to either side. `cpu_cells` (pixels times depths) keeps the work in a CPU's cache."""
        self.response, self.max_depth, self.step = response, max_depth, max_depth / half
        self.depths = self.step * torch.arange(-half, half + 1, device=response.offset.device)
        self._chunk = max(32, (2**26 if self.depths.is_cuda else cpu_cells) // len(self.depths))
        self._variance = response.depth_variance(self.depths) if response.covariance.correlation else None

    @abstractmethod
    def _power(self, weighted: Tensor) -> Tensor:
        """(pixel, depth): the squared modulus of each template's inner product with `weighted`."""

    @abstractmethod
    def _template_power(self, weight_sq: Tensor) -> Tensor:
        """(pixel, depth): the squared norm of each weighted template."""

    def snr_squared(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> Tensor:
        """(pixel, depth): how far chi^2 falls if a thin component is fitted at that depth."""
        norm = self._template_power(weight.square())
        if common is not None:
            lost = sum((2 - power(column))[:, None] * self._power(column * weight) for column in common)
            norm = torch.maximum(norm - lost, LEAST_SHARE_LEFT * norm)
        if self._variance is not None:
            norm *= self._variance
        return self._power(without_common(data, common) * weight).div_(norm.clamp_min_(1e-20))

    def _chunks(self, data: Tensor, weight: Tensor, common: Tensor | None) -> Iterator[Tensor]:
        for start in range(0, max(1, data.shape[-1]), self._chunk):
            part = (..., slice(start, start + self._chunk))
            yield self.snr_squared(data[part], weight[part], None if common is None else common[part])

    def _around(self, snr_sq: Tensor, cell: Tensor) -> Tensor:
        """(pixel, 4): these cells (pixel, 1), and the samples before, at and after each, mirrored at the ends."""
        last, cells = snr_sq.shape[1] - 1, cell + torch.arange(-1, 2, device=cell.device)
        return torch.cat([cell, snr_sq.gather(1, last - (last - cells.abs()).abs())], 1)

    def _summit(self, around: list[Tensor]) -> Peak:
        """The top of a Gaussian through the three samples."""
        found = torch.cat(around).T
        left, best, right = found[1:].clamp_min(1e-20).log()
        # A neighbour in a null is no part of that Gaussian.
        left, right = left.clamp(best - 3, best), right.clamp(best - 3, best)
        shift = 0.5 * (right - left) / (2 * best - left - right).clamp_min(1e-6)
        return Peak((found[0] + shift) * self.step - self.max_depth, (best / 2 + shift * (right - left) / 8).exp())

    def peak(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> Peak:
        chunks = self._chunks(data, weight, common)
        return self._summit([self._around(snr_sq, _highest_cell(snr_sq)) for snr_sq in chunks])

    def peak_and_rival(self, data: Tensor, weight: Tensor, common: Tensor | None = None) -> tuple[Peak, Peak]:
        """The highest peak, and the highest point outside its main lobe."""
        reach, first, second = int(_MAIN_LOBE / self.step + 0.5), [], []
        lobe = torch.arange(-reach, reach + 1, device=data.device)
        for snr_sq in self._chunks(data, weight, common):
            cell = _highest_cell(snr_sq)
            first.append(self._around(snr_sq, cell))
            outside = snr_sq.scatter(1, (cell + lobe).clamp_(0, len(self.depths) - 1), 0.0)
            cell = _highest_cell(outside)
            second.append(self._around(snr_sq, cell) * (outside.gather(1, cell) > 0))
        return self._summit(first), self._summit(second)


class MatrixSearch(DepthSearch):
    """One real matrix product, which is the fastest way for few channels or few depths."""

    def __init__(self, response: Response, max_depth: float) -> None:
        half = max(2, math.ceil(max_depth * _STEPS_PER_RESOLUTION))
        super().__init__(response, max_depth, half, 2**17 if half < 256 else 2**20)
        self._blocks = self.depths.split(max(1, _TEMPLATE_BLOCK // len(response.offset)))
        self._kept = [self._templates(block) for block in self._blocks[:_KEPT_BLOCKS]]

    def _templates(self, depths: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.response.template(depths, torch.ones_like(depths))
        return torch.cat([shape, times_i(shape)], -1).flatten(0, 1), shape.square().sum(0).add_(1e-12)

    def _all_templates(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._kept
        yield from map(self._templates, self._blocks[_KEPT_BLOCKS:])

    def _power(self, weighted: Tensor) -> Tensor:
        parts = ((weighted.flatten(0, 1).T @ template).chunk(2, 1) for template, _ in self._all_templates())
        return joined([(real * real).addcmul_(imag, imag) for real, imag in parts], 1)

    def _template_power(self, weight_sq: Tensor) -> Tensor:
        return joined([weight_sq.T @ size for _, size in self._all_templates()], 1)
