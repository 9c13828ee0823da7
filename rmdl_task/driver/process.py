"""The one way through: each tile of a plan is read, analysed and handed to a sink."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..analysis.recipe import Recipe
from ..analysis.results import Results, Timings
from ..analysis.setup import Setup
from ..inputs.source import Source, Tile
from ..outputs.sink import Record, RowSink, Sink
from ..parset.options import Settings
from .execute import execute
from .plan import Plan, make_plan, with_models

_recipes: dict[tuple[str, int], Recipe] = {}


@dataclass(frozen=True, eq=False)
class Job:
    """What travels to a worker, which reads its own tile."""

    run: str  # tells this run's recipes from those that a long-lived worker has built before
    setup: Setup
    tile: Tile


def analyse_tile(job: Job) -> Results:
    """Tiles come band by band, so a worker keeps only its latest recipe."""
    key, seconds = (job.run, job.tile.band_number), Timings()
    if (recipe := _recipes.get(key)) is None:
        _recipes.clear()
        with seconds.of("planning"):
            recipe = _recipes[key] = Recipe(job.setup)
    with seconds.of("reading"):
        batch = job.tile.read()
    results = recipe(batch)
    results.seconds.add(seconds)
    if len(rows := results.components):
        for name, values in job.tile.locate(rows["x"]).items():
            rows[name] = values
    return results


def process(plan: Plan, tiles: Sequence[Tile], sink: Sink, seconds: Timings) -> Iterator[tuple[Tile, Record]]:
    """Runs these tiles of the plan on its workers. Yields each with the sink's record of it, as they finish."""
    run = uuid.uuid4().hex
    jobs = [Job(run, plan.setups[tile.band_number], tile) for tile in tiles]
    for job, results in execute(analyse_tile, jobs, plan.settings):
        seconds.add(results.seconds)
        yield job.tile, sink.add(job.tile, results)


def process_in_memory(
    settings: Settings, source: Source, extras: tuple[str, ...] = ()
) -> tuple[Setup, dict[str, np.ndarray]]:
    """Runs a source of one band, and writes nothing but a model that it trains.

    Returns:
        Its setup; and the products by name, with the row as their first axis, and `components`.
    """
    with TemporaryDirectory() as scratch:
        plan = with_models(make_plan(settings, source, Path(scratch), extras))
        sink = RowSink(plan.products, plan.setups)
        records = (record for _, record in process(plan, plan.tiles, sink, Timings()))
        return plan.setups[0], sink.gather(records, [product.name for product in plan.products])
