"""Small-matrix algebra over many pixels at once.

The pixel axis is always last, so that every step is one long vector operation on a CPU or a GPU.
A complex spectrum is a real tensor of shape (..., 2, channel, pixel).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .vectorised import summed_product

Result = TypeVar("Result")
# Up to this many products, one operation on all of them beats a loop over rows, which needs only half of them.
_CPU_AT_ONCE, _GPU_AT_ONCE = 2**17, 2**28
_LAPACK_PIXELS = 64  # measured on one x86 core, as are the sizes beside it
_CPU_BLOCK_VALUES = 3 * 2**15  # in one array: the dozens that a step makes then stay in the cache


@dataclass(frozen=True)
class PerPixel:
    """A record whose tensors, its own and those of records within it, end in the pixel axis."""

    def mapped(self, change: Callable[..., Tensor], *others: Self) -> Self:
        """The record with `change` applied to each tensor. It is also given the same tensor of any `others`."""
        return type(self)(
            **{
                name: _mapped(getattr(self, name), change, *[getattr(other, name) for other in others])
                for name in self.__dataclass_fields__
            }
        )

    def take(self, pixels: Tensor | slice) -> Self:
        """The record for these pixels alone: a copy for indices (pixel), and a view for a slice."""
        return self.mapped(lambda values: take(values, pixels))

    def put(self, pixels: Tensor, other: Self) -> None:
        """Overwrites some pixels in place.

        Args:
            pixels: Their indices.
            other: A record of the same kind, with one pixel for each index.
        """
        self.mapped(lambda target, source: target.scatter_(-1, pixels.expand_as(source), source), other)

    def compacted(self, kept: Tensor) -> Self:
        """The record for the pixels in the mask `kept`, in another order. The values of the others are lost.

        If most are kept, nothing is copied but the last few pixels, which take the places of those that are dropped.
        """
        count = len(places := where(kept))
        if 2 * count < len(kept):
            return self.take(places)
        gaps = where(~kept[:count])
        if len(gaps):
            self.put(gaps, self.take(places[-len(gaps) :]))
        return self.take(slice(count))


class SparseRows:
    """A matrix (row, channel) that is mostly 0. Called on (channel, pixel) values, it gives its product with them."""

    def __init__(self, matrix: Tensor) -> None:
        rows, self._channels = matrix.nonzero().T.contiguous()
        self._starts = torch.searchsorted(rows, torch.arange(len(matrix), device=rows.device))
        self._factors = matrix[rows, self._channels]

    def __call__(self, values: Tensor) -> Tensor:
        return functional.embedding_bag(
            self._channels, values, self._starts, mode="sum", per_sample_weights=self._factors.to(values.dtype)
        )


def _mapped(part: Any, change: Callable[..., Tensor], *others: Any) -> Any:
    """`PerPixel.mapped` for a tensor, a record or a tuple of those. Anything else is the same for all pixels."""
    if isinstance(part, Tensor):
        return change(part, *others)
    if isinstance(part, PerPixel):
        return part.mapped(change, *others)
    if type(part) is tuple:
        return tuple(_mapped(one, change, *rest) for one, *rest in zip(part, *others, strict=True))
    return part


def in_blocks(work: Callable[..., Result], like: Tensor, *arguments: Tensor | PerPixel, copies: float = 1) -> Result:
    """`work(*arguments)`, which a CPU does for a few pixels at a time, so that its arrays stay in the cache.

    Args:
        work: It treats each pixel by itself, and returns tensors or records that end in the pixel axis.
        like: (..., pixel). The arrays that `work` makes are about `copies` times as large as this.
        arguments: They end in the pixel axis.
    """
    pixels, blocks = like.shape[-1], round(copies * like.numel() / _CPU_BLOCK_VALUES)
    if blocks < 2 or like.is_cuda:
        return work(*arguments)
    size = -(-pixels // blocks)
    for start in range(0, pixels, size):
        cut = slice(start, start + size)
        block = work(*_mapped(arguments, partial(take, pixels=cut)))
        if not start:
            whole = _mapped(block, lambda values: values.new_empty(*values.shape[:-1], pixels))
        _mapped(whole, lambda target, source, cut=cut: target[..., cut].copy_(source), block)
    return whole


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`torch.cat`, which does not copy a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def take(values: Tensor, pixels: Tensor | slice) -> Tensor:
    """A copy of these pixels; or a view, for a slice."""
    if isinstance(pixels, slice):
        return values[..., pixels]
    # On a CPU this is several times faster than index_select along the last axis.
    return values.gather(-1, pixels.expand(*values.shape[:-1], -1))


def where(condition: Tensor) -> Tensor:
    """The indices at which a mask of one axis is true."""
    return condition.nonzero()[:, 0]


def anywhere(mask: Tensor) -> bool:
    """Whether to do work that matters only where `mask` is true. On a GPU always, as checking would take longer."""
    return mask.is_cuda or bool(mask.any())


def times_i(spectrum: Tensor) -> Tensor:
    """i times complex spectra (..., 2, channel, pixel)."""
    return torch.stack([-spectrum[..., 1, :, :], spectrum[..., 0, :, :]], -3)


def times(spectrum: Tensor, real: Tensor, imag: Tensor) -> Tensor:
    """Multiplies complex spectra by complex factors.

    Args:
        spectrum: (..., 2, channel, pixel), the shape of the result too.
        real, imag: The parts of the factors, which broadcast against (..., channel, pixel).
    """
    re, im = spectrum.unbind(-3)
    product = spectrum * real.unsqueeze(-3)
    product.select(-3, 0).addcmul_(im, imag, value=-1)
    product.select(-3, 1).addcmul_(re, imag)
    return product


def scaled(spectra: Tensor, amplitude: Tensor) -> Tensor:
    """Multiplies each complex spectrum by one complex amplitude.

    Args:
        spectra: (component, 2, channel, pixel), the shape of the result too.
        amplitude: (component, 2, pixel).
    """
    return times(spectra, *amplitude.unsqueeze(2).unbind(1))


def power(spectrum: Tensor) -> Tensor:
    """(..., pixel): |Q + iU|^2 of spectra (..., 2, channel, pixel), summed over the channels."""
    return in_blocks(lambda block: block.square().sum((-3, -2)), spectrum, spectrum, copies=1 / 4)


def channel_power(spectrum: Tensor) -> Tensor:
    """(channel, pixel): |Q + iU|^2 of a (2, channel, pixel) spectrum."""
    return (spectrum[0] * spectrum[0]).addcmul_(spectrum[1], spectrum[1])


def inner(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the sum over channels of conj(first) * second.

    Args:
        first, second: Complex spectra (..., 2, channel, pixel), which broadcast.

    Returns:
        The real and the imaginary part, each (..., pixel).
    """
    (a, b), (c, d) = first.unbind(-3), second.unbind(-3)
    return (a * c).addcmul_(b, d).sum(-2), (a * d).addcmul_(b, c, value=-1).sum(-2)


