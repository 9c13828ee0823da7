"""Model files: safetensors, so that loading one never runs code, with a JSON description and a checksum."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "weights"
TRAIN_AGAIN = "Delete it to train again, or set model_dir to another folder."


@dataclass(frozen=True)
class Trained:
    """A network and its card: `architecture` rebuilds it, and the rest says how and for what it was trained."""

    network: nn.Module
    card: dict[str, Any]


def _checksum(tensors: dict[str, Tensor], description: str) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], card: dict[str, Any]) -> None:
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    description = json.dumps(card)
    metadata = {"format_version": str(FORMAT_VERSION), "card": description, "sha256": _checksum(tensors, description)}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(safetensors.torch.save(tensors, metadata))
    partial.replace(path)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        version, description = int(metadata["format_version"]), metadata["card"]
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The model {path} is damaged or is not an rmdl_task model ({error}). {TRAIN_AGAIN}"
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"The model {path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade rmdl_task."
        )
    if metadata.get("sha256") != _checksum(tensors, description):
        raise InputError(f"The model {path} is damaged: its checksum is wrong. {TRAIN_AGAIN}")
    return tensors, json.loads(description)


def save_model(path: Path, model: Trained) -> None:
    """Writes a network's weights and its card.

    Args:
        path: The safetensors file, which is replaced in one step.
        model: The network and its card.
    """
    write_tensors(path, model.network.state_dict(), model.card)


def load_model(path: Path, kind: str, build: Callable[..., nn.Module], device: torch.device) -> Trained:
    """Reads a model of this `kind`, whose network `build` makes. Raises `InputError` if it is damaged or another."""
    tensors, card = read_tensors(path)
    if card.get("kind") != kind:
        raise InputError(
            f"The model {path} is a {card.get('kind')}, where a {kind} is needed. Move it out of model_dir."
        )
    network = build(**card["architecture"])
    network.load_state_dict(tensors)
    return Trained(network.to(device).eval(), card)
