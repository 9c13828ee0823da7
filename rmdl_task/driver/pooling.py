"""The pool stage's pass over a field: blocks of cells, each read with the margin that its values depend on."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..analysis.corrections import calibrated
from ..analysis.results import Timings
from ..imaging.blocks import Block, blocks_of
from ..imaging.pooling.cells import CellSums
from ..imaging.pooling.peaks import DEPTHS_AT_ONCE
from ..imaging.pooling.pooler import FIELDS
from ..outputs.maps import Maps
from ..outputs.pooled_maps import Pooling
from ..outputs.sink import Record
from ..parset.options import Settings
from ..parset.values import size_bytes
from .execute import execute, worker_count

_GLARE = 1.5  # times the S/N of a bright pixel: noise lifts no faint emission to it
_READ_BYTES = 35e6  # what reading a strip and the templates take at the peak
# For each cell: a channel's sums and flags, an artefact's shape, a depth's cubes, and its peaks where all are lit.
_CHANNEL_BYTES, _ARTEFACT_BYTES, _DEPTH_BYTES, _PEAK_BYTES = 14, 8, 130, 3000
_SIDES_IN_MARGINS = (1.5, 12)  # the first costs 5 times the work; beyond the second the cubes fall out of the cache


@dataclass(frozen=True, eq=False)
class PoolJob:
    pooling: Pooling
    folder: Path  # of the maps of the other stages
    prefix: str
    block: Block  # of cells


@torch.inference_mode()
def pool_block(job: PoolJob) -> tuple[np.ndarray, Timings]:
    """The `FIELDS` of the block's cells."""
    field, ladder, seconds = job.pooling.field, job.pooling.ladder, Timings()
    lattice, response = ladder.lattice, ladder.response
    with seconds.of("pool"):
        outer, inner = job.block.padded(ladder.margin, lattice.cells_in(field.grid.shape))
        ys, xs = outer.scaled(lattice.cell, field.grid.shape)
        snr = Maps(job.folder, job.prefix).read("snr", ys, xs)
        pooled = snr < job.pooling.bright_snr
        sums = CellSums.empty(lattice, pooled, len(field.band))
        if not sums.count[inner].any():
            return np.full((len(FIELDS), *sums.count[inner].shape), np.nan, np.float32), seconds
        high = lattice.cell[0]
        step = field.rows_at_once(snr.shape[1], high)
        for start in range(0, len(snr), step):
            if (used := pooled[start : start + step]).any():
                batch = calibrated(field.read(slice(ys.start + start, ys.start + start + len(used)), xs))
                sigma = np.where(used.ravel(), batch.sigma, np.float32(np.nan))
                parts = (batch.q, batch.u, sigma, batch.i, batch.sigma_i)
                q, u, sigma, *total = (part.reshape(-1, *used.shape) for part in parts if part is not None)
                sums.add(slice(start // high, (start + step) // high), response, q, u, sigma, tuple(total))
        return ladder.climb(sums, lattice.binned(snr > _GLARE * job.pooling.bright_snr) > 0, inner), seconds


def plan_blocks(pooling: Pooling, settings: Settings) -> tuple[list[Block], int]:
    """Blocks that cover the cells, and how many can be worked on at once within the memory limit."""
    band, ladder = pooling.field.band, pooling.ladder
    cell_bytes = len(band) * (_CHANNEL_BYTES + _ARTEFACT_BYTES * bool(band.covariance.artefact))
    cell_bytes += _DEPTH_BYTES * DEPTHS_AT_ONCE + _PEAK_BYTES
    shape, margin = ladder.lattice.cells_in(pooling.field.grid.shape), int(ladder.margin.max())
    least, most = (int(margin * count) for count in _SIDES_IN_MARGINS)
    limit, workers = size_bytes(settings.memory_limit), 1 if settings.scheduler else worker_count(settings)
    # Fewer workers on larger blocks do less work twice.
    workers = int(np.clip(limit // (_READ_BYTES + cell_bytes * (4 * margin) ** 2), 1, workers))
    side = int(np.sqrt((limit / workers - _READ_BYTES) / cell_bytes)) - 2 * margin
    shared = max(4 * margin, int(np.sqrt(np.prod(shape) / workers)) + 1) if workers > 1 else most
    return blocks_of(shape, max(least, min(side, shared, most))), workers


def pool_blocks(
    jobs: Sequence[PoolJob], settings: Settings, workers: int, seconds: Timings
) -> Generator[tuple[Block, Record], None, None]:
    """Runs these jobs on the CPUs, and yields each block with its record as they finish."""
    for job, (fields, spent) in execute(pool_block, jobs, replace(settings, device="cpu", workers=workers)):
        seconds.add(spent)
        yield job.block, {"fields": fields}
