import numpy as np
import pytest
import torch
from signals import CPU, component, first_look, noise, observed, whiten

from rmdl_task.faraday import batched
from rmdl_task.faraday.band import Band, depth_axis_radm2, infer_widths_hz
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.fitting.thin_fit import beyond_range
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.faraday.response import Response
from rmdl_task.faraday.simulate.sources import PROFILES, Sources, observe
from rmdl_task.faraday.stokes_i import fit_total_intensity
from rmdl_task.faraday.telescopes import LOFAR_HBA, MGCLS, POSSUM, even_band
from rmdl_task.imaging.coarse_grid import CoarseGrid

BANDS = {"mgcls": MGCLS, "lofar": LOFAR_HBA, "eight": even_band(1e9, 2e9, 8)}


@pytest.mark.parametrize("band", BANDS.values(), ids=BANDS)
@pytest.mark.parametrize(("depth", "spread", "index"), [(0, 0, 0), (3.3, 0, -2), (-7, 0.4, -0.7), (1, 0.7, 1)])
def test_closed_form_matches_brute_force_averaging(band, depth, spread, index):
    response, radm2 = Response.of(band, CPU), band.resolution_radm2
    variance = torch.tensor([[(spread / response.reference) ** 2]])
    shape = response.gaussians(torch.tensor([[float(depth)]]), variance, torch.tensor([[float(index)]]), torch.ones(1))[
        0
    ][0]
    expected = component(band, depth * radm2, -depth * response.reference, spread / band.lambda0_sq_m2, index) * np.exp(
        2 * spread**2
    )
    assert np.linalg.norm(torch.complex(*shape).numpy() - expected) < 0.004 * np.linalg.norm(expected)


@pytest.mark.parametrize("profile", ["screen", "slab", "skewed"])
def test_simulated_profiles_are_the_transforms_of_their_shapes(profile):
    offset = np.arange(-100, 150, 0.02)
    shapes = {
        "screen": np.exp(-0.5 * (offset / 8) ** 2),
        "slab": np.abs(offset) < 8 * 3**0.5,
        "skewed": np.exp(-offset / 8) * (offset > -8),
    }
    expected = component(MGCLS, 40 + offset, 0.3, index=-1) @ (shapes[profile] / shapes[profile].sum())
    one = torch.ones(1, 1)
    found = observe(
        MGCLS, Sources(one, 40 * one, 0.3 * one, 8 * one, -one[0], profile=torch.tensor([[PROFILES.index(profile)]]))
    )
    np.testing.assert_allclose(found[:, 0], expected, atol=3e-3)


def test_operator_averages_channels_and_has_an_adjoint():
    operator, rng = FaradayOperator(MGCLS, depth_axis_radm2(256, 1), CPU), np.random.default_rng(0)
    np.testing.assert_allclose(
        operator.forward(torch.eye(513, dtype=torch.complex64)[[456]]).T, component(MGCLS, 200), atol=1e-3
    )
    x, y = (torch.tensor(noise(rng, 1, size), dtype=torch.complex64) for size in (513, 12))
    assert torch.vdot(y[0], operator.forward(x)[0]).item() == pytest.approx(
        torch.vdot(operator.adjoint(y)[0], x[0]).item(), rel=1e-4
    )


def test_batched_inverse_matches_lapack():
    columns = torch.randn(7, 2, 12, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrix = batched.gram(columns)
    torch.testing.assert_close(batched.inverse(matrix).permute(2, 0, 1), torch.linalg.inv(matrix.permute(2, 0, 1)))


@pytest.mark.parametrize(("band", "phi_max"), [(MGCLS, 256), (even_band(800e6, 1088e6, 72), 1500)])
def test_threshold_gives_the_stated_false_alarm_rate(band, phi_max):
    spectra = whiten(band, noise(np.random.default_rng(0), len(band), 40_000))
    snr = Instrument(band, phi_max, CPU).search.peak(spectra.data, spectra.weight).snr
    assert (snr > band.false_alarm_snr(phi_max, 0.01)).float().mean() == pytest.approx(0.01, rel=0.2)


def test_gaps_are_not_taken_for_wide_channels():
    kept = np.r_[0:10, 25, 40:50]
    np.testing.assert_allclose(infer_widths_hz(POSSUM.freq_hz[kept][::-1]), 1e6)
    np.testing.assert_allclose(Band.of(MGCLS.freq_hz).width_hz[:-1], MGCLS.width_hz[:-1], rtol=0.17)


def test_sidelobe_of_an_rm_beyond_the_range_is_flagged():
    rng = np.random.default_rng(0)
    data = observed(component(POSSUM, np.r_[rng.uniform(330, 900, 100), rng.uniform(-280, 280, 100)]), 200, rng)[0]
    flagged = beyond_range(*first_look(POSSUM, data, 300))
    assert flagged[:100].all()
    assert not flagged[100:].any()


def test_stokes_i_model_is_right_and_only_fitted_to_signal():
    rng, log_freq = np.random.default_rng(0), np.log(MGCLS.freq_hz / MGCLS.reference_hz)[:, None]
    flux = np.repeat([0, -5, 5, 300], 500)
    values = torch.tensor(flux * np.exp(-1.3 * log_freq) + rng.standard_normal((12, 2000))).float()
    total = fit_total_intensity(whiten(MGCLS, values.numpy() + 0j), values, torch.ones(12, 1))
    assert total.flux[:1000].isnan().all()
    assert (total.flux[1000:] / torch.tensor(flux[1000:])).median() == pytest.approx(1, abs=0.01)
    assert total.index[1500:].median() == pytest.approx(-1.3, abs=0.01)
    assert ((total.flux[1000:1500] - 5).abs() < total.flux_err[1000:1500]).float().mean() == pytest.approx(
        0.72, abs=0.1
    )


def test_coarse_grid_is_exact_for_a_plane():
    y, x = CoarseGrid.nodes(30, 8), CoarseGrid.nodes(17, 8)
    found = CoarseGrid(2.0 * y[:, None] - x, 8).at(np.arange(30), np.arange(17))
    np.testing.assert_allclose(found, 2 * np.arange(30)[:, None] - np.arange(17))
