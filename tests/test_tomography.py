"""A field that emission fills: its noise, its moments, and the cuts through its cubes."""

from pathlib import Path

import numpy as np
import pytest
from fields import BAND, RM, X, Y, refusal, run, write
from scipy import ndimage, special
from signals import component, noise

import rmdl_task
from rmdl_task import cli
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.imaging.noise.field import measure_noise
from rmdl_task.imaging.noise.pixel_correlation import measure_pixel_correlation
from rmdl_task.imaging.noise.samples import SampleGrid
from rmdl_task.outputs import cube_cuts
from rmdl_task.outputs.maps import Maps
from rmdl_task.outputs.products import PRODUCTS
from rmdl_task.parset.reader import read_settings
from rmdl_task.parset.render import as_text
from rmdl_task.parset.values import CUBES

LOFAR, DISH, SIDE = even_band(120e6, 168e6, 64), even_band(1280e6, 1750e6, 64), 40


def sheets(band, rng, *layers):
    """Each has a S/N, and a depth and a dispersion in resolutions. Its depth and angle change from beam to beam."""
    total = 0
    for snr, depth, dispersion in layers:
        rm, angle = ndimage.gaussian_filter(rng.standard_normal((2, SIDE, SIDE)), 2, axes=(1, 2)).reshape(2, -1)
        signal = component(band, (depth + rm) * band.resolution_radm2, 5 * angle, dispersion * band.resolution_radm2)
        total = total + snr * signal / np.linalg.norm(signal, axis=0)
    return np.reshape(total, (-1, SIDE, SIDE))


FIELDS = {
    "two sheets": (LOFAR, [(30, -3, 0), (20, 4, 0)], [1]),
    "many faint sheets": (LOFAR, [(3, depth, 0) for depth in np.linspace(-6, 6, 12)], [1]),
    "thick": (DISH, [(60, 0, 0.2), (20, 2, 0)], [1]),
    "Hanning-smoothed": (DISH, [(30, -2, 0), (20, 2, 0)], [1, 2, 1]),
    "correlated channels alone": (MGCLS, [(0, 0, 0)], [0.22, 1, 0.22]),
}


@pytest.mark.parametrize(("band", "layers", "taps"), FIELDS.values(), ids=FIELDS)
def test_noise_is_measured_at_the_depths_without_emission(band, layers, taps):
    rng, taps = np.random.default_rng(0), np.array(taps) / np.linalg.norm(taps)
    cube = sheets(band, rng, *layers) + ndimage.convolve1d(noise(rng, len(band), SIDE, SIDE), taps, 0, mode="wrap")
    grid = SampleGrid.of((SIDE, SIDE), len(band), 1.0)
    samples = grid.samples(
        (read := cube[:, *np.ix_(*grid.to_read)].astype(np.complex64)).real, read.imag, np.ones(1, np.float32)
    )
    found = measure_noise(samples, band, (SIDE, SIDE), 1.0, 0)
    assert np.median(found.sigma_at(*np.diag_indices(SIDE))) == pytest.approx(1, abs=0.04)
    assert (*found.covariance.correlation, 0)[0] == pytest.approx(taps[1:] @ taps[:-1], abs=0.07)


@pytest.mark.parametrize("band", [MGCLS, LOFAR], ids=["12 channels", "LOFAR"])
def test_bright_sheets_do_not_widen_the_correlation_of_the_noise(band):
    rng = np.random.default_rng(1)
    blurred = ndimage.gaussian_filter(noise(rng, len(band), SIDE, SIDE), 3 / 2.355 / 2**0.5, mode="wrap", axes=(1, 2))
    cube = sheets(band, rng, (100, -1.5, 0), (60, 2, 0)) + blurred / blurred.real.std()
    found = measure_pixel_correlation([cube.astype(np.complex64)], band, 6 * band.resolution_radm2, 7)
    assert found.fwhm_pixels == pytest.approx(3, rel=0.05)