def without_common(spectrum: Tensor, common: Tensor | None) -> Tensor:
    """Multiplies spectra by 1 - V V^H, which integrates out the instrument terms: see `Spectra.common`.

    Args:
        spectrum: Whitened spectra (..., 2, channel, pixel), the shape of the result too.
        common: V, as (column, 2, channel, pixel or 1); or None, which changes nothing.
    """
    if common is None:
        return spectrum
    if len(common) == 1 or common.is_cuda:
        columns = common.view(len(common), *[1] * (spectrum.dim() - 3), *common.shape[1:])
        real, imag = inner(columns, spectrum)
        along = times(columns, real.unsqueeze(-2), imag.unsqueeze(-2))
        return spectrum - (along.sum(0) if len(common) > 1 else along[0])
    # Many columns are faster on a CPU as real matrices, whose rows are the columns and i times the columns.
    basis = pixels_first(common)
    basis = torch.cat([basis, torch.stack([-basis[:, :, 1], basis[:, :, 0]], 2)], 1).flatten(2)
    if len(basis) == 1:
        flat = spectrum.flatten(-3, -2)
        return (flat - basis[0].T @ (basis[0] @ flat)).view(spectrum.shape)
    rows = pixels_first(spectrum.reshape(-1, *spectrum.shape[-3:])).flatten(2)
    return (rows - rows @ basis.mT @ basis).flatten(1).T.reshape(spectrum.shape).contiguous()


