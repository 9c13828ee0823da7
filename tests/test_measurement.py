"""What real data hold besides sources and white noise must not become Faraday components."""

import re
from pathlib import Path

import numpy as np
import pytest
from fields import FRACTION, SIGMA, X, Y, assert_source, point_source, refusal, run, set_cards, write
from scipy import ndimage
from signals import C, component, noise

import rmdl_task
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS, even_band
from rmdl_task.imaging.islands import catalogue_threshold
from rmdl_task.inputs.cubes.field import open_field
from rmdl_task.parset.reader import read_settings

FEW, MANY = even_band(900e6, 1668e6, 16), even_band(900e6, 1668e6, 96)
each_band = pytest.mark.parametrize("band", [FEW, MANY], ids=["few", "many"])
COUNT = 300


def sources(band, rng, snr, count=COUNT):
    """Thin sources 1 to 4 resolutions from RM 0, their RMs, and a Stokes I that makes them 5% polarised."""
    rm = rng.choice([-1, 1], count) * rng.uniform(1, 4, count) * band.resolution_radm2
    signal = component(band, rm, rng.uniform(0, np.pi, count), index=-0.7)
    scale = snr / np.linalg.norm(signal, axis=0)
    return signal * scale, rm, 20 * scale * (band.freq_hz[:, None] / band.reference_hz) ** -0.7


def analyse(band, data, total=None, **keys):
    if total is not None:
        total = total + np.random.default_rng(9).standard_normal(total.shape)
    keys = {"stages": "unet, cnn", "phi_max": 400, "width_hz": band.width_hz, **keys}
    return rmdl_task.analyse(band.freq_hz, data.real, data.imag, 1.0, total, **keys)


def flagged(found, flag):
    return found["flags"] & flag > 0


def assert_thin(found, rm, rows=np.s_[:]):
    off = np.abs(found["unet_rm"][rows] - rm) / found["unet_rm_err"][rows]
    assert 0.59 < np.mean(off < 1) < 0.78
    assert np.mean(np.abs(found["unet_rm_mean"][rows] - rm) < 4 * found["unet_rm_mean_err"][rows]) > 0.98
    assert np.mean(found["unet_n_components"][rows] == 1) > 0.97
    assert np.mean(found["cnn_p_complex"][rows] < 0.5) > 0.95


def smoothed(values, taps=(1, 2, 1)):
    return ndimage.convolve1d(values, np.array(taps) / np.linalg.norm(taps), 0, mode="wrap")


@each_band
def test_correlated_channels_give_no_false_sources_and_honest_errors(band):
    rng = np.random.default_rng(0)
    signal, rm, _ = sources(band, rng, 30)
    data = smoothed(noise(rng, len(band), 3000))
    data[:, :COUNT] += signal
    found = analyse(band, data)
    assert np.isfinite(found["unet_rm"][COUNT:]).sum() <= 2
    assert_thin(found, rm, np.s_[:COUNT])
    assert np.median(found["unet_chi2"][:COUNT]) == pytest.approx(1, abs=0.15)


def covariance_of(polarisation, band, tmp_path):
    field = open_field(read_settings(None, {**write(polarisation, None, band), "galactic_rm": "none"}), tmp_path)
    assert np.median(field.sigma(slice(None), slice(None))) == pytest.approx(1, abs=0.04)
    return field.band.covariance


def test_the_correlation_and_the_artefact_of_a_field_are_measured(tmp_path):
    rng = np.random.default_rng(1)
    white = noise(rng, len(FEW), 72, 72)
    np.testing.assert_allclose(covariance_of(smoothed(white), FEW, tmp_path).correlation, (2 / 3, 1 / 6), atol=0.03)
    found = covariance_of(white + 0.5 * noise(rng, 72, 72), FEW, tmp_path)
    assert (found.correlation, found.artefact_index) == ((), 0)
    assert found.artefact == pytest.approx(0.5 * len(FEW) ** 0.5, rel=0.1)


def test_smooth_emission_at_rm_zero_is_no_artefact(tmp_path):
    rng, (y, x) = np.random.default_rng(2), np.indices((72, 72))
    assert not covariance_of(noise(rng, len(FEW), 72, 72) + 3 * np.exp(0.03j * (x + y)), FEW, tmp_path).artefact


