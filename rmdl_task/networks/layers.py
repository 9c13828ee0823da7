"""One-dimensional layers, as 2-D ones on a single channels-last image: its rows are cells, its columns spectra.

A row then holds many spectra, which suits the kernels of CPUs and GPUs far better than many images of a few cells do.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


class _AlongCells(nn.Conv2d):
    """Its weights have the shape that model files store, (outputs, inputs, 1, kernel)."""

    def forward(self, image: Tensor) -> Tensor:
        # A dilation across one column changes nothing, but makes torch use the faster oneDNN for a 1x1 kernel too.
        dilation = (1, 2) if image.is_cpu else (1, 1)
        return functional.conv2d(image, self.weight.mT, self.bias, self.stride[::-1], self.padding[::-1], dilation)


def convolution(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, normalise: bool = False) -> nn.Module:
    layer = _AlongCells(inputs, outputs, (1, kernel), (1, stride), (0, kernel // 2), bias=not normalise)
    layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs)) if normalise else layer


class HalvingMaximum(nn.Module):
    """The maximum of each even cell and its two neighbours. `nn.MaxPool2d` is slower, as it finds the places too."""

    def forward(self, image: Tensor) -> Tensor:
        even, odd = image[:, :, ::2], image[:, :, 1::2]
        highest = even.clone(memory_format=torch.channels_last)
        highest[:, :, : odd.shape[2]].clamp_min_(odd)
        highest[:, :, 1:].clamp_min_(odd[:, :, : even.shape[2] - 1])
        return highest


class FlatSpectra(nn.Module):
    """From the image to (spectrum, feature x cell)."""

    def forward(self, image: Tensor) -> Tensor:
        return image[0].permute(2, 0, 1).flatten(1)


def as_image(cells: Tensor) -> Tensor:
    """(spectrum, cell, feature) to channels-last (1, feature, cell, spectrum)."""
    return cells.transpose(0, 1).contiguous()[None].permute(0, 3, 1, 2)


def as_cells(image: Tensor) -> Tensor:
    return image[0].permute(2, 1, 0)


def with_context(cells: Tensor, context: Tensor) -> Tensor:
    """Repeats each spectrum's numbers (spectrum, feature) in all of its cells. `as_image` need not copy the result."""
    return torch.cat([cells.transpose(0, 1), context.expand(cells.shape[1], -1, -1)], 2).float().transpose(0, 1)
