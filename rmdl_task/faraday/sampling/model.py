"""A model for QU-fitting: its terms, its uniform priors, and the coordinates in which it is sampled.

A point has a row for each non-linear parameter of `SourceModel`. Depths are in resolutions. Every other row is the
probit of its place in the prior, so that it has no bounds and its prior is a unit Gaussian.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, permutations

import torch
from torch import Tensor

from ...errors import InputError
from ..fitting.measure import MAX_COMPONENTS
from ..fitting.source_model import LONGEST_DEPTH_STEP, SHARED, Ridge, SourceModel
from ..spectra import Spectra
from ..terms import QU_TERMS
from ..terms.sky import Derivatives

RM_TOOLS_MODELS = {
    "m1": "thin",
    "m2": "screen",
    "m3": "(thin+thin)*screen",
    "m4": "screen+screen",
    "m5": "slab",
    "m6": "slab+slab",
    "m7": "internal",
    "m11": "thin+thin",
    "m12": "(internal)*screen",
    "m111": "thin+thin+thin",
}
# A Gaussian of 1 sigma 0.5 stands in for the amplitudes' prior in descents and draws, where the data do not hold them.
_RIDGE = Ridge(1e-6, 4.0)
_FARTHEST_PROBIT, _LONGEST_PROBIT_STEP = 5.0, 1.0
_DEPTH_CURVATURE = 1.0  # a choice: within one mode, a depth that the data do not constrain is known to a resolution


@dataclass(frozen=True)
class Values:
    """Parameters as (..., component, point), in resolutions. Those that a term lacks are 0."""

    depth: Tensor
    sigma: Tensor
    delta: Tensor
    index: Tensor  # over that of the spectrum's template
    screen: Tensor  # the sigma of one that lies before all components


@dataclass(frozen=True)
class QUModel(SourceModel):
    """A sum of sky terms with QU-fitting's priors. That on each amplitude is uniform in angle, and in modulus to 1."""

    index: str = "tied"
    max_width: float = 1.0  # resolutions
    index_reach: float = 3.0  # to either side of the index of Stokes I: enough for an inverted core beside a lobe
    largest_amplitude = 1.0

    @classmethod
    def named(cls, name: str) -> "QUModel":
        """Parses a name such as `slab+thin`, `(thin+thin)*screen` or `m11`. Raises `InputError` for an unknown one."""
        text = RM_TOOLS_MODELS.get(name, name)
        screened = re.fullmatch(r"\((.*)\)\*screen", text)
        names = (screened[1] if screened else text).split("+")
        if len(names) > MAX_COMPONENTS or set(names) - set(QU_TERMS):
            raise InputError(
                f"qufit_models has {name!r}. A model is a sum of up to {MAX_COMPONENTS} of {', '.join(QU_TERMS)}, "
                f"such as slab+thin or (thin+thin)*screen; or one of RM-Tools' {', '.join(RM_TOOLS_MODELS)}."
            )
        return cls(tuple(QU_TERMS[name] for name in sorted(names)), behind_screen=bool(screened))

    @property
    def unknowns(self) -> int:
        return len(self.rows) + 2 * self.count

    def rows_of(self, *names: str) -> list[int]:
        return [row for row, (name, _) in enumerate(self.rows) if name in names]

    def rows_without(self, *components: int) -> list[int]:
        return [row for row, (_, k) in enumerate(self.rows) if k not in components]

    def without(self, *components: int) -> "QUModel":
        return replace(self, terms=tuple(term for k, term in enumerate(self.terms) if k not in components))

    def smaller(self, most_left_out: int) -> dict["QUModel", tuple[int, ...]]:
        """The models that lack up to so many components but not all, each with the components that it lacks."""
        counts = range(1, min(most_left_out + 1, self.count))
        return {self.without(*gone): gone for count in counts for gone in combinations(range(self.count), count)}

    @cached_property
    def relabellings(self) -> list[tuple[int, ...]]:
        """The orders of the components that give the same model."""
        orders = permutations(range(self.count))
        return [order for order in orders if tuple(self.terms[k] for k in order) == self.terms]

    def relabelled_rows(self, order: tuple[int, ...]) -> list[int]:
        return [self.rows.index((name, k if k == SHARED else order[k])) for name, k in self.rows]

    def _value(self, name: str, place: Tensor) -> Tensor:
        """A width, or an index over that of the template, from its place in the prior, from 0 to 1."""
        return self.index_reach * (2 * place - 1) if name == "index" else self.max_width * place

    def values(self, points: Tensor) -> Values:
        """Converts points (..., row, point) from the sampler's coordinates to depths, widths and indices."""
        zeros = points.new_zeros(5, *points.shape[:-2], self.count, points.shape[-1])
        values = Values(*zeros)
        for (name, k), row in zip(self.rows, points.unbind(-2), strict=True):
            row = row if name == "depth" else self._value(name, torch.special.ndtr(row))
            getattr(values, name)[..., slice(None) if k == SHARED else slice(k, k + 1), :] = row.unsqueeze(-2)
        return values

    def width_coordinate(self, width: Tensor) -> Tensor:
        """The row that gives this width, or one just inside the prior."""
        return torch.special.ndtri((width / self.max_width).clamp(1e-6, 0.98))

    def bounds(self, device: torch.device) -> Tensor:
        """(3, row, 1): the lowest and highest values of each row, and the longest step of a descent."""
        depth = (-self.limits.depth, self.limits.depth, LONGEST_DEPTH_STEP)
        probit = (-_FARTHEST_PROBIT, _FARTHEST_PROBIT, _LONGEST_PROBIT_STEP)
        rows = [depth if name == "depth" else probit for name, _ in self.rows]
        return torch.tensor(rows, dtype=torch.float32, device=device).T[..., None]

    def _weight(self, spectra: Spectra) -> Tensor:
        return spectra.weight if self.index == "tied" else spectra.weight_for_own_indices()

    def shapes(self, parameters: Tensor, spectra: Spectra) -> tuple[Tensor, Derivatives]:
        """As for `SourceModel`, but `parameters` (row, pixel) are points, and the derivatives are by their rows."""
        if len(self.rows) == self.count:
            return super().shapes(parameters, spectra)
        depths, probits, names = parameters[: self.count], parameters[self.count :], self.rows[self.count :]
        physical, by_place = [*depths], []
        for (name, _), place in zip(names, torch.special.ndtr(probits), strict=True):
            value, squared = self._value(name, place), name in ("sigma", "screen")
            physical.append(value + spectra.index_prior[0] if name == "index" else value.square() if squared else value)
            span = 2 * self.index_reach if name == "index" else self.max_width
            by_place.append(2 * span * value if squared else torch.full_like(value, span))
        shapes, derivatives = super().shapes(torch.stack(physical), spectra)

        def by_rows(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            slopes = torch.stack(by_place) * (-0.5 * probits.square()).exp() / (2 * torch.pi) ** 0.5
            columns = torch.cat(derivatives(amplitude, parts))
            columns[self.count :].mul_(slopes[:, None, None])
            return [columns]

        return shapes, by_rows

    def ridge(self, spectra: Spectra) -> Ridge:
        return _RIDGE if self.count > 1 else _RIDGE._replace(share=0.0)

    def prior(self, parameters: Tensor, index_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prior_gradient, prior_curvature = -parameters, torch.ones_like(parameters)
        prior_gradient[: self.count], prior_curvature[: self.count] = 0, _DEPTH_CURVATURE
        return prior_gradient.square().sum(0), prior_gradient, prior_curvature
