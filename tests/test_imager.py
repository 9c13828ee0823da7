"""What an imager leaves in its cubes: the dirty beam, calibration residuals, seams, and noise on large scales."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from fields import SIGMA, refusal, run
from scipy import ndimage, signal
from signals import component

from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.imaging.beams import common_beam, covariance_deg2, holds
from rmdl_task.imaging.dirty_beam import Convolver
from rmdl_task.inputs.cubes import by_channel, restoring
from rmdl_task.inputs.cubes.field import open_field
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import PIXEL_DEG, mock_header, write_mock_cubes

BAND, BEAM, SIDE = even_band(900e6, 1500e6, 16), 4.0, 96
Y, X = np.indices((SIDE, SIDE))
NOISE = SIGMA / len(BAND) ** 0.5
SPECTRAL_SHAPE = (BAND.freq_hz[:, None, None] / BAND.reference_hz) ** -0.7


def gaussian(fwhm, y=SIDE // 2, x=SIDE // 2):
    return 16 ** -(((Y - y) ** 2 + (X - x) ** 2) / fwhm**2)


def beam_noise(rng, *shape, fwhm=BEAM):
    parts = ndimage.gaussian_filter(rng.standard_normal((2, *shape)), fwhm / 3.33, mode="wrap", axes=(-2, -1))
    return (parts[0] + 1j * parts[1]) / parts.std()


def observed(rng, polarisation=0, total=None, rms=1, side=SIDE):
    noise = SIGMA * rms * beam_noise(rng, 2, len(BAND), side, side)
    return write_mock_cubes(
        Path(), BAND, polarisation + noise[0], total if total is None else total + noise[1].real, BEAM
    )


def screen(rm, angle_rad=0.3):
    return component(BAND, rm, angle_rad)[..., None] * SPECTRAL_SHAPE


def apertures(keys, *shapes, **more):
    Path("regions.reg").write_text("\n".join(["image", *shapes]))
    return Table.read(run(**keys, apertures="regions.reg", **more)["files"]["apertures"], mask_invalid=False)


# A PSF with a negative skirt, which holds 55% of the flux that its Gaussian does.
PSF = 1.05 * gaussian(BEAM) - 0.05 * gaussian(3.16 * BEAM)
HALO, POINT = 5e-3 * gaussian(16, 40, 56) / gaussian(16).sum(), 0.02 * (gaussian(1, 75, 20) == 1)  # Jy/pixel


def through(beam, sky):
    return signal.fftconvolve(sky, np.pad(beam, (0, 1)), "same")


def imager_files(names="img-{channel:04}-{stokes}-{part}.fits", gain=1.0, rms=0.05):
    """The point is cleaned and the halo is not. Stokes I is four times P."""
    noise = rms * SIGMA * beam_noise(np.random.default_rng(0), 2, len(BAND), SIDE, SIDE)
    for stokes, spectrum, own in zip(
        "QUI",
        (screen(40).real, screen(40).imag, 4 * SPECTRAL_SHAPE),
        (noise[0].real, noise[0].imag, noise[1].real),
        strict=True,
    ):
        residual = spectrum * through(PSF, HALO) + own
        image = spectrum * through(gaussian(BEAM), POINT) + residual
        cubes = {"image": image, "residual": residual, "model": spectrum * POINT, "psf": PSF + 0 * image}
        header = mock_header(BAND, stokes, image.shape, BEAM)
        header["ORIGIN"] = "WSClean"
        if "channel" not in names:
            for part, cube in (cubes | {"image.pbcor": image / gain, "pb": gain + 0 * image}).items():
                fits.writeto(names.format(stokes=stokes, part=part), cube[None].astype("f4"), header)
            continue
        cubes |= {"image-pb": image / gain, "residual-pb": residual / gain} if np.ndim(gain) else {}
        for channel, header["CRVAL3"] in enumerate(BAND.freq_hz):
            for part, cube in cubes.items():
                name = names.format(channel=channel, stokes=stokes, part=part).replace(f"-{stokes}-psf", "-psf")
                fits.writeto(name, cube[None, None, channel].astype("f4"), header, overwrite=True)


def never_cleaned(keys, psf):
    """The same cubes under CASA's names, with an empty model."""
    for name in keys.values():
        values, header = fits.getdata(name, header=True)
        for part, cube in {"image": values, "residual": values, "model": 0 * values, "psf": psf + 0 * values}.items():
            fits.writeto(name.replace(".fits", f".{part}.fits"), cube, header)
    return {key: name.replace(".fits", ".image.fits") for key, name in keys.items()}


