"""A source behind a turbulent screen (Burn 1966): a Gaussian in depth. Its amplitude is what survives at lambda0^2."""

import torch
from torch import Tensor

from ..batched import scaled
from ..response import Response
from .profile import OPAQUE
from .term import Derivatives, Limits, Term


class Screen(Term):
    name = "screen"
    sampled = ("sigma",)
    parameters = ("variance",)

    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        shape, slope = response.gaussians(depth, own[0], index, weight)
        return shape, lambda amplitude, parts: [scaled(slope(), amplitude), parts * response.log_depolarisation]

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        return (-2 * sigma.square() * lambda_sq.square()).clamp_min(-OPAQUE).exp()

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(0.0, limits.variance)]

    def with_variance(self, variance: Tensor) -> Tensor:
        return variance[None]

    def variance(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return own[0], torch.ones_like(own)

    def widths(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return own[0].sqrt(), torch.zeros_like(own[0])

    def surviving(self, own: Tensor, reference: float, lambda_sq: Tensor) -> tuple[Tensor, Tensor]:
        log_depolarisation = -2 * (lambda_sq - reference) * (lambda_sq + reference)
        size = (own * log_depolarisation).exp()
        return size[0], size * log_depolarisation
