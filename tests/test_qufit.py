"""QU-fitting against brute force, draws from its priors and RM-Tools' models; and its products."""

import pickle
import runpy
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import fields
import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import Table
from qu_truth import covered, fitted, fraction, ln_evidence, ln_evidence_on_grid, prior_draws, stokes_i
from signals import angle_offset, noise

import rmdl_task
from rmdl_task import InputError, cli
from rmdl_task.analysis.qu_fitting import fitter
from rmdl_task.analysis.qu_fitting.table import QUFlag
from rmdl_task.analysis.stages.qufit import QUFitStage
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.sampling import compression, sampler
from rmdl_task.faraday.sampling.model import RM_TOOLS_MODELS, QUModel
from rmdl_task.faraday.telescopes import MGCLS, POSSUM, even_band
from rmdl_task.faraday.terms import QU_TERMS, SCREEN
from rmdl_task.outputs import posterior_view
from rmdl_task.parset.values import QUFIT_MODELS

PRIORS = {"phi_max": 150, "qufit_max_width": 40}


def source(model, band=MGCLS, snr=500, count=1, **values):
    """Data and Stokes I. Each value is one for each component."""
    drawn = {"p0": 0.1, "angle": 30, "rm": 20, "sigma": 0, "delta": 0} | values
    drawn = {name: np.broadcast_to(value, model.count("+") + 1)[:, None] for name, value in drawn.items()}
    total = stokes_i(band, snr)
    return fraction(model, drawn, band) * total + noise(np.random.default_rng(1), len(band), count), total


def near(row, name, truth):
    """Within 4 sigma, and well measured."""
    return abs(row[name] - truth) < 2 * (row[f"{name}_hi"] - row[f"{name}_lo"]) < max(1.5 * abs(truth), 1.5)


def test_evidences_match_brute_force_where_the_priors_edges_matter():
    rng, total = np.random.default_rng(0), stokes_i(MGCLS, 3.5)
    models = ["thin", "screen", "slab", "internal", "slab+thin", "thin+thin+thin"]
    data = fraction("screen", prior_draws("screen", 3, 150, 10, rng), MGCLS) * total + noise(rng, 12, 3)
    for model in models:
        rows = fitted(MGCLS, data, total, [model], qufit_index="tied", **PRIORS)["qufit"][:, 0]
        expected = ln_evidence(data, total * fraction(model, prior_draws(model, 20_000, 150, 40, rng), MGCLS, 2))
        assert rows["ln_evidence"] == pytest.approx(expected, abs=0.2), model
        assert (rows["ln_evidence_err"] < 0.1).all()


@pytest.mark.parametrize("delta", [0, 15])
def test_evidences_of_a_bright_source_match_a_grid(delta):
    (data, total), terms = source("slab", POSSUM, delta=delta), ["thin", "screen", "slab"]
    grids = np.linspace(15, 25, 101), np.arange(0.05, 20, 0.1)
    rows = fitted(POSSUM, data, total, terms, **PRIORS)["qufit"][0]
    expected = [ln_evidence_on_grid(POSSUM, data[:, 0], total, term, *grids, 150, 40) for term in terms]
    assert rows["ln_evidence"] == pytest.approx(expected, abs=0.12)
    assert 0 < (abs(noise(np.random.default_rng(1), 288, 1)) ** 2).sum() - rows["chi2"][2] < 15
    assert rows["bic"] == pytest.approx(rows["chi2"] + np.array([3, 4, 4]) * np.log(576))


@pytest.mark.parametrize(("model", "count"), [("screen", 300), ("thin+thin", 150)])
def test_intervals_cover_draws_from_the_prior(model, count):
    rng, total = np.random.default_rng(2), stokes_i(MGCLS, 60)
    drawn = prior_draws(model, count, 150, 40, rng)
    rows = fitted(MGCLS, fraction(model, drawn, MGCLS) * total + noise(rng, 12, count), total, [model], **PRIORS)[
        "qufit"
    ]
    for name, inside in covered(rows[:, 0], drawn).items():
        assert 0.6 < inside.mean() < 0.77, name


