"""The `qufit` stage: each detection's evidence and posterior under every model."""

from collections.abc import Iterator

import numpy as np

from ...faraday.fitting.instrument import Instrument
from ...faraday.flags import FLAG_DTYPE
from ...faraday.sampling.sampler import Effort
from ...networks.device import batch_size, in_batches
from ..batch import Batch
from ..detection import Detections
from ..qu_fitting.fitter import Fitter
from ..qu_fitting.table import Tabulation, table_dtype
from ..results import Results, on_host
from ..setup import Setup
from .stage import Stage

_CPU_BATCH_BYTES = 120_000_000  # more than this falls out of the cache, and gains nothing


class QUFitStage(Stage):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        self.fitter = Fitter(setup, instrument)
        self._size = batch_size(instrument.device, self.fitter.bytes_each, min(setup.batch_bytes, _CPU_BATCH_BYTES))

    def _fit(self, part: Detections, batch: Batch, results: Results) -> list[np.ndarray]:
        found = []
        for group in self.fitter.groups(part, batch, results.detected, Effort()):
            table, places = Tabulation(group, self.fitter.choices), on_host(group.place)
            for name, fit in group.fits:
                table.add(name, fit)
            maps = table.finish()
            results.everywhere["qufit_flags"][results.detected[places]] = maps.pop("qufit_flags")
            results.store_detected(places, maps)
            table.rows["x"] = results.detected[places, None]
            found.append(table.rows.ravel())
        return found

    def _pieces(self, part: Detections, batch: Batch, results: Results) -> Iterator[list[np.ndarray]]:
        return in_batches(lambda places: self._fit(part.take(places), batch, results), len(part), self._size)

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        results.everywhere["qufit_flags"] = np.zeros(len(batch), FLAG_DTYPE)
        parts = [rows for part in detections for piece in self._pieces(part, batch, results) for rows in piece]
        rows = np.concatenate([np.zeros(0, table_dtype(self.fitter.choices)), *parts])
        results.qufit = rows[np.argsort(rows["x"], kind="stable")]
