"""Levenberg-Marquardt descents from many starts a pixel. Derivatives are differences, so a term need not give any."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import solve, where
from .amplitudes import Amplitudes
from .likelihood import LANES, Likelihood, summed
from .model import QUModel

_DIFFERENCE = 2e-3  # float32 leaves the slopes good to 1e-4 at this step, and curvature to 1e-3
_LONGEST_DEPTH_STEP, _LONGEST_STEP = 0.4, 1.0  # the first stays within the main lobe
_DEPTH_STIFFNESS = 1.0  # a depth that the data do not hold is known to a resolution, as far as one mode goes
# After so many steps, a start is given up if many times its promised gain would leave it far above its neighbours.
_PATIENCE, _OPTIMISM, _HOPELESS_CHI2 = 3, 10.0, 30.0


@dataclass(frozen=True)
class Modes:
    points: Tensor  # (pixel, start, row)
    cost: Tensor  # (pixel, start): chi^2 plus the priors
    curvature: Tensor  # (pixel, start, row, row): half that of the cost

    def joined(self, other: "Modes") -> "Modes":
        return Modes(*(torch.cat(pair, 1) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def best(self) -> Tensor:
        """(pixel, row)."""
        return self.points.take_along_dim(self.cost.argmin(1)[:, None, None], 1)[:, 0]


def starts_a_block(model: QUModel) -> int:
    return LANES // (len(model.rows) + 1)


def _linearise(likelihood: Likelihood, model: QUModel, points: Tensor, pixel: Tensor) -> tuple[Tensor, Tensor]:
    """At points (block, start, row): the cost, and the curvature with the downhill gradient as a last column."""
    _, starts, rows = points.shape
    moves = _DIFFERENCE * torch.eye(rows + 1, rows, dtype=points.dtype, device=points.device)
    probes = (points[:, :, None] + moves).flatten(1, 2).mT
    probes = functional.pad(probes, (0, LANES - probes.shape[2]), "replicate")
    products = points.new_empty(*points.shape[:2], rows + 1, rows + 1)
    for shapes in likelihood.shapes(model, probes, pixel):
        residual = shapes.data - summed(shapes.components, Amplitudes(shapes.orthogonalised(), model.count).best()[0])
        columns = residual.flatten(1, 2).mT[:, : starts * (rows + 1)].unflatten(1, (starts, -1))
        columns = columns.to(torch.float64, memory_format=torch.contiguous_format)
        columns[:, :, :-1] = (columns[:, :, -1:] - columns[:, :, :-1]) / _DIFFERENCE
        found = columns @ columns.mT
        found[..., -1, -1] += shapes.rest_chi2
        products[shapes.blocks] = found
    is_depth = points.new_tensor([name == "depth" for name, _ in model.rows])
    pull, system = points * (1 - is_depth), products[..., :-1, :]
    system.diagonal(dim1=-2, dim2=-1).add_(1 + (_DEPTH_STIFFNESS - 1) * is_depth)
    system[..., -1] -= pull
    return products[..., -1, -1] + pull.square().sum(-1), system


def descend(
    likelihood: Likelihood, model: QUModel, starts: Tensor, pixel: Tensor, tolerance: float, max_steps: int
) -> Modes:
    """From `starts` (pixel, start, row), until the cost would fall by less than `tolerance`."""
    count, each = starts.shape[1], starts_a_block(model)
    filled = torch.arange(-(-count // each) * each, device=starts.device).clamp_max(count - 1)
    points, pixel = starts[:, filled].reshape(-1, each, len(model.rows)), pixel.repeat_interleave(len(filled) // each)
    depths, origin = model.rows_of("depth"), likelihood.origin[pixel, None, None]
    lowest, highest = -likelihood.max_depth - origin, likelihood.max_depth - origin
    longest = points.new_tensor([_LONGEST_DEPTH_STEP if name == "depth" else _LONGEST_STEP for name, _ in model.rows])

    points[..., depths] = points[..., depths].clamp(lowest, highest)
    cost, system = _linearise(likelihood, model, points, pixel)
    damping, active = torch.full_like(cost, 1e-4), torch.arange(len(points), device=points.device)
    for number in range(max_steps):
        damped = system[active]
        damped.diagonal(dim1=-2, dim2=-1).mul_(1 + damping[active, :, None])
        flat = damped.flatten(0, 1).permute(1, 2, 0).contiguous()
        step = solve(flat[:, :-1], flat[:, -1]).T.reshape(len(active), each, -1).nan_to_num(0.0, 0.0, 0.0)
        gain = (step * damped[..., -1]).sum(-1)
        going = gain > tolerance
        if number >= _PATIENCE:
            going &= cost[active] - _OPTIMISM * gain < cost[active].amin(1, keepdim=True) + _HOPELESS_CHI2
        keep = where(going.any(1))
        if not len(active := active[keep]):
            break
        step, going = step[keep], going[keep]
        trial = points[active] + step / (step.abs() / longest).amax(-1, keepdim=True).clamp_min(1)
        trial[..., depths] = trial[..., depths].clamp(lowest[active], highest[active])
        new_cost, new_system = _linearise(likelihood, model, trial, pixel[active])
        better = going & (new_cost < cost[active])
        points[active] = torch.where(better[..., None], trial, points[active])
        system[active] = torch.where(better[..., None, None], new_system, system[active])
        cost[active] = torch.where(better, new_cost, cost[active])
        damping[active] = torch.where(better, damping[active] / 5, (damping[active] * 10).clamp_min(3e-3))
    found = (part.reshape(len(starts), -1, *part.shape[2:])[:, :count] for part in (points, cost, system[..., :-1]))
    return Modes(*found)
