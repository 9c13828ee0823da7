"""The search for a spectrum's sky model: ever more components and other forms of them, until nothing is left.

A U-Net may propose where the components of a blend lie. The fit measures them, and chi^2 decides how many there are.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import PerPixel, take, where
from ..binning import REACH
from ..noise.outliers import misfit_sigma
from ..search import Peak
from ..spectra import Spectra
from . import refinements
from .greedy import fit_screen, with_screen_at
from .instrument import ENOUGH_CHANNELS, WIDTH_CHI2, Instrument
from .least_squares import Fit, minimise, on_channels
from .measure import MAX_COMPONENTS, Components
from .postponed import Postponed
from .proposals import Proposals, Proposer
from .scores import misfit, shown_excess, stated_goodness
from .selection import Selection, could_hide_component
from .sky_fit import SkyFit
from .source_model import SourceModel
from .thin_fit import BinnedFit, ThinFit

_BLEND_TOLERANCE = 0.1  # in chi^2: a third of a sigma in the worst direction
_REFINEMENT_STEPS = 12  # a refinement starts near its answer; one that needs more is the wrong model
_REFINE_MISFIT_SIGMA = 2.5  # 0.6% of right models
# A choice: the residual's peak is tried too if its S/N^2 is so far above what the U-Net's start gained.
_UNEXPLAINED_CHI2 = 4.0
# A choice: a peak beyond the bins' reach is fitted if it has this share of the threshold. A fit gains little more than
# the peak shows.
_FAR_THRESHOLD_SHARE = 0.9
_LEAST_BATCH = 64  # spectra; a smaller batch takes no less time
_RESOLVED = 1.25  # resolutions; a component this far from the others is found as well by its own peak


@dataclass(frozen=True)
class _Trials(PerPixel):
    """Pixels that may hold one more component than their latest fit of screens."""

    pixel: Tensor
    spectra: Spectra
    fit: Fit
    leftover: Peak

    def __len__(self) -> int:
        return len(self.pixel)


class _Search:
    """Fits ever more components to `spectra`, which are those of `thin`, or their binned form."""

    def __init__(
        self,
        proposer: Proposer | None,
        instrument: Instrument,
        thin: ThinFit,
        spectra: Spectra,
        start: Fit,
        postponed: Postponed | None,
    ) -> None:
        self.proposer, self.instrument, self.thin, self.spectra = proposer, instrument, thin, spectra
        self.postponed = postponed or Postponed(len(spectra), instrument.device)
        self.screen, self.snr = fit_screen(instrument, spectra, start), thin.snr
        self.selection = Selection(instrument, spectra, start, self.screen)
        self.proposals = Proposals.none(len(spectra), instrument.device)

    def _trials(self, pixel: Tensor, spectra: Spectra, fit: Fit) -> _Trials:
        return _Trials(pixel, spectra, fit, self.instrument.peak(spectra, fit.residual))

    def _may_need_component(self, trials: _Trials) -> Tensor:
        return could_hide_component(self.instrument, trials.spectra, trials.fit, trials.leftover)

    def _fit(self, pixel: Tensor, spectra: Spectra, model: SourceModel, start: Tensor, steps: int = 25) -> _Trials:
        give_up_cost = self.selection.give_up_cost(pixel, model.count)
        return self._trials(pixel, spectra, minimise(model, spectra, start, _BLEND_TOLERANCE, steps, give_up_cost))

    def _refit(self, trials: _Trials, rows: Tensor, model: SourceModel, start: Tensor, steps: int = 25) -> _Trials:
        spectra = trials.spectra.take(rows)
        return self._fit(trials.pixel[rows], spectra, model, take(start, rows), steps)

    def _try(self, trials: _Trials, trial: refinements.Trial, wanted: Tensor) -> Tensor:
        """Fits a refinement where it is `wanted`. Returns where it was accepted and needs no further component."""
        (model, start, plausible), settled = trial, torch.zeros_like(wanted)
        if not len(rows := self.postponed.rows_now(wanted & plausible, trials.pixel)):
            return settled
        refined = self._refit(trials, rows, model, start, _REFINEMENT_STEPS)
        accepted = self.selection.accept_if_better(refined.pixel, refined.spectra, model, refined.fit)
        unfinished = self._may_need_component(refined)
        settled[rows] = accepted & ~unfinished
        if model.count > 1 and model.index != "own":
            settled[rows] |= self._try(
                refined, refinements.own_indices(self.instrument, model, refined.fit), accepted & unfinished
            )
        return settled

    def _refine(self, trials: _Trials, model: SourceModel, wanted: Tensor) -> Tensor:
        """Other forms of these screens. Returns where one of them leaves nothing to explain."""
        bright, settled = self.snr[trials.pixel] > refinements.PROFILE_SNR, torch.zeros_like(wanted)
        widths = refinements.width_chi2(trials.spectra, trials.fit)
        poor = misfit(trials.spectra, trials.fit) > _REFINE_MISFIT_SIGMA
        poor |= trials.leftover.snr.square() > self.instrument.near_threshold
        if model.count == 1:
            widths = torch.where(self.selection.wide, torch.inf, 0)[None]
        else:
            trial = refinements.own_indices(self.instrument, model, trials.fit)
            settled = self._try(trials, trial, wanted & (poor | (widths.amax(0) > WIDTH_CHI2)))
            wanted = wanted & poor
        for trial in refinements.other_profiles(self.instrument, trials.spectra, trials.fit, widths):
            settled |= self._try(trials, trial, wanted & bright)
        return settled

    def _one_more(self, last: _Trials) -> tuple[SourceModel, _Trials]:
        """The better of two fits: from the last fit plus its residual's peak, and from the U-Net's proposals."""
        model, greedy = with_screen_at(self.instrument, last.fit, last.leftover.depth)
        # The network is asked only about blends; a component that stands apart needs no proposal.
        apart = (last.fit.parameters[: model.count - 1] - last.leftover.depth).abs().amin(0) > _RESOLVED
        apart |= self.proposer is None
        start = torch.where(apart, greedy, self._proposed(last, where(~apart), model.count, greedy))
        best = self._fit(last.pixel, last.spectra, model, start)
        unexplained = last.leftover.snr.square() > last.fit.cost - best.fit.cost + _UNEXPLAINED_CHI2
        wide = refinements.width_chi2(best.spectra, best.fit).amax(0) > WIDTH_CHI2
        again = self._may_need_component(best) | torch.where(apart, wide, unexplained)
        if self.proposer is not None and len(rows := self.postponed.rows_now(again, last.pixel)):
            start = torch.where(apart, self._proposed(last, where(apart & again), model.count, greedy), greedy)
            second = self._refit(last, rows, model, start)
            second_better = where(second.fit.cost < best.fit.cost[rows])
            best.put(rows[second_better], second.take(second_better))
        return model, best

    def _proposed(self, trials: _Trials, rows: Tensor, count: int, otherwise: Tensor) -> Tensor:
        """Starting parameters from the U-Net, valid at these `rows` only. It is run once for each pixel."""
        if self.proposer is None or not len(rows):
            return otherwise
        pixel = trials.pixel[rows]
        if len(unseen := pixel[self.proposals.odds[:, pixel].sum(0) == 0]):
            self.proposals.put(unseen, self.proposer(replace(self.thin, binned=None).take(unseen)))
        return self.proposals.take(trials.pixel).start(count, trials.spectra.index_prior[0])

    def run(self, wanted: Tensor) -> Selection:
        """Goes beyond one component where `wanted` (pixel)."""
        selection, instrument = self.selection, self.instrument
        # A fit that the bound has stopped is of a source beyond the range, which no sum within it can describe.
        wanted = wanted & (self.thin.depth.abs() < instrument.limits.depth)
        trials = self._trials(selection.candidates[1].pixels, self.spectra, self.screen)
        self._refine(trials, selection.candidates[1].model, wanted)
        may_be_blend = self._may_need_component(trials) | selection.wide
        wanted = wanted & may_be_blend & (self.spectra.channels >= ENOUGH_CHANNELS)
        for count in range(2, MAX_COMPONENTS + 1):
            if not len(rows := self.postponed.rows_now(wanted, trials.pixel)):
                break
            model, trials = self._one_more(trials.take(rows))
            pixel, bright = trials.pixel, self.snr[trials.pixel] > refinements.PROFILE_SNR
            improving = selection.count[pixel] >= count - 1
            promising = bright & improving & (trials.fit.cost < selection.give_up_cost(pixel, count))
            for trial in refinements.slabs_from_faces(instrument, trials.spectra, trials.fit):
                self._try(trials, trial, promising)
            accepted = selection.accept_if_better(pixel, trials.spectra, model, trials.fit)
            settled = self._refine(trials, model, accepted)
            proposed = self.proposals.odds[count:, pixel].sum(0) > 0.5
            enough_channels = 2 * trials.spectra.channels >= 4 * (count + 1) + 4
            wanted = ((self._may_need_component(trials) & ~settled) | proposed) & improving & enough_channels
        return selection


def _on_all_channels(
    instrument: Instrument, thin: ThinFit, proposer: Proposer | None, leakage_radm2: float, postponed: Postponed | None
) -> tuple[SkyFit, Components]:
    search = _Search(proposer, instrument, thin, thin.spectra, thin.fit, postponed)
    selection = search.run(torch.ones_like(thin.ambiguous))
    return selection.sky(), selection.components(leakage_radm2)


def _on_bins(
    instrument: Instrument,
    thin: ThinFit,
    binned: BinnedFit,
    proposer: Proposer | None,
    leakage_radm2: float,
    postponed: Postponed | None,
) -> tuple[SkyFit, Components, Tensor]:
    """The sky within reach of the peak; and (pixel) whether the channels hold more than the bins could show."""

    def far_peak(spectra: Spectra, fit: Fit, leftover: Peak, pixel: Tensor | slice) -> Tensor:
        # Noise that is understated raises every peak.
        level = ((fit.chi2 - leftover.snr.square()) / (2 * spectra.channels)).clamp_min(1)
        high = leftover.snr.square() > _FAR_THRESHOLD_SHARE * instrument.far_threshold * level
        return high & ((leftover.depth - thin.depth[pixel]).abs() > REACH - 0.5)

    needs_channels = binned.coarse | far_peak(thin.spectra, thin.fit, thin.leftover, slice(None))
    selection = _Search(proposer, instrument, thin, binned.spectra, binned.fit, postponed).run(~needs_channels)
    sky, components = selection.sky(), selection.components(leakage_radm2)
    chi2, dof = stated_goodness(thin.spectra, thin.fit)
    chi2, cost = chi2.clone(), thin.fit.cost.clone()
    for model, pixel, fit in selection.winners():
        spectra = thin.spectra.take(pixel)
        fit = on_channels(model, spectra, fit)
        (chi2[pixel], dof[pixel]), cost[pixel] = stated_goodness(spectra, fit), fit.cost
        beyond = (fit.parameters[: model.count] - thin.depth[pixel]).abs().amax(0) > REACH
        needs_channels[pixel] |= beyond | far_peak(spectra, fit, instrument.peak(spectra, fit.residual), pixel)
    components = replace(components, chi2=chi2 / dof, misfit=torch.maximum(components.misfit, misfit_sigma(chi2, dof)))
    return replace(sky, cost=cost, excess=shown_excess(chi2, dof)), components, needs_channels


def search_sky(
    instrument: Instrument,
    thin: ThinFit,
    proposer: Proposer | None = None,
    leakage_radm2: float = 0.0,
    postponed: Postponed | None = None,
) -> tuple[SkyFit, Components]:
    """Finds the best sky model of each spectrum.

    Args:
        instrument: The band and the search range.
        thin: The thin fit from which the search starts.
        proposer: It gives starting points for blends. Without one, components are added at the residual's peaks.
        leakage_radm2: Components this near to the instrumental RM are taken as leakage.
        postponed: If given, the search may leave spectra unfinished. It marks them here.

    Returns:
        The models as fitted, and their components as physical values.
    """
    if thin.binned is None:
        return _on_all_channels(instrument, thin, proposer, leakage_radm2, postponed)
    sky, components, needs_channels = _on_bins(instrument, thin, thin.binned, proposer, leakage_radm2, postponed)
    all_rows = postponed.rows_now(needs_channels) if postponed else where(needs_channels)
    # A search on all channels takes several times the memory that the batch was sized for.
    size = max(_LEAST_BATCH, len(needs_channels) // 5)
    for rows in all_rows.split(size) if len(all_rows) else ():
        full_sky, full_components = _on_all_channels(instrument, thin.take(rows), proposer, leakage_radm2, None)
        sky.put(rows, full_sky)
        components.put(rows, full_components)
    return sky, components
