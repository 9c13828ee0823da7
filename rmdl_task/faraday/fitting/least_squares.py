"""The likelihood and its optimiser, for the deconvolver and the sampler.

It is a batched Levenberg-Marquardt fit, with the amplitudes solved exactly at each step (variable projection).
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..batched import (
    PerPixel,
    complement,
    diagonal,
    eliminate,
    gram,
    in_blocks,
    inverse,
    power,
    scaled,
    solve,
    where,
    without_common,
)
from ..replay import launch_bound, replay
from ..spectra import USUAL_INDEX_SCATTER, Spectra
from ..terms.sky import Derivatives
from ..vectorised import summed_product
from .source_model import Ridge, SourceModel

_UNSEEN_INDEX_SCATTER = 0.35  # a chosen prior on each component's index about the common one: 0.5 between two
# Choices: after this many steps, a fit seldom gains more than so many times the fall in cost that its next step
# predicts.
_STEPS_BEFORE_GIVING_UP, _GAIN_OVER_PREDICTED = 3, 4.0
_GIVE_UP_CHI2 = 30.0  # a start is given up this far above the best one of its spectrum: odds of e^-15
# Dropping the finished fits from the arrays takes as long as a step on so many voxels, plus this share of a step on all
# of them.
_COMPACTION_VOXELS, _COMPACTION_SHARE = 2**10, 0.1


@dataclass(frozen=True)
class Fit(PerPixel):
    """A model fitted to each of some spectra. Depths are in resolutions, and spectra in units of their noise."""

    parameters: Tensor  # (parameter, pixel)
    amplitude: Tensor  # (component, 2, pixel), in units of the band noise
    residual: Tensor  # (2, channel, pixel)
    chi2: Tensor  # (pixel)
    cost: Tensor  # (pixel): chi^2 plus priors, which is -2 ln(posterior) up to a constant


@dataclass(frozen=True)
class _Descent(PerPixel):
    """The state of the Levenberg-Marquardt iteration."""

    parameters: Tensor  # the best so far
    cost: Tensor
    system: Tensor  # (parameter, parameter + 1, pixel): the curvature, then the downhill gradient
    damping: Tensor
    trial: Tensor  # the parameters to try next; the answer, once the fit has stopped
    going: Tensor  # whether the fit has yet to converge or be given up
    steps: Tensor
    give_up_cost: Tensor


def _amplitude_columns(shapes: Tensor) -> Tensor:
    """(2 x component, 2, channel, pixel): each of the `shapes`, and i times it."""
    real, imag = shapes.unbind(1)
    return torch.stack([real, imag, -imag, real], 1).view(2 * shapes.shape[0], *shapes.shape[1:])


def _whole_curvature(of_amplitudes: Tensor, columns: Tensor, slopes: Tensor) -> Tensor:
    """The `gram` of the amplitudes' `columns` and the `slopes` together, given that of the columns alone."""
    crossed = summed_product(columns.flatten(1, 2).unsqueeze(1), slopes.flatten(1, 2))
    return torch.cat([torch.cat([of_amplitudes, crossed], 1), torch.cat([crossed.transpose(0, 1), gram(slopes)], 1)])


def _add_ridge(curvature: Tensor, ridge: Ridge) -> Tensor:
    """Adds the prior on the amplitudes to their curvature, and returns what it added."""
    on_diagonal = diagonal(curvature)
    added = on_diagonal * ridge.share + ridge.level if ridge.level else on_diagonal * ridge.share
    on_diagonal += added
    return added


@dataclass(frozen=True)
class LinearFit:
    """The best amplitudes at some parameters. The cost is a Gaussian in the amplitudes, and leaves out other priors."""

    fit: Fit
    curvature: Tensor  # (2 x component, 2 x component, pixel): half that of the cost, by real and imaginary parts
    ridge: Tensor  # (2 x component, pixel): the prior's part of its diagonal
    columns: Tensor  # as `_amplitude_columns` gives them, with the instrument terms integrated out
    parts: Tensor  # (component, 2, channel, pixel): each component's spectrum
    derivatives: Derivatives


def solve_amplitudes(
    model: SourceModel, spectra: Spectra, parameters: Tensor, ridge: Ridge, largest: float = torch.inf
) -> LinearFit:
    """Solves for the amplitudes at `parameters` (parameter, pixel). A modulus over `largest` is cut back to that."""
    shapes, derivatives = model.shapes(parameters, spectra)
    columns = _amplitude_columns(without_common(shapes, spectra.common))
    curvature = gram(columns)
    added = _add_ridge(curvature, ridge)
    projection = summed_product(columns.flatten(1, 2), spectra.data.flatten(0, 1))
    amplitude = solve(curvature, projection) if model.count > 1 else projection / curvature[0, 0].clamp_min(1e-20)
    amplitude = amplitude.unflatten(0, (model.count, 2))
    if largest < torch.inf:
        amplitude = amplitude / (amplitude.square().sum(1, keepdim=True).sqrt() / largest).clamp_min(1)
    parts = scaled(shapes, amplitude)
    residual = spectra.data - without_common(parts.sum(0) if model.count > 1 else parts[0], spectra.common)
    chi2 = power(residual)
    cost = chi2 + (added * amplitude.flatten(0, 1).square()).sum(0) if model.count > 1 or ridge.level else chi2
    fit = Fit(parameters, amplitude, residual, chi2, cost)
    return LinearFit(fit, curvature, added, columns, parts, derivatives)


