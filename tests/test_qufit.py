"""QU-fitting against brute force, draws from its priors and RM-Tools' models; and its products."""

import pickle
import runpy
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import fields
import numpy as np
import pytest
import torch
from astropy.io import fits
from astropy.table import Table
from qu_truth import covered, fitted, fraction, ln_evidence, ln_evidence_on_grid, prior_draws, stokes_i
from rmdl_task.analysis.qu_fitting.repeatable import in_float64
from signals import angle_offset, noise, whiten

import rmdl_task
from rmdl_task import InputError, cli
from rmdl_task.analysis.qu_fitting.table import QUFlag
from rmdl_task.analysis.stages.qufit import QUFitStage
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.sampling import sampler
from rmdl_task.faraday.sampling.likelihood import Likelihood
from rmdl_task.faraday.sampling.model import RM_TOOLS_MODELS, QUModel
from rmdl_task.faraday.telescopes import MGCLS, POSSUM, even_band
from rmdl_task.faraday.terms import PROFILES
from rmdl_task.outputs import posterior_view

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
    for model, rows in zip(models, fitted(MGCLS, data, total, models, **PRIORS)["qufit"].T, strict=True):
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


@pytest.mark.parametrize("with_common", [False, True])
def test_nodes_give_the_chi2_of_the_channels(with_common):
    band = Band.of(np.delete(np.arange(900e6, 1700e6, 4e6), np.s_[60:100]), 4e6)
    spectra = in_float64(whiten(band, source("slab", band, 3000, 2, delta=30)[0]))
    spectra = replace(spectra, response=in_float64(spectra.response))
    # One of them has fewer channels than there are nodes.
    spectra = spectra.without_channels(torch.arange(160)[:, None] % torch.tensor([1, 9]) > 0)
    spectra = replace(spectra, weight=3000 * spectra.weight)
    spectra = spectra.with_common(spectra.weight / 100) if with_common else spectra
    model = replace(QUModel.named("internal+thin"), index="free")
    origin, pixel = torch.full((2,), 0.4, dtype=torch.float64), torch.arange(2)
    points = torch.randn(2, 6, 192, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    points[:, model.rows_of("depth")] *= torch.tensor([0.05, 0.5, 2.5]).repeat_interleave(64)
    likelihood = Likelihood(spectra, origin, 12.0, 15.0)
    assert len(likelihood._levels) > 3
    residual = spectra.data.permute(2, 0, 1)[..., None] - likelihood.on_channels(model, points)
    found = likelihood.amplitudes(model, points, pixel).best()[1]
    torch.testing.assert_close(found.sqrt(), residual.square().sum((1, 2)).sqrt(), atol=0.03, rtol=0)


@pytest.mark.parametrize("name", RM_TOOLS_MODELS)
def test_rm_tools_names_give_its_models(name, monkeypatch):

    for module in ("bilby", "bilby.core", "bilby.core.prior"):  # which only its priors need
        monkeypatch.setitem(sys.modules, module, MagicMock())
    theirs = runpy.run_path(Path(find_spec("RMtools_1D").origin).parent / "models_ns" / f"{name}.py")["model"]

    class Parameters(dict):
        def __missing__(self, key):
            return next(value for start, value in values.items() if key.startswith(start))

    values = {"frac": 1.0, "psi": 0.0, "RM": 0.0, "sigmaRM_radm2_FG": 4.0, "sigma": 4.0, "delta": 25.0}
    model, lambda_sq = QUModel.named(name), MGCLS.lambda_sq_m2
    widths = torch.tensor([4.0, 25.0, 4.0], dtype=torch.float64)
    ours = sum(model.envelope(k, *widths, torch.tensor(lambda_sq)).numpy() for k in range(model.count))
    # Its RM is a slab's edge.
    ours = ours * np.exp(25j * lambda_sq * bool(model.rows_of("delta")))
    np.testing.assert_allclose(ours, theirs(Parameters(), lambda_sq), atol=1e-9)


def test_results_repeat_whatever_the_batch_and_change_with_the_seed():
    band = even_band(900e6, 1500e6, 70)
    data, total = source("thin+thin", band, count=21, rm=[20, 60], p0=[0.1, 0.02])
    total = total * (1 + np.random.default_rng(0).normal(0, 0.003, data.shape))

    def rows(part, **keys):
        return fitted(band, data[:, part], total[:, part], ["screen", "thin+thin"], **PRIORS, **keys)["qufit"]

    whole, some, other = rows(slice(None))[18:], rows(slice(18, None)), rows(slice(18, None), seed=1)
    for name in ("ln_evidence", "rm_1", "p0_1_hi"):
        np.testing.assert_allclose(some[name], whole[name], rtol=1e-9)
    assert (abs(other["ln_evidence"] - whole["ln_evidence"]) < 0.3).all()
    assert (other["ln_evidence"] != whole["ln_evidence"]).all()


def test_wrapped_angles_and_an_absent_component_leave_the_real_one_sharp():
    data, total = source("thin", angle=179.9, rm=0, count=2)
    found = fitted(MGCLS, data, total, ["thin", "screen+screen"], **PRIORS)
    for alone, pair in found["qufit"]:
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


def test_a_users_term(monkeypatch):
    monkeypatch.setitem(PROFILES, "tribble", PROFILES["thin"])
    del PROFILES["tribble"]
    rmdl_task.register_term("tribble", lambda sigma, delta, lambda_sq: (1 + (2 * sigma * lambda_sq) ** 2) ** -0.5)
    data, total = source("thin", snr=2000)
    clean = data - noise(np.random.default_rng(1), 12, 1)
    data = data + clean * ((1 + (30 * MGCLS.lambda_sq_m2[:, None]) ** 2) ** -0.5 - 1)
    found = fitted(MGCLS, data, total, ["screen", "tribble"], **PRIORS)
    assert found["qufit_model"] == 2 and near(found["qufit"][0, 1], "sigma_1", 15)
    assert found["qufit_sigma_rm"] == pytest.approx(found["qufit"][0, 1]["sigma_1"], rel=1e-3)
    assert pickle.loads(pickle.dumps(PROFILES["tribble"])).envelope(2.0, 0.0, 0.0) == 1  # as workers get it
    for name, envelope in (("slab", None), ("odd", lambda sigma, delta, lambda_sq: (-sigma * lambda_sq**2).exp())):
        with pytest.raises(InputError, match=name):
            rmdl_task.register_term(name, envelope)


@pytest.mark.parametrize("models", [["thick"], ["m1", "thin"], ["thin+thin+thin+thin"], ["thin+"], ["thin;slab"]])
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


def test_maps_table_samples_and_figures_of_a_cube(monkeypatch):
    monkeypatch.setattr(posterior_view, "_EFFORT", sampler.Effort())
    keys = {"stages": ["qufit"], "qufit_models": ["thin", "screen"], "qufit_samples": [f"{fields.X} {fields.Y}"]}
    files = rmdl_task.run(**fields.write(), **fields.QUIET, **keys, phi_max=200)
    table, here = Table.read(files["qufit"]), (fields.Y, fields.X)
    assert len(table) == 2 * np.isfinite(fits.getdata(files["qufit_model"])).sum()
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
