"""The one way through: each tile of a plan is read, analysed and handed to a sink."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..analysis.batch import Batch
from ..analysis.recipe import Recipe
from ..analysis.results import Results, Timings
from ..analysis.setup import Setup
from ..inputs.source import Source, Tile
from ..outputs.sink import Record, RowSink, Sink
from ..parset.cores import worker_count
from ..parset.options import Settings
from ..parset.values import size_bytes
from .execute import execute, feeds_gpu, prepared, process_pool
from .gpu import CPU_STAGES, CPUWorkers
from .plan import Plan, make_plan, with_models
from .recipes import forget_recipes, recipe_for

_PIECE_VOXELS = {"cpu": 2**22, "cuda": 2**26}  # read at once: more would take memory, and save no time
_WCS = threading.Lock()  # wcslib is not safe among threads
_FIGURES = ("rmdl_task.outputs.figures.charts", "rmdl_task.outputs.figures.spectrum")  # and with them matplotlib


@dataclass(frozen=True, eq=False)
class Job:
    """What is sent to a worker, which reads its own tile."""

    run: str  # see `RecipeKey`
    setup: Setup
    tile: Tile


def analyse_tile(job: Job, workers: CPUWorkers | None = None) -> Results:
    """Reads the tile and applies the recipe."""
    key, seconds = (job.run, job.tile.band_number), Timings()
    with seconds.of("planning"):
        recipe = recipe_for(key, partial(workers.recipe, key, job.setup) if workers else partial(Recipe, job.setup))

    def read(piece: Tile) -> Batch:
        with seconds.of("reading"):
            return piece.read()

    most_voxels = _PIECE_VOXELS[recipe.detector.device.type]
    pieces = job.tile.pieces(min(job.setup.spectra_in_memory, most_voxels // len(job.setup.band)))
    results = recipe(read(job.tile)) if len(pieces) == 1 else recipe.on_pieces(map(read, pieces))
    results.seconds.add(seconds)
    for rows in filter(len, results.tables.values()):
        with _WCS:
            located = job.tile.locate(rows["x"])
        for name in located.keys() & set(rows.dtype.names or ()):
            rows[name] = located[name]
    return results


def process(plan: Plan, tiles: Sequence[Tile], sink: Sink, seconds: Timings) -> Iterator[tuple[Tile, Record]]:
    """Runs these tiles of the plan on its workers. Yields each with the sink's record of it, as they finish."""
    settings, run, workers = plan.settings, uuid.uuid4().hex, None
    jobs = [Job(run, plan.setups[tile.band_number], tile) for tile in tiles]
    with ExitStack() as stack:
        stack.callback(forget_recipes)
        if feeds_gpu(settings) and set(CPU_STAGES) & set(settings.stages):
            # The fit's half of the memory limit is free, since the fit is on the GPU.
            count = worker_count(settings)
            batch_bytes = int(size_bytes(settings.memory_limit) / 2 / count)
            workers = CPUWorkers(stack.enter_context(process_pool(count)), batch_bytes)
        figure_modules = _FIGURES if settings.plots and not isinstance(sink, RowSink) else ()
        finished = execute(partial(analyse_tile, workers=workers), jobs, settings, later_modules=figure_modules)
        for job, results in stack.enter_context(closing(finished)):
            seconds.add(results.seconds)
            yield job.tile, sink.add(job.tile, results)


def process_in_memory(
    settings: Settings, source: Source, extras: tuple[str, ...] = ()
) -> tuple[Setup, dict[str, np.ndarray]]:
    """Runs the stages on a source, and writes nothing but a model that it trains.

    Args:
        settings: The run's settings.
        source: An input with one band.
        extras: The names of further products to compute.

    Returns:
        The band's setup; and by name, the products, whose first axis is the row, and the `Results.tables`.
    """
    with TemporaryDirectory() as scratch, prepared(settings):
        plan = with_models(make_plan(settings, source, Path(scratch), extras))
        sink = RowSink(plan.products, plan.setups)
        records = (record for _, record in process(plan, plan.tiles, sink, Timings()))
        tables = ("components", *["qufit"] * ("qufit" in settings.stages))
        return plan.setups[0], sink.gather(records, [product.name for product in plan.products], tables)
