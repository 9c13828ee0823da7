"""Leakage and the ionosphere, for every kind of input. What is put in on top of a sky must come out again."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from fields import BAND, FLUX, RM, SHAPE, SIGMA, X, Y, edit, point_source, refusal, run, set_cards, write
from FRion.correct import apply_correction_to_files
from signals import C, component

import rmdl_task
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.inputs.ionosphere import correction_in_history, open_ionosphere
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import mock_header

LAMBDA_SQ = (C / BAND.freq_hz) ** 2
# An RM that drifts from -2 to -12 rad/m2 in the course of the observation.
THETA = np.exp(-14j * LAMBDA_SQ) * np.sinc(10 * LAMBDA_SQ / np.pi)
CUBE_WCS = WCS(mock_header(BAND, "Q", SHAPE)).celestial
BOX = {"region": [X - 3, Y - 2, X + 4, Y + 2]}
PIXEL = (2, 3)


def write_prediction(freq_hz=BAND.freq_hz, theta=THETA):
    np.savetxt("frion.txt", np.c_[freq_hz, theta.real, theta.imag])
    return "frion.txt"


def noise_file():
    np.savetxt("noise.txt", np.full(len(BAND), SIGMA))
    return {"noise_file": "noise.txt"}


def leakage(x, y, freq_hz):
    """Linear in each, so that interpolation is exact."""
    return (0.03 + 0.002 * (x - X) - 0.04j + 0.003j * (y - Y)) * freq_hz / 1e9


def write_leakage(form, freq_hz=(0.85e9, 1.2e9, 1.55e9)):
    wcs, shape = CUBE_WCS, SHAPE
    if form == "galactic":
        wcs, shape, centre = WCS(naxis=2), (21, 21), CUBE_WCS.pixel_to_world(X, Y).galactic
        wcs.wcs.ctype, wcs.wcs.crval = ["GLON-TAN", "GLAT-TAN"], [centre.l.deg, centre.b.deg]
        wcs.wcs.cdelt, wcs.wcs.crpix = [-0.005, 0.005], [10.3, 11.4]
    pixels = CUBE_WCS.world_to_pixel(wcs.pixel_to_world(*np.indices(shape)[::-1]))
    values, header = leakage(*pixels, np.array(freq_hz)[::-1, None, None]), wcs.to_header()
    header.update(WCSAXES=3, CTYPE3="FREQ", CRPIX3=1, CRVAL3=freq_hz[-1], CDELT3=freq_hz[0] - freq_hz[1])
    header.update(BUNIT="%" if form == "percent" else "")
    for stokes, part in (("q", values.real), ("u", values.imag)):
        fits.writeto(f"l{stokes}.fits", part * (100 if form == "percent" else 1), header, overwrite=True)
    return {"leakage_q": "lq.fits", "leakage_u": "lu.fits"}


def spoilt(theta):
    polarisation, total = point_source()
    share = leakage(*np.indices(SHAPE)[::-1], BAND.freq_hz[:, None, None])
    return polarisation * theta[:, None, None] + share * total, total


@pytest.mark.parametrize("form", ["same_grid", "galactic", "percent"])
def test_every_stage_sees_the_sky_again(form):
    keys = {**BOX, **noise_file(), "stages": "synthesis, unet"}
    clean = run(**write(), **keys, out_dir="clean")
    found = run(**write(*spoilt(np.exp(-8j * LAMBDA_SQ))), **write_leakage(form), ionosphere=-4, **keys)
    for name, tolerance in (("unet_rm", 0.01), ("FDF_peakRM", 0.01), ("unet_pol_angle", 0.05), ("FDF_maxPI", 1e-5)):
        assert found[name][PIXEL] == pytest.approx(clean[name][PIXEL], abs=tolerance), name
    header = found.header("unet_rm")
    assert (header["LEAKCORR"], header["IONO_RM"], clean.header("unet_rm")["IONOCORR"]) == (True, -4, False)


def test_a_prediction_does_what_frion_does_and_never_twice():
    polarisation, total = point_source()
    keys = write(polarisation * THETA[:, None, None], total) | BOX
    ours = run(**keys, **noise_file(), ionosphere=write_prediction(BAND.freq_hz[::-1], THETA[::-1]), catalogue=True)
    apply_correction_to_files("Q.fits", "U.fits", write_prediction(), "Qc.fits", "Uc.fits")
    np.savetxt("raised.txt", SIGMA / np.abs(THETA))
    keys |= {"stokes_q": "Qc.fits", "stokes_u": "Uc.fits", "noise_file": "raised.txt"}
    theirs = run(**keys, out_dir="theirs", catalogue=True)
    for name in ("noise", "snr", "unet_rm", "unet_rm_err", "unet_pol_int"):
        assert ours[name][PIXEL] == pytest.approx(theirs[name][PIXEL], rel=2e-3), name
    assert ours.header("snr")["LAMSQ0"] == pytest.approx(theirs.header("snr")["LAMSQ0"])
    for name in ("ionosphere", "noise_chan"):
        assert ours["catalogue"][name][0] == pytest.approx(theirs["catalogue"][name][0])
    with pytest.raises(rmdl_task.InputError, match="already corrected"):
        run(**keys, ionosphere=1)


def test_spectra_and_arrays_are_corrected_alike():
    total = 10 * FLUX * (BAND.freq_hz / 1e9) ** -0.7
    seen = FLUX * component(BAND, RM, 0.4)[:, 0] * THETA + (0.03 - 0.04j) * total
    errors = np.full((len(BAND), 3), [10 * SIGMA, SIGMA, SIGMA])
    np.savetxt("a.txt", np.c_[BAND.freq_hz, total, seen.real, seen.imag, errors][1:])
    Path("where.csv").write_text(
        "name,ra,dec\na," + CUBE_WCS.pixel_to_world(X, Y).icrs.to_string(precision=8).replace(" ", ",")
    )
    keys = {"leakage_q": "3%", "leakage_u": -0.04, "ionosphere": write_prediction(), "stages": "unet", "phi_max": 300}
    row = Table.read(run(spectra="a.txt", **keys)["files"]["spectra"])[0]
    arrays = [values[1:] for values in (BAND.freq_hz, seen.real, seen.imag, errors[:, 1], total, errors[:, 0])]
    found = rmdl_task.analyse(*arrays, **keys)
    variance = (SIGMA**2 + 0.05**2 * (10 * SIGMA) ** 2 / 2) / np.abs(THETA[1:]) ** 2
    for each in (row, found):
        assert each["noise"] == pytest.approx((1 / variance).sum() ** -0.5, rel=1e-4)
        assert each["lambda0_sq"] == pytest.approx(np.average(LAMBDA_SQ[1:], weights=1 / variance), rel=1e-4)
        assert (each["unet_rm"], each["unet_pol_angle"]) == pytest.approx((RM, np.degrees(0.4)), abs=0.1)

    maps = write_leakage("galactic")
    seen += (leakage(X, Y, BAND.freq_hz) - (0.03 - 0.04j)) * total
    np.savetxt("a.txt", np.c_[BAND.freq_hz, total, seen.real, seen.imag, errors])
    row = Table.read(run(spectra="a.txt", positions="where.csv", **keys | maps)["files"]["spectra"])[0]
    assert (row["unet_rm"], row["unet_n_components"]) == pytest.approx((RM, 1), abs=0.1)
    with pytest.raises(rmdl_task.InputError, match="no positions"):
        run(spectra="a.txt", **maps)


def test_a_corrected_field_may_have_an_empty_catalogue():
    keys = write() | write_leakage("same_grid") | noise_file() | BOX
    assert not len(run(**keys, ionosphere=2, threshold=1e5, catalogue=True)["catalogue"])


def test_where_the_leakage_is_unknown_nothing_is_given(caplog):
    keys = write(*spoilt(np.ones(len(BAND)))) | write_leakage("same_grid")
    edit(["lq"], lambda file: file[0].data[..., X + 1 :].fill(np.nan))
    found = run(**keys, **BOX, **noise_file())
    assert (found["flags"][:, 4:] & 1).all() and not (found["flags"][:, :4] & 1).any()
    assert "unknown at 50%" in caplog.text


@pytest.mark.parametrize(
    ("keys", "flagged"), [({}, True), ({"leakage_u": 1e-4}, False), ({"leakage_u": 1e-4, "leakage_limit": 0.01}, True)]
)
def test_after_a_correction_less_is_taken_for_leakage(keys, flagged):
    total = np.full(len(BAND), 5.0)
    columns = BAND.freq_hz, total, 0.006 * total, 0 * total, *[0 * total + SIGMA] * 3
    np.savetxt("a.txt", np.transpose(columns), header="freq I Q U dI dQ dU")
    found = rmdl_task.analyse(BAND.freq_hz, 0.006 * total, 0 * total, SIGMA, total, stages="unet", **keys)
    for flags in (found["flags"], run(spectra="a.txt", **keys)["spectra"]["flags"][0]):
        assert bool(flags & Flag.LEAKAGE) == flagged


def unpolarised(rm_radm2, share=0.006):
    """Q + iU and I of a source that only leaks, once an ionosphere of this RM has been removed."""
    total = point_source()[1]
    total = np.where(total > 8 * SIGMA, 60, 1) * total
    noise = np.random.default_rng(5).normal(0, SIGMA, (2, *total.shape))
    return share * total * np.exp(-2j * rm_radm2 * LAMBDA_SQ)[:, None, None] + noise[0] + 1j * noise[1], total


def source_list():
    where = CUBE_WCS.pixel_to_world(X, Y).icrs
    Path("list.csv").write_text(f"name,ra,dec\na,{where.ra.deg},{where.dec.deg}")
    return {"sources": "list.csv", "background": "none", **noise_file()}


def spinifex_table(rm_radm2):
    theta = np.exp(2j * rm_radm2 * LAMBDA_SQ)
    table = Table({"freq": BAND.freq_hz, "theta_real": theta.real, "theta_imag": theta.imag}, units={"freq": "Hz"})
    return fits.BinTableHDU(table, fits.Header({"RM": rm_radm2}), name="SPINIFEX_IONORM")


def test_leakage_is_found_where_spinifex_has_turned_it():
    keys = write(*unpolarised(25.0)) | noise_file()
    edit("QU", lambda file: file.append(spinifex_table(25.0)))
    assert run(**keys, **BOX)["flags"][PIXEL] & Flag.LEAKAGE
    assert run(**keys, **BOX, leakage_q=0.006)["snr"][PIXEL] < 4.5
    (row,) = run(**keys | source_list(), catalogue=True)["catalogue"]
    assert row["flags"] & Flag.LEAKAGE and (row["ionosphere"], row["ionosphere_rm"]) == ("spinifex", 25)
    assert run(spectra="out/polspectra.fits", leakage_q=0.006, out_dir="again")["spectra"]["snr"][0] < 4.5
    with pytest.raises(rmdl_task.InputError, match="already corrected"):
        run(**keys, ionosphere=1)


@pytest.mark.parametrize("ionosphere", [25, "a.ionorm.fits"])
def test_a_rerun_remembers_where_the_leakage_lies(ionosphere):
    spinifex_table(25.0).writeto("a.ionorm.fits")
    first = run(**write(*unpolarised(0)), **source_list(), ionosphere=ionosphere, catalogue=True)
    for row in (first["spectra"][0], run(spectra="out/polspectra.fits", out_dir="again")["spectra"][0]):
        assert row["flags"] & Flag.LEAKAGE and row["ionosphere_rm"] == pytest.approx(25)
    assert first["catalogue"]["ionosphere"][0] == ("Constant RM" if ionosphere == 25 else "spinifex")


def test_each_row_of_a_table_has_its_own_leakage():
    total, removed, shares = (
        np.full((4, len(BAND)), 5.0),
        np.array([[25.0], [-20], [0], [0]]),
        [0.006, 0.006, 0.03, 0.03],
    )
    seen = np.c_[shares] * total * np.exp(-2j * removed * LAMBDA_SQ)
    columns = {"freq": [BAND.freq_hz] * 4, "stokesI": total, "stokesQ": seen.real, "stokesU": seen.imag}
    columns |= {f"stokes{name}_error": 0 * total + SIGMA for name in "IQU"}
    columns |= {"ionosphere_rm": removed[:, 0], "leakage": np.c_[[np.nan, 0.001, 0.025, 0.002]] + 0 * total}
    Table(columns | {"ra": [1.0] * 4, "dec": [2.0] * 4}).write("table.fits")
    found = run(spectra="table.fits", catalogue=True)["catalogue"]
    assert (found["flags"] & Flag.LEAKAGE > 0).tolist() == [True, True, True, False]
    np.testing.assert_allclose(found["leakage"], [np.nan, 0.001, 0.025, 0.002])
    assert not run(spectra="table.fits", leakage_limit=0.01)["spectra"]["flags"][2] & Flag.LEAKAGE


def test_gaps_in_stokes_i_cost_no_channel_and_other_losses_are_logged(caplog):
    total = 10 * FLUX * (BAND.freq_hz / 1e9) ** -0.7
    seen, gaps = FLUX * component(BAND, RM, 0.4)[:, 0] + 0.05 * total, np.isin(np.arange(len(BAND)), [0, 7, 8, 9])
    errors = np.full((len(BAND), 3), SIGMA)
    np.savetxt("a.txt", np.c_[BAND.freq_hz, np.where(gaps, np.nan, total), seen.real, seen.imag, errors])
    flagged = write_prediction(theta=np.where(np.arange(len(BAND)) == 20, 0, 1 + 0j))
    (row,) = run(spectra="a.txt", leakage_q=0.05, ionosphere=flagged)["spectra"]
    assert (row["n_channels"], row["unet_rm"], row["unet_n_components"]) == pytest.approx((22, RM, 1), abs=0.05)
    assert "4.17% of the data, where Q and U are dropped: Stokes I is blank" in caplog.text
    assert "Dropped the channel at 1412.5 MHz" in caplog.text

    polarisation, total = point_source()
    total[:6], total[10] = np.nan, np.nan
    run(**write(polarisation, total), **BOX, **noise_file(), leakage_q=0.01)
    assert "25% of the data, where Q and U are dropped: Stokes I is blank" in caplog.text


def titled_prediction(titles, *columns):
    np.savetxt("theta.txt", np.transpose(columns), header=titles)
    return "theta.txt"


def test_a_prediction_is_read_by_its_titles():
    file = titled_prediction(
        "Im(Theta) channel freq(MHz) Re(Theta)", THETA.imag, range(24), BAND.freq_hz / 1e6, THETA.real
    )
    np.testing.assert_allclose(open_ionosphere(file).theta(BAND), THETA)


def off_the_sky(**cards):
    fits.writeto("lq.fits", np.full(SHAPE, 0.01), fits.Header(cards))
    return "lq.fits"


def far_away():
    keys = write_leakage("galactic")
    set_cards(["lq", "lu"], CRVAL2=10.0)
    return keys


def in_percent_unlabelled():
    keys = write_leakage("percent")
    set_cards(["lq"], BUNIT="")
    return keys


def two_columns():
    np.savetxt("rms.txt", np.c_[np.arange(5), np.ones(5)])
    return {"ionosphere": "rms.txt"}


REFUSED = {
    "other_band": (lambda: {"ionosphere": write_prediction(BAND.freq_hz + 1e8)}, "other channels"),
    "cut_short": (lambda: {"ionosphere": write_prediction(BAND.freq_hz[:-1], THETA[:-1])}, "none is at 1487.5"),
    "finer": (lambda: {"ionosphere": write_prediction(even_band(9e8, 15e8, 72).freq_hz, np.ones(72) + 0j)}, "narrower"),
    "not_theta": (lambda: {"ionosphere": write_prediction(theta=3 * THETA)}, "|Theta|"),
    "time_series": (two_columns, "2 columns"),
    "amplitude_and_phase": (
        lambda: {"ionosphere": titled_prediction("freq amp phase", BAND.freq_hz, 0 * LAMBDA_SQ + 0.9, LAMBDA_SQ)},
        "titles freq, amp, phase",
    ),
    "model_of_the_beam": (lambda: {"leakage_q": off_the_sky(CTYPE1="X", CTYPE2="Y", CDELT1=0.1)}, "sky WCS"),
    "bare_array": (lambda: {"leakage_q": off_the_sky()}, "sky WCS"),
    "noise_of_other_pixels": (lambda: {"noise_map": off_the_sky(CDELT1=0.1, CDELT2=0.1)}, "other pixels"),
    "no_stokes_i": (lambda: {"leakage_q": 0.01, "stokes_i": None}, "Give Stokes I"),
    "narrow_leakage": (lambda: write_leakage("same_grid", (0.9e9, 1e9, 1.1e9)), "covers them"),
    "far_away": (far_away, "overlap"),
    "percent": (in_percent_unlabelled, "percent"),
    "one_map_twice": (lambda: write_leakage("same_grid") | {"leakage_u": "lq.fits"}, "same data"),
    "no_such_file": (lambda: {"leakage_q": "nowhere.fits"}, "no such file"),
}


@pytest.mark.parametrize(("make", "words"), REFUSED.values(), ids=REFUSED)
def test_refusals(make, words):
    assert words in refusal(**write() | make())


@pytest.mark.parametrize("typed", ["leakage_q=0,003", "leakage_u=2", "ionosphere=2.5 rad/m2", "ionosphere=inf"])
def test_doubtful_numbers_are_refused(typed):
    with pytest.raises(rmdl_task.InputError, match="decimal point"):
        read_settings(None, dict([typed.split("=")]))


def test_only_a_history_that_claims_the_correction_counts():
    assert correction_in_history(["Imaged", "Ionospheric RM removed with spinifex"])
    assert not correction_in_history(["Not corrected for the ionosphere", "ionosphere = quiet", "Corrected the beam"])
    assert not correction_in_history(["Ionospheric phases corrected with killMS", "Applied ionospheric TEC screens"])
    assert correction_in_history(["Ionospheric phase and Faraday rotation corrected", "b"])
    assert correction_in_history(["Corrected for the ionosphere"])
