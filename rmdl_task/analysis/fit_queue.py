"""Gathering the detections from the pieces of a tile into batches that are large enough to fit quickly."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .batch import Batch

_MOST_POSTPONED_SHARE = 0.25  # of a batch; a choice that leaves most of each batch to new spectra


@dataclass(frozen=True)
class Detected:
    """Detected spectra that wait for their fit."""

    places: np.ndarray  # among the spectra of all pieces
    batch: Batch
    maps: dict[str, np.ndarray]  # from the survey

    def __len__(self) -> int:
        return len(self.places)

    def take(self, spectra: np.ndarray | slice) -> "Detected":
        maps = {name: values[spectra] for name, values in self.maps.items()}
        return Detected(self.places[spectra], self.batch.take(spectra), maps)

    @classmethod
    def join(cls, parts: list["Detected"]) -> "Detected":
        maps = {name: np.concatenate([part.maps[name] for part in parts]) for name in parts[0].maps}
        return cls(np.concatenate([part.places for part in parts]), Batch.join([part.batch for part in parts]), maps)


class FitQueue:
    """Holds detections until they fill a batch, and then has them fitted.

    Spectra that a fit postpones go back into the queue. They are fitted once they are many, or at the end.

    Args:
        size: The most spectra to hold. Batches are about this large, so each can reuse the memory of the one before.
        fit: It takes a batch and whether any of it may be postponed. It returns the indices of those that were.
    """

    def __init__(self, size: int, fit: Callable[[Detected, bool], np.ndarray]) -> None:
        self._size, self._fit = size, fit
        self._new: list[Detected] = []
        self._postponed: list[Detected] = []

    def add(self, detected: Detected) -> None:
        """Queues these, and fits each batch that they fill."""
        while len(detected) > (room := self._size - sum(map(len, self._new + self._postponed))):
            self._new.append(detected.take(slice(room)))
            detected = detected.take(slice(room, None))
            if sum(map(len, self._postponed)) < _MOST_POSTPONED_SHARE * self._size:
                self._fit_new()
            else:
                self.fit_all()
        self._new.append(detected)

    def _fit_new(self) -> None:
        batch, self._new = Detected.join(self._new), []
        self._postponed.append(batch.take(self._fit(batch, True)))

    def fit_all(self) -> None:
        """Fits all that is held, and postpones nothing."""
        batch, self._new, self._postponed = Detected.join(self._postponed + self._new), [], []
        self._fit(batch, False)
