"""The injection test of extended emission: faint patches behind a turbulent screen, added to a run's own empty sky."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
from astropy.table import Table

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated
from ..analysis.stages.pool import PoolStage
from ..driver.execute import prepared
from ..driver.files import stage_maps
from ..driver.folder import OutputFolder
from ..driver.plan import Plan, make_plan
from ..errors import InputError
from ..faraday.simulate.extended import Emission, through_beam, turbulence
from ..imaging.blocks import Block, blocks_of
from ..imaging.screen.scatter import SURE_MARGIN
from ..inputs.cubes.field import Field
from ..inputs.cubes.source import CubeSource
from ..outputs.figures.injection import draw_extended_injection
from ..outputs.figures.saving import Gallery
from ..outputs.maps import Maps
from ..parset.options import Settings
from .extended_report import SNRS, extended_report, score_patch
from .finished import reopened
from .injection import injection_settings, make_output
from .own_files import writing_into

DEFAULT_PATCHES, _MOST_PATCHES = 30, 10_000
_PATCH_BEAMS, _SITE_BEAMS = 10, 18  # the rest of a site shows whether the emission spreads
_WINDOW_BEAMS, _WINDOW_PIXELS = 110, 1000  # the most that is analysed at once
_LEAST_VALID_SHARE = 0.9
_POLARISED_FRACTION, _ANGLE_RMS_RAD = 0.2, 0.6
_RM_REACH = 0.5  # of phi_max, within which the mean RM of each patch is drawn
_READ = ("snr", "noise", "unet_rm", "unet_rm_err", "pool_rm", "pool_rm_err", "pool_pol_int", "pool_snr", "pool_scale")


@dataclass(frozen=True, eq=False, kw_only=True)
class _InjectedField(Field):
    emission: Emission  # over the box

    def read(self, ys: slice, xs: slice) -> Batch:
        batch, added = calibrated(super().read(ys, xs)), self.emission.polarisation(self.band, ys, xs)
        total = None if batch.i is None else batch.i + self.emission.total(self.band, ys, xs, _POLARISED_FRACTION)
        return replace(batch, q=batch.q + added.real, u=batch.u + added.imag, i=total)


def _maps_of(plan: Plan, field: Field) -> dict[str, np.ndarray]:
    """Runs the plan's stages and models on this field."""
    with TemporaryDirectory() as scratch:
        folder = OutputFolder(Settings(out_dir=scratch))
        with folder.locked():
            field_plan = make_plan(replace(plan.settings, prefix=""), CubeSource(field), folder.scratch)
            stage_maps(replace(field_plan, setups=plan.setups), folder)
            return {name: Maps(folder.stage, "").read(name, slice(None)) for name in _READ}


