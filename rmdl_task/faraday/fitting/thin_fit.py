"""The best thin component of each detected spectrum, and its residual. The sky search and both networks start here."""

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
# A choice: a second peak with this share of the first one's power is fitted too. A template with the wrong index or
# depth loses less than the remainder.
_SECOND_PEAK_SHARE = 0.8
# The misfit from which depths beyond the range are searched. With few channels a sidelobe can fit almost well, so
# 7% of right fits are searched. With many, the search is slow but sidelobes are low, and 0.05% is enough.
_OUTER_MISFIT_SIGMA_FEW, _OUTER_MISFIT_SIGMA_MANY, _MANY_CHANNELS = 1.5, 3.3, 100
# A thin fit to a sidelobe leaves at least this share of its own power in the residual, even if the sidelobe is 85% of
# the true peak.
_SIDELOBE_RESIDUAL_POWER = 0.4


@dataclass(frozen=True)
class BinnedFit(PerPixel):
    spectra: Spectra
    fit: Fit
    coarse: Tensor  # whether these bins cannot stand in for the channels


@dataclass(frozen=True)
class ThinFit(PerPixel):
    """One thin component, with a free spectral index, fitted to each of some spectra."""

    spectra: Spectra  # allowing for the band's covariance, and for any instrument terms
    fit: Fit
    binned: BinnedFit | None  # the same, on a band of many channels
    peak_snr: Tensor  # of the search
    snr: Tensor  # of the fit
    leftover: Peak  # the highest peak of the residual, anywhere in the range
    ambiguous: Tensor  # whether a distant depth fits almost as well

    @property
    def depth(self) -> Tensor:
        """(pixel): the Faraday depth, in resolutions."""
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
    """Searches the whole range for the best thin component of each spectrum, and fits it with a free index.

    Args:
        instrument: The band and the search range.
        spectra: The whitened data, with any instrument terms integrated out.

    Returns:
        The fit, its S/N, the highest peak of its residual, and whether a distant depth fits almost as well.
    """
    spectra = spectra.with_artefact()
    peak, second_peak = instrument.search.two_highest_peaks(spectra.data, spectra.weight, spectra.common)
    spectra = spectra.at_depth(peak.depth)
    fit, binned = _fit_near(instrument, spectra, peak.depth)
    ambiguous = torch.zeros_like(peak.snr, dtype=torch.bool)

    # The templates have one index and a coarse step, so a close runner-up may yet fit better.
    close = where(second_peak.snr.square() > _SECOND_PEAK_SHARE * peak.snr.square() - AMBIGUOUS_CHI2)
    if len(close):
        first = fit.take(close)
        second, second_binned = _fit_near(instrument, spectra.take(close), second_peak.depth[close])
        apart = (second.parameters[0] - first.parameters[0]).abs() > 0.5
        ambiguous[close] = apart & ((second.cost - first.cost).abs() < AMBIGUOUS_CHI2)
        second_better = where(apart & (second.cost < first.cost))
        fit.put(close[second_better], second.take(second_better))
        if binned and second_binned:
            binned.put(close[second_better], second_binned.take(second_better))

    snr_sq = in_blocks(lambda data, left: power(data - left), spectra.weight, spectra.data, fit.residual)
    leftover = instrument.peak(spectra, fit.residual)
    return ThinFit(spectra, fit, binned, peak.snr, snr_sq.sqrt().clamp_min(1e-3), leftover, ambiguous)


def beyond_range(instrument: Instrument, first: ThinFit) -> Tensor:
    """Finds the peaks that lie outside the search range, or are sidelobes of a source that does.

    Args:
        instrument: The band and the search range.
        first: The thin fit of each spectrum.

    Returns:
        A mask (pixel).
    """
    spectra = first.spectra
    outside = first.depth.abs() > instrument.max_depth
    least_misfit_sigma = _OUTER_MISFIT_SIGMA_FEW if len(instrument.band) < _MANY_CHANNELS else _OUTER_MISFIT_SIGMA_MANY
    chi2, dof = stated_goodness(spectra, first.fit)
    poor = misfit_sigma(chi2, dof) > least_misfit_sigma
    if len(instrument.band) >= _MANY_CHANNELS:
        poor &= first.fit.chi2 * (1 - dof / chi2) > _SIDELOBE_RESIDUAL_POWER * first.snr.square()
    suspects = where(poor)
    if len(suspects):
        part = spectra.take(suspects)
        peak = instrument.peak(part, part.data, outer=True)
        brighter = peak.snr.square() > first.snr[suspects].square() + AMBIGUOUS_CHI2
        outside[suspects] |= brighter & (peak.depth.abs() > instrument.max_depth)
    return outside
