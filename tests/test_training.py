import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from fields import busy_field, refusal, run, write
from signals import CPU, component, observed, unet, whiten

from rmdl_task import InputError, make_weights
from rmdl_task.faraday.band import depth_axis_radm2
from rmdl_task.faraday.operator import FaradayOperator
from rmdl_task.faraday.telescopes import MGCLS
from rmdl_task.networks import model_file
from rmdl_task.networks.cnn import paper as paper_cnn
from rmdl_task.networks.cnn import training as cnn_training
from rmdl_task.networks.training import Schedule, train
from rmdl_task.networks.unet import paper_training, proposals
from rmdl_task.networks.unet import training as unet_training
from rmdl_task.networks.unet.network import UNet

TINY_PAPER = {"unet_preset": "paper", "unet_width": 2, "unet_epochs": 1, "unet_observed": 200, "unet_simulated": 50}
TINY_PAPER |= {"cnn_preset": "paper", "cnn_width": 2, "cnn_epochs": 1, "cnn_training": 200, "cnn_validation": 50}


def regression(checkpoint=None, fail_after=None):
    torch.manual_seed(0)
    network, x = (
        torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)),
        torch.randn(200, 3),
    )
    calls = iter(range(fail_after or 10**6))

    def loss(network, batch):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return (network(batch[0]) - batch[1]).square().mean()

    examples = [x, x.sum(1, keepdim=True)]
    return train(network, loss, examples, examples, Schedule(6, 20, 0.02), 0, checkpoint), network


def test_resumed_training_equals_unbroken_training(caplog):
    caplog.set_level(logging.INFO)
    whole, network = regression()
    assert "will take about" in caplog.text
    with pytest.raises(KeyboardInterrupt):
        regression(Path("run.checkpoint"), fail_after=45)
    resumed, again = regression(Path("run.checkpoint"))
    assert "Resuming" in caplog.text
    assert resumed == whole
    torch.testing.assert_close(again.state_dict(), network.state_dict())
    assert whole["validation"][-1] < 0.05 * whole["validation"][0]
    assert not Path("run.checkpoint").exists()


def test_plateau_schedule_is_that_of_torch():
    losses = [9, 5, 4, *[4] * 7, 3, *[3.5] * 20]
    optimiser = torch.optim.SGD([torch.zeros(1)], 1e-5)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.1, patience=5, min_lr=1e-7)
    for epoch in range(1, len(losses)):
        reference.step(losses[epoch])
        assert Schedule(100, 256, 1e-5, "plateau").rate(0, losses[: epoch + 1]) == pytest.approx(
            optimiser.param_groups[0]["lr"]
        )


def test_training_that_only_harms_keeps_the_first_weights():
    network, x = torch.nn.Linear(1, 1, bias=False), torch.ones(40, 1)
    network.weight.data.fill_(1)
    train(
        network, lambda net, batch: (net(batch[0]) - batch[1]).square().mean(), [x, -x], [x, x], Schedule(2, 10, 0.1), 0
    )
    assert network.weight.item() == 1


def test_paper_pixels_lie_between_3_and_30_sigma():
    total = np.array([[2.0, 7, 60, 70]] * 2)
    assert paper_training.training_pixels(total, np.array([[1.0], [3]]) * np.ones(4)).tolist() == [
        False,
        True,
        True,
        False,
    ]


def test_paper_unet_learns():
    rng = np.random.default_rng(0)
    data = observed(component(MGCLS, rng.uniform(-40, 40, 400), rng.uniform(0, 3, 400)), 50, rng)[0]
    recipe = paper_training.UNetTraining(width=4, epochs=14, observed=200, simulated=600, learning_rate=1e-2, batch=32)
    losses = paper_training.train_paper(
        FaradayOperator(MGCLS, depth_axis_radm2(64, 2), CPU), whiten(MGCLS, data), recipe, 0
    ).card["history"]["validation"]
    assert min(losses) < 0.9 * losses[0]


