"""The first look at a detected spectrum, shared by both networks: its best thin component and what that leaves."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import PerPixel, in_blocks, power, take, where
from ..binning import too_coarse
from ..noise.outliers import misfit_sigma
from ..search import Peak
from ..spectra import Spectra
from ..terms import THIN
from .instrument import Instrument
from .least_squares import Fit, minimise, on_channels
from .scores import stated_goodness

AMBIGUOUS_CHI2 = 4.0  # 2 sigma
_RIVAL_SHARE = 0.8  # of the peak's power: a template with the wrong index or depth loses less than the rest
# The misfit from which depths beyond the range are searched. With few channels a sidelobe can fit almost well, so
# 7% of right fits are searched. With many, the search is dear but sidelobes are low, and 0.05% is enough.
_OUTER_MISFIT_SIGMA_FEW, _OUTER_MISFIT_SIGMA_MANY, _MANY_CHANNELS = 1.5, 3.3, 100
_BESIDE_SIDELOBE = 0.4  # the power that the fit of a sidelobe leaves, over its own, even if that is 85% of the peak


@dataclass(frozen=True)
class BinnedFit(PerPixel):
    spectra: Spectra
    fit: Fit
    coarse: Tensor  # whether these bins cannot stand in for the channels


@dataclass(frozen=True)
class ThinFit(PerPixel):
    spectra: Spectra  # allowing for the band's covariance, and for any instrument terms
    fit: Fit
    binned: BinnedFit | None  # the same, on a band of many channels
    peak_snr: Tensor  # of the search
    snr: Tensor  # of the fit
    leftover: Peak  # the highest peak of the residual, anywhere in the range
    ambiguous: Tensor  # whether a distant depth fits almost as well

    @property
    def depth(self) -> Tensor:
        return self.fit.parameters[0]


def _fit_near(instrument: Instrument, spectra: Spectra, depth: Tensor) -> tuple[Fit, BinnedFit | None]:
    model, start = instrument.model(THIN), torch.stack([depth, spectra.index_prior[0]])
    if instrument.binning is None:
        return minimise(model, spectra, start), None
    bins = instrument.binning(spectra, depth)
    binned = BinnedFit(bins, minimise(model, bins, start), too_coarse(bins))
    fit = on_channels(model, spectra, binned.fit)
    if len(rows := where(binned.coarse)):
        fit.put(rows, minimise(model, spectra.take(rows), take(start, rows)))
    return fit, binned


def fit_thin(instrument: Instrument, spectra: Spectra) -> ThinFit:
    """The best thin component of each spectrum, anywhere in the instrument's range, with a free spectral index."""
    spectra = spectra.with_artefact()
    peak, rival = instrument.search.peak_and_rival(spectra.data, spectra.weight, spectra.common)
    spectra = spectra.at_depth(peak.depth)
    fit, binned = _fit_near(instrument, spectra, peak.depth)
    ambiguous = torch.zeros_like(peak.snr, dtype=torch.bool)

    # The templates have one index and a coarse step, so a close runner-up may yet fit better.
    close = where(rival.snr.square() > _RIVAL_SHARE * peak.snr.square() - AMBIGUOUS_CHI2)
    if len(close):
        first = fit.take(close)
        second, second_binned = _fit_near(instrument, spectra.take(close), rival.depth[close])
        apart = (second.parameters[0] - first.parameters[0]).abs() > 0.5
        ambiguous[close] = apart & ((second.cost - first.cost).abs() < AMBIGUOUS_CHI2)
        wins = where(apart & (second.cost < first.cost))
        fit.put(close[wins], second.take(wins))
        if binned and second_binned:
            binned.put(close[wins], second_binned.take(wins))

    snr_sq = in_blocks(lambda data, left: power(data - left), spectra.weight, spectra.data, fit.residual)
    leftover = instrument.peak(spectra, fit.residual)
    return ThinFit(spectra, fit, binned, peak.snr, snr_sq.sqrt().clamp_min(1e-3), leftover, ambiguous)


def beyond_range(instrument: Instrument, first: ThinFit) -> Tensor:
    """Whether each peak lies outside the search range, or is a sidelobe of something that does."""
    spectra = first.spectra
    outside = first.depth.abs() > instrument.max_depth
    telling = _OUTER_MISFIT_SIGMA_FEW if len(instrument.band) < _MANY_CHANNELS else _OUTER_MISFIT_SIGMA_MANY
    chi2, dof = stated_goodness(spectra, first.fit)
    poor = misfit_sigma(chi2, dof) > telling
    if len(instrument.band) >= _MANY_CHANNELS:
        poor &= first.fit.chi2 * (1 - dof / chi2) > _BESIDE_SIDELOBE * first.snr.square()
    suspects = where(poor)
    if len(suspects):
        part = spectra.take(suspects)
        peak = instrument.peak(part, part.data, outer=True)
        brighter = peak.snr.square() > first.snr[suspects].square() + AMBIGUOUS_CHI2
        outside[suspects] |= brighter & (peak.depth.abs() > instrument.max_depth)
    return outside
