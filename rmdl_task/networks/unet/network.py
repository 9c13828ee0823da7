"""The residual U-Net with attention gates of Gustafsson et al. (2024), at any width."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import as_cells, as_image, convolution


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float, normalise: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, normalise=normalise),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            convolution(outputs, outputs, 3, normalise=normalise),
        )
        self.shortcut = convolution(inputs, outputs) if inputs != outputs else nn.Identity()

    def forward(self, image: Tensor) -> Tensor:
        return (self.body(image) + self.shortcut(image)).relu_()


class AttentionGate(nn.Module):
    """Lets the coarser level decide which cells of a skip connection pass (Oktay et al. 2018)."""

    def __init__(self, skip: int, coarse: int) -> None:
        super().__init__()
        self.score = nn.Sequential(
            convolution(skip + coarse, skip // 2), nn.ReLU(inplace=True), convolution(skip // 2, 1)
        )

    def forward(self, skip: Tensor, coarse: Tensor) -> Tensor:
        return torch.cat([skip * self.score(torch.cat([skip, coarse], 1)).sigmoid(), coarse], 1)


class UNet(nn.Module):
    """Maps (spectrum, cell, inputs) to (spectrum, cell, outputs). Each level after the first halves the cells."""

    def __init__(
        self, inputs: int, outputs: int, widths: Sequence[int], dropout: float = 0, normalise: bool = False
    ) -> None:
        super().__init__()
        self.width = widths[0]
        self.down = nn.ModuleList(ResidualBlock(a, b, dropout, normalise) for a, b in pairwise([inputs, *widths]))
        rising = list(pairwise(reversed(widths)))
        self.gates = nn.ModuleList(AttentionGate(skip, coarse) for coarse, skip in rising)
        self.up = nn.ModuleList(ResidualBlock(skip + coarse, skip, dropout, normalise) for coarse, skip in rising)
        self.head = convolution(widths[0], outputs)

    def forward(self, cells: Tensor) -> Tensor:
        image, skips = as_image(cells), []
        for level, block in enumerate(self.down):
            image = block(torch.maximum(image[:, :, ::2], image[:, :, 1::2]) if level else image)
            skips.append(image)
        for skip, gate, block in zip(reversed(skips[:-1]), self.gates, self.up, strict=True):
            image = block(gate(skip, functional.interpolate(image, scale_factor=(2, 1), mode="nearest")))
        return as_cells(self.head(image))
