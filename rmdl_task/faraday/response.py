"""What the channels see of a Faraday component, in closed form.

Depths are in units of the band's resolution, and lambda^2 in its inverse, so nothing here depends on the telescope.
Within a channel the phase is linear in lambda^2, so the average is a short series of spherical Bessel functions.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .band import TYPICAL_INDEX, Band
from .batched import PerPixel, times

_SMALLEST_TURN_RAD = 0.02  # below it float32 cannot form j1(x) / x
_MAX_LOG_SIZE = 18.0  # keeps depolarised channels clear of denormal numbers, which are slow


@dataclass(frozen=True)
class Response(PerPixel):
    """Tensors are (channel, 1). A tilt is the relative change of the signal from a channel's middle to its edge."""

    resolution_radm2: float
    reference: float  # lambda0^2
    offset: Tensor  # of the channel's middle from lambda0^2
    half_width: Tensor  # in lambda^2
    log_freq: Tensor  # the mean of ln(nu / nu0)
    log_depolarisation: Tensor  # the mean of -2 (lambda^4 - lambda0^4)
    tilt: Tensor
    tilt_per_index: Tensor
    tilt_per_variance: Tensor
    bend: Tensor  # the second-order term of the same expansion, for a typical source

    @classmethod
    def of(cls, band: Band, device: torch.device) -> "Response":
        """The response of the band's channels, each flat in frequency."""
        reference = band.lambda0_sq_m2 * band.resolution_radm2
        short, long = (edge * band.resolution_radm2 for edge in band.lambda_sq_edges_m2)
        middle, half = (short + long) / 2, (long - short) / 2
        freq_hz, weights = band.quadrature(0)
        mean_lambda4 = weights @ (reference * (band.reference_hz / freq_hz) ** 2) ** 2
        # Being flat in frequency weights lambda^2 by its power -3/2.
        steepness = 1.5 + TYPICAL_INDEX / 2
        columns = [
            middle - reference,
            half,
            weights @ np.log(freq_hz / band.reference_hz),
            -2 * (mean_lambda4 - reference**2),
            -1.5 * half / middle,
            -0.5 * half / middle,
            -4 * half * middle,
            steepness * (steepness + 1) * (half / middle) ** 2 / 3,
        ]
        return cls(
            band.resolution_radm2,
            reference,
            *torch.tensor(np.array(columns), dtype=torch.float32, device=device)[..., None],
        )

    def take(self, pixels: Tensor | slice) -> Self:
        return self

    def gaussians(self, depth: Tensor, variance: Tensor | None, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Weighted spectra of Gaussians in depth that are 1 at lambda0^2, and their derivatives by depth.

        Args:
            depth, variance: (component, pixel). No variance means thin.
            index: The spectral index, (component, pixel), or (1, pixel) for a common one.
            weight: (channel, pixel).

        Returns:
            Two tensors shaped (component, 2, channel, pixel).
        """
        depth, index = 2 * depth[:, None], index[:, None]
        log_size = self.log_freq * index
        tilt = torch.addcmul(self.tilt, self.tilt_per_index, index)
        if variance is not None:
            log_size = torch.addcmul(log_size, self.log_depolarisation, variance[:, None])
            tilt = torch.addcmul(tilt, self.tilt_per_variance, variance[:, None])
        size = log_size.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp() * weight
        phase = depth * self.offset
        centre = torch.stack([size * phase.cos(), size * phase.sin()], 1)

        turn = depth * self.half_width
        safe = turn.abs().clamp_min(_SMALLEST_TURN_RAD)
        j0 = safe.sin() / safe
        j1_over_turn = (j0 - safe.cos()) / safe.square()
        j1 = j1_over_turn * turn
        real = torch.addcmul(j0, self.bend, j0.sub(j1_over_turn, alpha=3))
        imag = tilt * j1
        slope_real = torch.addcmul(-2 * self.half_width * j1, self.offset, imag, value=-2)
        return times(centre, real, imag), times(centre, slope_real, 2 * self.offset * real)

    def template(self, depth: Tensor, weight: Tensor) -> Tensor:
        """The weighted spectrum (2, channel, pixel) of a thin source with the typical index at `depth` (pixel)."""
        return self.gaussians(depth[None], None, depth.new_full((1, 1), TYPICAL_INDEX), weight)[0][0]
