"""The estimators of `imaging/`, and those that they share, on arrays whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from signals import CPU, component, noise

from rmdl_task.faraday.noise.covariance import ChannelCovariance
from rmdl_task.faraday.noise.median import median_variance
from rmdl_task.faraday.response import Response
from rmdl_task.faraday.search import MatrixSearch
from rmdl_task.faraday.spectra import Spectra
from rmdl_task.faraday.synthesis import RMSynthesis
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.imaging.blocks import Block
from rmdl_task.imaging.noise.pixel_correlation import PixelCorrelation
from rmdl_task.imaging.noise.stokes_i import total_intensity_excess
from rmdl_task.imaging.photometry.flux import PixelSpectra, RegionFlux
from rmdl_task.imaging.photometry.rms import RegionRMs
from rmdl_task.imaging.pooling.cells import Cells, CellSums
from rmdl_task.imaging.pooling.lattice import Lattice
from rmdl_task.imaging.pooling.roughness import missed_variance
from rmdl_task.imaging.pooling.scales import SCALES, Scale

FWHM, RM, SIDE = 2.3548, 60.0, 96
WHOLE, EVERYWHERE = Block(slice(0, SIDE), slice(0, SIDE)), np.ones((SIDE, SIDE), bool)
# One pixel a cell: with independent pixels, and with noise that is shaped like a beam of 2 pixels.
WHITE = Lattice((2.0, 2.0), PixelCorrelation(np.ones((1, 1))))
BEAMED = Lattice((2.0, 2.0), PixelCorrelation.gaussian((2 / FWHM) ** 2 * np.eye(2), 6))


def smoothed(values, beams):
    return ndimage.gaussian_filter(values, 2 * beams / FWHM, mode="wrap")


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_the_median_variance_ignores_blanks_and_resists_sources(kind):
    values = 3 * noise(np.random.default_rng(0), 20_000, 3)
    values[:200] *= 100
    values[10_000:, 1], values[5:, 2] = np.nan, np.nan
    for power, dof in ((np.abs(values) ** 2, 2), (values.real**2, 1)):
        found = np.asarray(median_variance(kind(power), 0, dof, min_count=6))
        np.testing.assert_allclose(found, [9, 9, np.nan], rtol=0.07)


def test_rm_synthesis_finds_a_thin_source_with_its_phase():
    band, depths = even_band(800e6, 1088e6, 288), np.arange(-200.0, 201, 5)
    found = RMSynthesis.plain(band, depths)(component(band, RM, 0.3)[:, 0], band.inverse_variance)
    assert depths[np.abs(found).argmax()] == RM
    assert found[depths == RM] == pytest.approx(np.exp(2j * (0.3 + RM * band.lambda0_sq_m2)), abs=1e-3)


@pytest.mark.parametrize("artefact", [0.0, 3.0])
def test_a_cell_of_one_pixel_has_the_faraday_spectrum_that_detection_sees(artefact):
    rng, response = (
        np.random.default_rng(0),
        Response.of(replace(MGCLS, covariance=ChannelCovariance((), artefact)), CPU),
    )
    values, sigma = noise(rng, 12, 4, 5).astype(np.complex64), rng.uniform(1, 2, (12, 4, 5)).astype(np.float32)
    sums = CellSums.empty(WHITE, EVERYWHERE[:4, :5], 12)
    sums.add(slice(0, 4), response, values.real, values.imag, sigma)
    parts = (torch.tensor(part.reshape(12, -1)) for part in (values.real, values.imag, sigma))
    spectra, search = Spectra.whiten(response, *parts).with_artefact(), MatrixSearch(response, 4.0)
    expected = search.snr_squared(spectra.data, spectra.weight, spectra.common)
    (_, ahead, _), (_, behind, _) = Cells.of(sums, response, ()).faraday_spectra(search.depths.numpy())
    for found in (ahead, behind.flip(-1)):
        np.testing.assert_allclose(found.square().sum(0).flatten(0, 1), expected, rtol=2e-3, atol=2e-3)


def test_stokes_i_that_is_noisier_than_q_and_u_is_measured_so():
    rng, factor = np.random.default_rng(0), np.where(np.arange(12) == 4, 5.0, 2.0)
    values = factor[:, None] * rng.standard_normal((12, 3000)) + 100 * (np.arange(3000) < 300)
    np.testing.assert_allclose(total_intensity_excess(values, np.ones_like(values), MGCLS), factor, rtol=0.1)


def test_what_a_kernel_hides_of_a_kolmogorov_screen_is_estimated_from_the_smoothed_map():
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(2 * SIDE)] * 2))
    screen = smoothed(np.fft.ifft2(noise(np.random.default_rng(0), *k.shape) * (k**2 + 1e-4) ** (-11 / 12)).real, 1)
    pooled, zero = smoothed(screen, 1.7), np.zeros(k.shape)
    maps = pooled, zero, zero + SCALES.index(Scale(1.7, 0)), zero
    hidden = np.mean((screen - pooled) ** 2)
    assert missed_variance(BEAMED, maps, 0.5 * hidden**0.5, np.inf).mean() == pytest.approx(hidden, rel=0.25)


def region_means(snr, has_rm, index=-0.7):
    """Of even emission with a random angle in each pixel, in units of the noise of the whole band."""
    rng, response, count = np.random.default_rng(0), Response.of(MGCLS, CPU), SIDE**2
    signal = snr * component(MGCLS, RM, index=index) * np.exp(2j * rng.uniform(0, np.pi, count))
    sigma = np.full((12, count), 12**0.5, np.float32)
    values = (signal + sigma * noise(rng, 12, count)).astype(np.complex64)
    total = 4 * snr * (MGCLS.freq_hz[:, None] / MGCLS.reference_hz) ** index + sigma * rng.standard_normal(sigma.shape)
    spectra = Spectra.whiten(response, *(torch.tensor(part) for part in (values.real, values.imag, sigma)))
    pooled = {"rm": RM, "brightest_rm": RM, "rm_err": 1, "rm_noise": 1, "scale": 2, "pol_int": snr, "pol_int_err": 1}
    pooled = {name: np.full((SIDE, SIDE), value if has_rm else np.nan, np.float32) for name, value in pooled.items()}
    flux, pixels = RegionFlux(MGCLS, response, WHITE, RM), (np.arange(count), spectra, sigma, total.astype("f4"), sigma)
    flux.add(lambda _: [PixelSpectra(*pixels)], pooled | {"flags": 0 * EVERYWHERE}, EVERYWHERE, WHOLE)
    return flux.means(0.0, from_imager=False, may_be_uncleaned=False)


def test_emission_under_the_threshold_is_found_by_its_power():
    found = region_means(0.8, has_rm=False)
    assert found["pol_int_mean"] == pytest.approx(0.8, abs=min(found["pol_int_mean_err"], 0.25))
    assert 0.8 < found["pol_int_limit"] < 1


def test_an_empty_region_has_no_flux_but_a_limit():
    found = region_means(0.0, has_rm=False)
    assert abs(found["pol_int_mean"]) < 3 * found["pol_int_mean_err"] < 0.04
    assert found["pol_int_mean"] + 1.6 * found["pol_int_mean_err"] < found["pol_int_limit"] < 0.4


def test_faint_pixels_with_an_rm_lose_their_noise_bias():
    assert region_means(2.5, has_rm=True)["pol_int_mean"] == pytest.approx(2.5, rel=0.05)


def test_a_steep_spectrum_is_measured_at_the_reference_frequency():
    found = region_means(20.0, has_rm=True, index=-3.0)
    assert found["stokes_i_index"] == pytest.approx(-3, abs=0.05)
    assert (found["pol_int_mean"], found["stokes_i_mean"]) == pytest.approx((20, 80), rel=0.03)


def region_rms(rm, rm_noise, hidden=0.0, snr=10.0, kernel_beams=3.5):
    maps = {"rm": rm, "rm_noise": rm_noise, "rm_err": np.hypot(rm_noise, hidden), "snr": snr, "flags": 0}
    maps["scale"] = np.hypot(1, kernel_beams)
    rms = RegionRMs(BEAMED, 50.0, SIDE**2)
    rms.add({name: values * np.ones((SIDE, SIDE)) for name, values in maps.items()}, EVERYWHERE, WHOLE)
    return rms.columns(threshold=5.0)


def test_the_rm_scatter_gets_back_what_the_kernel_smoothed_away():
    true = 10 * np.sin(2 * np.pi * np.arange(SIDE) / 24) * EVERYWHERE
    pooled = smoothed(true, 3.5)
    assert pooled.std() < 0.8 * true.std()
    assert region_rms(pooled, 0.1, true - pooled)["rm_scatter"] == pytest.approx(true.std(), rel=0.07)


def test_the_rm_scatter_is_free_of_the_noise():
    errors = smoothed(np.random.default_rng(0).standard_normal((SIDE, SIDE)), np.hypot(0.5**0.5, 1))
    true = 4.0 * (np.arange(SIDE) - SIDE / 2) / np.arange(SIDE).std()
    found = region_rms(RM + true + 4 * errors / errors.std(), 4.0, kernel_beams=1.0)
    assert found["rm_scatter"] == pytest.approx(4, abs=min(3 * found["rm_scatter_err"], 0.6))
    assert found["rm_mean"] == pytest.approx(RM, abs=3 * found["rm_mean_err"])


def test_a_false_detection_does_not_swamp_the_rm_scatter():
    rm, snr = np.full((SIDE, SIDE), RM), np.full((SIDE, SIDE), 10.0)
    rm[:8, :8], snr[:8, :8] = -250, 5.2
    found = region_rms(rm, 1.0, snr=snr)
    assert (found["rm_mean"], found["rm_scatter"]) == pytest.approx((RM, 0), abs=0.1)
