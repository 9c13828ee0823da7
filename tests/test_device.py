"""Needs only numpy, scipy, torch and safetensors, so that it runs on a bare GPU node."""

from pathlib import Path

import numpy as np
import pytest
import torch
from signals import (
    CPU,
    as_on_a_gpu,
    classes,
    cnn,
    component,
    components,
    deconvolve,
    first_look,
    observed,
    unet,
    whiten,
)

from rmdl_task import InputError
from rmdl_task.faraday.band import Band, depth_axis_radm2
from rmdl_task.faraday.fitting.thin_fit import beyond_range
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.faraday.simulate.sources import Draw
from rmdl_task.faraday.stokes_i import fit_total_intensity
from rmdl_task.faraday.telescopes import MGCLS, POSSUM
from rmdl_task.networks.cnn import paper as paper_cnn
from rmdl_task.networks.cnn import training as cnn_training
from rmdl_task.networks.cnn.fast import classify
from rmdl_task.networks.device import choose_device, in_batches
from rmdl_task.networks.training import Schedule, train
from rmdl_task.networks.unet import paper, paper_training
from rmdl_task.networks.unet import training as unet_training
from rmdl_task.networks.unet.cubes import model_spectrum, restored_size

CUDA = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def mixed_sources(band, count):
    rng = np.random.default_rng(0)
    rm, angle = rng.uniform(-100, 100, count), rng.uniform(0, np.pi, count)
    signal = component(band, rm, angle, rng.uniform(-10, 15, count).clip(0)) + (
        rng.random(count) < 0.4
    ) * 0.5 * component(band, rm + 70)
    return observed(signal, rng.uniform(10, 150, count), rng)[0]


def test_no_tensor_is_made_on_the_default_device():
    """With `meta` as the default, a tensor that ignores the requested device is an error, as it would be on a GPU."""
    data, networks = mixed_sources(MGCLS, 300), (unet().network, cnn().network)
    with torch.device("meta"):
        instrument, first = first_look(MGCLS, data, 256, CPU)
        found = deconvolve(networks[0], instrument, first.spectra)
        operator, depths = (
            FaradayOperator(MGCLS, depth_axis_radm2(256, 4), CPU),
            torch.arange(-256.0, 257, 4, device=CPU),
        )
        results = [
            found.rm,
            beyond_range(instrument, first),
            *classify(networks[1], instrument, first),
            restored_size(model_spectrum(found, depths, 0.06), 4, 40 * instrument.coarsening(first.spectra)),
            fit_total_intensity(first.spectra, first.spectra.data[0].abs(), first.spectra.weight).flux,
            paper.read_components(model_spectrum(found, depths, 0), operator, instrument, first.spectra).rm,
            *unet_training.simulated_examples(instrument, 100, Draw(0, CPU)),
            *cnn_training.simulated_examples(instrument, 100, Draw(0, CPU), first),
            *paper_training.make_examples(operator, first.spectra, 20, Draw(0, CPU)),
            paper_cnn.table_one(MGCLS, 10, Draw(0, CPU)).polarisation,
        ]
    assert {result.device for result in results} == {CPU}


def test_a_gpus_branches_give_the_same_and_record_each_graph_once():
    """Later batches have other spectra, and then another band, so a graph that kept any of the first would show."""
    data, other_band = mixed_sources(MGCLS, 60), Band.of(MGCLS.freq_hz, MGCLS.width_hz, np.linspace(1, 2, len(MGCLS)))
    batches = (MGCLS, data[:, ::-1].copy()), (MGCLS, data[:, :50]), (other_band, data)
    expected, recordings = [components(band, some, 256) for band, some in batches], []
    with as_on_a_gpu() as recorded:
        for (band, some), there in zip(batches, expected, strict=True):
            found = components(band, some, 256)
            recordings.append(recorded.call_count)
            for name in ("rm", "rm_err", "pol_int"):
                np.testing.assert_allclose(found[name], there[name], rtol=1e-3, atol=0.01, err_msg=name)
    assert 0 < recordings[0] == recordings[1] < recordings[2]


def test_cuda_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto") == CPU
    with pytest.raises(InputError, match="device = auto or cpu"):
        choose_device("cuda")


def test_batches_shrink_when_memory_runs_out():
    def work(rows):
        if rows.stop - rows.start > 130:
            raise torch.OutOfMemoryError
        return list(range(rows.start, rows.stop))

    assert [item for part in in_batches(work, 1000, 600) for item in part] == list(range(1000))


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("band", [MGCLS, POSSUM], ids=["mgcls", "possum"])
def test_gpu_agrees_with_cpu(band):
    assert choose_device("auto").type == "cuda"
    data = mixed_sources(band, 3000)
    here, there = (components(band, data, 256, device) for device in (CPU, CUDA))
    for name in ("rm", "pol_int", "fwhm"):
        assert np.mean(np.abs(here[name][0] - there[name][0]) < 0.2 * here[f"{name}_err"][0]) > 0.99, name
    np.testing.assert_allclose(classes(band, data, 256, CUDA)[0], classes(band, data, 256)[0], atol=0.03)


@needs_gpu
@pytest.mark.gpu
def test_gpu_runs_out_of_memory_and_goes_on():
    data = np.tile(mixed_sources(MGCLS, 2000), 100)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    whole = components(MGCLS, data, 256, CUDA)["rm"][0]
    torch.cuda.empty_cache()
    allowed = (torch.cuda.memory_reserved() + torch.cuda.max_memory_allocated()) / 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        parts = list(
            in_batches(lambda rows: components(MGCLS, data[:, rows], 256, CUDA)["rm"][0], len(whole), len(whole))
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(parts) > 1
    assert np.mean(np.abs(np.concatenate(parts) - whole) < 0.1) > 0.99


@needs_gpu
@pytest.mark.gpu
def test_gpu_trains_and_resumes():
    instrument, first = first_look(MGCLS, mixed_sources(MGCLS, 1000), 256, CUDA)
    assert np.isfinite(unet_training.adapt(unet(CUDA), instrument, first, 0, 2000).card["history"]["validation"]).all()
    operator = FaradayOperator(MGCLS, depth_axis_radm2(256, 2), CUDA)
    model = paper_training.train_paper(
        operator,
        whiten(MGCLS, mixed_sources(MGCLS, 1000), CUDA),
        paper_training.UNetTraining(8, 4, 1000, 1000, 1e-3, 64),
        0,
    )
    assert min(model.card["history"]["validation"]) < model.card["history"]["validation"][0]

    examples = cnn_training.simulated_examples(instrument, 1000, Draw(0, CUDA))

    def trained(calls, checkpoint):
        def loss(network, batch):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return cnn_training.class_loss(network, batch)

        return train(cnn(CUDA).network, loss, examples, examples, Schedule(3, 100, 1e-3), 0, checkpoint)["training"]

    with pytest.raises(KeyboardInterrupt):
        trained(iter(range(35)), Path("run.checkpoint"))
    assert trained(iter(range(41)), Path("run.checkpoint")) == pytest.approx(trained(iter(range(100)), None), rel=0.03)
