"""Choosing among the models fitted to each spectrum. Every fit is kept, with the margin by which it won or lost."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import where
from ..models import SCREEN, THIN
from ..models.source_model import SourceModel
from ..search import Peak
from ..spectra import Spectra
from .instrument import Instrument
from .least_squares import Fit
from .measure import Components, measure
from .scores import RIPPLE_FLOOR, degrees_of_freedom, excess_variance, misfit_sigma
from .thin_fit import ThinFit

# How often noise may add a far component, which would also drag the mean RM, and a near one.
SPURIOUS_FAR_RATE, SPURIOUS_NEAR_RATE = 0.001, 0.005
_NEAR = 1.0  # resolutions
_WIDTH_CHI2 = 6.0  # which noise gives a thin source in 0.7% of spectra
_HANDOVER_CHI2 = 10.0  # over which the moments pass from one model to the next: odds of e^5
# A close component hides most of its chi^2 from the residual's peak, so a peak with this share of the threshold is
# worth a try. Noise alone then tries about a fifth of MGCLS's spectra.
_TRIAL_SHARE = 0.42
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

    def __init__(self, instrument: Instrument, thin: ThinFit, fit: Fit) -> None:
        """Starts from the thin fit, and the `fit` of one component of free width."""
        band, spectra = instrument.band, thin.spectra
        # Noise has fewer places to imitate a close neighbour than a component anywhere in the range.
        self.far_threshold, self.near_threshold = (
            band.false_alarm_snr(reach * band.resolution_radm2, rate) ** 2
            for reach, rate in ((instrument.max_depth, SPURIOUS_FAR_RATE), (_NEAR, SPURIOUS_NEAR_RATE))
        )
        self.floor = (RIPPLE_FLOOR * thin.snr).square()
        self.cost, self.count, self.handicap = fit.cost.clone(), torch.ones_like(fit.cost), torch.zeros_like(fit.cost)
        pixels, margin = torch.arange(len(spectra), device=instrument.device), torch.full_like(fit.cost, torch.inf)
        width_margin = (thin.fit.cost - fit.cost) / excess_variance(spectra, fit) - _WIDTH_CHI2
        self.wide = width_margin > 0
        self.candidates = [
            Candidate(instrument.model(THIN), pixels, spectra, thin.fit, margin),
            Candidate(instrument.model(SCREEN), pixels, spectra, fit, width_margin),
        ]

    def needs_component(self, pixels: Tensor, spectra: Spectra, fit: Fit, leftover: Peak) -> Tensor:
        """Whether the residual, whose highest peak is `leftover`, could hold a component that passes the threshold."""
        threshold = self.floor[pixels].clamp_min(self.far_threshold)
        poor = misfit_sigma(fit.chi2, degrees_of_freedom(spectra, fit)) > _TRIAL_MISFIT_SIGMA
        return (leftover.snr.square() > _TRIAL_SHARE * threshold) | (poor & (fit.chi2 > threshold))

    def _margin(self, pixels: Tensor, model: SourceModel, fit: Fit, excess: Tensor) -> Tensor:
        depth = fit.parameters[: model.count]
        threshold = torch.where(depth.amax(0) - depth.amin(0) < _NEAR, self.near_threshold, self.far_threshold)
        threshold = torch.maximum(threshold * excess, self.floor[pixels])
        margin = (self.cost[pixels] - fit.cost - (model.count - self.count[pixels]) * threshold) / excess
        own = sum(term.delta_chi2 for term in model.terms)
        # A handicap is carried in the cost of the model that stands, and counts only against further components.
        return margin - own - self.handicap[pixels] if own else margin

    def accept_if_better(self, pixels: Tensor, spectra: Spectra, model: SourceModel, fit: Fit) -> None:
        """Keeps the fit of `model` to these pixels, and makes it the best where it passes its thresholds."""
        excess = excess_variance(spectra, fit)
        margin, handicap = self._margin(pixels, model, fit, excess), sum(term.handicap_chi2 for term in model.terms)
        self.candidates.append(Candidate(model, pixels, spectra, fit, margin))
        wins = where(margin > 0)
        cost = torch.minimum(self.cost[pixels], fit.cost + handicap * excess)[wins]
        pixels = pixels[wins]
        self.cost[pixels], self.count[pixels], self.handicap[pixels] = cost, model.count, handicap

    def components(self, leakage_radm2: float) -> Components:
        """The best model of each pixel, measured."""

        def measured(candidate: Candidate, rows: Tensor | slice) -> Components:
            spectra, fit = candidate.spectra.take(rows), candidate.fit.take(rows)
            return measure(candidate.model, spectra, fit, leakage_radm2)

        # A width that is not significant only biases the intensity and widens the errors, so the thin fit gives those.
        found, free = (measured(candidate, slice(None)) for candidate in self.candidates[:2])
        found = replace(found, fwhm=free.fwhm, fwhm_err=free.fwhm_err, rm_dispersion=free.rm_dispersion)
        found.put(where(self.wide), free.take(where(self.wide)))
        for candidate in self.candidates[2:]:
            if not len(wins := where(candidate.margin > 0)):
                continue
            pixels, new = candidate.pixels[wins], measured(candidate, wins)
            # The moments pass gradually from the old model to the new, so that maps of them show no seams.
            kept = 1 - (candidate.margin[wins] / _HANDOVER_CHI2).clamp_max(1)
            shift = kept * (found.rm_mean[pixels] - new.rm_mean).nan_to_num(0)
            dispersion = new.rm_dispersion + kept * (found.rm_dispersion[pixels] - new.rm_dispersion).nan_to_num(0)
            error = new.rm_mean_err.hypot(shift)
            found.put(pixels, replace(new, rm_mean=new.rm_mean + shift, rm_mean_err=error, rm_dispersion=dispersion))
        return found
