"""The plan of a run on images: band, noise, products, models and tiles, all fixed once."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..analysis.batch import Pixels
from ..analysis.learned_stages import Models
from ..analysis.recipe import Recipe, Setup
from ..analysis.resolve import for_band, search_of
from ..faraday.band import depth_axis_radm2
from ..faraday.fitting.common_index import KNOWN_SPREAD, common_index
from ..faraday.fitting.thin_fit import fit_brightest
from ..inputs.cubes.field import Field, open_field
from ..networks.device import choose_device
from ..networks.store import ModelStore
from ..networks.unet.paper_training import training_pixels
from ..outputs.products import Product, planned_products
from ..parset.options import Settings
from ..parset.values import size_bytes

log = logging.getLogger(__name__)
Tile = tuple[slice, slice]
_TILES_WANTED = 32  # so that workers share the load, and a killed run loses little
_GPU_PROCESSES = 4  # each holds a CUDA context and up to a fifth of the device's memory
_INDEX_SAMPLE_VOXELS = 500_000


def worker_count(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # By default, only as many as the memory limit gives room to work in.
    return settings.workers or max(1, min(cores, int(size_bytes(settings.memory_limit) / 100e6)))


def jobs_at_once(settings: Settings) -> int:
    if choose_device(settings.device).type == "cpu":
        return worker_count(settings)
    return min(worker_count(settings), _GPU_PROCESSES) if "synthesis" in settings.stages else 2


@dataclass(frozen=True, eq=False)
class Plan:
    field: Field
    setup: Setup
    products: list[Product]
    tile_shape: tuple[int, int]

    @property
    def settings(self) -> Settings:
        return self.setup.settings

    def planes(self, product: Product) -> tuple[int, ...]:
        return product.planes(len(depth_axis_radm2(*search_of(self.settings)[:2])))

    @property
    def bytes_per_pixel(self) -> int:
        return sum(np.dtype(product.dtype).itemsize * int(np.prod(self.planes(product))) for product in self.products)

    @property
    def tiles(self) -> list[Tile]:
        (rows, columns), (height, width) = self.field.grid.shape, self.tile_shape
        return [
            (slice(y, min(y + height, rows)), slice(x, min(x + width, columns)))
            for y in range(0, rows, height)
            for x in range(0, columns, width)
        ]


def _tile_shape(plan: Plan, budget_bytes: float, on_gpu: bool) -> tuple[int, int]:
    """Whole rows where they fit, because those lie together in the files."""
    (rows, columns), channels = plan.field.grid.shape, len(plan.field.band)
    fitting = budget_bytes / (64 * channels + 5 * plan.bytes_per_pixel)
    smallest, largest = (2**22, 2**25) if on_gpu else (2**17, 2**21)
    pixels = int(
        max(
            1,
            min(fitting, np.clip(rows * columns / _TILES_WANTED, smallest / channels, max(largest / channels, 2**14))),
        )
    )
    return max(1, pixels // columns), min(columns, pixels)


def _bare_recipe(plan: Plan) -> Recipe:
    return Recipe(replace(plan.setup, models=Models({})))


@torch.no_grad()
def sample_pixels(plan: Plan, count: int, as_in_paper: bool) -> Pixels:
    """Up to `count` pixels, drawn evenly from those detected, or from those that the paper would train on."""
    recipe, rng = _bare_recipe(plan), np.random.default_rng(plan.settings.seed)
    recipe.threshold = max(recipe.threshold, plan.field.band.false_alarm_snr(recipe.instrument.phi_max_radm2))
    # A lottery number for every pixel makes the draw the same however the image is tiled.
    columns = plan.field.grid.shape[1]
    row_luck, column_luck = rng.integers(2**31, size=plan.field.grid.shape[0]), rng.integers(2**31, size=columns)
    kept: list[Pixels] = []
    luck = np.zeros(0, int)
    for ys, xs in plan.tiles:
        pixels = plan.field.read(ys, xs)
        results = recipe.detect(pixels)
        rows = results.lit
        if as_in_paper and pixels.i is not None and pixels.sigma_i is not None:
            rows = np.flatnonzero(training_pixels(pixels.i, pixels.sigma_i) & np.isfinite(results.everywhere["snr"]))
        luck = np.r_[luck, (row_luck[ys, None] * column_luck[xs] % (2**31 - 1)).ravel()[rows]]
        best = np.argsort(luck, kind="stable")[:count]
        kept, luck = [Pixels.join([*kept, pixels.take(rows)]).take(best)], luck[best]
    return kept[0]


def stated_index(settings: Settings) -> tuple[float, float] | None:
    return None if isinstance(settings.cnn_spectral_index, str) else (settings.cnn_spectral_index, KNOWN_SPREAD)


@torch.no_grad()
def _field_index(plan: Plan) -> tuple[float, float] | None:
    settings, field = plan.settings, plan.field
    if settings.cnn_spectral_index != "auto" or settings.cnn_preset != "fast" or "cnn" not in settings.stages:
        return stated_index(settings)
    rows, columns = field.grid.shape
    step = int(
        max(
            3 * field.observation.beam_pixels,
            (rows * columns / min(4000, max(400, _INDEX_SAMPLE_VOXELS / len(field.band)))) ** 0.5,
        )
    )
    pixels, recipe = field.read(slice(0, rows, step), slice(0, columns, step)), _bare_recipe(plan)
    bright = np.flatnonzero(recipe.detect(pixels).everywhere["snr"] > 20)
    if not len(bright):
        return None
    found = common_index(
        recipe.instrument, fit_brightest(recipe.instrument, pixels.take(bright).whitened(recipe.device))
    )
    if found:
        log.info(
            "The sources share a spectral index of %.3f +- %.3f, which the classifier will use (cnn_spectral_index "
            "= auto).",
            *found,
        )
    return found


def make_plan(settings: Settings, scratch: Path) -> Plan:
    """Everything but the models, which may take long to train: see `with_models`."""
    field = open_field(settings, scratch)
    settings = for_band(settings, field.band)
    store = ModelStore(settings, field.band)
    store.check()
    share_bytes = size_bytes(settings.memory_limit) / (1 if settings.scheduler else jobs_at_once(settings))
    products = planned_products(settings, field.total_excess is not None, field.foreground is not None)
    plan = Plan(field, Setup(field.band, settings, Models({}), int(share_bytes / 2)), products, (1, 1))
    return replace(plan, tile_shape=_tile_shape(plan, share_bytes / 2, store.device.type == "cuda"))


def with_models(plan: Plan) -> Plan:
    paths = ModelStore(plan.settings, plan.field.band).paths(
        lambda count, as_in_paper: sample_pixels(plan, count, as_in_paper)
    )
    return replace(plan, setup=replace(plan.setup, models=Models(paths, _field_index(plan))))
