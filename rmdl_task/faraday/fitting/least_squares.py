"""Batched Levenberg-Marquardt fitting, with the amplitudes solved exactly at each step (variable projection)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import PerPixel, diagonal, eliminate, gram, inverse, power, scaled, take, where, without_common
from ..models.source_model import SourceModel
from ..models.term import Derivatives
from ..spectra import USUAL_INDEX_SCATTER, Spectra

_MAX_DEPTH_STEP = 0.5  # resolutions; a longer step could leave the main lobe
# In a blend, each component is expected to be about as bright as the whole spectrum, or fainter.
# Without this, two huge components that nearly cancel can imitate any slope.
_BLEND_RIDGE = 0.5
_UNSEEN_INDEX_SCATTER = 0.35  # of each component about the common index: 0.5 between two
# After this many steps, a fit seldom gains more than so many times what its next step promises.
_PATIENCE, _OPTIMISM = 3, 4.0


@dataclass(frozen=True)
class Fit(PerPixel):
    parameters: Tensor  # (parameter, pixel)
    amplitude: Tensor  # (component, 2, pixel), in units of the band noise
    residual: Tensor  # (2, channel, pixel)
    chi2: Tensor
    cost: Tensor  # chi^2 plus priors


@dataclass(frozen=True)
class _Descent(PerPixel):
    parameters: Tensor
    cost: Tensor
    system: Tensor  # (parameter, parameter + 1, pixel): the curvature, then the downhill gradient
    damping: Tensor
    pixel: Tensor


def _amplitude_columns(shapes: Tensor) -> Tensor:
    real, imag = shapes.unbind(1)
    return torch.stack([real, imag, -imag, real], 1).unflatten(1, (2, 2)).flatten(0, 1)


def _ridge(products: Tensor, spectra: Spectra, count: int) -> Tensor:
    """Adds the prior on amplitudes to their curvature, and returns what it added."""
    own = diagonal(products)[: 2 * count]
    added = own * (1e-6 + _BLEND_RIDGE / (1 + power(spectra.data)) if count > 1 else 1e-7)
    own += added
    return added


def _solve_amplitudes(
    model: SourceModel, spectra: Spectra, parameters: Tensor
) -> tuple[Fit, Tensor, Tensor, Derivatives]:
    shapes, derivatives = model.shapes(parameters, spectra)
    columns = _amplitude_columns(without_common(shapes, spectra.common))
    products = gram(torch.cat([columns, spectra.data[None]]))
    ridge = _ridge(products, spectra, model.count)
    flat = eliminate(products[:-1], len(columns))[:, 0]
    amplitude = flat.unflatten(0, (model.count, 2))
    parts = scaled(shapes, amplitude)
    residual = spectra.data - without_common(parts.sum(0) if model.count > 1 else parts[0], spectra.common)
    chi2 = power(residual)
    cost = chi2 + (ridge * flat.square()).sum(0) if model.count > 1 else chi2
    return Fit(parameters, amplitude, residual, chi2, cost), columns, parts, derivatives


def evaluate(model: SourceModel, spectra: Spectra, parameters: Tensor) -> Fit:
    """The best amplitudes at these parameters."""
    fit = _solve_amplitudes(model, spectra, parameters)[0]
    cost = fit.cost + model.prior(parameters, spectra.index_prior)[0]
    return Fit(parameters, fit.amplitude, fit.residual, fit.chi2, cost.nan_to_num(torch.inf))


def on_channels(model: SourceModel, spectra: Spectra, fit: Fit) -> Fit:
    """A fit to the binned form of `spectra`, with its residual, chi^2 and cost on their own channels."""
    parts = scaled(model.shapes(fit.parameters, spectra)[0], fit.amplitude)
    residual = spectra.data - without_common(parts.sum(0) if model.count > 1 else parts[0], spectra.common)
    chi2 = power(residual)
    return Fit(fit.parameters.clone(), fit.amplitude.clone(), residual, chi2, fit.cost - fit.chi2 + chi2)


def linearise(model: SourceModel, spectra: Spectra, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The cost, and the normal equations for a step in the parameters with the amplitudes following."""
    fit, columns, parts, derivatives = _solve_amplitudes(model, spectra, parameters)
    slopes = [without_common(slope, spectra.common) for slope in derivatives(fit.amplitude, parts)]
    products = gram(torch.cat([columns, *slopes, fit.residual[None]]))
    _ridge(products, spectra, model.count)
    products[: len(columns), -1] = 0  # the amplitudes are at their optimum, ridge included
    system = eliminate(products[:-1], len(columns))[len(columns) :]
    cost, pull, stiffness = model.prior(parameters, spectra.index_prior)
    diagonal(system).clamp_min_(0).add_(stiffness)
    system[:, -1] += pull
    return fit.cost + cost, system


