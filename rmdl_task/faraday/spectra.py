"""A batch of polarisation spectra, whitened so that every later step is free of flux units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .band import TYPICAL_INDEX
from .batched import PerPixel
from .response import Response

TYPICAL_INDEX_SPREAD = 1.5  # holds everything from inverted cores to relics within 1.5 sigma
# Priors on the index are wide, so as not to bias unusual sources, and most sources scatter by this share of their
# width: 0.55 x 1.5 is the 0.8 of the training prior. Errors are quoted for that scatter, which gives widths 68%
# coverage in benchmarks/deconvolution.py.
USUAL_INDEX_SCATTER = 0.55
STATED_INDEX_SPREAD = 0.005  # of an index that the user states: its error at S/N 1000 on a 2:1 band


@dataclass(frozen=True)
class Spectra(PerPixel):
    response: Response
    data: Tensor  # (2, channel, pixel): Q and U over their noise, 0 where flagged
    weight: Tensor  # (channel, pixel): what a flat source as bright as `noise` adds to `data`
    noise: Tensor  # (pixel): of the band average, in the flux unit
    index_prior: Tensor  # (2, pixel): mean and standard deviation of the spectral index
    own_reference: Tensor | None = None  # (pixel): the lambda^2 at which fluxes are quoted, if not the band's

    @classmethod
    def whiten(cls, response: Response, q: Tensor, u: Tensor, sigma: Tensor) -> "Spectra":
        """From (channel, pixel) values in one flux unit. A voxel is flagged where Q, U or its noise is not finite."""
        # x * 0 is NaN unless x is finite, which flags all three in one pass.
        inverse_sigma = (1 / sigma).add(q * 0).add_(u * 0).nan_to_num_(0.0, 0.0, 0.0)
        data = torch.stack([q, u]).mul_(inverse_sigma).nan_to_num_(0.0, 0.0, 0.0)
        noise = inverse_sigma.square().sum(0).rsqrt()
        prior = q.new_tensor([[TYPICAL_INDEX], [TYPICAL_INDEX_SPREAD]]).repeat(1, q.shape[1])
        return cls(response, data, inverse_sigma.mul_(noise.nan_to_num(0.0, 0.0)), noise, prior)

    def __len__(self) -> int:
        return len(self.noise)

    @property
    def channels(self) -> Tensor:
        """How many are not flagged, in each pixel."""
        return self.weight.sign().sum(0)

    @property
    def reference(self) -> Tensor:
        """(pixel): the lambda^2 at which fluxes are quoted, in inverse resolutions."""
        return (
            torch.full_like(self.noise, self.response.reference) if self.own_reference is None else self.own_reference
        )

    @property
    def reference_log_freq(self) -> Tensor:
        """(pixel): ln of that frequency over the band's reference frequency."""
        return -0.5 * (self.reference / self.response.reference).log()

    def with_index(self, index: float) -> "Spectra":
        """These spectra, known to have this spectral index."""
        prior = self.noise.new_tensor([[index], [STATED_INDEX_SPREAD]])
        return replace(self, index_prior=prior.repeat(1, len(self)))
