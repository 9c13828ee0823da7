"""One-dimensional layers, as 2-D ones of height 1: only those have fast channels-last kernels on CPUs and GPUs."""

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, normalise: bool = False) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, (1, kernel), (1, stride), (0, kernel // 2), bias=not normalise)
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs)) if normalise else layer


def as_image(cells: Tensor) -> Tensor:
    """(spectrum, cell, feature) to channels-last (spectrum, feature, 1, cell), without a copy."""
    return cells[:, None].permute(0, 3, 1, 2)


def as_cells(image: Tensor) -> Tensor:
    return image[:, :, 0].transpose(1, 2)


def with_context(cells: Tensor, context: Tensor) -> Tensor:
    """Repeats each spectrum's numbers (spectrum, feature) in all of its cells."""
    return torch.cat([cells, context[:, None].expand(-1, cells.shape[1], -1)], 2).float()
