"""The few operations for which torch's plain call is slow on a CPU, in forms that are two to ten times faster there.

Where that form is numpy's, it works on the tensor's own memory. A GPU and training use torch's.
"""

import math

import numpy as np
import torch
from torch import Tensor

ROW_BLOCK = 32  # torch works through a row so many values at a time, and through what is left over one by one
_FEW_VALUES, _FEW_PIXELS = 2**11, 2**7  # under which the call through numpy costs more than it saves
_SHORT_ROW = 128  # a power of 2
_MOST_PLAIN_TERMS = 128  # numpy adds the terms of a sum one after another, which loses digits in a longer one


def _suits_numpy(*tensors: Tensor) -> bool:
    return all(values.dim() and not (values.is_cuda or values.requires_grad) for values in tensors)


def cos_sin(angle_rad: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and the sine of each value."""
    if angle_rad.numel() < _FEW_VALUES or not _suits_numpy(angle_rad) or angle_rad.dtype != torch.float32:
        return angle_rad.cos(), angle_rad.sin()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.cos(angle_rad.numpy())), torch.from_numpy(np.sin(angle_rad.numpy()))


def exp(values: Tensor) -> Tensor:
    """The exponential of each value."""
    return (values * math.log2(math.e)).exp2_()


def log(values: Tensor) -> Tensor:
    """The natural logarithm of each value."""
    if not _suits_numpy(values):
        return values.log()
    with np.errstate(divide="ignore", invalid="ignore"):
        return torch.from_numpy(np.log(values.numpy()))


def expm1(values: Tensor) -> Tensor:
    """exp(x) - 1, for values that are not positive."""
    return torch.from_numpy(np.expm1(values.numpy())) if _suits_numpy(values) else values.expm1()


def asinh(values: Tensor) -> Tensor:
    """The inverse hyperbolic sine, for values from 0 to 1e19."""
    square = values.square()
    return (values + square / (1 + (1 + square).sqrt())).log1p()


def squared_modulus(values: Tensor) -> Tensor:
    """Of complex values."""
    if not _suits_numpy(values):
        return values.real.square() + values.imag.square()
    return torch.from_numpy(np.abs(values.numpy())).square_()


def highest_cell(values: Tensor) -> Tensor:
    """(row): the place of the maximum in each row of float32 values that are not negative, to 1 part in 65,000."""
    if not _suits_numpy(values):
        return values.argmax(1)
    if values.shape[1] > _SHORT_ROW:
        return torch.from_numpy(values.numpy().argmax(1))
    # Such floats are ordered as their bits are. With the place in the last bits, the maximum itself says where it is.
    places = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    highest = (values.view(torch.int32) | (_SHORT_ROW - 1)).sub_(places).amax(1)
    return (~highest & (_SHORT_ROW - 1)).long()


def lower_median(values: Tensor, axis: int) -> Tensor:
    """Along that axis, without the NaNs. Of an even number of values, it is the lower of the middle two."""
    if not _suits_numpy(values) or not values.numel():
        return values.nanmedian(axis).values
    ordered = np.array(values.movedim(axis, -1).numpy(), order="C")
    ordered.sort()  # NaNs sort last
    middle = (np.count_nonzero(ordered == ordered, -1, keepdims=True) - 1) // 2
    return torch.from_numpy(np.take_along_axis(ordered, middle, -1))[..., 0]


def summed_product(first: Tensor, second: Tensor) -> Tensor:
    """(..., pixel): the sum over channels of the product of two (..., channel, pixel) tensors, which broadcast."""
    if first.shape[-2] > _MOST_PLAIN_TERMS or first.shape[-1] < _FEW_PIXELS or not _suits_numpy(first, second):
        return (first * second).sum(-2)
    return torch.from_numpy(np.einsum("...cp,...cp->...p", first.numpy(), second.numpy()))
