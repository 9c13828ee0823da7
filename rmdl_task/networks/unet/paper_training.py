"""Semi-supervised training as in sections 4.1 to 4.3 of Gustafsson et al. (2024)."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...faraday.band import FWHM_PER_SIGMA
from ...faraday.operator import FaradayOperator, unwhiten
from ...faraday.simulate.sources import Draw, Sources, observe
from ...faraday.spectra import Spectra
from ...faraday.telescopes import MGCLS
from ..model_file import Trained
from ..training import Examples, Schedule, Watcher, forward, mean_loss, split, train
from .network import UNet
from .paper import KIND, architecture, padded, unpadded

_CHUNK = 2000


@dataclass(frozen=True)
class UNetTraining:
    """The sizes of the training. The defaults are those of the paper's Table 3 and section 4.3."""

    width: int = 64
    epochs: int = 100
    observed: int = 80_000
    simulated: int = 20_000
    learning_rate: float = 1e-5
    batch: int = 256


@dataclass(frozen=True)
class Method:
    """The defaults are the paper's. benchmarks/deconvolution_paper.py varies them, to show what each does."""

    beta: float = 1e-5  # of Eq. 6, from Table 3
    widest_fwhm_radm2: float = 10.0  # Table 2, on the paper's band
    noisy_simulations: bool = False  # section 6.2


PUBLISHED = Method()


def training_pixels(total_intensity: np.ndarray, channel_noise: np.ndarray) -> np.ndarray:
    """Selects the pixels (a mask) whose mean Stokes I lies between 3 and 30 times the sigma_I of Eq. 7.

    Args:
        total_intensity, channel_noise: Stokes I and its rms, (channel, pixel), in one unit.
    """
    valid = np.isfinite(total_intensity) & np.isfinite(channel_noise)
    count = valid.sum(0).clip(1)
    level = np.where(valid, total_intensity, 0).sum(0) / count
    sigma = np.sqrt(np.where(valid, channel_noise**2, 0).sum(0) / count)
    return (level > 3 * sigma) & (level < 30 * sigma)


def simulate_like(
    operator: FaradayOperator, peak: Tensor, peak_rm_radm2: Tensor, count: int, draw: Draw, method: Method
) -> tuple[Tensor, Tensor]:
    """Table 2: noise-free Q + iU and true Faraday spectra of Gaussian mixtures, drawn from the data's peaks."""
    band, shape = operator.band, (5, count)
    components = 1 + draw.integers(5, count)
    present = torch.arange(5, device=draw.device)[:, None] < components
    amplitude, rm, angle = (
        values[draw.integers(len(peak), *shape)] for values in (peak.abs(), peak_rm_radm2, peak.angle() / 2)
    )
    fwhm = draw.uniform(1, method.widest_fwhm_radm2, *shape) * band.resolution_radm2 / MGCLS.resolution_radm2
    sources = Sources(
        flux=amplitude * present / components,
        rm_radm2=rm,
        angle_rad=angle,
        dispersion_radm2=fwhm / FWHM_PER_SIGMA,
        index=draw.uniform(-3, 0, count),
        break_hz=draw.uniform(1e9, 1e10, count),
    )
    depths = rm.new_tensor(operator.depths_radm2)
    distance = (depths - rm[..., None]) / sources.dispersion_radm2[..., None]
    truth = (torch.polar(sources.flux, 2 * angle)[..., None] * (-0.5 * distance.square()).softmax(-1)).sum(0)
    return observe(band, sources).T, truth * (2j * depths * operator.lambda0_sq_m2).exp()


def make_examples(
    operator: FaradayOperator, observed: Spectra, simulated: int, draw: Draw, method: Method = PUBLISHED
) -> list[Tensor]:
    """Shuffled: the dirty spectrum, the true one, Q + iU, its unflagged channels, and whether it is simulated."""
    polarisation, weight = unwhiten(observed)
    dirty, scale = operator.network_input(polarisation, weight)
    cell = dirty.abs().argmax(1)
    peak, peak_rm = (scale * dirty.gather(1, cell[:, None]))[:, 0], weight.new_tensor(operator.depths_radm2)[cell]
    sizes = [min(_CHUNK, simulated - start) for start in range(0, simulated, _CHUNK)]
    mock, truth = (
        torch.cat(part)
        for part in zip(*(simulate_like(operator, peak, peak_rm, size, draw, method) for size in sizes), strict=True)
    )
    mock_weight = weight[draw.integers(len(weight), simulated)]
    if method.noisy_simulations:
        mock = mock + draw.noise(*mock.shape) * mock_weight.rsqrt().nan_to_num(posinf=0.0)
    mock_dirty, mock_scale = operator.network_input(mock, mock_weight)

    truth = torch.cat([torch.zeros_like(dirty), truth])
    dirty, scale = torch.cat([dirty, mock_dirty]), torch.cat([scale, mock_scale])
    examples = [
        padded(dirty),
        padded(truth / scale),
        torch.cat([polarisation, mock]) / scale,
        torch.cat([weight, mock_weight]) > 0,
        torch.arange(len(dirty), device=draw.device) >= len(observed),
    ]
    order = draw.uniform(0, 1, len(dirty)).argsort()
    return [tensor[order] for tensor in examples]


def semi_supervised_loss(network: nn.Module, batch: Examples, operator: FaradayOperator, beta: float) -> Tensor:
    """Eq. 6, with each squared norm a sum over channels or depths."""
    dirty, truth, polarisation, unflagged, simulated = batch
    output = forward(network, dirty)
    residual = polarisation - operator.forward(unpadded(output, len(operator.depths_radm2)))
    misfit = (torch.view_as_real(residual).square().sum(2) * unflagged).sum(1)
    error = (output - truth).square().sum((1, 2))
    observed = ~simulated
    on_observed = beta * (misfit * observed).sum() / observed.sum().clamp_min(1)
    on_simulated = (error * simulated).sum() / simulated.sum().clamp_min(1)
    return on_observed + on_simulated


def train_paper(
    operator: FaradayOperator,
    observed: Spectra,
    design: UNetTraining,
    seed: int,
    checkpoint: Path | None = None,
    method: Method = PUBLISHED,
    watch: Watcher | None = None,
) -> Trained:
    """Where the observation has fewer pixels than the design asks for, the simulations shrink in proportion."""
    device = observed.data.device
    observed = observed.take(slice(design.observed))
    simulated = max(10, round(design.simulated * len(observed) / design.observed))
    examples = make_examples(operator, observed, simulated, Draw(seed, device), method)
    training, validation, test = split(examples, 0.8, 0.1)

    def loss(network: nn.Module, batch: Examples) -> Tensor:
        return semi_supervised_loss(network, batch, operator, method.beta)

    torch.manual_seed(seed)
    network = UNet(**architecture(design.width)).to(device)
    # Faraday spectra are nearly empty. From a random last layer, the small learning rate is spent on reaching zero.
    for parameter in network.head.parameters():
        nn.init.zeros_(parameter)
    schedule = Schedule(design.epochs, design.batch, design.learning_rate, decay="plateau", clip_gradient=False)
    data_hash = hashlib.sha256(observed.data.cpu().numpy().tobytes() + operator.depths_radm2.tobytes()).hexdigest()
    identity = f"{design} {method} {data_hash}"
    history = train(network, loss, training, validation, schedule, seed, checkpoint, identity, replay=True, watch=watch)
    card = {"kind": KIND, "architecture": architecture(design.width), "history": history}
    return Trained(
        network,
        {
            **card,
            "observed": len(observed),
            "simulated": simulated,
            "test_loss": mean_loss(network, loss, test, design.batch),
        },
    )