def keys_of(pattern):
    return {f"stokes_{stokes.lower()}": pattern.format(stokes) for stokes in "QUI"}


def stokes_i(keys):
    """Its first channel as a run would read it, over its spectrum; and whether it may be uncleaned."""
    field = open_field(read_settings(None, keys), Path())
    return field.observation.stacks["I"].read(slice(None), slice(None))[0] / (
        4 * SPECTRAL_SHAPE[0]
    ), field.may_be_uncleaned


def test_uncleaned_emission_gets_its_flux_from_the_psf_or_else_an_error_that_says_so():
    imager_files()
    keys = keys_of("img-*-{}-image.fits")
    (row,) = apertures(keys, "circle(57,41,24)")
    assert row["pol_flux"] == pytest.approx(HALO.sum(), rel=0.03)
    assert row["frac_pol"] == pytest.approx(0.25, rel=0.03) and not row["flags"] & Flag.UNCLEANED
    (row,) = apertures(keys, "circle(57,41,24)", psf="none")
    assert row["pol_flux"] < 0.65 * HALO.sum() and row["flags"] & Flag.UNCLEANED
    assert row["pol_flux"] == pytest.approx(HALO.sum(), abs=2 * row["pol_flux_err"])
    flags = fits.getdata("out/flags.fits") & Flag.UNCLEANED
    assert flags[40, 66] and not flags[70:81, 15:26].any()


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("{stokes}.{part}.fits", "{}.image.pbcor.fits"),
        ("img-{channel:04}-{stokes}-{part}.fits", "img-*-{}-image-pb.fits"),
    ],
)
def test_images_that_are_corrected_for_the_primary_beam(names, pattern):
    imager_files(names, gain := gaussian(120), rms=0.005)
    found, uncleaned = stokes_i(keys_of(pattern))
    true = through(gaussian(BEAM), HALO + POINT)
    assert not uncleaned
    np.testing.assert_allclose(found * gain, true, rtol=0.01, atol=0.1 * true[40, 56])


def test_restoring_in_blocks_changes_nothing(monkeypatch):
    imager_files("{stokes}.{part}.fits")
    monkeypatch.setattr(restoring, "filter_reach", lambda *_: 30)
    whole = stokes_i(keys := keys_of("{}.image.fits"))[0]
    monkeypatch.setattr(restoring, "_LARGEST_SIDE", 50)
    np.testing.assert_allclose(stokes_i(keys)[0], whole, atol=1e-7)


@pytest.mark.parametrize("more", [{}, {"psf": "none", "smooth_beam": 7 * 3600 * PIXEL_DEG}])
def test_filtered_cubes_and_their_noise_do_not_depend_on_the_workers_or_the_blocks(monkeypatch, more):
    imager_files("{stokes}.{part}.fits")
    keys = keys_of("{}.image.fits") | more
    monkeypatch.setattr(restoring, "filter_reach", lambda *_: 30)
    monkeypatch.setattr(by_channel, "_SAMPLE_SIDE", 40)
    alone = open_field(read_settings(None, keys | {"workers": 1}), Path()).observation
    monkeypatch.setattr(restoring, "_LARGEST_SIDE", 50)
    shared = open_field(read_settings(None, keys | {"workers": 4}), Path()).observation
    whole = slice(None), slice(None)
    np.testing.assert_allclose(shared.read(*whole), alone.read(*whole), atol=1e-7)
    np.testing.assert_allclose(shared.noise_factor, alone.noise_factor, rtol=1e-3)
    assert (abs(alone.noise_factor - 1) > 0.01).any()


def test_an_image_that_was_changed_after_imaging_is_not_restored(caplog):
    imager_files("{stokes}.{part}.fits")
    keys = keys_of("{}.image.fits")
    whole = stokes_i(keys)[0]
    Path("I.psf.fits").rename("elsewhere.fits")
    assert stokes_i(keys)[1] and "no PSF" in caplog.text
    np.testing.assert_array_equal(stokes_i(keys | {"psf": "elsewhere.fits"})[0], whole)
    with fits.open("Q.image.fits", "update") as file:
        file[0].data *= 1.5
    assert "changed after imaging" in refusal(**keys, psf="elsewhere.fits")


