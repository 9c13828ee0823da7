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

_UNSEEN_INDEX_SCATTER = 0.35  # of each component about the common index: 0.5 between two
# After this many steps, a fit seldom gains more than so many times what its next step promises.
_PATIENCE, _OPTIMISM = 3, 4.0
_HOPELESS_CHI2 = 30.0  # above the best of a spectrum's starts: odds of e^-15
# Picking out the fits that go on takes as long as a step on so many voxels, plus this share of a step on all of them.
_PICKING_VOXELS, _PICKING_SHARE = 2**10, 0.1


@dataclass(frozen=True)
class Fit(PerPixel):
    parameters: Tensor  # (parameter, pixel)
    amplitude: Tensor  # (component, 2, pixel), in units of the band noise
    residual: Tensor  # (2, channel, pixel)
    chi2: Tensor
    cost: Tensor  # chi^2 plus priors


@dataclass(frozen=True)
class _Descent(PerPixel):
    parameters: Tensor  # the best so far
    cost: Tensor
    system: Tensor  # (parameter, parameter + 1, pixel): the curvature, then the downhill gradient
    damping: Tensor
    trial: Tensor  # the parameters to try next; the answer, once the fit has stopped
    going: Tensor
    steps: Tensor
    useful: Tensor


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
    own = diagonal(curvature)
    added = own * ridge.share + ridge.level if ridge.level else own * ridge.share
    own += added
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
    """At `parameters` (parameter, pixel). An amplitude whose modulus is over `largest` is cut back to that."""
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
    """The fit at `parameters` (parameter, pixel), with the best amplitudes."""

    def block(spectra: Spectra, parameters: Tensor) -> Fit:
        return solve_amplitudes(model, spectra, parameters, model.ridge(spectra), model.largest_amplitude).fit

    fit = in_blocks(block, spectra.weight, spectra, parameters, copies=model.count)
    cost = fit.cost + model.prior(parameters, spectra.index_prior)[0]
    return Fit(parameters, fit.amplitude, fit.residual, fit.chi2, cost.nan_to_num(torch.inf))


def on_channels(model: SourceModel, spectra: Spectra, fit: Fit) -> Fit:
    """A fit to the binned form of `spectra`, with its residual, chi^2 and cost on their own channels."""

    def block(spectra: Spectra, parameters: Tensor, amplitude: Tensor) -> tuple[Tensor, Tensor]:
        parts = scaled(model.shapes(parameters, spectra)[0], amplitude)
        residual = spectra.data - without_common(parts.sum(0) if model.count > 1 else parts[0], spectra.common)
        return residual, power(residual)

    residual, chi2 = in_blocks(block, spectra.weight, spectra, fit.parameters, fit.amplitude, copies=model.count)
    return Fit(fit.parameters.clone(), fit.amplitude.clone(), residual, chi2, fit.cost - fit.chi2 + chi2)


