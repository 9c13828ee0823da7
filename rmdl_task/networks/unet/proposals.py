"""What the `fast` U-Net sees, and how its output becomes starting points for the fit.

For each possible number of components K, it gives K maps over the window: where the first, the second, ... of them
lies, in order of depth, if there are K. Further maps give the width at each cell, and the odds of each K.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...faraday.batched import PerPixel
from ...faraday.fitting.instrument import CELLS_PER_RESOLUTION, WINDOW_CELLS, Instrument
from ...faraday.fitting.measure import MAX_COMPONENTS
from ...faraday.fitting.thin_fit import ThinFit
from ..device import predict
from ..features import regime, windows
from ..layers import with_context

Count = TypeVar("Count", int, Tensor)
KIND = "fast U-Net"
POSITION_MAPS = MAX_COMPONENTS * (MAX_COMPONENTS + 1) // 2
ARCHITECTURE = {"inputs": 16, "outputs": POSITION_MAPS + 1 + MAX_COMPONENTS, "widths": [16, 32, 48, 48]}


def first_map(count: Count) -> Count:
    return count * (count - 1) // 2


def network_inputs(instrument: Instrument, thin: ThinFit) -> tuple[Tensor, Tensor]:
    """(spectrum, cell, feature) and (spectrum, feature), all of order 1 and free of units."""
    dirty, residual, rmsf = windows(instrument, thin)
    residual_snr = residual.square().sum(2).amax(1).sqrt().clamp_min(1)
    cells = torch.cat([dirty / thin.snr[:, None, None], residual / residual_snr[:, None, None], rmsf], 2)
    position = (instrument.cells / 2)[:, None].expand(len(cells), -1, 1)
    context = [(thin.snr / 50).log() / 2, (residual_snr / 10).log() / 2, *regime(instrument, thin)]
    return torch.cat([cells, position], 2), torch.stack(context, 1)


def read_maps(output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Position logits (spectrum, cell, map), dispersion * lambda0^2 (spectrum, cell), count logits (spectrum, K)."""
    return output[..., :POSITION_MAPS], output[..., POSITION_MAPS], output[..., POSITION_MAPS + 1 :].mean(1)


@dataclass(frozen=True)
class Proposals(PerPixel):
    depth: Tensor  # (map, pixel), as is the variance
    variance: Tensor
    odds: Tensor  # (K - 1, pixel): the probability of K components in the window

    @classmethod
    def none(cls, pixels: int, device: torch.device) -> "Proposals":
        """For pixels that the network has not seen."""
        return cls(
            *(torch.zeros(rows, pixels, device=device) for rows in (POSITION_MAPS, POSITION_MAPS, MAX_COMPONENTS))
        )

    @classmethod
    def decode(cls, output: Tensor, centre: Tensor, reference: float) -> "Proposals":
        logits, spread, count_logits = read_maps(output)
        best = logits.max(1, keepdim=True).indices
        near = (best + torch.arange(-1, 2, device=output.device)[:, None]).clamp(0, WINDOW_CELLS - 1)
        cell = (logits.gather(1, near).softmax(1) * near).sum(1)
        variance = (spread.gather(1, best[:, 0]).clamp_min(0) / reference).square()
        depth = centre[:, None] + (cell - WINDOW_CELLS // 2) / CELLS_PER_RESOLUTION
        return cls(depth.T, variance.T, count_logits.softmax(1).T)

    def start(self, count: int, index: Tensor) -> Tensor:
        """Parameters for a fit of `count` Gaussians."""
        maps = slice(first_map(count), first_map(count + 1))
        return torch.cat([self.depth[maps], self.variance[maps], index[None]])


def propose(network: nn.Module, instrument: Instrument, thin: ThinFit, pixels: Tensor) -> Proposals:
    """For these pixels of `thin`."""
    thin = replace(thin, binned=None).take(pixels)
    output = predict(network, with_context(*network_inputs(instrument, thin)))
    return Proposals.decode(output, thin.depth, instrument.response.reference)
