import numpy as np
import pytest
from astropy.wcs import WCS
from fields import refusal, run, write
from scipy import ndimage
from signals import component, noise

from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.imaging.beams import smooth
from rmdl_task.inputs.cubes.field import open_field
from rmdl_task.inputs.cubes.sky import SkyGrid
from rmdl_task.parset.reader import read_settings
from rmdl_task.tools.mock_cubes import PIXEL_DEG, mock_header

SIZE = 160
Y, X = np.indices((SIZE, SIZE)) / (SIZE / 2) - 1
CHANNEL = np.random.default_rng(0).uniform(0.7, 1.6, (12, 1, 1))


def sky_noise(correlated, rng):
    values = noise(rng, 12, SIZE, SIZE)
    values = ndimage.gaussian_filter(values, 3 / 2.355, mode="wrap", axes=(1, 2)) if correlated else values
    return values / values.real.std()


def emission(rm, angle, snr):
    return (snr / 12**0.5 * component(MGCLS, rm.ravel(), angle.ravel(), index=-0.7)).reshape(12, SIZE, SIZE)


EMISSION = {
    "empty": lambda rng: 0,
    "faint_diffuse": lambda rng: emission(20 + 30 * X, Y, 3),
    "bright_diffuse": lambda rng: emission(20 + 30 * X, 2 * Y, 40),
    "two_screens": lambda rng: emission(20 + 10 * X, Y, 25) + emission(-70 + 10 * Y, X, 20),
    "unrelated_pixels": lambda rng: emission(rng.uniform(-100, 100, X.shape), rng.uniform(0, 3, X.shape), 20),
    "large_source": lambda rng: emission(40 * X, 5 * Y, 100) * (np.hypot(X, Y) < 0.5),
}


def measured_over_true(polarisation, sigma, tmp_path):
    field = open_field(read_settings(None, {**write(polarisation, None, MGCLS), "galactic_rm": "none"}), tmp_path)
    return field.sigma(slice(None), slice(None)) / sigma


@pytest.mark.parametrize("correlated", [False, True], ids=["white", "correlated"])
@pytest.mark.parametrize("make", EMISSION.values(), ids=EMISSION)
def test_noise_is_measured_under_emission(make, correlated, tmp_path):
    rng = np.random.default_rng(1)
    ratio = measured_over_true(CHANNEL * sky_noise(correlated, rng) + make(rng), CHANNEL, tmp_path)
    assert 0.97 < np.median(ratio) < 1.07
    np.testing.assert_allclose(np.median(ratio, (1, 2)), 1, atol=0.12)
    np.testing.assert_allclose(np.percentile(ratio.mean(0), [2, 98]), 1, atol=0.1)


def test_noise_follows_a_primary_beam_that_shrinks_with_frequency(tmp_path):
    sigma = CHANNEL * np.exp(0.9 * (X**2 + Y**2) * (MGCLS.freq_hz[:, None, None] / 1.3e9) ** 2)
    sigma[:, np.hypot(X, Y) > 1] = np.nan
    ratio = measured_over_true(sigma * sky_noise(True, np.random.default_rng(2)), sigma, tmp_path)
    np.testing.assert_allclose(np.nanpercentile(ratio, [2, 98]), 1, atol=0.12)


@pytest.mark.parametrize("shape", [np.exp(X**2 + Y**2), 1 + 1.5 * (X > 0.13)], ids=["beam", "mosaic_seam"])
def test_noisy_parts_of_the_field_are_not_detected(shape):
    polarisation = CHANNEL * shape * sky_noise(False, np.random.default_rng(3))
    polarisation[4] *= 50
    assert np.isfinite(run(**write(polarisation, None, MGCLS))["unet_rm"]).mean() < 6e-4


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_interference_in_part_of_the_field_is_down_weighted_there(share):
    polarisation = CHANNEL * sky_noise(False, np.random.default_rng(5))
    polarisation[7] *= np.where(2 * share - 1 > Y, 100, 1)
    products = run(**write(polarisation, None, MGCLS))
    assert np.isfinite(products["unet_rm"]).mean() < 6e-4
    np.testing.assert_allclose(products["noise"], (CHANNEL**-2).sum() ** -0.5, rtol=0.1)


def test_a_field_full_of_complex_sources_needs_a_noise_file():
    rng = np.random.default_rng(4)
    parts = [
        emission(rng.uniform(low, low + 50, X.shape), rng.uniform(0, 3, X.shape), snr)
        for low, snr in ((-100, 200), (30, 100))
    ]
    assert "noise_file" in refusal(**write(sum(parts) + sky_noise(False, rng), None, MGCLS))


def test_smoothing_an_elliptical_beam_on_a_turned_grid():
    header = mock_header(MGCLS, "Q", (64, 64))
    header["CROTA2"] = 35.0
    grid = SkyGrid(WCS(header, naxis=2), (64, 64))
    east, north = (
        offset.deg
        for offset in grid.wcs.pixel_to_world(32, 32).spherical_offsets_to(
            grid.wcs.pixel_to_world(*np.indices((64, 64))[::-1])
        )
    )

    def source(major, minor, angle_deg):
        sin, cos = np.sin(np.radians(angle_deg)), np.cos(np.radians(angle_deg))
        return 16 ** -(((east * sin + north * cos) / major) ** 2 + ((east * cos - north * sin) / minor) ** 2)

    beam, common = np.array([4 * PIXEL_DEG, 3 * PIXEL_DEG, 20]), np.array([8 * PIXEL_DEG, 4.1 * PIXEL_DEG, -50])
    smoothed = smooth(source(*beam), beam, common, grid.east_north_deg(), per_beam=True)
    np.testing.assert_allclose(smoothed, source(*common), atol=2e-3)
