"""Whole runs on simulated fields with leakage of up to 3%: the table of docs/how-to/field-calibration.md."""

import contextlib
import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from astropy.io import fits

import rmdl_task
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.telescopes import MGCLS, POSSUM, even_band

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from surveys import Sky, write_table

L_BAND, LOFAR = even_band(900e6, 1670e6, 96), even_band(120e6, 168e6, 480)
LEAKAGE, SOURCES_A_ROW = 0.015, 800  # the first is that at the middle of an edge
# The band, the sources along a side, and what differs from the usual field.
CASES = {
    "400 sources, not calibrated": (L_BAND, 20, {"field_calibration": "none"}),
    "400 sources": (L_BAND, 20, {}),
    "100 sources": (L_BAND, 10, {}),
    "25 sources": (L_BAND, 5, {}),
    "No leakage": (L_BAND, 10, {"leakage": 0}),
    "A cross-hand phase of 25° too": (L_BAND, 10, {"phase_deg": 25}),
    "MGCLS's 12 channels": (MGCLS, 10, {}),
    "POSSUM's band": (POSSUM, 10, {}),
    "LOFAR's band": (LOFAR, 10, {"rm_rms": 10}),
    "Each source also leaks 0.3% of its own": (L_BAND, 10, {"scatter": 0.002}),
    "All polarised, RMs of 5 ± 4, no leakage": (L_BAND, 10, {"rm_rms": 4, "all_polarised": True, "leakage": 0}),
    "All polarised, RMs of 5 ± 4, with leakage": (L_BAND, 10, {"rm_rms": 4, "all_polarised": True}),
}


def one_field(rng, band, side, leakage=LEAKAGE, phase_deg=0, rm_rms=30, scatter=0, all_polarised=False, **keys):
    sky = Sky.draw(rng, side, rm_rms=rm_rms)
    fraction = 0.025 * np.exp(0.7 * rng.standard_normal(side**2)) * (all_polarised | (sky.fraction > 0))
    sky = replace(sky, fraction=fraction, total=sky.total * 5 / len(band) ** 0.5)
    polarised, total = sky.spectra(band, leakage, phase_deg)
    own = scatter * ([1, 1j] @ rng.standard_normal((2, side**2))) * band.freq_hz[:, None] / band.reference_hz
    table = write_table("table.fits", rng, sky, band, (polarised + own * total, total))
    quiet = {"galactic_rm": "none", "plots": False, "catalogue": False, "overwrite": True, "workers": 1}
    rows = fits.getdata(rmdl_task.run(spectra=table, stages="unet", phi_max=300, **quiet, **keys)["spectra"])
    off = np.abs(rows["unet_rm"] - sky.rm) / rows["unet_rm_err"]
    return fraction > 0, np.isfinite(off), off, rows["unet_rm_err"], rows["flags"] & Flag.LEAKAGE > 0


def row(band, side, changes):
    rng = np.random.default_rng(0)
    fields = [one_field(rng, band, side, **changes) for _ in range(SOURCES_A_ROW // side**2)]
    real, found, off, error, flagged = map(np.concatenate, zip(*fields, strict=True))
    false = f"{100 * found[~real].mean():.0f}, {100 * (found & ~flagged)[~real].mean():.0f}" if not real.all() else ""
    right = (np.mean(off[real & found] < 1), np.mean(off[real & found] > 3), found[real].mean())
    return [false, *(f"{100 * share:.0f}" for share in right), f"{np.median(error[real & found]):.2g}"]


def main():
    logging.disable(logging.WARNING)
    titles = ["Field", "Unpolarised with an RM, %: all, unflagged", "RMs within 1 sigma, %", "Over 3 sigma, %"]
    print(f"| {' | '.join(titles)} | Polarised with an RM, % | Median error, rad/m² |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, case in CASES.items():
            print(f"| {' | '.join([name, *row(*case)])} |", flush=True)


if __name__ == "__main__":
    main()
