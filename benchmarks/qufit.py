"""Speed and coverage of QU-fitting, and its evidences and posteriors beside those of RM-Tools' qufit.

    python benchmarks/qufit.py speed
    python benchmarks/qufit.py coverage
    python benchmarks/qufit.py peer [SPECTRUM.txt ...]

`peer` needs bilby and nestle, and takes text spectra in RM-Tools' seven columns beside its simulated ones.
"""

import argparse
import contextlib
import functools
import importlib
import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from qu_truth import covered, fitted, fraction, ln_evidence_on_grid, prior_draws, stokes_i
from signals import C, noise

import rmdl_task
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.sampling.model import RM_TOOLS_MODELS
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.parset.values import QUFIT_MODELS

PEER_PHI_MAX, PEER_MAX_WIDTH, PEER_LIVE_POINTS = 1100, 100, 500  # the first two are RM-Tools' priors
PEER_NAMES = {"fracPol": "p0_1", "psi0_deg": "angle_1", "RM_radm2": "rm_1", "sigmaRM_radm2": "sigma_1"}
PEER_NAMES |= {"deltaRM_radm2": "delta_1"}


def cpu_s(work, *arguments, **keys):
    began = time.process_time()
    return work(*arguments, **keys), time.process_time() - began


def sources(band, models, count, rng):
    """Data and Stokes I of S/N 1000, for sources that are 3 to 15% polarised and lose part of it in the band."""
    parts = []
    for model in models:
        drawn = prior_draws(model, count // len(models), 100, 1 / band.lambda0_sq_m2, rng)
        drawn |= {"p0": 0.03 + 0.12 * drawn["p0"], "delta": 2.5 * drawn["delta"]}
        parts.append(fraction(model, drawn, band))
    total = stokes_i(band, 1000)
    return np.concatenate(parts, 1) * total + noise(rng, len(band), count), total


def synthesis_and_clean(band, data, phi_max):
    from RMtools_1D.do_RMclean_1D import run_rmclean
    from RMtools_1D.do_RMsynth_1D import run_rmsynth

    one = np.ones(len(band))
    with contextlib.redirect_stdout(io.StringIO()):
        run_rmclean(
            *run_rmsynth([band.freq_hz, one, data.real, data.imag, one, one, one], phiMax_radm2=phi_max, nBits=64), -3
        )


def speed(rng):
    print("| Band | `phi_max` | Models | CPU, ms a spectrum | Not converged |\n|---|---|---|---|---|")
    mixed = ("thin", "screen", "slab", "thin+thin")
    for name, band, phi_max, models, truth, count in (
        ("POSSUM", POSSUM, 1000, QUFIT_MODELS, mixed, 200),
        ("MGCLS", MGCLS, 300, QUFIT_MODELS, mixed, 200),
        ("POSSUM", POSSUM, 1000, ["screen"], ["screen"], 4000),
        ("MGCLS", MGCLS, 300, ["screen"], ["screen"], 8000),
    ):
        data, total = sources(band, truth, count, rng)
        fitted(band, data[:, :1], total, models, phi_max=phi_max)
        found, spent = cpu_s(fitted, band, data, total, models, phi_max=phi_max)
        which, unsure = "The default seven" if len(models) > 1 else "`screen`", (found["qufit"]["flags"] & 1).sum()
        print(f"| {name} | {phi_max} | {which} | {1e3 * spent / count:.2g} | {unsure} of {found['qufit'].size} |")
    data = sources(POSSUM, mixed, 8, rng)[0]
    peer = np.median([cpu_s(synthesis_and_clean, POSSUM, one, 1000)[1] for one in data.T])
    print(f"RM-Tools' 1-D synthesis and clean on POSSUM: {1e3 * peer:.0f} ms")


def coverage(rng, count=500, phi_max=300, max_width=40):
    names, total = ("p0", "angle", "rm", "sigma", "delta"), stokes_i(MGCLS, 60)
    print(f"| Model | {' | '.join(names)} |\n{'|---' * 6}|")
    for model in (*QUFIT_MODELS, "slab+thin"):
        drawn = prior_draws(model, count, phi_max, max_width, rng)
        data = fraction(model, drawn, MGCLS, 6) * total + noise(rng, len(MGCLS), count)
        inside = covered(
            fitted(MGCLS, data, total, [model], phi_max=phi_max, qufit_max_width=max_width)["qufit"][:, 0], drawn
        )
        print(f"| `{model}` | {' | '.join(f'{inside[name].mean():.0%}' if name in inside else '' for name in names)} |")


def peer_fractions(columns):
    from RMutils.util_misc import create_frac_spectra

    _, q, u, dq, du, _ = create_frac_spectra(*columns, polyOrd=2, fit_function="log")
    return q, dq, u, du


def peer_fit(columns, number):
    """With RM-Tools' fractions, likelihood and priors: ln Z over that of no polarisation, its error, and draws."""
    import bilby
    from RMtools_1D import do_QUfit_1D_mnest as qufit

    # Its own loader reads the model's file at every evaluation, and leaves a key in sys.modules that stops bilby.
    qufit.load_model = functools.cache(lambda number: importlib.import_module(f"RMtools_1D.models_ns.m{number}"))
    bilby.core.utils.logger.setLevel("ERROR")
    priors = dict(qufit.load_model(number).priors)
    with contextlib.redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory() as folder:
        likelihood = qufit.lnlike_call(list(priors), (C / columns[0]) ** 2, *peer_fractions(columns), number)
        likelihood.parameters.update(dict.fromkeys(priors, 1.0), fracPol=0.0)
        unpolarised = likelihood.log_likelihood()
        result = bilby.run_sampler(
            likelihood, priors, sampler="nestle", nlive=PEER_LIVE_POINTS, outdir=folder, save=False
        )
    draws = {PEER_NAMES[name]: result.posterior[name].to_numpy() for name in priors}
    draws["rm_1"] = draws["rm_1"] + draws.get("delta_1", 0) / 2  # from a slab's edge to its centre
    return result.log_evidence - unpolarised, result.log_evidence_err, draws


def on_grid(columns, number, rm):
    """ln Z by direct integration, from RM-Tools' fractions and without channel averaging, as it fits them."""
    q, dq, u, du = peer_fractions(columns)
    error, band = (dq + du) / 2, Band.of(columns[0], 1.0)
    grids = rm + np.linspace(-25, 25, 1001), np.arange(0.025, PEER_MAX_WIDTH, 0.05)
    data, term = (q + 1j * u) / error, RM_TOOLS_MODELS[f"m{number}"]
    return ln_evidence_on_grid(band, data, 1 / error[:, None], term, *grids, PEER_PHI_MAX, PEER_MAX_WIDTH)


def compare(name, columns, numbers):
    freq_hz, i, q, u, di, dq, du = columns
    keys = {"stages": ["qufit"], "phi_max": PEER_PHI_MAX, "qufit_max_width": PEER_MAX_WIDTH, "leakage_limit": 0}
    rows = rmdl_task.analyse(freq_hz, q, u, (dq + du) / 2, i, di, qufit_models=[f"m{n}" for n in numbers], **keys)[
        "qufit"
    ]
    for number, row in zip(numbers, rows, strict=True):
        (ln_evidence, error, draws), spent = cpu_s(peer_fit, columns, number)
        shifts, widths, direct = [], [], on_grid(columns, number, row["rm_1"])
        for column, values in draws.items():
            if column == "angle_1":
                values = row[column] + (values - row[column] + 90) % 180 - 90
            low, middle, high = np.percentile(values, (15.87, 50, 84.13))
            shifts.append(2 * abs(row[column] - middle) / (high - low))
            widths.append((row[f"{column}_hi"] - row[f"{column}_lo"]) / (high - low))
        print(
            f"| {name} | m{number} | {direct:.2f} | "
            f"{row['ln_evidence']:.2f} | {ln_evidence:.2f} \u00b1 {error:.2f} | {max(shifts):.2f} "
            f"| {min(widths):.2f} to {max(widths):.2f} | {spent:.0f} |",
            flush=True,
        )


def peer(rng, paths):
    print("| Spectrum | Model | ln Z on a grid | Ours | RM-Tools | Shift, sigma | Ratio of intervals | Its CPU, s |")
    print(f"{'|---' * 8}|")
    for truth, numbers in (("thin", (1, 2)), ("screen", (2,)), ("slab", (5,))):
        data, total = sources(POSSUM, [truth], 1, rng)
        one = np.ones(len(POSSUM))
        compare(
            f"Simulated {truth}",
            [POSSUM.freq_hz, total[:, 0], data.real[:, 0], data.imag[:, 0], one / 100, one, one],
            numbers,
        )
    for path in paths:
        compare(path.stem, list(np.loadtxt(path).T[:7]), (1, 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "coverage", "peer"))
    parser.add_argument("spectra", type=Path, nargs="*")
    options, generator = parser.parse_args(), np.random.default_rng(0)
    {"speed": speed, "coverage": coverage, "peer": functools.partial(peer, paths=options.spectra)}[options.part](
        generator
    )
