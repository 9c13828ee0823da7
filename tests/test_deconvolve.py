import numpy as np
import pytest
import torch
from signals import CPU, angle_offset, component, components, deconvolve, noise, observed, whiten

from rmdl_task.faraday.band import depth_axis_radm2
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.faraday.telescopes import MGCLS, VLA_S, even_band
from rmdl_task.networks.unet import paper
from rmdl_task.networks.unet.network import UNet

BANDS = {"mgcls": MGCLS, "lofar": even_band(120e6, 168e6, 120), "vla_s": VLA_S, "eight": even_band(1e9, 2e9, 8)}


@pytest.mark.parametrize("band", BANDS.values(), ids=BANDS)
def test_thin_sources_reach_the_bound_with_honest_errors(band):
    rng, count = np.random.default_rng(1), 2500
    rm, angle = rng.uniform(-2, 2, count) * band.resolution_radm2, rng.uniform(0, np.pi, count)
    signal = component(band, rm, angle, index=rng.uniform(-1.5, 0, count))
    data, flux = observed(signal, 10 * 10 ** rng.random(count), rng)
    found = components(band, data, 5 * band.resolution_radm2)
    weight = np.abs(signal * flux) ** 2
    centred = band.lambda_sq_m2[:, None] - band.lambda_sq_m2 @ weight / weight.sum(0)
    bound = 0.5 / np.sqrt((weight * centred**2).sum(0))
    assert np.median(np.abs(found["rm"][0] - rm) / bound) / 0.6745 < 1.1
    offsets = {
        "rm": found["rm"][0] - rm,
        "pol_int": found["pol_int"][0] - flux,
        "pol_angle": angle_offset(found["pol_angle"][0], np.degrees(angle)),
    }
    for name, offset in offsets.items():
        assert 0.64 < np.mean(np.abs(offset) < found[f"{name}_err"][0]) < 0.73, name
    assert np.isfinite(found["rm"][1]).mean() < 0.01


def test_intensity_is_corrected_for_channel_averaging():
    rng = np.random.default_rng(2)
    data, flux = observed(component(MGCLS, rng.uniform(250, 330, 3000), index=-1), 10, rng)
    assert np.median(components(MGCLS, data, 400)["pol_int"][0] / flux) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("fwhm", [(1, 10), (10, 50)])
def test_widths_are_unbiased_with_honest_errors(fwhm):
    rng = np.random.default_rng(3)
    true = rng.uniform(*fwhm, 3000)
    found = components(MGCLS, observed(component(MGCLS, 30, 1, true / 2.3548, -1), 80, rng)[0], 256)
    assert abs(np.median(found["fwhm"][0] - true)) < 0.5
    assert 0.63 < np.mean(np.abs(found["fwhm"][0] - true) < found["fwhm_err"][0]) < 0.74


def test_the_network_resolves_pairs_that_the_greedy_fit_misses():
    rng = np.random.default_rng(4)
    rm = np.cumsum([rng.uniform(-100, 50, 600), rng.uniform(22, 43, 600)], 0)
    signal = sum(rng.uniform(0.4, 1, 600) * component(MGCLS, part, rng.uniform(0, np.pi, 600), index=-1) for part in rm)
    data = observed(signal, 150, rng)[0]

    def resolved(found):
        return np.mean((np.isfinite(found).sum(0) == 2) & (np.abs(np.sort(found, 0)[:2] - rm).max(0) < 5))

    assert resolved(components(MGCLS, data, 256)["rm"]) > 0.95
    assert resolved(deconvolve(None, Instrument(MGCLS, 256, CPU), whiten(MGCLS, data)).rm.numpy()) < 0.9


def test_a_faint_source_is_never_drawn_out_into_a_slab():
    rng = np.random.default_rng(5)
    found = components(MGCLS, observed(component(MGCLS, np.full(3000, 20.0)), 7, rng)[0], 256)
    assert np.mean(np.abs(found["rm"][0] - 20) > 21) < 0.004


