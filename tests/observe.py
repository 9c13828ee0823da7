"""Writes a small measurement set of a known polarised sky. It needs python3-casacore, and so runs in Debian's Python.

/usr/bin/python3 observe.py NAME.ms [rms of the antennas' gains] [Jy of a source outside the field]
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

CELL_ARCSEC, SIDE, REFERENCE_HZ, INDEX, FRACTION = 4.0, 128, 1.25e9, -0.7, 0.2
FREQ_HZ, WIDTH_HZ = 1e9 + 32e6 * np.arange(16), 1e6
CENTRE_DEG, LATITUDE_DEG, ANTENNAS, HOURS = (150.0, -55.0), -30.0, 28, np.linspace(-4, 4, 24)
# x and y in pixels from 0, the FWHM in pixels, Stokes I in Jy, and the RM in rad/m2.
POINT, HALO = (30, 95, 0.0, 0.1, -60.0), (76, 52, 20.0, 0.02, 35.0)
OUTSIDE = (-40, 150)
VISIBILITY_RMS_JY = 0.012


def baselines(rng):
    """The antennas' offsets in metres, in equatorial axes; then each row's two antennas, hour and (u, v, w)."""
    east, north = rng.normal(size=(2, ANTENNAS)) * np.geomspace(40, 1200, ANTENNAS)
    latitude, dec = np.radians([LATITUDE_DEG, CENTRE_DEG[1]])
    place = np.stack([-north * np.sin(latitude), east, north * np.cos(latitude)], 1)
    first, second = (np.tile(part, len(HOURS)) for part in np.triu_indices(ANTENNAS, 1))
    hour = np.repeat(HOURS, len(first) // len(HOURS))
    x, y, z = (place[second] - place[first]).T
    turned = (x + 1j * y) * np.exp(1j * np.radians(15 * hour))
    tilted = (turned.real + 1j * z) * np.exp(-1j * dec)
    return place, first, second, hour, np.stack([turned.imag, tilted.imag, tilted.real], 1)


def correlations(uvw, outside_jy):
    """(row, channel, 4): XX, XY, YX and YY."""
    u, v, w = uvw.T[..., None] * FREQ_HZ / 299792458
    cell, found = np.radians(CELL_ARCSEC / 3600), 0
    for x, y, fwhm, flux, rm in (POINT, HALO, (*OUTSIDE, 0.0, outside_jy, 10.0)):
        east, north = (SIDE // 2 - x) * cell, (y - SIDE // 2) * cell
        fringe = np.exp(2j * np.pi * (u * east + v * north - w * (east**2 + north**2) / 2))
        resolved = np.exp(-((np.pi * fwhm * cell) ** 2) * (u**2 + v**2) / np.log(16))
        p = FRACTION * np.exp(2j * rm * (299792458 / FREQ_HZ) ** 2)
        feeds = np.stack([1 + p.real, p.imag, p.imag, 1 - p.real], 1)
        found = found + (flux * (FREQ_HZ / REFERENCE_HZ) ** INDEX * fringe * resolved)[..., None] * feeds
    return found


def write(name, gain_rms=0.0, outside_jy=0.0):
    from casacore import tables

    rng = np.random.default_rng(11)
    place, first, second, hour, uvw = baselines(rng)
    sky, scan = correlations(uvw, outside_jy), np.searchsorted(HOURS, hour)
    noise = VISIBILITY_RMS_JY * (rng.normal(size=sky.shape) + 1j * rng.normal(size=sky.shape))
    gain = 1 + gain_rms * rng.normal(size=(len(HOURS), ANTENNAS, 2, 2)) @ [1, 1j]  # the last axis is the feed
    gains = (gain[scan, first, :, None] * gain[scan, second, None].conj()).reshape(-1, 1, 4)
    data, seconds = (gains * sky + noise).astype("c8"), 5.2e9 + 3600 * hour
    column = tables.makearrcoldesc("DATA", 0j, shape=data.shape[1:], valuetype="complex")
    tables.default_ms(name, tables.maketabdesc(column)).close()
    direction, width = np.radians([[CENTRE_DEG]]), np.full((1, len(FREQ_HZ)), WIDTH_HZ)
    ones = np.ones((len(data), 4), "f4")
    contents = {
        "": {"DATA": data, "UVW": uvw, "ANTENNA1": first, "ANTENNA2": second, "TIME": seconds, "WEIGHT": ones}
        | {"SIGMA": ones, "FLAG": np.zeros(data.shape, bool), "INTERVAL": ones[:, 0]},
        "ANTENNA": {"POSITION": place + np.array([5.52e6, 0, -3.17e6]), "DISH_DIAMETER": np.full(ANTENNAS, 12.0)},
        "FIELD": dict.fromkeys(("PHASE_DIR", "DELAY_DIR", "REFERENCE_DIR"), direction),
        "SPECTRAL_WINDOW": {"CHAN_FREQ": FREQ_HZ[None], "NUM_CHAN": [len(FREQ_HZ)], "REF_FREQUENCY": FREQ_HZ[:1]}
        | dict.fromkeys(("CHAN_WIDTH", "EFFECTIVE_BW", "RESOLUTION"), width),
        "POLARIZATION": {"CORR_TYPE": np.arange(9, 13)[None], "NUM_CORR": [4]},
        "DATA_DESCRIPTION": {"POLARIZATION_ID": [0]},
        "OBSERVATION": {"TELESCOPE_NAME": ["test"], "TIME_RANGE": seconds[None, [0, -1]]},
    }
    for part, columns in contents.items():
        with tables.table(f"{name}/{part}", readonly=False, ack=False) as table:
            table.addrows(len(next(iter(columns.values()))))
            for title, values in columns.items():
                table.putcol(title, values)


def image(options="", gain_rms=0.0, outside_jy=0.0):
    """Observes and runs WSClean, in the current folder. Returns the keys of a run, with an aperture on each source."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OPENBLAS_NUM_THREADS": "1"}
    observing = ["/usr/bin/python3", __file__, "sky.ms", str(gain_rms), str(outside_jy)]
    subprocess.run(observing, check=True, env=environment, timeout=60)
    grid = f"-size {SIDE} {SIDE} -scale {CELL_ARCSEC}asec -weight briggs 0 -no-mf-weighting -use-wgridder"
    clean = "-niter 2000 -mgain 0.8 -auto-threshold 8 -beam-size 20 -no-update-model-required"
    command = f"wsclean -j 1 -abs-mem 1 -name img -pol IQU -channels-out 16 {grid} {clean} {options} sky.ms"
    subprocess.run(command.split(), check=True, env=environment, stdout=subprocess.DEVNULL, timeout=200)
    circles = (f"circle({x + 1},{y + 1},{10 + fwhm})" for x, y, fwhm, *_ in (POINT, HALO))
    Path("both.reg").write_text(";".join(["image", *circles]))
    return {"apertures": "both.reg"} | {f"stokes_{stokes.lower()}": f"img-*-{stokes}-image.fits" for stokes in "IQU"}


def empty_sky():
    """(y, x): the pixels that are far from both sources."""
    y, x = np.indices((SIDE, SIDE))
    return np.all([np.hypot(x - at_x, y - at_y) > 15 + fwhm for at_x, at_y, fwhm, *_ in (POINT, HALO)], 0)


if __name__ == "__main__":
    write(sys.argv[1], *map(float, sys.argv[2:]))
