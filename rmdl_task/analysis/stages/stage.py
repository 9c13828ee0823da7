"""What every stage is: one on spectra, or one on maps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from ...faraday.fitting.instrument import Instrument
from ...imaging.blocks import Block
from ...networks.device import in_batches
from ..batch import Batch
from ..detection import Detections
from ..images import Images, ProductMaps
from ..results import Results
from ..setup import Setup

Result = TypeVar("Result")


class Stage(ABC):
    """A stage on spectra. It treats each spectrum by itself, so any source can feed it."""

    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        self.setup, self.instrument = setup, instrument

    @abstractmethod
    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        """Adds its products and flags to `results`, which holds those of detection and of the stages before it."""


class MapStage(ABC):
    """A stage on maps. It needs each pixel's neighbours, so it runs once the stages on spectra have finished.

    Workers `measure` blocks of the stage's working array, which the driver keeps on disk so that a run can resume. The
    main process then makes the `products` from that array. The stage is pickled and sent to the workers.
    """

    def __init__(self, setup: Setup, images: Images) -> None:
        self.setup, self.images = setup, images

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """The shape of the working array: (plane, y, x), on any grid."""

    @abstractmethod
    def plan(self, memory_bytes: float, workers: int) -> tuple[list[Block], int]:
        """Divides the work.

        Args:
            memory_bytes: The memory that all workers together may use.
            workers: How many there are.

        Returns:
            Blocks that cover the working array, and how many workers can be busy at once.
        """

    @abstractmethod
    def measure(self, block: Block, maps: ProductMaps) -> np.ndarray:
        """Computes one block of the working array, as float32 (plane, y, x).

        Args:
            block: One of those from `plan`.
            maps: The maps of the earlier stages.
        """

    @abstractmethod
    def products(
        self, measured: Callable[[Block], np.ndarray], maps: ProductMaps
    ) -> Iterator[tuple[Block, dict[str, np.ndarray]]]:
        """Yields blocks of pixels, each with its products (y, x) by name.

        Args:
            measured: It reads any block of the working array.
            maps: The maps of the earlier stages.
        """

    def summary(self, maps: ProductMaps) -> tuple[dict[str, str], int]:
        """Its lines in the run's summary, by title; and how many pixels it has given a value."""
        return {}, 0


def on_each(work: Callable[[Detections], Result], detections: list[Detections]) -> Iterator[Result]:
    """Calls `work` on each part, or on pieces of it if the device runs out of memory."""
    for part in detections:

        def piece(places: slice, part: Detections = part) -> Result:
            return work(part if places.stop - places.start == len(part) else part.take(places))

        yield from in_batches(piece, len(part), len(part))
