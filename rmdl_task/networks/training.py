"""The one training loop: mini-batches, validation, the best epoch kept, and a checkpoint to resume from."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from .gradients import Examples, Loss, eager, replayed
from .model_file import read_tensors, write_tensors

log = logging.getLogger(__name__)
History = dict[str, list[float]]  # an entry an epoch; `validation` starts with the untrained network's
Watcher = Callable[[nn.Module, History], None]  # is shown the best network so far, after each epoch

_TIMED_STEPS = (2, 6)
_CHECKPOINT_EVERY_S = 60.0  # one of the full-size U-Net is 200 MB
# On an H100 compiling takes a minute, and saves 5 ms in each step of the full-size U-Net.
_STEPS_WORTH_COMPILING = 10_000
_REPLAYED_VALIDATION_BATCHES = 8  # at once, since they are launched kernel by kernel
_PLATEAU_PATIENCE, _PLATEAU_FACTOR, _PLATEAU_FLOOR = 5, 0.1, 0.01


@dataclass(frozen=True)
class Schedule:
    """The length, batch size, optimiser and learning rate of a training run."""

    epochs: int
    batch: int
    learning_rate: float
    decay: Literal["cosine", "plateau", "none"] = "cosine"
    optimiser: Literal["adam", "sgd"] = "adam"
    clip_gradient: bool = True

    def rate(self, progress: float, validation: list[float]) -> float:
        """The learning rate. It depends on the history alone, so that a resumed run follows the same course."""
        if self.decay == "cosine":
            return self.learning_rate * min(1, 0.05 + progress / 0.02) * (1 + math.cos(math.pi * progress)) / 2
        factor, best, stalled = 1.0, math.inf, 0
        for loss in validation[1:] if self.decay == "plateau" else []:
            best, stalled = (loss, 0) if loss < best * (1 - 1e-4) else (best, stalled + 1)
            if stalled > _PLATEAU_PATIENCE:
                factor, stalled = max(factor * _PLATEAU_FACTOR, _PLATEAU_FLOOR), 0
        return self.learning_rate * factor


def split(examples: Examples, *shares: float) -> list[list[Tensor]]:
    """Consecutive parts with these shares of the examples, and a last with the rest."""
    ends = [round(len(examples[0]) * sum(shares[: part + 1])) for part in range(len(shares))]
    return [list(part) for part in zip(*(tensor.tensor_split(ends) for tensor in examples), strict=True)]


@torch.no_grad()
def mean_loss(network: nn.Module, loss: Loss, examples: Examples, batch: int) -> float:
    network.eval()
    batches = zip(*(tensor.split(batch) for tensor in examples), strict=True)
    return float(sum(loss(network, part) * len(part[0]) for part in batches)) / len(examples[0])


class _Run:
    """Everything that a checkpoint holds."""

    def __init__(self, network: nn.Module, schedule: Schedule, identity: str) -> None:
        self.network, self.identity = network, f"{identity} {asdict(schedule)}"
        self.optimiser: torch.optim.Optimizer = (
            torch.optim.Adam(network.parameters(), fused=next(network.parameters()).is_cuda)
            if schedule.optimiser == "adam"
            else torch.optim.SGD(network.parameters(), momentum=0.9, nesterov=True)
        )
        self.history: History = {"training": [], "validation": [], "learning_rate": []}
        self.best: dict[str, Tensor] = {}

    def record(self, validation: float) -> None:
        if validation < min(self.history["validation"], default=math.inf):
            self.best = {name: tensor.clone() for name, tensor in self.network.state_dict().items()}
        self.history["validation"].append(validation)

    def save(self, path: Path) -> None:
        groups = {"now": self.network.state_dict(), "best": self.best, **self.optimiser.state_dict()["state"]}
        tensors = {f"{group}/{name}": tensor for group, held in groups.items() for name, tensor in held.items()}
        write_tensors(path, tensors, {"kind": "checkpoint", "identity": self.identity, "history": self.history})

    def resume(self, path: Path) -> None:
        tensors, card = read_tensors(path)
        if card.get("identity") != self.identity:
            log.info("%s is from other data or settings; training starts afresh.", path)
            return
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = tensor
        self.network.load_state_dict(groups.pop("now"))
        self.best, self.history = groups.pop("best"), card["history"]
        parameters = list(self.network.parameters())
        # Fused optimisers need their state laid out in memory as the parameters are.
        state = {
            int(number): {
                name: torch.empty_like(parameters[int(number)]).copy_(value) if value.ndim else value
                for name, value in held.items()
            }
            for number, held in groups.items()
        }
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": state})
        log.info("Resuming from %s after epoch %d.", path, len(self.history["training"]))


def train(
    network: nn.Module,
    loss: Loss,
    training: Examples,
    validation: Examples,
    schedule: Schedule,
    seed: int,
    checkpoint: Path | None = None,
    identity: str = "",
    replay: bool = False,
    watch: Watcher | None = None,
) -> History:
    """Leaves `network` with the weights that validated best, which may be those that it came with.

    `replay` is quicker on a GPU, for a loss that `gradients.replayed` can record.
    """
    device = training[0].device
    run = _Run(network, schedule, f"{identity} {seed} {len(training[0])}")
    if checkpoint and checkpoint.exists():
        run.resume(checkpoint)
    replay = replay and device.type == "cuda"
    validation_batch = schedule.batch * (_REPLAYED_VALIDATION_BATCHES if replay else 1)
    if not run.best:
        run.record(mean_loss(network, loss, validation, validation_batch))
    first_epoch = len(run.history["training"])
    batch = min(schedule.batch, len(training[0]))
    steps = len(training[0]) // batch
    watched = copy.deepcopy(network).eval() if watch else network
    if replay:
        compiled = (schedule.epochs - first_epoch) * steps >= _STEPS_WORTH_COMPILING
        backward = replayed(network, loss, training, batch, compiled)
    else:
        backward = eager(network, loss, training)
    saved_at = timed_from = time.monotonic()

    for epoch in range(first_epoch, schedule.epochs):
        torch.manual_seed(seed * 100_003 + epoch)
        network.train()
        total = torch.zeros((), device=device)
        order = torch.randperm(len(training[0]), device=device)[: steps * batch]
        for step, rows in enumerate(order.split(batch)):
            rate = schedule.rate((epoch + step / steps) / schedule.epochs, run.history["validation"])
            run.optimiser.param_groups[0]["lr"] = rate
            total += backward(rows)
            if schedule.clip_gradient:
                nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            run.optimiser.step()
            taken = (epoch - first_epoch) * steps + step
            if taken in _TIMED_STEPS and device.type == "cuda":
                torch.cuda.synchronize(device)
            if taken == _TIMED_STEPS[0]:
                timed_from = time.monotonic()
            elif taken == _TIMED_STEPS[1]:
                step_s = (time.monotonic() - timed_from) / (_TIMED_STEPS[1] - _TIMED_STEPS[0])
                left = schedule.epochs - first_epoch
                log.info("Training %d epochs on %s will take about %.1f min.", left, device, left * steps * step_s / 60)
        run.history["training"].append(float(total) / steps)
        run.history["learning_rate"].append(rate)
        run.record(mean_loss(network, loss, validation, validation_batch))
        losses = run.history["training"][-1], run.history["validation"][-1]
        log.info("Epoch %d of %d: loss %.4g, validation %.4g.", epoch + 1, schedule.epochs, *losses)
        if checkpoint and (epoch == first_epoch or time.monotonic() - saved_at > _CHECKPOINT_EVERY_S):
            run.save(checkpoint)
            saved_at = time.monotonic()
        if watch:
            watched.load_state_dict(run.best)
            watch(watched, run.history)

    network.load_state_dict(run.best)
    network.eval().zero_grad()
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return run.history


def forward(network: nn.Module, inputs: Tensor) -> Tensor:
    """For use in a loss: the network alone runs in bfloat16 on a GPU that has it."""
    with torch.autocast("cuda", torch.bfloat16, enabled=inputs.is_cuda and torch.cuda.is_bf16_supported(False)):
        return network(inputs).float()
