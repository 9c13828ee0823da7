"""The calibrators' spectra, and a quick fit of each one's own polarisation."""

import numpy as np
import torch

from ...faraday.band import TYPICAL_INDEX, Band
from ...faraday.fft_search import depth_search
from ...faraday.response import Response

# The priors of the sky's columns, which are a thin source times 1, lambda^2 and lambda^4, as shares of its fraction.
# They allow for emission within about half a resolution. With narrower ones, simulated solutions had too small errors.
_SKY_RMS_BY_DEGREE = np.array([1.0, 1.2, 0.3])


def _least_squares(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The best sum (source, channel) of the columns (source, channel, column)."""
    gram = columns.conj().mT @ columns
    gram += 1e-10 * np.trace(gram, 0, 1, 2)[:, None, None] * np.eye(gram.shape[1])
    return (columns @ np.linalg.solve(gram, columns.conj().mT @ values[..., None]))[..., 0]


class CalibratorSpectra:
    """Its arrays are (source, channel). They are whitened, and 0 where Q or U is flagged."""

    def __init__(self, band: Band, polarisation: np.ndarray, sigma: np.ndarray, stokes_i: np.ndarray) -> None:
        """From Q + iU, their rms and Stokes I, each (channel, source) in one unit with NaN for flags."""
        self.band, self._response = band, Response.of(band, torch.device("cpu"))
        self._search = depth_search(band, self._response, band.default_phi_max_radm2 / band.resolution_radm2)
        self._weight = np.nan_to_num(1 / sigma + 0 * np.abs(polarisation) + 0 * stokes_i).T.astype(float)
        self.data = np.nan_to_num(polarisation.T) * self._weight
        # A smooth Stokes I, since its noise would otherwise bias the leakage low.
        log_freq = np.log(band.freq_hz / band.reference_hz)[:, None]
        smooth = self._weight[..., None] * np.exp(TYPICAL_INDEX * log_freq) * log_freq ** np.arange(4)
        self.stokes_i = _least_squares(smooth, np.nan_to_num(stokes_i.T) * self._weight)

    def peak_depth(self, data: np.ndarray) -> np.ndarray:
        """(source): the Faraday depth of the highest peak of whitened `data`, in resolutions."""
        weight = self._weight / np.linalg.norm(self._weight, axis=1, keepdims=True)
        tensors = (torch.tensor(part, dtype=torch.float32) for part in (np.stack([data.real.T, data.imag.T]), weight.T))
        return self._search.peak(*tensors).depth.numpy()

    def fit_sky(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The brightest component of whitened `data`; and its columns (source, channel, 3) for a fraction of 1."""
        depth, shape = torch.from_numpy(self.peak_depth(data)), torch.tensor(self.stokes_i.T, dtype=torch.float32)
        thin = torch.complex(*self._response.gaussians(depth[None], None, torch.zeros(1, 1), shape)[0][0]).numpy().T
        columns = thin[..., None] * (_SKY_RMS_BY_DEGREE * self._response.offset.numpy() ** np.arange(3))
        return _least_squares(columns[..., :2], data), columns
