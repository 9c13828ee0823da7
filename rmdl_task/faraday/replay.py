"""Repeating one step of an iteration on a GPU as a CUDA graph: one launch a step, in place of hundreds."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .batched import PerPixel

State = TypeVar("State", bound=PerPixel)
# Under this many values a kernel takes less time than its launch, so finished pixels may as well be carried along.
_LAUNCH_BOUND_VALUES = 2**20
_STEPS_A_LOOK = 3  # each look at the result leaves the GPU idle
_RECORDING = threading.Lock()  # torch records one graph at a time
# For each device, the stream that records, and the latest graph, whose working memory all share. They can, because
# they run one after the other on the default stream, and keep nothing in it.
_latest: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def _recorded(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A function that launches all the kernels of `work`. `torch.cuda.graph` would empty the allocator's cache."""
    with _RECORDING, torch.cuda.device(device):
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


def launch_bound(values: Tensor) -> bool:
    """Whether work on tensors of this size waits for the launches of its kernels, and not for the kernels."""
    return values.is_cuda and values.numel() <= _LAUNCH_BOUND_VALUES


def replay(step: Callable[[State], State], state: State, going: Tensor, most_steps: int) -> None:
    """Applies `step` to `state` in place, until none of `going`, which is one of its tensors, is true.

    `step` must keep all shapes, must not wait for the device, and may be applied a few times more than is needed.
    """

    def in_place() -> None:
        for old, new in zip(vars(state).values(), vars(step(state)).values(), strict=True):
            if new is not old:
                old.copy_(new)

    one_step = _recorded(in_place, going.device)
    for done in range(1, most_steps + 1):
        one_step()
        if done % _STEPS_A_LOOK == 0 and not going.any():
            break