def evaluate(model: SourceModel, spectra: Spectra, parameters: Tensor) -> Fit:
    """Solves for the best amplitudes at fixed non-linear parameters.

    Args:
        model: The sum of sky terms.
        spectra: The whitened data.
        parameters: (parameter, pixel), in the order of `model.rows`, with depths in resolutions.

    Returns:
        The fit, whose cost includes all priors.
    """

    def block(spectra: Spectra, parameters: Tensor) -> Fit:
        return solve_amplitudes(model, spectra, parameters, model.ridge(spectra), model.largest_amplitude).fit

    fit = in_blocks(block, spectra.weight, spectra, parameters, copies=model.count)
    cost = fit.cost + model.prior(parameters, spectra.index_prior)[0]
    return Fit(parameters, fit.amplitude, fit.residual, fit.chi2, cost.nan_to_num(torch.inf))


def on_channels(model: SourceModel, spectra: Spectra, fit: Fit) -> Fit:
    """Takes a `fit` to the binned form of `spectra`, and computes its residual, chi^2 and cost on all channels."""

    def block(spectra: Spectra, parameters: Tensor, amplitude: Tensor) -> tuple[Tensor, Tensor]:
        parts = scaled(model.shapes(parameters, spectra)[0], amplitude)
        residual = spectra.data - without_common(parts.sum(0) if model.count > 1 else parts[0], spectra.common)
        return residual, power(residual)

    residual, chi2 = in_blocks(block, spectra.weight, spectra, fit.parameters, fit.amplitude, copies=model.count)
    return Fit(fit.parameters.clone(), fit.amplitude.clone(), residual, chi2, fit.cost - fit.chi2 + chi2)


