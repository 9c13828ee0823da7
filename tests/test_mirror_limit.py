"""The limit on mirror images that a field's bright pixels give."""

import numpy as np
import pytest
from fields import BAND, SIGMA, run, write
from signals import component, noise

from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.terms.cross_hand import MIRROR_LIMIT
from rmdl_task.imaging.field_calibration.mirror_limit import mirror_limit

SIDE = 24
COUNT = SIDE**2


def sources(rng, snr=200, nearest=0.6, farthest=3):
    rm = rng.uniform(nearest, farthest, COUNT) * rng.choice([-1, 1], COUNT) * BAND.resolution_radm2
    return component(BAND, rm, rng.uniform(0, np.pi, COUNT), index=-0.7) * snr / len(BAND) ** 0.5


def limit_of(rng, signal):
    return mirror_limit(BAND, signal + noise(rng, *signal.shape), np.ones(signal.shape))


@pytest.mark.parametrize(("snr", "limit"), [(10, MIRROR_LIMIT), (50, 0.08), (500, 0.03)])
def test_the_limit_of_a_clean_field_is_what_its_sources_could_show(snr, limit):
    rng = np.random.default_rng(snr)
    assert limit_of(rng, sources(rng, snr)) == pytest.approx(limit, abs=0.011)


def test_sources_at_rm_0_say_nothing():
    rng = np.random.default_rng(0)
    assert limit_of(rng, sources(rng, 500, 0, 0.2)) == MIRROR_LIMIT


@pytest.mark.parametrize("affected", [1, 0.1])
@pytest.mark.parametrize("share", [0.03, 0.05, 0.15, 0.05j])
def test_the_limit_stays_wide_if_a_field_or_a_part_of_it_has_images(share, affected):
    signal = sources(rng := np.random.default_rng(1))
    signal = signal + share * signal.conj() * (np.arange(COUNT) < affected * COUNT)
    assert limit_of(rng, signal) == MIRROR_LIMIT


def test_a_real_pair_that_looks_like_an_image_is_sky_in_a_field_that_has_none():
    signal, pairs = sources(rng := np.random.default_rng(2)), np.arange(COUNT) % 150 == 7
    cube = SIGMA * (signal + 0.12 * signal.conj() * pairs + noise(rng, *signal.shape))
    np.savetxt("noise.txt", np.full(len(BAND), SIGMA))
    keys = {**write(cube.reshape(-1, SIDE, SIDE)), "noise_file": "noise.txt", "stages": "[unet, cnn]"}
    for calibration, components in ("auto", 2), ("none", 1):
        found = run(**keys, field_calibration=calibration, out_dir=calibration)
        assert (found["unet_n_components"].ravel()[pairs] == components).all()
        assert ((found["cnn_p_complex"].ravel()[pairs] > 0.5) == (components == 2)).all()
        assert (found["flags"].ravel()[pairs] & Flag.LEAKAGE).all()
