"""A model for QU-fitting: its terms, its uniform priors, and the coordinates in which it is sampled.

A point has a row for each non-linear parameter. Depths are in resolutions from the spectrum's peak. Every other row is
the probit of its place in the prior, so that it has no bounds and its prior is a unit Gaussian.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations

import torch
from torch import Tensor

from ...errors import InputError
from ..terms import PROFILES, SCREEN, Profile

MAX_TERMS = 3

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
SHARED = -1  # in place of a component's number


@dataclass(frozen=True)
class Values:
    """Parameters as (..., component, point), in resolutions. Those that a term lacks are 0."""

    depth: Tensor
    sigma: Tensor
    delta: Tensor
    index: Tensor  # over that of the spectrum's template
    screen: Tensor  # the sigma of one that lies before all components


@dataclass(frozen=True)
class QUModel:
    terms: tuple[Profile, ...]
    behind_screen: bool = False
    index: str = "tied"  # or "common" to all components, or "free" for each
    max_width: float = 1.0  # resolutions
    index_reach: float = 3.0  # to either side of the index of Stokes I: enough for an inverted core beside a lobe

    @classmethod
    def named(cls, name: str) -> "QUModel":
        """From such as `slab+thin`, `(thin+thin)*screen` or `m11`. Raises `InputError`."""
        text = RM_TOOLS_MODELS.get(name, name)
        screened = re.fullmatch(r"\((.*)\)\*screen", text)
        names = (screened[1] if screened else text).split("+")
        if len(names) > MAX_TERMS or set(names) - set(PROFILES):
            raise InputError(
                f"qufit_models has {name!r}. A model is a sum of up to {MAX_TERMS} of {', '.join(PROFILES)}, such as "
                f"slab+thin or (thin+thin)*screen; or one of RM-Tools' {', '.join(RM_TOOLS_MODELS)}."
            )
        return cls(tuple(PROFILES[name] for name in sorted(names)), bool(screened))

    @property
    def count(self) -> int:
        return len(self.terms)

    @cached_property
    def rows(self) -> list[tuple[str, int]]:
        """Each row's field of `Values`, and its component."""
        own = ("index",) * (self.index == "free")
        rows = [(name, k) for k, term in enumerate(self.terms) for name in ("depth", *term.sampled, *own)]
        return rows + [("screen", SHARED)] * self.behind_screen + [("index", SHARED)] * (self.index == "common")

    @property
    def unknowns(self) -> int:
        return len(self.rows) + 2 * self.count

    def rows_of(self, *names: str) -> list[int]:
        return [row for row, (name, _) in enumerate(self.rows) if name in names]

    def rows_without(self, *components: int) -> list[int]:
        return [row for row, (_, k) in enumerate(self.rows) if k not in components]

    def without(self, *components: int) -> "QUModel":
        return replace(self, terms=tuple(term for k, term in enumerate(self.terms) if k not in components))

    @cached_property
    def relabellings(self) -> list[tuple[int, ...]]:
        """The orders of the components that give the same model."""
        orders = permutations(range(self.count))
        return [order for order in orders if tuple(self.terms[k] for k in order) == self.terms]

    def relabelled_rows(self, order: tuple[int, ...]) -> list[int]:
        return [self.rows.index((name, k if k == SHARED else order[k])) for name, k in self.rows]

    def values(self, points: Tensor) -> Values:
        """From points shaped (..., row, point)."""
        found = points.new_zeros(5, *points.shape[:-2], self.count, points.shape[-1])
        values = Values(*found)
        for (name, k), row in zip(self.rows, points.unbind(-2), strict=True):
            if name != "depth":
                place = torch.special.ndtr(row)
                row = self.index_reach * (2 * place - 1) if name == "index" else self.max_width * place
            getattr(values, name)[..., slice(None) if k == SHARED else slice(k, k + 1), :] = row.unsqueeze(-2)
        return values

    def width_coordinate(self, width: Tensor) -> Tensor:
        """The row that gives this width, or one just inside the prior."""
        return torch.special.ndtri((width / self.max_width).clamp(1e-6, 0.98))

    def extent(self, values: Values) -> Tensor:
        """(..., component, point): how far each reaches from its depth."""
        own = [term.extent(values.sigma[..., k, :], values.delta[..., k, :]) for k, term in enumerate(self.terms)]
        return torch.stack(own, -2) + SCREEN.extent(values.screen, values.screen.new_zeros(()))

    def envelope(self, k: int, sigma: Tensor, delta: Tensor, screen: Tensor, lambda_sq: Tensor) -> Tensor:
        """That of component `k`, with the screen before it."""
        own = self.terms[k].envelope(sigma, delta, lambda_sq)
        return own * SCREEN.envelope(screen, delta, lambda_sq) if self.behind_screen else own