def test_paper_cnn_learns():
    recipe = paper_cnn.ClassifierTraining(width=8, epochs=4, training=5000, validation=400, batch=32)
    assert min(paper_cnn.train_paper(MGCLS, recipe, 0, CPU).card["history"]["validation"]) < 0.62


def test_paper_presets_train_are_reused_and_refuse_another_band(caplog):
    keys = {**busy_field(24), **TINY_PAPER, "stages": "unet, cnn", "model_dir": "models", "write_cubes": True}
    first = run(**keys)
    assert np.array_equal(np.isfinite(first["cnn_p_complex"]), first["snr"] > 5.139)
    assert first["unet_fdf_tot"].shape == (129, 24, 24)
    caplog.clear()
    np.testing.assert_array_equal(run(**keys, out_dir="second")["unet_rm"], first["unet_rm"])
    assert "Epoch" not in caplog.text
    shutil.rmtree("out")
    assert "other settings" in refusal(**{**keys, "unet_epochs": 2})
    assert "no shipped weights" in refusal(**{**keys, "train": False, "model_dir": "empty"})
    message = refusal(**{**keys, **write(), "noise_file": None})
    assert "unet_paper.safetensors" in message
    assert "another band" in message


def test_a_training_that_diverges_is_refused_and_leaves_no_model():
    keys = {**busy_field(24), **TINY_PAPER, "model_dir": "models", "unet_epochs": 3, "unet_learning_rate": 1}
    assert "Lower unet_learning_rate" in refusal(**keys)
    assert not list(Path("models").glob("*.safetensors"))


def test_adapted_models_are_saved_reused_and_checked(monkeypatch, caplog):
    for module in (unet_training, cnn_training):
        monkeypatch.setattr(module.adapt, "__defaults__", (600,))
    keys = {**busy_field(48), "stages": "unet, cnn", "train": True, "model_dir": "models"}
    first, shipped = run(**keys), run(**{**keys, "train": False, "model_dir": "none", "out_dir": "shipped"})
    assert np.nanmedian(np.abs(first["unet_rm"] - shipped["unet_rm"])) < 0.01
    assert caplog.text.count("Saved the model") == 2
    np.testing.assert_array_equal(run(**keys, out_dir="second")["cnn_p_complex"], first["cnn_p_complex"])
    assert caplog.text.count("Saved the model") == 2

    shutil.rmtree("out")
    (model,) = Path("models").glob("unet*")
    stored = model.read_bytes()
    for damaged in (stored[:-100], stored[:-100] + bytes(100), b""):
        model.write_bytes(damaged)
        assert f"{model.name} is damaged" in refusal(**keys)


def test_adaptation_is_skipped_on_too_few_pixels(caplog):
    run(**write(), train=True)
    assert "Not adapting" in caplog.text


def test_pickles_and_newer_formats_are_refused(monkeypatch):
    torch.save(unet().network, "pickle.safetensors")
    safetensors.torch.save_file({"x": torch.zeros(1)}, "foreign.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 2)
        model_file.save_model(Path("newer.safetensors"), model_file.Trained(torch.nn.Linear(1, 1), {}))
    for name, words in (("pickle", "damaged"), ("foreign", "not an rmdl_task model"), ("newer", "Upgrade")):
        with pytest.raises(InputError, match=words):
            model_file.load_model(Path(f"{name}.safetensors"), proposals.KIND, UNet, CPU)


def test_the_shipped_weights_can_be_made_again():
    make_weights.main(
        ["--examples", "1200", "--bands", "4", "--epochs", "3", "--batch", "64", "--device", "cpu", "--out", "made"]
    )
    for name in ("unet", "cnn"):
        made, shipped = (
            model_file.read_tensors(folder / f"{name}.safetensors")[1] for folder in (Path("made"), model_file.SHIPPED)
        )
        assert made["architecture"] == shipped["architecture"]
        assert made["history"]["training"][-1] < made["history"]["training"][0]
        assert shipped["command"] in (model_file.SHIPPED / f"{name}.md").read_text()
        assert (model_file.SHIPPED / f"{name}.safetensors").stat().st_size < 1e6
