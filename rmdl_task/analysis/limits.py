"""Upper limits on the polarisation of spectra without a detection, and their Stokes I."""

import numpy as np
from scipy import special

from ..faraday.response import Response
from .batch import Batch
from .results import Results, on_host

CONFIDENCE = 0.95
LIMITS = ("pol_int_limit", "frac_pol_limit")
_STOKES_I = {"stokes_i_model": "flux", "stokes_i_index": "index"}


def amplitude_limit(snr: np.ndarray) -> np.ndarray:
    """Returns the upper limit on the amplitude, in units of the noise, for each observed peak `snr`.

    A source at the limit would give a higher peak in `CONFIDENCE` of all trials. The highest peak at any depth is at
    least that at the source's own, which has Rice's distribution, so the limit holds whatever the RM. A peak under 1 is
    taken as 1, since no search finds less.
    """
    return np.sqrt(special.chndtrinc(np.maximum(snr, 1).astype(float) ** 2, 2, 1 - CONFIDENCE))


def add_limits(batch: Batch, response: Response, results: Results) -> None:
    """Adds limits and Stokes I to `results`, for spectra that are under the threshold or show only leakage."""
    snr, noise = results.everywhere["snr"], results.everywhere["noise"]
    without_rm = np.isfinite(snr)
    without_rm[results.detected] = np.isnan(results.at_detections.get("unet_rm", 0.0))
    if not len(places := np.flatnonzero(without_rm)):
        return
    spectra, total = batch.take(places).with_stokes_i(response)
    # The search has allowed for what is known to lie at RM 0, so a source could hide under that too.
    noise_at_zero = noise[places] * np.hypot(1, response.covariance.artefact)
    noise_at_zero = (
        noise_at_zero if spectra.leakage_error is None else np.hypot(noise_at_zero, on_host(spectra.leakage_error))
    )
    peak, limit = snr[places] * noise_at_zero, amplitude_limit(snr[places]) * noise_at_zero
    products = {"pol_int_limit": limit}
    if total is not None:
        for name, field in _STOKES_I.items():
            products |= {name + suffix: on_host(getattr(total, field + suffix)) for suffix in ("", "_err")}
        flux, flux_err = products["stokes_i_model"], products["stokes_i_model_err"]
        margin = np.hypot(limit - peak, special.ndtri(CONFIDENCE) * peak * flux_err / flux)
        products["frac_pol_limit"] = np.where(on_host(total.poor), np.nan, (peak + margin) / flux)
    results.everywhere |= {name: results.dense(name) for name in products.keys() & results.names}
    results.store(places, products)
