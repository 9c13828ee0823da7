"""Choosing among the models fitted to each spectrum. Every fit is kept, with the margin by which it won or lost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..band import FWHM_PER_SIGMA
from ..batched import where
from ..search import Peak
from ..spectra import Spectra
from ..terms import SCREEN, THIN
from .instrument import CLOSE, NEAR, TRIAL_SHARE_APART, TRIAL_SHARE_CLOSE, WIDTH_CHI2, Instrument
from .least_squares import Fit
from .measure import Components, measure, screen_dispersion
from .scores import excess_variance, misfit
from .source_model import SourceModel
from .unresolved import blend_variance

_INDEX_CHI2 = 6.6  # the price of each further index, which noise pays in 1% of spectra
_HANDOVER_CHI2 = 10.0  # over which the moments pass from one model to the next: odds of e^5
_TRIAL_MISFIT_SIGMA = 2.5  # 0.6% of right models


@dataclass(frozen=True)
class Candidate:
    """One model, fitted to some pixels of a batch."""

    model: SourceModel
    pixels: Tensor
    spectra: Spectra
    fit: Fit
    margin: Tensor  # in chi^2, over the best before it, thresholds paid; not above 0 for a loser


class Selection:
    """The fits to a batch so far, and the cost and number of components of the best for each pixel."""

    def __init__(self, instrument: Instrument, spectra: Spectra, thin: Fit, screen: Fit, floor_snr: Tensor) -> None:
        """Starts from the fits of one component, thin and of free width. No further one is under `floor_snr`."""
        self.instrument, self.floor = instrument, floor_snr.square()
        self.cost, self.count = screen.cost.clone(), torch.ones_like(screen.cost)
        # What the best model must pay for its form: against one of as many components, and against one of more.
        self.price, self.handicap = torch.zeros_like(self.cost), torch.zeros_like(self.cost)
        pixels, margin = torch.arange(len(spectra), device=instrument.device), torch.full_like(self.cost, torch.inf)
        self._excess = excess_variance(spectra, screen)
        width_margin = (thin.cost - screen.cost) / self._excess - WIDTH_CHI2
        self.wide = width_margin > 0
        self.candidates = [
            Candidate(instrument.model(THIN), pixels, spectra, thin, margin),
            Candidate(instrument.model(SCREEN), pixels, spectra, screen, width_margin),
        ]
        self._best = self.wide.long()  # its place among the candidates

    def needs_component(self, pixels: Tensor, spectra: Spectra, fit: Fit, leftover: Peak) -> Tensor:
        """Whether the residual, whose highest peak is `leftover`, could hold a component that passes the threshold."""
        floor, instrument = self.floor[pixels], self.instrument
        close = (fit.parameters[: len(fit.amplitude)] - leftover.depth).abs().amin(0) < CLOSE
        threshold = floor.clamp_min(instrument.far_threshold)
        # Were the range wide, the price of a far component would say nothing of a close one.
        least = torch.where(
            close,
            TRIAL_SHARE_CLOSE * floor.clamp_min(min(instrument.far_threshold, 1.5 * instrument.near_threshold)),
            TRIAL_SHARE_APART * threshold,
        )
        poor = misfit(spectra, fit) > _TRIAL_MISFIT_SIGMA
        return (leftover.snr.square() > least) | (poor & (fit.chi2 > threshold))

    def useful_cost(self, pixels: Tensor, count: int) -> Tensor:
        """(pixel): no fit of `count` components that costs more than this can win, or lead on to one that does."""
        more = count - self.count[pixels]
        return self.cost[pixels] + self.handicap[pixels] - more * self.instrument.near_threshold / (1 + (more > 0))

    def accept_if_better(self, pixels: Tensor, spectra: Spectra, model: SourceModel, fit: Fit) -> Tensor:
        """Keeps the fit of `model` to these pixels, and makes it the best where it pays its price. Returns where."""
        excess, depth, instrument = excess_variance(spectra, fit), fit.parameters[: model.count], self.instrument
        each = torch.where(depth.amax(0) - depth.amin(0) < NEAR, instrument.near_threshold, instrument.far_threshold)
        more, gain = model.count - self.count[pixels], (self.cost[pixels] - fit.cost) / excess
        price, handicap = (
            sum(getattr(term, name) for term in model.terms) + (model.indices - 1) * _INDEX_CHI2
            for name in ("delta_chi2", "handicap_chi2")
        )
        credit = torch.where(more > 0, self.handicap[pixels], self.price[pixels])
        margin = gain + credit - price - more * torch.maximum(each, self.floor[pixels] / excess)
        self.candidates.append(Candidate(model, pixels, spectra, fit, margin))
        # A handicap never makes the winner easier to beat than the model that it replaced.
        handicap = torch.where(more > 0, handicap, (gain + self.handicap[pixels]).clamp(0, handicap))
        wins = where(margin > 0)
        pixels = pixels[wins]
        self.cost[pixels], self.count[pixels], self._best[pixels] = (
            fit.cost[wins],
            model.count,
            len(self.candidates) - 1,
        )
        self.price[pixels], self.handicap[pixels] = price, handicap[wins]
        return margin > 0

    def winners(self) -> Iterator[tuple[SourceModel, Tensor, Fit]]:
        """Each model but the thin one that is the best anywhere, with those pixels and its fit to them."""
        for number, candidate in enumerate(self.candidates[1:], 1):
            if len(rows := where(self._best[candidate.pixels] == number)):
                yield candidate.model, candidate.pixels[rows], candidate.fit.take(rows)

    def components(self, leakage_radm2: float) -> Components:
        """The best model of each pixel, measured."""

        def measured(candidate: Candidate, rows: Tensor | slice) -> Components:
            spectra, fit = candidate.spectra.take(rows), candidate.fit.take(rows)
            return measure(candidate.model, spectra, fit, leakage_radm2)

        # A width that is not significant only biases the intensity and widens the errors, so the thin fit gives those.
        thin, screen = self.candidates[:2]
        dispersion, error = screen_dispersion(screen.model, screen.spectra, screen.fit)
        found = measured(thin, slice(None))
        found.fwhm[0], found.fwhm_err[0] = dispersion * FWHM_PER_SIGMA, error * FWHM_PER_SIGMA
        # A component that is taken as leakage has no moments.
        found = replace(
            found, rm_dispersion=dispersion + 0 * found.rm_mean, rm_dispersion_err=error + 0 * found.rm_mean
        )
        if len(wide := where(self.wide)):
            found.put(wide, measured(screen, wide))
        hidden = blend_variance(self.instrument, thin.spectra, thin.fit, self._excess, where(self.count == 1))
        found = replace(
            found, rm_mean_err=found.rm_mean_err.hypot(hidden.sqrt() * thin.spectra.response.resolution_radm2)
        )
        for candidate in self.candidates[2:]:
            if not len(wins := where(candidate.margin > 0)):
                continue
            pixels, new = candidate.pixels[wins], measured(candidate, wins)
            # The moments pass gradually from the old model to the new, so that maps of them show no seams.
            kept = (1 - candidate.margin[wins] / _HANDOVER_CHI2).clamp_min(0) * (new.count == candidate.model.count)
            shift = kept * (found.rm_mean[pixels] - new.rm_mean).nan_to_num(0)
            dispersion = new.rm_dispersion + kept * (found.rm_dispersion[pixels] - new.rm_dispersion).nan_to_num(0)
            error = new.rm_mean_err.hypot(shift)
            found.put(pixels, replace(new, rm_mean=new.rm_mean + shift, rm_mean_err=error, rm_dispersion=dispersion))
        return found
