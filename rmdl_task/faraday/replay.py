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
_THREAD = threading.local()  # its `_Workspace` for each device


class _Workspace:
    """A thread's stream for recording, and its last graph, whose memory the next one takes over."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would empty the allocator's cache each time.
        with _RECORDING, torch.cuda.stream(self.stream):
            graph.capture_begin(self.graph.pool() if self.graph else None, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
            self.graph = graph
        return graph


def _recorded(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if str(device) not in (workspaces := vars(_THREAD)):
        workspaces[str(device)] = _Workspace(device)
    with torch.cuda.device(device):
        return workspaces[str(device)].record(work).replay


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