@pytest.mark.parametrize(
    ("model", "snr", "values"),
    [
        ("screen", 6000, {"sigma": 12}),
        ("slab", 1500, {"delta": 30}),
        ("internal", 1500, {"sigma": 8, "delta": 25}),
        ("thin+thin", 1500, {"rm": [-40, 70]}),
    ],
)
def test_bins_give_the_posterior_of_all_channels(model, snr, values, monkeypatch):
    band = Band.of(np.delete(np.arange(900e6, 1700e6, 2e6), np.s_[120:200]), 2e6)
    data, total = source(model, band, snr, **values)
    models, sizes = dict.fromkeys(["thin", model]), []
    original = compression.Compressor.__call__
    monkeypatch.setattr(compression.Compressor, "__call__", lambda *given: sizes.append(given[-1]) or original(*given))
    binned = fitted(band, data, total, models, **PRIORS)["qufit"][0, -1]
    assert sizes[-1] < 100
    monkeypatch.setattr(compression, "_CHANNELS_A_BIN", 1000)
    whole = fitted(band, data, total, models, **PRIORS)["qufit"][0, -1]
    assert sizes[-1] is None
    assert (binned["ln_evidence"], binned["chi2"]) == pytest.approx((whole["ln_evidence"], whole["chi2"]), abs=0.3)
    for name in ("rm_1", "p0_1"):
        width = float(whole[f"{name}_hi"] - whole[f"{name}_lo"])
        assert binned[name] == pytest.approx(whole[name], abs=0.2 * width)
        assert binned[f"{name}_hi"] - binned[f"{name}_lo"] == pytest.approx(width, rel=0.25)


@pytest.mark.parametrize("name", RM_TOOLS_MODELS)
def test_rm_tools_names_give_its_models(name, monkeypatch):

    for module in ("bilby", "bilby.core", "bilby.core.prior"):  # which only its priors need
        monkeypatch.setitem(sys.modules, module, mock.MagicMock())
    theirs = runpy.run_path(Path(find_spec("RMtools_1D").origin).parent / "models_ns" / f"{name}.py")["model"]

    class Parameters(dict):
        def __missing__(self, key):
            return next(value for start, value in values.items() if key.startswith(start))

    values = {"frac": 1.0, "psi": 0.0, "RM": 0.0, "sigmaRM_radm2_FG": 4.0, "sigma": 4.0, "delta": 25.0}
    model, lambda_sq = QUModel.named(name), MGCLS.lambda_sq_m2
    arguments = (*torch.tensor([4.0, 25.0], dtype=torch.float64), torch.tensor(lambda_sq))
    ours = sum(term.envelope(*arguments) for term in model.terms) * SCREEN.envelope(*arguments) ** model.behind_screen
    ours = ours.numpy()
    # Its RM is a slab's edge.
    ours = ours * np.exp(25j * lambda_sq * bool(model.rows_of("delta")))
    np.testing.assert_allclose(ours, theirs(Parameters(), lambda_sq), atol=3e-4)


def test_results_repeat_in_other_batches_within_their_error_and_change_with_the_seed():
    band = even_band(900e6, 1500e6, 70)
    data, total = source("thin+thin", band, count=21, rm=[20, 60], p0=[0.1, 0.02])
    total = total * (1 + np.random.default_rng(0).normal(0, 0.003, data.shape))

    def rows(part, **keys):
        return fitted(band, data[:, part], total[:, part], ["screen", "thin+thin"], **PRIORS, **keys)["qufit"]

    whole, some, other = rows(slice(None))[18:], rows(slice(18, None)), rows(slice(18, None), seed=1)
    np.testing.assert_array_equal(rows(slice(18, None))["rm_1"], some["rm_1"])
    np.testing.assert_allclose(some["ln_evidence"], whole["ln_evidence"], atol=0.2, rtol=0)
    assert (abs(some["rm_1"] - whole["rm_1"]) < 0.1 * (whole["rm_1_hi"] - whole["rm_1_lo"])).all()
    assert (abs(other["ln_evidence"] - whole["ln_evidence"]) < 0.3).all()
    assert (other["ln_evidence"] != whole["ln_evidence"]).all()