def _step(state: _Descent, bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The next parameters, and how far the cost should fall on the way."""
    gradient = state.system[:, -1]
    held = ((state.parameters <= bounds[0]) & (gradient < 0)) | ((state.parameters >= bounds[1]) & (gradient > 0))
    system = state.system.clone()
    diagonal(system).mul_(1 + state.damping + 1e12 * held)
    step = eliminate(system, len(system))[:, 0].nan_to_num(0.0, 0.0, 0.0)
    gain = (step * gradient).sum(0)
    step = step / (step[:count].abs().amax(0) / _MAX_DEPTH_STEP).clamp_min(1)
    return (state.parameters + step).clamp(bounds[0], bounds[1]), gain.abs()


def minimise(
    model: SourceModel,
    spectra: Spectra,
    start: Tensor,
    tolerance: float = 0.01,
    max_steps: int = 25,
    useful: Tensor | None = None,
) -> Fit:
    """Descend from `start` (parameter, pixel) until the cost would fall by less than `tolerance`.

    A fit is given up once it is clear that it will not get under the cost `useful` (pixel).
    """
    bounds = model.bounds(start.device)
    best = start.clamp(bounds[0], bounds[1])
    pixel = torch.arange(len(spectra), device=start.device)
    state = _Descent(best.clone(), *linearise(model, spectra, best), torch.full_like(best[0], 1e-4), pixel)
    active = spectra
    for step in range(max_steps):
        trial, gain = _step(state, bounds, model.count)
        # Misfits and float32 rounding both make small changes in a large cost meaningless.
        going = gain > torch.add(tolerance, state.cost, alpha=1e-5)
        if useful is not None and step >= _PATIENCE:
            going &= torch.sub(state.cost, gain, alpha=_OPTIMISM) < useful[state.pixel]
        best.scatter_(1, state.pixel.expand_as(trial), torch.where(going, state.parameters, trial))
        if not len(keep := where(going)):
            return evaluate(model, spectra, best)
        if len(keep) < len(going):
            state, active, trial = state.take(keep), active.take(keep), take(trial, keep)
        cost, system = linearise(model, active, trial)
        better = cost < state.cost
        state = _Descent(
            torch.where(better, trial, state.parameters),
            torch.where(better, cost, state.cost),
            torch.where(better, system, state.system),
            torch.where(better, state.damping / 5, (state.damping * 10).clamp_min(3e-3)),
            state.pixel,
        )
    best.scatter_(1, state.pixel.expand_as(state.parameters), state.parameters)
    return evaluate(model, spectra, best)


def covariance(model: SourceModel, spectra: Spectra, fit: Fit) -> tuple[Tensor, Tensor]:
    """Of the amplitudes (real and imaginary part of each in turn), then the parameters; and each component's S/N^2."""
    shapes, derivatives = model.shapes(fit.parameters, spectra)
    parts = scaled(shapes, fit.amplitude)
    columns = [_amplitude_columns(shapes), *derivatives(fit.amplitude, parts)]
    stiffness, unknowns = model.prior(fit.parameters, spectra.index_prior)[2], 2 * model.count + len(fit.parameters)
    if model.count > model.indices:
        # Indices that the data do not show to differ may yet do so, and the errors allow for that.
        columns.append(parts * spectra.response.log_freq)
        stiffness = torch.cat([stiffness, torch.full_like(stiffness[: model.count], _UNSEEN_INDEX_SCATTER**-2)])
    every = without_common(torch.cat(columns), spectra.common)
    # Close components are too nearly degenerate for float32.
    curvature = gram(every.double() if len(fit.parameters) > 3 else every)
    _ridge(curvature, spectra, model.count)
    diagonal(curvature)[2 * model.count :] += stiffness
    found = inverse(curvature)[:unknowns, :unknowns]
    if not model.own_indices:
        # That inverse takes sources to scatter as widely as the prior allows, which overstates the errors of widths.
        by_index = found[-1] / spectra.index_prior[1]
        found = torch.addcmul(found, by_index[:, None], by_index, value=USUAL_INDEX_SCATTER**2 - 1)
    return found.float(), power(parts)