@pytest.mark.parametrize("dispersion", [11, 16, 25])
def test_burn_slabs_have_their_true_mean_and_dispersion(dispersion):
    rng = np.random.default_rng(6)
    found = components(
        MGCLS, observed(component(MGCLS, np.full(300, -30.0), 0.4, dispersion, -0.7, slab=True), 80, rng)[0], 256
    )
    assert np.percentile(np.abs(found["rm_mean"] + 30), 90) < 1.5
    np.testing.assert_allclose(np.percentile(found["rm_dispersion"], [15, 85]), dispersion, rtol=0.05)


def test_moments_are_continuous_where_a_second_component_appears():
    share = np.linspace(0, 0.25, 500)
    found = components(MGCLS, 10 * (component(MGCLS, 0, index=-0.7) + share * component(MGCLS, 90, index=-0.7)), 256)
    assert set(np.isfinite(found["rm"]).sum(0)) == {1, 2}
    assert np.abs(np.diff(found["rm_mean"])).max() < 0.5
    assert np.abs(np.diff(found["rm_dispersion"])).max() < 1
    assert found["rm_mean"][-1] == pytest.approx(90 * 0.25 / 1.25, abs=0.5)


def test_calibration_ripple_adds_no_components_and_widens_the_errors():
    rng, band = np.random.default_rng(7), even_band(900e6, 1650e6, 57)
    ripple = 0.005 * noise(rng, 57, 50) + 0.007 * np.sin(band.freq_hz[:, None] / 2e7 + rng.uniform(0, 7, 50))
    found = components(band, observed(component(band, -4.5, index=-0.5) * (1 + ripple), 28_000, rng)[0], 500)
    assert np.isnan(found["rm"][1]).mean() > 0.9
    assert np.median(np.abs(found["rm"][0] + 4.5) / found["rm_err"][0]) < 1.5
    assert (found["misfit"] > 4).all()


def test_leakage_is_kept_out_of_the_brightest_component_and_the_mean():
    data = 30 * component(MGCLS, 1) + 10 * component(MGCLS, 120)
    assert components(MGCLS, data, 256)["rm"][0, 0] == pytest.approx(1, abs=0.5)
    found = components(MGCLS, data, 256, leakage_radm2=10)
    assert [*found["rm"][:2, 0], found["rm_mean"][0]] == pytest.approx([120, 1, 120], abs=0.5)


def test_paper_network_has_the_documented_size():
    assert sum(tensor.numel() for tensor in UNet(**paper.architecture(64)).parameters()) == pytest.approx(
        12.7e6, rel=0.01
    )


def test_components_are_read_off_a_dense_spectrum():
    depths = depth_axis_radm2(256, 1)
    truth = [(-60.3, 3, 100, 0.4), (80, 2, 40, 2.0)]
    dense = sum(
        flux * np.exp(2j * angle - 0.5 * ((depths - rm) / sigma) ** 2) / sigma / (2 * np.pi) ** 0.5
        for rm, sigma, flux, angle in truth
    )
    spectra = whiten(
        MGCLS, sum(flux * component(MGCLS, rm, angle, sigma) for rm, sigma, flux, angle in truth) / 12**0.5
    )
    found = paper.read_components(
        torch.tensor(dense[None], dtype=torch.complex64),
        FaradayOperator(MGCLS, depths, CPU),
        Instrument(MGCLS, 256, CPU),
        spectra,
    )
    assert found.rm[:, 0].tolist() == pytest.approx([-60.3, 80, np.nan, np.nan, np.nan], abs=0.1, nan_ok=True)
    assert found.pol_angle[:2, 0].tolist() == pytest.approx(np.degrees([0.4, 2.0]), abs=0.5)
    assert found.fwhm[0, 0] == pytest.approx(3 * 2.355, rel=0.1)
    assert found.chi2[0] < 0.01
