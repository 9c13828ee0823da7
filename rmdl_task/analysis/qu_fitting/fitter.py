"""QU-fitting of detected spectra: which of them are sampled together, with which priors, and for which models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ...faraday.batched import where
from ...faraday.fitting.explanation import Explanation
from ...faraday.fitting.instrument import Instrument
from ...faraday.sampling.compression import Compressor
from ...faraday.sampling.draws import Draws, Scales
from ...faraday.sampling.free_index import INDEX_KINDS, index_kind
from ...faraday.sampling.likelihood import Likelihood, in_units_of
from ...faraday.sampling.model import QUModel
from ...faraday.sampling.modes import ModeFinder
from ...faraday.sampling.sampler import Effort, Posterior, sample
from ..detection import Detections
from ..results import on_host
from ..setup import Setup

# Without Stokes I the prior on an amplitude ends at this many times the peak's flux, as p0 = 1 does for a source that
# is 5% polarised. A peak counts as S/N 5 at least.
TOP_OVER_PEAK, _LEAST_PEAK_SNR = 20.0, 5.0
# A choice: a sum is not sampled if its chi^2 is so far above that of a smaller model. The Occam factor of its further
# component would lower its evidence more still.
_RULED_OUT_CHI2 = 4.0
_BAND_PARTS = 6  # at which an envelope is evaluated to find the depth of what survives
# The peak memory for one spectrum: for each unknown of the largest model, for each channel, and for each depth.
_UNKNOWN_BYTES, _CHANNEL_BYTES, _DEPTH_BYTES = 8000, 600, 100


@dataclass(frozen=True)
class ModelFit:
    """One model, sampled on some spectra of a group."""

    model: QUModel
    rows: Tensor  # the spectra of its group that were sampled; the others rule it out
    posterior: Posterior
    draws: Draws


@dataclass(frozen=True)
class Batching:
    """What spectra must share to be sampled together."""

    bins: int | None  # see `Compressor`
    has_stokes_i: bool
    index: str  # as in `SourceModel`


@dataclass(frozen=True)
class Group:
    """Spectra that are sampled together, with the fits of all models to them."""

    place: Tensor  # in `Results.detected`
    likelihood: Likelihood
    has_stokes_i: bool
    freed_index: bool  # whether the data asked for that
    fits: Iterator[tuple[str, ModelFit]]  # each is sampled when it is asked for


def _stokes_i_flux(explanation: Explanation) -> Tensor:
    """(2, pixel): the Stokes I flux and its error; NaN where there is no good model."""
    if explanation.total is None:
        return explanation.thin.snr.new_full((2, len(explanation)), torch.nan)
    return torch.stack([explanation.total.flux, explanation.total.flux_err]).where(~explanation.total.poor, torch.nan)


class Fitter:
    """Runs QU-fitting on the detections of one band."""

    def __init__(self, setup: Setup, instrument: Instrument, effort: Effort) -> None:
        assert setup.qufit is not None
        self.setup, self.instrument, self.choices, self.effort = setup, instrument, setup.qufit, effort
        # Torch loads its GPU linear algebra at first use, and fails if two threads are first together.
        torch.linalg.inv(torch.eye(2, device=instrument.device))
        self.compressor, models = Compressor(instrument), self.choices.models.values()
        self._fewest_terms = min(model.count for model in models)
        self._index = next(iter(models)).index
        sizes = (model.unknowns * max(model.count, len(model.relabellings) // 2) for model in models)
        self.bytes_each = _UNKNOWN_BYTES * max(sizes)
        self.bytes_each += _CHANNEL_BYTES * len(setup.band) + _DEPTH_BYTES * len(instrument.search.depths)

    def batchings(self, explanation: Explanation) -> Iterator[tuple[Batching, Tensor]]:
        """Sorts fitted spectra into those that can be sampled together. Yields each kind with its pixels' indices."""
        has_stokes_i = _stokes_i_flux(explanation)[0].isfinite()
        kind = torch.full_like(explanation.sky.count, INDEX_KINDS.index(self._index))
        if self.choices.frees_index:
            terms = [term for model in self.choices.models.values() for term in model.terms]
            kind = index_kind(self.instrument, explanation, terms) * has_stokes_i
        kind = 2 * kind.where(has_stokes_i, kind.clamp_min(INDEX_KINDS.index("common"))) + has_stokes_i
        # A component that is not there may be anywhere, so bins will not do for a sum that nothing can rule out.
        has_sums = any(model.count > 1 for model in self.choices.models.values())
        whole_range = self._fewest_terms > 1 or (self.effort.every_model and has_sums)
        for bins, rows in self.compressor.groups(explanation, whole_range):
            for number in kind[rows].unique().tolist():
                yield Batching(bins, bool(number % 2), INDEX_KINDS[number // 2]), rows[kind[rows] == number]

    def _scales(self, explanation: Explanation, flux: Tensor, flux_err: Tensor) -> Scales:
        spectra = explanation.thin.spectra
        response = self.instrument.response
        resolution_radm2 = self.setup.band.resolution_radm2
        index, channels = spectra.index_prior[0], len(response.offset)
        member = functional.one_hot(torch.arange(channels, device=flux.device) * _BAND_PARTS // channels).double()
        lambda_sq = response.offset[:, 0].double() @ member / member.sum(0).clamp_min(1) + response.reference
        power = (spectra.weight * spectra.power_law(index)).square().T.double() @ member
        per_pixel = torch.stack([flux, flux_err / flux, index, spectra.reference_log_freq])
        top, top_err, template_index, log_freq = on_host(per_pixel.double())
        zero, window = self.setup.instrumental_rm_radm2, self.setup.leakage_window_radm2
        return Scales(
            resolution_radm2,
            response.reference,
            top,
            top_err,
            template_index,
            log_freq,
            lambda_sq,
            power,
            (zero - window, zero + window),
        )

    def _fits(self, finder: ModeFinder, scales: Scales, index: str) -> Iterator[tuple[str, ModelFit]]:
        """Samples each model. Smaller ones come first, since they can rule out the larger."""
        all_rows = torch.arange(len(finder.likelihood), device=self.instrument.device)
        least_chi2: dict[int, Tensor] = {}  # by the number of components
        for name, model in sorted(self.choices.models.items(), key=lambda pair: pair[1].count):
            model, rows, model_finder = replace(model, index=index), all_rows, finder
            if model.count > self._fewest_terms and not self.effort.every_model:
                rows, model_finder = finder.plausible_for(model)
                if len(rows):
                    smaller = torch.stack([chi2 for count, chi2 in least_chi2.items() if count < model.count]).amin(0)
                    kept = where(model_finder.leftover(model).chi2 < smaller[rows] + _RULED_OUT_CHI2)
                    rows, model_finder = rows[kept], model_finder.take(kept)
            if len(rows):
                posterior = sample(model_finder, model, self.effort)
                chi2 = least_chi2.setdefault(model.count, posterior.chi2.new_full((len(all_rows),), torch.inf))
                chi2[rows] = torch.minimum(chi2[rows], posterior.chi2)
                yield name, ModelFit(model, rows, posterior, Draws.of(model, posterior, scales.take(on_host(rows))))

    def group(self, part: Detections, batching: Batching) -> Group:
        """Sets up the likelihood and the priors. Each model is sampled when `Group.fits` reaches it.

        Args:
            part: Detections that `batchings` gave as one kind.
            batching: That kind.
        """
        explanation, thin, sky = part.found, part.found.thin, part.found.components
        spectra, (flux, flux_err) = thin.spectra, _stokes_i_flux(explanation)
        if not batching.has_stokes_i:
            flux = TOP_OVER_PEAK * thin.snr.clamp_min(_LEAST_PEAK_SNR) * spectra.noise
        # Amplitudes are those at the band's reference frequency.
        top = flux * (-spectra.index_prior[0] * spectra.reference_log_freq).exp()
        compressed = self.compressor(spectra, thin.depth, batching.bins)
        likelihood = Likelihood(in_units_of(spectra, top), in_units_of(compressed, top))
        known = (sky.rm / self.setup.band.resolution_radm2).where(sky.leakage == 0, torch.nan).T.double()
        finder = ModeFinder(self.instrument, likelihood, known, self.choices.seed)
        fits = self._fits(finder, self._scales(explanation, flux, flux_err), batching.index)
        freed = batching.has_stokes_i and batching.index != self._index
        return Group(part.place, likelihood, batching.has_stokes_i, freed, fits)
