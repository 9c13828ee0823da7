"""Structure functions, and the statistics of regions on maps and on RM grids, against known screens."""

from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from fields import BAND, SIGMA, refusal, run, write
from scipy import ndimage
from scipy.spatial.distance import pdist
from signals import component, noise

from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.imaging.blocks import Block
from rmdl_task.imaging.noise.pixel_correlation import PixelCorrelation
from rmdl_task.imaging.photometry.rms import RegionRMs
from rmdl_task.imaging.pooling.lattice import Lattice
from rmdl_task.imaging.screen import pairs
from rmdl_task.imaging.screen.scatter import source_scatter
from rmdl_task.imaging.screen.structure_function import structure_function
from rmdl_task.outputs.figures.saving import Gallery
from rmdl_task.outputs.figures.screens import draw_screens
from rmdl_task.outputs.file_sink import FileSink


def test_each_pair_is_in_one_bin_and_a_crowd_is_thinned_evenly(monkeypatch):
    points = np.random.default_rng(0).uniform(0, 100, (400, 2))
    bins, every = list(pairs.pairs_by_separation(points, 0.1, 40)), pdist(points)
    distances = np.concatenate([distance for _, distance in bins])
    np.testing.assert_allclose(np.sort(distances), np.sort(every[(every > 0.1) & (every <= 10 ** (9 / 6))]))
    assert min(len(distance) for _, distance in bins) >= 20
    monkeypatch.setattr(pairs, "_PAIRS_AT_ONCE", (4000, 4000))
    ends, distance = list(pairs.pairs_by_separation(points, 0.1, 40))[-1]
    assert len(distance) < 4000 < len(bins[-1][1])
    assert len(np.unique(ends)) == len(points)
    assert distance.mean() == pytest.approx(bins[-1][1].mean(), rel=0.01)


def test_independent_sources_give_twice_their_variance_with_honest_errors():
    rng, pulls = np.random.default_rng(1), []
    for _ in range(40):
        directions, error = rng.standard_normal((200, 3)), rng.uniform(1, 5, 200)
        rm = rng.normal(30, np.hypot(6, error))
        found = structure_function(directions / np.linalg.norm(directions, axis=1)[:, None], rm, error)
        scatter = source_scatter(rm, error)
        pulls.append(
            [
                (found["value"][-1] - 72) / found["value_err"][-1],
                (scatter["rm_scatter"] - 6) / scatter["rm_scatter_err"],
            ]
        )
    assert 30 * 3600 < found["separation"][-1] < 70 * 3600
    np.testing.assert_allclose(np.mean(pulls, 0), 0, atol=0.45)
    np.testing.assert_allclose(np.std(pulls, 0), 1, atol=0.3)


@pytest.mark.parametrize("rms", [0, 9])
def test_a_pooled_screen_loses_its_noise_and_foreground_and_regains_what_was_smoothed(rms):
    rng, side = np.random.default_rng(2), 90

    def blurred(values, fwhm):
        values = ndimage.gaussian_filter(values, fwhm / 2.355 / 2**0.5, mode="wrap", axes=(-2, -1))
        return values / values.real.std()

    # Eddies of four sizes, with Kolmogorov's variances.
    screen = sum(fwhm ** (5 / 6) * blurred(rng.standard_normal((side, side)), fwhm) for fwhm in (5, 10, 20, 40))
    screen, foreground = rms * screen / screen.std(), 0.3 * np.indices((side, side))[1]
    signal = 4.5 / 12**0.5 * component(MGCLS, (screen + foreground).ravel(), index=-0.7).reshape(-1, side, side)
    keys = write(SIGMA * (signal + blurred(noise(rng, 12, side, side), 3)), None, MGCLS)
    fits.writeto("galaxy.fits", foreground, WCS(fits.getheader("Q.fits")).celestial.to_header())
    Path("r.reg").write_text("image; box(45.5,45.5,80,80,0) # text={relic}")
    np.savetxt("noise.txt", np.full(12, SIGMA))
    products = run(**keys, noise_file="noise.txt", apertures="r.reg", galactic_rm="galaxy.fits", redshift=1)
    rows, inside = Table(products["structure_function"])[:4], screen[5:85, 5:85]
    assert list(rows["name"]) == ["relic"] * 4
    steps = (rows["separation"].value[:, None] / 4 * np.exp(1j * np.pi * np.arange(6) / 6)).ravel()
    true = [np.nanmean((inside - ndimage.shift(inside, (s.real, s.imag), cval=np.nan)) ** 2) for s in steps]
    # The region holds about 200 pooled beams, so the variance of its own noise scatters by a tenth.
    np.testing.assert_allclose(rows["value"], np.reshape(true, (4, 6)).mean(1), 0.1, 0.2 * rows["noise"].mean())
    np.testing.assert_allclose(rows["value_rest"], 16 * rows["value"])
    assert products["apertures"]["rm_scatter"][0] == pytest.approx(inside.std(), abs=1)


