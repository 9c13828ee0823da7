"""The inception network of Brown et al. (2019), at any width."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import FlatSpectra, HalvingMaximum, as_image, convolution


class InceptionBlock(nn.Module):
    """Five branches side by side, each with stride 2: a 1x1, three kernels behind one 1x1, and a pooled 1x1."""

    def __init__(self, inputs: int, filters: int, bottleneck: int, kernels: Sequence[int], normalise: bool) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
            return nn.Sequential(convolution(inputs, outputs, kernel, stride, normalise), nn.ReLU(inplace=True))

        self.direct = layer(inputs, filters, 1, 2)
        self.bottleneck = layer(inputs, bottleneck, 1, 1)
        self.kernels = nn.ModuleList(layer(bottleneck, filters, kernel, 2) for kernel in kernels)
        self.pooled = nn.Sequential(HalvingMaximum(), layer(inputs, filters, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        narrow = self.bottleneck(image)
        return torch.cat([self.direct(image), *(branch(narrow) for branch in self.kernels), self.pooled(image)], 1)


class Inception(nn.Module):
    """Maps (spectrum, cell, inputs) to one logit a class."""

    def __init__(
        self,
        inputs: int,
        cells: int,
        classes: int,
        filters: int,
        bottleneck: int,
        kernels: Sequence[int],
        summary: int,
        dense: int,
        dropout: float = 0,
        normalise: bool = False,
    ) -> None:
        super().__init__()
        self.width, joined = bottleneck, filters * (len(kernels) + 2)
        self.layers = nn.Sequential(
            *(InceptionBlock(size, filters, bottleneck, kernels, normalise) for size in (inputs, joined, joined)),
            convolution(joined, summary, normalise=normalise),
            nn.ReLU(inplace=True),
            FlatSpectra(),
            nn.Linear(summary * -(-cells // 8), dense),
            nn.Dropout(dropout),
            nn.ReLU(inplace=True),
            nn.Linear(dense, dense),
            nn.Dropout(dropout),
            nn.ReLU(inplace=True),
            nn.Linear(dense, classes),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and not normalise:
                # Torch's default shrinks the signal at each layer, which only normalisation would undo.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, cells: Tensor) -> Tensor:
        return self.layers(as_image(cells))
