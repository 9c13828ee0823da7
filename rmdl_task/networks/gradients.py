"""A mini-batch's loss and gradients: step by step, or replayed on a GPU from a recording."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
Examples = Sequence[Tensor]  # tensors whose first axis is the example
Loss = Callable[[nn.Module, Examples], Tensor]
# From the rows of a mini-batch to its loss. It leaves the gradients in the network's parameters.
Backward = Callable[[Tensor], Tensor]

_WARM_UP_STEPS = 3  # libraries allocate and tune in their first calls, which a recording must not hold


def eager(network: nn.Module, loss: Loss, examples: Examples) -> Backward:
    def backward(rows: Tensor) -> Tensor:
        value = loss(network, [tensor[rows] for tensor in examples])
        network.zero_grad()
        value.backward()
        return value.detach()

    return backward


def _compiled(network: nn.Module, loss: Loss, examples: Examples, rows: Tensor) -> Backward:
    """With normalisation, dropout and activation fused, so that the activations cross memory fewer times."""
    log.info("Compiling the network for the GPU, which takes about a minute.")
    try:
        backward = eager(torch.compile(network, dynamic=False), loss, examples)  # type: ignore[arg-type]
        backward(rows)
    except RuntimeError as error:  # it needs Triton, a C compiler and a recent GPU
        log.info("Training without compiling, which failed: %s", str(error).partition("\n")[0])
        return eager(network, loss, examples)
    return backward


def replayed(network: nn.Module, loss: Loss, examples: Examples, batch: int, compiled: bool) -> Backward:
    """Recorded once as a CUDA graph, since launching a step's many small kernels takes longer than running them.

    The loss must do the same work for every mini-batch, and never wait for a value from the GPU.
    """
    rows = torch.arange(batch, device=examples[0].device)
    before = {name: tensor.clone() for name, tensor in network.train().state_dict().items()}
    with torch.cuda.device(rows.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            backward = _compiled(network, loss, examples, rows) if compiled else eager(network, loss, examples)
            for _ in range(_WARM_UP_STEPS):
                backward(rows)
        with torch.cuda.graph(graph, stream=stream):
            value = backward(rows)
    network.load_state_dict(before)  # warming up has moved the statistics of batch normalisation
    for parameter in network.parameters():
        if parameter.grad is not None:
            # Fused optimisers compare strides even along axes of length 1, where the compiler chooses its own.
            parameter.grad = parameter.grad.as_strided(parameter.shape, parameter.stride())

    def replay(chosen: Tensor) -> Tensor:
        rows.copy_(chosen)
        graph.replay()
        return value

    return replay
