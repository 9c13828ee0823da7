"""Training the `fast` U-Net: on the prior for the shipped weights, and semi-supervised on an observation."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...faraday.batched import power, scaled
from ...faraday.fitting.instrument import CELLS_PER_RESOLUTION, WINDOW_CELLS, Instrument
from ...faraday.fitting.least_squares import evaluate
from ...faraday.fitting.measure import MAX_COMPONENTS
from ...faraday.fitting.proposals import first_position
from ...faraday.fitting.thin_fit import ThinFit
from ...faraday.simulate.population import Population, Simulation
from ...faraday.simulate.sources import Draw
from ...faraday.terms import SCREEN
from ..layers import with_context
from ..model_file import Trained
from ..prior_examples import PriorTask, in_one_band, maker
from ..training import Examples, Schedule, forward, split, train
from .network import UNet
from .proposals import ARCHITECTURE, KIND, decode, network_inputs, read_maps

POPULATION = Population(count_odds=(0.2, 0.35, 0.3, 0.1, 0.05), thick_chance=0.3, slight_width=0.35, snr_range=(8, 800))
ADAPTATION = Schedule(epochs=6, batch=256, learning_rate=3e-4)
ADAPTATION_EXAMPLES = 60_000  # about a minute on one core
MISFIT_WEIGHT = 0.1  # beta of the paper's Eq. 6, for a misfit that is ln(1 + reduced chi^2)


def _examples(instrument: Instrument, truth: Simulation, thin: ThinFit) -> list[Tensor]:
    """Inputs, then the cell and spread of each component in the window, in order of depth, and their number."""
    cell = (truth.depth - thin.depth) * CELLS_PER_RESOLUTION + WINDOW_CELLS // 2
    inside = truth.present & (cell > 0) & (cell < WINDOW_CELLS - 1)
    cell, order = torch.where(inside, cell, torch.inf).sort(0)
    spread = truth.dispersion.gather(0, order) * instrument.response.reference
    inputs = [part.half() for part in network_inputs(instrument, thin)]
    return [*inputs, cell.nan_to_num(posinf=0).T, spread.T, inside.sum(0)]


simulated_examples = maker(POPULATION, _examples)


def supervised_loss(network: nn.Module, batch: Examples) -> Tensor:
    cells, context, cell, spread, count = batch[:5]
    logits, predicted_spread, count_logits = read_maps(forward(network, with_context(cells, context)))
    slot = torch.arange(MAX_COMPONENTS, device=cell.device)
    present = slot < count[:, None]
    maps = first_position(count)[:, None] + slot * present
    log_chance = logits.gather(2, maps[:, None].expand(-1, WINDOW_CELLS, -1)).log_softmax(1)
    # Sharing a component between its two nearest cells teaches positions finer than a cell.
    share = (1 - (torch.arange(WINDOW_CELLS, device=cell.device)[:, None] - cell[:, None]).abs()).clamp_min(0)
    position = -(share * log_chance).sum(1)
    width = functional.smooth_l1_loss(
        predicted_spread.gather(1, cell.round().long()), spread, reduction="none", beta=0.1
    )
    number = functional.cross_entropy(count_logits, (count - 1).clamp_min(0))
    return ((position + 2 * width) * present).sum(1).mean() + number


def observed_misfit(network: nn.Module, instrument: Instrument, observed: ThinFit) -> Tensor:
    """How badly the network's own components, passed through the operator, match observed spectra."""
    output = forward(network, with_context(*network_inputs(instrument, observed)))
    proposals = decode(output, observed.depth, instrument.response.reference)
    spectra, total = observed.spectra, output.new_zeros(len(output))
    for count in range(1, 4):
        model = instrument.model(*[SCREEN] * count)
        start = proposals.start(count, spectra.index_prior[0]).clamp(*model.bounds(output.device)[:2])
        with torch.no_grad():
            # At their optimum the amplitudes add nothing to the gradient.
            amplitude = evaluate(model, spectra, start).amplitude
            chosen = proposals.odds.argmax(0) == count - 1
        residual = spectra.data - scaled(model.shapes(start, spectra)[0], amplitude).sum(0)
        total = total + chosen * (power(residual) / (2 * spectra.channels)).log1p()
    return total.mean()


PRIOR_TASK = PriorTask(KIND, UNet, ARCHITECTURE, simulated_examples, supervised_loss)


def adapt(
    shipped: Trained, instrument: Instrument, observed: ThinFit, seed: int, examples: int = ADAPTATION_EXAMPLES
) -> Trained:
    """The paper's Eq. 6: simulations drawn like the data, plus beta times the misfit to the data themselves."""
    training, validation = split(in_one_band(simulated_examples, instrument, observed, examples, seed), 0.9)
    draw = Draw(seed, instrument.device)
    # Observed spectra are held out for validation too.
    held_out = max(1, len(observed.spectra) // 10)
    training.append(held_out + draw.integers(len(observed.spectra) - held_out, len(training[0])))
    validation.append(draw.integers(held_out, len(validation[0])))

    def loss(network: nn.Module, batch: Examples) -> Tensor:
        spectra = observed.take(batch[-1][: len(batch[-1]) // 4 + 1])
        return supervised_loss(network, batch) + MISFIT_WEIGHT * observed_misfit(network, instrument, spectra)

    network = copy.deepcopy(shipped.network)
    history = train(network, loss, training, validation, ADAPTATION, seed)
    return Trained(network, {**shipped.card, "history": history})
