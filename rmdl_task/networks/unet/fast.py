"""The `fast` deconvolver: the U-Net proposes components, a fit measures them, and chi^2 decides how many there are."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...faraday.batched import PerPixel, take, where
from ...faraday.fitting.least_squares import Fit, minimise
from ...faraday.fitting.measure import Components, excess_variance, freedom, measure
from ...faraday.fitting.thin_fit import RIPPLE_FLOOR, Brightest, Instrument, misfit_sigma
from ...faraday.models.source_model import Gaussians, Model, Slab
from ...faraday.search import Peak
from ...faraday.simulate.population import MAX_COMPONENTS
from ...faraday.spectra import Spectra
from .proposals import Proposals, propose

# How often noise may add a far component, which would also drag the mean RM, and a near one.
SPURIOUS_FAR_RATE, SPURIOUS_NEAR_RATE = 0.001, 0.005
_WIDTH_CHI2 = 6.0
_SLAB_CHI2 = 4.0  # that a slab must gain over a Gaussian
_SLAB_HANDICAP_CHI2 = 10.0  # against a pair, which can always imitate it
_SLAB_SNR = 20.0  # below it the index is too uncertain to tell a slab from a pair, whose RMs matter more
_NEAR = 1.0  # resolutions
_HANDOVER_CHI2 = 10.0
_ASKING_SHARE = 0.42  # of the chi^2 that a component must gain, which the residual's peak must show to be worth a try
_BLEND_TOLERANCE = 0.1


@dataclass(frozen=True)
class _Candidates(PerPixel):
    """Pixels that may hold one more component than their latest fit."""

    pixel: Tensor
    spectra: Spectra
    parameters: Tensor
    leftover: Peak
    proposals: Proposals


class _Selection:
    """The best model so far for each pixel of a batch."""

    def __init__(self, instrument: Instrument, brightest: Brightest, leakage_radm2: float) -> None:
        self.instrument, self.leakage_radm2 = instrument, leakage_radm2
        # Noise has fewer places to imitate a close neighbour than a component anywhere in the range.
        self.price, self.near_price = (
            instrument.band.false_alarm_snr(reach * instrument.band.resolution_radm2, rate) ** 2
            for reach, rate in ((instrument.limit, SPURIOUS_FAR_RATE), (_NEAR, SPURIOUS_NEAR_RATE))
        )
        self.floor = (RIPPLE_FLOOR * brightest.snr).square()
        self.bright = brightest.snr > _SLAB_SNR
        spectra, thin = brightest.spectra, brightest.thin

        model = self.gaussians(1)
        depth, index = thin.parameters
        self.single = minimise(model, spectra, torch.stack([depth, torch.zeros_like(depth), index]))
        self.wide = thin.cost - self.single.cost > _WIDTH_CHI2 * excess_variance(spectra, self.single)
        self.cost, self.count = self.single.cost.clone(), torch.ones_like(depth)

        # A width that is not significant only biases the intensity and widens the errors, so the thin fit gives those.
        free = measure(model, spectra, self.single, leakage_radm2)
        self.found = measure(Model(model.response, model.depth_limit), spectra, thin, leakage_radm2)
        self.found = replace(self.found, fwhm=free.fwhm, fwhm_err=free.fwhm_err, rm_dispersion=free.rm_dispersion)
        wide = where(self.wide)
        self.found.put(wide, free.take(wide))

    def gaussians(self, count: int) -> Gaussians:
        return Gaussians(self.instrument.response, self.instrument.depth_limit, count)

    def asks(self, pixel: Tensor, spectra: Spectra, fit: Fit, leftover: Peak) -> Tensor:
        """Whether the residual is large enough that another component could pay its price."""
        price = self.floor[pixel].clamp_min(self.price)
        poor = (misfit_sigma(fit.chi2, freedom(spectra, fit)) > 2.5) & (fit.chi2 > price)
        return (leftover.snr.square() > _ASKING_SHARE * price) | poor

    def offer(self, pixel: Tensor, spectra: Spectra, model: Model, fit: Fit) -> None:
        """Takes the model where it lowers the cost by more than its extra components are worth."""
        excess = excess_variance(spectra, fit)
        depth = model.depth(fit.parameters)
        price = torch.where(depth.amax(0) - depth.amin(0) < _NEAR, self.near_price, self.price)
        price = torch.maximum(price * excess, self.floor[pixel])
        cost, margin = fit.cost, self.cost[pixel] - fit.cost - (model.count - self.count[pixel]) * price
        if isinstance(model, Slab):
            cost = torch.minimum(self.cost[pixel], fit.cost + _SLAB_HANDICAP_CHI2 * excess)
            # A slab that already stands carries the handicap in its cost.
            margin = margin - (_SLAB_CHI2 + self.found.slab[pixel] * _SLAB_HANDICAP_CHI2) * excess
        wins = where(margin > 0)
        if not len(wins):
            return
        pixel, fit = pixel[wins], fit.take(wins)
        new = measure(model, spectra.take(wins), fit, self.leakage_radm2)
        # The moments pass gradually from the old model to the new, so that maps of them show no seams.
        kept = 1 - (margin / excess / _HANDOVER_CHI2)[wins].clamp_max(1)
        shift = kept * (self.found.rm_mean[pixel] - new.rm_mean).nan_to_num(0)
        dispersion = new.rm_dispersion + kept * (self.found.rm_dispersion[pixel] - new.rm_dispersion).nan_to_num(0)
        new = replace(
            new, rm_mean=new.rm_mean + shift, rm_mean_err=new.rm_mean_err.hypot(shift), rm_dispersion=dispersion
        )
        self.found.put(pixel, new)
        self.cost[pixel], self.count[pixel] = cost[wins], model.count

    def try_slab(self, pixel: Tensor, spectra: Spectra, start: Tensor, plausible: Tensor) -> None:
        rows = where(plausible & self.bright[pixel])
        if len(rows):
            model, subset = Slab(self.instrument.response, self.instrument.depth_limit), spectra.take(rows)
            self.offer(pixel[rows], subset, model, minimise(model, subset, take(start, rows), _BLEND_TOLERANCE, 12))


def _fit_blend(selection: _Selection, candidates: _Candidates, count: int, proposed: bool) -> tuple[Fit, Peak]:
    """The better of two fits: from the U-Net's proposals, and from the last fit plus its residual's peak."""
    model, search, spectra = selection.gaussians(count), selection.instrument.search, candidates.spectra
    last, leftover = candidates.parameters, candidates.leftover.depth[None]
    index = spectra.index_prior[0]
    greedy = torch.cat([last[: count - 1], leftover, last[count - 1 : -1], torch.zeros_like(leftover), last[-1:]])
    fit = minimise(model, spectra, candidates.proposals.start(count, index) if proposed else greedy, _BLEND_TOLERANCE)
    peak = search.peak(fit.residual, spectra.weight)
    if proposed:
        unexplained = candidates.leftover.snr.square() > selection.cost[candidates.pixel] - fit.cost + 4
        rows = where(selection.asks(candidates.pixel, spectra, fit, peak) | unexplained)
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
    network: nn.Module | None, instrument: Instrument, brightest: Brightest, leakage_radm2: float = 0.0
) -> Components:
    """Without a network, this is the greedy fit alone."""
    selection = _Selection(instrument, brightest, leakage_radm2)
    spectra, fit = brightest.spectra, selection.single
    pixel = torch.arange(len(spectra), device=instrument.device)
    depth, variance, index = fit.parameters
    selection.try_slab(pixel, spectra, torch.stack([depth, (9 * variance).sqrt(), index]), selection.wide)

    leftover = instrument.search.peak(fit.residual, spectra.weight)
    pixel = where((selection.asks(pixel, spectra, fit, leftover) | selection.wide) & (spectra.channels >= 6))
    if not len(pixel):
        return selection.found
    nothing = fit.chi2.new_zeros(MAX_COMPONENTS, len(pixel))
    proposals = propose(network, instrument, brightest.take(pixel)) if network else Proposals(nothing, nothing, nothing)
    candidates = _Candidates(pixel, spectra.take(pixel), take(fit.parameters, pixel), leftover.take(pixel), proposals)

    for count in range(2, MAX_COMPONENTS + 1):
        pixel, spectra = candidates.pixel, candidates.spectra
        fit, leftover = _fit_blend(selection, candidates, count, proposed=network is not None)
        if count == 2:
            selection.try_slab(pixel, spectra, *_slab_from_pair(fit, spectra))
        selection.offer(pixel, spectra, selection.gaussians(count), fit)
        network_asks = candidates.proposals.odds[count:].sum(0) > 0.5
        improving = selection.count[pixel] >= count - 1
        room = 2 * spectra.channels >= 4 * (count + 1) + 4
        rows = where((selection.asks(pixel, spectra, fit, leftover) | network_asks) & improving & room)
        if not len(rows):
            break
        candidates = replace(candidates, parameters=fit.parameters, leftover=leftover).take(rows)
    return selection.found
