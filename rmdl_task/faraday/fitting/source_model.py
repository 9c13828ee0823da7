"""A sum of terms, as it is fitted to spectra.

Its non-linear parameters are (parameter, pixel): the depths of all components, then the terms' own parameters, then
the spectral index, common or each one's own. Each component also has a complex amplitude, which the fit
solves for exactly at every step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from ..batched import joined
from ..spectra import Spectra
from ..terms.term import Derivatives, Limits, Term

_MAX_INDEX = 12.0  # far beyond any source, so that a thin fit to a depolarised one can still converge
_OWN_INDEX_SPREAD = 1.2  # at the least: cores and lobes lie within it of their sum's index
_WEAK_STIFFNESS = 1e-2  # a prior 10 resolutions wide, which keeps an unconstrained parameter's error finite


@dataclass(frozen=True)
class Run:
    """Neighbouring components of one term, which are computed together."""

    term: Term
    components: slice
    rows: slice  # of their own parameters

    def own(self, parameters: Tensor) -> Tensor:
        """A view of those rows, as (parameter, component, pixel)."""
        count = self.components.stop - self.components.start
        return parameters[self.rows].unflatten(0, (len(self.term.parameters), count))


@dataclass(frozen=True)
class SourceModel:
    terms: tuple[Term, ...]  # one for each component
    limits: Limits
    own_indices: bool = False

    @property
    def count(self) -> int:
        return len(self.terms)

    @property
    def indices(self) -> int:
        return self.count if self.own_indices else 1

    @cached_property
    def runs(self) -> list[Run]:
        runs, component, row = [], 0, self.count
        for term, group in groupby(self.terms):
            count = len(list(group))
            runs.append(Run(term, slice(component, component + count), slice(row, row + count * len(term.parameters))))
            component, row = runs[-1].components.stop, runs[-1].rows.stop
        return runs

    @property
    def index_rows(self) -> slice:
        return slice(self.runs[-1].rows.stop, None)

    def each_run(self, parameters: Tensor) -> Iterator[tuple[Run, Tensor]]:
        """Each run with its own parameters."""
        return ((run, run.own(parameters)) for run in self.runs)

    def start(self, depth: Tensor, variance: Tensor, index: Tensor) -> Tensor:
        """Parameters from each component's depth and variance (component, pixel) and an index, (pixel) or like them."""
        own = [run.term.with_variance(variance[run.components]).flatten(0, 1) for run in self.runs]
        return torch.cat([depth, *own, index.expand(self.indices, -1)])

    def variance(self, parameters: Tensor) -> Tensor:
        """Each component's variance in depth, (component, pixel)."""
        return joined([run.term.variance(own)[0] for run, own in self.each_run(parameters)])

    def bounds(self, device: torch.device) -> Tensor:
        """(2, parameter, 1): the lowest and highest values."""
        rows = [(-self.limits.depth, self.limits.depth)] * self.count
        for run in self.runs:
            rows += [ends for ends in run.term.bounds(self.limits) for _ in self.terms[run.components]]
        return torch.tensor(rows + [(-_MAX_INDEX, _MAX_INDEX)] * self.indices, device=device).T[..., None]

    def shapes(self, parameters: Tensor, spectra: Spectra) -> tuple[Tensor, Derivatives]:
        """Each component's spectrum at unit amplitude as `spectra` would see it, (component, 2, channel, pixel).

        The second result gives the derivatives of their scaled sum, in the order of the parameters.
        """
        response, index = spectra.response, parameters[self.index_rows]
        weight = spectra.weight_for_own_indices() if self.own_indices else spectra.weight
        shapes: list[Tensor] = []
        makers: list[tuple[slice, Callable]] = []
        for run, own in self.each_run(parameters):
            indices = index[run.components] if self.own_indices else index
            shape, maker = run.term.spectra(response, parameters[run.components], own, indices, weight)
            shapes.append(shape)
            makers.append((run.components, maker))

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            each = [maker(amplitude[components], parts[components]) for components, maker in makers]
            by_index = (parts.sum(0, keepdim=True) if len(parts) > self.indices else parts) * response.log_freq
            return [*(found[0] for found in each), *(by_own for found in each for by_own in found[1:]), by_index]

        return joined(shapes), derivatives

    def prior(self, parameters: Tensor, index_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the priors add to chi^2 (pixel), with half its downhill gradient and half its curvature."""
        pull, stiffness = torch.zeros_like(parameters), torch.full_like(parameters, _WEAK_STIFFNESS)
        rows, (mean, spread) = self.index_rows, index_prior
        stiffness[rows] = (spread.clamp_min(_OWN_INDEX_SPREAD) if self.own_indices else spread) ** -2
        distance = mean - parameters[rows]
        pull[rows] = distance * stiffness[rows]
        cost = (distance * pull[rows]).sum(0)
        for run, own in self.each_run(parameters):
            if found := run.term.prior(own, in_blend=self.count > 1):
                cost = cost + found[0]
                pull[run.rows], stiffness[run.rows] = (part.flatten(0, 1) for part in found[1:])
        return cost, pull, stiffness
