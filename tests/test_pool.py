"""The pool stage, `apertures` and `redshift`, on faint emission whose truth is known."""

import contextlib
import logging
import re
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from fields import SIGMA, refusal, run
from scipy import ndimage, stats
from signals import component

import rmdl_task
from rmdl_task.analysis.stages import pool
from rmdl_task.cli import tools
from rmdl_task.driver import map_stages
from rmdl_task.driver.execute import execute
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.imaging.noise.pixel_correlation import PixelCorrelation, measure_pixel_correlation
from rmdl_task.imaging.pooling.lattice import Lattice
from rmdl_task.imaging.pooling.scales import equivalent_snr, power_threshold
from rmdl_task.tools.mock_cubes import write_mock_cubes

BEAM, SHAPE, FRACTION, REDSHIFT = 4.0, (150, 161), 0.25, 0.5
WIDTH, NOISE = BEAM / 2.3548, SIGMA / 12**0.5
Y, X = np.indices(SHAPE)
# A faint slab whose RM changes sign at x = 80, a bright point, a blank, and an unpolarised source that leaks.
RM = np.where(X < 80, 60 + 0.3 * (Y - 35), -70.0)
SLAB, POINT, LEAKY, BLANK = np.s_[16:54, 16:144], (85, 30), np.s_[120:145, 100:150], np.s_[30:36, 40:50]
SNR = ndimage.gaussian_filter(3.0 * ((abs(Y - 35) < 25) & (abs(X - 80) < 70)), WIDTH)
SNR += 100 * np.exp(-((Y - POINT[0]) ** 2 + (X - POINT[1]) ** 2) / (2 * WIDTH**2))
REGIONS = """image
box(46,36,52,36,0) # text={left}
circle(31,86,9) # text={point}
box(110,90,80,30,0) # text={empty}
circle(900,900,5) # text={Bo\u00f6tes <b>}
"""


def beam_noise(rng, *shape, width=WIDTH / 2**0.5):
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), width, mode="wrap", axes=(-2, -1))
    return smooth / smooth.std()


def complex_noise(rng, *shape, **keys):
    return beam_noise(rng, *shape, **keys) + 1j * beam_noise(rng, *shape, **keys)


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pool"), np.random.default_rng(1)
    spectral_shape = (MGCLS.freq_hz[:, None, None] / MGCLS.reference_hz) ** -0.7
    signal = NOISE * SNR * component(MGCLS, RM.ravel(), 0.5).reshape(-1, *SHAPE) * spectral_shape
    total = NOISE * SNR / FRACTION * spectral_shape
    total[:, *LEAKY] += 700 * NOISE * spectral_shape
    signal[:, *LEAKY] += 0.004 * total[:, *LEAKY]
    signal += SIGMA * complex_noise(rng, 12, *SHAPE)
    signal[:, *BLANK] = np.nan
    signal[3, 100:108, :70] += 3 * SIGMA  # interference, too faint to be a spike
    signal[5, 25, 110] += 300 * SIGMA
    keys = write_mock_cubes(folder, MGCLS, signal, total + SIGMA * beam_noise(rng, 12, *SHAPE), BEAM)
    (folder / "r.reg").write_text(REGIONS, encoding="utf-8")
    np.savetxt(folder / "noise.txt", np.full(12, SIGMA))
    keys |= {"noise_file": folder / "noise.txt", "stages": "pool", "galactic_rm": "10 +- 2", "redshift": REDSHIFT}
    with contextlib.chdir(folder):
        return keys, run(**keys, apertures="r.reg")


def test_faint_emission_gets_right_values_with_honest_errors(field):
    found = field[1]
    miss, valid = np.abs(found["pool_rm"] - RM)[SLAB], np.isfinite(found["snr"][SLAB])
    assert np.mean(np.isfinite(found["unet_rm"][SLAB])) < 0.1
    assert np.mean(miss[valid] < 20) > 0.96
    assert np.mean(miss > 20) < 0.01
    assert np.mean((miss < found["pool_rm_err"][SLAB])[valid]) == pytest.approx(0.7, abs=0.1)
    assert np.nanmean(found["pool_pol_int"][SLAB]) == pytest.approx(3 * NOISE, rel=0.06)
    assert np.nanmean(found["pool_frac_pol"][SLAB]) == pytest.approx(FRACTION, rel=0.06)
    turn = (found["pool_b_angle"][SLAB] - np.degrees(0.5)) % 180 - 90
    assert abs(np.nanmedian(turn)) < 4
    assert np.mean((np.abs(turn) < found["pool_pol_angle_err"][SLAB])[valid]) == pytest.approx(0.7, abs=0.12)
    assert 1.4 < np.nanmedian(found["pool_scale"][SLAB]) < 2.3


