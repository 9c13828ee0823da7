"""The worked examples of CONTRIBUTING.md, followed to the letter on a copy of the package."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from signals import C, angle_offset, noise

import rmdl_task
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band

PAGE = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")
WIDE, NARROW, COUNT = even_band(700e6, 1800e6, 48), even_band(800e6, 1088e6, 48), 12
RM, ANGLE_DEG, BASE_RADM2, WAVE_PERIOD_HZ = 70.0, 30.0, 60.0, 150e6
ANALYSE_EACH = """
import pickle, sys, rmdl_task
pickle.dump([rmdl_task.analyse(**keys) for keys in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


def follow_the_page(root):
    """Writes each example to the file that it names, and makes the edits to the table that the page asks for."""
    shutil.copytree(Path(rmdl_task.__file__).parent, root / "rmdl_task")
    for path, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (root / path).write_text(code, encoding="utf-8")
    edits = re.findall(r"open `(\S+)`.* Add `(.+)` to its imports, and `(.+)` to the end of `(\w+)`", PAGE)
    assert len(edits) == 2
    for path, import_line, entry, table in edits:
        text = (root / path).read_text(encoding="utf-8").replace("\nfrom ", f"\n{import_line}\nfrom ", 1)
        text = re.sub(rf"^({table} = \(.*?),?\s*\)$", rf"\1, {entry})", text, count=1, flags=re.MULTILINE | re.DOTALL)
        (root / path).write_text(text, encoding="utf-8")


def observation(band, rng, depths_radm2, fluxes, gain=1.0):
    """The arguments of `analyse` for a sum of thin components with an index of -0.7, and a noise of 1."""
    freq_hz = band.freq_hz + np.linspace(-0.45, 0.45, 10)[:, None] * band.width_hz
    phase = 2 * (np.radians(ANGLE_DEG) + (C / freq_hz[..., None]) ** 2 * depths_radm2)
    sky = (np.exp(1j * phase) @ fluxes * (freq_hz / band.reference_hz) ** -0.7).mean(0)
    data = sky[:, None] * gain + noise(rng, len(band), COUNT)
    return {"freq_hz": band.freq_hz, "q": data.real, "u": data.imag, "noise": 1.0, "phi_max": 500, "stages": "unet"}


@pytest.fixture(scope="module")
def observations():
    rng, offsets = np.random.default_rng(0), np.linspace(-1, 1, 201)
    triangle = observation(WIDE, rng, RM + offsets * BASE_RADM2 / 2, 3 * (1 - np.abs(offsets)))
    phase = 2 * np.pi * NARROW.freq_hz[:, None] / WAVE_PERIOD_HZ + rng.uniform(0, 2 * np.pi, COUNT)
    wave = observation(NARROW, rng, np.array([RM]), np.array([50.0]), 1 + 0.08 * np.cos(phase))
    return triangle | {"stages": "unet, qufit", "qufit_models": "screen, triangle", "qufit_max_width": 100}, wave


@pytest.fixture(scope="module")
def with_new_terms(observations, tmp_path_factory):
    follow_the_page(root := tmp_path_factory.mktemp("copy"))
    environment = os.environ | {"PYTHONPATH": str(root)}
    command, given = [sys.executable, "-c", ANALYSE_EACH], pickle.dumps(observations)
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, cwd=root, env=environment, check=True)
    return pickle.loads(done.stdout)


def test_the_sky_term_is_fitted_with_its_true_parameters(with_new_terms):
    results = with_new_terms[0]
    components, rows = results["unet_components"], results["qufit"]
    assert components["term"].tolist() == [b"triangle"] * COUNT
    np.testing.assert_allclose(components["delta"], BASE_RADM2, rtol=0.02)
    assert (np.abs(components["rm"] - RM) < 4 * components["rm_err"]).all()
    assert (np.abs(angle_offset(components["pol_angle"], ANGLE_DEG)) < 4 * components["pol_angle_err"]).all()

    rows = rows[rows["model"] == b"triangle"]
    assert (rows["probability"] > 0.99).all()
    np.testing.assert_allclose(rows["delta_1"], BASE_RADM2, rtol=0.02)
    np.testing.assert_allclose(rows["pol_int0_1"], 300, rtol=0.05)


def test_the_instrument_term_removes_a_bias(observations, with_new_terms):
    before, after = rmdl_task.analyse(**observations[1]), with_new_terms[1]
    assert (before["unet_n_components"] > 1).all() and (before["unet_rm_dispersion"] > 15).all()
    assert np.median(before["unet_pol_int_total"]) > 53

    assert (after["flags"] & Flag.RIPPLE > 0).all()
    assert (after["unet_n_components"] == 1).all() and (after["unet_rm_dispersion"] < 4).all()
    for name, truth in (("unet_rm_mean", RM), ("unet_pol_int_total", 50)):
        assert (np.abs(after[name] - truth) < 4 * after[f"{name}_err"]).all(), name
