"""A Faraday-thin component."""

import torch
from torch import Tensor

from ..batched import scaled
from ..response import Response
from .term import Derivatives, Term


class Thin(Term):
    name = "thin"

    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        shape, slope = response.gaussians(depth, None, index, weight)
        return shape, lambda amplitude, _: [scaled(slope(), amplitude)]

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        return torch.ones_like(sigma * lambda_sq)
