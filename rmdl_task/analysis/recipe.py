"""The recipe for one batch: correct, detect, then run each stage."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from .batch import Batch
from .corrections import CORRECTIONS, for_whole_band, in_rest_frame
from .detection import Detector
from .limits import LIMITS, add_limits
from .results import Results, Timings
from .setup import Setup
from .stages import stage_class

# Threads that fit on a GPU at once. While one waits for its results or for RM-Tools, the other computes.
_FITTING = threading.Semaphore(2)


class _Detected(NamedTuple):
    """Detected spectra that wait for their fit."""

    places: np.ndarray  # among those of all pieces
    batch: Batch
    maps: dict[str, np.ndarray]  # from the survey

    def take(self, spectra: np.ndarray | slice) -> "_Detected":
        maps = {name: values[spectra] for name, values in self.maps.items()}
        return _Detected(self.places[spectra], self.batch.take(spectra), maps)

    @classmethod
    def join(cls, parts: list["_Detected"]) -> "_Detected":
        places, batches, maps = zip(*parts, strict=True)
        joined_maps = {name: np.concatenate([one[name] for one in maps]) for name in maps[0]}
        return cls(np.concatenate(places), Batch.join(batches), joined_maps)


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

    def _finish(self, batch: Batch, results: Results, seconds: Timings) -> Results:
        with _FITTING if self.detector.device.type == "cuda" and len(results.detected) else nullcontext():
            with seconds.of("fit"):
                detections = self.detector.fit(batch, results)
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
        # Each fit but the last has just so many spectra, and so can reuse the memory of the one before.
        most_held = min(self.detector.setup.spectra_in_memory, self.detector.batch_size)
        parts: list[tuple[np.ndarray, Results]] = []
        held: list[_Detected] = []

        def finish_held() -> None:
            places, batch, maps = _Detected.join(held)
            held.clear()
            parts.append((places, self._finish(batch, Results(batch.row, maps, np.arange(len(batch))), seconds)))

        for piece in pieces:
            batch, results = self._survey(piece, seconds)
            detected, results.detected = results.detected, results.detected[:0]
            places = np.arange(start, start := start + len(batch))
            latest = _Detected(places, batch, results.everywhere).take(detected)
            results.everywhere["snr"][detected] = np.nan  # so that synthesis too leaves them for later
            parts.append((places, self._finish(batch, results, seconds)))
            rows.append(batch.row)
            del piece, batch  # before a fit, or the next piece, needs their memory
            while len(latest.places) > (room := most_held - sum(len(part.places) for part in held)):
                held.append(latest.take(slice(room)))
                latest = latest.take(np.arange(room, len(latest.places)))
                finish_held()
            held.append(latest)
        finish_held()
        return replace(Results.merged(np.concatenate(rows), parts), seconds=seconds)
