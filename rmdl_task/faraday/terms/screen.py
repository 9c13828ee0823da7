"""A source behind a turbulent screen (Burn 1966): a Gaussian in depth, so that D = exp(-2 sigma^2 lambda^4)."""

import torch
from torch import Tensor

from ..batched import scaled
from ..response import Response
from .sky import Derivatives, Limits, SkyTerm


class Screen(SkyTerm):
    name = "screen"
    parameters = ("sigma",)

    def spectra(
        self, response: Response, depth: Tensor, term_params: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        shape, slope = response.gaussians(depth, term_params[0], index, weight)
        return shape, lambda amplitude, parts: [scaled(slope(), amplitude), parts * response.log_depolarisation]

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(0.0, limits.variance)]

    def with_variance(self, variance: Tensor) -> Tensor:
        return variance[None]

    def variance(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        return term_params[0], torch.ones_like(term_params)
