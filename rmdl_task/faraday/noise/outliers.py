"""What stands out from the noise in a residual: its chi^2 as a whole, and single channels."""

import math
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

from .median import median_variance

FALSE_OUTLIER_RATE = 1e-3  # of clean spectra that lose a channel
_WIDEST = 3  # channels: Hanning smoothing spreads one bad channel over three
# Chosen ratios of an outlier's power to that of the channels around it. No Faraday structure falls by the first over a
# few narrow channels. Across wide ones it may pass through a null, so there the second applies, to the highest of the
# channels around.
_OVER_SHOULDER, _OVER_WIDE_SHOULDER = 6.0, 16.0
_NARROW = 0.015  # half a channel, in inverse resolutions: a component 4 resolutions off turns by 1 rad in 4 of them


def misfit_sigma(chi2: Tensor, dof: Tensor) -> Tensor:
    """Converts chi^2 to the Gaussian deviate with the same tail probability (Wilson and Hilferty 1931).

    Args:
        chi2: Values of chi^2, in any shape.
        dof: Their degrees of freedom, which broadcast against them.
    """
    dof = dof.clamp_min(1)
    spread = 2 / (9 * dof)
    return ((chi2 / dof) ** (1 / 3) - 1 + spread) / spread.sqrt()


def chi2_threshold(dof: Tensor, rate: float) -> Tensor:
    """The chi^2 with `dof` degrees of freedom that noise exceeds in `rate` of all trials: `misfit_sigma` inverted."""
    spread = 2 / (9 * dof)
    return dof * (1 - spread + NormalDist().inv_cdf(1 - rate) * spread.sqrt()) ** 3


def outlier_chi2(channels: int) -> float:
    """The |Q + iU|^2 / sigma^2 that noise exceeds in any of so many channels, in `FALSE_OUTLIER_RATE` of spectra."""
    return 2 * math.log(channels / FALSE_OUTLIER_RATE)


def typical_variance(power: Tensor, valid: Tensor) -> Tensor:
    """Estimates the variance of Q or U from the median power of a spectrum's channels.

    Args:
        power: |Q + iU|^2, (channel, pixel), in units of the stated variance.
        valid: (channel, pixel): the values that count.

    Returns:
        (pixel), in units of the stated variance, and at least 1.
    """
    return median_variance(power.where(valid, torch.nan), 0).nan_to_num(1.0).clamp_min(1)


def isolated_outliers(power: Tensor, valid: Tensor, half_width: Tensor) -> Tensor:
    """(channel, pixel): where the residual's `power` is far above both its median and the channels around.

    `half_width` is as in `Response`.
    """
    padded, channels = functional.pad(power, (0, 0, _WIDEST + 1, _WIDEST + 1)), len(power)
    steps = [[padded[_WIDEST + 1 + side * step :][:channels] for step in range(2, _WIDEST + 2)] for side in (-1, 1)]
    around = torch.stack([torch.stack(side) for side in steps])
    shoulder = torch.where(
        half_width < _NARROW, _OVER_SHOULDER * around.amin(1).amax(0), _OVER_WIDE_SHOULDER * around.amax((0, 1))
    )
    return (power > outlier_chi2(channels) * typical_variance(power, valid)) & (power > shoulder)