def test_a_change_of_sign_stays_sharp(field):
    rm = field[1]["pool_rm"][SLAB[0]]
    assert np.mean(rm[:, 74:78] > 30) > 0.9 < np.mean(rm[:, 82:86] < -40)
    assert not (np.abs(rm[:, 74:86]) < 25).any()


def test_bright_pixels_keep_their_values_and_nothing_spreads(field):
    found = field[1]
    bright = found["snr"] > 8
    for name in ("rm", "rm_err", "pol_int", "frac_pol", "b_angle"):
        np.testing.assert_allclose(found[f"pool_{name}"][bright], found[f"unet_{name}"][bright], 1e-6)
    assert found["pool_scale"][POINT] == 1
    empty = ndimage.distance_transform_edt(SNR < 0.3) > BEAM
    assert np.mean(np.isfinite(found["pool_rm"][empty])) < 0.003


def test_blanks_spikes_and_leakage_are_respected(field):
    found = field[1]
    flags = found["pool_flags"]
    assert np.isnan(found["pool_rm"][BLANK]).all()
    assert (flags[BLANK] == Flag.NO_DATA).all()
    assert flags[25, 110] & Flag.OUTLIER
    assert np.abs(found["pool_rm"][22:29, 107:114] + 70).max() < 15
    assert np.mean(flags[LEAKY] & Flag.LEAKAGE > 0) > 0.9


def test_residuals_and_the_rest_frame(field):
    found = field[1]
    np.testing.assert_allclose(found["pool_rm_residual"], found["pool_rm"] - 10, atol=1e-4)
    np.testing.assert_allclose(found["pool_rm_residual_err"], np.hypot(found["pool_rm_err"], 2), 1e-5)
    for name in ("pool_rm_residual", "unet_rm_residual", "unet_rm_dispersion"):
        for end in ("", "_err"):
            np.testing.assert_allclose(found[f"{name}_rest{end}"], 2.25 * found[name + end], 1e-5)
    assert found.header("pool_rm_residual_rest")["REDSHIFT"] == REDSHIFT
    assert found["files"]["b_vectors.reg"].read_text().count("line(") > 200


def test_apertures_give_fluxes_and_rms(field):
    left, point, empty, away = table = Table.read(field[1]["files"]["apertures"], mask_invalid=False)
    assert list(table["name"]) == ["left", "point", "empty", "Bo\\xf6tes <b>"]
    assert point["pol_flux"] == pytest.approx(100 * NOISE, abs=4 * point["pol_flux_err"])
    assert point["stokes_i_flux"] == pytest.approx(400 * NOISE, rel=0.02)
    assert left["pol_int_mean"] == pytest.approx(3 * NOISE, abs=3 * left["pol_int_mean_err"])
    assert left["frac_pol"] == pytest.approx(FRACTION, abs=3 * left["frac_pol_err"])
    # The mean of many beams, where the noise is correlated as the beam.
    assert left["stokes_i_mean_err"] == pytest.approx(NOISE / left["n_beams"] ** 0.5, rel=0.15)
    assert left["rm_mean"] == pytest.approx(60, abs=3 * left["rm_mean_err"])
    assert left["rm_scatter"] == pytest.approx(0.3 * 36 / 12**0.5, abs=3 * left["rm_scatter_err"])
    assert left["rm_residual_rest"] == pytest.approx(2.25 * (left["rm_mean"] - 10))
    assert abs(empty["pol_int_mean"]) < 3 * empty["pol_int_mean_err"] < 0.4 * NOISE
    assert np.isnan([empty["rm_mean"], empty["frac_pol"], away["pol_flux"]]).all()
    assert list(table["flags"]) == [Flag.EDGE, 0, Flag.FAINT_STOKES_I, Flag.NO_DATA | Flag.EDGE]


