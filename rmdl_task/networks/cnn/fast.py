"""The `fast` classifier, which judges a spectrum by the residual of its best thin component."""

import math

import torch
from torch import Tensor, nn

from ...faraday.fitting.instrument import WINDOW_CELLS, Instrument
from ...faraday.fitting.scores import goodness
from ...faraday.fitting.thin_fit import ThinFit
from ...faraday.noise.outliers import misfit_sigma
from ...faraday.simulate.population import FREQUENCY_RATIOS, TRAINED_CHANNELS, Population
from ...faraday.vectorised import asinh
from ..device import predict
from ..features import regime, windows

KIND = "fast CNN"
CLASSES = {1: "thin", 2: "several thin", 3: "thick"}
ARCHITECTURE = {
    "inputs": 22,
    "cells": WINDOW_CELLS // 2,
    "classes": len(CLASSES),
    "filters": 16,
    "bottleneck": 32,
    "kernels": [3, 5, 7],
    "summary": 32,
    "dense": 96,
}
POPULATION = Population(
    count_odds=(0.64, 0.28, 0.08),
    thick_chance=0.22,
    slight_width=0,
    snr_range=(4.5, 3000),
    unresolved_chance=0.25,
    known_index_chance=0.3,
)
# The share of complex sources for which the probabilities are calibrated, at and beyond these S/N.
PRIOR_SNR, PRIOR_COMPLEX = (7.0, 150.0), (0.22, 0.6)
_SNR_CEILING = 1000.0  # no calibration is good enough to show more


def network_inputs(instrument: Instrument, thin: ThinFit) -> tuple[Tensor, Tensor]:
    """The inputs for each cell, (spectrum, cell, feature), and for all, (spectrum, feature). They have no units."""
    noise = (thin.snr / _SNR_CEILING).clamp_min(1)
    dirty, residual, rmsf = windows(instrument, thin, stride=2)
    residual = residual / noise
    size = residual.square().sum(1, keepdim=True).sqrt().clamp_min(1e-6)
    # Compressing the modulus alone keeps the phase.
    compressed = asinh(size / 3)
    cells = torch.cat([residual * (compressed / size), compressed, dirty / thin.snr, rmsf], 1)

    log_trials = math.log(1 + 2 * instrument.max_depth)
    chi2, dof = goodness(thin.spectra, thin.fit)
    misfit = misfit_sigma(chi2 / noise.square(), dof)
    index, (index_mean, index_spread) = thin.fit.parameters[-1], thin.spectra.index_prior
    context = [
        (thin.snr / noise / 50).log() / 2,
        ((thin.leftover.snr / noise).square() / 6 - log_trials / 3).asinh() / 2,
        torch.full_like(noise, min(log_trials, 6) / 2 - 1.5),
        (misfit / 2).asinh(),
        noise.log().clamp_max(0.7),
        ((index - index_mean) / index_spread).asinh(),
        (index_spread.log() / 3).clamp_max(0),
        (size.square().sum((0, 1)) / 40).log1p() / 2,
        *regime(instrument, thin),
    ]
    return cells.permute(2, 0, 1), torch.stack(context, 1)


def complex_prior(snr: Tensor) -> Tensor:
    """The prior probability of being complex. Surveys find it in a minority of faint sources, and most bright ones."""
    along = ((snr / PRIOR_SNR[0]).log() / math.log(PRIOR_SNR[1] / PRIOR_SNR[0])).clamp(0, 1)
    return PRIOR_COMPLEX[0] + along * (PRIOR_COMPLEX[1] - PRIOR_COMPLEX[0])


def probabilities(logits: Tensor, snr: Tensor) -> Tensor:
    """(spectrum, class), moved from the training mixture to the stated prior."""
    thin_share = POPULATION.count_odds[0] * (1 - POPULATION.thick_chance)
    shift = math.log((1 - thin_share) / thin_share) - complex_prior(snr).logit()
    return (logits + shift[:, None] * logits.new_tensor([1, 0, 0])).softmax(1)


def classify(network: nn.Module, instrument: Instrument, thin: ThinFit) -> tuple[Tensor, Tensor]:
    """Classifies spectra by their Faraday complexity.

    Args:
        network: The trained `fast` CNN.
        instrument: The band and the search range.
        thin: The thin fit of each spectrum.

    Returns:
        The probability of being complex, and a key of `CLASSES`, each (spectrum). The class is thin unless that
        probability is over one half.
    """
    logits = predict(network, *network_inputs(instrument, thin))
    simple, several, thick = probabilities(logits, thin.snr).T
    p_complex = 1 - simple
    return p_complex, torch.where(p_complex > 0.5, 2.0 + (thick > several), 1.0)


def outside_training(instrument: Instrument, thin: ThinFit) -> Tensor:
    """Finds the spectra (a mask) whose band, channels, depth or S/N are outside what the network was trained on.

    Args:
        instrument: The band and the search range.
        thin: The thin fit of each spectrum.
    """
    band, spectra = instrument.band, thin.spectra
    short, long = band.lambda_sq_edges_m2
    odd_band = not FREQUENCY_RATIOS[0] <= (long.max() / short.min()) ** 0.5 <= FREQUENCY_RATIOS[1]
    narrowed = instrument.coarsening(spectra) > 4
    deepest_radm2 = max(2 * band.half_sensitivity_radm2, 6 * band.resolution_radm2)
    smeared = (thin.depth.abs() - 1) * band.resolution_radm2 > deepest_radm2
    few_channels, faint = spectra.channels < TRAINED_CHANNELS[0], thin.snr < POPULATION.snr_range[0]
    return narrowed | smeared | few_channels | faint | odd_band
