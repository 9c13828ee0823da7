"""Whole runs on a GPU, beside the same runs on all the machine's cores.

    python benchmarks/gpu_runs.py [--scale 0.5]

Seconds by the clock, from the files to the products, without figures. Imports and the GPU's own start are left out.
"""

import argparse
import contextlib
import shutil
import tempfile
import time

from speed_inputs import write_field

import rmdl_task
from rmdl_task.faraday.telescopes import MGCLS, POSSUM

LEARNED, ALL = "unet, cnn", "synthesis, rmclean, unet, cnn"
QUFIT = {"stages": "qufit", "qufit_models": "screen, thin+thin"}
# The band, the field's side, the share of its pixels that hold sources, and the settings of each run.
RUNS = (
    ("MGCLS", MGCLS, 2048, 0.1, [{"stages": LEARNED}]),
    ("MGCLS", MGCLS, 1024, 1.0, [{"stages": LEARNED}]),
    ("POSSUM", POSSUM, 512, 0.1, [{"stages": LEARNED}, {"stages": ALL}]),
    ("MGCLS", MGCLS, 320, 0.1, [{"stages": LEARNED}, QUFIT]),
)


def wall_s(**keys):
    began = time.perf_counter()
    rmdl_task.run(**keys, plots=False, galactic_rm="none", out_dir="out")
    spent_s = time.perf_counter() - began
    shutil.rmtree("out")
    return spent_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of the fields' sides")
    scale = parser.parse_args().scale
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        wall_s(**write_field(MGCLS, 48), device="auto")
        print("| Field | Settings | All cores, s | GPU, s |\n|---|---|---|---|")
        for name, band, side, source_share, runs in RUNS:
            files = write_field(band, side := int(scale * side), source_share)
            for keys in runs:
                times = (f"{wall_s(**files, **keys, device=device):.1f}" for device in ("cpu", "auto"))
                settings = "; ".join(f"`{key} = {value}`" for key, value in keys.items())
                print(
                    f"| {name}, {side} x {side}, {source_share:.0%} with sources",
                    settings,
                    *times,
                    sep=" | ",
                    end=" |\n",
                    flush=True,
                )


if __name__ == "__main__":
    main()
