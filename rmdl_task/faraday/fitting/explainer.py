"""The selection loop, in which a spectrum's sky and its instrument terms are found together.

The sky is fitted. Where that fit is poor, or hints at an instrument term, the terms compete with its components. The
sky is fitted again with the winners integrated out, and so on until nothing changes. Clean spectra leave after the
first fit. Gross faults such as spikes would make a search for blends slow and wild, so the loop first runs with one
thin component as the sky, and then takes only what is beyond doubt.
"""

from collections.abc import Callable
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
from .clues import gather_clues
from .competition import Choice, Rivals, choose_terms
from .explanation import Explanation, Hypothesis, gain
from .instrument import Instrument
from .measure import measure
from .proposals import Proposer
from .scores import channel_scatter
from .sky_fit import SkyFit
from .sky_search import search_sky
from .thin_fit import fit_thin

Found = TypeVar("Found", bound=Hypothesis)
_ROUNDS = 4  # each can uncover faults that brighter ones hid; few spectra need more than two
_BEYOND_DOUBT_CHI2 = 100.0  # 10 sigma: a term that gains so much is no edge of a blend's pattern
_STALE_SNR = 2.0  # by which a change in the sky may move a term that is at the rms of its prior
_SAME_SCATTER = 0.2  # in the log of the variance: errors then change by under 10%


def _entrants(whole_sky: bool) -> list[InstrumentTerm]:
    """A term that a source can imitate has to compete with the best sky, and not with one thin component."""
    return [term for term in INSTRUMENT_TERMS.values() if whole_sky or not term.imitated_by_sky]