def _free_sites(snr: np.ndarray, secure: np.ndarray, side: tuple[int, int]) -> list[Block]:
    """Blocks of this size that have data and no secure source, and do not overlap."""
    taken, sites = secure.copy(), []
    rows, columns = (
        range(0, length - size + 1, max(1, size // 4)) for length, size in zip(snr.shape, side, strict=True)
    )
    for site in (Block(slice(y, y + side[0]), slice(x, x + side[1])) for y in rows for x in columns):
        if not taken[site].any() and np.isfinite(snr[site]).mean() > _LEAST_VALID_SHARE:
            taken[site] = True
            sites.append(site)
    return sites


def _windows(plan: Plan, maps: Maps, stage: PoolStage) -> Iterator[tuple[Field, dict[str, np.ndarray], list[Block]]]:
    """Parts of the field that have free sites, the emptiest first, each with its maps before any injection."""
    whole = cast(Field, stage.images)
    beam, secure_snr = stage.lattice.beam_pixels, stage.pooler.threshold + SURE_MARGIN
    side = (round(_SITE_BEAMS * beam[0]), round(_SITE_BEAMS * beam[1]))
    blocks = blocks_of(maps.shape, max(2 * max(side), min(_WINDOW_PIXELS, round(_WINDOW_BEAMS * max(beam)))))
    room = [len(_free_sites(snr, snr > secure_snr, side)) for snr in (maps.read("snr", *block) for block in blocks)]
    for place in np.argsort(room, kind="stable")[::-1][: np.count_nonzero(room)]:
        field = replace(whole, box=blocks[place].placed_in(whole.box))
        before = _maps_of(plan, field)
        if sites := _free_sites(before["snr"], before["pool_snr"] > secure_snr, side):
            yield field, before, sites


def _patches(plan: Plan, maps: Maps, count: int, rm_rms_radm2: float) -> Iterator[dict[str, float]]:
    """The scores of `count` patches. A small field takes them in several rounds, on the same noise."""
    (setup,), rng, done = plan.setups, np.random.default_rng(plan.settings.seed), 0
    stage = PoolStage(setup, cast(CubeSource, plan.source).field)
    beam, reach = stage.lattice.beam_pixels, _RM_REACH * setup.phi_max_radm2
    for field, before, sites in cycle(_windows(plan, maps, stage)):
        shape = field.grid.shape
        rm, snr, placed = rm_rms_radm2 * turbulence(rng, shape, beam), np.zeros(shape), []
        for number, place in enumerate(rng.permutation(len(sites))[: count - done], done):
            site, level = sites[place], SNRS[number % len(SNRS)]
            border = (round((_SITE_BEAMS - _PATCH_BEAMS) / 2 * width) for width in beam)
            patch = Block(*(slice(part.start + by, part.stop - by) for part, by in zip(site, border, strict=True)))
            rm[site] += rng.uniform(-reach, reach)
            snr[patch] = level
            placed.append((site, patch, level))
        emission = Emission(
            np.nan_to_num(through_beam(snr, beam) * before["noise"]), rm, _ANGLE_RMS_RAD * turbulence(rng, shape, beam)
        )
        after = _maps_of(
            plan, _InjectedField(**{each.name: getattr(field, each.name) for each in fields(Field)}, emission=emission)
        )
        for site, patch, level in placed:
            scores = score_patch(emission, before, after, (site, patch), beam, setup.band.resolution_radm2)
            x, y = (
                (span.start + span.stop) // 2 + box_span.start
                for span, box_span in zip(patch[::-1], field.box[::-1], strict=True)
            )
            yield {"x": x, "y": y, "true_snr": level, **scores}
        if (done := done + len(placed)) == count:
            return


def run_extended_injection(out_dir: Path, prefix: str, count: int, rm_rms_radm2: float | None, output: Path) -> str:
    """Adds faint patches to a finished run's empty sky, and measures them with the pool stage.

    Args:
        out_dir, prefix: Those of the finished run.
        count: The number of patches.
        rm_rms_radm2: The rms of their Faraday screen. With None it is a third of the resolution.
        output: The folder for the table, the report and the figure.

    Returns:
        The report, as text.
    """
    settings = replace(injection_settings(out_dir, prefix), stages=("unet", "pool"))
    if not len(SNRS) <= count <= _MOST_PATCHES:
        raise InputError(f"--count {count} is refused: give from {len(SNRS)} to {_MOST_PATCHES} patches.")
    if rm_rms_radm2 is not None and not 0 <= rm_rms_radm2 < np.inf:
        raise InputError(f"--rm-rms {rm_rms_radm2:g} is refused: give the screen's rms in rad/m2, 0 or more.")
    make_output(output, prefix, "extended_injection")
    with reopened(settings) as plan, prepared(settings):
        rms = plan.setups[0].band.resolution_radm2 / 3 if rm_rms_radm2 is None else rm_rms_radm2
        rows = list(_patches(plan, Maps(out_dir, prefix), count, rms))
    if not rows:
        raise InputError(
            f"The run has no empty sky of {_SITE_BEAMS} x {_SITE_BEAMS} beams to put a patch in. "
            "Run it on a larger region, without a mask."
        )
    table = Table(rows)
    report, curves = extended_report(table, _PATCH_BEAMS, rms)
    with writing_into(output, f"--output {output}") as drafts:
        table.write(drafts / f"{prefix}extended_injection.fits")
        (drafts / f"{prefix}extended_injection.md").write_text(report, encoding="utf-8")
        draw_extended_injection(Gallery(drafts, prefix), curves)
    return f"{report}\nThe table of patches, this report and a figure are in {output}."
