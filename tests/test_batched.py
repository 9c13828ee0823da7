"""Records of many pixels: cutting them, and working on them in blocks or in place."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from signals import CPU, component, noise, whiten

from rmdl_task.faraday.batched import in_blocks
from rmdl_task.faraday.fitting.explainer import Explainer
from rmdl_task.faraday.fitting.explanation import all_components
from rmdl_task.faraday.fitting.instrument import Instrument
from rmdl_task.faraday.search import Peak
from rmdl_task.faraday.telescopes import MGCLS, POSSUM


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_compacting_keeps_each_pixel_whole_and_where_it_was_too(seed, share):
    kept = torch.from_numpy(np.random.default_rng(seed).random(40) < share)
    number = torch.arange(40.0)
    compact = Peak(number, number).compacted(kept)  # one tensor in two fields
    assert sorted(compact.depth.tolist()) == kept.nonzero()[:, 0].tolist()
    assert torch.equal(compact.depth, compact.snr)
    assert torch.equal(number[kept], torch.arange(40.0)[kept])


def test_work_in_blocks_gives_what_it_gives_at_once():
    spectra = whiten(POSSUM, noise(np.random.default_rng(0), len(POSSUM), 1001))

    def work(part, factor):
        return replace(part, data=part.data * factor), part.weight.amax(0), None

    factor = torch.arange(1001.0)
    scaled, highest, nothing = in_blocks(work, spectra.weight, spectra, factor)
    assert torch.equal(scaled.data, spectra.data * factor)
    assert torch.equal(highest, spectra.weight.amax(0))
    assert scaled.response is spectra.response
    assert nothing is None


@pytest.mark.parametrize("band", [MGCLS, POSSUM], ids=["mgcls", "possum"])
def test_spectra_that_are_revised_leave_the_answers_of_the_others_alone(band):
    rng, number = np.random.default_rng(1), np.arange(120)
    rm = rng.uniform(1, 3, 120) * band.resolution_radm2
    signal = component(band, rm, rng.uniform(0, np.pi, 120), index=-0.7) * 150 / len(band) ** 0.5
    data = signal + 0.1 * signal.conj() * (number % 7 == 3) + noise(rng, *signal.shape)
    data[5, number % 9 == 1] += 300
    explainer = Explainer(Instrument(band, 5 * band.resolution_radm2, CPU, leakage_limit=0.01))
    spectra = whiten(band, data)
    found = all_components(explainer(spectra))
    assert torch.equal(spectra.data, whiten(band, data).data)
    assert np.abs((found.rm[0].numpy() - rm) / found.rm_err[0].numpy()).max() < 4.5
    backwards = all_components(explainer.in_place(whiten(band, data[:, ::-1].copy())))
    torch.testing.assert_close(backwards.rm[0].flip(0), found.rm[0], atol=0.01, rtol=0)
