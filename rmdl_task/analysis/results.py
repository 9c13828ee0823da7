"""What the stages make of a batch: arrays named as the products are."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..faraday.flags import FLAG_DTYPE, Flag
from ..faraday.terms import SKY_TERMS

_TERM_NAME = f"S{max(map(len, SKY_TERMS))}"
# Those that the maps give for the brightest component.
COMPONENT_VALUES = tuple(f"{name}{end}" for name in ("rm", "fwhm", "pol_int", "pol_angle") for end in ("", "_err"))
COMPONENT_DTYPE = np.dtype(
    [("x", "i4"), ("y", "i4"), ("ra", "f8"), ("dec", "f8"), ("rank", "i2")]
    + [(name, "f4") for name in (*COMPONENT_VALUES, "index", "index_err", "curvature")]
    + [("thin", "i2"), ("slab", "i2"), ("leakage", "i2"), ("term", _TERM_NAME), ("sigma", "f4"), ("delta", "f4")]
)
NamedArrays = Mapping[str, np.ndarray | Tensor]


def on_host(values: np.ndarray | Tensor) -> np.ndarray:
    """The values as a numpy array, copied from a GPU if they are on one."""
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def all_on_host(arrays: NamedArrays) -> dict[str, np.ndarray]:
    """`on_host` for each of the arrays, with one wait for a GPU and not one for each."""
    tensors = {name: values for name, values in arrays.items() if isinstance(values, Tensor)}
    copies = {name: values.to("cpu", non_blocking=True) for name, values in tensors.items()}
    for device in {values.device for values in tensors.values() if values.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return {name: copies[name].numpy() if isinstance(values, Tensor) else values for name, values in arrays.items()}


def complex_parts(pattern: str, values: np.ndarray) -> dict[str, np.ndarray]:
    """The three products of a complex Faraday spectrum, named by filling in `pattern`."""
    parts = {"real": values.real, "im": values.imag, "tot": np.abs(values)}
    return {pattern.format(name): part for name, part in parts.items()}


class Timings(dict[str, float]):
    """Seconds spent, by stage."""

    def add(self, spent: dict[str, float]) -> None:
        """Adds these seconds, given by stage."""
        for stage, seconds in spent.items():
            self[stage] = self.get(stage, 0) + seconds

    @contextmanager
    def of(self, stage: str) -> Iterator[None]:
        """Adds the wall time of a `with` block to this stage."""
        began = time.perf_counter()
        yield
        self.add({stage: time.perf_counter() - began})


def _store(target: dict[str, np.ndarray], count: int, places: np.ndarray | slice, arrays: NamedArrays) -> None:
    for name, values in all_on_host(arrays).items():
        if name not in target:
            shape, flags = (count, *values.shape[1:]), values.dtype == FLAG_DTYPE
            target[name] = np.zeros(shape, FLAG_DTYPE) if flags else np.full(shape, np.nan, np.float32)
        target[name][places] = values


@dataclass
class Results:
    """The products of one batch, by name. The first axis of each array is the spectrum.

    Products that only detections have are stored for those alone, so that they pass quickly between processes.
    """

    row: np.ndarray  # as in the batch
    everywhere: dict[str, np.ndarray]
    detected: np.ndarray  # places in the batch
    at_detections: dict[str, np.ndarray] = field(default_factory=dict)
    components: np.ndarray = field(default_factory=lambda: np.zeros(0, COMPONENT_DTYPE))  # `x` is the place too
    qufit: np.ndarray | None = None  # a row for each detection and model, whose `x` is again the place
    seconds: Timings = field(default_factory=Timings)

    @classmethod
    def merged(cls, row: np.ndarray, parts: Sequence[tuple[np.ndarray, "Results"]]) -> "Results":
        """Joins results, each with its places in `row`. Later ones overrule, and detect other places."""
        whole = cls(row, {}, np.sort(np.concatenate([places[part.detected] for places, part in parts])))
        tables: dict[str, list[np.ndarray]] = {}
        for places, part in parts:
            whole.store(places, part.everywhere)
            whole.store_detected(np.searchsorted(whole.detected, places[part.detected]), part.at_detections)
            for name, rows in part.tables.items():
                rows["x"] = places[rows["x"]]
                tables.setdefault(name, []).append(rows)
        for name, pieces in tables.items():
            rows = np.concatenate(pieces)
            setattr(whole, name, rows.take(np.argsort(rows["x"], kind="stable")))
        return whole

    @property
    def tables(self) -> dict[str, np.ndarray]:
        """The products that have several rows for a spectrum."""
        return {"components": self.components} | ({} if self.qufit is None else {"qufit": self.qufit})

    def store(self, places: np.ndarray, arrays: NamedArrays) -> None:
        """Values for these places in the batch. The others are NaN until they are given."""
        _store(self.everywhere, len(self.row), places, arrays)

    def store_detected(self, detections: np.ndarray | slice, arrays: NamedArrays) -> None:
        """Values for these places in `detected`."""
        _store(self.at_detections, len(self.detected), detections, arrays)

    def flag(self, detections: np.ndarray | slice, flags: Mapping[Flag, np.ndarray | Tensor]) -> None:
        """Sets each flag at those of these places in `detected` where its mask is true."""
        bits = sum(mask * flag.value for flag, mask in flags.items())
        self.everywhere["flags"][self.detected[detections]] |= on_host(bits).astype(FLAG_DTYPE)  # type: ignore[arg-type]

    @property
    def names(self) -> set[str]:
        """The names of all products that have been stored."""
        return {*self.everywhere, *self.at_detections}

    def dense(self, name: str) -> np.ndarray:
        """One product as (spectrum, ...), with NaN where it has no value. Raises `KeyError` for an unknown name."""
        if name in self.everywhere:
            return self.everywhere[name]
        compact = self.at_detections[name]
        values = np.full((len(self.row), *compact.shape[1:]), np.nan, np.float32)
        values[self.detected] = compact
        return values
