"""Sky and instrument terms in one selection: several faults at once, in any order, the same for every stage."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import ndimage
from signals import CPU, angle_offset, component, noise, whiten

import rmdl_task
from rmdl_task.analysis import detection
from rmdl_task.faraday import batched
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.batched import power, without_common
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import even_band
from rmdl_task.faraday.terms import INSTRUMENT_TERMS, InstrumentTerm

FEW, MANY = even_band(950e6, 1700e6, 18), even_band(700e6, 1300e6, 80)
THREE_BANDS = Band.of(np.r_[800e6:1100e6:10e6, 1300e6:1700e6:20e6, 2e9:3e9:5e7])
EDGES_HZ = [1.2e9, 1.8e9]
FAULTS = ("smoothed", "spike", "leakage", "mirror", "burst", "core")
PAIRS = [pair for pair in combinations(FAULTS, 2) if pair != ("burst", "core")]


def sky(band, rng, count, snr=150, resolutions=(1.5, 4), fraction=0.05):
    """Thin sources: Q + iU, Stokes I and RMs."""
    rm = rng.choice([-1, 1], count) * rng.uniform(*resolutions, count) * band.resolution_radm2
    total = np.tile((band.freq_hz[:, None] / band.reference_hz) ** -0.7, count)
    total *= snr / fraction / np.linalg.norm(total, axis=0)
    return fraction * total * component(band, rm, rng.uniform(0, np.pi, count)), total, rm


def observe(band, rng, signal, total, faults=()):
    """The data and Stokes I, with a noise of 1."""
    place, count = np.linspace(0, 1, len(band))[:, None], signal.shape[1]
    if "burst" in faults:
        gain = 0.2 + 1.5 * np.exp(-0.5 * ((place - rng.uniform(0.3, 0.7, count)) / 0.2) ** 2)
        signal, total = gain * signal, gain * total
    if "core" in faults:
        total = total + total.mean(0) * rng.uniform(0.4, 1, count)
    if "mirror" in faults:
        signal = signal.real + 1j * signal.imag * np.cos(rng.uniform(0.35, 0.6, count))
    if "leakage" in faults:
        signal = signal + total * rng.uniform(0.005, 0.01, count) * (0.2 + 0.8 * place) * np.exp(7j * rng.random(count))
    errors = noise(rng, 2, *signal.shape)
    if "smoothed" in faults:
        errors = ndimage.convolve1d(errors, np.array([1, 2, 1]) / 6**0.5, 1, mode="wrap")
    if "spike" in faults:
        errors[0, rng.integers(len(band), size=count), np.arange(count)] += 20 * 30 ** rng.random(count)
    return signal + errors[0], total + errors[1].real


def analyse(band, data, total=None, **keys):
    keys = {"stages": "unet, cnn", "phi_max": 7 * band.resolution_radm2, "width_hz": band.width_hz, **keys}
    return rmdl_task.analyse(band.freq_hz, data.real, data.imag, 1.0, total, **keys)


def flagged(found, flag):
    return found["flags"] & flag > 0


def sigmas_off(found, name, truth):
    return np.abs(found[name] - truth) / found[f"{name}_err"]


@pytest.mark.parametrize(
    ("band", "faults"),
    [(FEW, pair) for pair in PAIRS[::2]]
    + [(MANY, pair) for pair in PAIRS[1::2]]
    + [(MANY, ("spike", "leakage", "mirror")), (FEW, ("leakage", "mirror", "core"))],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else str(len(value)),
)
def test_a_thin_source_behind_several_faults_is_thin_to_every_stage(band, faults):
    rng = np.random.default_rng(0)
    signal, total, rm = sky(band, rng, 80)
    found = analyse(band, *observe(band, rng, signal, total, faults), stages="unet, cnn, qufit", qufit_models="m1, m11")
    for name in ("unet_rm_mean", "qufit_rm_mean"):
        off = sigmas_off(found, name, rm)
        assert np.mean(off < 4) > 0.95 and 0.3 < np.median(off) < 1, name
    assert np.mean(found["unet_n_components"] == 1) > 0.92
    assert np.mean(found["cnn_p_complex"] < 0.5) > 0.9
    assert np.mean(found["qufit_model"] == 1) > 0.92
    assert flagged(found, Flag.OUTLIER).mean() == pytest.approx(int("spike" in faults), abs=0.05)
    assert flagged(found, Flag.LEAKAGE).mean() == pytest.approx(int("leakage" in faults or "mirror" in faults), abs=0.2)


def test_the_order_of_the_terms_does_not_matter(monkeypatch):
    rng = np.random.default_rng(1)
    data = observe(FEW, rng, *sky(FEW, rng, 60)[:2], ("spike", "leakage", "mirror"))
    first = analyse(FEW, *data, stages="unet")
    for name in list(INSTRUMENT_TERMS)[::-1]:
        term = INSTRUMENT_TERMS[name]
        monkeypatch.delitem(INSTRUMENT_TERMS, name)
        monkeypatch.setitem(INSTRUMENT_TERMS, name, term)
    second = analyse(FEW, *data, stages="unet")
    np.testing.assert_array_equal(first["flags"], second["flags"])
    assert (sigmas_off(first, "unet_rm", second["unet_rm"]) < 0.1).all()


def test_a_new_term_is_one_class_in_the_table(monkeypatch):
    class Whistle(InstrumentTerm):
        """Interference of a known shape and unknown strength."""

        name, flag, false_alarm_rate = "whistle", Flag.POOR_STOKES_I, 1e-3

        def columns(self, current):
            whistle = torch.tensor(np.stack([shape.real, shape.imag]), dtype=torch.float32)
            return 10 * whistle[None].expand(-1, -1, -1, len(current.spectra))

    rng, shape = np.random.default_rng(2), np.exp(0.04j * np.arange(len(MANY))[:, None] ** 2)
    signal, _, rm = sky(MANY, rng, 40)
    monkeypatch.setitem(INSTRUMENT_TERMS, Whistle.name, Whistle())
    found = analyse(MANY, signal + 4 * shape * (np.arange(40) < 20) + noise(rng, len(MANY), 40))
    assert flagged(found, Whistle.flag).tolist() == [True] * 20 + [False] * 20
    assert (found["unet_n_components"] == 1).all() and sigmas_off(found, "unet_rm", rm).max() < 4
    assert np.median(found["unet_chi2"][:20]) == pytest.approx(1, abs=0.1)


def test_integrating_columns_out_gives_the_marginal_likelihood():
    rng = np.random.default_rng(3)
    data, columns = 5 * noise(rng, len(FEW), 1), noise(rng, len(FEW), 4) * [30, 3, 0.3, 3]
    columns[:, 3] += columns[:, 0]
    as_tensor = torch.tensor(np.stack([columns.real.T, columns.imag.T], 1)[..., None], dtype=torch.float32)
    spectra = whiten(FEW, data).with_columns(as_tensor)
    expected = data.conj().T @ np.linalg.solve(np.eye(len(FEW)) + columns @ columns.conj().T, data)
    assert power(spectra.data).item() == pytest.approx(expected.real.item(), rel=1e-4)
    bare, orthogonal = spectra.before_columns()
    torch.testing.assert_close(bare.data, whiten(FEW, data).data, atol=1e-2, rtol=0)
    torch.testing.assert_close(bare.with_columns(orthogonal).data, spectra.data, atol=1e-3, rtol=0)
    instrument = Instrument(FEW, 200, CPU)
    shape = without_common(instrument.response.template(instrument.search.depths[7:8], spectra.weight), spectra.common)
    gain = torch.complex(*shape).flatten().vdot(torch.complex(*spectra.data).flatten()).abs() ** 2 / power(shape)
    assert instrument.snr_squared(spectra, spectra.data)[0, 7].item() == pytest.approx(gain.item(), rel=1e-3)


def test_clean_spectra_get_no_terms_and_keep_their_errors():
    rng = np.random.default_rng(4)
    signal, total, rm = sky(MANY, rng, 1500, resolutions=(0, 4))
    found = analyse(MANY, *observe(MANY, rng, signal, total), stages="unet")
    assert np.mean(found["flags"] != 0) < 0.015
    bound = 1 / (2 * 150 * np.sqrt(np.cov(MANY.lambda_sq_m2, aweights=total[:, 0] ** 2, bias=True)))
    assert np.median(found["unet_rm_err"]) == pytest.approx(bound, rel=0.03)
    assert 0.64 < np.mean(sigmas_off(found, "unet_rm", rm) < 1) < 0.73


@pytest.mark.parametrize(
    ("place", "share", "snr"),
    [
        pytest.param(lambda rm: -rm, 0.4, 100, id="too bright for a mirror image"),
        pytest.param(lambda rm: -rm - 0.4 * MANY.resolution_radm2, 0.12, 300, id="beside the mirror's place"),
        pytest.param(lambda rm: -rm + 0.1 * MANY.resolution_radm2, 0.08, 400, id="turning, as no mirror image does"),
        pytest.param(lambda rm: 0 * rm, 0.4, 150, id="too polarised for leakage"),
        pytest.param(lambda rm: rm + 2.5 * np.sign(rm) * MANY.resolution_radm2, 0.005, 4000, id="faint, no ripple"),
    ],
)
def test_a_real_component_is_not_taken_for_the_instrument(place, share, snr):
    rng = np.random.default_rng(5)
    signal, total, rm = sky(MANY, rng, 60, snr, (2, 3))
    signal = signal + share * 0.05 * total * component(MANY, place(rm), rng.uniform(0, np.pi, 60))
    found = analyse(MANY, *observe(MANY, rng, signal, total))
    assert np.mean(found["unet_n_components"] == 2) > 0.95 and flagged(found, Flag.LEAKAGE | Flag.RIPPLE).mean() < 0.05
    assert np.mean(sigmas_off(found, "unet_rm_mean", (rm + share * place(rm)) / (1 + share)) < 4) > 0.95


@pytest.mark.parametrize("ionosphere", [None, 30.0])
@pytest.mark.parametrize("parallactic_deg", [0, 25])
def test_a_mirror_image_is_found_without_stokes_i_and_gets_its_row(ionosphere, parallactic_deg):
    rng, rm, angle_deg, feed = np.random.default_rng(6), 70.0, 20.0, np.exp(2j * np.radians(parallactic_deg))
    seen = 30 * component(MANY, np.full(60, rm + (ionosphere or 0)), np.radians(angle_deg), index=-0.7) / feed
    data = (seen.real + 1j * seen.imag * np.cos(0.5)) * feed + noise(rng, len(MANY), 60)
    found = analyse(MANY, data, ionosphere=ionosphere, phi_max=250)
    removed = 0.7 if parallactic_deg else 0.93  # a turned image has only its place to tell it from sky
    assert np.mean(found["unet_n_components"] == 1) > removed and flagged(found, Flag.LEAKAGE).all()
    assert np.mean(sigmas_off(found, "unet_rm_mean", rm) < 4) > removed and sigmas_off(found, "unet_rm", rm).max() < 4
    images = found["unet_components"][found["unet_components"]["leakage"] == 1]
    assert np.median(images["rm"]) == pytest.approx(-rm - 2 * (ionosphere or 0), abs=0.2)
    assert np.median(images["pol_int"]) == pytest.approx(30 * np.sin(0.25) ** 2, rel=0.05)
    assert np.median(angle_offset(images["pol_angle"], 2 * parallactic_deg - angle_deg)) == pytest.approx(0, abs=2)
    assert not flagged(analyse(MANY, data, ionosphere=ionosphere, phi_max=250, leakage_limit=0), Flag.LEAKAGE).any()


@pytest.mark.parametrize("stages", ["cnn", "unet, cnn"])
def test_leakage_that_outshines_one_source_is_removed(stages):
    rng = np.random.default_rng(7)
    signal, total, rm = sky(MANY, rng, 60, 15, fraction=0.002)
    found = analyse(MANY, *observe(MANY, rng, signal, total, ("leakage",)), stages=stages)
    assert np.mean(found["cnn_p_complex"] < 0.5) > 0.9
    assert np.median(found["leakage_frac"]) == pytest.approx(0.0045, rel=0.15)
    assert stages == "cnn" or np.mean(sigmas_off(found, "unet_rm", rm) < 4) > 0.95


def test_the_bright_core_of_a_complex_source_at_rm_zero_keeps_its_rm():
    rng, radm2 = np.random.default_rng(8), MANY.resolution_radm2
    total = sky(MANY, rng, 30, 150, fraction=0.006)[1]
    parts = [
        share * component(MANY, rm * radm2, rng.uniform(0, 3, 30)) for rm, share in ((0, 1), (-2, 0.4), (2.6, 0.3))
    ]
    found = analyse(MANY, *observe(MANY, rng, 0.006 * total * sum(parts), total))
    assert (np.abs(found["unet_rm"]) < 1).all() and (found["unet_n_components"] == 3).mean() > 0.9
    assert flagged(found, Flag.LEAKAGE).all()


def blend(band, rng, count, snr):
    """Pairs of thin sources, one half as bright as the other: Q + iU, Stokes I and their mean RMs."""
    signal, total, rm = sky(band, rng, count, snr, (1.5, 3))
    other = rm + np.sign(rm) * rng.uniform(0.8, 2, count) * band.resolution_radm2
    return signal + 0.025 * total * component(band, other, rng.uniform(0, np.pi, count)), total, (2 * rm + other) / 3


@pytest.mark.parametrize("snr", [150, 3000])
def test_faults_are_found_under_a_blend(snr):
    rng = np.random.default_rng(9)
    signal, total, rm = blend(MANY, rng, 40, snr)
    found = analyse(MANY, *observe(MANY, rng, signal, total, ("leakage", "mirror", "spike")))
    assert np.mean(found["unet_n_components"] == 2) > 0.85 and (found["cnn_p_complex"] > 0.5).all()
    assert np.mean(sigmas_off(found, "unet_rm_mean", rm) < 4) > 0.9 and flagged(found, Flag.POOR_FIT).mean() < 0.1
    assert flagged(found, Flag.RIPPLE).mean() < 0.1


@pytest.mark.parametrize(("resolutions", "most_error"), [(3, 1.6), (0.5, 5)])
def test_the_summed_intensity_of_a_pair_and_its_error(resolutions, most_error):
    """The errors allow for widths and indices that this pair does not have."""
    rng, rm = np.random.default_rng(19), np.full(200, 2 * MANY.resolution_radm2)
    pair = 30 * component(MANY, rm, 0.3) + 20 * component(MANY, rm + resolutions * MANY.resolution_radm2, 1.0)
    found = analyse(MANY, pair + noise(rng, *pair.shape), stages="unet")
    total, error = (found[f"unet_pol_int_total{end}"][found["unet_n_components"] == 2] for end in ("", "_err"))
    assert np.median(total) == pytest.approx(50, rel=0.03)
    assert 0.8 < np.median(error) / (np.ptp(np.percentile(total, [16, 84])) / 2) < most_error


def test_many_spikes_under_a_blend_are_no_scatter():
    rng = np.random.default_rng(18)
    signal, total, rm = sky(MANY, rng, 30, 300, (1.5, 3))
    data, total = observe(MANY, rng, signal + 0.03 * total * component(MANY, 2 * rm, rng.uniform(0, 3, 30)), total)
    data[5::12] += 12 * np.exp(7j * rng.random((7, 30)))
    found = analyse(MANY, data, total, stages="unet")
    assert np.mean(found["flags"] == Flag.OUTLIER) > 0.9 and np.mean(found["unet_chi2"]) < 1.1


def test_curved_leakage_is_no_component():
    rng, place = np.random.default_rng(14), np.linspace(-1, 1, len(MANY))[:, None]
    signal, total, _ = sky(MANY, rng, 40, 300, (2, 4))
    signal = signal + total * (0.004 + 0.003j * (1.5 * place**2 - 0.5)) * np.exp(7j * rng.random(40))
    assert np.mean(analyse(MANY, *observe(MANY, rng, signal, total), stages="unet")["unet_n_components"] == 1) > 0.9


def test_a_close_pair_at_rm_zero_is_not_half_leakage():
    rng = np.random.default_rng(15)
    signal, total, rm = sky(MANY, rng, 40, 300, (0.3, 0.4), 0.012)
    signal = signal + 0.006 * total * component(MANY, 0 * rm, rng.uniform(0, 3, 40))
    found = analyse(MANY, *observe(MANY, rng, signal, total), stages="unet")
    assert np.mean(found["unet_n_components"] == 2) > 0.85 and flagged(found, Flag.LEAKAGE).mean() > 0.85


@pytest.mark.parametrize(("channels", "flag"), [(6, Flag.POOR_FIT), (7, Flag.OUTLIER)])
def test_six_channels_are_always_left(channels, flag):
    rng, band = np.random.default_rng(16), even_band(1e9, 2e9, channels)
    data = observe(band, rng, *sky(band, rng, 40, 300, (0.2, 1))[:2], ("spike",))
    found = analyse(band, *data, stages="unet", phi_max=100)
    assert flagged(found, flag).mean() > 0.7 and flagged(found, Flag.OUTLIER).any() == (channels > 6)


def test_several_spikes_on_few_channels_leave_enough_to_fit():
    rng, band = np.random.default_rng(10), even_band(1e9, 2e9, 8)
    data = np.c_[sky(FEW, rng, 30, 40)[0] + noise(rng, len(FEW), 30)]
    data[[0, 1, 9]] += [[300], [-200j], [250]]
    assert (analyse(FEW, data)["unet_n_components"] == 1).mean() > 0.9
    steep = 1e4 * 0.2 ** np.arange(8)[:, None] * np.exp(7j * rng.random((8, 20))) + noise(rng, 8, 20)
    assert np.isfinite(analyse(band, steep, threshold=0)["unet_chi2"]).all()


@pytest.mark.parametrize("shown_by", ["scatter", "stokes_i"])
def test_ripple_is_allowed_for_where_it_shows(shown_by):
    rng, place = np.random.default_rng(11), np.linspace(0, 1, len(MANY))[:, None]
    signal, total, rm = sky(MANY, rng, 40, 4000)

    def waves():
        return sum(noise(rng, 40) * np.cos(np.pi * turns * place) / turns for turns in range(1, 9))

    signal = signal * (1 + 0.008 * waves() + 0.004 * noise(rng, len(MANY), 40) * (shown_by == "scatter"))
    total = total * (1 + 0.004 * waves().real * (shown_by == "stokes_i"))
    found = analyse(MANY, *observe(MANY, rng, signal, total), stages="unet, cnn, qufit", qufit_models="m1, m11")
    assert flagged(found, Flag.RIPPLE).mean() > 0.95
    assert np.mean(found["unet_n_components"] == 1) > 0.85 and np.mean(found["cnn_p_complex"] < 0.5) > 0.85
    assert np.mean(found["qufit_model"] == 1) > 0.85
    # The prior for this scatter is three times these waves.
    assert 0.12 < np.median(sigmas_off(found, "unet_rm", rm)) < 1.2


def test_understated_noise_widens_the_errors_of_every_stage_and_is_no_ripple():
    rng = np.random.default_rng(12)
    signal, total, rm = sky(MANY, rng, 150, 60)
    data, total = observe(MANY, rng, signal + 3**0.5 * noise(rng, *signal.shape), total)
    found = analyse(MANY, data, total + 2 * rng.standard_normal(total.shape), stages="unet, cnn, qufit")
    assert np.median(found["unet_chi2"]) == pytest.approx(4, rel=0.05) and flagged(found, Flag.POOR_FIT).all()
    assert np.median(found["snr"]) == pytest.approx(60, rel=0.05) and not flagged(found, Flag.RIPPLE).any()
    assert np.mean(found["qufit_model"] <= 4) > 0.95
    assert np.mean(found["cnn_p_complex"] < 0.5) > 0.9
    for name in ("unet_rm", "qufit_rm_mean"):
        assert 0.58 < np.mean(sigmas_off(found, name, rm) < 1) < 0.8, name


def with_steps(rng, signal, total):
    """The data and Stokes I on `THREE_BANDS`, whose upper two have errors in their gains."""
    error = 0.08 * noise(rng, 3, signal.shape[1]) * [[0], [1], [1]]
    return observe(THREE_BANDS, rng, signal * (1 + error)[np.searchsorted(EDGES_HZ, THREE_BANDS.freq_hz)], total)


def test_each_band_has_its_own_angle_and_flux_scale():
    rng, band = np.random.default_rng(13), THREE_BANDS
    signal, total, rm = sky(band, rng, 50, 300)
    data, total = with_steps(rng, signal, total)
    keys = {"stages": "unet, cnn, qufit", "qufit_models": "m1, m2"}
    found = analyse(band, data, total, band_edges=EDGES_HZ, **keys)
    assert np.mean(found["unet_n_components"] == 1) > 0.95 and np.mean(found["qufit_model"] == 1) > 0.9
    for name in ("unet_rm", "qufit_rm_mean"):
        assert 0.4 < np.median(sigmas_off(found, name, rm)) < 1, name
    assert np.median(sigmas_off(analyse(band, data, total, stages="unet"), "unet_rm", rm)) > 1.5


def test_the_steps_between_bands_are_small_enough_to_leave_the_rm_its_lever():
    rng, band = np.random.default_rng(17), THREE_BANDS
    data, total = with_steps(rng, *sky(band, rng, 30, 20)[:2])
    allowed, ignored = (analyse(band, data, total, stages="unet", band_edges=edges) for edges in (EDGES_HZ, None))
    assert 1.02 < np.nanmedian(allowed["unet_rm_err"] / ignored["unet_rm_err"]) < 1.6


def test_the_steps_follow_the_sky_as_a_bright_blend_is_found():
    rng = np.random.default_rng(13)
    signal, total, rm = blend(THREE_BANDS, rng, 40, 3000)
    found = analyse(THREE_BANDS, *with_steps(rng, signal, total), band_edges=EDGES_HZ, stages="unet")
    assert np.mean(found["unet_n_components"] == 2) > 0.75
    assert np.mean(sigmas_off(found, "unet_rm_mean", rm) < 4) > 0.9


@pytest.mark.parametrize("band", [FEW, MANY], ids=["channels", "bins"])
def test_the_size_of_blocks_and_groups_changes_nothing(band, monkeypatch):
    rng = np.random.default_rng(0)
    kinds = [observe(band, rng, *sky(band, rng, 40)[:2], faults) for faults in (["mirror"], ["leakage", "spike"], [])]
    data, total = (np.hstack(parts) for parts in zip(*kinds, strict=True))
    expected = analyse(band, data, total)
    monkeypatch.setattr(batched, "_CPU_BLOCK_VALUES", 10 * len(band))
    monkeypatch.setattr(detection, "_SELECTION_BYTES", 10**12)  # so that the groups are the smallest
    found = analyse(band, data, total)
    np.testing.assert_array_equal(found["flags"], expected["flags"])
    assert np.abs((found["unet_rm"] - expected["unet_rm"]) / expected["unet_rm_err"]).max() < 0.1
