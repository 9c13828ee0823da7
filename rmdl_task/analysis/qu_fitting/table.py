"""The rows of `qufit.fits`, and the maps that sum them up."""

from enum import IntFlag

import numpy as np
from scipy import special

from ...faraday.fitting.scores import POOR_FIT_SIGMA
from ...faraday.noise.outliers import misfit_sigma
from ...faraday.sampling.draws import quantiles
from ..results import all_on_host, on_host
from .choices import QUChoices
from .fitter import Group, ModelFit

PARAMETERS = ("p0", "pol_int0", "angle", "rm", "sigma", "delta", "index")
ENDS = ("", "_lo", "_hi")
CONVERGED_SAMPLES = 100  # effective ones: ln Z is then good to 0.1, and the ends of an interval to 0.15 sigma
_LEAST_TERMS = 3  # that the table has columns for
_LEAST_SEEN_SHARE = 1e-30  # so that plain evidences decide where no model is seen
_ONE_SIGMA = 0.6827
# A choice. An evidence that has not converged is mostly too low, so such a model is flagged if its ln Z is within this
# of the best.
_COMPETITIVE_LN_ODDS = 10.0


class QUFlag(IntFlag):
    """The bits of the `flags` column of `qufit.fits`, and of the `qufit_flags` map."""

    NOT_CONVERGED = 1
    PRIOR_EDGE = 2
    POOR_FIT = 4
    NO_STOKES_I = 8
    FREE_INDEX = 16


def table_dtype(choices: QUChoices) -> np.dtype:
    """The columns of `qufit.fits`, with enough for the components of the largest model."""
    longest = max(len(term.name) for model in choices.models.values() for term in model.terms)
    columns = [("x", "i4"), ("y", "i4"), ("model", f"S{max(map(len, choices.models))}"), ("flags", "i2")]
    columns += [(name, "f8") for name in ("ln_evidence", "ln_evidence_err", "probability", "chi2", "bic")]
    columns += [("dof", "f4"), ("effective_samples", "f4")]
    for k in range(1, 1 + max(_LEAST_TERMS, *(model.count for model in choices.models.values()))):
        columns += [(f"term_{k}", f"S{longest}"), (f"snr_{k}", "f4")]
        columns += [(f"{name}_{k}{end}", "f4") for name in PARAMETERS for end in ENDS]
    return np.dtype(columns + [(f"sigma_screen{end}", "f4") for end in ENDS])


def blank_rows(choices: QUChoices, count: int) -> np.ndarray:
    """Makes the table's rows (spectrum, model), with the models' names and NaN for every value.

    Args:
        choices: The run's models.
        count: The number of spectra.
    """
    rows = np.zeros((count, len(choices.models)), table_dtype(choices))
    for name in rows.dtype.names or ():
        if rows.dtype[name].kind == "f":
            rows[name] = np.nan
    rows["model"] = list(choices.models)
    return rows


def _scores(group: Group, fit: ModelFit) -> dict[str, np.ndarray]:
    """For each pixel that was sampled: the columns that rate the fit, and `misfit_sigma`, `seen_share` and `row`."""
    spectra, posterior = group.likelihood.spectra, fit.posterior
    redundancy = spectra.response.covariance.redundancy
    values = 2 * spectra.channels[fit.rows] / redundancy
    chi2 = posterior.chi2 * spectra.noise_factor[fit.rows] ** 2 / redundancy
    dof = (values - fit.model.unknowns).clamp_min(1)
    columns = {"ln_evidence": posterior.ln_evidence, "ln_evidence_err": posterior.ln_evidence_err}
    columns |= {"chi2": chi2, "dof": dof, "effective_samples": posterior.effective}
    columns |= {"bic": posterior.chi2 + fit.model.unknowns * values.log(), "misfit_sigma": misfit_sigma(chi2, dof)}
    return all_on_host(columns | {"seen_share": posterior.seen_share, "row": fit.rows})


