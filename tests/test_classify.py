import numpy as np
import pytest
from signals import CPU, classes, cnn, component, first_look, noise, observed

from rmdl_task.faraday.fitting.thin_fit import fit_thin
from rmdl_task.faraday.telescopes import MGCLS, VLA_S, even_band
from rmdl_task.networks.cnn import fast
from rmdl_task.networks.cnn.training import simulated_examples
from rmdl_task.networks.device import predict
from rmdl_task.networks.layers import with_context
from rmdl_task.networks.prior_examples import across_bands

WIDE = even_band(700e6, 1800e6, 60)


def thin(band, rng, count, reach=2):
    return component(
        band,
        rng.uniform(-reach, reach, count) * band.resolution_radm2,
        rng.uniform(0, np.pi, count),
        0,
        rng.uniform(-1.5, 0, count),
    )


@pytest.mark.parametrize("snr", [6, 20, 300])
@pytest.mark.parametrize(("band", "resolutions"), [(MGCLS, 6), (VLA_S, 4), (even_band(120e6, 168e6, 120), 60)])
def test_thin_sources_are_rarely_called_complex(band, resolutions, snr):
    rng = np.random.default_rng(0)
    data = observed(thin(band, rng, 2000), snr, rng)[0]
    data[len(band) // 3 : len(band) // 2, ::2] = np.nan
    assert np.mean(classes(band, data, resolutions * band.resolution_radm2)[0] > 0.5) < 0.03


def test_the_three_classes_are_told_apart():
    rng = np.random.default_rng(1)
    rm, angle = rng.uniform(-100, 100, 500), rng.uniform(0, np.pi, (2, 500))
    first = component(MGCLS, rm, angle[0], index=-0.7)
    kinds = {
        1: first,
        2: first + 0.7 * component(MGCLS, rm + 60, angle[1], index=-0.7),
        3: component(MGCLS, rm, angle[0], 13, -0.7),
    }
    for code, signal in kinds.items():
        assert np.mean(classes(MGCLS, observed(signal, 40, rng)[0], 256)[1] == code) > 0.9


def test_probabilities_are_calibrated_for_the_stated_prior():
    cells, context, label = across_bands(simulated_examples, 12_000, 24, 99, CPU)
    snr = 50 * (2 * context[:, 0].float()).exp()
    p_complex = 1 - fast.probabilities(predict(cnn().network, with_context(cells, context)), snr)[:, 0].numpy()
    is_complex, prior = label.numpy() > 0, fast.complex_prior(snr).numpy()
    weight = np.where(is_complex, prior / is_complex.mean(), (1 - prior) / (1 - is_complex.mean()))
    for low, high in ((0, 0.15), (0.15, 0.4), (0.4, 0.8), (0.8, 1)):
        chosen = (p_complex >= low) & (p_complex <= high)
        assert np.average(is_complex[chosen] - p_complex[chosen], weights=weight[chosen]) == pytest.approx(0, abs=0.06)


@pytest.mark.parametrize("band", [MGCLS, WIDE])
def test_ripple_on_a_bright_source_is_not_complexity(band):
    rng = np.random.default_rng(2)
    data = observed(thin(band, rng, 300) * (1 + 0.005 * noise(rng, len(band), 300)), 20_000, rng)[0]
    assert np.mean(classes(band, data, 256)[0] > 0.5) < 0.1


def test_a_known_index_reveals_closer_pairs():
    rng = np.random.default_rng(4)
    signal = component(WIDE, 10) + 0.5 * component(WIDE, 12, rng.uniform(0, np.pi, 400))
    instrument, free = first_look(WIDE, observed(signal, 200, rng)[0], 100)
    known = fit_thin(instrument, free.spectra.with_index(0))
    found_free, found_known = (
        (fast.classify(cnn().network, instrument, look)[0] > 0.5).float().mean() for look in (free, known)
    )
    assert found_known > found_free + 0.3


def test_pixels_outside_the_trained_range_are_flagged():
    data = 10 * np.tile(component(MGCLS, 10), 3)
    data[5:, 1], data[:, 2] = np.nan, 0.1 * data[:, 2]
    assert fast.outside_training(*first_look(MGCLS, data, 256)).tolist() == [False, True, True]
    narrow = even_band(1400e6, 1450e6, 20)
    assert fast.outside_training(*first_look(narrow, 10 * component(narrow, 10), 5000)).all()
