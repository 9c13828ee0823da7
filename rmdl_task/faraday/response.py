"""What the channels see of a Faraday component, in closed form.

Depths are in units of the band's resolution, and lambda^2 in its inverse, so nothing here depends on the telescope.
Within a channel the phase is linear in lambda^2, so the average is a short series of spherical Bessel functions.
"""

import numpy as np
import torch
from torch import Tensor

from .band import Band
from .batched import times
from .spectra import TYPICAL_INDEX

_SMALLEST_TURN_RAD = 0.02  # below it float32 cannot form j1(x) / x


class Response:
    def __init__(self, band: Band, device: torch.device) -> None:
        self.band, self.device = band, device
        self.resolution_radm2 = band.resolution_radm2
        self.reference = band.lambda0_sq_m2 * self.resolution_radm2
        short, long = (edge * self.resolution_radm2 for edge in band.lambda_sq_edges_m2)
        middle, half = (short + long) / 2, (long - short) / 2
        freq_hz, weights = band.quadrature(0)
        mean_lambda4 = weights @ (self.reference * (band.reference_hz / freq_hz) ** 2) ** 2

        self.offset = self._column(middle - self.reference)
        self.half_width = self._column(half)
        self.log_freq = self._column(weights @ np.log(freq_hz / band.reference_hz))
        self.log_depolarisation = self._column(-2 * (mean_lambda4 - self.reference**2))
        # Channels are flat in frequency, which weights lambda^2 by its power -3/2.
        self._tilt = self._column(-1.5 * half / middle)
        self._tilt_per_index = self._column(-0.5 * half / middle)
        self._tilt_per_variance = self._column(-4 * half * middle)
        steepness = 1.5 + TYPICAL_INDEX / 2
        self._bend = self._column(steepness * (steepness + 1) * (half / middle) ** 2 / 3)

        # Anything thicker is invisible even in the highest channel.
        self.max_variance = float(min(3 / short.min() ** 2, 10 / (self.reference**2 - short.min() ** 2)))
        self.smearing = float(band.weight @ half**2) ** 0.5

    def _column(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)[:, None]

    def shapes(self, depth: Tensor, variance: Tensor | None, index: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Weighted spectra (component, 2, channel, pixel) of Gaussians that are 1 at the reference wavelength.

        `depth` and `variance` are (component, pixel); no variance means thin. The second result is the
        derivative with respect to depth.
        """
        depth = 2 * depth[:, None]
        log_size = self.log_freq * index
        tilt = torch.addcmul(self._tilt, self._tilt_per_index, index)
        if variance is not None:
            log_size = torch.addcmul(log_size, self.log_depolarisation, variance[:, None])
            tilt = torch.addcmul(tilt, self._tilt_per_variance, variance[:, None])
        # The clamp keeps depolarised channels clear of denormal numbers, which are slow.
        size = log_size.clamp(-18, 18).exp() * weight
        phase = depth * self.offset
        centre = torch.stack([size * phase.cos(), size * phase.sin()], 1)

        turn = depth * self.half_width
        safe = turn.abs().clamp_min(_SMALLEST_TURN_RAD)
        j0 = safe.sin() / safe
        j1_over_turn = (j0 - safe.cos()) / safe.square()
        j1 = j1_over_turn * turn
        real = torch.addcmul(j0, self._bend, j0.sub(j1_over_turn, alpha=3))
        imag = tilt * j1
        slope_real = torch.addcmul(-2 * self.half_width * j1, self.offset, imag, value=-2)
        return times(centre, real, imag), times(centre, slope_real, 2 * self.offset * real)
