"""Choosing a torch device and its precision, and fitting batches into its memory."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError
from .layers import with_context

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_SMALLEST_BATCH, _SMALLEST_CHUNK = 64, 8
_starting: list[threading.Thread] = []


def choose_device(name: str) -> torch.device:
    """The torch device of this name; `auto` is a GPU if there is one. Raises `InputError` for a missing GPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device = {name}, but torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Use device = auto or cpu, or install a CUDA build of torch on a machine with a GPU."
        )
    return device


def _start(device: torch.device) -> None:
    """Makes the device's context, and has it load the libraries for products, convolutions and transforms."""
    with suppress(RuntimeError):  # the run meets the same fault, and reports it
        image = torch.ones(1, 8, 8, 8, device=device)
        torch.fft.rfft(functional.conv2d(image @ image, image)).cpu()


def start_in_background(device: torch.device) -> None:
    """Starts a GPU in another thread. That takes seconds, which need not hold up work on the CPU."""
    if device.type == "cuda":
        torch.cuda.init()  # here: it loads libraries while it holds Python's lock, which could deadlock another thread
        _starting.append(threading.Thread(target=_start, args=(device,)))
        _starting[-1].start()


def wait_for_start() -> None:
    """Waits until `start_in_background` has finished."""
    while _starting:
        _starting.pop().join()


def _precision_switches() -> list[tuple[object, str, object]]:
    """Each owner, the name of its switch, and the value for full float32."""
    cuda, cudnn, mkldnn = (getattr(torch.backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    if not hasattr(cudnn, "conv"):  # before torch 2.9
        return [(cuda.matmul, "allow_tf32", False), (cudnn, "allow_tf32", False)]
    return [(owner, "fp32_precision", "ieee") for owner in (cuda.matmul, cudnn.conv, mkldnn.matmul, mkldnn.conv)]


def use_full_precision() -> Callable[[], None]:
    """Forbids TF32 and bfloat16 in float32 products and convolutions. Returns a function that undoes it.

    Torch's default on a GPU keeps 10 bits in convolutions, and a calling program may have asked for the same in
    products. Results would then differ between devices.
    """
    switches = _precision_switches()
    before = [getattr(owner, name) for owner, name, _ in switches]

    def put(values: list[object]) -> None:
        for (owner, name, _), value in zip(switches, values, strict=True):
            setattr(owner, name, value)

    put([value for _, _, value in switches])
    return lambda: put(before)


def batch_size(device: torch.device, bytes_each: int, host_bytes: int) -> int:
    """Computes how many spectra to work on at once.

    Args:
        device: On a GPU, a batch may take a third of its memory.
        bytes_each: The peak memory for one spectrum.
        host_bytes: The memory that a batch may take on a CPU.
    """
    budget = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else host_bytes
    return max(_SMALLEST_BATCH, budget // bytes_each)


def in_batches(work: Callable[[slice], Result], count: int, size: int) -> Iterator[Result]:
    """Yields the results of `work` on equal batches, halving them whenever the device runs out of memory.

    Args:
        work: It takes the slice of the items in one batch.
        count: The number of items.
        size: The most items in a batch.
    """
    size = -(-count // -(-count // size)) if count else size
    start = 0
    while start < count:
        try:
            result = work(slice(start, min(start + size, count)))
        except torch.OutOfMemoryError:
            if size <= _SMALLEST_BATCH:
                raise
            size = -(-size // 2)
            log.info("The device is out of memory; going on with %d spectra a batch.", size)
        else:
            start += size
            yield result


@torch.no_grad()
def predict(network: nn.Module, cells: Tensor, context: Tensor | None = None) -> Tensor:
    """Runs a trained network, in chunks whose activations stay in a CPU's cache or a GPU's memory.

    Args:
        cells: Its inputs, (spectrum, cell, feature).
        context: Further inputs (spectrum, feature), which are the same in all cells.
    """
    values_each = cells.shape[1] * int(network.width)  # type: ignore[arg-type]
    largest_chunk = max(_SMALLEST_CHUNK, 2 ** int(math.log2((2**26 if cells.is_cuda else 2**20) / values_each)))
    outputs, start = [], 0
    while start < len(cells):
        # Each new size of input makes the libraries plan every layer afresh, so there are few: powers of 4.
        left, size = len(cells) - start, largest_chunk
        while size > max(2 * left, 4 * _SMALLEST_CHUNK - 1):
            size //= 4
        rows = slice(start, start := start + size)
        inputs = cells[rows] if context is None else with_context(cells[rows], context[rows])
        outputs.append(network(inputs if left >= size else functional.pad(inputs, (0, 0, 0, 0, 0, size - left)))[:left])
    return torch.cat(outputs)
