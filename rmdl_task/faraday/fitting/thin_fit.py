"""The first look at a detected spectrum, shared by both networks: its best thin component and what that leaves."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..batched import PerPixel, power, take, where
from ..models import THIN
from ..search import Peak
from ..spectra import Spectra
from .instrument import Instrument
from .least_squares import Fit, minimise
from .scores import degrees_of_freedom, misfit_sigma

_CHANNELS_TO_JUDGE_NOISE = 32  # with fewer, real structure shows in the steps between channels
_AMBIGUOUS_CHI2 = 4.0  # 2 sigma
_RIVAL_SHARE = 0.8  # of the peak's power: a template with the wrong index or depth loses less than the rest
# The misfit from which depths beyond the range are searched. With few channels a sidelobe can fit almost well, so
# 7% of right fits are searched. With many, the search is dear but sidelobes are low, and 0.05% is enough.
_OUTER_MISFIT_SIGMA_FEW, _OUTER_MISFIT_SIGMA_MANY, _MANY_CHANNELS = 1.5, 3.3, 100


@dataclass(frozen=True)
class ThinFit(PerPixel):
    spectra: Spectra
    fit: Fit
    leftover: Peak  # the highest peak of the residual, anywhere in the range
    noise_excess: Tensor  # how many times the stated noise the channels scatter, where that is clearly above 1
    ambiguous: Tensor  # whether a distant depth fits almost as well

    @cached_property
    def snr(self) -> Tensor:
        return power(self.spectra.data - self.fit.residual).sqrt().clamp_min(1e-3)

    @property
    def depth(self) -> Tensor:
        return self.fit.parameters[0]


def _noise_excess(spectra: Spectra, residual: Tensor) -> Tensor:
    """Faraday structure varies slowly from one narrow channel to the next, so steps between them show the noise."""
    if spectra.weight.shape[0] < _CHANNELS_TO_JUDGE_NOISE:
        return torch.ones_like(spectra.noise)
    both = (spectra.weight[1:] * spectra.weight[:-1]).sign()
    pairs = both.sum(0).clamp_min(1)
    variance = power(residual.diff(dim=1) * both) / (4 * pairs)
    # The variance of that estimate is 1.5 / pairs, because neighbouring steps share a channel.
    clear = (variance > 1 + 3 * (1.5 / pairs).sqrt()) & (pairs >= _CHANNELS_TO_JUDGE_NOISE - 1)
    return torch.where(clear, variance.sqrt(), 1.0)


def fit_thin(instrument: Instrument, spectra: Spectra) -> ThinFit:
    """The best thin component of each spectrum, anywhere in the instrument's range, with a free spectral index."""
    model = instrument.model(THIN)
    peak, rival = instrument.search.peak_and_rival(spectra.data, spectra.weight)
    fit = minimise(model, spectra, torch.stack([peak.depth, spectra.index_prior[0]]))
    ambiguous = torch.zeros_like(peak.snr, dtype=torch.bool)

    # The templates have one index and a coarse step, so a close runner-up may yet fit better.
    close = where(rival.snr.square() > _RIVAL_SHARE * peak.snr.square() - _AMBIGUOUS_CHI2)
    if len(close):
        first, subset = fit.take(close), spectra.take(close)
        second = minimise(model, subset, torch.stack([take(rival.depth, close), subset.index_prior[0]]))
        apart = (second.parameters[0] - first.parameters[0]).abs() > 0.5
        ambiguous[close] = apart & ((second.cost - first.cost).abs() < _AMBIGUOUS_CHI2)
        wins = where(apart & (second.cost < first.cost))
        fit.put(close[wins], second.take(wins))

    leftover = instrument.search.peak(fit.residual, spectra.weight)
    return ThinFit(spectra, fit, leftover, _noise_excess(spectra, fit.residual), ambiguous)


def beyond_range(instrument: Instrument, first: ThinFit) -> Tensor:
    """Whether each peak lies outside the search range, or is a sidelobe of something that does."""
    spectra = first.spectra
    outside = first.depth.abs() > instrument.max_depth
    telling = _OUTER_MISFIT_SIGMA_FEW if len(instrument.band) < _MANY_CHANNELS else _OUTER_MISFIT_SIGMA_MANY
    suspects = where(misfit_sigma(first.fit.chi2, degrees_of_freedom(spectra, first.fit)) > telling)
    if len(suspects):
        peak = instrument.outer_search.peak(take(spectra.data, suspects), take(spectra.weight, suspects))
        brighter = peak.snr.square() > first.snr[suspects].square() + _AMBIGUOUS_CHI2
        outside[suspects] |= brighter & (peak.depth.abs() > instrument.max_depth)
    return outside
