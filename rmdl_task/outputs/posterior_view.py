"""One spectrum's QU-fits made again with many more samples, which runs do not keep."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..analysis.detection import Detector
from ..analysis.qu_fitting.fitter import Fitter, Group, ModelFit
from ..analysis.qu_fitting.table import PARAMETERS, Tabulation
from ..analysis.recipe import Recipe
from ..analysis.results import on_host
from ..faraday.batched import without_common
from ..faraday.sampling.sampler import Effort
from ..faraday.spectra import Spectra
from .views import Chosen

_EFFORT = Effort(effective=4000, draws=4000, blocks=7, every_model=True)
_CURVE_EVERY = 16  # of the draws: 250 curves give a band's edges to a tenth of its width


@dataclass(frozen=True, eq=False)
class ModelView:
    name: str
    row: np.void  # as in qufit.fits
    samples: dict[str, np.ndarray]  # (draw) for each free parameter, named as in that table
    curves: np.ndarray  # (draw, channel): complex, like `PosteriorView.data`


@dataclass(frozen=True, eq=False)
class PosteriorView:
    """The channels are those that were fitted."""

    title: str
    flux_unit: str
    fractional: bool  # whether the data are over the model of Stokes I, or else in the flux unit
    lambda_sq_m2: np.ndarray
    data: np.ndarray  # Q + iU. The instrument terms are subtracted, as they fit beside the likeliest model
    sigma: np.ndarray
    models: list[ModelView]  # the likeliest first
    freq_hz: np.ndarray
    receiver: np.ndarray | None  # as in `Band`
    detected: bool  # whether it reaches the run's threshold


def _samples(fit: ModelFit, has_stokes_i: bool) -> dict[str, np.ndarray]:
    unwanted = {"pol_int0" if has_stokes_i else "p0", *["index"] * (fit.model.index == "tied")}
    found = {
        f"{name}_{k + 1}": fit.draws.values[name][0, k]
        for k in range(fit.model.count)
        for name in PARAMETERS
        if name not in unwanted and not (name == "index" and fit.model.index == "common" and k)
    } | {"sigma_screen": fit.draws.sigma_screen[0]}
    # Draws come sorted by their kernel, which a trace plot would show as a drift.
    order = np.random.default_rng(0).permutation(_EFFORT.draws)
    return {name: draws[order] for name, draws in found.items() if np.isfinite(draws).all()}


def _whitened_curves(group: Group, fit: ModelFit) -> np.ndarray:
    some = (part[..., ::_CURVE_EVERY] for part in (fit.posterior.points, fit.posterior.amplitude))
    return on_host(group.likelihood.signals(fit.model, *some))


def _less_instrument_terms(spectra: Spectra, sky: np.ndarray) -> np.ndarray:
    """One spectrum's whitened data (channel), less the instrument terms that fit best beside this `sky` (channel)."""
    model = spectra.data.new_tensor(np.stack([sky.real, sky.imag]))[..., None]
    residual = without_common(spectra.data - without_common(model, spectra.common), spectra.common)
    return sky + on_host(torch.complex(*residual[..., 0]))


@torch.inference_mode()
def posterior_view(chosen: Chosen) -> PosteriorView | None:
    """Samples every model's posterior for one spectrum of a run with the `qufit` stage. Returns None if it is blank."""
    setup, batch = replace(chosen.setup, threshold=0.0), Recipe.corrected(chosen.batch)
    detector = Detector(setup)
    results = detector.survey(batch)
    if not (detections := detector.fit(batch, results)):
        return None
    fitter = Fitter(setup, detector.instrument, _EFFORT)
    group = fitter.group(detections[0], next(fitter.batchings(detections[0].found))[0])
    table, fits = Tabulation(group, fitter.choices), dict(group.fits)
    fits = {name: fits[name] for name in fitter.choices.models}  # in the order of the table's rows
    for name, fit in fits.items():
        table.add(name, fit)
    table.finish()

    spectra = group.likelihood.spectra
    used = on_host(spectra.weight[:, 0] != 0)
    factor = float(spectra.noise_factor)
    template = spectra.weight * (spectra.index_prior[0] * spectra.response.log_freq).exp()
    scale = 1 / on_host(template[:, 0])[used] if group.has_stokes_i else batch.sigma[used, 0] * factor
    ranked = sorted(zip(fits.items(), table.rows[0], strict=True), key=lambda pair: -pair[1]["probability"])
    curves = {name: _whitened_curves(group, fit) for name, fit in fits.items()}
    data = _less_instrument_terms(spectra, curves[ranked[0][0][0]].mean(0))[used]
    curves = {name: values[:, used] for name, values in curves.items()}
    models = [
        ModelView(name, row, _samples(fit, group.has_stokes_i), curves[name] * scale) for (name, fit), row in ranked
    ]
    error = abs(scale) / factor
    band, detected = setup.band, bool(results.everywhere["snr"][0] >= chosen.setup.threshold)
    channels = band.freq_hz[used], None if band.receiver is None else band.receiver[used]
    return PosteriorView(
        chosen.title,
        chosen.unit,
        group.has_stokes_i,
        band.lambda_sq_m2[used],
        data * scale,
        error,
        models,
        *channels,
        detected,
    )
