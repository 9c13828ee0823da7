"""The selection loop, in which a spectrum's sky and its instrument terms are found together.

The sky is fitted first. Where that fit is poor, or an instrument term is suspected, `competition.py` chooses among the
terms and the sky's components. The sky is then fitted again with the accepted terms integrated out, and so on until
nothing changes. Clean spectra leave the loop after the first fit.

Gross faults such as spikes would make a search for blends slow and unreliable. So the loop first runs with one thin
component as the sky, and at that stage accepts only terms that are significant at 10 sigma.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ..batched import channel_power, take, where
from ..noise.outliers import typical_variance
from ..search import Peak
from ..spectra import Spectra
from ..terms import INSTRUMENT_TERMS, THIN
from ..terms.instrumental import InstrumentTerm
from .competition import LinearisedSky, TermChoice, choose_terms
from .current_fit import current_fit
from .explanation import Explanation, Hypothesis, gain
from .instrument import Instrument
from .measure import measure
from .postponed import Postponed
from .proposals import Proposer
from .scores import MISFIT_SIGMA, channel_scatter, misfit
from .sky_fit import SkyFit
from .sky_search import search_sky
from .thin_fit import fit_thin

Fitted = TypeVar("Fitted", bound=Hypothesis)
_ROUNDS = 4  # a choice: each can uncover faults that brighter ones hid; few spectra need more than two
_GROSS_FAULT_CHI2 = 100.0  # a choice of 10 sigma: a term that gains so much is not merely fitting part of a blend
# A choice: the sky is fitted again if its change moves a term, at the rms of its prior, by so many sigma.
_REFIT_SNR = 2.0
_SAME_SCATTER = 0.2  # a choice, in the log of the variance: errors then change by under 10%


def _candidate_terms(whole_sky: bool) -> list[InstrumentTerm]:
    """The terms to try. One that a source can imitate is tried only against the whole sky, not one thin component."""
    return [term for term in INSTRUMENT_TERMS.values() if whole_sky or not term.imitated_by_sky]


@dataclass(frozen=True)
class Explainer:
    """Fits the sky and the instrument terms of spectra on one band. Call it on whitened `Spectra`."""

    instrument: Instrument
    proposer: Proposer | None = None  # without one, blends are fitted greedily
    leakage_radm2: float = 0.0  # components within this of RM 0 are leakage
    needs_components: bool = True  # if not, a blend is searched only where it may hide an instrument term
    most_in_selection: int = 2**14  # spectra at once; each takes over ten times the memory of a clean fit

    def _with_thin_sky(self, pixel: Tensor, spectra: Spectra, choice: TermChoice | None) -> Hypothesis:
        thin = fit_thin(self.instrument, spectra)
        return Hypothesis(pixel, choice, thin, SkyFit.of(self.instrument.model(THIN), thin.spectra, thin.fit))

    def _with_whole_sky(self, first: Hypothesis, postponed: Postponed | None = None) -> Explanation:
        sky_and_components = search_sky(self.instrument, first.thin, self.proposer, self.leakage_radm2, postponed)
        return Explanation(first.pixel, first.choice, replace(first.thin, binned=None), *sky_and_components)

    def _searched_at(self, first: Hypothesis, rows: Tensor) -> Explanation:
        """Searches for the whole sky at these `rows` only. The other spectra keep their thin component."""
        fitted = first.thin.binned or first.thin
        components = measure(self.instrument.model(THIN), fitted.spectra, fitted.fit)
        if len(rows):
            searched = self._with_whole_sky(first.take(rows))
            first.sky.put(rows, searched.sky)
            components.put(rows, searched.components)
        return Explanation(first.pixel, first.choice, replace(first.thin, binned=None), first.sky, components)

    @staticmethod
    def _suspected(hypothesis: Hypothesis, terms: list[InstrumentTerm]) -> Tensor:
        """(pixel): whether the thin fit's residual, or a component of the sky, hints at any of these terms."""
        thin = hypothesis.thin

        def in_residual(spectra: Spectra, residual: Tensor) -> Tensor:
            suspect = torch.zeros_like(spectra.noise, dtype=torch.bool)
            for term in terms:
                suspect |= term.suspected(spectra, residual)
            return suspect

        spectra, residual = thin.spectra, thin.fit.residual
        residual = residual if spectra.inflation is None else residual * spectra.inflation.sqrt()
        suspect = in_residual(spectra, residual)
        # A blend leaves a residual in all channels. Test again with that as noise, which can only clear a pixel.
        if len(rows := where(suspect & (misfit(spectra, thin.fit) > MISFIT_SIGMA))):
            blends, blend_residual = spectra.take(rows), take(residual, rows)
            variance = typical_variance(channel_power(blend_residual), blends.weight != 0)
            suspect[rows] = in_residual(blends, blend_residual * variance.rsqrt())
        # Once a blend is fitted, its components say better than the thin fit's residual where the other peaks lie.
        single = hypothesis.sky.count < 2
        for term in terms:
            suspect |= single & term.could_make(spectra, thin.leftover, Peak(thin.depth, thin.snr))
        if (hypothesis.sky.count > 1).any():
            suspect |= hypothesis.could_be_made_by(terms).any(0)
        return suspect

    def _needs_selection(self, hypothesis: Hypothesis) -> Tensor:
        """(pixel): whether it fits poorly, or any term is suspected."""
        return (hypothesis.sky.excess > 1) | self._suspected(hypothesis, _candidate_terms(whole_sky=True))

    def _may_hide_term(self, first: Hypothesis) -> Tensor:
        """(pixel): `_needs_selection` for a thin fit, whose misfit counts only if it is scatter and not a blend."""
        spectra, suspect = first.thin.spectra, self._suspected(first, _candidate_terms(whole_sky=True))
        rows = where(first.sky.excess > 1)
        residual = take(first.thin.fit.residual, rows) * spectra.noise_factor[rows]
        suspect[rows] |= channel_scatter(spectra.response.covariance, residual, take(spectra.weight, rows) != 0) > 1
        return suspect

    def _choose(self, last: Hypothesis, choice: TermChoice, whole_sky: bool) -> TermChoice:
        """Chooses the terms afresh, beside the sky of `last`, which was fitted with those of `choice`."""
        parts = last.sky.signals(self.instrument, choice.plain)
        # Components that are yet to be fitted would pass for scatter.
        poor = where(((last.sky.excess > 1) | (choice.scatter > 1)) & whole_sky)
        current, count = current_fit(choice, parts.sum(0), last.thin, poor), len(parts)
        threshold, scale = last.component_thresholds(self.instrument)[:count], 1 / current.spectra.noise_factor
        depth, variance = last.sky.parameters[:count], last.sky.variance[:count]
        linearised = LinearisedSky(parts * scale, depth, variance, threshold > 0, threshold)
        return choose_terms(_candidate_terms(whole_sky), choice.plain, current, linearised)

    def _revised(
        self, latest: Fitted, rows: Tensor, plain: Spectra, fit_sky: Callable[[Hypothesis], Fitted], least_gain: float
    ) -> tuple[Tensor, Fitted, Tensor] | None:
        """One round at these `rows`: it chooses the terms afresh, and fits the sky again where they have changed.

        Returns:
            The rows whose chi^2 fell by `least_gain`, their new fit, and the rows of that fit that need another round.
            None if there are no such rows.
        """
        last = Hypothesis(latest.pixel, latest.choice, replace(latest.thin, binned=None), latest.sky).take(rows)
        old = last.choice or TermChoice.none(plain.take(last.pixel))
        new = self._choose(last, old, isinstance(latest, Explanation))
        changed = new.accepted != old.accepted
        # A term that is known to be there, or a new noise level, is taken whether or not chi^2 falls.
        forced = changed[[term.is_known for term in INSTRUMENT_TERMS.values()]].any(0)
        forced |= (new.taken_for_source & changed.any(0)) | ((new.scatter / old.scatter).log().abs() > _SAME_SCATTER)
        columns_moved = new.moved_from(old) > _REFIT_SNR
        other_terms = changed.any(0) | (new.rejected != old.rejected).any(0)
        if not len(tried := where(forced | columns_moved | other_terms)):
            return None
        new = new.take(tried)
        trial = fit_sky(self._with_thin_sky(last.pixel[tried], new.applied(), new))
        gains = gain(trial.score(self.instrument), take(last.score(self.instrument), tried))
        if not len(improved := where(forced[tried] | (gains > least_gain))):
            return None
        trial, tried = trial.take(improved), tried[improved]
        # Terms that were chosen beside a sky which has since changed are chosen again.
        was_complex = (~last.sky.is_thin | (last.sky.excess > 1))[tried]
        return rows[tried], trial, where(self._needs_selection(trial) | was_complex)

    def _loop(
        self,
        latest: Fitted,
        rows: Tensor,
        plain: Spectra,
        fit_sky: Callable[[Hypothesis], Fitted],
        least_gain: float,
        postponed: Postponed | None = None,
        rounds: int = _ROUNDS,
    ) -> Iterator[Fitted]:
        """Revises the fit at these `rows` until it settles. Yields `latest` in groups, without the `postponed`."""
        settled = ~postponed.mask if postponed else torch.ones_like(latest.thin.ambiguous)
        groups = -(-len(rows) // self.most_in_selection)
        for group in rows.tensor_split(groups) if rounds and groups else ():
            if revision := self._revised(latest, group, plain, fit_sky, least_gain):
                revised_rows, better, unsettled = revision
                settled.index_fill_(0, revised_rows, False)
                yield from self._loop(better, unsettled, plain, fit_sky, least_gain, rounds=rounds - 1)
        if (count := int(settled.sum())) == len(latest):
            yield latest
        elif count:
            latest = latest.compacted(settled)  # if that is a copy, this frees the uncut arrays
            yield latest

    def thin_hypotheses(self, plain: Spectra) -> Iterator[Hypothesis]:
        """Fits one thin source and any gross faults to the whitened spectra `plain`. Yields them in groups."""
        return self._thin_loop(plain.mapped(torch.clone))

    def _thin_loop(self, plain: Spectra, fewest: int = 0) -> Iterator[Hypothesis]:
        first = self._with_thin_sky(torch.arange(len(plain), device=plain.noise.device), plain, None)
        faulty = (first.sky.excess > 1) & (first.thin.fit.chi2 > _GROSS_FAULT_CHI2)
        if len(rows := where(faulty)):
            poor_fits = replace(first, thin=replace(first.thin, binned=None)).take(rows)
            faulty[rows] = self._suspected(poor_fits, _candidate_terms(whole_sky=False))
        postponed = Postponed(len(first), self.instrument.device, fewest)
        return self._loop(first, postponed.rows_now(faulty), plain, lambda thin: thin, _GROSS_FAULT_CHI2, postponed)

    def _beside_window(self, part: Explanation, plain: Spectra) -> list[Explanation]:
        """Components in the leakage window keep their rows, but are integrated out for the stages that follow."""
        within = part.components.leakage == 1
        beside = within.any(0) & ~within[0]
        if not len(rows := where(beside)):
            return [part]
        affected, instrument = part.take(rows), self.instrument
        choice = affected.choice or TermChoice.none(plain.take(affected.pixel))
        parts = affected.sky.signals(instrument, choice.plain)
        depth = affected.sky.parameters[: len(parts)] - instrument.response.instrumental_depth
        inside = depth.abs() * instrument.band.resolution_radm2 < self.leakage_radm2
        parts = parts * (inside * choice.scatter.rsqrt())[:, None, None]
        in_window = LinearisedSky(parts, depth, affected.sky.variance[: len(parts)], inside, depth)
        columns = torch.cat(in_window.columns(instrument.response.offset))
        names = (*choice.names, *["window"] * len(columns))
        choice = replace(choice, columns=torch.cat([choice.columns, columns]), names=names)
        affected = replace(affected, thin=fit_thin(instrument, choice.applied()), choice=choice)
        return [piece for piece in (part.take(where(~beside)), affected) if len(piece)]

    def __call__(self, plain: Spectra) -> Iterator[Explanation]:
        """Fits the whitened spectra `plain`. Yields them in groups, in which each spectrum appears once."""
        return self.in_place(plain.mapped(torch.clone))

    def in_place(self, plain: Spectra, fewest: int = 0) -> Iterator[Explanation]:
        """As a call, but in the memory of `plain`. A spectrum's values may be overwritten once it has been yielded.

        Spectra are left out if they need a step that under `fewest` of them need: see `postponed.py`.
        """
        for first in self._thin_loop(plain, fewest):
            postponed = Postponed(len(first), self.instrument.device, fewest)
            if self.needs_components or first.choice is not None:
                hypothesis = self._with_whole_sky(first, postponed)
                rows = postponed.rows_now(self._needs_selection(hypothesis) | (first.choice is not None))
            else:
                hypothesis = self._searched_at(first, rows := postponed.rows_now(self._may_hide_term(first)))
            for part in self._loop(hypothesis, rows, plain, self._with_whole_sky, 0.0, postponed):
                yield from self._beside_window(part, plain) if self.leakage_radm2 else [part]
