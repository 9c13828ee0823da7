"""The `paper` classifier of Brown et al. (2019), with its depths scaled to the band's resolution."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...faraday.band import Band
from ...faraday.fitting.thin_fit import ThinFit
from ...faraday.operator import FaradayOperator, unwhiten
from ...faraday.simulate.sources import Draw, Sources, observe
from ...faraday.spectra import Spectra
from ...faraday.telescopes import POSSUM_EARLY
from ..device import predict
from ..model_file import Trained
from ..training import Examples, Schedule, Watcher, forward, train
from .network import Inception

KIND = "paper CNN"
MAX_RM_RADM2 = 50.0  # Table 1, on the paper's band
MAX_CHANNEL_NOISE = 1 / 3  # of the primary's amplitude: the paper's Table 1
_CHUNK = 2000


@dataclass(frozen=True)
class ClassifierTraining:
    """The sizes of the training. The defaults are the paper's, which gives no batch size or learning rate."""

    width: int = 64
    epochs: int = 100
    training: int = 100_000
    validation: int = 30_000
    learning_rate: float = 0.01
    batch: int = 256


@dataclass(frozen=True)
class TableOne:
    """Sources that are drawn as in the paper's Table 1."""

    polarisation: Tensor  # (source, channel), with noise
    second_amplitude: Tensor  # 0 for a simple source
    separation_radm2: Tensor
    channel_noise: Tensor


def architecture(width: int) -> dict:
    sizes = {"filters": width, "bottleneck": max(1, width // 2), "kernels": [3, 5, 23], "summary": 1, "dense": 256}
    return {"inputs": 2, "cells": 201, "classes": 2, **sizes, "dropout": 0.5, "normalise": True}


def depth_scale(band: Band) -> float:
    """The factor from depths on the paper's band to depths on this one."""
    return band.resolution_radm2 / POSSUM_EARLY.resolution_radm2


def make_operator(band: Band, device: torch.device) -> FaradayOperator:
    """Makes the measurement operator for the paper's 201 depths, scaled to the band's resolution.

    Args:
        band: The channels.
        device: Where its matrices are kept.
    """
    return FaradayOperator(band, depth_scale(band) * np.arange(-100.0, 101), device, band.lambda0_sq_m2)


def table_one(band: Band, count: int, draw: Draw) -> TableOne:
    second = draw.uniform(0.01, 1, count) * draw.chance(0.5, count)
    rm = draw.uniform(-MAX_RM_RADM2, MAX_RM_RADM2, 2, count) * depth_scale(band)
    flux, noise = torch.stack([torch.ones_like(second), second]), draw.uniform(0.01, MAX_CHANNEL_NOISE, count)
    sources = Sources(flux, rm, draw.uniform(0, torch.pi, 2, count), torch.zeros_like(rm), torch.zeros_like(second))
    relative_noise = second.new_tensor((band.inverse_variance * len(band)) ** -0.5)[:, None]
    data = observe(band, sources) + noise * relative_noise * draw.noise(len(band), count)
    return TableOne(data.T, second, (rm[0] - rm[1]).abs(), noise)


def network_input(operator: FaradayOperator, polarisation: Tensor, weight: Tensor) -> Tensor:
    return torch.view_as_real(operator.network_input(polarisation, weight)[0])


def train_paper(
    band: Band,
    design: ClassifierTraining,
    seed: int,
    device: torch.device,
    checkpoint: Path | None = None,
    watch: Watcher | None = None,
) -> Trained:
    operator, draw = make_operator(band, device), Draw(seed, device)
    weight = torch.tensor(band.inverse_variance, dtype=torch.float32, device=device)[None]

    def examples(count: int) -> list[Tensor]:
        tables = (table_one(band, min(_CHUNK, count - start), draw) for start in range(0, count, _CHUNK))
        parts = [
            (network_input(operator, table.polarisation, weight), (table.second_amplitude > 0).long())
            for table in tables
        ]
        return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]

    def loss(network: nn.Module, batch: Examples) -> Tensor:
        return functional.cross_entropy(forward(network, batch[0]), batch[1])

    torch.manual_seed(seed)
    network = Inception(**architecture(design.width)).to(device)
    schedule = Schedule(
        design.epochs, design.batch, design.learning_rate, decay="none", optimiser="sgd", clip_gradient=False
    )
    identity = f"{design} {band.freq_hz.sum()} {band.lambda0_sq_m2}"
    training, validation = examples(design.training), examples(design.validation)
    history = train(network, loss, training, validation, schedule, seed, checkpoint, identity, replay=True, watch=watch)
    return Trained(network, {"kind": KIND, "architecture": architecture(design.width), "history": history})


def classify(network: nn.Module, operator: FaradayOperator, spectra: Spectra) -> tuple[Tensor, Tensor]:
    """Classifies spectra by their Faraday complexity.

    Args:
        network: The trained `paper` CNN.
        operator: From `make_operator`.
        spectra: The whitened data.

    Returns:
        The probability of being complex, and the class, each (spectrum). The classes are thin (1) and several thin (2).
    """
    p_complex = predict(network, network_input(operator, *unwhiten(spectra))).softmax(1)[:, 1]
    return p_complex, 1.0 + (p_complex > 0.5)


def outside_training(band: Band, thin: ThinFit) -> Tensor:
    """Finds the spectra (a mask) that are fainter, deeper or more flagged than the network's training set.

    Args:
        band: The channels.
        thin: The thin fit of each spectrum.
    """
    rm_radm2 = thin.depth * band.resolution_radm2
    channels = thin.spectra.channels
    faint = thin.snr < channels.sqrt() / MAX_CHANNEL_NOISE
    return faint | (rm_radm2.abs() > MAX_RM_RADM2 * depth_scale(band)) | (channels < 0.9 * len(band))
