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
RUNS = (
    ("MGCLS", MGCLS, 3072, [{"stages": LEARNED}, {"stages": LEARNED, "memory_limit": "32GB"}]),
    ("POSSUM", POSSUM, 768, [{"stages": LEARNED}, {"stages": LEARNED, "memory_limit": "32GB"}, {"stages": ALL}]),
    ("MGCLS", MGCLS, 256, [{"stages": LEARNED}, {"stages": "qufit", "qufit_models": "screen, thin+thin"}]),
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
        for name, band, side, runs in RUNS:
            files = write_field(band, side := int(scale * side))
            for keys in runs:
                times = (f"{wall_s(**files, **keys, device=device):.1f}" for device in ("cpu", "auto"))
                settings = "; ".join(f"`{key} = {value}`" for key, value in keys.items())
                print("", f"{name}, {side} x {side}", settings, *times, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
