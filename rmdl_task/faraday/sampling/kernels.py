"""What the sampler draws from: Student t kernels, in which faint components may be left free to be anywhere."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import anywhere
from ..fitting.source_model import SHARED
from ..vectorised import exp, log
from .model import QUModel

DOF = 4  # tails this heavy forgive a kernel that is half as wide as it should be
_UNIFORM_SHARE = 0.35  # of a free depth's density
_HIGHEST_SNR_SQ = 20.0  # a residual's spectrum is flattened to this peak: a higher one has a kernel of its own
_CPU_AT_ONCE, _GPU_AT_ONCE = 2**17, 2**26


@dataclass(frozen=True)
class FreeDepths:
    """Where a component that is barely seen may be: a density that is constant in each cell of the search."""

    probability: Tensor  # (pixel, cell)
    first: float  # the depth at which the cells begin
    step: float

    @classmethod
    def of(cls, leftovers: list[Tensor], first: float, step: float) -> "FreeDepths":
        """From the S/N^2 (pixel, cell) of some residuals."""
        flattened = (part / (part.amax(1, keepdim=True) / _HIGHEST_SNR_SQ).clamp_min(1) for part in leftovers)
        peaks = torch.stack([(part.double() / 2).softmax(1) for part in flattened]).mean(0)
        return cls((1 - _UNIFORM_SHARE) * peaks + _UNIFORM_SHARE / peaks.shape[1], first, step)

    def take(self, pixels: Tensor) -> "FreeDepths":
        return FreeDepths(self.probability[pixels], self.first, self.step)

    def draw(self, uniform: Tensor) -> Tensor:
        """(pixel, point), from deviates (point)."""
        upper, uniform = self.probability.cumsum(1), uniform.expand(len(self.probability), -1).contiguous()
        cell = torch.searchsorted(upper, uniform).clamp_max(upper.shape[1] - 1)
        return self.first + self.step * (
            cell + 1 - (upper.gather(1, cell) - uniform) / self.probability.gather(1, cell)
        )

    def ln_density(self, depth: Tensor) -> Tensor:
        """At depths (pixel, point). Beyond the cells it is wrong, but there the prior is 0."""
        cell = ((depth - self.first) / self.step).long().clamp(0, self.probability.shape[1] - 1)
        return (self.probability.gather(1, cell) / self.step).log()


def ln_gaussian_prior(model: QUModel, points: Tensor, component: int | None = None) -> Tensor:
    """(pixel, point): the prior of all rows but the depths, or of those of one component."""
    rows = [row for row, (name, k) in enumerate(model.rows) if name != "depth" and component in (None, k)]
    return -0.5 * (points[:, rows].square().sum(1) + len(rows) * math.log(2 * math.pi))


def relative_density(offsets: Tensor, precision: Tensor) -> Tensor:
    """(..., point): the density of a kernel with no free component, up to a factor that all such kernels share.

    `offsets` (..., point, row) are from its centre, and `precision` (..., row, row) is the inverse of its covariance.
    """
    height = torch.linalg.cholesky_ex(precision).L.diagonal(dim1=-2, dim2=-1).prod(-1, keepdim=True)
    return height * (1 + ((offsets @ precision) * offsets).sum(-1) / DOF) ** (-(DOF + offsets.shape[-1]) / 2)


def _quadratic_terms(points: Tensor) -> Tensor:
    """(pixel, term, point): the upper triangle of the outer product of (point, 1)."""
    rows = torch.cat([points, torch.ones_like(points[:, :1])], 1)
    return torch.cat([rows[:, first, None] * rows[:, first:] for first in range(rows.shape[1])], 1)


class Kernels:
    """Some kernels for each pixel. Components of one term can swap, so each stands for all its relabellings."""

    def __init__(self, model: QUModel, centre: Tensor, covariance: Tensor, free: Tensor) -> None:
        """`centre` is (pixel, kernel, row), and `free` (pixel, kernel, component)."""
        self.model, self.centre = model, centre
        self._loose = torch.stack([free[..., k] & (k != SHARED) for _, k in model.rows], -1)
        held = (~self._loose).double()
        both = held[..., None] * held[..., None, :]
        self._factor = torch.linalg.cholesky_ex(covariance * both + torch.diag_embed(1 - held)).L
        precision, size = torch.cholesky_inverse(self._factor) * both / DOF, held.sum(-1)
        ln_volume = self._factor.diagonal(dim1=-2, dim2=-1).log().sum(-1) + size / 2 * math.log(DOF * math.pi)
        ln_peak = torch.lgamma((DOF + size) / 2) - math.lgamma(DOF / 2) - ln_volume - math.log(len(model.relabellings))

        # 1 + distance^2 / DOF is linear in `_quadratic_terms`, so that one matrix product serves all kernels.
        linear_term = -(precision @ centre[..., None])
        corner = 1 - centre[..., None, :] @ linear_term
        form = torch.cat([torch.cat([precision, linear_term], -1), torch.cat([linear_term.mT, corner], -1)], -2)
        first, second = torch.triu_indices(*form.shape[-2:], device=form.device)
        tables = []
        for order in model.relabellings:
            rows = first.new_tensor([*model.relabelled_rows(order), len(model.rows)])
            terms = form[..., rows[first], rows[second]] * (2 - (first == second).long())
            tables.append(torch.cat([(DOF + size[..., None]) / 2, ln_peak[..., None], free[..., order], terms], -1))
        self.table = torch.cat(tables, 1)  # (pixel, kernel and relabelling, column), for `density`

    def draw(self, gaussian: Tensor, stretch: Tensor, depths: FreeDepths) -> Tensor:
        """(pixel, row, point), kernel after kernel, from deviates (row, point) and the t's stretch of each (point)."""
        count = self.centre.shape[1]
        deviates = (gaussian * stretch).unflatten(1, (count, -1)).transpose(0, 1)
        points = (self.centre[..., None] + self._factor @ deviates).transpose(1, 2).flatten(2)
        if not anywhere(self._loose):
            return points
        loose = gaussian.repeat(len(points), 1, 1)
        for row in self.model.rows_of("depth"):
            loose[:, row] = depths.draw(torch.special.ndtr(gaussian[row]))
        return torch.where(self._loose.mT.repeat_interleave(points.shape[2] // count, 2), loose, points)


def density(model: QUModel, table: Tensor, points: Tensor, depths: FreeDepths) -> Tensor:
    """(pixel, point): the sum of the densities of the kernels in `table`, at points (pixel, row, point)."""
    exponent, given, terms = table[..., :1], table[..., 1 : 2 + model.count], table[..., 2 + model.count :]
    factors = torch.ones_like(points[:, :1])
    if anywhere(given[..., 1:]):
        rows = enumerate(model.rows_of("depth"))
        free = [depths.ln_density(points[:, row]) + ln_gaussian_prior(model, points, k) for k, row in rows]
        factors = torch.cat([factors, torch.stack(free, 1)], 1)
    values_at_once = _GPU_AT_ONCE if points.is_cuda else _CPU_AT_ONCE
    total, size = [], max(1, values_at_once // (max(table.shape[1:]) * points.shape[2]))
    for part in (slice(start, start + size) for start in range(0, len(points), size)):
        ln_density = log((terms[part] @ _quadratic_terms(points[part])).clamp_min_(1)).mul_(-exponent[part])
        total.append(exp(ln_density.baddbmm_(given[part, :, : factors.shape[1]], factors[part])).sum(1))
    return torch.cat(total)