def test_wrapped_angles_and_an_absent_component_leave_the_real_one_sharp():
    data, total = source("thin", angle=179.9, rm=0, count=2)
    single, found = (fitted(MGCLS, data, total, [model], **PRIORS) for model in ("thin", "screen+screen"))
    for (alone,), (pair,) in zip(single["qufit"], found["qufit"], strict=True):
        assert 0 <= alone["angle_1"] < 180 and 0 < alone["angle_1_hi"] - alone["angle_1_lo"] < 6
        assert abs(angle_offset(alone["angle_1"], 179.9)) < 6 and not alone["flags"]
        real = 1 + (pair["snr_2"] > pair["snr_1"])
        assert pair["rm_1"] <= pair["rm_2"] and pair[f"rm_{real}_hi"] - pair[f"rm_{real}_lo"] < 6
        assert pair["flags"] & QUFlag.PRIOR_EDGE
    assert (abs(found["qufit_rm_mean"]) < 3 * found["qufit_rm_mean_err"]).all() and found["qufit_rm_mean_err"].max() < 3


def test_warnings(monkeypatch):
    def flags(data, total, model):
        return QUFlag(int(fitted(MGCLS, data, total, [model], **PRIORS)["qufit_flags"][0]))

    assert flags(*source("screen", sigma=41, snr=2000), "screen") & QUFlag.PRIOR_EDGE
    assert flags(*source("thin", p0=1.5), "thin") == QUFlag.PRIOR_EDGE | QUFlag.POOR_FIT
    assert flags(*source("thin+thin", rm=[-50, 50]), "thin") == QUFlag.POOR_FIT
    monkeypatch.setattr(sampler, "_BLOCKS_A_KERNEL", ())
    monkeypatch.setattr(sampler, "_MODE_SCALES", (30.0,) * 5)
    assert flags(*source("thin"), "thin") == QUFlag.NOT_CONVERGED


def test_a_close_model_that_has_not_converged_flags_the_best_too(monkeypatch):
    def stalls(finder, model, effort):
        found = sampler.sample(finder, model, effort)
        return replace(found, effective=found.effective / 100) if model.terms == (SCREEN,) else found

    monkeypatch.setattr(fitter, "sample", stalls)
    found = fitted(MGCLS, *source("thin"), ["thin", "screen"], **PRIORS)
    assert found["qufit_model"] == 1 and found["qufit_flags"] == QUFlag.NOT_CONVERGED


def test_the_errors_of_a_poor_fit_are_widened_in_the_maps_and_not_in_the_table():
    found = fitted(MGCLS, *source("thin+thin", rm=[-50, 50], p0=[0.1, 0.04]), ["thin"], **PRIORS)
    (row,) = found["qufit"][0]
    widened = (row["rm_1_hi"] - row["rm_1_lo"]) / 2 * np.sqrt(row["chi2"] / row["dof"])
    assert row["chi2"] > 9 * row["dof"] and found["qufit_rm_mean_err"] == pytest.approx(widened, rel=0.1)


def test_the_fraction_has_the_error_of_stokes_i():
    data, total = source("thin", snr=3000)
    keys = {"stages": "unet, qufit", "qufit_models": "m1", **PRIORS}
    found = rmdl_task.analyse(MGCLS.freq_hz, data.real, data.imag, 1.0, total, 100.0, MGCLS.width_hz, **keys)
    relative = found["stokes_i_model_err"] / found["stokes_i_model"]
    assert relative > 0.03 and found["qufit_p0_err"] / found["qufit_p0"] == pytest.approx(relative, rel=0.15)


def test_components_that_are_not_there_beside_a_calibrator_still_get_an_evidence():
    band = even_band(900e6, 1700e6, 40)
    data, total = source("thin", band, 300_000, 8)
    rows = fitted(band, data, total, ["thin+thin+thin"], **PRIORS)["qufit"]
    assert np.isfinite(rows["ln_evidence"]).all() and (rows["chi2"] < 2 * rows["dof"]).all()