def test_a_listed_source_that_is_uncleaned_keeps_its_flux_under_a_beam_that_is_too_wide():
    rng, psf = np.random.default_rng(1), gaussian(0.7 * BEAM)
    keys = observed(rng, 0.01 * screen(40) * psf, rms=0.05)
    Path("list.csv").write_text("ra,dec\n90.4,-40")
    keys = never_cleaned(keys, psf)
    (row,) = Table.read(run(**keys, sources="list.csv")["files"]["spectra"])
    assert row["unet_pol_int"] == pytest.approx(0.01, rel=0.02)


def test_a_channel_without_short_baselines_is_dropped_from_maps():
    psf = np.array([gaussian(BEAM)] * len(BAND))
    psf[5] = (gaussian(BEAM) - gaussian(2 * BEAM) / 4) / 0.75
    keys = never_cleaned(observed(np.random.default_rng(0)), psf)
    assert [number for number, *_ in open_field(read_settings(None, keys), Path()).observation.dropped] == [5]


def test_a_part_of_a_convolution_is_that_of_the_whole():
    rng = np.random.default_rng(0)
    values, kernel, part = rng.normal(size=(30, 50)), rng.normal(size=(41, 41)), np.s_[3:12, 25:50]
    np.testing.assert_allclose(Convolver(kernel)(values, part), signal.fftconvolve(values, kernel, "same")[part])


def test_true_centres_within_the_channels_are_accepted():
    imager_files()
    true_hz = BAND.freq_hz + BAND.width_hz * np.r_[0.02, -0.3, np.zeros(14)]
    np.savetxt("true.txt", true_hz)
    keys = keys_of("img-*-{}-image.fits") | {"freq_file": "true.txt", "psf": "none"}
    band = open_field(read_settings(None, keys), Path()).band
    np.testing.assert_allclose([band.freq_hz, band.width_hz], [true_hz, BAND.width_hz * np.r_[0.96, 0.4, np.ones(14)]])
    np.savetxt("true.txt", BAND.freq_hz + 0.6 * BAND.width_hz)
    assert "contradicts" in refusal(**keys)


@pytest.mark.parametrize("index", [None, -1.5, "index.fits"])
def test_stokes_i_may_be_one_image_of_the_whole_band(index):
    rng, shape, ratio = np.random.default_rng(9), 0.02 * gaussian(BEAM), BAND.freq_hz[:, None, None] / 1.4e9
    keys = observed(rng, 0.25 * shape * ratio**-1.5 * screen(40) / SPECTRAL_SHAPE) | {"stokes_i": "mfs.fits"}
    header = mock_header(BAND, "I", shape.shape, BEAM)
    header["CRVAL3"] = 1.4e9
    fits.writeto("mfs.fits", (shape + 2 * NOISE * beam_noise(rng, SIDE, SIDE).real)[None, None], header)
    fits.writeto("index.fits", np.where(shape > NOISE, -1.5, np.nan))
    found = run(**keys, stokes_i_index=index)
    fraction, error, index_found = (
        found[name][48, 48] for name in ("unet_frac_pol", "unet_frac_pol_err", "stokes_i_index")
    )
    assert fraction == pytest.approx(0.25, abs=2.5 * float(error)) and np.isnan(index_found)
    assert error / fraction == pytest.approx(0.05 if index else 0.1, rel=0.2)  # 3.8% in P, 2.5% and 2% in I
    if index == -1.5:
        Path("list.csv").write_text("ra,dec\n90.4,-40")
        (row,) = Table.read(run(**keys, stokes_i_index=index, sources="list.csv")["files"]["spectra"])
        assert row["unet_frac_pol"] == pytest.approx(0.25, abs=2.5 * float(row["unet_frac_pol_err"]))
        assert row["unet_frac_pol_err"] == pytest.approx(float(error), rel=0.4)


def test_the_common_beam_of_similar_beams_is_no_circle():
    rng = np.random.default_rng(0)
    for _ in range(5):
        beams = np.array([20 / 3600, 12 / 3600, 30]) * rng.normal(1, [0.01, 0.01, 0.05], (20, 3))
        common = common_beam(beams)
        assert all(holds(common, beam) for beam in beams)
        assert np.linalg.det(covariance_deg2(common)) < 1.3 * np.linalg.det(covariance_deg2(beams)).max()
    np.testing.assert_allclose(common_beam(np.array([[3.0, 1, 20], [3, 1, 110]]))[:2], 3, rtol=1e-4)


