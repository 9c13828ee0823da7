"""Find the Faraday depth that best matches a spectrum: one real matrix product with channel-averaged templates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .batched import PerPixel, times_i
from .response import Response

STEPS_PER_RESOLUTION = 5
_TEMPLATE_BLOCK = 2**21  # channels times depths made at once
_KEPT_BLOCKS = 4  # more than this are made again on each use, to bound memory


@dataclass(frozen=True)
class Peak(PerPixel):
    depth: Tensor
    snr: Tensor


class DepthSearch:
    """Searches depths from -max_depth to max_depth, in units of the resolution."""

    def __init__(self, response: Response, max_depth: float) -> None:
        self.response, self.max_depth = response, max_depth
        half = max(2, math.ceil(max_depth * STEPS_PER_RESOLUTION))
        self.step = max_depth / half
        self.depths = self.step * torch.arange(-half, half + 1, device=response.offset.device)
        self._blocks = self.depths.split(max(1, _TEMPLATE_BLOCK // len(response.offset)))
        self._kept = [self._templates(block) for block in self._blocks[:_KEPT_BLOCKS]]
        # On a CPU the products of one chunk should stay in cache.
        cells = 2**26 if response.offset.device.type == "cuda" else 2**17 if len(self.depths) < 512 else 2**22
        self._chunk = max(64, cells // len(self.depths))

    def _templates(self, depths: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.response.template(depths, torch.ones_like(depths))
        return torch.cat([shape, times_i(shape)], -1).flatten(0, 1), shape.square().sum(0).add_(1e-12)

    def _all_templates(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._kept
        yield from map(self._templates, self._blocks[_KEPT_BLOCKS:])

    def snr_squared(self, data: Tensor, weight: Tensor) -> Tensor:
        """(pixel, depth): how far chi^2 falls if a thin component is fitted at that depth."""
        weighted, weight_sq = (data * weight).flatten(0, 1).T, weight.square().T
        parts = []
        for template, template_power in self._all_templates():
            real, imag = (weighted @ template).chunk(2, 1)
            parts.append((real * real).addcmul_(imag, imag).div_((weight_sq @ template_power).clamp_min_(1e-20)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _chunks(self, data: Tensor, weight: Tensor) -> Iterator[Tensor]:
        for data_part, weight_part in zip(data.split(self._chunk, -1), weight.split(self._chunk, -1), strict=True):
            yield self.snr_squared(data_part, weight_part)

    def _summit(self, snr_sq: Tensor) -> Tensor:
        """Depth and S/N at the vertex of a parabola through the highest sample and its neighbours."""
        best, cell = snr_sq.max(1, keepdim=True)
        last = snr_sq.shape[1] - 1
        left, right = snr_sq.gather(1, (cell - 1).abs()), snr_sq.gather(1, last - (last - cell - 1).abs())
        shift = 0.5 * (right - left) / (2 * best - left - right).clamp_min(1e-20)
        return torch.cat([self.depths[cell] + shift * self.step, (best + 0.25 * shift * (right - left)).sqrt()], 1).T

    def peak(self, data: Tensor, weight: Tensor) -> Peak:
        return Peak(*torch.cat([self._summit(part) for part in self._chunks(data, weight)], 1))

    def peak_and_rival(self, data: Tensor, weight: Tensor) -> tuple[Peak, Peak]:
        """The highest peak, and the highest point outside its main lobe."""
        found = []
        for snr_sq in self._chunks(data, weight):
            first = self._summit(snr_sq)
            outside = (self.depths - first[0, :, None]).abs_().gt_(0.8)
            second, cell = snr_sq.mul_(outside).max(1)
            found.append(torch.cat([first, self.depths[cell][None], second.sqrt()[None]]))
        depth, snr, rival_depth, rival_snr = torch.cat(found, 1)
        return Peak(depth, snr), Peak(rival_depth, rival_snr)
