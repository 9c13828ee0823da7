"""What the benchmarks of both `paper` presets share: their options, and scores taken in the course of a training."""

import argparse
import json
import logging
import time
from dataclasses import fields
from pathlib import Path

import torch
from deconvolution import print_table

SCORED_EPOCHS = (1, 2, 5, 10, 20, 30, 40, 55, 70, 85)  # and the last


def read_options(description, designs, count, more=lambda parser: None):
    """With an option for each field of the dataclasses `designs`. Returns the options, and one of each design."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "label", help="the name under which to keep the results; or `report`, to print all that are kept"
    )
    parser.add_argument("--out", type=Path, default=Path("benchmark_out"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=count, help="the size of the tests")
    for field in (field for design in designs for field in fields(design)):
        kind = {"action": "store_true"} if field.default is False else {"type": field.type, "default": field.default}
        parser.add_argument(f"--{field.name}", **kind, help=f"default {field.default}")
    more(parser)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    options.out.mkdir(parents=True, exist_ok=True)
    return options, *(design(*(getattr(options, field.name) for field in fields(design))) for design in designs)


class Course:
    """Watches a training, and writes its scores as it goes.

    The learning rate does not depend on the epochs to come, so these are also the scores of shorter trainings.
    """

    def __init__(self, stage, options, device, score):
        self.path, self.last_epoch = options.out / f"course_{stage}_{options.label}.json", options.epochs
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.record = {"options": vars(options), "hardware": hardware, "torch": torch.__version__, "epochs": {}}
        self.score, self.began = score, time.monotonic()

    def __call__(self, network, history):
        epoch = len(history["training"])
        if epoch in (*SCORED_EPOCHS, self.last_epoch):
            scores = {"Validation loss": min(history["validation"]), "Minutes": (time.monotonic() - self.began) / 60}
            self.record["epochs"][epoch] = scores | {name: float(value) for name, value in self.score(network).items()}
        self.path.write_text(json.dumps(self.record | {"history": history}, indent=1, default=str))


def print_courses(stage, folder):
    for path in sorted(folder.glob(f"course_{stage}_*.json")):
        record = json.loads(path.read_text())
        print_table(f"{record['options']['label']} ({record['hardware']}), by epoch", record["epochs"])
        print()
