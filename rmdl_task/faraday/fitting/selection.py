"""Choosing among the sky models fitted to each spectrum, by chi^2 with a threshold for each added freedom."""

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

_TRANSITION_CHI2 = 10.0  # a choice: the moments pass from one model to the next over this margin, odds of e^5
_TRIAL_MISFIT_SIGMA = 2.5  # 0.6% of right models


@dataclass(frozen=True)
class Candidate:
    """One model, fitted to some pixels of a batch."""

    model: SourceModel
    pixels: Tensor
    spectra: Spectra
    fit: Fit
    margin: Tensor  # the fall in chi^2 from the best model before it, less the thresholds; positive if accepted


def could_hide_component(instrument: Instrument, spectra: Spectra, fit: Fit, leftover: Peak) -> Tensor:
    """(pixel): whether the fit's residual, with the highest peak `leftover`, could hold a significant component."""
    close = (fit.parameters[: len(fit.amplitude)] - leftover.depth).abs().amin(0) < CLOSE
    # The threshold for a distant component grows with the search range, which is irrelevant to a close one.
    least_snr_sq = torch.where(
        close,
        TRIAL_SHARE_CLOSE * min(instrument.far_threshold, 1.5 * instrument.near_threshold),
        TRIAL_SHARE_APART * instrument.far_threshold,
    )
    poor = misfit(spectra, fit) > _TRIAL_MISFIT_SIGMA
    return (leftover.snr.square() > least_snr_sq) | (poor & (fit.chi2 > instrument.far_threshold))


class Selection:
    """The fits to a batch so far, and the cost and number of components of the best for each pixel."""

    def __init__(self, instrument: Instrument, spectra: Spectra, thin: Fit, screen: Fit) -> None:
        """Starts from the fits of one component, thin and of free width."""
        self.instrument = instrument
        self.cost, self.count = screen.cost.clone(), torch.ones_like(screen.cost)
        # If the best model has an unusual form, thresholds against it are lower: for as many components, and for more.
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

    def give_up_cost(self, pixels: Tensor, count: int) -> Tensor:
        """(pixel): the cost above which a fit of `count` components can neither be accepted nor lead to one that is."""
        more = count - self.count[pixels]
        return (
            self.cost[pixels] + self._discount_chi2[pixels] - more * self.instrument.near_threshold / (1 + (more > 0))
        )

    def accept_if_better(self, pixels: Tensor, spectra: Spectra, model: SourceModel, fit: Fit) -> Tensor:
        """Keeps the fit of `model` to these pixels. Returns where it passes its thresholds, and is now the best."""
        excess, depth, instrument = excess_variance(spectra, fit), fit.parameters[: model.count], self.instrument
        span, form = depth.amax(0) - depth.amin(0), form_chi2(model)
        component_threshold = torch.where(span < NEAR, instrument.near_threshold, instrument.far_threshold)
        more, gain = model.count - self.count[pixels], (self.cost[pixels] - fit.cost) / excess
        best_form, best_discount = self._form_chi2[pixels], self._discount_chi2[pixels]
        # The whole discount is for distinct components, and not for wide ones that pile up to the same profile.
        distinct = span.square() > model.variance(fit.parameters).amax(0)
        discount_if_more = best_discount.where(distinct, torch.minimum(best_discount, best_form))
        margin = gain + torch.where(more > 0, discount_if_more, best_form) - form - more * component_threshold
        self.candidates.append(Candidate(model, pixels, spectra, fit, margin))
        full_discount = sum(term.blend_discount_chi2 for term in model.terms) + (model.indices - 1) * INDEX_CHI2
        # A discount never makes the winner easier to beat than the model that it replaced.
        discount = torch.where(more > 0, full_discount, (gain + best_discount).clamp(0, full_discount))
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
        """The candidates whose mask (row) is true anywhere, each with those rows. It waits for a GPU only once."""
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
        sky = SkyFit.of(thin.model, thin.spectra, thin.fit)
        for model, pixels, fit in self.winners():
            sky.put(pixels, SkyFit.of(model, thin.spectra.take(pixels), fit))
        return sky

    def _to_measure(self) -> list[Tensor]:
        """For each candidate, whether (row) it is the best, or lost that place so narrowly that its moments count."""
        undecided, masks = torch.ones_like(self.wide), []
        for candidate in self.candidates[:1:-1]:
            undecided_here = undecided[candidate.pixels]
            masks.append(undecided_here & (candidate.margin > 0))
            undecided[candidate.pixels] = undecided_here & ~(candidate.margin >= _TRANSITION_CHI2)
        return [undecided & ~self.wide, undecided & self.wide, *reversed(masks)]

    def _with_width(self, thin: Components, spectra: Spectra, rows: Tensor) -> Components:
        """Adds the screen's width to a thin fit's values. Fitting an insignificant width would bias the others."""
        screen = self.candidates[1]
        dispersion, error = screen_dispersion(screen.model, spectra, screen.fit.take(rows))
        thin.fwhm[0], thin.fwhm_err[0] = dispersion * FWHM_PER_SIGMA, error * FWHM_PER_SIGMA
        zero = 0 * thin.rm_mean  # NaN for a component that is taken as leakage, which has no moments
        return replace(thin, rm_dispersion=dispersion + zero, rm_dispersion_err=error + zero)

    def components(self, leakage_radm2: float) -> Components:
        """The best model of each pixel, measured."""
        components, (thin, screen) = Components.blank(len(self.cost), self.instrument.device), self.candidates[:2]
        for candidate, rows in self._with_rows(self._to_measure()):
            pixels, spectra = candidate.pixels[rows], candidate.spectra.take(rows)
            new = measure(candidate.model, spectra, candidate.fit.take(rows), leakage_radm2)
            new = self._with_width(new, spectra, rows) if candidate is thin else new
            if candidate is thin or candidate is screen:
                variance = blend_variance(self.instrument, spectra, thin.fit.take(rows), self._excess[rows])
                blend_err_radm2 = variance.sqrt() * spectra.response.resolution_radm2
                new = replace(new, rm_mean_err=new.rm_mean_err.hypot(blend_err_radm2))
            else:
                old_moments = components.rm_mean[pixels], components.rm_dispersion[pixels]
                new = _blended_moments(*old_moments, new, candidate.margin[rows])
            components.put(pixels, new)
        return components


def _blended_moments(rm_mean: Tensor, rm_dispersion: Tensor, new: Components, margin: Tensor) -> Components:
    """The moments pass gradually from the old model's to the `new` one's, so that maps of them show no seams."""
    old_share = (1 - margin / _TRANSITION_CHI2).clamp_min(0)
    shift = old_share * (rm_mean - new.rm_mean).nan_to_num(0)
    dispersion = new.rm_dispersion + old_share * (rm_dispersion - new.rm_dispersion).nan_to_num(0)
    return replace(new, rm_mean=new.rm_mean + shift, rm_mean_err=new.rm_mean_err.hypot(shift), rm_dispersion=dispersion)
