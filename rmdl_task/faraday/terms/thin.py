"""A Faraday-thin component."""

from torch import Tensor

from ..batched import scaled
from ..response import Response
from .sky import Derivatives, SkyTerm


class Thin(SkyTerm):
    name = "thin"

    def spectra(
        self, response: Response, depth: Tensor, term_params: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        shape, slope = response.gaussians(depth, None, index, weight)
        return shape, lambda amplitude, _: [scaled(slope(), amplitude)]
