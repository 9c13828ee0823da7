"""The pool stage against each pixel alone and against smoothing to three beams; its cost; and the apertures' errors.

python benchmarks/pooling.py [methods] [skies] [apertures] [cost] [--seeds N]
"""

import argparse
import contextlib
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table
from scipy import ndimage
from speed_jobs import command, measure

import rmdl_task
from rmdl_task.faraday.band import Band
from rmdl_task.faraday.flags import Flag
from rmdl_task.faraday.simulate.extended import INDEX, Emission, through_beam, turbulence
from rmdl_task.faraday.telescopes import LOFAR_HBA, MGCLS, POSSUM, VLA_S
from rmdl_task.tools.mock_cubes import PIXEL_DEG, write_mock_cubes

SIGMA, FRACTION, LEVELS = 1e-4, 0.3, (2, 3, 4)
QUIET = {"galactic_rm": "none", "plots": False, "catalogue": False, "workers": 1, "device": "cpu", "overwrite": True}


@dataclass(frozen=True)
class Sky:
    """Strips 10 x 70 beams at each S/N a beam, and points at S/N 100, in a field of 80 x 80 beams."""

    band: Band = MGCLS
    rm_rms: float = 1 / 3  # resolutions, as is the step in RM across the middle of the strips
    outer_beams: float = 40
    beam: float = 4.0  # pixels
    noise_beams: float = 1.0  # the width of the noise's correlation
    step: float = 0.0
    side_beams: int = 80
    levels: tuple[float, ...] = LEVELS

    def part(self, low, high):
        return slice(round(low * self.beam), round(high * self.beam))

    def strip(self, number, inset=0):
        return self.part(5 + 17 * number + inset, 15 + 17 * number - inset), self.part(5 + inset, 75 - inset)

    @property
    def noise(self):
        return SIGMA / len(self.band) ** 0.5

    def write(self, seed):
        """The parset keys of its cubes, and the truth."""
        rng, band, beam = np.random.default_rng(seed), self.band, (self.beam, self.beam)
        shape = (round(self.side_beams * self.beam),) * 2
        snr, rm = np.zeros(shape), 0.6 + self.rm_rms * turbulence(rng, shape, beam, self.outer_beams)
        rm[:, round(40 * self.beam) :] -= self.step
        for number, level in enumerate(self.levels):
            snr[self.strip(number)] = level
        snr[round(60 * self.beam), round(10 * self.beam) :: round(15 * self.beam)] = 100 * 1.133 * self.beam**2
        angle = 0.6 * turbulence(rng, shape, beam, self.outer_beams)
        gain = np.mean((band.freq_hz / band.reference_hz) ** (2 * INDEX)) ** -0.5
        truth = Emission(through_beam(snr, beam) * self.noise * gain, rm * band.resolution_radm2, angle)

        def noise():
            white = rng.standard_normal((len(band), *shape), np.float32)
            width = self.noise_beams * self.beam / 2.3548 / 2**0.5
            smooth = ndimage.gaussian_filter(white, width, mode="wrap", axes=(1, 2))
            return smooth * np.float32(SIGMA / smooth.std())

        whole = slice(None), slice(None)
        polarisation = truth.polarisation(band, *whole).reshape(-1, *shape) + noise() + np.complex64(1j) * noise()
        total = truth.total(band, *whole, FRACTION).reshape(-1, *shape) + noise()
        return write_mock_cubes(Path(), band, polarisation, total, self.beam) | QUIET, truth


def scores(sky, truth, files, stage, area_ratio=1):
    rm, error, pol_int = (fits.getdata(files[f"{stage}_{name}"]) for name in ("rm", "rm_err", "pol_int"))
    miss, given = np.abs(rm - truth.rm_radm2), np.isfinite(rm)
    right, faint = miss < sky.band.resolution_radm2 / 2, np.zeros_like(given)
    for number in range(len(LEVELS)):
        faint[sky.strip(number, 1)] = given[sky.strip(number, 1)]
    away = ndimage.distance_transform_edt(truth.pol_int < 0.3 * sky.noise) / sky.beam
    near, by_points = (away > 1) & (away <= 3), np.indices(rm.shape)[0] > 54 * sky.beam
    return {
        **{f"Right at S/N {level}, %": 100 * right[sky.strip(n, 1)].mean() for n, level in enumerate(LEVELS)},
        "Wrong, %": 100 * np.mean(~right[faint]),
        "Within 1 sigma, %": 100 * np.mean((miss < error)[faint]),
        "Intensity / true": np.mean(pol_int[faint] / truth.pol_int[faint]) / area_ratio,
        "Beside strips, %": 100 * given[near & ~by_points].mean(),
        "Beside points, %": 100 * given[near & by_points].mean(),
        "Empty sky, %": 100 * given[away > 3].mean(),
    }


def print_table(title, rows):
    """`rows` has for each name a list of figures by column, one for each seed."""
    columns = list(next(iter(rows.values()))[0])
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, found in rows.items():
        means = (np.mean([each[column] for each in found]) for column in columns)
        cells = (f"{value:.3g}" if value > 1 else f"{value:.2f}" for value in means)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def methods(seeds):
    rows = {}
    for words, sky in (("", Sky()), (", rough screen", Sky(outer_beams=10))):
        for seed in range(seeds):
            keys, truth = sky.write(seed)
            files = rmdl_task.run(**keys, stages="pool")
            found = {
                name: scores(sky, truth, files, stage) for name, stage in (("Each pixel", "unet"), ("Pooled", "pool"))
            }
            files = rmdl_task.run(**keys, stages="unet", smooth_beam=3 * sky.beam * PIXEL_DEG * 3600)
            found["Smoothed to 3 beams"] = scores(sky, truth, files, "unet", 9)
            for name, figures in found.items():
                rows.setdefault(name + words, []).append(figures)
    print_table("Method", rows)


