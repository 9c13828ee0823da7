"""A uniform slab that both emits and rotates (Burn 1966): a top hat in depth, of full width delta.

Its amplitude is that before depolarisation, and its depth that of its centre.
"""

import torch
from torch import Tensor

from ..batched import scaled, times_i
from ..response import Response
from .profile import TINY
from .term import Derivatives, Limits, Term

_NARROWEST = 0.02  # resolutions; below it float32 cannot take the difference of the two faces


class Slab(Term):
    name = "slab"
    sampled = ("delta",)
    parameters = ("delta",)
    delta_chi2 = 4.0  # 2 sigma
    # A pair can always imitate a slab. With this, benchmarks/deconvolution.py keeps both its slabs and its close pairs.
    handicap_chi2 = 10.0

    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        # The spectrum is that of two thin components at the faces, falling as 1 / lambda^2.
        width = own[0]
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

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        turn = delta.abs().clamp_min(TINY) * lambda_sq
        return turn.sin() / turn  # ten times faster than torch.sinc

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(_NARROWEST, 2 * limits.depth)]

    def with_variance(self, variance: Tensor) -> Tensor:
        return (12 * variance).sqrt()[None]

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        return 0.75 * variance  # it steepens towards its first null

    def variance(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return own[0].square() / 12, own / 6

    def widths(self, own: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(own[0]), own[0]

    def surviving(self, own: Tensor, reference: float, lambda_sq: Tensor) -> tuple[Tensor, Tensor]:
        turn = own * lambda_sq
        signed = turn.sin() / turn
        return signed[0].abs(), signed.sign() * (turn.cos() - signed) / own

    def profile(self, distance: Tensor, dispersion: Tensor, step: Tensor) -> Tensor:
        return (0.5 + (3**0.5 * dispersion - distance) / step).clamp(0, 1)
