"""A uniform slab that both emits and rotates (Burn 1966): a top hat in depth, of full width delta.

D = sin(delta lambda^2) / (delta lambda^2). Its amplitude is that before depolarisation, and its depth that of its
centre.
"""

import torch
from torch import Tensor

from ..batched import scaled, times_i
from ..response import Response
from .sky import Derivatives, Limits, SkyTerm

_NARROWEST = 0.01  # resolutions; below it float32 cannot take the difference of the two faces


class Slab(SkyTerm):
    name = "slab"
    parameters = ("delta",)
    delta_chi2_threshold = 4.0  # 2 sigma
    # Fitted to the simulations of benchmarks/deconvolution.py, to keep both its slabs and the pairs that imitate them.
    blend_discount_chi2 = 10.0

    def spectra(
        self, response: Response, depth: Tensor, term_params: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        # The spectrum is that of two thin components at the faces, falling as 1 / lambda^2.
        width = term_params[0].abs().clamp_min(_NARROWEST)
        turn = width * response.reference
        far_factor, near_factor = (
            torch.stack([turn.sin(), -side * turn.cos()], 1) / (2 * turn[:, None]) for side in (1, -1)
        )
        (far, far_slope), (near, near_slope) = (
            response.gaussians(depth + side * width / 2, None, index + 2, weight) for side in (1, -1)
        )
        far, near = scaled(far, far_factor), scaled(near, near_factor)
        shape = far + near

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            outward, inward = scaled(far_slope(), far_factor), scaled(near_slope(), near_factor)
            by_width = (outward - inward) / 2 + response.reference * times_i(far - near) - shape / width[:, None, None]
            return [scaled(outward + inward, amplitude), scaled(by_width, amplitude)]

        return shape, derivatives

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(2 * _NARROWEST, 2 * limits.depth)]

    def with_variance(self, variance: Tensor) -> Tensor:
        return (12 * variance).sqrt()[None]

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        return 0.75 * variance  # it steepens towards its first null

    def variance(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        return term_params[0].square() / 12, term_params / 6

    def profile(self, distance: Tensor, dispersion: Tensor, step: Tensor) -> Tensor:
        return (0.5 + (3**0.5 * dispersion - distance) / step).clamp(0, 1)
