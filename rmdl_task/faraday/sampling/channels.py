"""Spectra as the likelihood takes them: on their own channels, or on the few nodes that can stand in for those.

Near the peak's depth a model is, once de-rotated, close to a polynomial of low degree in lambda^2. The Gauss quadrature
of a spectrum's own weights sums products of such polynomials exactly. Its nodes are then channels like any other,
with white noise, and chi^2 differs from that on the real ones by a constant.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from ..batched import power, times
from ..spectra import Spectra

ERROR_SIGMA = 0.1  # the bound on how far an approximation moves a model, in units of the noise of the whole band
_NODES = (12, 24, 48, 96, 192)
_LEAST_SAVING = 1.4  # channels for each node
_CPU_BASIS_VALUES = 2**18  # made at once, so that they stay in the cache
_SAME_WIDTHS = 1e-3


@dataclass(frozen=True)
class Channels:
    """Float64 tensors shaped (pixel, channel), or (pixel, 2, channel) if complex. They are de-rotated by the peak."""

    offset: Tensor  # of the middle from lambda0^2
    half_width: Tensor
    weight: Tensor  # the whitened signal of the brightest thin source that the prior allows
    data: Tensor
    common: Tensor | None  # as in `Spectra`
    rest_chi2: Tensor  # (pixel): of what the nodes do not hold
    reach: Tensor  # (pixel): how far from the peak they hold a model

    @classmethod
    def of(cls, spectra: Spectra, origin: Tensor) -> "Channels":
        """From float64 spectra, and the depth (pixel) by which to de-rotate them."""
        response, rest = spectra.response, torch.zeros_like(origin)
        phase = -2 * origin * response.offset

        def derotated(values: Tensor) -> Tensor:
            return times(values, phase.cos(), phase.sin()).permute(2, 0, 1).contiguous()

        offset, half_width = (column.T.expand(len(origin), -1) for column in (response.offset, response.half_width))
        common = None if spectra.common is None else derotated(spectra.common)
        weight = spectra.weight.T.contiguous()
        return cls(offset, half_width, weight, derotated(spectra.data), common, rest, rest + torch.inf)


def _lanczos(offset: Tensor, weight: Tensor, basis: Tensor) -> Tensor:
    """Fills `basis` (pixel, degree, channel) with the weight times each orthonormal polynomial. Their Jacobi matrix."""
    count = basis.shape[1]
    jacobi = weight.new_zeros(len(weight), count, count)
    vector = weight / weight.norm(dim=1, keepdim=True)
    for degree in range(count):
        basis[:, degree] = vector
        vector = offset * vector
        jacobi[:, degree, degree] = (vector * basis[:, degree]).sum(1)
        if degree == count - 1:
            break
        # Once against the last two, which is all that exact arithmetic needs, and once against all.
        vector.addcmul_(basis[:, degree], jacobi[:, degree, degree, None], value=-1)
        if degree:
            vector.addcmul_(basis[:, degree - 1], jacobi[:, degree, degree - 1, None], value=-1)
        earlier = basis[:, : degree + 1]
        vector -= ((vector[:, None] @ earlier.mT) @ earlier)[:, 0]
        size = vector.norm(dim=1, keepdim=True)
        left = size > 1e-9  # else the spectrum has no more channels
        vector, jacobi[:, degree + 1, degree] = torch.where(left, vector / size, 0), (size * left)[:, 0]
    return jacobi


def _reach(count: int, lambda_sq: Tensor, tolerance: Tensor) -> Tensor:
    """A wave's Chebyshev coefficients are Bessel functions, and the first one left out must be under `tolerance`."""
    short, long = float(lambda_sq.min()), float(lambda_sq.max())
    # Powers of lambda^2 use up some degrees too, the more the nearer their pole at 0 is to the band.
    convergence = np.log((long**0.5 + short**0.5) / (long**0.5 - short**0.5))
    degree = (count + 0.5 * tolerance.log().cpu().numpy() / convergence).clip(1)
    turns = degree[:, None] * np.linspace(0, 1, 64)
    held = (special.jv(degree[:, None], turns) < tolerance.cpu().numpy()[:, None]).sum(1) - 1
    return tolerance.new_tensor(degree * held / 63 / (long - short))


def on_nodes(channels: Channels, reference: float, tolerance: Tensor, reach: float) -> list[Channels]:
    """Ever more nodes, up to those that hold `reach`. There are none unless the channels are many and equally wide.

    `tolerance` (pixel) is the relative error that a model may have.
    """
    lambda_sq = channels.offset[0] + reference
    width = channels.half_width[0] / lambda_sq**1.5
    counts = [count for count in _NODES if count * _LEAST_SAVING <= len(lambda_sq)]
    if not counts or width.max() > width.min() * (1 + _SAME_WIDTHS):
        return []
    needed = reach * float(lambda_sq.max() - lambda_sq.min())
    counts = counts[: 1 + sum(count < needed + 3 * count ** (1 / 3) for count in counts)]
    size = len(tolerance) if tolerance.is_cuda else max(4, _CPU_BASIS_VALUES // (counts[-1] * len(lambda_sq)))
    basis = tolerance.new_empty(len(tolerance), counts[-1], len(lambda_sq))
    parts = zip(channels.weight.split(size), basis.split(size), strict=True)
    jacobi = torch.cat([_lanczos(channels.offset[0], *part) for part in parts])
    data, total = channels.data @ basis.mT, power(channels.data[..., None])[:, 0]
    levels = []
    for count in counts:
        offset, vectors = torch.linalg.eigh(jacobi[:, :count, :count])
        vectors = vectors * torch.where(vectors[:, :1] < 0, -1, 1)
        weight, held, common = vectors[:, 0] * channels.weight.norm(dim=1, keepdim=True), data[..., :count], None
        held = held @ vectors
        if channels.common is not None:
            # One more node, which no model reaches, holds what the others miss of the common term.
            within = channels.common @ basis[:, :count].mT
            beyond = torch.complex(*(channels.common - within @ basis[:, :count]).unbind(1))
            norm = beyond.norm(dim=1, keepdim=True)
            along = (beyond.conj() * torch.complex(*channels.data.unbind(1))).sum(1, keepdim=True)
            along = torch.where(norm > 1e-9, along / norm, 0)
            common = torch.cat([within @ vectors, torch.stack([norm, 0 * norm], 1)], 2)
            held = torch.cat([held, torch.stack([along.real, along.imag], 1)], 2)
            offset, weight = (functional.pad(values, (0, 1)) for values in (offset, weight))
        half_width, rest = width.mean() * (offset + reference) ** 1.5, total - held.square().sum((1, 2))
        levels.append(Channels(offset, half_width, weight, held, common, rest, _reach(count, lambda_sq, tolerance)))
    return levels
