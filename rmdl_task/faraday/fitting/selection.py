"""Choosing among the sky models fitted to each spectrum. Every fit is kept, with the margin by which it won or lost."""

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
from .sky_fit import INDEX_CHI2, SkyFit, form_chi2
from .source_model import SourceModel
from .unresolved import blend_variance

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


def could_hide_component(instrument: Instrument, spectra: Spectra, fit: Fit, leftover: Peak) -> Tensor:
    """(pixel): whether the fit's residual, with the highest peak `leftover`, could hold a significant component."""
    close = (fit.parameters[: len(fit.amplitude)] - leftover.depth).abs().amin(0) < CLOSE
    # Were the range wide, the threshold of a far component would say nothing of a close one.
    least = torch.where(
        close,
        TRIAL_SHARE_CLOSE * min(instrument.far_threshold, 1.5 * instrument.near_threshold),
        TRIAL_SHARE_APART * instrument.far_threshold,
    )
    poor = misfit(spectra, fit) > _TRIAL_MISFIT_SIGMA
    return (leftover.snr.square() > least) | (poor & (fit.chi2 > instrument.far_threshold))


class Selection:
    """The fits to a batch so far, and the cost and number of components of the best for each pixel."""

    def __init__(self, instrument: Instrument, spectra: Spectra, thin: Fit, screen: Fit) -> None:
        """Starts from the fits of one component, thin and of free width."""
        self.instrument = instrument
        self.cost, self.count = screen.cost.clone(), torch.ones_like(screen.cost)
        # What a rival is spared, because the best model has an unusual form: one of as many components, or of more.
        self._form_chi2, self._discount_chi2 = torch.zeros_like(self.cost), torch.zeros_like(self.cost)
        pixels, margin = torch.arange(len(spectra), device=instrument.device), torch.full_like(self.cost, torch.inf)
        self._excess = excess_variance(spectra, screen)
        width_margin = (thin.cost - screen.cost) / self._excess - WIDTH_CHI2
        self.wide = width_margin > 0
        self.candidates = [
            Candidate(instrument.model(THIN), pixels, spectra, thin, margin),
            Candidate(instrument.model(SCREEN), pixels, spectra, screen, width_margin),
        ]
        self._best = self.wide.long()  # its place among the candidates

    def useful_cost(self, pixels: Tensor, count: int) -> Tensor:
        """(pixel): no fit of `count` components that costs more than this can win, or lead on to one that does."""
        more = count - self.count[pixels]
        return (
            self.cost[pixels] + self._discount_chi2[pixels] - more * self.instrument.near_threshold / (1 + (more > 0))
        )

    def accept_if_better(self, pixels: Tensor, spectra: Spectra, model: SourceModel, fit: Fit) -> Tensor:
        """Keeps the fit of `model` to these pixels. Returns where it passes its thresholds, and is now the best."""
        excess, depth, instrument = excess_variance(spectra, fit), fit.parameters[: model.count], self.instrument
        span, form = depth.amax(0) - depth.amin(0), form_chi2(model)
        each = torch.where(span < NEAR, instrument.near_threshold, instrument.far_threshold)
        more, gain = model.count - self.count[pixels], (self.cost[pixels] - fit.cost) / excess
        best_form, best_discount = self._form_chi2[pixels], self._discount_chi2[pixels]
        # The whole discount is for distinct components, and not for wide ones that pile up to the same profile.
        distinct = span.square() > model.variance(fit.parameters).amax(0)
        for_more = best_discount.where(distinct, torch.minimum(best_discount, best_form))
        margin = gain + torch.where(more > 0, for_more, best_form) - form - more * each
        self.candidates.append(Candidate(model, pixels, spectra, fit, margin))
        whole = sum(term.rival_discount_chi2 for term in model.terms) + (model.indices - 1) * INDEX_CHI2
        # A discount never makes the winner easier to beat than the model that it replaced.
        discount = torch.where(more > 0, whole, (gain + best_discount).clamp(0, whole))
        wins = margin > 0
        for values, new in (
            (self.cost, fit.cost),
            (self.count, model.count),
            (self._best, len(self.candidates) - 1),
            (self._form_chi2, form),
            (self._discount_chi2, discount),
        ):
            values[pixels] = torch.where(wins, new, values[pixels])
        return wins

    def _with_rows(self, masks: list[Tensor]) -> Iterator[tuple[Candidate, Tensor]]:
        """The candidates whose mask (row) is true anywhere, with those rows. Few are, and a GPU is asked once which."""
        counts = torch.stack([mask.sum() for mask in masks]).tolist()
        for candidate, mask, count in zip(self.candidates, masks, counts, strict=True):
            if count:
                yield candidate, where(mask)

    def winners(self) -> Iterator[tuple[SourceModel, Tensor, Fit]]:
        """Each model but the thin one that is the best anywhere, with those pixels and its fit to them."""
        best = self._best.where(self._best > 0, -1)
        for candidate, rows in self._with_rows([best[one.pixels] == k for k, one in enumerate(self.candidates)]):
            yield candidate.model, candidate.pixels[rows], candidate.fit.take(rows)

    def sky(self) -> SkyFit:
        """The best model of each pixel."""
        thin = self.candidates[0]
        found = SkyFit.of(thin.model, thin.spectra, thin.fit)
        for model, pixels, fit in self.winners():
            found.put(pixels, SkyFit.of(model, thin.spectra.take(pixels), fit))
        return found

    def _to_measure(self) -> list[Tensor]:
        """For each candidate, whether (row) it is the best, or lost that place so narrowly that its moments count."""
        counts, masks = torch.ones_like(self.wide), []
        for candidate in self.candidates[:1:-1]:
            there = counts[candidate.pixels]
            masks.append(there & (candidate.margin > 0))
            counts[candidate.pixels] = there & ~(candidate.margin >= _HANDOVER_CHI2)
        return [counts & ~self.wide, counts & self.wide, *reversed(masks)]

    def _with_width(self, thin: Components, spectra: Spectra, rows: Tensor) -> Components:
        """A width that is not significant only biases the intensity and widens the errors, so it is merely added."""
        screen = self.candidates[1]
        dispersion, error = screen_dispersion(screen.model, spectra, screen.fit.take(rows))
        thin.fwhm[0], thin.fwhm_err[0] = dispersion * FWHM_PER_SIGMA, error * FWHM_PER_SIGMA
        zero = 0 * thin.rm_mean  # NaN for a component that is taken as leakage, which has no moments
        return replace(thin, rm_dispersion=dispersion + zero, rm_dispersion_err=error + zero)

    def components(self, leakage_radm2: float) -> Components:
        """The best model of each pixel, measured."""
        found, (thin, screen) = Components.blank(len(self.cost), self.instrument.device), self.candidates[:2]
        for candidate, rows in self._with_rows(self._to_measure()):
            pixels, spectra = candidate.pixels[rows], candidate.spectra.take(rows)
            new = measure(candidate.model, spectra, candidate.fit.take(rows), leakage_radm2)
            new = self._with_width(new, spectra, rows) if candidate is thin else new
            if candidate is thin or candidate is screen:
                hidden = blend_variance(self.instrument, spectra, thin.fit.take(rows), self._excess[rows])
                new = replace(new, rm_mean_err=new.rm_mean_err.hypot(hidden.sqrt() * spectra.response.resolution_radm2))
            else:
                new = _handed_over(found.rm_mean[pixels], found.rm_dispersion[pixels], new, candidate.margin[rows])
            found.put(pixels, new)
        return found


def _handed_over(rm_mean: Tensor, rm_dispersion: Tensor, new: Components, margin: Tensor) -> Components:
    """The moments pass gradually from the old model's to the `new` one's, so that maps of them show no seams."""
    kept = (1 - margin / _HANDOVER_CHI2).clamp_min(0)
    shift = kept * (rm_mean - new.rm_mean).nan_to_num(0)
    dispersion = new.rm_dispersion + kept * (rm_dispersion - new.rm_dispersion).nan_to_num(0)
    return replace(new, rm_mean=new.rm_mean + shift, rm_mean_err=new.rm_mean_err.hypot(shift), rm_dispersion=dispersion)
