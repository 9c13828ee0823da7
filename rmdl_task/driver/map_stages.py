"""Running a stage on maps: its blocks on the workers, with a journal of their own, and then its products."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from astropy.io import fits

from ..analysis.results import Timings
from ..analysis.stages.stage import MapStage
from ..imaging.blocks import Block
from ..inputs.cubes.image import scratch_file
from ..outputs.fits_writer import ImageFile
from ..outputs.map_sink import MapSink
from ..outputs.maps import Maps
from ..parset.cores import worker_count
from ..parset.options import Settings
from ..parset.values import size_bytes
from .execute import execute, threads
from .folder import OutputFolder
from .journal import Journal

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Job:
    name: str
    stage: MapStage
    folder: Path  # of the maps of the stages before it
    prefix: str
    block: Block

    @property
    def key(self) -> str:
        return f"{self.name}_{self.block.key}"


@torch.inference_mode()
def _measure(job: _Job) -> tuple[np.ndarray, Timings]:
    seconds = Timings()
    with seconds.of(job.name):
        measured = job.stage.measure(job.block, Maps(job.folder, job.prefix))
    return measured, seconds


def _write_products(stage: MapStage, journal: Journal[_Job], sink: MapSink, scratch: Path) -> None:
    planes, rows, columns = stage.shape
    axes = {"BITPIX": -32, "NAXIS": 3, "NAXIS1": columns, "NAXIS2": rows, "NAXIS3": planes}
    with closing(ImageFile(scratch_file(scratch), fits.Header(axes))) as joined:
        for job, record in zip(journal.tiles, journal.records(), strict=True):
            joined.write(*job.block, record["measured"])
    for pixels, products in stage.products(lambda block: joined.array.read((slice(None), *block)), sink.maps):
        sink.add_maps(pixels, products)
    sink.sync()  # a later stage reads them


def run_map_stage(name: str, settings: Settings, sink: MapSink, folder: OutputFolder, seconds: Timings) -> None:
    """Runs the stage of this `name`, or the rest of it after an interruption. The earlier maps must be on disk."""
    with seconds.of(name), threads(1):
        stage = sink.map_stage(name)
        blocks, workers = stage.plan(
            size_bytes(settings.memory_limit), 1 if settings.scheduler else worker_count(settings)
        )
    jobs = [_Job(name, stage, folder.stage, settings.prefix, block) for block in blocks]
    journal = Journal(folder.journal, jobs, sink, folder.check_inputs)
    log.info("The %s stage: %d of %d tiles to do.", name, len(remaining := journal.remaining()), len(jobs))
    with ExitStack() as stack:
        stack.callback(journal.sync)
        finished = execute(_measure, remaining, replace(settings, workers=workers), gpu_threads=workers)
        for job, (measured, spent) in stack.enter_context(closing(finished)):
            seconds.add(spent)
            journal.add(job, {"measured": measured})
    with seconds.of(name), threads(1):
        _write_products(stage, journal, sink, folder.scratch)