def _fill(rows: np.ndarray, group: Group, fit: ModelFit, scores: dict[str, np.ndarray]) -> None:
    """Fills the columns of one model's `rows` (sampled pixel) that do not depend on the other models."""
    draws = fit.draws
    for name in scores.keys() & set(rows.dtype.names or ()):
        rows[name] = scores[name]
    flags = {
        QUFlag.NOT_CONVERGED: ~(rows["effective_samples"] >= CONVERGED_SAMPLES) | ~np.isfinite(rows["ln_evidence"]),
        QUFlag.PRIOR_EDGE: draws.at_edge,
        QUFlag.POOR_FIT: scores["misfit_sigma"] > POOR_FIT_SIGMA,
        QUFlag.NO_STOKES_I: not group.has_stokes_i,
        QUFlag.FREE_INDEX: group.freed_index,
    }
    rows["flags"] = sum(mask * flag.value for flag, mask in flags.items())
    intervals = {name: quantiles(part.astype(np.float32)) for name, part in draws.values.items()}
    for k in range(fit.model.count):
        rows[f"term_{k + 1}"], rows[f"snr_{k + 1}"] = draws.term[:, k], intervals["snr"][0, :, k]
        for name in PARAMETERS:
            for end, column in zip(ENDS, intervals[name], strict=True):
                rows[f"{name}_{k + 1}{end}"] = column[:, k]
    if fit.model.behind_screen:
        for end, column in zip(ENDS, quantiles(draws.sigma_screen), strict=True):
            rows[f"sigma_screen{end}"] = column


class Tabulation:
    """Reduces the fits of one group, model by model, to table rows and the values of maps."""

    def __init__(self, group: Group, choices: QUChoices) -> None:
        self.group, self._totals = group, dict[str, np.ndarray]()
        self.rows = blank_rows(choices, len(group.place))
        self._ln_seen = np.full(self.rows.shape, -np.inf)  # the evidence in which every component is seen
        self._numbers = {name: number for number, name in enumerate(choices.models)}

    def add(self, name: str, fit: ModelFit) -> None:
        """Enters one model's evidences and intervals in `rows`.

        Args:
            name: The model's name, as the user gave it.
            fit: Its posterior.
        """
        scores = _scores(self.group, fit)
        where = scores["row"], self._numbers[name]
        rows = self.rows[where]
        _fill(rows, self.group, fit, scores)
        share = np.nan_to_num(scores["seen_share"]).clip(_LEAST_SEEN_SHARE)
        self.rows[where] = rows
        self._ln_seen[where] = np.nan_to_num(rows["ln_evidence"], nan=-1e300, neginf=-1e300) + np.log(share)
        for total, draws in fit.draws.totals.items():
            blank = np.full((*self.rows.shape, draws.shape[1]), np.nan, np.float32)
            self._totals.setdefault(total, blank)[where] = draws

    def finish(self) -> dict[str, np.ndarray]:
        """Gives the rows their probabilities, and returns the maps' values (pixel)."""
        rows, pixel, number = self.rows, np.arange(len(self.rows)), self._ln_seen.argmax(1)
        rows["probability"] = special.softmax(self._ln_seen, 1)
        best = rows[pixel, number]
        competitive = self._ln_seen > self._ln_seen.max(1, keepdims=True) - _COMPETITIVE_LN_ODDS
        flags = best["flags"] | np.bitwise_or.reduce(rows["flags"] * competitive, 1) & QUFlag.NOT_CONVERGED.value
        # The posteriors already allow for what the channels' scatter shows of a misfit.
        scatter = self.group.likelihood.spectra.scatter
        excess = best["chi2"] / best["dof"] / (1 if scatter is None else on_host(scatter))
        excess = np.where(flags & QUFlag.POOR_FIT.value, excess.clip(1), 1)
        maps = {"qufit_model": number + 1, "qufit_probability": best["probability"], "qufit_flags": flags}
        for name, draws in self._totals.items():
            value = maps[f"qufit_{name}"] = quantiles(draws[pixel, number])[0]
            # Not each model's rms, which a few draws with a far component would set.
            distance = quantiles(abs(draws - value[:, None, None]), (_ONE_SIGMA,))[0]
            variance = np.nansum(rows["probability"] * distance**2, 1)
            maps[f"qufit_{name}_err"] = np.sqrt(excess * variance) + 0 * value
        return maps
