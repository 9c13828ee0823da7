"""Makes the shipped weights: `python -m rmdl_task.make_weights`. Needs only numpy, torch and safetensors."""

import argparse
import logging
import platform
import time
from pathlib import Path

import torch

from .networks.cnn import training as cnn_training
from .networks.device import choose_device
from .networks.model_file import SHIPPED, Trained, save_model
from .networks.training import Schedule
from .networks.unet import training as unet_training

TASKS = {"unet": unet_training.PRIOR_TASK, "cnn": cnn_training.PRIOR_TASK}
SHIPPED_SIZES = {
    "unet": {"examples": 2_400_000, "bands": 1200, "epochs": 3, "batch": 256},
    "cnn": {"examples": 4_000_000, "bands": 1600, "epochs": 4, "batch": 512},
}
SIZE_MEANINGS = {
    "examples": "simulated spectra, held in memory at up to 1 kB each",
    "bands": "random bands among which they are shared",
    "epochs": "passes over the examples",
    "batch": "examples a step",
}
PURPOSES = {
    "unet": "Proposes the depths and widths of up to five Faraday components, as starting points for a fit.",
    "cnn": "Gives the probabilities that a spectrum is thin, several thin components, or thick.",
}


def model_card(name: str, model: Trained) -> str:
    card = model.card
    rows = {
        "Parameters": f"{sum(tensor.numel() for tensor in model.network.parameters()):,}",
        "Architecture": f"`{card['architecture']}`",
        "Command": f"`{card['command']}`",
        "Hardware": f"{card['hardware']}, torch {torch.__version__}",
        "Time": f"{card['minutes']:.1f} min, simulation included",
        "Loss on bands not trained on": f"{min(card['history']['validation']):.4f}",
        "Licence": "MIT",
    }
    table = "\n".join(f"| {key} | {value} |" for key, value in rows.items())
    return (
        f"# Model card: {card['kind']}\n\n{PURPOSES[name]} One set of weights serves every band.\n\n"
        f"| | |\n|---|---|\n{table}\n\n"
        "It was trained on simulations alone, from `rmdl_task/faraday/simulate/population.py`. "
        "`docs/method/method.md` describes that prior and its limits; "
        f"`docs/method/{'deconvolution' if name == 'unet' else 'complexity'}.md` has the measured accuracy.\n"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", choices=TASKS, help="train one network and not both")
    for key, meaning in SIZE_MEANINGS.items():
        defaults = ", ".join(f"{sizes[key]} for {name}" for name, sizes in SHIPPED_SIZES.items())
        parser.add_argument(f"--{key}", type=int, default=argparse.SUPPRESS, help=f"{meaning} (default: {defaults})")
    parser.add_argument("--seed", type=int, default=0, help="of the simulations and the training")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--out", type=Path, default=SHIPPED, help="folder for weights, cards and checkpoints")
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    device = choose_device(options.device)
    for name in [options.only] if options.only else TASKS:
        began = time.monotonic()
        sizes = {key: getattr(options, key, default) for key, default in SHIPPED_SIZES[name].items()}
        schedule = Schedule(sizes["epochs"], sizes["batch"], learning_rate=3e-3)
        checkpoint = options.out / f"{name}.checkpoint"
        model = TASKS[name].train(sizes["examples"], sizes["bands"], schedule, options.seed, device, checkpoint)
        flags = " ".join(f"--{key} {value}" for key, value in {**sizes, "seed": options.seed}.items())
        model.card.update(
            command=f"python -m rmdl_task.make_weights --only {name} {flags}",
            hardware=torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
            minutes=(time.monotonic() - began) / 60,
        )
        save_model(options.out / f"{name}.safetensors", model)
        (options.out / f"{name}.md").write_text(model_card(name, model), encoding="utf-8")


if __name__ == "__main__":
    main()
