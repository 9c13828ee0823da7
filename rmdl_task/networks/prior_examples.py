"""Pools of simulated examples for the `fast` networks, and training on them from scratch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..faraday.fitting.instrument import Instrument
from ..faraday.fitting.thin_fit import ThinFit
from ..faraday.simulate.population import Population, Simulation, random_instrument, simulate
from ..faraday.simulate.sources import Draw
from .model_file import Trained
from .training import Loss, Schedule, split, train

log = logging.getLogger(__name__)
Maker = Callable[[Instrument, int, Draw, ThinFit | None], list[Tensor]]


def maker(population: Population, examples: Callable[[Instrument, Simulation, ThinFit], list[Tensor]]) -> Maker:
    """A function that simulates sources of this population, and returns their `examples` in the order drawn."""

    def make(instrument: Instrument, count: int, draw: Draw, like: ThinFit | None = None) -> list[Tensor]:
        truth = simulate(instrument, population, count, draw, like)
        parts = truth.as_in_a_run(instrument)
        order = torch.cat([places for places, _ in parts]).argsort()
        by_group = [examples(instrument, truth.take(places), thin) for places, thin in parts]
        return [torch.cat(tensors)[order] for tensors in zip(*by_group, strict=True)]

    return make


def across_bands(make: Maker, count: int, bands: int, seed: int, device: torch.device) -> list[Tensor]:
    """`count` examples from `bands` random bands, in the order of the bands."""
    rng, draw = np.random.default_rng(seed), Draw(seed, device)
    per_band = count // bands
    pool: list[Tensor] = []
    for band in range(bands):
        examples = make(random_instrument(rng, device), per_band, draw, None)
        pool = pool or [tensor.new_empty(per_band * bands, *tensor.shape[1:]) for tensor in examples]
        for whole, part in zip(pool, examples, strict=True):
            whole[band * per_band : (band + 1) * per_band] = part
        if (band + 1) % max(1, bands // 5) == 0:
            log.info("Simulated %d of %d bands.", band + 1, bands)
    return pool


def in_one_band(make: Maker, instrument: Instrument, observed: ThinFit, count: int, seed: int) -> list[Tensor]:
    """About `count` examples drawn like the observed spectra; fewer where many channels make each one slow."""
    draw = Draw(seed, instrument.device)
    count = min(count, max(4096, 2**24 // len(instrument.band)))
    chunk = min(count, max(128, 2**18 // len(instrument.band)))
    parts = [make(instrument, chunk, draw, observed) for _ in range(count // chunk)]
    return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


@dataclass(frozen=True)
class PriorTask:
    """All that is needed to train one `fast` network from scratch on simulations."""

    kind: str
    build: Callable[..., nn.Module]
    architecture: dict
    make_examples: Maker
    loss: Loss

    def train(
        self, examples: int, bands: int, schedule: Schedule, seed: int, device: torch.device, checkpoint: Path
    ) -> Trained:
        """The last few bands are held out for validation."""
        torch.manual_seed(seed)
        network = self.build(**self.architecture).to(device)
        training, validation = split(across_bands(self.make_examples, examples, bands, seed, device), 0.97)
        history = train(network, self.loss, training, validation, schedule, seed, checkpoint)
        return Trained(network, {"kind": self.kind, "architecture": self.architecture, "history": history})
