"""A run on images, from the plan to the staged products."""

import logging
from dataclasses import dataclass

import numpy as np
from astropy.io import fits

from ..analysis.batch import COMPONENT_DTYPE, Results, Timings
from ..analysis.recipe import Recipe
from ..inputs.positions import pixel_of, read_positions
from ..outputs.fits_writer import write_table
from ..outputs.headers import field_header, provenance
from ..outputs.image_sink import StagedImages
from ..outputs.presentation import present_images, side_products
from ..outputs.products import component_units
from ..outputs.summary import Summary, model_notes, summarise_images
from ..parset.options import PRESENTATION_KEYS, Settings
from .execute import execute, threads
from .folder import OutputFolder, check_disk_space
from .identity import content_hash, fingerprint
from .plan import Plan, Tile, make_plan, with_models, worker_count

log = logging.getLogger(__name__)
_recipes: dict[str, Recipe] = {}


@dataclass(frozen=True)
class TileFunction:
    """What a worker runs. It reads its own tile, and builds the recipe once for each run."""

    plan: Plan
    identity: str

    def __call__(self, tile: Tile) -> Results:
        if (recipe := _recipes.get(self.identity)) is None:
            _recipes.clear()
            recipe = _recipes[self.identity] = Recipe(self.plan.setup)
        seconds = Timings()
        with seconds.of("reading"):
            pixels = self.plan.field.read(*tile)
        results = recipe(pixels)
        results.seconds.add(seconds)

        rows, (ys, xs) = results.components, tile
        y, x = np.divmod(rows["x"], xs.stop - xs.start)
        rows["y"], rows["x"] = y + ys.start, x + xs.start
        if len(rows):
            position = self.plan.field.grid.position(rows["x"], rows["y"])
            rows["ra"], rows["dec"] = position.ra.deg, position.dec.deg
        return results


def _check_before_work(plan: Plan, folder: OutputFolder) -> None:
    for position in plan.settings.plot_positions or ():
        pixel_of(position, plan.field.grid)
    folder.check_names([*(f"{product.name}.fits" for product in plan.products), *side_products(plan.settings)])
    # An interrupted run's files are either reused or removed.
    staged = sum(512 * path.stat().st_blocks for path in folder.work.glob("products/*"))
    check_disk_space(
        folder.path, plan.bytes_per_pixel * int(np.prod(plan.field.grid.shape)) - staged, "Writing the products"
    )


def run_images(settings: Settings, folder: OutputFolder) -> Summary:
    seconds = Timings()
    positions = read_positions(settings.positions) if settings.positions else None
    with seconds.of("planning"), threads(1):
        plan = make_plan(settings, folder.scratch)
    _check_before_work(plan, folder)
    trains = settings.train or "paper" in (settings.unet_preset, settings.cnn_preset)
    with seconds.of("training" if trains else "planning"), threads(worker_count(settings) if trains else 1):
        plan = with_models(plan)

    field, models = plan.field, plan.setup.models
    history = provenance(plan.settings, [*model_notes(models), *filter(None, [field.foreground_origin])])
    shared = field_header(field.grid, field.band, field.observation.beam, field.observation.target) + history
    # The header counts too: its length fixes where in the files the finished tiles lie.
    marks = [*folder.input_stamps, *map(content_hash, models.paths.values()), str(plan.tile_shape), shared.tostring()]
    identity = fingerprint(plan.settings, marks, PRESENTATION_KEYS)
    folder.begin(identity)
    with StagedImages(plan, folder, shared) as staged:
        remaining = staged.remaining()
        if len(remaining) < len(plan.tiles):
            log.info("Resuming: %d of %d tiles are already done.", len(plan.tiles) - len(remaining), len(plan.tiles))
        for tile, results in execute(TileFunction(plan, f"{identity} {settings.device}"), remaining, settings, "tiles"):
            staged.add(tile, results)
            seconds.add(results.seconds)
    if "unet" in settings.stages:
        primary = fits.Header({"LAMSQ0": field.band.lambda0_sq_m2, "RADESYS": "ICRS"}) + history
        write_table(
            folder.staged("unet_components.fits"),
            COMPONENT_DTYPE,
            component_units(field.observation.unit),
            staged.components(),
            primary,
        )

    summary = summarise_images(plan, folder, seconds)
    with seconds.of("catalogue and figures"):
        present_images(plan, folder, summary, positions)
    return summary