def pixels_first(spectra: Tensor) -> Tensor:
    """(..., pixel) as a contiguous (pixel, ...). Torch transposes a plain matrix several times faster."""
    return spectra.flatten(0, -2).T.contiguous().unflatten(1, spectra.shape[:-1])


def complex_gram(columns: Tensor) -> Tensor:
    """Inner products of spectra (column, 2, channel, pixel), as complex128 (pixel, column, column) for torch.linalg."""
    rows = pixels_first(columns).flatten(1, 2)
    real = (rows @ rows.mT).double()
    return torch.complex(real[:, ::2, ::2] + real[:, 1::2, 1::2], real[:, ::2, 1::2] - real[:, 1::2, ::2])


def gram(columns: Tensor) -> Tensor:
    """Real inner products (column, column, pixel) of spectra shaped (column, 2, channel, pixel)."""
    flat, count = columns.flatten(1, 2), columns.shape[0]
    if count * flat.numel() <= (_GPU_AT_ONCE if flat.is_cuda else _CPU_AT_ONCE):
        return (flat.unsqueeze(1) * flat).sum(2)
    products = flat.new_empty(count, count, flat.shape[-1])
    for row in range(count):
        products[row, row:] = products[row:, row] = summed_product(flat[row:], flat[row])
    return products


def _suits_lapack(matrix: Tensor, count: int) -> bool:
    """For few pixels, a library that takes them one by one beats several operations for each unknown."""
    return count > 2 and matrix.shape[-1] <= _LAPACK_PIXELS and not matrix.is_cuda


def _solved(matrices: Tensor, columns: Tensor) -> Tensor:
    """Solves linear systems whose pixel axis is first, giving 0 where one is singular."""
    return torch.linalg.solve_ex(matrices, columns).result.nan_to_num_(0.0, 0.0, 0.0)


def eliminate(matrix: Tensor, count: int) -> Tensor:
    """Gauss-Jordan elimination of the first `count` unknowns of a positive definite system.

    For [[A, B], [C, D]] with A of size `count`, this returns [[inv(A) B], [D - C inv(A) B]].
    """
    if count == matrix.shape[0] and _suits_lapack(matrix, count):
        return _solved(*matrix.permute(2, 0, 1).tensor_split([count], 2)).permute(1, 2, 0)
    for row in range(count):
        pivot = matrix[row, 1:] / matrix[row, 0].clamp_min(1e-20)
        matrix = torch.addcmul(matrix[:, 1:], matrix[:, :1], pivot, value=-1)
        matrix[row] = pivot
    return matrix


def complement(matrix: Tensor, count: int) -> Tensor:
    """The lower part alone of what `eliminate` gives: the Schur complement."""
    if _suits_lapack(matrix, count):
        (a, b), (c, d) = (rows.tensor_split([count], 2) for rows in matrix.permute(2, 0, 1).tensor_split([count], 1))
        return torch.baddbmm(d, c, _solved(a, b), alpha=-1).permute(1, 2, 0)
    for _ in range(count):
        pivot = matrix[0, 1:] / matrix[0, 0].clamp_min(1e-20)
        matrix = torch.addcmul(matrix[1:, 1:], matrix[1:, :1], pivot, value=-1)
    return matrix


def solve(matrix: Tensor, vector: Tensor) -> Tensor:
    """Solves positive definite systems (row, row, pixel) for right-hand sides (row, pixel)."""
    return eliminate(torch.cat([matrix, vector.unsqueeze(1)], 1), matrix.shape[0]).squeeze(1)


def inverse(matrix: Tensor) -> Tensor:
    """Inverts positive definite matrices (row, row, pixel)."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)[..., None].expand_as(matrix)
    return eliminate(torch.cat([matrix, identity], 1), len(matrix))


def diagonal(matrix: Tensor) -> Tensor:
    """A writable view (row, pixel) of the diagonal of matrices (row, column, pixel)."""
    return matrix.diagonal(dim1=0, dim2=1).T
