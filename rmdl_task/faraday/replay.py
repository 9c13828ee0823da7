"""Repeating one step of an iteration on a GPU as a CUDA graph: one launch a step, in place of hundreds.

A graph works on fixed tensors. So it keeps its own, into which the inputs of each later fit of that shape are copied.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .batched import PerPixel

Given = TypeVar("Given", bound=PerPixel)
State = TypeVar("State", bound=PerPixel)
# Under this many values a kernel takes less time than its launch, so finished pixels may as well be carried along.
_LAUNCH_BOUND_VALUES = 2**20
_FEWEST_PIXELS = 2**8  # fits are padded to this times a power of 4, so that few graphs serve them all
_STEPS_BETWEEN_CHECKS = 3  # each check for convergence leaves the GPU idle
_KEPT_GRAPHS = 128  # a run needs one for each model, size and number of instrument terms that it meets
_LOCK = threading.Lock()  # torch records one graph at a time
# For each device, the stream that records, and the latest graph, whose working memory all share. They can, because
# they run one after the other on the default stream, and keep nothing in it.
_latest: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


@dataclass(frozen=True)
class _Graph:
    launch: Callable[[], None]
    step: Callable  # it keeps alive the tensors that the kernels read
    given: Any
    state: Any


# By all that their kernels depend on, the most recently used last. A thread takes one out while it uses it.
_idle: dict[Hashable, _Graph] = {}


def _recorded(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that launches all the kernels of `work`. `torch.cuda.graph` would empty the allocator's cache."""
    with _LOCK, torch.cuda.device(device):
        stream, last = _latest.get(device) or (torch.cuda.Stream(), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        _latest[device] = stream, graph
    return graph.replay


def _contents(part: Any) -> Iterator[Any]:
    """The tensors and the other values in a record, or in a tuple of records."""
    if isinstance(part, PerPixel):
        part = (type(part), *(getattr(part, name) for name in part.__dataclass_fields__))
    if isinstance(part, tuple):
        for inner in part:
            yield from _contents(inner)
    else:
        yield part


def _cloned(part: Any) -> Any:
    if isinstance(part, PerPixel):
        return type(part)(**{name: _cloned(getattr(part, name)) for name in part.__dataclass_fields__})
    if isinstance(part, tuple):
        return tuple(map(_cloned, part))
    return part.clone() if isinstance(part, Tensor) else part


def _copy(target: Any, source: Any) -> None:
    for old, new in zip(_contents(target), _contents(source), strict=True):
        if isinstance(old, Tensor) and new is not old:
            old.copy_(new)


def launch_bound(values: Tensor) -> bool:
    """Whether work on tensors of this size waits for the launches of its kernels, and not for the kernels."""
    return values.is_cuda and values.numel() <= _LAUNCH_BOUND_VALUES


def replay(name: Hashable, step: Callable[[Given, State], State], given: Given, state: State, most_steps: int) -> State:
    """Applies `step` until `state.going` (pixel) is false everywhere, and returns the last state.

    Args:
        name: Steps with the same name must do the same.
        step: From what is `given` and a state to the next state. It must keep all shapes, must not wait for the device
            or cache anything in `given`, and may be applied a few times more than is needed.
    """
    going: Tensor = vars(state)["going"]
    size = _FEWEST_PIXELS
    while size < len(going):
        size *= 4
    pixels = torch.arange(size, device=going.device).clamp_max(len(going) - 1)
    padded = given.take(pixels), state.take(pixels)
    layout = tuple((part.shape, part.dtype) if isinstance(part, Tensor) else repr(part) for part in _contents(padded))
    key = name, going.device, torch.is_inference_mode_enabled(), layout
    with _LOCK:
        graph = _idle.pop(key, None)
    if graph is None:
        graph_given, graph_state = _cloned(padded)
        launch = _recorded(lambda: _copy(graph_state, step(graph_given, graph_state)), going.device)
        graph = _Graph(launch, step, graph_given, graph_state)
    else:
        _copy((graph.given, graph.state), padded)
    for done in range(1, most_steps + 1):
        graph.launch()
        if done % _STEPS_BETWEEN_CHECKS == 0 and done < most_steps and not graph.state.going.any():
            break
    final: State = graph.state.take(pixels[: len(going)])
    with _LOCK:
        _idle[key] = graph
        if len(_idle) > _KEPT_GRAPHS:
            del _idle[next(iter(_idle))]
    return final


def forget_graphs() -> None:
    """Drops all recorded graphs, which frees their memory on the GPU."""
    with _LOCK:
        _idle.clear()