def test_small_blocks_on_two_workers_and_a_resume_give_the_same_maps(field, monkeypatch, caplog):
    keys, whole = field
    monkeypatch.setattr(pool, "_SIDES_IN_MARGINS", (1, 2))
    monkeypatch.setattr(pool, "_SIDE_PIXELS", 60)

    def interrupted(function, jobs, settings, **keys):
        yield from execute(function, jobs[:3], settings, **keys)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(map_stages, "execute", interrupted)
        run(**keys, workers=2)
    with caplog.at_level(logging.INFO):
        resumed = run(**keys, workers=2)
    left, blocks = map(int, re.findall(r"The pool stage: (\d+) of (\d+)", caplog.text)[-1])
    assert left == blocks - 3 > 3
    for name in (name for name in whole["files"] if name.startswith("pool_")):
        np.testing.assert_allclose(resumed[name], whole[name], 2e-3, 1e-3 * np.nanstd(whole[name]), err_msg=name)


def test_extended_emission_can_be_injected(field):
    keys = field[0]
    empty = SIGMA * complex_noise(np.random.default_rng(2), 12, 110, 165, width=0.9)
    run(**write_mock_cubes(Path(), MGCLS, empty), noise_file=keys["noise_file"])
    assert tools(["inject", "out", "--extended", "--count", "5", "--rm-rms", "5"]) == 0
    table = Table.read("rmdl_injection/extended_injection.fits")
    (row,) = table[table["true_snr"] == 3]
    assert row["unet_right"] < 0.15 * row["n_pixels"] < 0.9 * row["n_pixels"] < row["pool_right"]
    assert row["pool_pol_int_ratio"] == pytest.approx(1, abs=0.15)
    assert tools(["inject", "out", "--rm-rms", "5"]) == tools(["inject", "out", "--extended", "--count", "1"]) == 2


def test_pooling_needs_images():
    assert "needs maps" in refusal(spectra="a.txt", stages="pool")
    with pytest.raises(rmdl_task.InputError, match="need images"):
        rmdl_task.analyse(MGCLS.freq_hz, np.ones(12), np.ones(12), 1.0, stages="pool")


@pytest.mark.parametrize("width", [0.8, 2.0])
def test_the_correlation_of_the_noise_is_measured_under_emission(width):
    rng = np.random.default_rng(0)
    emission = 3 * component(MGCLS, 40 + 0.2 * X[:64, :64].ravel(), 0.3).reshape(12, 64, 64)
    patches = [emission + complex_noise(rng, 12, 64, 64, width=width) for _ in range(4)]
    found = measure_pixel_correlation(patches, MGCLS, 300, 12)
    assert found.fwhm_pixels == pytest.approx(2.3548 * 2**0.5 * width, rel=0.04)
    assert found.variance_after(4 * np.eye(2)) == pytest.approx(width**2 / (width**2 + 4), rel=0.1)


def test_the_noise_of_smoothed_cells_is_right_beside_blanks():
    rng, correlation = np.random.default_rng(0), PixelCorrelation.gaussian(WIDTH**2 * np.eye(2), 10)
    lattice, valid = Lattice((BEAM, BEAM), correlation), (rng.random((24, 24)) < 0.9) & (X[:24, :24] > 6)
    cells, count = lattice.binned(beam_noise(rng, 3000, 32, 32)[:, :24, :24] * valid), lattice.binned(valid)
    for beams in (0, 1, 1.7):
        ratio = lattice.smoothed(cells, beams).var(0)[count > 0] / lattice.variance(count, beams)[count > 0]
        assert np.abs(ratio - 1).max() < 0.16
        assert ratio.mean() == pytest.approx(1, abs=0.03)


def test_significance_of_a_mean_power():
    np.testing.assert_allclose(equivalent_snr(np.array([9.0, 30, 2000]), np.ones(3)) ** 2, [9, 30, 2000], 1e-4)
    samples = np.array([1.0, 6, 50])
    np.testing.assert_allclose(equivalent_snr(power_threshold(5, samples), samples), 5, 1e-3)
    # Unequal weights leave a heavier tail than as many equal ones.
    assert (power_threshold(5, samples[1:]) > stats.chi2.isf(np.exp(-12.5), 2 * samples[1:]) / samples[1:]).all()
