"""The sampler's random numbers. Every spectrum gets the same ones, so its result does not depend on its batch."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

COUNT = 2**17  # more than any run of the sampler draws


@lru_cache(maxsize=16)
def uniform(seed: int, rows: int, device: torch.device) -> Tensor:
    """(row, `COUNT`): a scrambled Sobol sequence in float64, inside the unit cube. It must not be changed."""
    with torch.device("cpu"):  # it runs nowhere else
        points = SobolEngine(rows, scramble=True, seed=seed).draw(COUNT, dtype=torch.float64)
    return points.T.clamp(1e-9, 1 - 1e-9).contiguous().to(device)
