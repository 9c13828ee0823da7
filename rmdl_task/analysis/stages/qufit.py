"""The `qufit` stage: each detection's evidence and posterior under every model."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ...faraday.fitting.instrument import Instrument
from ...faraday.flags import FLAG_DTYPE
from ...faraday.sampling.sampler import Effort
from ...networks.device import batch_size, in_batches
from ..batch import Batch
from ..detection import Detections
from ..qu_fitting.fitter import Batching, Fitter
from ..qu_fitting.table import Tabulation, table_dtype
from ..results import Results, on_host
from ..setup import Setup
from .stage import Stage

_CPU_BATCH_BYTES = 120_000_000  # more than this falls out of the cache, and gains nothing


class QUFitStage(Stage):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        self.fitter = Fitter(setup, instrument, Effort())
        self._size = batch_size(instrument.device, self.fitter.bytes_each, min(setup.batch_bytes, _CPU_BATCH_BYTES))

    def _fit(self, part: Detections, batching: Batching, results: Results) -> np.ndarray:
        group = self.fitter.group(part, batching)
        table, places = Tabulation(group, self.fitter.choices), on_host(group.place)
        for name, fit in group.fits:
            table.add(name, fit)
        maps = table.finish()
        results.everywhere["qufit_flags"][results.detected[places]] = maps.pop("qufit_flags")
        results.store_detected(places, maps)
        table.rows["x"] = results.detected[places, None]
        return table.rows.ravel()

    def _pieces(self, part: Detections, results: Results) -> Iterator[np.ndarray]:
        for batching, rows in self.fitter.batchings(part.found):

            def piece(places: slice, batching: Batching = batching, rows: Tensor = rows) -> np.ndarray:
                return self._fit(part.take(rows[places]), batching, results)

            yield from in_batches(piece, len(rows), self._size)

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        results.everywhere["qufit_flags"] = np.zeros(len(batch), FLAG_DTYPE)
        parts = [rows for part in detections for rows in self._pieces(part, results)]
        rows = np.concatenate([np.zeros(0, table_dtype(self.fitter.choices)), *parts])
        results.qufit = rows[np.argsort(rows["x"], kind="stable")]
