"""The measurement equation on a grid of depths: Eqs. 1-4 of Gustafsson et al. (2024)."""

import math

import numpy as np
import torch
from torch import Tensor

from .band import SPEED_OF_LIGHT_M_S, Band
from .spectra import Spectra

_TURN_PER_SAMPLE_RAD = 0.1  # the mean over a channel is then good to 0.05%


def measurement_matrix(freq_hz: np.ndarray, depths_radm2: np.ndarray) -> np.ndarray:
    """Phi of Eq. 3, (frequency, depth)."""
    return np.exp(2j * np.outer((SPEED_OF_LIGHT_M_S / freq_hz) ** 2, depths_radm2))


class FaradayOperator:
    """The measurement matrix between a grid of Faraday depths and the channels.

    It acts on complex tensors, (spectrum, depth) and (spectrum, channel). The phases of a Faraday spectrum are those at
    lambda^2 = `lambda0_sq_m2`.
    """

    def __init__(self, band: Band, depths_radm2: np.ndarray, device: torch.device, lambda0_sq_m2: float = 0.0) -> None:
        self.band, self.depths_radm2, self.lambda0_sq_m2 = band, depths_radm2, lambda0_sq_m2
        short, long = band.lambda_sq_edges_m2
        samples = math.ceil(2 * np.abs(depths_radm2).max() * (long - short).max() / _TURN_PER_SAMPLE_RAD)
        # Eq. 4: the mean over the narrow channels within each wide one.
        offsets = (np.arange(samples) + 0.5) / samples - 0.5
        averaged = (
            sum(measurement_matrix(band.freq_hz + offset * band.width_hz, depths_radm2) for offset in offsets) / samples
        )
        turn = np.exp(-2j * depths_radm2 * lambda0_sq_m2)
        self._averaged, self._centres = (
            torch.tensor(matrix * turn, dtype=torch.complex64, device=device)
            for matrix in (averaged, measurement_matrix(band.freq_hz, depths_radm2))
        )

    def forward(self, faraday_spectrum: Tensor) -> Tensor:
        """Q + iU (spectrum, channel), averaged over each channel, of Faraday spectra (spectrum, depth)."""
        return faraday_spectrum @ self._averaged.T

    def adjoint(self, polarisation: Tensor) -> Tensor:
        """The conjugate transpose of `forward`."""
        return polarisation @ self._averaged.conj()

    def dirty(self, polarisation: Tensor, weight: Tensor) -> Tensor:
        """Computes dirty Faraday spectra (spectrum, depth) by plain RM synthesis, which ignores channel widths.

        Args:
            polarisation: Q + iU, (spectrum, channel), in the unit of the result.
            weight: (spectrum or 1, channel), to any scale.
        """
        return (polarisation * weight / weight.sum(1, keepdim=True)) @ self._centres.conj()

    def network_input(self, polarisation: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Computes what both `paper` networks see. A change to it needs a new `FORMAT_VERSION`.

        Args:
            polarisation, weight: As for `dirty`.

        Returns:
            The dirty spectra over their peak modulus, (spectrum, depth); and that modulus, (spectrum, 1).
        """
        dirty = self.dirty(polarisation, weight)
        peak = dirty.abs().amax(1, keepdim=True).clamp_min(1e-12)
        return dirty / peak, peak


def unwhiten(spectra: Spectra) -> tuple[Tensor, Tensor]:
    """Q + iU in units of the band noise, and inverse-variance weights, both (spectrum, channel)."""
    values = (spectra.data / spectra.weight).nan_to_num(0.0, 0.0, 0.0)
    return torch.complex(values[0], values[1]).T, spectra.weight.square().T
