"""The known sky of tests/observe.py behind WSClean: the table of docs/how-to/imaging.md. It needs what CI installs."""

import contextlib
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

import rmdl_task
from rmdl_task.faraday.flags import Flag

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import observe

# What `observe.image` is given, and further keys of the run.
CASES = {
    "Briggs 0": ({}, {}),
    "The same with `psf = none`": ({}, {"psf": "none"}),
    "Briggs 1": ({"options": "-weight briggs 1"}, {}),
    "Multiscale cleaning, to 3 sigma": ({"options": "-multiscale -auto-threshold 3"}, {}),
    "Gains 3% off": ({"gain_rms": 0.03}, {}),
    "0.1 Jy outside the field": ({"outside_jy": 0.1}, {}),
}


def row(imaging, keys):
    files = rmdl_task.run(**observe.image(**imaging), **keys, galactic_rm="none", plots=False, workers=1)
    pool_rm, header = fits.getdata(files["pool_rm"], header=True)
    halo, sources, empty = Table.read(files["apertures"])[1], Table.read(files["catalogue"]), observe.empty_sky()
    true_flux = observe.FRACTION * observe.HALO[3] * (header["REFFREQ"] / observe.REFERENCE_HZ) ** observe.INDEX
    false = sources[empty[np.rint(sources["y"]).astype(int), np.rint(sources["x"]).astype(int)]]
    return [
        f"{halo['pol_flux'] / true_flux:.2f} ± {halo['pol_flux_err'] / true_flux:.2f}",
        f"{halo['stokes_i_index']:.2f} ± {halo['stokes_i_index_err']:.2f}",
        f"{halo['rm_mean']:.1f} ± {halo['rm_mean_err']:.1f}",
        ", ".join(f"`{flag.name}`" for flag in Flag(int(halo["flags"]))),
        f"{100 * np.isfinite(pool_rm[empty]).mean():.1f}",
        f"{np.sum(false['flags'] & Flag.RESIDUALS == 0)}, {len(false)}",
    ]


def main():
    logging.disable(logging.WARNING)
    print("| Images | Flux / true | Index | RM | Flags | Empty sky with a pooled RM, % | False rows: unflagged, all |")
    print("|---" * 7 + "|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"| {' | '.join([name, *row(*case)])} |", flush=True)


if __name__ == "__main__":
    main()
