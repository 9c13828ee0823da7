"""A slab with a turbulent field within it (Burn 1966; Sokoloff et al. 1998): internal Faraday dispersion.

Its ordered field spans the depth delta, of either sign, and its turbulent one adds the dispersion sigma from front to
back. Its amplitude is that before depolarisation, and its depth that of its centre.
"""

import torch
from torch import Tensor

from ..batched import scaled, times_i
from ..response import Response
from .profile import OPAQUE, TINY, Profile
from .term import Derivatives, Limits, Term

_SMALL_S = 0.05  # below it float32 cannot form (1 - exp(-S)) / S and its slope, and their series are good to 1e-4
_DEEPEST = 30.0  # sigma^2 over that of an invisible screen: by then only the front is seen, whatever sigma is


def _envelope(sigma_sq: Tensor, delta: Tensor, lambda_sq: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """D, and its derivatives by sigma^2 and by delta."""
    turn = delta * lambda_sq
    depth = 2 * sigma_sq * lambda_sq.square() - 2j * turn
    small = depth.abs() < _SMALL_S
    safe = torch.where(small, 1, depth)
    behind = (-safe).exp()
    mean = torch.where(small, 1 - depth / 2 + depth.square() / 6, (1 - behind) / safe)
    slope = torch.where(small, depth / 3 - 0.5 - depth.square() / 8, (behind - mean) / safe)
    centring = (-1j * turn).exp()
    return centring * mean, 2 * lambda_sq.square() * centring * slope, -1j * lambda_sq * centring * (mean + 2 * slope)


class Internal(Term):
    name = "internal"
    sampled = ("sigma", "delta")
    parameters = ("sigma_sq", "delta")
    delta_chi2 = 9.0  # it has a parameter more than a slab, which it can imitate
    # It can imitate a close pair, which is more common. With this, benchmarks/deconvolution.py keeps those.
    handicap_chi2 = 17.0

    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        thin, thin_slope = response.gaussians(depth, None, index, weight)
        slope = thin_slope()
        envelope, *by_own = _envelope(own[0, :, None], own[1, :, None], response.lambda_sq_samples)

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            offset = response.lambda_sq_samples - response.reference
            by_depth = 2 * times_i(response.enveloped(thin, slope, offset * envelope))
            columns = [by_depth, *(response.enveloped(thin, slope, factor) for factor in by_own)]
            return [scaled(column, amplitude) for column in columns]

        return response.enveloped(thin, slope, envelope), derivatives

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        # In real numbers, which are several times faster, and need no series where S is small.
        turn, loss = delta * lambda_sq, (2 * sigma.square() + TINY) * lambda_sq.square()
        lost = (-loss).clamp_min(-OPAQUE).expm1()
        even, odd, twice = -lost * turn.cos(), (2 + lost) * turn.sin(), 2 * turn
        size = loss.square() + twice.square()
        return torch.complex((even * loss + odd * twice) / size, (even * twice - odd * loss) / size)

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(0.0, _DEEPEST * limits.variance), (-2 * limits.depth, 2 * limits.depth)]

    def with_variance(self, variance: Tensor) -> Tensor:
        return torch.stack([2 * variance, torch.zeros_like(variance)])

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        # The slope of its log in ln(lambda^2) is that of a screen at first, and never passes 2.
        return variance / (1 - 1.5 * variance * reference**2).clamp_min(0.3)

    def variance(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return own[0] / 2 + own[1].square() / 12, torch.stack([torch.full_like(own[0], 0.5), own[1] / 6])

    def widths(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return own[0].sqrt(), own[1]

    def surviving(self, own: Tensor, reference: float, lambda_sq: Tensor) -> tuple[Tensor, Tensor]:
        envelope, *by_own = _envelope(own[0], own[1], lambda_sq)
        return envelope.abs(), (envelope.sgn().conj() * torch.stack(by_own)).real


class ReversedInternal(Profile):
    """The same with the ordered field pointing away, for QU-fitting, whose prior on delta starts at 0."""

    name = "internal_reversed"
    sampled = Internal.sampled

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        return Internal().envelope(sigma, -delta, lambda_sq)
