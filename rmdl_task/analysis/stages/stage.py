"""What every stage is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

from ...faraday.fitting.instrument import Instrument
from ...networks.device import in_batches
from ..batch import Batch
from ..detection import Detections
from ..results import Results
from ..setup import Setup

Result = TypeVar("Result")


class Stage(ABC):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        self.setup, self.instrument = setup, instrument

    @abstractmethod
    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        """Adds its products and flags to `results`, which holds those of detection and of the stages before it."""


def on_each(work: Callable[[Detections], Result], detections: list[Detections]) -> Iterator[Result]:
    """Calls `work` on each part, or on pieces of it if the device runs out of memory."""
    for part in detections:

        def piece(places: slice, part: Detections = part) -> Result:
            return work(part if places.stop - places.start == len(part) else part.take(places))

        yield from in_batches(piece, len(part), len(part))
