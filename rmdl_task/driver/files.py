"""A run from files to files: its source and sink, and the steps between them."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from ..analysis.results import Timings
from ..inputs.cubes.field import open_field
from ..inputs.cubes.source import CubeSource
from ..inputs.disk_space import check_disk_space
from ..inputs.source import Source
from ..inputs.source_list.joined import open_source_list
from ..inputs.tables import open_spectra
from ..outputs.file_sink import Delivery, FileSink
from ..outputs.list_sink import ListSink
from ..outputs.map_sink import MapSink
from ..outputs.summary import Summary
from ..outputs.table_sink import TableSink
from ..parset.options import PRESENTATION_KEYS, Settings
from ..parset.values import APERTURE_STAGE, map_stages, stages
from .cluster import one_cluster
from .execute import execute, threads
from .folder import OutputFolder
from .identity import content_hash, fingerprint
from .journal import Journal
from .map_stages import run_map_stage
from .plan import Plan, make_plan, trains, with_models
from .process import process

log = logging.getLogger(__name__)


def open_source(settings: Settings, scratch: Path) -> tuple[Source, Any]:
    """Opens the input that the settings name.

    Args:
        settings: The run's parset values.
        scratch: A folder for unpacked and smoothed copies, which must last as long as the source.

    Returns:
        The source, and the subclass of `FileSink` that writes its products.
    """
    with threads(1):
        if settings.spectra:
            return open_spectra(settings, scratch), TableSink
        if settings.sources:
            # Extraction needs no GPU, and is too short to queue for.
            execute_locally = partial(execute, settings=replace(settings, scheduler=None, device="cpu"))
            return open_source_list(settings, scratch, execute_locally), ListSink
        return CubeSource(open_field(settings, scratch)), MapSink


def _delivery(plan: Plan, folder: OutputFolder) -> Delivery:
    return Delivery(
        folder.stage, plan.settings, plan.setups, plan.products, plan.foreground_origin, plan.source.solved_fields
    )


def _check_before_work(sink: FileSink, folder: OutputFolder) -> None:
    sink.check()
    folder.check_names(sink.file_names())
    # An interrupted run's files are either reused or removed.
    staged = sum(512 * path.stat().st_blocks for path in folder.work.glob("*/*") if path.parent != folder.scratch)
    check_disk_space(folder.path, sink.bytes_needed() - staged, "Writing the products")


def _run_tiles(plan: Plan, sink: FileSink, folder: OutputFolder, seconds: Timings) -> Journal:
    """Processes the tiles that are not yet finished, and then runs the stages on maps."""
    models = [content_hash(path) for _, path in sink.delivery.models]
    marks = [*folder.input_stamps, *models, plan.foreground_origin, *(tile.key for tile in plan.tiles), sink.layout()]
    folder.begin(fingerprint(plan.settings, marks, PRESENTATION_KEYS))
    journal = Journal(folder.journal, plan.tiles, sink, folder.check_inputs)
    with one_cluster(), ExitStack() as stack:
        stack.callback(sink.close)
        if not sink.begin():
            journal.forget()
        stack.callback(journal.sync)
        if len(remaining := journal.remaining()) < len(plan.tiles):
            log.info("Resuming: %d of %d tiles are already done.", len(plan.tiles) - len(remaining), len(plan.tiles))
        for tile, record in process(plan, remaining, sink, seconds):
            journal.add(tile, record)
        if isinstance(sink, MapSink):
            with seconds.of("detection"):
                sink.flag_by_surroundings()
        for name in map_stages(plan.settings.stages):
            journal.sync()
            run_map_stage(name, plan.settings, cast(MapSink, sink), folder, seconds)
    return journal


def stage_maps(plan: Plan, folder: OutputFolder) -> None:
    """Runs a plan on cubes as far as its maps, with no catalogue or figures.

    Args:
        plan: One whose source is a `CubeSource`.
        folder: A locked output folder. The maps are left unpublished in its `stage`.
    """
    _run_tiles(plan, MapSink(cast(CubeSource, plan.source), _delivery(plan, folder)), folder, Timings())


def stage_products(settings: Settings, folder: OutputFolder) -> tuple[Delivery, Summary]:
    """Does the whole run, or the rest of an interrupted one, and leaves its products ready to be published."""
    seconds = Timings()
    if settings.apertures and not (settings.sources or settings.spectra):
        settings = replace(settings, stages=stages(" ".join([*settings.stages, APERTURE_STAGE])))
    with seconds.of("planning"):
        source, sink_class = open_source(settings, folder.scratch)
        plan = make_plan(settings, source, folder.scratch, sink_class.extras)
        _check_before_work(sink_class(plan.source, _delivery(plan, folder)), folder)
    with seconds.of("training" if trains(settings) else "planning"):
        plan = with_models(plan)
    sink = sink_class(plan.source, _delivery(plan, folder))
    journal = _run_tiles(plan, sink, folder, seconds)
    with seconds.of("catalogue and figures"), threads(1):
        return sink.delivery, sink.finish(journal.records, seconds)
