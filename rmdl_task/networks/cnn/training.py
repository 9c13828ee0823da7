"""Training the `fast` classifier: on the prior for the shipped weights, and tuned to one band."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.thin_fit import ThinFit
from ...faraday.simulate.population import Simulation
from ..layers import with_context
from ..model_file import Trained
from ..prior_examples import PriorTask, in_one_band, maker
from ..training import Examples, Schedule, forward, split, train
from .fast import ARCHITECTURE, KIND, POPULATION, network_inputs
from .network import Inception

TUNING = Schedule(epochs=4, batch=512, learning_rate=2e-4)
TUNING_EXAMPLES = 100_000  # as many as Brown et al. train on


def _examples(instrument: Instrument, truth: Simulation, thin: ThinFit) -> list[Tensor]:
    """Inputs, then the class, counted from 0."""
    inputs = network_inputs(instrument, thin)
    return [*(part.half() for part in inputs), torch.where(truth.thick, 2, truth.present[1].long())]


simulated_examples = maker(POPULATION, _examples)


def class_loss(network: nn.Module, batch: Examples) -> Tensor:
    cells, context, label = batch
    return functional.cross_entropy(forward(network, with_context(cells, context)), label)


PRIOR_TASK = PriorTask(KIND, Inception, ARCHITECTURE, simulated_examples, class_loss)


def adapt(
    shipped: Trained, instrument: Instrument, observed: ThinFit, seed: int, examples: int = TUNING_EXAMPLES
) -> Trained:
    """Goes on training with the prior's sources, at the S/N, depths and flags of the observation."""
    training, validation = split(in_one_band(simulated_examples, instrument, observed, examples, seed), 0.8)
    network = copy.deepcopy(shipped.network)
    history = train(network, class_loss, training, validation, TUNING, seed)
    return Trained(network, {**shipped.card, "history": history})
