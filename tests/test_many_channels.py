"""The transform and the bins must give what the exact templates give on all channels."""

import numpy as np
import pytest
import torch
from signals import CPU, component, components, deconvolve, first_look, noise, observed, unet, whiten

from rmdl_task.faraday.band import Band
from rmdl_task.faraday.fft_search import FFTSearch
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.search import MatrixSearch
from rmdl_task.faraday.telescopes import LOFAR_HBA, POSSUM, even_band

WIDE = even_band(1e9, 3e9, 200)
GAPPED = Band.of(np.delete(POSSUM.freq_hz, np.s_[60:150]), 1e6)
each_band = pytest.mark.parametrize(
    "band", [POSSUM, LOFAR_HBA, WIDE, GAPPED], ids=["possum", "lofar", "wide", "gapped"]
)


@each_band
def test_the_transform_finds_the_peak_of_the_exact_templates(band):
    rng, reach = np.random.default_rng(0), band.default_phi_max_radm2
    data = observed(component(band, rng.uniform(-reach, reach, 100) * 0.98, index=-0.7), 40, rng)[0]
    data[rng.random(data.shape) < 0.2] = np.nan
    spectra, max_depth = whiten(band, data), reach / band.resolution_radm2
    fast, exact = (
        search.peak(spectra.data, spectra.weight)
        for search in (FFTSearch(band, spectra.response, max_depth), MatrixSearch(spectra.response, max_depth))
    )
    torch.testing.assert_close(fast.depth, exact.depth, atol=0.04, rtol=0)
    torch.testing.assert_close(fast.snr, exact.snr, atol=0, rtol=0.035)


@each_band
def test_bins_give_the_fit_of_all_channels(band):
    rng, radm2 = np.random.default_rng(1), band.resolution_radm2
    rm = rng.uniform(-10, 10, 60) * radm2
    second = 0.5 * (np.arange(60) % 2) * component(band, rm + 1.7 * radm2, rng.uniform(0, 3, 60), index=-1)
    data = observed(component(band, rm, index=-1) + second, 100, rng)[0]
    binned, whole = Instrument(band, 15 * radm2, CPU), Instrument(band, 15 * radm2, CPU)
    whole.binning = None
    first, second = (deconvolve(unet().network, each, whiten(band, data)) for each in (binned, whole))
    same = first.count == second.count
    assert same.sum() >= 59
    for name in ("rm", "pol_int"):
        error = getattr(second, f"{name}_err")[0]
        assert ((getattr(first, name) - getattr(second, name))[0] / error)[same].square().mean().sqrt() < 0.25
        assert (getattr(first, f"{name}_err")[0] / error).median() == pytest.approx(1, abs=0.03)
    torch.testing.assert_close(first.chi2[same], second.chi2[same], atol=0.01, rtol=0)


def test_a_component_beyond_the_bins_is_found_also_under_a_brighter_near_one():
    rng = np.random.default_rng(2)
    parts = component(POSSUM, [100, 220, -2500], [0, 1, 2]) @ [1, 0.6, 0.08]
    found = components(POSSUM, observed(np.tile(parts[:, None], 20), 200, rng)[0], 4000)
    np.testing.assert_allclose(found["rm"][:3], np.tile([[100], [220], [-2500]], 20), atol=8)


def test_a_pixel_with_few_bins_keeps_its_accuracy():
    rng = np.random.default_rng(3)
    data = 20 * component(POSSUM, np.full(400, 300.0)) + noise(rng, len(POSSUM), 400)
    data[25:] = np.nan
    thin = first_look(POSSUM, data, 1000)[1]
    bound = 1 / (2 * 20 * 25**0.5 * POSSUM.lambda_sq_m2[:25].std())
    assert (thin.depth * POSSUM.resolution_radm2 - 300).square().mean().sqrt() < 1.1 * bound


def test_a_source_just_beyond_the_range_is_not_split_into_components_within_it():
    rng = np.random.default_rng(4)
    rm = 1000 + rng.uniform(1.1, 1.3, 30) * POSSUM.resolution_radm2
    found = components(POSSUM, observed(component(POSSUM, rm), 60, rng)[0], 1000)
    stopped = found["rm"][0] > 1000
    assert stopped.mean() > 0.8
    assert (found["count"][stopped] == 1).all()
