"""Spectra with known answers, written without any of the product's own simulators. Needs only numpy and torch."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from rmdl_task.faraday import replay
from rmdl_task.faraday.fitting.explainer import Explainer
from rmdl_task.faraday.fitting.explanation import all_components
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.response import Response
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.networks.cnn import fast as fast_cnn
from rmdl_task.networks.cnn.network import Inception
from rmdl_task.networks.model_file import SHIPPED, load_model
from rmdl_task.networks.unet import proposals
from rmdl_task.networks.unet.network import UNet
from rmdl_task.networks.unet.proposals import proposer

C = 299_792_458.0
CPU = torch.device("cpu")


def component(band, rm, angle_rad=0.0, dispersion=0.0, index=0.0, slab=False):
    """(channel, source), by brute-force averaging. It is 1 at the reference frequency, before depolarisation."""
    rm, angle_rad, dispersion, index = np.broadcast_arrays(np.atleast_1d(rm), angle_rad, dispersion, index)
    samples = 64 if len(band) < 64 else 3
    total = 0
    for offset in (np.arange(samples) + 0.5) / samples - 0.5:
        hz = (band.freq_hz + offset * band.width_hz)[:, None]
        lambda_sq = (C / hz) ** 2
        size = np.sinc(12**0.5 * dispersion * lambda_sq / np.pi) if slab else np.exp(-2 * (dispersion * lambda_sq) ** 2)
        total = total + size * (hz / band.reference_hz) ** index * np.exp(2j * (angle_rad + rm * lambda_sq)) / samples
    return total


def noise(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def observed(signal, snr, rng):
    """With unit noise in each channel. Also the factor by which the signal was scaled."""
    scale = snr / np.linalg.norm(signal, axis=0)
    return signal * scale + noise(rng, *signal.shape), scale


def whiten(band, data, device=CPU):
    q, u = (torch.tensor(part, dtype=torch.float32, device=device) for part in (data.real, data.imag))
    return Spectra.whiten(Response.of(band, device), q, u, torch.ones(len(data), 1, device=device))


def first_look(band, data, phi_max, device=CPU):
    instrument = Instrument(band, phi_max, device)
    return instrument, fit_thin(instrument, whiten(band, data, device))


def unet(device=CPU):
    return load_model(SHIPPED / "unet.safetensors", proposals.KIND, UNet, device)


def cnn(device=CPU):
    return load_model(SHIPPED / "cnn.safetensors", fast_cnn.KIND, Inception, device)


def deconvolve(network, instrument, spectra, **options):
    return all_components(Explainer(instrument, network and proposer(network, instrument), **options)(spectra))


def components(band, data, phi_max, device=CPU, **options):
    found = deconvolve(unet(device).network, Instrument(band, phi_max, device), whiten(band, data, device), **options)
    return {name: values.cpu().numpy() for name, values in vars(found).items()}


def classes(band, data, phi_max, device=CPU):
    return [
        part.cpu().numpy() for part in fast_cnn.classify(cnn(device).network, *first_look(band, data, phi_max, device))
    ]


@contextmanager
def as_on_a_gpu():
    """The CPU's tensors claim to be a GPU's, and a plain call stands in for a CUDA graph. Yields its recorder."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "current_stream"),
        mock.patch.object(replay, "_FEWEST_PIXELS", 64),
        mock.patch.object(replay, "_idle", {}),
        mock.patch.object(replay, "_recorded", side_effect=lambda work, device: work) as recorded,
    ):
        yield recorded


def angle_offset(found_deg, true_deg):
    return (found_deg - true_deg + 90) % 180 - 90