def test_sectors_have_their_radius_and_mean_qufit():
    total = np.multiply.outer((BAND.freq_hz / BAND.reference_hz) ** -0.7, np.full((12, 12), 40 * SIGMA))
    total[:, :, 6:] /= 60  # too faint to fit
    signal = 0.5 * total * component(BAND, 30, dispersion=7)[..., None]
    rng = np.random.default_rng(3)
    np.savetxt("noise.txt", np.full(len(BAND), SIGMA))
    Path("r.reg").write_text("image; panda(6.5,6.5,90,450,2,2,4,1)")
    keys = write(signal + SIGMA * noise(rng, *total.shape), total + SIGMA * rng.standard_normal(total.shape))
    east, west = run(**keys, noise_file="noise.txt", apertures="r.reg", stages="qufit", qufit_models="screen")[
        "apertures"
    ]
    assert (east["position_angle"], west["position_angle"]) == (90, 270)
    assert east["radius"] == pytest.approx(4 * 28 / 9, rel=0.03)
    assert (east["qufit_coverage"], west["qufit_coverage"]) == (1, 0)
    assert east["qufit_p0"] == pytest.approx(0.5, abs=3 * east["qufit_p0_err"])
    assert east["qufit_sigma_rm"] == pytest.approx(7, abs=3 * east["qufit_sigma_rm_err"])
    assert east["qufit_sigma_rm_err"] < 0.15
    assert np.isnan(west["qufit_p0"])


def write_grid(ra, dec, rm, snr):
    """A PolSpectra table."""
    data = snr * component(BAND, rm) / len(BAND) ** 0.5 + noise(np.random.default_rng(4), len(BAND), len(rm))
    arrays = {"stokesQ": data.real.T, "stokesU": data.imag.T, "freq": np.tile(BAND.freq_hz, (len(rm), 1))}
    arrays |= dict.fromkeys(("stokesQ_error", "stokesU_error"), np.ones(data.T.shape))
    Table({"ra": ra % 360, "dec": dec, **arrays}).write("grid.fits")
    return {"spectra": "grid.fits", "field_calibration": "none"}


def test_the_scatter_of_an_rm_grid_falls_with_radius(monkeypatch):
    rng = np.random.default_rng(5)
    radius, angle = np.sqrt(rng.uniform(0, 1, 300)), rng.uniform(0, 2 * np.pi, 300)
    ra, dec, inner = radius * np.cos(angle), radius * np.sin(angle), radius < 0.5
    rm, snr = 20 + np.where(inner, 25, 3) * rng.standard_normal(300), np.full(300, 10.0)
    # A source beyond the range, and brighter repeats of fifty others.
    rm[np.flatnonzero(~inner)[-1]] = 330
    twice = np.r_[:300, :50]
    Path("r.reg").write_text("icrs; annulus(0,0,0,0.5,1.01) # text={$cluster}\ncircle(180,0,1)")
    summaries = []
    monkeypatch.setattr(FileSink, "write_field_calibration", lambda _, summary: summaries.append(summary))
    products = run(**write_grid(ra[twice], dec[twice], rm[twice], snr[twice]), apertures="r.reg", galactic_rm=20)
    centre, ring, away = products["apertures"]
    usable = np.isfinite(products["spectra"]["unet_rm"]) & products["spectra"]["primary"]
    usable &= products["spectra"]["flags"] & (Flag.BEYOND_RANGE | Flag.AMBIGUOUS_RM | Flag.POOR_FIT) == 0
    assert centre["n_sources"] + ring["n_sources"] == usable.sum() > 290
    assert (away["n_sources"], away["flags"]) == (0, Flag.NO_DATA)
    assert centre["radius"] == pytest.approx(3600 * radius[inner].mean(), rel=0.01)
    assert centre["rm_scatter"] == pytest.approx(rm[inner].std(), abs=1)
    assert ring["rm_scatter"] == pytest.approx(3, abs=2 * ring["rm_scatter_err"])  # the noise is 2.6
    assert abs(ring["rm_residual"]) < 3 * ring["rm_residual_err"] < 1
    rows = products["structure_function"]
    assert rows[rows["number"] == 2]["value"][-1] == pytest.approx(18, abs=6)
    assert set(rows["name"]) == {"all", "$cluster"}

    draw_screens(gallery := Gallery(Path()), summaries[0].regions, summaries[0].structure, 0.1)
    assert [path.name for path, *_ in gallery.entries] == ["fig_profile.png", "fig_structure_function.png"]


def test_regions_that_a_grid_cannot_use_are_refused():
    keys = write_grid(np.arange(3.0), np.zeros(3), np.zeros(3), 20) | {"apertures": "r.reg"}
    Path("r.reg").write_text("image; circle(5,5,3)")
    assert "in pixels" in refusal(**keys)
    assert "needs the RMs" in refusal(**keys, stages="cnn")


def test_a_few_pixels_with_a_doubtful_component_do_not_change_the_variance():
    rng, shape = np.random.default_rng(6), (60, 60)
    several = rng.random(shape) < 0.002
    maps = {"rm": rng.normal(0, 5, shape), "rm_noise": np.where(several, 80.0, 3.0), "several": several}
    maps |= {"rm_err": maps["rm_noise"], "scale": np.ones(shape), "flags": np.zeros(shape), "snr": np.full(shape, 9.0)}
    rms = RegionRMs(Lattice((1.0, 1.0), PixelCorrelation(np.ones((1, 1)))), 50.0, several.size)
    rms.add(maps, np.ones(shape, bool), Block(slice(0, 60), slice(0, 60)))
    assert several.sum() > 3
    assert rms.columns(5.0)["rm_scatter"] == pytest.approx(4, abs=0.2)
    assert rms.screen(5.0)["rm_noise"].max() == 3
