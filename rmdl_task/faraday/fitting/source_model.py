"""A sum of sky terms, as it is fitted to spectra, with the deconvolver's priors. QU-fitting's model adds its own.

Its non-linear parameters are (parameter, pixel): the depths of all components, the terms' own parameters, the variance
of a screen before them all if there is one, and the spectral indices. Each component also has a complex amplitude,
which the fit solves for exactly at every step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..batched import joined, power
from ..spectra import Spectra
from ..terms.sky import Derivatives, Limits, SkyTerm

SHARED = -1  # stands in for a component's number, in a parameter that all components share
LONGEST_DEPTH_STEP = 0.5  # resolutions; a longer step could leave the main lobe
_MAX_INDEX = 12.0  # far beyond any source, so that a thin fit to a depolarised one can still converge
_OWN_INDEX_SPREAD = 1.2  # at the least: cores and lobes lie within it of their sum's index
_WEAK_CURVATURE = 1e-2  # a prior 10 resolutions wide, which keeps an unconstrained parameter's error finite
# A prior: in a blend, each component is about as bright as the whole spectrum, or fainter.
# Without it, two huge components that nearly cancel can imitate any slope.
_BLEND_RIDGE = 0.5
_UNLIMITED = Limits(torch.inf, torch.inf)


class Ridge(NamedTuple):
    """A Gaussian prior on the amplitudes, as what it adds to their curvature: a `share` of that, and a `level`."""

    share: Tensor | float
    level: float = 0.0


@dataclass(frozen=True)
class Run:
    """Neighbouring components of one term, which are computed together."""

    term: SkyTerm
    components: slice
    rows: slice  # of the term's parameters, such as widths

    def term_params(self, parameters: Tensor) -> Tensor:
        """A view of those rows, as (parameter, component, pixel)."""
        count = self.components.stop - self.components.start
        return parameters[self.rows].unflatten(0, (len(self.term.parameters), count))


@dataclass(frozen=True)
class SourceModel:
    """A sum of sky terms. It gives their spectra, derivatives, bounds and priors to the optimiser."""

    terms: tuple[SkyTerm, ...]  # one for each component
    limits: Limits = _UNLIMITED
    index: str = "common"  # to all components; "own" for each; or "tied" to the mean of `Spectra.index_prior`
    behind_screen: bool = False
    largest_amplitude: ClassVar[float] = torch.inf

    @cached_property
    def count(self) -> int:
        return len(self.terms)

    @cached_property
    def indices(self) -> int:
        return {"tied": 0, "common": 1, "own": self.count}[self.index]

    @cached_property
    def runs(self) -> list[Run]:
        runs, component, row = [], 0, self.count
        for term, group in groupby(self.terms):
            count = len(list(group))
            runs.append(Run(term, slice(component, component + count), slice(row, row + count * len(term.parameters))))
            component, row = runs[-1].components.stop, runs[-1].rows.stop
        return runs

    @cached_property
    def rows(self) -> list[tuple[str, int]]:
        """Each parameter's name, and its component."""
        each = range(self.count)
        rows = [("depth", k) for k in each]
        rows += [(name, k) for run in self.runs for name in run.term.parameters for k in each[run.components]]
        rows += [("screen", SHARED)] * self.behind_screen
        return rows + [("index", k if self.index == "own" else SHARED) for k in range(self.indices)]

    @cached_property
    def index_rows(self) -> slice:
        return slice(len(self.rows) - self.indices, None)

    def each_run(self, parameters: Tensor) -> Iterator[tuple[Run, Tensor]]:
        """Each run with its term's parameters."""
        return ((run, run.term_params(parameters)) for run in self.runs)

    def start(self, depth: Tensor, variance: Tensor, index: Tensor) -> Tensor:
        """Parameters from each component's depth and variance (component, pixel) and an index, (pixel) or like them."""
        term_params = [run.term.with_variance(variance[run.components]).flatten(0, 1) for run in self.runs]
        return torch.cat([depth, *term_params, index.expand(self.indices, -1)])

    def variance(self, parameters: Tensor) -> Tensor:
        """Each component's variance in depth, (component, pixel)."""
        return joined([run.term.variance(term_params)[0] for run, term_params in self.each_run(parameters)])

    def bounds(self, device: torch.device) -> Tensor:
        """(3, parameter, 1): the lowest and highest values, and the longest step of a fit."""
        rows = [ends for run in self.runs for ends in run.term.bounds(self.limits) for _ in self.terms[run.components]]
        rows += [(0.0, self.limits.variance)] * self.behind_screen + [(-_MAX_INDEX, _MAX_INDEX)] * self.indices
        depths = [(-self.limits.depth, self.limits.depth, LONGEST_DEPTH_STEP)] * self.count
        table = depths + [(*ends, torch.inf) for ends in rows]
        return torch.tensor(table, dtype=torch.float32, device=device).T[..., None]

    def _weight(self, spectra: Spectra) -> Tensor:
        return spectra.weight_for_own_indices() if self.index == "own" else spectra.weight

    def shapes(self, parameters: Tensor, spectra: Spectra) -> tuple[Tensor, Derivatives]:
        """Each component's spectrum at unit amplitude as `spectra` would see it, (component, 2, channel, pixel).

        The second result gives the derivatives of their scaled sum, in the order of the parameters.
        """
        response, weight = spectra.response, self._weight(spectra)
        index = parameters[self.index_rows] if self.indices else spectra.index_prior[:1]
        if self.behind_screen:
            variance = parameters[self.runs[-1].rows.stop]
            weight = weight * response.log_screen(variance).exp()
            response = replace(response, tilt=response.tilt + response.tilt_per_variance * variance)
        shapes: list[Tensor] = []
        derivative_functions: list[tuple[slice, Callable]] = []
        for run, term_params in self.each_run(parameters):
            indices = index[run.components] if self.index == "own" else index
            shape, derive = run.term.spectra(response, parameters[run.components], term_params, indices, weight)
            shapes.append(shape)
            derivative_functions.append((run.components, derive))

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            by_run = [derive(amplitude[components], parts[components]) for components, derive in derivative_functions]
            columns = [*(of_run[0] for of_run in by_run), *(column for of_run in by_run for column in of_run[1:])]
            if self.behind_screen:
                columns.append(parts.sum(0, keepdim=True) * response.log_depolarisation)
            if self.indices:
                columns.append((parts.sum(0, keepdim=True) if self.count > self.indices else parts) * response.log_freq)
            return columns

        return joined(shapes), derivatives

    def ridge(self, spectra: Spectra) -> Ridge:
        """The Gaussian prior on the amplitudes. Its floor lets float32 solve for two components at one depth."""
        return Ridge(1e-6 + _BLEND_RIDGE / (1 + power(spectra.data)) if self.count > 1 else 1e-7)

    def prior(self, parameters: Tensor, index_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the other priors add to chi^2 (pixel), with half its downhill gradient and half its curvature."""
        prior_gradient, prior_curvature = torch.zeros_like(parameters), torch.full_like(parameters, _WEAK_CURVATURE)
        rows, (mean, spread) = self.index_rows, index_prior.unbind()
        spread = spread.clamp_min(_OWN_INDEX_SPREAD) if self.index == "own" else spread
        prior_curvature[rows] = of_index = spread**-2
        distance = mean - parameters[rows]
        prior_gradient[rows] = on_index = distance * of_index
        cost = (distance * on_index).sum(0)
        for run, term_params in self.each_run(parameters):
            if term_prior := run.term.prior(term_params, in_blend=self.count > 1):
                cost = cost + term_prior[0]
                prior_gradient[run.rows], prior_curvature[run.rows] = (part.flatten(0, 1) for part in term_prior[1:])
        return cost, prior_gradient, prior_curvature
