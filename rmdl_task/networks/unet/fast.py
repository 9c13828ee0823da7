"""The `fast` deconvolver: the U-Net proposes components, a fit measures them, and chi^2 decides how many there are."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...faraday.batched import PerPixel, take, where
from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.least_squares import Fit, minimise
from ...faraday.fitting.measure import MAX_COMPONENTS, Components
from ...faraday.fitting.selection import Selection
from ...faraday.fitting.thin_fit import ThinFit
from ...faraday.models import SCREEN, SLAB
from ...faraday.search import Peak
from ...faraday.spectra import Spectra
from .proposals import Proposals, propose

_SLAB_SNR = 20.0  # below it the index is too uncertain to tell a slab from a pair, whose RMs matter more
_BLEND_TOLERANCE = 0.1  # in chi^2: a third of a sigma in the worst direction


@dataclass(frozen=True)
class _Trials(PerPixel):
    """Pixels that may hold one more component than their latest fit."""

    pixel: Tensor
    spectra: Spectra
    parameters: Tensor
    leftover: Peak
    proposals: Proposals


def _fit_blend(
    instrument: Instrument, selection: Selection, trials: _Trials, count: int, proposed: bool
) -> tuple[Fit, Peak]:
    """The better of two fits: from the U-Net's proposals, and from the last fit plus its residual's peak."""
    model, search, spectra = instrument.model(*[SCREEN] * count), instrument.search, trials.spectra
    last, leftover = trials.parameters, trials.leftover.depth[None]
    index = spectra.index_prior[0]
    greedy = torch.cat([last[: count - 1], leftover, last[count - 1 : -1], torch.zeros_like(leftover), last[-1:]])
    fit = minimise(model, spectra, trials.proposals.start(count, index) if proposed else greedy, _BLEND_TOLERANCE)
    peak = search.peak(fit.residual, spectra.weight)
    if proposed:
        unexplained = trials.leftover.snr.square() > selection.cost[trials.pixel] - fit.cost + 4
        rows = where(selection.needs_component(trials.pixel, spectra, fit, peak) | unexplained)
        if len(rows):
            second = minimise(model, spectra.take(rows), take(greedy, rows), _BLEND_TOLERANCE)
            wins = where(second.cost < fit.cost[rows])
            second, rows = second.take(wins), rows[wins]
            fit.put(rows, second)
            peak.put(rows, search.peak(second.residual, take(spectra.weight, rows)))
    return fit, peak


def _slab_from_pair(fit: Fit, spectra: Spectra) -> tuple[Tensor, Tensor]:
    """A slab looks like two equal thin components at its faces, with an index 2 above the true one."""
    first, second, index = fit.parameters[0], fit.parameters[1], fit.parameters[-1]
    power = fit.amplitude.square().sum(1)
    plausible = (power.amin(0) > 0.3 * power.amax(0)) & (index > spectra.index_prior[0] + 1)
    return torch.stack([(first + second) / 2, (first - second).abs(), index - 2]), plausible


def deconvolve(
    network: nn.Module | None, instrument: Instrument, thin: ThinFit, leakage_radm2: float = 0.0
) -> Components:
    """The components of each spectrum. Without a network, this is the greedy fit alone."""
    spectra, screen, (depth, index) = thin.spectra, instrument.model(SCREEN), thin.fit.parameters
    fit = minimise(screen, spectra, torch.stack([depth, torch.zeros_like(depth), index]))
    selection = Selection(instrument, thin, fit)

    def try_slab(pixel: Tensor, spectra: Spectra, start: Tensor, plausible: Tensor) -> None:
        if len(rows := where(plausible & (thin.snr[pixel] > _SLAB_SNR))):
            model, subset = instrument.model(SLAB), spectra.take(rows)
            found = minimise(model, subset, take(start, rows), _BLEND_TOLERANCE, 12)
            selection.accept_if_better(pixel[rows], subset, model, found)

    pixel = torch.arange(len(spectra), device=instrument.device)
    depth, variance, index = fit.parameters
    try_slab(pixel, spectra, torch.stack([depth, (9 * variance).sqrt(), index]), selection.wide)

    leftover = instrument.search.peak(fit.residual, spectra.weight)
    pixel = where((selection.needs_component(pixel, spectra, fit, leftover) | selection.wide) & (spectra.channels >= 6))
    if len(pixel):
        nothing = fit.chi2.new_zeros(MAX_COMPONENTS, len(pixel))
        proposals = propose(network, instrument, thin.take(pixel)) if network else Proposals(nothing, nothing, nothing)
        trials = _Trials(pixel, spectra.take(pixel), take(fit.parameters, pixel), leftover.take(pixel), proposals)
    for count in range(2, MAX_COMPONENTS + 1) if len(pixel) else ():
        pixel, spectra = trials.pixel, trials.spectra
        fit, leftover = _fit_blend(instrument, selection, trials, count, proposed=network is not None)
        if count == 2:
            try_slab(pixel, spectra, *_slab_from_pair(fit, spectra))
        selection.accept_if_better(pixel, spectra, instrument.model(*[SCREEN] * count), fit)
        proposed = trials.proposals.odds[count:].sum(0) > 0.5
        improving = selection.count[pixel] >= count - 1
        room = 2 * spectra.channels >= 4 * (count + 1) + 4
        rows = where((selection.needs_component(pixel, spectra, fit, leftover) | proposed) & improving & room)
        if not len(rows):
            break
        trials = replace(trials, parameters=fit.parameters, leftover=leftover).take(rows)
    return selection.components(leakage_radm2)
