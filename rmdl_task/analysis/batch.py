"""What goes into one tile's recipe, and what comes out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from ..faraday.response import Response
from ..faraday.spectra import Spectra
from ..faraday.stokes_i import TotalIntensity, fit_total_intensity, tie_to_total_intensity
from ..outputs.products import COMPONENT_COLUMNS

COMPONENT_DTYPE = np.dtype(
    [("x", "i4"), ("y", "i4"), ("ra", "f8"), ("dec", "f8"), ("rank", "i2")]
    + [(name, "f4") for name in (*COMPONENT_COLUMNS, "index", "index_err", "curvature")]
    + [("thin", "i2"), ("slab", "i2"), ("leakage", "i2")]
)


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.require(values, np.float32, ["C", "W"])).to(device)


@dataclass(frozen=True)
class Pixels:
    """Arrays are (channel, pixel), with NaN for flags. The foreground is (2, pixel): its RM and error."""

    q: np.ndarray
    u: np.ndarray
    sigma: np.ndarray
    i: np.ndarray | None = None
    sigma_i: np.ndarray | None = None
    foreground: np.ndarray | None = None

    def __len__(self) -> int:
        return self.q.shape[1]

    def _given(self) -> dict[str, np.ndarray]:
        return {name: values for name, values in vars(self).items() if values is not None}

    def take(self, rows: np.ndarray | slice) -> "Pixels":
        # Indexing with an array would put the pixel axis first in memory.
        pick = (lambda values: values[:, rows]) if isinstance(rows, slice) else (lambda values: values.take(rows, 1))
        return Pixels(**{name: pick(values) for name, values in self._given().items()})

    @classmethod
    def join(cls, parts: list["Pixels"]) -> "Pixels":
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts], 1) for name in parts[0]._given()})

    def whitened(self, device: torch.device) -> Spectra:
        return Spectra.whiten(*(on_device(values, device) for values in (self.q, self.u, self.sigma)))

    def tied(self, response: Response) -> tuple[Spectra, TotalIntensity | None]:
        """These pixels' whitened spectra, given what their Stokes I says of the spectral shape."""
        spectra = self.whitened(response.device)
        if self.i is None or self.sigma_i is None:
            return spectra, None
        total = fit_total_intensity(
            response, on_device(self.i, response.device), on_device(self.sigma_i, response.device)
        )
        return tie_to_total_intensity(response, spectra, total), total


class Timings(dict[str, float]):
    """Seconds spent, by stage."""

    def add(self, spent: dict[str, float]) -> None:
        for stage, seconds in spent.items():
            self[stage] = self.get(stage, 0) + seconds

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add({stage: time.perf_counter() - began})


@dataclass
class Results:
    """Named arrays whose first axis is the pixel. Those of detected pixels are kept compact, to travel fast."""

    count: int
    everywhere: dict[str, np.ndarray] = field(default_factory=dict)
    lit: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    detected: dict[str, np.ndarray] = field(default_factory=dict)
    components: np.ndarray = field(default_factory=lambda: np.zeros(0, COMPONENT_DTYPE))
    seconds: Timings = field(default_factory=Timings)

    def dense(self, name: str, *depths: int) -> np.ndarray:
        if name in self.everywhere:
            return self.everywhere[name]
        values = np.full((self.count, *depths), np.nan, np.float32)
        if name in self.detected:
            values[self.lit] = self.detected[name]
        return values