@dataclass(frozen=True)
class Explainer:
    instrument: Instrument
    proposer: Proposer | None = None  # without one, blends are fitted greedily
    leakage_radm2: float = 0.0  # components within this of RM 0 are leakage
    needs_components: bool = True  # if not, a blend is searched only where it may hide an instrument term

    def _with_thin_sky(self, pixel: Tensor, spectra: Spectra, choice: Choice | None) -> Hypothesis:
        thin = fit_thin(self.instrument, spectra)
        return Hypothesis(pixel, choice, thin, SkyFit.of(self.instrument.model(THIN), thin.spectra, thin.fit))

    def _with_whole_sky(self, first: Hypothesis) -> Explanation:
        found = search_sky(self.instrument, first.thin, self.proposer, self.leakage_radm2)
        return Explanation(first.pixel, first.choice, first.thin, *found)

    def _searched_at(self, first: Hypothesis, rows: Tensor) -> Explanation:
        """The same at these `rows`. The others stay thin."""
        fitted = first.thin.binned or first.thin
        components = measure(self.instrument.model(THIN), fitted.spectra, fitted.fit)
        if len(rows):
            searched = self._with_whole_sky(first.take(rows))
            first.sky.put(rows, searched.sky)
            components.put(rows, searched.components)
        return Explanation(first.pixel, first.choice, first.thin, first.sky, components)

    @staticmethod
    def _suspected(found: Hypothesis, terms: list[InstrumentTerm]) -> Tensor:
        """(pixel): whether the thin fit's residual, or a component of the sky, hints at any of these terms."""
        thin = found.thin

        def in_residual(spectra: Spectra, residual: Tensor) -> Tensor:
            hinted = torch.zeros_like(spectra.noise, dtype=torch.bool)
            for term in terms:
                hinted |= term.suspected(spectra, residual)
            return hinted

        spectra, residual = thin.spectra, thin.fit.residual
        residual = residual if spectra.inflation is None else residual * spectra.inflation.sqrt()
        hinted = in_residual(spectra, residual)
        # What a thin fit leaves of a blend is in all channels, and counts as noise here, which can only clear a pixel.
        if len(rows := where(hinted & (thin.fit.chi2 > 4 * spectra.channels))):
            some, poor = spectra.take(rows), take(residual, rows)
            hinted[rows] = in_residual(some, poor * typical_variance(channel_power(poor), some.weight != 0).rsqrt())
        # Once a blend is fitted, its components say better than the thin fit's residual where the other peaks lie.
        single = found.sky.count < 2
        for term in terms:
            hinted |= single & term.could_make(spectra, thin.leftover, Peak(thin.depth, thin.snr))
        return hinted | found.could_be_made_by(terms).any(0) if (found.sky.count > 1).any() else hinted

    def _unsettled(self, found: Hypothesis) -> Tensor:
        """(pixel): whether it fits poorly, or any term is suspected."""
        return (found.sky.excess > 1) | self._suspected(found, _entrants(True))

    def _may_hide_term(self, first: Hypothesis) -> Tensor:
        """(pixel): the same for a thin fit, whose misfit counts only where it is scatter and not a blend."""
        spectra, hinted = first.thin.spectra, self._suspected(first, _entrants(True))
        rows = where(first.sky.excess > 1)
        residual = take(first.thin.fit.residual, rows) * spectra.noise_factor[rows]
        hinted[rows] |= channel_scatter(spectra.response.covariance, residual, take(spectra.weight, rows) != 0) > 1
        return hinted

    def _choose(self, last: Hypothesis, choice: Choice, whole_sky: bool) -> Choice:
        """The terms that compete best with the sky of `last`, which was fitted with those of `choice`."""
        parts = last.sky.signals(self.instrument, choice.plain)
        # Components that are yet to be fitted would pass for scatter.
        poor = where(((last.sky.excess > 1) | (choice.scatter > 1)) & whole_sky)
        clues, count = gather_clues(choice, parts.sum(0), last.thin, poor), len(parts)
        threshold, scale = last.component_thresholds(self.instrument)[:count], 1 / clues.spectra.noise_factor
        rivals = Rivals(parts * scale, last.sky.parameters[:count], last.sky.variance[:count], threshold > 0, threshold)
        return choose_terms(_entrants(whole_sky), choice.plain, clues, rivals)

    def _loop(
        self, first: Found, rows: Tensor, plain: Spectra, fit_sky: Callable[[Hypothesis], Found], least_gain: float
    ) -> list[Found]:
        """Improves these `rows` of `first`, as long as other terms gain `least_gain`. The parts cover all of it."""
        parts, terms = [first], INSTRUMENT_TERMS.values()
        for _ in range(_ROUNDS):
            if not len(rows):
                break
            latest = parts[-1]
            last = Hypothesis(latest.pixel, latest.choice, replace(latest.thin, binned=None), latest.sky).take(rows)
            old = last.choice or Choice.none(plain.take(last.pixel))
            new = self._choose(last, old, isinstance(latest, Explanation))
            flipped = new.accepted != old.accepted
            # What is known to be there need gain nothing.
            certain = flipped[[term.is_known for term in terms]].any(0) | (new.barred & flipped.any(0))
            certain |= (new.scatter / old.scatter).log().abs() > _SAME_SCATTER
            stale = new.moved_from(old) > _STALE_SNR
            if not len(tried := where(certain | stale | flipped.any(0) | (new.rejected != old.rejected).any(0))):
                break
            new = new.take(tried)
            trial = fit_sky(self._with_thin_sky(last.pixel[tried], new.applied(), new))
            gains = gain(trial.score(self.instrument), take(last.score(self.instrument), tried))
            if not len(wins := where(certain[tried] | (gains > least_gain))):
                break
            stays = torch.ones_like(latest.thin.ambiguous).index_fill_(0, rows[tried[wins]], False)
            parts[-1:] = latest.take(where(stays)), trial.take(wins)
            # Terms that were chosen beside a sky which has since changed are chosen again.
            rows = where(
                self._unsettled(parts[-1]) | ~last.sky.is_thin[tried[wins]] | (last.sky.excess[tried[wins]] > 1)
            )
        return [part for part in parts if len(part)]

    def first_looks(self, plain: Spectra) -> list[Hypothesis]:
        """Parts that cover the whitened spectra `plain`: one thin source each, and the terms that are beyond doubt."""
        first = self._with_thin_sky(torch.arange(len(plain), device=plain.noise.device), plain, None)
        rows = where((first.sky.excess > 1) & (first.thin.fit.chi2 > _BEYOND_DOUBT_CHI2))
        if len(rows):
            rows = rows[
                self._suspected(replace(first, thin=replace(first.thin, binned=None)).take(rows), _entrants(False))
            ]
        return self._loop(first, rows, plain, lambda thin: thin, _BEYOND_DOUBT_CHI2)

    def _beside_window(self, part: Explanation, plain: Spectra) -> list[Explanation]:
        """Components in the leakage window keep their rows, but are integrated out for the stages that follow."""
        within = part.components.leakage == 1
        beside = within.any(0) & ~within[0]
        if not len(rows := where(beside)):
            return [part]
        some, instrument = part.take(rows), self.instrument
        choice = some.choice or Choice.none(plain.take(some.pixel))
        parts = some.sky.signals(instrument, choice.plain)
        depth = some.sky.parameters[: len(parts)] - instrument.response.instrumental_depth
        inside = depth.abs() * instrument.band.resolution_radm2 < self.leakage_radm2
        parts = parts * (inside * choice.scatter.rsqrt())[:, None, None]
        columns = torch.cat(
            Rivals(parts, depth, some.sky.variance[: len(parts)], inside, depth).columns(instrument.response.offset)
        )
        names = (*choice.names, *["window"] * len(columns))
        choice = replace(choice, columns=torch.cat([choice.columns, columns]), names=names)
        some = replace(some, thin=fit_thin(instrument, choice.applied()), choice=choice)
        return [piece for piece in (part.take(where(~beside)), some) if len(piece)]

    def __call__(self, plain: Spectra) -> list[Explanation]:
        """Parts that cover the whitened spectra `plain` once."""
        parts = []
        for first in self.first_looks(plain):
            if self.needs_components or first.choice is not None:
                found = self._with_whole_sky(first)
                rows = where(self._unsettled(found) | (first.choice is not None))
            else:
                found = self._searched_at(first, rows := where(self._may_hide_term(first)))
            parts += self._loop(found, rows, plain, self._with_whole_sky, 0.0)
        return [piece for part in parts for piece in self._beside_window(part, plain)] if self.leakage_radm2 else parts
