"""Which spectra the `paper` networks are trained on, and that they see in use what they saw in training."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fields import QUIET, write
from signals import CPU, component, noise

import rmdl_task
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.networks.cnn import paper as paper_cnn
from rmdl_task.networks.unet import paper, paper_training

UNET = {"unet_preset": "paper", "unet_width": 2, "unet_epochs": 1, "stages": "unet", "phi_max": 256, "phi_step": 8}
CNN = {"cnn_preset": "paper", "cnn_width": 2, "cnn_epochs": 1, "cnn_training": 60, "cnn_validation": 10}
RATIO = MGCLS.freq_hz[:, None] / MGCLS.reference_hz
CURVED = RATIO ** (-0.7 - 1.5 * np.log(RATIO))


def spy(monkeypatch, module, name):
    """The arguments of each call, which still goes through."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **keys: calls.append(given) or function(*given, **keys))
    return calls


def analyse(polarisation, sigma, total, **keys):
    q, u = polarisation.real, polarisation.imag
    return rmdl_task.analyse(MGCLS.freq_hz, q, u, sigma, total, width_hz=MGCLS.width_hz, device="cpu", **keys)


def assert_each_is_among(inputs, others):
    assert (inputs[:, None] - others).abs().amax((2, 3)).amin(1).max() < 1e-4


def test_the_unet_sees_in_use_what_it_was_trained_on(monkeypatch):
    """With a curved Stokes I, uneven noise, flags and spikes, all of which the `fast` preset allows for."""
    rng, count = np.random.default_rng(0), 60
    sigma = np.linspace(0.7, 1.4, 12)[:, None]
    data = 8 * CURVED * component(MGCLS, rng.uniform(-80, 80, count), rng.uniform(0, 3, count))
    data += sigma * noise(rng, 12, count)
    data[3, :10], data[8, 10:20] = np.nan, 40
    splits, uses = spy(monkeypatch, paper_training, "split"), spy(monkeypatch, paper, "predict")
    found = analyse(data, sigma[:, 0], 25 * CURVED + sigma * rng.standard_normal((12, count)), **UNET)
    assert np.isfinite(found["outlier_freq"][10:20]).all()

    dirty, *_, simulated = splits[0][0]
    trained, used = dirty[~simulated], torch.cat([inputs for _, inputs in uses])
    assert len(trained) == len(used) == count
    assert_each_is_among(used, trained)


def test_the_classifier_sees_in_use_what_it_was_trained_on(monkeypatch):
    table = paper_cnn.table_one(MGCLS, CNN["cnn_training"], Draw(5, CPU))
    trainings, uses = spy(monkeypatch, paper_cnn, "train"), spy(monkeypatch, paper_cnn, "predict")
    data = table.polarisation.T.numpy()
    analyse(data, 0.3, 10 * CURVED * np.ones(data.shape), stages="cnn", seed=5, threshold=0, **CNN)

    trained, used = trainings[0][2][0], torch.cat([inputs for _, inputs in uses])
    assert len(used) == len(trained)
    assert_each_is_among(used, trained)


@pytest.mark.parametrize("form", ["arrays", "text", "cubes"])
def test_the_unet_trains_on_stokes_i_of_3_to_30_sigma(form, monkeypatch):
    """Whether or not the polarisation is detected. Each spectrum's first Q tells which it is."""
    level = np.r_[2.5, np.linspace(3.5, 29, 52), 31, 100, 1000]
    data = 0.3 * level * component(MGCLS, 20.0) + noise(np.random.default_rng(0), 12, len(level))
    total, ones = level * np.ones((12, 1)), np.ones((12, 3))

    class Sampled(Exception):
        pass

    def stop(operator, observed, *_):
        raise Sampled(observed)

    monkeypatch.setattr(paper_training, "train_paper", stop)
    with pytest.raises(Sampled) as caught:
        if form == "arrays":
            analyse(data, 1.0, total, **UNET)
        elif form == "text":
            for row, spectrum in enumerate(data.T):
                np.savetxt(f"{row}.txt", np.c_[MGCLS.freq_hz, total[:, row], spectrum.real, spectrum.imag, ones])
            rmdl_task.run(spectra="*.txt", **QUIET, **UNET)
        else:
            # Empty sky, from which the noise in Stokes I is measured.
            sky = noise(np.random.default_rng(1), 2, 12, 40 * 40)
            sky[0, :, : len(level)], sky[1, :, : len(level)] = data, total
            np.savetxt("noise.txt", ones[:, 0])
            cubes = write(sky[0].reshape(12, 40, 40), sky[1].real.reshape(12, 40, 40), MGCLS)
            rmdl_task.run(**cubes, noise_file=Path("noise.txt"), **QUIET, **UNET)
    (observed,) = caught.value.args
    first_q = (observed.data[0, 0] / observed.weight[0] * observed.noise).numpy()
    np.testing.assert_allclose(np.sort(first_q), np.sort(data.real[0, 1:53]), atol=1e-4)
