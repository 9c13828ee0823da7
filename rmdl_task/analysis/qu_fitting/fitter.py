"""Every model of a run, sampled for some detections."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...faraday.band import TYPICAL_INDEX
from ...faraday.batched import where
from ...faraday.fitting.instrument import Instrument
from ...faraday.noise.covariance import INDEPENDENT
from ...faraday.sampling.draws import Draws, Scales
from ...faraday.sampling.likelihood import Likelihood
from ...faraday.sampling.model import MAX_TERMS, QUModel
from ...faraday.sampling.modes import ModeFinder, thin_snr_sq
from ...faraday.sampling.sampler import Effort, Posterior, sample
from ...faraday.search import MatrixSearch
from ...faraday.spectra import Spectra
from ...networks.unet.fast import deconvolve
from ..batch import Batch
from ..detection import Detections
from ..results import on_host
from ..setup import Setup
from .repeatable import in_float64, repeatable, rounded, stokes_i_colour

# Without Stokes I the prior on an amplitude ends at this many times the peak's flux, as p0 = 1 does for a source that
# is 5% polarised. A peak counts as S/N 5 at least.
TOP_OVER_PEAK, _LEAST_PEAK_SNR = 20.0, 5.0
_LONE_REACH = 2.0  # resolutions from the peak, for which nodes are made where no model is a sum
# The peak memory for one spectrum: for each unknown of the largest model, for each channel, and for each depth.
_UNKNOWN_BYTES, _CHANNEL_BYTES, _DEPTH_BYTES = 12_000, 2000, 100


@dataclass(frozen=True)
class ModelFit:
    model: QUModel
    posterior: Posterior
    draws: Draws


@dataclass(frozen=True)
class Group:
    """Detections that all have a model of Stokes I, or that all lack one."""

    place: Tensor  # in `Results.detected`
    likelihood: Likelihood
    has_stokes_i: bool
    fits: Iterator[tuple[str, ModelFit]]  # each is sampled when it is asked for


class Fitter:
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        assert setup.qufit is not None
        self.setup, self.instrument, self.choices = setup, instrument, setup.qufit
        # Torch loads its GPU linear algebra at first use, and fails if two threads are first together.
        torch.linalg.inv(torch.eye(2, device=instrument.device))
        self.search = MatrixSearch(
            in_float64(replace(instrument.response, covariance=INDEPENDENT)), instrument.max_depth
        )
        models = self.choices.models.values()
        self._has_sums = any(model.count > 1 for model in models)
        self._own_indices = any(model.index == "free" for model in models)
        self.bytes_each = _UNKNOWN_BYTES * max(model.unknowns * model.count for model in models)
        self.bytes_each += _CHANNEL_BYTES * len(setup.band) + _DEPTH_BYTES * len(self.search.depths)

    def _known_depths(self, part: Detections) -> Tensor:
        """(pixel, 3): those of the deconvolver's greedy fit. Rounding them keeps its last bits out of the sampler."""
        if not self._has_sums:
            return torch.full((len(part), MAX_TERMS), torch.nan, dtype=torch.float64, device=part.place.device)
        found = deconvolve(None, self.instrument, part.thin)
        return rounded(found.rm[:MAX_TERMS].T / self.setup.band.resolution_radm2, 1 / 8)

    def _group(self, place: Tensor, spectra: Spectra, stokes_i: Tensor, known: Tensor, effort: Effort) -> Group:
        """`stokes_i` (3, pixel) is its flux, that flux's error and its index."""
        flux, flux_err, index = stokes_i
        has_stokes_i, max_depth = bool(flux.isfinite().all()), self.instrument.max_depth
        index = index if has_stokes_i else torch.full_like(flux, TYPICAL_INDEX)
        weight = spectra.weight_for_own_indices() if self._own_indices else spectra.weight
        template = weight * stokes_i_colour(spectra, index.nan_to_num(0.0))
        snr_sq = thin_snr_sq(self.search, replace(spectra, weight=template), spectra.data)
        peak, cell = snr_sq.max(1)
        if not has_stokes_i:
            flux = TOP_OVER_PEAK * peak.sqrt().clamp_min(_LEAST_PEAK_SNR) * spectra.noise
        origin = self.search.depths[cell].double()
        spectra = replace(spectra, weight=template * flux / spectra.noise)
        likelihood = Likelihood(spectra, origin, max_depth, 1.3 * max_depth if self._has_sums else _LONE_REACH)
        finder = ModeFinder(likelihood, self.search, snr_sq, known, self.choices.seed)
        own = (on_host(values) for values in (origin, flux, flux_err / flux, index))
        scales = Scales(self.setup.band.resolution_radm2, spectra.response.reference, *own)

        def fits() -> Iterator[tuple[str, ModelFit]]:
            for name, model in self.choices.models.items():
                if not has_stokes_i and model.index == "tied":
                    model = replace(model, index="common")
                posterior = sample(finder, model, effort)
                yield name, ModelFit(model, posterior, Draws.of(model, posterior, scales, max_depth))

        return Group(place, likelihood, has_stokes_i, fits())

    def groups(self, part: Detections, batch: Batch, detected: np.ndarray, effort: Effort) -> Iterator[Group]:
        """They cover `part` once. `detected` is that of the batch's results."""
        spectra, total = repeatable(part, batch.take(detected[on_host(part.place)]), self.setup.leakage_limit)
        stokes_i, known = spectra.noise.new_full((3, len(part)), torch.nan), self._known_depths(part)
        if total is not None:
            stokes_i = torch.stack([total.flux, total.flux_err, total.index]).where(~total.poor, torch.nan)
        for rows in (where(stokes_i[0].isfinite()), where(stokes_i[0].isnan())):
            if len(rows):
                yield self._group(part.place[rows], spectra.take(rows), stokes_i[:, rows], known[rows], effort)
