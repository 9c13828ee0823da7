"""The recipe for one batch: correct, detect, then run each stage."""

import torch

from .batch import Batch
from .corrections import CORRECTIONS
from .detection import Detector
from .limits import LIMITS, add_limits
from .results import Results, Timings
from .setup import Setup
from .stages import stage_class


class Recipe:
    """Built once for a band, and then called on any number of its batches."""

    def __init__(self, setup: Setup) -> None:
        self.detector = Detector(setup)
        self.stages = {name: stage_class(name)(setup, self.detector.instrument) for name in setup.stages}
        self.gives_limits = LIMITS[0] in setup.extras

    @staticmethod
    def corrected(batch: Batch) -> Batch:
        for correction in CORRECTIONS:
            batch = correction.before(batch)
        return batch

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Results:
        seconds = Timings()
        with seconds.of("detection"):
            batch = self.corrected(batch)
            results = self.detector.survey(batch)
        with seconds.of("thin fit"):
            detections = self.detector.fit(batch, results)
        for name, stage in self.stages.items():
            with seconds.of(name):
                stage.run(batch, detections, results)
        if self.gives_limits:
            add_limits(batch, self.detector.instrument.response, results)
        for correction in CORRECTIONS:
            correction.after(batch, results)
        results.seconds = seconds
        return results
