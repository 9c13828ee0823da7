"""The first look at a detected spectrum, shared by both networks: its best thin component and what that leaves."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..band import Band
from ..batched import PerPixel, power, take, times, times_i, where
from ..models.source_model import Model
from ..response import Response
from ..search import DepthSearch, Peak
from ..spectra import TYPICAL_INDEX_SPREAD, Spectra
from .least_squares import Fit, minimise

WINDOW_CELLS = 40
CELLS_PER_RESOLUTION = 5
RIPPLE_FLOOR = 0.012  # structure below this share of the polarised signal may be calibration error
_CHANNELS_TO_JUDGE_NOISE = 32
_MAX_OUTER_LIMIT = 3000.0
_AMBIGUOUS_CHI2 = 4.0


class Instrument:
    """A band and a search range on one device, with the matrices that every batch needs."""

    def __init__(self, band: Band, phi_max_radm2: float, device: torch.device) -> None:
        self.band, self.phi_max_radm2, self.device = band, phi_max_radm2, device
        self.response = Response(band, device)
        self.limit = phi_max_radm2 / band.resolution_radm2
        self.search = DepthSearch(self.response, self.limit)
        # A peak on the edge may settle a little beyond it; it is then flagged.
        self.depth_limit = self.limit + 1
        self.cells = (torch.arange(WINDOW_CELLS, device=device) - WINDOW_CELLS // 2) / CELLS_PER_RESOLUTION
        phase = 2 * self.response.offset * self.cells
        waves = torch.stack([phase.cos(), phase.sin()])
        self._window = torch.stack([waves, times_i(waves)], -1).flatten(0, 1).flatten(1)

    @cached_property
    def outer_search(self) -> DepthSearch:
        """As far out as the channels still pass a signal, to tell a source in the range from a sidelobe."""
        reach = max(2 * self.limit, 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2)
        return DepthSearch(self.response, max(self.limit, min(reach, _MAX_OUTER_LIMIT)))

    def coarsening(self, spectra: Spectra) -> Tensor:
        """Each pixel's own resolution, over that of the band."""
        share, offset = spectra.weight.square() / spectra.weight.square().sum(0), self.response.offset
        spread = (share * (offset - (share * offset).sum(0)).square()).sum(0).sqrt()
        return self.band.lambda_sq_spread_m2 * self.band.resolution_radm2 / spread

    def window(self, spectrum: Tensor) -> Tensor:
        """The Faraday spectrum near depth 0, as (pixel, cell, 2)."""
        return (spectrum.flatten(0, 1).T @ self._window).unflatten(1, (WINDOW_CELLS, 2))


@dataclass(frozen=True)
class Brightest(PerPixel):
    spectra: Spectra
    thin: Fit
    leftover: Peak  # the highest peak of the residual, anywhere in the range
    noise_excess: Tensor  # how many times the stated noise the channels scatter, where that is clearly above 1
    ambiguous: Tensor  # whether a distant depth fits almost as well

    @cached_property
    def snr(self) -> Tensor:
        return power(self.spectra.data - self.thin.residual).sqrt().clamp_min(1e-3)

    def windows(self, instrument: Instrument) -> tuple[Tensor, Tensor, Tensor]:
        """The dirty spectrum, the residual and the RMSF, centred on the component and turned to make it real."""
        weight = self.spectra.weight
        amplitude = self.thin.amplitude[0]
        phase = torch.addcmul(
            amplitude[1].atan2(amplitude[0]), instrument.response.offset, self.thin.parameters[0], value=2
        )
        real, imag = weight * phase.cos(), -weight * phase.sin()
        dirty, residual = (
            instrument.window(times(part, real, imag)) for part in (self.spectra.data, self.thin.residual)
        )
        return dirty, residual, instrument.window(torch.stack([weight.square(), torch.zeros_like(weight)]))

    def context(self, instrument: Instrument) -> list[Tensor]:
        """Numbers of order 1 that tell a network which regime it is in."""
        response = instrument.response
        depth, index = self.thin.parameters
        mean, spread = self.spectra.index_prior
        return [
            ((index - mean) / 2).asinh(),
            (spread / TYPICAL_INDEX_SPREAD).sqrt(),
            (self.spectra.channels.clamp(1, 256) / 40).log(),
            torch.full_like(depth, response.reference / 4).log(),
            torch.full_like(depth, 5 * response.smearing),
            (2 * response.smearing * depth).asinh(),
            ((self.leftover.depth - depth) / 4).clamp(-2, 2),
        ]