@pytest.mark.parametrize(("rm_rms", "with_stokes_i"), [(0.3, False), (0.0, True)])
def test_faint_rough_emission_at_rm_zero_is_no_artefact(rm_rms, with_stokes_i, caplog):
    """Its RMs scatter by `rm_rms` resolutions, or else it shows in Stokes I."""
    rng, has_source = np.random.default_rng(2), np.arange(72)[:, None] < 45
    rm, angle = FEW.resolution_radm2 * rm_rms * rng.standard_normal(72**2), rng.uniform(0, np.pi, 72**2)
    size = 2.5 / len(FEW) ** 0.5 * has_source
    data = noise(rng, len(FEW), 72, 72) + size * component(FEW, rm, angle).reshape(-1, 72, 72)
    total = 2.5 * size + rng.standard_normal(data.shape) if with_stokes_i else None
    run(**write(data, total, FEW), stages="synthesis")
    assert re.search("Artefact +none found", caplog.text)


def test_an_artefact_is_not_detected_and_is_reported(caplog):
    rng = np.random.default_rng(3)
    data = noise(rng, len(FEW), 72, 72) + 0.6 * noise(rng, 72, 72)
    products = run(**write(data, None, FEW))
    assert np.isfinite(products["unet_rm"]).sum() <= 3
    assert "times the noise of the band, at RM 0" in caplog.text


@each_band
def test_spikes_are_rejected_and_named(band):
    rng = np.random.default_rng(4)
    signal, rm, _ = sources(band, rng, 25)
    data, channel = noise(rng, len(band), 3 * COUNT), rng.integers(len(band), size=2 * COUNT)
    data[:, COUNT:] += np.tile(signal, 2)
    data[channel, np.arange(2 * COUNT)] += 20 * 50 ** rng.random(2 * COUNT) * np.exp(2j * np.pi * rng.random(2 * COUNT))
    found = analyse(band, data)
    assert np.isfinite(found["unet_rm"][:COUNT]).sum() <= 2
    assert_thin(found, rm, np.s_[COUNT : 2 * COUNT])
    assert np.mean(np.isclose(found["outlier_freq"][COUNT : 2 * COUNT], band.freq_hz[channel[COUNT:]])) > 0.98
    assert flagged(found, Flag.OUTLIER)[2 * COUNT :].sum() <= 2


def test_blends_on_few_channels_are_not_taken_for_spikes():
    rng = np.random.default_rng(5)
    rm = rng.uniform(-100, 50, COUNT) + np.array([[0], [1], [2]]) * rng.uniform(15, 60, COUNT)
    signal = sum(60 * component(MGCLS, part, rng.uniform(0, 3, COUNT), 3) for part in rm)
    assert flagged(analyse(MGCLS, signal + noise(rng, 12, COUNT)), Flag.OUTLIER).sum() <= 2


@each_band
@pytest.mark.parametrize("ionosphere", [None, 40.0])
def test_leakage_is_set_aside_beside_a_source_and_only_flagged_alone(band, ionosphere):
    rng = np.random.default_rng(6)
    signal, rm, total = sources(band, rng, 200)
    turn = np.exp(2j * (ionosphere or 0) * band.lambda_sq_m2[:, None])
    apart = np.abs(rm + (ionosphere or 0)) > band.resolution_radm2
    leak = 0.004 * total * np.exp(2j * np.pi * rng.random(COUNT))
    data = np.c_[signal * turn + leak, leak] + noise(rng, len(band), 2 * COUNT)
    found = analyse(band, data, np.tile(total, 2), ionosphere=ionosphere)
    assert_thin(found, rm[apart], np.flatnonzero(apart))
    assert flagged(found, Flag.LEAKAGE)[np.r_[apart, apart]].mean() > 0.98
    assert np.nanmedian(found["leakage_frac"]) == pytest.approx(0.004, rel=0.03)
    assert np.median(found["unet_rm"][COUNT:]) == pytest.approx(-(ionosphere or 0), abs=0.5)
    terms = found["unet_components"][found["unet_components"]["leakage"] == 1]
    assert np.median(terms["pol_int"] / found["stokes_i_model"][terms["x"]]) == pytest.approx(0.004, rel=0.03)


def test_a_source_at_rm_zero_above_the_limit_is_no_leakage_and_a_limit_of_zero_takes_none():
    rng = np.random.default_rng(7)
    _, _, total = sources(FEW, rng, 200, 50)
    data = noise(rng, len(FEW), 50)
    assert not flagged(analyse(FEW, data + 0.02 * total, total), Flag.LEAKAGE).any()
    assert not flagged(analyse(FEW, data + 0.005 * total, total, leakage_limit=0), Flag.LEAKAGE).any()


