"""The recipe for one batch: correct, detect, then run each stage."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from .batch import Batch
from .corrections import CORRECTIONS, for_whole_band, in_rest_frame
from .detection import Detector
from .fit_queue import Detected, FitQueue
from .limits import LIMITS, add_limits
from .results import Results, Timings
from .setup import Setup
from .stages import stage_class

# Threads that fit on a GPU at once. While one waits for its results or for RM-Tools, the other computes.
_FITTING = threading.Semaphore(2)


class Recipe:
    """The steps from a batch of spectra to its results. It is built once for a band, and called on each batch."""

    def __init__(self, setup: Setup) -> None:
        self.detector = Detector(setup)
        self.stages = {name: stage_class(name)(setup, self.detector.instrument) for name in setup.stages}
        self.gives_limits = LIMITS[0] in setup.extras
        self.redshift, self.whole_band_err = setup.redshift, setup.whole_band_err

    @staticmethod
    def corrected(batch: Batch) -> Batch:
        """The batch after the corrections that come before detection."""
        for correction in CORRECTIONS:
            batch = correction.before(batch)
        return batch

    def _survey(self, batch: Batch, seconds: Timings) -> tuple[Batch, Results]:
        with seconds.of("detection"):
            batch = self.corrected(batch)
            return batch, self.detector.survey(batch)

    def _finish(self, batch: Batch, results: Results, seconds: Timings, may_postpone: bool = False) -> Results:
        with _FITTING if self.detector.device.type == "cuda" and len(results.detected) else nullcontext():
            with seconds.of("fit"):
                detections = self.detector.fit(batch, results, may_postpone)
            for name, stage in self.stages.items():
                with seconds.of(name):
                    stage.run(batch, detections, results)
        if self.gives_limits:
            add_limits(batch, self.detector.instrument.response, results)
        for correction in CORRECTIONS:
            correction.after(batch, results)
        for products in (results.everywhere, results.at_detections):
            products |= for_whole_band(products, self.whole_band_err)
        results.at_detections |= in_rest_frame(results.at_detections, self.redshift)
        return results

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Results:
        """Corrects a batch, detects its sources, and runs each stage. Returns the products by name."""
        seconds = Timings()
        return replace(self._finish(*self._survey(batch, seconds), seconds), seconds=seconds)

    @torch.inference_mode()
    def on_pieces(self, pieces: Iterable[Batch]) -> Results:
        """As a call, for a batch that is too large to hold. The detections of several pieces are fitted together."""
        seconds, rows, start = Timings(), [], 0
        parts: list[tuple[np.ndarray, Results]] = []

        def fit(detected: Detected, may_postpone: bool) -> np.ndarray:
            maps = {name: values.copy() for name, values in detected.maps.items()}
            results = Results(detected.batch.row, maps, np.arange(len(detected)))
            parts.append((detected.places, self._finish(detected.batch, results, seconds, may_postpone)))
            return np.flatnonzero(np.isnan(results.everywhere["snr"]))

        queue = FitQueue(min(self.detector.setup.spectra_in_memory, self.detector.batch_size), fit)
        for piece in pieces:
            batch, results = self._survey(piece, seconds)
            detected, results.detected = results.detected, results.detected[:0]
            places = np.arange(start, start := start + len(batch))
            latest = Detected(places, batch, results.everywhere).take(detected)
            results.everywhere["snr"][detected] = np.nan  # so that synthesis too leaves them for later
            parts.append((places, self._finish(batch, results, seconds)))
            rows.append(batch.row)
            del piece, batch  # before a fit, or the next piece, needs their memory
            queue.add(latest)
        queue.fit_all()
        return replace(Results.merged(np.concatenate(rows), parts), seconds=seconds)
