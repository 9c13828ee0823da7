"""Starting points for the fit of a blend, as the U-Net proposes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..batched import PerPixel
from .measure import MAX_COMPONENTS
from .thin_fit import ThinFit

Count = TypeVar("Count", int, Tensor)
POSITIONS = MAX_COMPONENTS * (MAX_COMPONENTS + 1) // 2


def first_position(count: Count) -> Count:
    """The row of `Proposals.depth` at which the positions for `count` components begin."""
    return count * (count - 1) // 2


@dataclass(frozen=True)
class Proposals(PerPixel):
    """For each number of components K, where the first, the second, ... of them lies if there are K."""

    depth: Tensor  # (position, pixel), in resolutions; the variance is in their square
    variance: Tensor
    odds: Tensor  # (K - 1, pixel): the probability of K components

    @classmethod
    def none(cls, pixels: int, device: torch.device) -> "Proposals":
        """Empty proposals, for pixels that the network has not seen."""
        return cls(*(torch.zeros(rows, pixels, device=device) for rows in (POSITIONS, POSITIONS, MAX_COMPONENTS)))

    def start(self, count: int, index: Tensor) -> Tensor:
        """Starting parameters (parameter, pixel) for a fit of screens.

        Args:
            count: The number of components.
            index: (pixel): their common spectral index.
        """
        rows = slice(first_position(count), first_position(count + 1))
        return torch.cat([self.depth[rows], self.variance[rows], index[None]])


Proposer = Callable[[ThinFit], Proposals]