def test_without_stokes_i_an_intensity_and_an_index_are_fitted():
    data, total = source("thin")
    found = fitted(MGCLS, data, None, ["thin"], **PRIORS)
    (row,) = found["qufit"][0]
    assert "qufit_p0" not in found and np.isnan(row["p0_1"]) and row["flags"] == QUFlag.NO_STOKES_I
    assert near(row, "pol_int0_1", 0.1 * total[0, 0] * (MGCLS.reference_hz / MGCLS.freq_hz[0]) ** -0.7)
    assert near(row, "index_1", -0.7) and near(row, "rm_1", 20)


def test_free_indices_spikes_and_leakage():
    band = even_band(900e6, 1700e6, 64)
    (first, total), (second, _) = source("thin", band, 8000, rm=-120), source("thin", band, 8000, rm=130, p0=0.05)
    data = (
        first + (second - noise(np.random.default_rng(1), 64, 1)) * (band.freq_hz[:, None] / band.reference_hz) ** 1.5
    )
    (row,) = fitted(band, data, total, ["m11"], qufit_index="free", **PRIORS)["qufit"][0]
    assert near(row, "index_1", -0.7) and near(row, "index_2", 0.8) and near(row, "p0_2", 0.05)

    data = first + 0.005 * total + 60 * (np.arange(64) == 9)[:, None]
    found = fitted(band, data, total, ["thin", "thin+thin"], leakage_limit=0.01, **PRIORS)
    assert found["qufit_model"] == 1 and not found["qufit_flags"] and near(found["qufit"][0, 0], "rm_1", -120)


def test_a_component_that_is_not_seen_neither_wins_nor_widens_the_errors():
    band = even_band(900e6, 1700e6, 48)
    data, total = source("screen", band, 900, 40, sigma=13)
    found = fitted(band, data, total, QUFIT_MODELS, phi_max=400)
    rows, sums = found["qufit"], np.array(["+" in name for name in QUFIT_MODELS])
    assert (found["qufit_model"] <= 4).all() and rows["probability"].sum(1) == pytest.approx(1)
    assert np.isfinite(rows["ln_evidence"][:, ~sums]).all() and np.isnan(rows["ln_evidence"][:, -2]).mean() > 0.7
    assert (rows["probability"][np.isnan(rows["ln_evidence"])] == 0).all()
    assert np.median(found["qufit_rm_mean_err"]) == pytest.approx(np.std(found["qufit_rm_mean"]), rel=0.35)
    # Where the sum is sampled all the same, its evidence is the higher, and still does not count.
    view = sampler.Effort(every_model=True)
    with mock.patch("rmdl_task.analysis.stages.qufit.Effort", lambda: view):
        single, pair = fitted(band, data[:, :8], total, ["screen", "screen+screen"], phi_max=400)["qufit"].T
    assert np.median(pair["ln_evidence"] - single["ln_evidence"]) > -1.5 and np.median(pair["probability"]) < 0.03


def test_the_mean_rm_of_internal_dispersion_is_that_of_what_survives():
    band = even_band(900e6, 1700e6, 48)
    data, total = source("internal", band, 6000, sigma=45, delta=60)
    signal = (data - noise(np.random.default_rng(1), 48, 1))[:, 0]
    turns = signal[1:] * signal[:-1].conj()
    surviving = np.average(np.angle(turns) / np.diff(band.lambda_sq_m2) / 2, weights=abs(turns))
    found = fitted(band, data, total, ["internal"], phi_max=150, qufit_max_width=90)
    assert abs(surviving - 20) > 20 and found["qufit_rm_mean"] == pytest.approx(surviving, abs=1)
    (row,) = found["qufit"][0]
    assert found["qufit_rm_mean_err"] < 0.3 * (row["rm_1_hi"] - row["rm_1_lo"]) / 2


@pytest.mark.parametrize(("kind", "model", "freed"), [("auto", 1, True), ("tied", 3, False)])
def test_an_unpolarised_core_frees_the_index(kind, model, freed):
    data, total = source("thin", snr=4000, count=20)
    found = fitted(MGCLS, data, total + total.mean(), ["thin", "screen", "thin+thin"], qufit_index=kind, **PRIORS)
    assert np.mean(found["qufit_model"] == model) > 0.85
    assert ((found["qufit_flags"] & QUFlag.FREE_INDEX > 0) == freed).all()
    assert np.median(found["qufit"]["index_1"][:, 0]) == pytest.approx(-0.7 if freed else -0.35, abs=0.04)