def _noise_excess(spectra: Spectra, residual: Tensor) -> Tensor:
    """Faraday structure varies slowly from one narrow channel to the next, so steps between them show the noise."""
    if spectra.weight.shape[0] < _CHANNELS_TO_JUDGE_NOISE:
        return torch.ones_like(spectra.noise)
    both = (spectra.weight[1:] * spectra.weight[:-1]).sign()
    pairs = both.sum(0).clamp_min(1)
    variance = power(residual.diff(dim=1) * both) / (4 * pairs)
    clear = (variance > 1 + 3 * (1.5 / pairs).sqrt()) & (pairs >= _CHANNELS_TO_JUDGE_NOISE - 1)
    return torch.where(clear, variance.sqrt(), 1.0)


def fit_brightest(instrument: Instrument, spectra: Spectra) -> Brightest:
    model = Model(instrument.response, instrument.depth_limit)
    peak, rival = instrument.search.peak_and_rival(spectra.data, spectra.weight)
    thin = minimise(model, spectra, torch.stack([peak.depth, spectra.index_prior[0]]))
    ambiguous = torch.zeros_like(peak.snr, dtype=torch.bool)

    # The templates have one index and a coarse step, so a close runner-up may yet fit better.
    close = where(rival.snr.square() > 0.8 * peak.snr.square() - _AMBIGUOUS_CHI2)
    if len(close):
        first, subset = thin.take(close), spectra.take(close)
        second = minimise(model, subset, torch.stack([take(rival.depth, close), subset.index_prior[0]]))
        apart = (second.parameters[0] - first.parameters[0]).abs() > 0.5
        ambiguous[close] = apart & ((second.cost - first.cost).abs() < _AMBIGUOUS_CHI2)
        wins = where(apart & (second.cost < first.cost))
        thin.put(close[wins], second.take(wins))

    leftover = instrument.search.peak(thin.residual, spectra.weight)
    return Brightest(spectra, thin, leftover, _noise_excess(spectra, thin.residual), ambiguous)


def misfit_sigma(chi2: Tensor, freedom: Tensor) -> Tensor:
    """Chi^2 as a Gaussian deviate (Wilson and Hilferty)."""
    freedom = freedom.clamp_min(1)
    spread = 2 / (9 * freedom)
    return ((chi2 / freedom) ** (1 / 3) - 1 + spread) / spread.sqrt()


def beyond_range(instrument: Instrument, brightest: Brightest) -> Tensor:
    """Whether the peak lies outside the search range, or is a sidelobe of something that does."""
    spectra = brightest.spectra
    outside = brightest.thin.parameters[0].abs() > instrument.limit
    # With many channels the outer search is dear, but sidelobes are low, so their source leaves a plain misfit.
    telling_misfit = 1.5 if len(instrument.band) < 100 else 3.3
    suspects = where(misfit_sigma(brightest.thin.chi2, 2 * spectra.channels - 4) > telling_misfit)
    if len(suspects):
        peak = instrument.outer_search.peak(take(spectra.data, suspects), take(spectra.weight, suspects))
        brighter = peak.snr.square() > brightest.snr[suspects].square() + _AMBIGUOUS_CHI2
        outside[suspects] |= brighter & (peak.depth.abs() > instrument.limit)
    return outside