def test_the_mirror_image_of_a_cross_hand_phase_is_set_aside():
    rng = np.random.default_rng(8)
    signal, rm, total = sources(MANY, rng, 300)
    found = analyse(MANY, signal.real + 1j * signal.imag * np.cos(0.5) + noise(rng, len(MANY), COUNT), total)
    assert np.mean(np.abs(found["unet_rm_mean"] - rm) < 4 * found["unet_rm_mean_err"]) > 0.98
    assert flagged(found, Flag.LEAKAGE).mean() > 0.98


@pytest.mark.parametrize("kind", ["burst", "scintillation", "gain step"])
def test_polarisation_that_follows_a_rough_stokes_i_is_thin(kind):
    rng, place = np.random.default_rng(10), np.linspace(0, 1, len(MANY))[:, None]
    signal, rm, total = sources(MANY, rng, 60)
    gain = {
        "burst": 2 * np.exp(-0.5 * ((place - rng.uniform(0.3, 0.7, COUNT)) / 0.15) ** 2),
        "scintillation": 5 * np.abs(ndimage.gaussian_filter1d(noise(rng, len(MANY), COUNT), 3, 0)) ** 2,
        "gain step": 1 + 0.5 * (place > 0.4),
    }[kind]
    found = analyse(MANY, gain * signal + noise(rng, len(MANY), COUNT), gain * total / 12)
    assert_thin(found, rm)
    assert flagged(found, Flag.STOKES_I_TEMPLATE).mean() > 0.95
    assert np.median(found["unet_frac_pol"]) == pytest.approx(0.6, rel=0.04)


def test_structure_in_stokes_i_alone_is_not_followed():
    rng = np.random.default_rng(11)
    signal, rm, total = sources(MANY, rng, 60)
    total[5] *= 30
    spiked = analyse(MANY, signal + noise(rng, len(MANY), COUNT), total)
    assert np.median(spiked["unet_frac_pol"]) == pytest.approx(0.05, rel=0.02)
    total *= 1 + 0.2 * np.cos(np.arange(len(MANY)) / 4)[:, None]
    found = analyse(MANY, signal + noise(rng, len(MANY), COUNT), total)
    assert_thin(found, rm)
    assert not flagged(found, Flag.STOKES_I_TEMPLATE).any()
    assert flagged(found, Flag.POOR_STOKES_I).all()


@each_band
def test_a_core_and_a_lobe_get_their_own_indices(band):
    rng = np.random.default_rng(12)
    angle, freq_ratio = rng.uniform(0, 3, (2, 100)), band.freq_hz[:, None] / band.reference_hz
    signal = component(band, -40, angle[0], index=-1.1) + 0.5 * component(band, 90, angle[1], index=0.3)
    scale = 400 / np.linalg.norm(signal, axis=0)
    found = analyse(
        band, scale * signal + noise(rng, len(band), 100), 20 * scale * (freq_ratio**-1.1 + 0.5 * freq_ratio**0.3)
    )
    assert np.mean(found["unet_n_components"] == 2) > 0.97
    rows = found["unet_components"]
    np.testing.assert_allclose(
        [np.median(rows["index"][rows["rank"] == rank]) for rank in (1, 2)], (-1.1, 0.3), atol=0.1
    )


def test_a_slab_beside_a_thin_source_and_internal_dispersion_get_their_terms():
    band, rng = even_band(1e9, 3.5e9, 100), np.random.default_rng(13)
    slab = component(band, 30, np.zeros(50), 50 / 12**0.5, slab=True) + 0.3 * component(
        band, -130, rng.uniform(0, 3, 50)
    )
    depth = 2 * (18 * (C / band.freq_hz[:, None]) ** 2) ** 2
    internal = component(band, 30, rng.uniform(0, 3, 50)) * -np.expm1(-depth) / depth
    found = analyse(band, 50 * np.c_[slab, internal] + noise(rng, len(band), 100), np.full((len(band), 100), 500.0))
    assert np.mean(found["unet_n_components"] == np.repeat([2, 1], 50)) > 0.93
    first = found["unet_components"][found["unet_components"]["rank"] == 1]
    assert np.mean(first["term"] == np.repeat([b"slab", b"internal"], 50)) > 0.9
    assert (np.median(first["delta"][:50]), np.median(first["sigma"][50:])) == pytest.approx((50, 18), rel=0.03)


def test_the_error_of_the_mean_rm_allows_for_pairs_that_are_not_resolved():
    rng = np.random.default_rng(14)
    apart, ratio = rng.uniform(5, 25, 1500), rng.uniform(0.3, 1, 1500) * (np.arange(1500) < 500)
    signal = component(FEW, 20, index=-0.7) + ratio * component(
        FEW, 20 + apart, rng.uniform(0, np.pi, 1500), index=-0.7
    )
    found = analyse(FEW, 25 * signal / np.linalg.norm(signal, axis=0) + noise(rng, len(FEW), 1500))
    off = np.abs(found["unet_rm_mean"] - 20 - apart * ratio / (1 + ratio))
    assert np.mean(off > 4 * found["unet_rm_mean_err"]) < 0.4 * np.mean(off > 4 * found["unet_rm_err"])
    assert np.median((found["unet_rm_mean_err"] / found["unet_rm_err"])[500:]) < 1.5