def linearise(model: SourceModel, spectra: Spectra, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The cost, and the normal equations for a step in the parameters with the amplitudes following."""

    def block(spectra: Spectra, parameters: Tensor) -> tuple[Tensor, Tensor]:
        linear = solve_amplitudes(model, spectra, parameters, model.ridge(spectra), model.largest_amplitude)
        slopes = linear.derivatives(linear.fit.amplitude, linear.parts)
        slopes = slopes if spectra.common is None else [without_common(torch.cat(slopes), spectra.common)]
        products = _whole_curvature(linear.curvature, linear.columns, torch.cat([*slopes, linear.fit.residual[None]]))
        products[: 2 * model.count, -1].zero_()  # the amplitudes are at their optimum, ridge included
        return linear.fit.cost, complement(products[:-1], 2 * model.count)

    fit_cost, system = in_blocks(block, spectra.weight, spectra, parameters, copies=model.count)
    cost, prior_gradient, prior_curvature = model.prior(parameters, spectra.index_prior)
    diagonal(system).clamp_min_(0).add_(prior_curvature)
    system.select(1, -1).add_(prior_gradient)
    return fit_cost + cost, system


def _step(parameters: Tensor, system: Tensor, damping: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The next parameters, and how far the cost should fall on the way."""
    gradient, (lowest, highest, longest_step) = system.select(1, -1), bounds.unbind()
    at_bound = torch.where(gradient < 0, parameters <= lowest, parameters >= highest)
    system = system.clone()
    diagonal(system).mul_(torch.where(at_bound, 1e12, 1 + damping))
    step = eliminate(system, system.shape[0]).squeeze(1).nan_to_num(0.0, 0.0, 0.0)
    gain = (step * gradient).sum(0)
    too_long = (step.abs() / longest_step).amax(0).clamp_min(1)
    return torch.addcdiv(parameters, step, too_long).clamp(lowest, highest), gain.abs()


def _descend(model: SourceModel, bounds: Tensor, tolerance: float, spectra: Spectra, last: _Descent) -> _Descent:
    """Tries the trial parameters, and makes the next. A fit that has stopped keeps its answer."""
    cost, system = linearise(model, spectra, last.trial)
    better = last.going & (cost < last.cost)
    parameters, cost, system = (
        torch.where(better, new, old)
        for new, old in ((last.trial, last.parameters), (cost, last.cost), (system, last.system))
    )
    damping = torch.where(better, last.damping / 5, (last.damping * 10).clamp_min(3e-3))
    trial, gain = _step(parameters, system, damping, bounds)
    # Misfits and float32 rounding both make small changes in a large cost meaningless.
    going = last.going & (gain > torch.add(tolerance, cost, alpha=1e-5))
    reachable_cost = torch.sub(cost, gain, alpha=_GAIN_OVER_PREDICTED)
    going &= (last.steps < _STEPS_BEFORE_GIVING_UP) | (reachable_cost < last.give_up_cost)
    trial = torch.where(last.going, trial, last.trial)
    return _Descent(parameters, cost, system, damping, trial, going, last.steps + 1, last.give_up_cost)


def minimise(
    model: SourceModel,
    spectra: Spectra,
    start: Tensor,
    tolerance: float = 0.01,
    max_steps: int = 25,
    give_up_cost: Tensor | None = None,
    start_group: Tensor | None = None,
) -> Fit:
    """Fits a model to each spectrum by Levenberg-Marquardt descent.

    Args:
        model: The sum of sky terms, with its bounds and priors.
        spectra: The whitened data.
        start: (parameter, pixel), in the order of `model.rows`, with depths in resolutions.
        tolerance: A fit has converged when its next step would lower the cost by less than this.
        max_steps: The most steps that any fit takes.
        give_up_cost: (pixel). A fit is given up once it is clear that its cost will stay above this.
        start_group: (pixel): numbers from 0, shared by the starts on one spectrum. A start is given up once it is clear
            that it will stay far above the best of its group.
    """
    bounds = model.bounds(start.device)
    best, pixel = start.clamp(bounds[0], bounds[1]), torch.arange(len(spectra), device=start.device)
    infinite, no_system = torch.full_like(best[0], torch.inf), best.new_zeros(len(best), len(best) + 1, len(spectra))
    damping, going = torch.full_like(infinite, 5e-4), torch.ones_like(infinite, dtype=torch.bool)
    give_up_cost = infinite.clone() if give_up_cost is None else give_up_cost
    steps = torch.zeros_like(infinite)
    state = _Descent(best.clone(), infinite, no_system, damping, best.clone(), going, steps, give_up_cost)
    descend, active, steps_left = partial(_descend, model, bounds, tolerance), spectra, max_steps + 1
    group_best = None if start_group is None else infinite.clone()
    while steps_left and len(pixel):
        if launch_bound(active.data) and all(term.replayable for term in model.terms):
            state, steps_left = replay((model, tolerance), descend, active, state, steps_left), 0
        else:
            state, steps_left = descend(active, state), steps_left - 1
        if start_group is not None and group_best is not None:
            group_best.scatter_reduce_(0, start_group[pixel], state.cost, "amin")
            state = replace(state, give_up_cost=group_best[start_group[pixel]] + _GIVE_UP_CHI2)
        keep = where(state.going) if steps_left else pixel[:0]
        stopped_voxels = (len(pixel) - len(keep)) * len(active.weight)
        if not len(keep) or stopped_voxels > _COMPACTION_VOXELS + _COMPACTION_SHARE * active.weight.numel():
            best.scatter_(1, pixel.expand_as(state.trial), torch.where(state.going, state.parameters, state.trial))
            if len(pixel := pixel[keep]):
                state, active = state.take(keep), active.take(keep)
    return evaluate(model, spectra, best)


def covariance(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """The covariance (unknown, unknown, pixel) of a fit; and each component's S/N^2, (component, pixel).

    The unknowns are the real and imaginary part of each amplitude in turn, and then the non-linear parameters.
    """
    return in_blocks(partial(_covariance, model), spectra.weight, spectra, fit, copies=model.count**2)


def _covariance(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    shapes, derivatives = model.shapes(fit.parameters, spectra)
    parts = scaled(shapes, fit.amplitude)
    columns = [shapes, *derivatives(fit.amplitude, parts)]
    prior_curvature = model.prior(fit.parameters, spectra.index_prior)[2]
    unknowns = 2 * model.count + len(fit.parameters)
    if model.count > model.indices:
        # Indices that the data do not show to differ may yet do so, and the errors allow for that.
        columns.append(parts * spectra.response.log_freq)
        of_indices = torch.full_like(prior_curvature[: model.count], _UNSEEN_INDEX_SCATTER**-2)
        prior_curvature = torch.cat([prior_curvature, of_indices])
    all_columns = without_common(torch.cat(columns), spectra.common)
    # Close components are too nearly degenerate for float32.
    all_columns = all_columns.double() if len(fit.parameters) > 3 else all_columns
    of_amplitudes, slopes = _amplitude_columns(all_columns[: model.count]), all_columns[model.count :]
    curvature = gram(of_amplitudes)
    _add_ridge(curvature, model.ridge(spectra))
    curvature = _whole_curvature(curvature, of_amplitudes, slopes)
    diagonal(curvature)[2 * model.count :] += prior_curvature
    covariances = inverse(curvature)[:unknowns, :unknowns]
    if model.index == "common":
        # That inverse takes sources to scatter as widely as the prior allows, which overstates the errors of widths.
        by_index = covariances[-1] / spectra.index_prior[1]
        covariances = torch.addcmul(covariances, by_index[:, None], by_index, value=USUAL_INDEX_SCATTER**2 - 1)
    return covariances.float(), power(parts)
