"""The calibrators' spectra, and a quick fit of each one's own polarisation."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...faraday.band import TYPICAL_INDEX, Band
from ...faraday.fft_search import depth_search
from ...faraday.response import Response
from ...faraday.search import DepthSearch, Peak

_BRIGHT_SNR = 10.0


def _least_squares(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The best fit (source, channel) to the values by a sum of the columns (source, channel, column)."""
    gram = columns.conj().mT @ columns
    gram += 1e-10 * np.trace(gram, 0, 1, 2)[:, None, None] * np.eye(gram.shape[1])
    return (columns @ np.linalg.solve(gram, columns.conj().mT @ values[..., None]))[..., 0]


@dataclass(frozen=True, eq=False)
class CalibratorSpectra:
    """Whitened spectra of the calibrators. Arrays are (source, channel), and 0 where a channel is flagged."""

    search: DepthSearch
    inverse_sigma: np.ndarray
    data: np.ndarray  # Q + iU over their noise
    stokes_i: np.ndarray  # a smooth model, over the same noise. Its own noise would bias the leakage low

    @classmethod
    def of(cls, band: Band, polarisation: np.ndarray, sigma: np.ndarray, stokes_i: np.ndarray) -> "CalibratorSpectra":
        """Builds them from Q + iU, their rms and Stokes I, each (channel, source) in one unit with NaN for flags."""
        response = Response.of(band, torch.device("cpu"))
        search = depth_search(band, response, band.default_phi_max_radm2 / band.resolution_radm2)
        weight = np.nan_to_num(1 / sigma + 0 * np.abs(polarisation) + 0 * stokes_i).T.astype(float)
        log_freq = np.log(band.freq_hz / band.reference_hz)[:, None]
        smooth = weight[..., None] * np.exp(TYPICAL_INDEX * log_freq) * log_freq ** np.arange(4)
        model = _least_squares(smooth, np.nan_to_num(stokes_i.T) * weight)
        return cls(search, weight, np.nan_to_num(polarisation.T) * weight, model)

    def __len__(self) -> int:
        return len(self.data)

    def take(self, sources: np.ndarray) -> "CalibratorSpectra":
        return CalibratorSpectra(self.search, self.inverse_sigma[sources], self.data[sources], self.stokes_i[sources])

    def less(self, signal: np.ndarray | float) -> "CalibratorSpectra":
        """Subtracts a whitened signal (source, channel) from the data."""
        return replace(self, data=self.data - signal)

    def _peak(self) -> Peak:
        weight = self.inverse_sigma / np.linalg.norm(self.inverse_sigma, axis=1, keepdims=True)
        parts = np.stack([self.data.real.T, self.data.imag.T]), weight.T
        return self.search.peak(*(torch.tensor(part, dtype=torch.float32) for part in parts))

    def far_from_zero(self, depth: float) -> np.ndarray:
        """Returns a mask (source) of those with a bright component over `depth` resolutions from RM 0."""
        peak = self._peak()
        return ((peak.snr > _BRIGHT_SNR) & (peak.depth.abs() > depth)).numpy()

    def fit_sky(self) -> tuple[np.ndarray, np.ndarray]:
        """Fits each source's brightest component.

        Returns:
            The fit (source, channel), and its columns (source, channel, 3). Those are a fully polarised thin source at
            the component's depth, times 1, lambda^2 and lambda^4.
        """
        response, shape = self.search.response, torch.tensor(self.stokes_i.T, dtype=torch.float32)
        thin = torch.complex(*response.gaussians(self._peak().depth[None], None, torch.zeros(1, 1), shape)[0][0])
        columns = thin.numpy().T[..., None] * response.offset.numpy().astype(float) ** np.arange(3)
        return _least_squares(columns[..., :2], self.data), columns