def linearise(model: SourceModel, spectra: Spectra, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The cost, and the normal equations for a step in the parameters with the amplitudes following."""

    def block(spectra: Spectra, parameters: Tensor) -> tuple[Tensor, Tensor]:
        found = solve_amplitudes(model, spectra, parameters, model.ridge(spectra), model.largest_amplitude)
        slopes = found.derivatives(found.fit.amplitude, found.parts)
        slopes = slopes if spectra.common is None else [without_common(torch.cat(slopes), spectra.common)]
        products = _whole_curvature(found.curvature, found.columns, torch.cat([*slopes, found.fit.residual[None]]))
        products[: 2 * model.count, -1].zero_()  # the amplitudes are at their optimum, ridge included
        return found.fit.cost, complement(products[:-1], 2 * model.count)

    fit_cost, system = in_blocks(block, spectra.weight, spectra, parameters, copies=model.count)
    cost, pull, stiffness = model.prior(parameters, spectra.index_prior)
    diagonal(system).clamp_min_(0).add_(stiffness)
    system.select(1, -1).add_(pull)
    return fit_cost + cost, system


def _step(parameters: Tensor, system: Tensor, damping: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The next parameters, and how far the cost should fall on the way."""
    gradient, (lowest, highest, longest_step) = system.select(1, -1), bounds.unbind()
    held = torch.where(gradient < 0, parameters <= lowest, parameters >= highest)
    system = system.clone()
    diagonal(system).mul_(torch.where(held, 1e12, 1 + damping))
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
    going &= (last.steps < _PATIENCE) | (torch.sub(cost, gain, alpha=_OPTIMISM) < last.useful)
    trial = torch.where(last.going, trial, last.trial)
    return _Descent(parameters, cost, system, damping, trial, going, last.steps + 1, last.useful)


def minimise(
    model: SourceModel,
    spectra: Spectra,
    start: Tensor,
    tolerance: float = 0.01,
    max_steps: int = 25,
    useful: Tensor | None = None,
    rivals: Tensor | None = None,
) -> Fit:
    """Descend from `start` (parameter, pixel) until the cost would fall by less than `tolerance`.

    A fit is given up once it is clear that it will not get under the cost `useful` (pixel), or near that of its
    rivals, which are other starts on the same spectrum. `rivals` (pixel) numbers those groups from 0.
    """
    bounds = model.bounds(start.device)
    best, pixel = start.clamp(bounds[0], bounds[1]), torch.arange(len(spectra), device=start.device)
    endless, flat = torch.full_like(best[0], torch.inf), best.new_zeros(len(best), len(best) + 1, len(spectra))
    damping, going = torch.full_like(endless, 5e-4), torch.ones_like(endless, dtype=torch.bool)
    useful = endless.clone() if useful is None else useful
    state = _Descent(best.clone(), endless, flat, damping, best.clone(), going, torch.zeros_like(endless), useful)
    descend, active, steps_left = partial(_descend, model, bounds, tolerance), spectra, max_steps + 1
    lowest = None if rivals is None else endless.clone()
    while steps_left and len(pixel):
        if launch_bound(active.data) and all(term.replayable for term in model.terms):
            state, steps_left = replay((model, tolerance), descend, active, state, steps_left), 0
        else:
            state, steps_left = descend(active, state), steps_left - 1
        if rivals is not None and lowest is not None:
            lowest.scatter_reduce_(0, rivals[pixel], state.cost, "amin")
            state = replace(state, useful=lowest[rivals[pixel]] + _HOPELESS_CHI2)
        keep = where(state.going) if steps_left else pixel[:0]
        stopped_voxels = (len(pixel) - len(keep)) * len(active.weight)
        if not len(keep) or stopped_voxels > _PICKING_VOXELS + _PICKING_SHARE * active.weight.numel():
            best.scatter_(1, pixel.expand_as(state.trial), torch.where(state.going, state.parameters, state.trial))
            if len(pixel := pixel[keep]):
                state, active = state.take(keep), active.take(keep)
    return evaluate(model, spectra, best)


def covariance(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """Of the amplitudes (real and imaginary part of each in turn), then the parameters; and each component's S/N^2."""
    return in_blocks(partial(_covariance, model), spectra.weight, spectra, fit, copies=model.count**2)


def _covariance(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    shapes, derivatives = model.shapes(fit.parameters, spectra)
    parts = scaled(shapes, fit.amplitude)
    columns = [shapes, *derivatives(fit.amplitude, parts)]
    stiffness, unknowns = model.prior(fit.parameters, spectra.index_prior)[2], 2 * model.count + len(fit.parameters)
    if model.count > model.indices:
        # Indices that the data do not show to differ may yet do so, and the errors allow for that.
        columns.append(parts * spectra.response.log_freq)
        stiffness = torch.cat([stiffness, torch.full_like(stiffness[: model.count], _UNSEEN_INDEX_SCATTER**-2)])
    every = without_common(torch.cat(columns), spectra.common)
    # Close components are too nearly degenerate for float32.
    every = every.double() if len(fit.parameters) > 3 else every
    of_amplitudes, slopes = _amplitude_columns(every[: model.count]), every[model.count :]
    curvature = gram(of_amplitudes)
    _add_ridge(curvature, model.ridge(spectra))
    curvature = _whole_curvature(curvature, of_amplitudes, slopes)
    diagonal(curvature)[2 * model.count :] += stiffness
    found = inverse(curvature)[:unknowns, :unknowns]
    if model.index == "common":
        # That inverse takes sources to scatter as widely as the prior allows, which overstates the errors of widths.
        by_index = found[-1] / spectra.index_prior[1]
        found = torch.addcmul(found, by_index[:, None], by_index, value=USUAL_INDEX_SCATTER**2 - 1)
    return found.float(), power(parts)