@pytest.mark.parametrize(("model", "values"), [("thin", {}), ("screen", {"sigma": 5}), ("slab", {"delta": 22})])
def test_the_index_stays_tied_where_a_width_explains_the_slope(model, values):
    found = fitted(MGCLS, *source(model, snr=3000, count=60, **values), [model], **PRIORS)
    assert np.mean(found["qufit_flags"] & QUFlag.FREE_INDEX > 0) < 0.04


def test_components_in_the_leakage_window_do_not_count():
    band = even_band(900e6, 1700e6, 200)
    data, total = source("thin+thin", band, 1000, 6, rm=[3, 960], p0=[0.1, 0.05])
    data[:, 3:] = source("thin", band, 1000, 3, rm=3)[0]
    found = fitted(band, data, total, ["thin", "thin+thin"], phi_max=1200, leakage_window=15, stages="unet, qufit")
    for name in ("unet_rm_mean", "qufit_rm_mean"):
        assert (abs(found[name][:3] - 960) < 4 * found[f"{name}_err"][:3]).all() and np.isnan(found[name][3:]).all()
    assert (found["qufit_model"] == 1).all() and found["qufit_p0"][:3] == pytest.approx(0.05, rel=0.1)


def test_a_sum_of_five_terms():
    rms, model = [-130, -70, 0, 60, 125], "thin+thin+thin+thin+screen"
    band = even_band(900e6, 1700e6, 32)
    data, total = source(model, band, 4000, rm=rms, p0=[0.1, 0.06, 0.04, 0.08, 0.1], sigma=9, angle=[0, 40, 70, 9, 99])
    found = fitted(band, data, total, ["thin+thin+thin", model], **PRIORS)
    row = found["qufit"][0, 1]
    assert found["qufit_model"] == 2 and not found["qufit_flags"] & QUFlag.NOT_CONVERGED
    assert [row[f"rm_{k}"] for k in range(1, 6)] == pytest.approx(rms, abs=2.5)
    assert row["term_5"] == b"screen" and near(row, "sigma_5", 9)


def test_a_users_term(monkeypatch):
    monkeypatch.setitem(QU_TERMS, "tribble", QU_TERMS["thin"])
    del QU_TERMS["tribble"]
    rmdl_task.register_term("tribble", lambda sigma, delta, lambda_sq: (1 + (2 * sigma * lambda_sq) ** 2) ** -0.5)
    data, total = source("thin", snr=2000)
    clean = data - noise(np.random.default_rng(1), 12, 1)
    data = data + clean * ((1 + (30 * MGCLS.lambda_sq_m2[:, None]) ** 2) ** -0.5 - 1)
    found = fitted(MGCLS, data, total, ["screen", "tribble"], **PRIORS)
    assert found["qufit_model"] == 2 and near(found["qufit"][0, 1], "sigma_1", 15)
    assert found["qufit_sigma_rm"] == pytest.approx(found["qufit"][0, 1]["sigma_1"], rel=1e-3)
    assert pickle.loads(pickle.dumps(QU_TERMS["tribble"])).envelope(2.0, 0.0, 0.0) == 1  # as workers get it
    for name, envelope in (("slab", None), ("odd", lambda sigma, delta, lambda_sq: (-sigma * lambda_sq**2).exp())):
        with pytest.raises(InputError, match=name):
            rmdl_task.register_term(name, envelope)


@pytest.mark.parametrize("models", [["thick"], ["m1", "thin"], ["+".join(["thin"] * 6)], ["thin+"], ["thin;slab"]])
def test_bad_models_are_refused(models):
    with pytest.raises(InputError, match="qufit_models"):
        fitted(MGCLS, *source("thin"), models)


