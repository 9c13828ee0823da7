"""Leakage and the cross-hand phase, solved from a field's own sources."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from fields import BAND, run
from surveys import SIGMA, Sky, at_sources, write_cubes, write_table

from rmdl_task.faraday.flags import Flag
from rmdl_task.imaging.field_calibration.calibrators import choose_calibrators, compact_peaks
from rmdl_task.imaging.field_calibration.solution import solve_field


def solve(rng, sky, spectra, band=BAND, **options):
    shape = spectra[1].shape
    observed = spectra[0] + rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return solve_field(band, observed, np.ones(shape), spectra[1] + rng.standard_normal(shape), sky.offset, **options)


def assert_right(sky, rows):
    assert not np.isfinite(rows["unet_rm"][sky.fraction == 0]).any()
    assert np.std(sky.sigmas_off(rows)) < 1.35


@pytest.mark.parametrize("side", [5, 12])
def test_the_solution_is_the_truth_within_its_error(side):
    sky = Sky.draw(rng := np.random.default_rng(side), side, rm_rms=60)
    found = solve(rng, sky, sky.spectra(BAND, 0.015, 25))
    left = (found.leakage.at(BAND.freq_hz, sky.offset) - sky.share(BAND, 0.015)).mean(0)
    assert np.abs(left).max() < 0.02 / side
    assert 0.3 < np.sqrt(np.mean(np.abs(left / found.leakage.error(sky.offset)) ** 2) / 2) < 1.6
    far = np.array([3 + 0j, 300])
    assert (np.abs(found.leakage.at(BAND.freq_hz, far)).mean(0) < np.minimum(1.1 * found.leakage.error(far), 0.1)).all()
    np.testing.assert_allclose(found.mirror.phase_deg(BAND.freq_hz), 25, atol=12 / side)


@pytest.mark.parametrize("seed", range(6))
def test_a_clean_field_gets_no_correction(seed):
    sky = Sky.draw(rng := np.random.default_rng(seed), 4 + seed, rm_rms=5 + 20 * (seed % 3))
    found = solve(rng, sky, sky.spectra(BAND))
    assert (found.leakage, found.mirror) == (None, None)


@pytest.mark.parametrize(("side", "second"), [(10, 0.0), (18, 0.5)])
def test_nor_does_one_whose_sources_all_lie_near_rm_0(side, second):
    sky = Sky.draw(rng := np.random.default_rng(side), side, rm_rms=4)
    sky = replace(sky, fraction=0.02 * rng.lognormal(0, 0.9, side**2))
    other = replace(sky, rm=rng.normal(5, 30, side**2), angle=rng.uniform(0, np.pi, side**2))
    polarised, total = sky.spectra(BAND)
    found = solve(rng, sky, (polarised + second * (rng.random(side**2) < 0.3) * other.spectra(BAND)[0], total))
    assert (found.leakage, found.mirror) == (None, None)


def test_what_sources_share_away_from_rm_0_is_not_leakage():
    sky = Sky.draw(rng := np.random.default_rng(0), 7)
    alike = replace(sky, fraction=0 * sky.rm + 0.02, rm=0 * sky.rm + 0.6 * BAND.resolution_radm2, angle=0 * sky.rm)
    assert solve(rng, alike, alike.spectra(BAND)).leakage is None


def test_each_band_has_its_own_leakage():
    sky = Sky.draw(rng := np.random.default_rng(0), 9)
    true = sky.share(BAND, 0.01) * np.where(BAND.freq_hz > 1.2e9, -1j, 1)[:, None]
    polarised, total = sky.spectra(BAND)
    found = solve(rng, sky, (polarised + true * total, total), band_edges_hz=(1.2e9,))
    assert np.std(found.leakage.at(BAND.freq_hz, sky.offset) - true) < 0.001


def test_a_table_is_calibrated_and_the_solution_can_be_given_back():
    sky = Sky.draw(rng := np.random.default_rng(1), 9)
    polarised, total = sky.spectra(BAND, 0.015, 20)
    total[-2:, 1], total[:, 4] = np.nan, np.nan  # no data are lost for want of Stokes I
    sky.fraction[4] = -1  # and that one cannot be judged
    table = write_table("raw.fits", rng, sky, BAND, (polarised, total))
    solved = run(spectra=table, plots=True)
    assert_right(sky, rows := solved["spectra"])
    assert (rows["n_channels"] == len(BAND)).all()
    assert np.median((rows["unet_frac_pol"] / sky.fraction.clip(1e-9))[sky.fraction > 0]) == pytest.approx(1, abs=0.01)
    assert all(solved.header("spectra")[card] for card in ("LEAKCORR", "XYCORR"))
    assert "fig_field_leakage.png" in solved["files"]["report.html"].read_text(encoding="utf-8")
    given = dict.fromkeys(("leakage_q", "leakage_u"), solved["files"]["field_leakage"])
    again = run(spectra=table, out_dir="again", **given)["spectra"]
    assert np.nanmedian(np.abs(again["unet_rm"] - rows["unet_rm"]) / rows["unet_rm_err"]) < 0.1
    raw = run(spectra=table, field_calibration="none", out_dir="raw")
    assert "field_leakage" not in raw["files"]
    assert np.isfinite(raw["spectra"]["unet_rm"][sky.fraction == 0]).mean() > 0.5


def test_the_ionosphere_turns_leakage_and_mirror_whoever_removes_it():
    sky = Sky.draw(rng := np.random.default_rng(2), 9)
    polarised, total = replace(sky, rm=sky.rm + 20).spectra(BAND, 0.015, 25)
    assert_right(
        sky, run(spectra=write_table("raw.fits", rng, sky, BAND, (polarised, total)), ionosphere=20)["spectra"]
    )
    turned = polarised * np.exp(-40j * BAND.lambda_sq_m2)[:, None]
    assert_right(
        sky, run(spectra=write_table("b.fits", rng, sky, BAND, (turned, total), ionosphere_rm=20.0))["spectra"]
    )


def test_the_error_of_the_solution_gives_a_very_bright_source_no_rm():
    sky = Sky.draw(rng := np.random.default_rng(3), 6)
    sky.total[[3, 4]] = 6e4
    spectra, flags = sky.spectra(BAND, 0.015), int(Flag.BLENDED) * (sky.total > 1e4)  # they are no calibrators
    rows = run(spectra=write_table("raw.fits", rng, sky, BAND, spectra, extraction_flags=flags))["spectra"]
    assert np.isnan(rows["unet_rm"][3])
    assert rows["frac_pol_limit"][3] > 2 * rows["leakage_err"][3]
    assert abs(rows["unet_rm"][4] - sky.rm[4]) < 3 * rows["unet_rm_err"][4] < 3


@pytest.mark.parametrize("half_width_deg", [1e-5, 60])
def test_one_source_seen_often_and_a_whole_sky_are_no_fields(half_width_deg):
    sky = Sky.draw(rng := np.random.default_rng(4), 5, half_width_deg)
    alike = replace(sky, fraction=0 * sky.rm + 0.03, rm=0 * sky.rm, angle=0 * sky.rm)
    products = run(spectra=write_table("t.fits", rng, alike, BAND, alike.spectra(BAND)))
    np.testing.assert_allclose(products["spectra"]["unet_frac_pol"], 0.03, rtol=0.2)


def test_cubes_have_one_solution_for_maps_lists_and_regions():
    sky = Sky.draw(rng := np.random.default_rng(5), 6, 0.1)
    cubes = write_cubes("t", rng, sky, BAND, sky.spectra(BAND, 0.015), 150, 0.0048)
    listed = run(**cubes, sources="list.csv", out_dir="list")
    assert_right(sky, listed["spectra"])
    maps = run(**cubes, stages="rmclean", region=[0, 0, 149, 74], out_dir="maps")
    np.testing.assert_allclose(maps["field_leakage"], listed["field_leakage"], atol=1e-6)
    lower = replace(sky, offset=sky.offset[(sky.offset.imag < 0) & (sky.fraction == 0)])
    assert (at_sources(maps, lower, ["snr"])["snr"] < 5).all()
    again = run(spectra=listed["files"]["polspectra"], out_dir="again")
    np.testing.assert_array_equal(again["spectra"]["unet_rm"], listed["spectra"]["unet_rm"])
    assert len(fits.getdata(listed["files"]["field_leakage"], "CALIBRATORS")) == 36


def test_calibrators_are_compact_and_alone():
    y, x = np.indices((60, 160))

    def source(at_x, fwhm=4.0):
        return 16 ** -(((x - at_x) ** 2 + (y - 30.4) ** 2) / fwhm**2)

    image = source(20.3) + source(50, 8) + source(80) + 0.5 * source(86) + (x == 120) * (y == 30) + source(158)
    image += SIGMA * np.random.default_rng(0).standard_normal(x.shape)
    np.testing.assert_allclose(compact_peaks(image, np.eye(2) * (4 / 2.355) ** 2)[0], [[20.3, 30.4]], atol=0.05)


def test_calibrators_reach_the_faint_edges_of_a_field():
    position = [1, 1j] @ np.random.default_rng(0).uniform(-1, 1, (2, 5000))
    chosen = choose_calibrators(position, -np.abs(position), 0.001)
    assert len(chosen) == 500
    assert np.mean(np.abs(position[chosen]) > 1) > 0.05


def test_a_solution_leaves_alone_the_rows_without_a_position_and_those_solved_before():
    sky = Sky.draw(rng := np.random.default_rng(1), 7)
    polarised, total = sky.spectra(BAND, 0.015)
    polarised[:, 0], polarised[:, 1] = (0.2 * total[:, 0] * np.exp(160j * BAND.lambda_sq_m2), 0)
    ra, solved_before = sky.where.ra.deg.copy(), np.full(len(sky.rm), np.nan)
    ra[0], solved_before[1] = np.nan, 0.0
    table = write_table("raw.fits", rng, sky, BAND, (polarised, total), ra=ra, cross_hand_removed=solved_before)
    solved, raw = run(spectra=table), run(spectra=table, field_calibration="none", out_dir="raw")
    assert solved.header("spectra")["LEAKCORR"]
    assert solved["spectra"]["n_channels"][0] == len(BAND)
    assert solved["spectra"]["unet_rm"][0] == pytest.approx(80, abs=2)
    assert solved["spectra"]["snr"][1] == pytest.approx(raw["spectra"]["snr"][1], rel=0.01)