def test_a_noise_map_that_varies_where_the_noise_does_not_is_refused():
    fits.writeto("weight.fits", gaussian(80))
    assert "not a weight" in refusal(**observed(np.random.default_rng(0)), noise_map="weight.fits")


def test_the_noise_follows_a_curved_seam():
    rms = np.where(np.hypot(X - 20, Y - 30) < 45, 3.0, 1.0)
    ratio = run(**observed(np.random.default_rng(2), rms=rms))["noise"] / (NOISE * rms)
    assert np.percentile(ratio, 0.5) > 0.85 and np.median(ratio) == pytest.approx(1, abs=0.05)


def test_calibration_residuals_get_no_rm_and_smooth_emission_does():
    rng = np.random.default_rng(3)
    speckle = 5 * NOISE * gaussian(36, 24, 30) * beam_noise(rng, SIDE, SIDE) * screen(10)
    galactic = 3.5 * NOISE * (Y > 66) * screen(-80)
    found = run(
        **observed(rng, speckle + galactic, 1e5 * NOISE * gaussian(BEAM, 24, 30) * SPECTRAL_SHAPE), stages="pool"
    )
    detected = found["snr"][:56] > 6
    assert detected.sum() > 100 and (found["flags"][:56][detected] & Flag.RESIDUALS > 0).mean() > 0.95
    assert np.isfinite(found["pool_rm"][:56]).mean() < 0.02
    assert (np.abs(found["pool_rm"][72:] + 80) < 15).mean() > 0.9


def test_a_faint_point_source_is_not_spread_by_pooling():
    sites = [(y, x) for y in (16, 48, 80) for x in (16, 48, 80)]
    points = sum(gaussian(BEAM, *site) for site in sites)
    found = np.isfinite(
        run(**observed(np.random.default_rng(4), 7 * NOISE * points * screen(40)), stages="pool")["pool_rm"]
    )
    assert sum(found[site] for site in sites) >= 7
    assert found[points < 16 ** -(1.25**2)].sum() < 0.25 * len(sites) * BEAM**2


def test_apertures_count_both_components():
    disc = ndimage.gaussian_filter(25 * NOISE * (np.hypot(X - 48, Y - 48) < 12), BEAM / 2.355)
    keys = observed(np.random.default_rng(5), disc * (screen(-100) + 0.6 * screen(140, 1.0)))
    (row,) = apertures(keys, "circle(49,49,18)")
    assert row["pol_flux"] == pytest.approx(1.6 * disc.sum() / (1.1331 * BEAM**2), rel=0.05)
    assert row["rm_mean"] == pytest.approx(-10, abs=20)


def test_noise_on_large_scales_is_no_flux():
    rng = np.random.default_rng(6)
    keys = observed(rng, 0.5 * SIGMA * beam_noise(rng, len(BAND), 144, 144, fwhm=5 * BEAM), side=144)
    rows = apertures(keys, *(f"circle({x},{y},22)" for x in (24, 72, 120) for y in (24, 72, 120)))
    assert np.sqrt(np.mean((rows["pol_flux"] / rows["pol_flux_err"]) ** 2)) < 1.6


def test_a_negative_bowl_widens_the_errors_of_a_region():
    halo, bowl = 40 * NOISE * (np.hypot(X - 48, Y - 48) < 20), 10 * NOISE * np.linspace(0, 1, len(BAND))[:, None, None]
    keys = observed(np.random.default_rng(8), 0.2 * halo * screen(40), halo * SPECTRAL_SHAPE - bowl)
    (row,) = apertures(never_cleaned(keys, gaussian(BEAM)), "circle(49,49,25)")
    assert row["stokes_i_index"] < -1.2 and not row["flags"] & Flag.UNCLEANED
    assert row["stokes_i_index"] + row["stokes_i_index_err"] == pytest.approx(-0.7, abs=0.2)


def test_a_masked_source_does_not_come_back_through_smoothing():
    keys = observed(np.random.default_rng(7), 2000 * NOISE * gaussian(BEAM) * screen(40))
    Path("mask.reg").write_text("image\n-circle(49,49,8)")
    assert np.nanmax(run(**keys, mask="mask.reg", smooth_beam=3 * BEAM * 3600 * PIXEL_DEG)["snr"]) < 5.5