def test_the_error_of_the_dispersion_is_its_scatter():
    rng = np.random.default_rng(15)
    signal = component(FEW, -30) + 0.6 * component(FEW, 70, rng.uniform(0, 3, COUNT))
    found = analyse(FEW, 10 * signal + noise(rng, len(FEW), COUNT), stages="unet")
    assert np.std(found["unet_rm_dispersion"]) == pytest.approx(np.median(found["unet_rm_dispersion_err"]), rel=0.35)


def test_an_impossible_fraction_or_index_is_flagged():
    rng = np.random.default_rng(16)
    signal = 30 * component(FEW, [50, 50, 50], index=np.array([0, 0, 6]))
    found = analyse(FEW, signal + noise(rng, len(FEW), 3), np.tile([300.0, 15, 3000], (len(FEW), 1)))
    assert flagged(found, Flag.UNPHYSICAL).tolist() == [False, True, True]


@pytest.mark.parametrize(("factor", "reported"), [(1, False), (0.8, True), (1.2, True)])
def test_a_noise_file_that_is_a_fifth_off_is_reported(factor, reported, caplog):
    Path("noise.txt").write_text(f"{factor * SIGMA}\n" * 24)
    run(**write(), noise_file="noise.txt")
    assert ("times what noise_file" in caplog.text) == reported


def test_a_field_of_bright_blends_is_not_taken_for_a_wrong_noise_file(caplog):
    rng = np.random.default_rng(18)
    rm = rng.uniform(-80, 80, 400) + np.array([[0], [1]]) * rng.uniform(10, 45, 400)
    signal = sum(60 * component(MGCLS, part, rng.uniform(0, 3, 400)) for part in rm) + noise(rng, 12, 400)
    Path("noise.txt").write_text("1\n" * 12)
    run(**write(signal.reshape(12, 20, 20), None, MGCLS), noise_file="noise.txt")
    assert "times what noise_file" not in caplog.text


@pytest.mark.parametrize(("unit", "factor"), [("Jy/beam", 1), ("", 1), ("Q/I", 1), ("%", 100)])
def test_cubes_of_fractions_give_what_their_fluxes_give(unit, factor):
    polarisation, total = point_source()
    keys = write(factor * polarisation / total, total)
    set_cards("QU", BUNIT=unit)
    assert_source(run(**keys))


def test_fractions_need_stokes_i_or_their_noise():
    polarisation, total = point_source()
    keys = {**write(polarisation / total[:, Y, X, None, None].mean(), None), "fractional": True}
    assert "noise_map" in refusal(**keys)
    Path("noise.txt").write_text(f"{SIGMA / total[:, Y, X].mean()}\n" * 24)
    assert_source(run(**keys, noise_file="noise.txt"), flux=FRACTION)


def test_the_catalogue_threshold_gives_the_stated_false_rows():
    """By counting the islands of simulated noise, at a threshold that many reach."""
    rng, beam, side = np.random.default_rng(17), 6.0, 300
    sky = ndimage.gaussian_filter(noise(rng, 12, side, side), beam / 2.355 / 2**0.5, mode="wrap", axes=(1, 2))
    sky /= sky.real.std()
    snr = analyse(MGCLS, sky, stages="cnn", threshold=99, phi_max=256)["snr"]
    islands = ndimage.label(snr > catalogue_threshold(MGCLS, 256, side**2 // 150, beam**2), np.ones((3, 3)))[1]
    assert islands == pytest.approx(150 * 0.2, rel=0.5)


def test_an_island_of_leakage_is_marked_and_the_report_shows_what_was_found():
    polarisation, total = point_source()
    leaky = 400 * np.roll(total - point_source(beam_pixels=1e-3)[1], -13, 2) + total
    polarisation += 0.004 * (leaky - total)
    polarisation[7, 3, 30] += 1
    products = run(**write(polarisation, leaky), catalogue=True, plots=True)
    rows = products["catalogue"]
    assert dict(zip(rows["x"] > 15, rows["only_leakage"], strict=True)) == {True: False, False: True}
    assert "the channels rejected as spikes; what is or could be leakage" in Path("out/report.html").read_text()
