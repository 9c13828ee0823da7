"""A batch of polarisation spectra, whitened so that every later step is free of flux units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from .band import TYPICAL_INDEX
from .batched import PerPixel, complex_gram, in_blocks, pixels_first, power, without_common
from .response import Response

TYPICAL_INDEX_SPREAD = 1.5  # holds everything from inverted cores to relics within 1.5 sigma
# Priors on the index are wide, so as not to bias unusual sources, and most sources scatter by this share of their
# width: 0.55 x 1.5 is the 0.8 of the training prior. Errors are quoted for that scatter, which gives widths 68%
# coverage in benchmarks/deconvolution.py.
USUAL_INDEX_SCATTER = 0.55
STATED_INDEX_SPREAD = 0.005  # of an index that the user states: its error at S/N 1000 on a 2:1 band
_LEAST_LEFT = 1e-6  # the least share of the data kept along a column; float32 cannot tell less from none
# The error of a field's leakage in each power of the place in the band, from -1 to 1, as a share of that of its mean.
# They fall about as the priors of the solution do.
_LEAKAGE_ERROR_BY_DEGREE = (1.0, 0.8, 0.4, 0.15)
_NEGLIGIBLE_SNR = 0.1  # of a column at its prior: it would change an error by 0.5%


@dataclass(frozen=True)
class Spectra(PerPixel):
    """Q and U of a batch of spectra in units of their noise, with all that a fit needs to know about each."""

    response: Response
    data: Tensor  # (2, channel, pixel): Q and U over their noise, 0 where flagged
    weight: Tensor  # (channel, pixel): what a flat source as bright as `noise` adds to `data`
    noise: Tensor  # (pixel): of the band average, in the flux unit
    index_prior: Tensor  # (2, pixel): mean and standard deviation of the spectral index
    own_reference: Tensor | None = None  # (pixel): the lambda^2 at which fluxes are quoted, if not the band's
    # (column, 2, channel, pixel): V, which stands for the instrument terms that are allowed for. Data and models are
    # multiplied by 1 - V V^H, which integrates out those terms' amplitudes and leaves white noise.
    common: Tensor | None = None
    # (pixel): where channels are correlated, the variance at the peak's depth, by whose root the data were divided.
    inflation: Tensor | None = None
    curvature: Tensor | None = None  # (pixel): that of Stokes I, which `weight` holds
    leakage_ceiling: Tensor | None = None  # (pixel): `Response.leakage_limit` times Stokes I, or 0 where that is faint
    leakage_error: Tensor | None = None  # (pixel): the rms that a field's solution leaves in Q or U, in the flux unit
    gain_error: Tensor | None = None  # (pixel): `TotalIntensity.smooth_misfit`
    # (pixel): the channels' variance over the stated one, by whose root the data were divided.
    scatter: Tensor | None = None

    @classmethod
    def whiten(cls, response: Response, q: Tensor, u: Tensor, sigma: Tensor) -> "Spectra":
        """Divides Q and U by their noise. A voxel is flagged where any of the three is not finite.

        Args:
            response: That of the band.
            q, u, sigma: Stokes Q and U and their rms, each (channel, pixel), in one flux unit.
        """
        # 0 * Q * U is NaN unless both are finite, which flags all three in one pass.
        inverse_sigma = torch.addcmul(sigma.reciprocal(), q, u, value=0).nan_to_num_(0.0, 0.0, 0.0)
        data = q.new_empty(2, *q.shape)
        for values, whitened in zip((q, u), data, strict=True):
            torch.mul(values, inverse_sigma, out=whitened).nan_to_num_(0.0, 0.0, 0.0)
        noise = inverse_sigma.square().sum(0).rsqrt()
        prior = q.new_tensor([[TYPICAL_INDEX], [TYPICAL_INDEX_SPREAD]]).repeat(1, q.shape[1])
        return cls(response, data, inverse_sigma.mul_(noise.nan_to_num(0.0, 0.0)), noise, prior)

    def __len__(self) -> int:
        return len(self.noise)

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """As `PerPixel.mapped`. With `others` the change may be in place, so the cached values are forgotten."""
        for derived in ("channels", "lambda_sq_spread") if others else ():
            vars(self).pop(derived, None)
        return super().mapped(change, *others)

    @cached_property
    def channels(self) -> Tensor:
        """(pixel): the number of channels that are not flagged."""
        return in_blocks(lambda weight: weight.sign().abs_().sum(0), self.weight, self.weight, copies=1 / 4)

    @cached_property
    def lambda_sq_spread(self) -> Tensor:
        """(pixel): the weighted standard deviation of lambda^2, in inverse resolutions."""

        def block(weight: Tensor, response: Response) -> Tensor:
            share, offset = weight.square(), response.offset
            total = share.sum(0)
            return ((offset - (share * offset).sum(0) / total).square_().mul_(share).sum(0) / total).sqrt()

        return in_blocks(block, self.weight, self.weight, self.response)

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

    @property
    def noise_factor(self) -> Tensor:
        """(pixel): the factor by which the noise has been raised above the stated one."""
        variances = [variance for variance in (self.inflation, self.scatter) if variance is not None]
        return torch.stack(variances).prod(0).sqrt() if variances else torch.ones_like(self.noise)

    def power_law(self, index: Tensor) -> Tensor:
        """(channel, pixel): a power law with this `index` (pixel), which is 1 at each reference frequency."""
        return (index * (self.response.log_freq - self.reference_log_freq)).exp()

    def weight_for_own_indices(self) -> Tensor:
        """`weight` without any upward curvature, which Stokes I has as a sum of power laws, but its parts lack."""
        if self.curvature is None:
            return self.weight
        log_freq = self.response.log_freq - self.reference_log_freq
        return self.weight * (-self.curvature.clamp_min(0) * log_freq.square()).exp()

    def without_channels(self, rejected: Tensor) -> "Spectra":
        """These spectra with the voxels `rejected` (channel, pixel) flagged. Call it before `with_columns`."""
        kept = ~rejected
        left = ((self.weight * kept).square().sum(0) / self.weight.square().sum(0)).sqrt().clamp_min(1e-6)
        return replace(self, data=self.data * kept, weight=self.weight * kept / left, noise=self.noise / left)

    def with_columns(self, columns: Tensor) -> "Spectra":
        """With instrument terms integrated out. These spectra must not yet allow for any.

        `columns` (column, 2, channel, pixel) are whitened spectra, whose complex amplitudes have a Gaussian prior with
        an rms of 1 in each part. With C = 1 + B B^H for the columns B, 1 - V V^H is the inverse root of C.
        """
        if self.response.neighbour_correlation is not None:
            columns = columns * self.response.variance_along(columns).rsqrt()[:, None, None]
        if len(columns) > 1:
            # Its axes of least size are lost to rounding unless this is in float64.
            size, axes = torch.linalg.eigh(complex_gram(columns := columns.double()))
            needed = max(1, int((size > _NEGLIGIBLE_SNR**2).sum(1).max()))
            turned = torch.complex(*pixels_first(columns).unbind(2)).mT @ axes[..., -needed:]
            columns = torch.view_as_real(turned).permute(2, 3, 1, 0).to(self.data.dtype).contiguous()
        size = power(columns).clamp_min(1e-12)
        common = columns * ((1 - (1 + size).rsqrt()) / size).sqrt()[:, None, None]
        return replace(self, data=without_common(self.data, common), common=common)

    def before_columns(self) -> tuple["Spectra", Tensor]:
        """`with_columns` undone: the spectra as they were, and orthogonal columns with the same prior as the first."""
        assert self.common is not None
        left = (1 - power(self.common)).clamp_min(_LEAST_LEFT)  # of the data along each column
        data = 2 * self.data - without_common(self.data, self.common * left.rsqrt()[:, None, None])
        return replace(self, data=data, common=None), self.common * ((1 + left).sqrt() / left)[:, None, None]

    @property
    def artefact_columns(self) -> Tensor | None:
        """The columns of what is known to lie at the instrumental depth, as `with_columns` takes them; or None.

        That is the band's imaging artefact, and the error of the leakage that a field's solution has removed.
        """
        covariance, log_freq, shapes = self.response.covariance, self.response.log_freq, []
        if covariance.artefact:
            shape = covariance.artefact * (covariance.artefact_index * log_freq).exp() * self.weight
            shapes.append(shape if self.scatter is None else shape * self.scatter.rsqrt())
        if self.leakage_error is not None:
            shape = (TYPICAL_INDEX * log_freq).exp() * self.weight * (self.leakage_error / self.noise).nan_to_num(0.0)
            for channels in self.response.calibrated_apart or [slice(None)]:
                band_log_freq, inside = log_freq[channels], torch.zeros_like(log_freq)
                inside[channels] = 1
                first, last = band_log_freq[0], band_log_freq[-1]
                place = (2 * log_freq - first - last) / (last - first).clamp_min(1e-6)
                shapes += [rms * inside * place**degree * shape for degree, rms in enumerate(_LEAKAGE_ERROR_BY_DEGREE)]
        return torch.stack([self.response.instrumental(shape) for shape in shapes]) if shapes else None

    def with_artefact(self) -> "Spectra":
        """These spectra with `artefact_columns` integrated out, unless terms have been integrated out already."""
        if self.common is not None or (columns := self.artefact_columns) is None:
            return self
        return self.with_columns(columns)

    def noisier(self, factor: Tensor) -> "Spectra":
        """These spectra, whitened for `factor` (pixel) times the noise."""
        return replace(self, data=self.data / factor, noise=self.noise * factor)

    def with_scatter(self, variance: Tensor) -> "Spectra":
        """These spectra, whitened for `variance` (pixel) times the stated variance."""
        return replace(self.noisier(variance.sqrt()), scatter=variance)

    def at_depth(self, depth: Tensor) -> "Spectra":
        """These spectra, whitened for the noise that correlated channels give at `depth` (pixel, in resolutions)."""
        if not self.response.covariance.correlation or self.inflation is not None:
            return self
        inflation = self.response.depth_variance(depth)
        return replace(self.noisier(inflation.sqrt()), inflation=inflation)

    def with_index(self, index: float) -> "Spectra":
        """These spectra, with a prior that fixes their spectral index at this value."""
        prior = self.noise.new_tensor([[index], [STATED_INDEX_SPREAD]])
        return replace(self, index_prior=prior.repeat(1, len(self)))
