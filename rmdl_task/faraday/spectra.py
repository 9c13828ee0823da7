"""A batch of polarisation spectra, whitened so that every later step is free of flux units."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .batched import PerPixel

TYPICAL_INDEX = -0.7
TYPICAL_INDEX_SPREAD = 1.5
# Priors on the index are wide, so as not to bias unusual sources. Most sources scatter by this share of their width.
USUAL_INDEX_SCATTER = 0.55


@dataclass(frozen=True)
class Spectra(PerPixel):
    data: Tensor  # (2, channel, pixel): Q and U over their noise, 0 where flagged
    weight: Tensor  # (channel, pixel): what a flat source as bright as `noise` adds to `data`
    noise: Tensor  # (pixel): of the band average, in the flux unit
    index_prior: Tensor  # (2, pixel): mean and standard deviation of the spectral index

    @classmethod
    def whiten(cls, q: Tensor, u: Tensor, sigma: Tensor) -> "Spectra":
        """From (channel, pixel) values. A voxel is flagged where Q, U or its noise is not finite."""
        # x * 0 is NaN unless x is finite, which flags all three in one pass.
        inverse_sigma = (1 / sigma).add(q * 0).add_(u * 0).nan_to_num_(0.0, 0.0, 0.0)
        data = torch.stack([q, u]).mul_(inverse_sigma).nan_to_num_(0.0, 0.0, 0.0)
        noise = inverse_sigma.square().sum(0).rsqrt()
        prior = q.new_tensor([[TYPICAL_INDEX], [TYPICAL_INDEX_SPREAD]]).repeat(1, q.shape[1])
        return cls(data, inverse_sigma.mul_(noise.nan_to_num(0.0, 0.0)), noise, prior)

    def __len__(self) -> int:
        return len(self.noise)

    @property
    def channels(self) -> Tensor:
        """How many are not flagged, in each pixel."""
        return self.weight.sign().sum(0)
