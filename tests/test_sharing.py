"""How a run shares its work among workers and a GPU, and leaves the calling program as it was."""

import gc
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fields import BAND, QUIET, SIGMA, assert_same_maps, busy_field, run, write
from signals import as_on_a_gpu, component, noise, observed

import rmdl_task
from rmdl_task import cli
from rmdl_task.analysis import detection
from rmdl_task.analysis.qu_fitting.fitter import Fitter
from rmdl_task.analysis.setup import resolve
from rmdl_task.analysis.stages.rmclean import RMCleanStage
from rmdl_task.driver import execute, plan, process
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.parset.reader import read_settings
from rmdl_task.runtime import tuning


def tile_count(band, spectra, **keys):
    settings = read_settings(None, keys)
    size = plan.tile_size(settings, replace(resolve(settings, band), batch_bytes=10**9), [], spectra)
    return -(-spectra // size)


@pytest.mark.parametrize("band", [MGCLS, POSSUM])
def test_every_worker_gets_tiles(band, monkeypatch):
    assert tile_count(band, 96**2, workers=4) >= 4
    assert tile_count(band, 500**2, workers=1) == tile_count(band, 500**2, workers=8)
    assert (
        tile_count(band, 2000**2, workers=64) >= 4 * 64 and tile_count(band, 2000**2, workers=64, stages="unet") >= 64
    )
    assert tile_count(band, 2000**2, scheduler="tcp://127.0.0.1:1") >= 500
    for module in (plan, execute):
        monkeypatch.setattr(module, "choose_device", lambda _: torch.device("cuda"))
    assert 4 <= tile_count(band, 200**2, workers=64) <= 5


def test_beside_a_gpu_rm_tools_runs_in_other_processes(monkeypatch):
    """The CPU stands in for the GPU."""
    keys, products = {**busy_field(32, 0.3), "stages": "rmclean, unet, cnn"}, RMCleanStage.products
    monkeypatch.setattr(plan, "tile_size", lambda *_: 128)
    serial = run(**keys, out_dir="serial")

    def noting(*values):
        Path(f"{os.getpid()}.pid").touch()
        return products(*values)

    monkeypatch.setattr(RMCleanStage, "products", noting)
    for module in (execute, process):
        monkeypatch.setattr(module, "feeds_gpu", lambda _: True)
    assert_same_maps(run(**keys, workers=5), serial)
    assert os.getpid() not in (cleaners := [int(path.stem) for path in Path().glob("*.pid")])
    assert cleaners


def test_qu_fits_in_a_gpus_larger_groups_agree():
    rng, rm = np.random.default_rng(0), np.linspace(-100, 100, 6)
    data = observed(component(POSSUM, rm), np.geomspace(10, 400, len(rm)), rng)[0]
    keys = {"stages": "qufit", "qufit_models": "thin, screen", "phi_max": 300, "device": "cpu"}

    def fitted():
        with mock.patch.object(Fitter, "group", autospec=True, side_effect=Fitter.group) as group:
            return rmdl_task.analyse(POSSUM.freq_hz, data.real, data.imag, 1.0, **keys)["qufit"], group.call_count

    expected, groups = fitted()
    with as_on_a_gpu():
        found, fewer_groups = fitted()
    assert fewer_groups == 1 < groups
    np.testing.assert_allclose(found["ln_evidence"], expected["ln_evidence"], atol=0.4)
    assert (np.abs(found["rm_1"] - expected["rm_1"]) < 0.15 * (expected["rm_1_hi"] - expected["rm_1_lo"])).all()


@pytest.mark.parametrize("spectra, fitted", [(20, 1000), (100, 1000), (300, 35)])
def test_a_tile_read_in_pieces_gives_the_same(spectra, fitted, monkeypatch):
    """The pieces are parts of a row, or whole rows, and their detections are fitted in several goes."""
    keys = {**busy_field(24), "stages": "rmclean, unet, cnn, qufit", "qufit_models": "thin", "galactic_rm": 5}
    whole = run(**keys, out_dir="whole")
    monkeypatch.setattr(plan, "_spectra_that_fit", lambda setup, products, channels: spectra if channels else 10**6)
    monkeypatch.setattr(detection, "batch_size", lambda *_: fitted)
    pieces = run(**keys)
    assert_same_maps(whole, pieces, exact=False)
    for table, column in (("unet_components", "rm"), ("qufit", "rm_1")):
        for name in ("x", "y", column):
            np.testing.assert_allclose(pieces[table][name], whole[table][name], atol=0.1)


@pytest.mark.parametrize("band", [MGCLS, POSSUM], ids=["channels", "bins"])
@pytest.mark.parametrize("stages", ["synthesis, rmclean", "rmclean, unet, cnn"])
def test_spectra_that_are_postponed_get_the_same_products(band, stages, monkeypatch):
    """A few spectra in each batch have a spike, a distant component or a third one."""
    rng, count = np.random.default_rng(3), 32 * 32
    rm, kind = rng.uniform(-100, 100, count), rng.integers(0, 40, count)
    sky = component(band, rm) + 0.6 * (kind < 14) * component(band, rm + 1.5 * band.resolution_radm2)
    sky += 0.5 * (kind % 14 == 0) * component(band, rm - 5 * band.resolution_radm2)
    data = SIGMA * (60 / len(band) ** 0.5 * sky + noise(rng, len(band), count))
    data[5, kind == 39] += 200 * SIGMA
    np.savetxt("noise.txt", np.full(len(band), SIGMA))
    keys = {**write(data.reshape(-1, 32, 32), None, band), "noise_file": "noise.txt", "phi_max": 500, "stages": stages}
    whole = run(**keys, out_dir="whole")
    monkeypatch.setattr(plan, "_spectra_that_fit", lambda setup, products, channels: 256 if channels else 10**6)
    monkeypatch.setattr(plan, "tile_size", lambda *_: count)
    monkeypatch.setattr(detection, "_RARE_STEP_SHARE", 0.1)
    with mock.patch.object(detection, "explain", wraps=detection.explain) as explain:
        in_batches = run(**keys)
    assert sum(len(call.args[1]) for call in explain.call_args_list) > count + 20
    assert (in_batches["flags"] == whole["flags"]).all()
    for name in ("snr", "phiPeakPIfit_rm2"):
        np.testing.assert_allclose(in_batches[name], whole[name], atol=0.01)
    if "unet" in stages:
        assert_same_maps(whole, in_batches, exact=False)
        for name in ("x", "y", "rm"):
            np.testing.assert_allclose(in_batches["unet_components"][name], whole["unet_components"][name], atol=0.1)


def test_a_callers_low_precision_changes_nothing_and_is_kept():
    data = observed(component(BAND, np.linspace(-50, 50, 300)), 500, np.random.default_rng(0))[0]

    def analysed():
        return rmdl_task.analyse(BAND.freq_hz, data.real, data.imag, 1.0, stages="unet, cnn", device="cpu")

    frozen, expected, environment = gc.get_freeze_count(), analysed(), dict(os.environ)
    torch.set_float32_matmul_precision("medium")
    try:
        found = analysed()
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    for name in ("snr", "unet_rm", "cnn_p_complex"):
        np.testing.assert_array_equal(found[name], expected[name])
    assert gc.isenabled() and gc.get_freeze_count() <= frozen and dict(os.environ) == environment


def test_only_the_command_tunes_the_heap_and_the_garbage_collector(monkeypatch):
    calls, keys = [], {**write(), **QUIET, "stages": "synthesis", "phi_max": 300, "overwrite": True}
    monkeypatch.setattr(tuning, "_tuned", False)
    monkeypatch.setattr(tuning.platform, "libc_ver", lambda: calls.append("heap") or ("", ""))
    for name in ("freeze", "unfreeze", "disable", "collect"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: calls.append(name))
    rmdl_task.run(**keys | {"workers": 2})
    rmdl_task.analyse(BAND.freq_hz, np.ones(len(BAND)), np.ones(len(BAND)), 1.0, stages="synthesis", device="cpu")
    assert not calls
    assert cli.main([f"{key}={value}" for key, value in (keys | {"out_dir": "command"}).items()]) == 0
    assert {"heap", "disable"} <= set(calls)