def test_no_tensor_is_made_on_the_default_device(monkeypatch):
    def run(*arguments, original=QUFitStage.run):
        with torch.device("meta"):
            original(*arguments)

    monkeypatch.setattr(QUFitStage, "run", run)
    band = even_band(900e6, 1500e6, 36)
    assert (
        not fitted(band, *source("slab", band, delta=20), ["slab+thin"], device="cpu", seed=5, **PRIORS)["qufit_flags"]
        & 1
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_agrees_with_the_cpu():
    data, total = source("slab", POSSUM, count=8, delta=20)
    cpu, gpu = (fitted(POSSUM, data, total, ["slab", "thin+thin"], device=name, **PRIORS) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu["qufit"]["ln_evidence"], cpu["qufit"]["ln_evidence"], atol=0.4)


def test_maps_table_samples_and_figures_of_a_cube(monkeypatch, caplog):
    monkeypatch.setattr(posterior_view, "_EFFORT", sampler.Effort(every_model=True))
    keys = {"stages": ["qufit"], "qufit_models": ["thin", "screen"], "qufit_samples": [f"{fields.X} {fields.Y}"]}
    files = rmdl_task.run(**fields.write(), **fields.QUIET, **keys, phi_max=200)
    table, here = Table.read(files["qufit"]), (fields.Y, fields.X)
    assert len(table) == 2 * np.isfinite(fits.getdata(files["qufit_model"])).sum()
    assert "likeliest: thin" in caplog.text
    thin, screen = table[(table["x"] == fields.X) & (table["y"] == fields.Y)]
    assert thin["probability"] + screen["probability"] == pytest.approx(1) and table["rm_1_lo"].unit == "rad/m2"
    assert fits.getdata(files["qufit_model"])[here] == 1 and near(thin, "angle_1", fields.ANGLE_DEG)
    for name, truth in (("p0", fields.FRACTION), ("rm_mean", fields.RM), ("sigma_rm", 0)):
        assert (
            abs(fits.getdata(files[f"qufit_{name}"])[here] - truth) < 4 * fits.getdata(files[f"qufit_{name}_err"])[here]
        )
    samples = Table.read(files["qufit_samples_1"], "screen")
    assert samples.colnames == ["p0_1", "angle_1", "rm_1", "sigma_1"]
    assert screen["rm_1_lo"] < np.median(samples["rm_1"]) < screen["rm_1_hi"]

    assert cli.tools(["plot", "out", keys["qufit_samples"][0], "--samples", "draws.fits", "--output", "a.png"]) == 0
    assert all(Path(name).exists() for name in ("a.png", "a_qufit.png", "a_corner.png", "draws.fits"))
    assert cli.tools(["plot", "out", "1 1", "--model", "slab"]) == 2


def test_table_of_spectra_has_their_names_and_blank_rows_for_a_non_detection():
    data, total = source("thin")
    for name, values in (("bright", data), ("empty", noise(np.random.default_rng(0), 12, 1))):
        np.savetxt(f"{name}.txt", np.c_[MGCLS.freq_hz, total, values.real, values.imag, np.ones((12, 3))])
    files = rmdl_task.run(spectra="*.txt", **fields.QUIET, stages=["qufit"], qufit_models=["m1", "m2"])
    rows = fits.getdata(files["qufit"])
    assert list(rows["name"]) == ["bright", "bright", "empty", "empty"] and list(rows["model"]) == ["m1", "m2"] * 2
    assert np.isfinite(rows["ln_evidence"]).tolist() == [True, True, False, False]
    assert np.isfinite(fits.getdata(files["spectra"])["qufit_p0"]).tolist() == [True, False]


def test_the_summary_names_the_models_that_won_and_the_warnings(caplog):
    data, total = source("thin+thin", rm=[-50, 50])
    np.savetxt("pair.txt", np.c_[MGCLS.freq_hz, total, data.real, data.imag, np.ones((12, 3))])
    rmdl_task.run(spectra="pair.txt", **fields.QUIET, stages=["qufit"], qufit_models=["thin"])
    assert "likeliest: thin 1; flags: POOR_FIT 1" in caplog.text
    assert "1 of 1 QU-fits are flagged POOR_FIT. No model fits" in caplog.text
