"""What a spectrum without a detection still tells: upper limits on its polarisation, and its Stokes I."""

import numpy as np
from scipy import special

from ..faraday.response import Response
from .batch import Batch
from .results import Results, on_host

CONFIDENCE = 0.95
LIMITS = ("pol_int_limit", "frac_pol_limit")
_STOKES_I = {"stokes_i_model": "flux", "stokes_i_index": "index"}


def amplitude_limit(snr: np.ndarray) -> np.ndarray:
    """The amplitude, in units of the noise, that would give a higher peak than `snr` in `CONFIDENCE` of all trials.

    The highest peak at any depth is at least that at the source's own, which has Rice's distribution. So the limit
    holds whatever the RM. A peak under 1 is taken as 1, since no search finds less.
    """
    return np.sqrt(special.chndtrinc(np.maximum(snr, 1).astype(float) ** 2, 2, 1 - CONFIDENCE))


def add_limits(batch: Batch, response: Response, results: Results) -> None:
    """For the spectra that have data but no RM: those under the threshold, and those that show only leakage."""
    snr, noise = results.everywhere["snr"], results.everywhere["noise"]
    lacking = np.isfinite(snr)
    lacking[results.detected] = np.isnan(results.at_detections.get("unet_rm", 0.0))
    if not len(places := np.flatnonzero(lacking)):
        return
    spectra, total = batch.take(places).with_stokes_i(response)
    # The search has allowed for what is known to lie at RM 0, so a source could hide under that too.
    widened = noise[places] * np.hypot(1, response.covariance.artefact)
    widened = widened if spectra.leakage_error is None else np.hypot(widened, on_host(spectra.leakage_error))
    peak, limit = snr[places] * widened, amplitude_limit(snr[places]) * widened
    found = {"pol_int_limit": limit}
    if total is not None:
        for name, field in _STOKES_I.items():
            found |= {name + end: on_host(getattr(total, field + end)) for end in ("", "_err")}
        flux, flux_err = found["stokes_i_model"], found["stokes_i_model_err"]
        margin = np.hypot(limit - peak, special.ndtri(CONFIDENCE) * peak * flux_err / flux)
        found["frac_pol_limit"] = np.where(on_host(total.poor), np.nan, (peak + margin) / flux)
    results.everywhere |= {name: results.dense(name) for name in found.keys() & results.names}
    results.store(places, found)
