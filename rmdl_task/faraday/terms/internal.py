"""A slab with a turbulent field within it (Burn 1966; Sokoloff et al. 1998): internal Faraday dispersion.

Its ordered field spans the depth delta, of either sign, and its turbulent one adds the dispersion sigma from front to
back. Its amplitude is that before depolarisation, and its depth that of its centre.
"""

import torch
from torch import Tensor

from ..vectorised import cos_sin, expm1
from .envelope import EnvelopeTerm
from .sky import Limits

_OPAQUE = 30.0  # the back stops fading at e^-30, which keeps it clear of denormal numbers: they are slow
_TINY = 1e-12  # stands in for a variance of 0, which would divide


class Internal(EnvelopeTerm):
    name = "internal"
    parameters: tuple[str, ...] = ("sigma", "delta")
    delta_chi2_threshold = 9.0  # 3 sigma: it has a parameter more than a slab, which it can imitate
    # Fitted to the simulations of benchmarks/deconvolution.py, to keep the close pairs that it can imitate.
    blend_discount_chi2 = 17.0

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        """exp(-i delta lambda^2) (1 - exp(-S)) / S, with S = 2 sigma^2 lambda^4 - 2i delta lambda^2."""
        # In real numbers, which are several times faster, and need no series where S is small.
        turn, loss = delta * lambda_sq, (2 * sigma.square() + _TINY) * lambda_sq.square()
        lost, (cos, sin), twice = -expm1(-loss.clamp_max(_OPAQUE)), cos_sin(turn), 2 * turn
        size = torch.addcmul(loss.square(), twice, twice)
        even, odd = lost * cos / size, (2 - lost) * sin / size
        return torch.complex(torch.addcmul(even * loss, odd, twice), torch.addcmul(even * twice, odd, loss, value=-1))

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [super().bounds(limits)[0], (-2 * limits.depth, 2 * limits.depth)]

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        # The slope of its log in ln(lambda^2) is that of a screen at first, and never passes 2.
        return variance / (1 - 1.5 * variance * reference**2).clamp_min(0.3)

    def variance(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        sigma_sq, delta = term_params
        return sigma_sq / 2 + delta.square() / 12, torch.stack([torch.full_like(sigma_sq, 0.5), delta / 6])


class ReversedInternal(Internal):
    """The same with the ordered field pointing away, for QU-fitting, whose prior on delta starts at 0."""

    name = "internal_reversed"

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        return super().envelope(sigma, -delta, lambda_sq)
