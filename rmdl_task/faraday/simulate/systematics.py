"""What real data hold besides sources and white noise. Complex spectra are (channel, source), in units of the noise."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..band import Band
from ..spectra import Spectra
from ..stokes_i import INDEX_MISMATCH
from ..terms.instrumental import APART
from .sources import Draw

_SPIKE_CHANCE, _BURST_CHANCE = 0.02, 0.06  # rare, yet thousands in a training set
_CHANNELS_FOR_A_BURST = 24  # so that the narrowest fills four
_CALIBRATOR_SNR = 800.0  # where an error of 1% is far above the noise


def _place(band: Band, draw: Draw) -> Tensor:
    """(channel, 1): from 0 at the bottom of the band to 1 at the top."""
    return torch.tensor((band.freq_hz[:, None] - band.freq_hz[0]) / np.ptp(band.freq_hz), device=draw.device).float()


def ripple(band: Band, snr: Tensor, draw: Draw) -> Tensor:
    """Calibration errors, most often on the brightest sources: standing waves and channel-to-channel scatter.

    They reach 1.3% of the signal, or 4% where most of them is scatter, which a fit can see. The very
    brightest sources also show the smooth errors of the calibrator's own model.
    """
    count = len(snr)
    rough = draw.chance(0.3 * (len(band) >= 32), count)
    errors = (draw.uniform(0, 0.7, count) + rough) * draw.noise(len(band), count)
    for _ in range(2):
        turns = draw.log_uniform(0.7, max(2, len(band) / 4), count) * _place(band, draw) + draw.uniform(0, 1, count)
        errors = errors + draw.noise(count) * (2 * torch.pi * turns).cos()
    size = (draw.uniform(0, 1, count) < (snr / 2000).clamp(0.15, 0.7)) * draw.uniform(0.001, 0.013, count)
    bend = 5**0.5 * (6 * (_place(band, draw) - 0.5).square() - 0.5)  # Legendre's second polynomial, with an rms of 1
    bend = bend * (snr > _CALIBRATOR_SNR) * (len(band) >= 32) * (draw.normal(count) + 0.5j * draw.normal(count))
    return 1 + size * ((1 + 2 * rough) * errors / errors.abs().square().mean(0).sqrt() + bend)


def channel_noise(band: Band, empty: Spectra, draw: Draw) -> Tensor:
    """Noise for these spectra, with the band's correlation and artefact."""
    covariance, noise = band.covariance, draw.noise(len(band), len(empty))
    if covariance.correlation:
        turn = 2 * torch.pi * torch.fft.fftfreq(len(band), device=draw.device)[:, None]
        power = 1 + sum(2 * rho * (lag * turn).cos() for lag, rho in enumerate(covariance.correlation, 1))
        noise = torch.fft.ifft(torch.fft.fft(noise, dim=0) * torch.as_tensor(power).clamp_min(0).sqrt(), dim=0)
    spectral_shape = (covariance.artefact_index * empty.response.log_freq).exp()
    return noise + covariance.artefact * draw.noise(len(empty)) * spectral_shape * empty.weight


def with_spikes(data: Tensor, draw: Draw) -> Tensor:
    """One bad voxel of 3 to 300 sigma, in a few of the spectra."""
    channels, count = data.shape
    spike = draw.chance(_SPIKE_CHANCE, count) * draw.log_uniform(3, 300, count) * draw.noise(count).sgn()
    return data + spike * (torch.arange(channels, device=draw.device)[:, None] == draw.integers(channels, count))


def with_burst(band: Band, empty: Spectra, index: Tensor, draw: Draw) -> tuple[Spectra, Tensor]:
    """Gives a few spectra a narrow or scintillating Stokes I. Returns all spectra, and their indices relative to it."""
    count, place = len(empty), _place(band, draw)
    chosen = draw.chance(_BURST_CHANCE * (len(band) >= _CHANNELS_FOR_A_BURST), count)
    chosen &= (empty.channels == len(band)) & (empty.index_prior[1] >= INDEX_MISMATCH)
    burst = (-0.5 * ((place - draw.uniform(0.1, 0.9, count)) / draw.uniform(0.08, 0.4, count)).square()).exp()
    waves = draw.noise(6, 1, count) * (2j * torch.pi * draw.uniform(-6, 6, 6, 1, count) * place).exp()
    template = torch.where(draw.chance(0.5, count), burst, waves.sum(0).abs().square()).clamp_min(1e-4)
    weight = empty.weight * (template / template.mean(0)).where(chosen, 1)
    prior = torch.where(chosen, index.new_tensor([[0.0], [INDEX_MISMATCH]]), empty.index_prior)
    return replace(empty, weight=weight, index_prior=prior), (0.4 * draw.normal(count)).where(chosen, index)


def with_leakage(spectra: Spectra, snr: Tensor, nearest: Tensor, draw: Draw) -> Spectra:
    """Adds leakage, and its upper limit, to the sources whose depth `nearest` to RM 0 is resolved from it."""
    ceiling = (nearest > APART) * (snr * draw.log_uniform(0.1, 3, len(snr))).clamp_min(6)
    shape = ceiling * spectra.weight * (spectra.index_prior[0] * spectra.response.log_freq).exp()
    leak = shape * draw.uniform(0.1, 1, len(snr)) * draw.noise(len(snr)).sgn()
    data = spectra.data + torch.stack([leak.real, leak.imag])
    return replace(spectra, data=data, leakage_ceiling=ceiling * spectra.noise)