def test_rmclean_moments_are_those_of_two_gaussians_above_the_threshold():
    flux, rm, width = np.array([3.0, 1.0]), np.array([-3.0, 5.0]), 3.8 / np.ptp(LOFAR.lambda_sq_m2)
    data = component(LOFAR, rm, [0.3, 1.1]) @ flux
    found = rmdl_task.analyse(
        LOFAR.freq_hz, data.real[:, None], data.imag[:, None], 0.08, stages="rmclean", phi_max=20, threshold=10
    )
    kept = flux * special.erf(np.sqrt(np.log(flux / 0.1)))  # a Gaussian's area above 10 sigma, of 0.01 each
    mean = np.average(rm, weights=kept)
    assert found["rmclean_m0"][0] == pytest.approx(kept.sum(), rel=0.02)
    assert found["rmclean_m1"][0] == pytest.approx(mean, abs=0.05)
    variance = np.average((rm - mean) ** 2, weights=kept) + (width / 2.355) ** 2
    assert found["rmclean_m2"][0] == pytest.approx(variance**0.5, rel=0.01)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (True, True),
        ("[false]", False),
        ([], False),
        ("fdf_clean_tot.fits", ("FDF_clean_tot",)),
        (["unet_restored_tot", "RMSF_[ri]*"], ("RMSF_real", "RMSF_im", "unet_restored_tot")),
    ],
)
def test_write_cubes_is_true_false_or_names(typed, value):
    assert read_settings(None, {"write_cubes": typed}).write_cubes == value
    assert read_settings(None, {"write_cubes": as_text(value)}).write_cubes == value


def test_every_cube_can_be_named_and_is_the_same_alone():
    assert {name: product.needs[0] for name, product in PRODUCTS.items() if "cubes" in product.needs} == CUBES
    data = 30 * component(BAND, RM) + noise(np.random.default_rng(0), len(BAND), 1)
    arrays, keys = (BAND.freq_hz, data.real, data.imag, 1.0), {"stages": "rmclean, unet", "phi_step": 10}
    every = rmdl_task.analyse(*arrays, **keys, write_cubes=True)
    for name in ("FDF_im_dirty", "RMSF_tot", "RMSF_FWHM", "FDF_CC_real", "unet_restored_tot"):
        found = rmdl_task.analyse(*arrays, **keys, write_cubes=[name])
        assert found.keys() & CUBES.keys() == {name}
        np.testing.assert_allclose(found[name], every[name], atol=1e-3)


def test_cubes_that_cannot_be_made_are_refused():
    assert "one or more of" in refusal(**write(), write_cubes="FDF_clean_tot, clean")
    assert "needs the rmclean stage" in refusal(**write(), write_cubes="FDF_clean_tot")


def test_cuts_through_a_cube(capsys, monkeypatch):
    products = run(**write(), stages="synthesis", phi_step=5, write_cubes="FDF_tot_dirty")
    assert [name for name in products["files"] if name in CUBES] == ["FDF_tot_dirty"]
    cube, maps = products["FDF_tot_dirty"], Maps(Path("out"), "")
    assert maps.depths_radm2("FDF_tot_dirty")[cube[:, Y, X].argmax()] == pytest.approx(RM, abs=5)
    monkeypatch.setattr(cube_cuts, "_VOXELS_AT_ONCE", 500)
    part = cube_cuts.DepthRange(Path("out"), "", (slice(4, 20), slice(9, 30)), slice(40, 50), "mean")
    np.testing.assert_allclose(part.read("FDF_tot_dirty", slice(1, None, 2)), cube[40:50, 5:20:2, 9:30].mean(0), 1e-5)
    strip, _ = cube_cuts.strip_of(maps, "FDF_tot_dirty", slice(3, 90), np.array([[X, 25.0], [X, 2.0]]), 3)
    np.testing.assert_allclose(strip, cube[3:90, 25:1:-1, X - 1 : X + 2].mean(2), 1e-5)

    for number, cut in enumerate(("--depth -60 -40", f"--strip 0 {Y} 35 {Y}")):
        assert cli.tools(f"map out FDF_tot_dirty {cut} --output {number}.svg".split()) == 0
    assert "Peak from \u221260 to \u221240" in Path("0.svg").read_text(encoding="utf-8")
    assert "The strip runs from ICRS" in capsys.readouterr().out
    for arguments, cause in (
        ("FDF_clean_tot", "write_cubes = [FDF_clean_tot]"),
        ("snr --depth 3", "need a cube"),
        ("FDF_tot_dirty --depth 900", "from -300 to 300"),
        ("FDF_tot_dirty --strip 0 0 99 3", "within the map"),
        ("FDF_tot_dirty --strip 0 0 9 3 --depth 4", "two ends"),
    ):
        assert cli.tools(["map", "out", *arguments.split()]) == 2
        assert cause in capsys.readouterr().err
