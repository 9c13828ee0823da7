"""The rows of `qufit.fits`, and the maps that sum them up."""

from enum import IntFlag

import numpy as np
from scipy import special

from ...faraday.fitting.scores import POOR_FIT_SIGMA
from ...faraday.noise.outliers import misfit_sigma
from ...faraday.sampling.draws import quantiles
from ...faraday.sampling.model import MAX_TERMS
from ..results import on_host
from .choices import QUChoices
from .fitter import Group, ModelFit

PARAMETERS = ("p0", "pol_int0", "angle", "rm", "sigma", "delta", "index")
ENDS = ("", "_lo", "_hi")
CONVERGED_SAMPLES = 100  # effective ones: ln Z is then good to 0.1, and the ends of an interval to 0.15 sigma
_ONE_SIGMA = 0.6827
# An evidence that has not converged is mostly too low, so such a model counts as a rival from this far behind.
_RIVAL_LN_ODDS = 10.0


class QUFlag(IntFlag):
    NOT_CONVERGED = 1
    PRIOR_EDGE = 2
    POOR_FIT = 4
    NO_STOKES_I = 8


def table_dtype(choices: QUChoices) -> np.dtype:
    longest = max(len(term.name) for model in choices.models.values() for term in model.terms)
    columns = [("x", "i4"), ("y", "i4"), ("model", f"S{max(map(len, choices.models))}"), ("flags", "i2")]
    columns += [(name, "f8") for name in ("ln_evidence", "ln_evidence_err", "probability", "chi2", "bic")]
    columns += [("dof", "f4"), ("effective_samples", "f4")]
    for k in range(1, MAX_TERMS + 1):
        columns += [(f"term_{k}", f"S{longest}"), (f"snr_{k}", "f4")]
        columns += [(f"{name}_{k}{end}", "f4") for name in PARAMETERS for end in ENDS]
    return np.dtype(columns + [(f"sigma_screen{end}", "f4") for end in ENDS])


def blank_rows(choices: QUChoices, count: int) -> np.ndarray:
    """(spectrum, model), with the models' names and NaN for every value."""
    rows = np.zeros((count, len(choices.models)), table_dtype(choices))
    for name in rows.dtype.names or ():
        if rows.dtype[name].kind == "f":
            rows[name] = np.nan
    rows["model"] = list(choices.models)
    return rows


def _fill(rows: np.ndarray, group: Group, fit: ModelFit) -> None:
    """All of one model's rows (pixel) that does not depend on the other models."""
    spectra, posterior, draws = group.likelihood.spectra, fit.posterior, fit.draws
    redundancy = spectra.response.covariance.redundancy
    inflation, values = 1 if spectra.inflation is None else spectra.inflation, 2 * spectra.channels / redundancy
    chi2, dof = posterior.chi2 * inflation / redundancy, (values - fit.model.unknowns).clamp_min(1)
    columns = {"ln_evidence": posterior.ln_evidence, "ln_evidence_err": posterior.ln_evidence_err}
    columns |= {"chi2": chi2, "dof": dof, "effective_samples": posterior.effective}
    for name, column in (columns | {"bic": posterior.chi2 + fit.model.unknowns * values.log()}).items():
        rows[name] = on_host(column)
    flags = {
        QUFlag.NOT_CONVERGED: ~(rows["effective_samples"] >= CONVERGED_SAMPLES) | ~np.isfinite(rows["ln_evidence"]),
        QUFlag.PRIOR_EDGE: draws.at_edge,
        QUFlag.POOR_FIT: on_host(misfit_sigma(chi2, dof)) > POOR_FIT_SIGMA,
        QUFlag.NO_STOKES_I: not group.has_stokes_i,
    }
    rows["flags"] = sum(mask * flag.value for flag, mask in flags.items())
    found = {name: quantiles(part.astype(np.float32)) for name, part in draws.values.items()}
    for k in range(fit.model.count):
        rows[f"term_{k + 1}"], rows[f"snr_{k + 1}"] = draws.term[:, k], found["snr"][0, :, k]
        for name in PARAMETERS:
            for end, column in zip(ENDS, found[name], strict=True):
                rows[f"{name}_{k + 1}{end}"] = column[:, k]
    if fit.model.behind_screen:
        for end, column in zip(ENDS, quantiles(draws.sigma_screen), strict=True):
            rows[f"sigma_screen{end}"] = column


class Tabulation:
    """Gathers one group's models, keeping little of each."""

    def __init__(self, group: Group, choices: QUChoices) -> None:
        self.group, self._totals = group, dict[str, list[np.ndarray]]()
        self.rows = blank_rows(choices, len(group.place))
        self._numbers = {name: number for number, name in enumerate(choices.models)}

    def add(self, name: str, fit: ModelFit) -> None:
        """Models must come in the order of the run's."""
        _fill(self.rows[:, self._numbers[name]], self.group, fit)
        for total, draws in fit.draws.totals.items():
            self._totals.setdefault(total, []).append(draws.astype(np.float32))

    def finish(self) -> dict[str, np.ndarray]:
        """Gives the rows their probabilities, and returns the maps' values (pixel)."""
        rows, ln_evidence = self.rows, np.nan_to_num(self.rows["ln_evidence"], nan=-1e300, neginf=-1e300)
        rows["probability"] = special.softmax(ln_evidence, 1)
        pixel, number = np.arange(len(rows)), ln_evidence.argmax(1)
        best, rivals = rows[pixel, number], ln_evidence > ln_evidence.max(1, keepdims=True) - _RIVAL_LN_ODDS
        flags = best["flags"] | np.bitwise_or.reduce(rows["flags"] * rivals, 1) & QUFlag.NOT_CONVERGED.value
        excess = np.where(flags & QUFlag.POOR_FIT.value, best["chi2"] / best["dof"], 1)
        maps = {"qufit_model": number + 1, "qufit_probability": best["probability"], "qufit_flags": flags}
        for name, parts in self._totals.items():
            draws = np.stack(parts, 1)
            value = maps[f"qufit_{name}"] = quantiles(draws[pixel, number])[0]
            # Not each model's rms, which a few draws with a far component would set.
            distance = quantiles(abs(draws - value[:, None, None]), (_ONE_SIGMA,))[0]
            scatter = (rows["probability"] * distance**2).sum(1)
            maps[f"qufit_{name}_err"] = np.sqrt(excess * scatter)
        return maps