def skies(seeds):
    cases = {
        "Smooth screen: rms 0.1": Sky(rm_rms=0.1),
        "Strong screen: rms 0.6": Sky(rm_rms=0.6),
        "Eddies of 4 beams: rms 0.25": Sky(rm_rms=0.25, outer_beams=4),
        "Eddies of 12 beams: rms 0.7": Sky(rm_rms=0.7, outer_beams=12),
        "A step of 2.5 in RM": Sky(step=2.5),
        "Beam of 2.5 pixels": Sky(beam=2.5),
        "Beam of 7 pixels": Sky(beam=7),
        "Noise 1.4 beams wide": Sky(noise_beams=2**0.5),
        "VLA S band": Sky(VLA_S),
        "POSSUM": Sky(POSSUM, beam=3),
        "LOFAR": Sky(LOFAR_HBA, beam=3),
    }
    rows = {name: [] for name in cases}
    for name, sky in cases.items():
        for keys, truth in map(sky.write, range(seeds)):
            rows[name].append(scores(sky, truth, rmdl_task.run(**keys, stages="pool"), "pool"))
    print_table("Sky", rows)


def apertures(seeds):
    for sky in (Sky(), Sky(levels=(0.7, 1, 1.5))):
        aperture_errors(sky, seeds)


def aperture_errors(sky, seeds):
    """Each row is the mean and the rms of (measured - true) / error, over many regions and fields."""
    rows, under, middle = {}, [], f"S/N {sky.levels[1]}"
    boxes = [
        (f"S/N {level}", sky.strip(n, 1)[0], sky.part(x, x + 16))
        for n, level in enumerate(sky.levels)
        for x in range(7, 70, 17)
    ]
    boxes += [(f"{middle}, with its edges", sky.part(19, 35), sky.part(x, x + 8)) for x in range(7, 70, 17)]
    boxes += [(f"{middle}, 3 x 3 beams", sky.part(25, 28), sky.part(x, x + 3)) for x in range(7, 70, 9)]
    boxes += [("Point, S/N 100", sky.part(58, 62), sky.part(x - 2, x + 2)) for x in range(10, 75, 15)]
    boxes += [("Empty", sky.part(68, 76), sky.part(x, x + 16)) for x in range(7, 70, 17)]
    lines = [
        f"box({(x.start + x.stop + 1) / 2},{(y.start + y.stop + 1) / 2},{x.stop - x.start},{y.stop - y.start},0)"
        for _, y, x in boxes
    ]
    Path("boxes.reg").write_text("\n".join(["image", *lines]))
    for keys, truth in map(sky.write, range(5 * seeds)):
        files = rmdl_task.run(**keys, stages="pool", apertures="boxes.reg")
        given = np.isfinite(fits.getdata(files["pool_rm"]))
        for (name, *box), row in zip(boxes, Table.read(files["apertures"], mask_invalid=False), strict=True):
            flux, rm = truth.pol_int[*box].mean(), np.r_[truth.rm_radm2[*box][given[*box]]]
            true = {"pol_int_mean": flux, "stokes_i_mean": flux / FRACTION, "frac_pol": FRACTION}
            true |= {"rm_mean": rm.mean() if len(rm) else np.nan, "rm_scatter": rm.std() if len(rm) else np.nan}
            if row["flags"] & Flag.AMBIGUOUS_RM:
                true |= {"rm_mean": np.nan, "rm_scatter": np.nan}
            rows.setdefault(name, []).append([(row[key] - value) / row[f"{key}_err"] for key, value in true.items()])
            under.append(flux < row["pol_int_limit"])
    print(f"\n| Region | {' | '.join(f'`{key}`' for key in true)} |\n{'|---' * (len(true) + 1)}|")
    for name, found in rows.items():
        pulls = [column[np.isfinite(column)] for column in np.transpose(found)]
        print(f"| {name} | {' | '.join(f'{z.mean():+.1f}, {z.std():.1f}' if len(z) > 5 else '' for z in pulls)} |")
    print(f"{100 * np.mean(under):.0f}% of the regions are under their pol_int_limit.")


def cost(_):
    print("\n| Field | Memory limit | `unet, cnn`: CPU s, peak MB | With `pool` |\n|---|---|---|---|")
    fields = {
        "MGCLS, 320²": Sky(),
        "MGCLS, 2048²": Sky(side_beams=512),
        "POSSUM, 512²": Sky(POSSUM, side_beams=128),
        "LOFAR, 400²": Sky(LOFAR_HBA, side_beams=100),
    }
    for name, sky in fields.items():
        keys = sky.write(0)[0]
        for limit in ("4GB", "100MB"):
            runs = (
                {**keys, "stages": stages, "memory_limit": limit} for stages in ("[unet, cnn]", "[unet, cnn, pool]")
            )
            spent = ["{:.1f}, {:.0f}".format(*measure(command, each, fresh=True)) for each in runs]
            print(f"| {name} | {limit} | {' | '.join(spent)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (methods, skies, apertures, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=4)
    options = parser.parse_args()
    logging.getLogger("rmdl_task").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name in options.parts:
            parts[name](options.seeds)
