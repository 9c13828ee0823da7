"""Inverse-variance weights and weighted sums, in which flagged voxels count for nothing."""

import numpy as np
import torch

from ..faraday.band import TYPICAL_INDEX
from ..faraday.response import Response


def inverse_variance(values: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Returns 1 / sigma^2, with 0 where the values or their rms are not finite."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(1 / np.square(sigma) + 0 * values).nan_to_num_(0.0, 0.0, 0.0).numpy()


def weighted(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Multiplies values by their weights, with 0 for flags."""
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(values * weight).nan_to_num_(0.0, 0.0, 0.0).numpy()


def stokes_i_sums(response: Response, total: np.ndarray, sigma_i: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Sums over the channels that fit Stokes I with the weights and the spectral shape of Q and U.

    Any bias of those then cancels in P / I. `total`, its rms `sigma_i` and `weight` are (channel, ...).

    Returns:
        (3, ...): a, b and c, where a / b is Stokes I at lambda0^2, and c / b^2 its variance.
    """
    shape = (TYPICAL_INDEX * response.log_freq[:, 0]).exp().numpy()
    weight = weight * np.isfinite(total + sigma_i)
    parts = (weighted(total, weight), weight, np.square(weighted(sigma_i, weight)))
    gains = (shape, shape**2, shape**2 * float(response.variance_at_zero))
    return np.stack([np.tensordot(gain, part, 1) for gain, part in zip(gains, parts, strict=True)])
