"""Leaving the rare steps of a fit for later.

A step takes hundreds of operations, however few spectra need it. Noise alone sends a few spectra of every batch through
each rare step, such as a third component or an instrument term. So those spectra may be left out of their batch, and
fitted afresh together with their like from other batches.
"""

import torch
from torch import Tensor

from ..batched import where


class Postponed:
    """Which of `count` spectra are left for later: those that need a step which under `fewest` of them need."""

    def __init__(self, count: int, device: torch.device, fewest: int = 0) -> None:
        self.fewest, self.mask = fewest, torch.zeros(count, dtype=torch.bool, device=device)

    def rows_now(self, wanted: Tensor, pixel: Tensor | slice = slice(None)) -> Tensor:
        """The rows that take a step now: where it is `wanted`, or else none, if those are too few and are postponed.

        Args:
            wanted: A mask (row).
            pixel: (row): the place of each row among all the spectra.
        """
        rows = where(wanted & ~self.mask[pixel])
        if 0 < len(rows) < self.fewest:
            self.mask[pixel] |= wanted
            return rows[:0]
        return rows
