"""A batch of polarisation spectra, whitened so that every later step is free of flux units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .band import TYPICAL_INDEX
from .batched import PerPixel, without_common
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
    # (2, channel, pixel): for a term of known shape and unknown amplitude, an artefact or leakage. Data and models are
    # multiplied by 1 - v v^H, where v is this, which marginalises that amplitude and leaves white noise.
    common: Tensor | None = None
    # (pixel): where channels are correlated, the variance at the peak's depth, by whose root the data were divided.
    inflation: Tensor | None = None
    curvature: Tensor | None = None  # (pixel): that of Stokes I, which `weight` holds
    leakage_ceiling: Tensor | None = None  # (pixel): the flux under which a component at RM 0 may be leakage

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
        return self.weight.sign().abs_().sum(0)

    @property
    def lambda_sq_spread(self) -> Tensor:
        """(pixel): the weighted standard deviation of lambda^2, in inverse resolutions."""
        share, offset = self.weight.square(), self.response.offset
        share = share / share.sum(0)
        return (share * (offset - (share * offset).sum(0)).square()).sum(0).sqrt()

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

    def weight_for_own_indices(self) -> Tensor:
        """Stokes I bends upwards where it is a sum of power laws, and the components do not share that."""
        if self.curvature is None:
            return self.weight
        log_freq = self.response.log_freq - self.reference_log_freq
        return self.weight * (-self.curvature.clamp_min(0) * log_freq.square()).exp()

    def without_channels(self, rejected: Tensor) -> "Spectra":
        """With these voxels (channel, pixel) flagged. It must come before `with_common`."""
        kept = ~rejected
        left = ((self.weight * kept).square().sum(0) / self.weight.square().sum(0)).sqrt().clamp_min(1e-6)
        return replace(self, data=self.data * kept, weight=self.weight * kept / left, noise=self.noise / left)

    def with_common(self, shape: Tensor) -> "Spectra":
        """Allowing for an instrumental term, whose whitened rms in Q and in U is `shape` (channel, pixel)."""
        size = shape.square().sum(0).clamp_min(1e-12)
        left = (1 + size / self.response.variance_at_zero).rsqrt()
        common = self.response.instrumental(shape * ((1 - left) / size).sqrt())
        return replace(self, data=without_common(self.data, common), common=common)

    def with_artefact(self) -> "Spectra":
        """Allowing for the band's artefact, if it has one and no other common term is allowed for."""
        covariance = self.response.covariance
        if not covariance.artefact or self.common is not None:
            return self
        colour = (covariance.artefact_index * self.response.log_freq).exp()
        return self.with_common(covariance.artefact * colour * self.weight)

    def noisier(self, factor: Tensor) -> "Spectra":
        """With `factor` (pixel) times the noise."""
        return replace(self, data=self.data / factor, noise=self.noise * factor)

    def at_depth(self, depth: Tensor) -> "Spectra":
        """With the noise that correlated channels give at `depth` (pixel), unless that has been done."""
        if not self.response.covariance.correlation or self.inflation is not None:
            return self
        inflation = self.response.depth_variance(depth)
        return replace(self.noisier(inflation.sqrt()), inflation=inflation)

    def with_index(self, index: float) -> "Spectra":
        """These spectra, known to have this spectral index."""
        prior = self.noise.new_tensor([[index], [STATED_INDEX_SPREAD]])
        return replace(self, index_prior=prior.repeat(1, len(self)))
