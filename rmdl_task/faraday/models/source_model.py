"""The source models that are fitted to spectra.

A model has non-linear parameters (parameter, pixel), of which the last is the spectral index, and one
complex amplitude a component, which the fit solves for exactly at every step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batched import times, times_i
from ..response import Response

# Turns amplitudes (component, 2, pixel) and each component's spectrum into the Jacobian's columns.
Derivatives = Callable[[Tensor, Tensor], list[Tensor]]

_MAX_INDEX = 12.0
_NARROW_VARIANCE = 0.1**2  # in a blend, wider components than this have to be asked for by the data
_NARROWEST_SLAB = 0.02


def scaled(shapes: Tensor, amplitude: Tensor) -> Tensor:
    return times(shapes, amplitude[:, :1], amplitude[:, 1:])


@dataclass(frozen=True)
class Model:
    """`count` thin components. Parameters: their depths, then the index."""

    response: Response
    depth_limit: float
    count: int = 1

    def depth(self, parameters: Tensor) -> Tensor:
        return parameters[: self.count]

    def variance(self, parameters: Tensor) -> Tensor:
        return torch.zeros_like(parameters[: self.count])

    def _width_bounds(self) -> list[tuple[float, float]]:
        return []

    def bounds(self) -> Tensor:
        """(2, parameter, 1): the lowest and highest values."""
        rows = [(-self.depth_limit, self.depth_limit)] * self.count + self._width_bounds() + [(-_MAX_INDEX, _MAX_INDEX)]
        return torch.tensor(rows, device=self.response.device).T[..., None]

    def shapes(self, parameters: Tensor, weight: Tensor) -> tuple[Tensor, Derivatives]:
        shape, slope = self.response.shapes(self.depth(parameters), None, parameters[-1], weight)
        return shape, lambda amplitude, parts: [scaled(slope, amplitude), self._by_index(parts)]

    def _by_index(self, parts: Tensor) -> Tensor:
        return (parts.sum(0, keepdim=True) if len(parts) > 1 else parts) * self.response.log_freq

    def prior(self, parameters: Tensor, index_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What the priors add to chi^2, with half its downhill gradient and half its curvature."""
        pull, stiffness = torch.zeros_like(parameters), torch.full_like(parameters, 1e-2)
        stiffness[-1] = index_prior[1] ** -2
        distance = index_prior[0] - parameters[-1]
        pull[-1] = distance * stiffness[-1]
        return distance * pull[-1], pull, stiffness


class Gaussians(Model):
    """`count` Gaussians in depth. Parameters: their depths, their variances, then the index."""

    def variance(self, parameters: Tensor) -> Tensor:
        return parameters[self.count : -1]

    def _width_bounds(self) -> list[tuple[float, float]]:
        return [(0.0, self.response.max_variance)] * self.count

    def shapes(self, parameters: Tensor, weight: Tensor) -> tuple[Tensor, Derivatives]:
        shape, slope = self.response.shapes(self.depth(parameters), self.variance(parameters), parameters[-1], weight)

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            return [scaled(slope, amplitude), parts * self.response.log_depolarisation, self._by_index(parts)]

        return shape, derivatives

    def prior(self, parameters: Tensor, index_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cost, pull, stiffness = super().prior(parameters, index_prior)
        if self.count > 1:
            scale = self.variance(parameters) + _NARROW_VARIANCE
            cost = cost + 2 * (scale / _NARROW_VARIANCE).log().sum(0)
            pull[self.count : -1] = -1 / scale
            stiffness[self.count : -1] = scale**-2
        return cost, pull, stiffness


class Slab(Model):
    """One Burn slab, whose amplitude is that before depolarisation. Parameters: centre, full width, index.

    Its spectrum is that of two thin components at its faces, falling as 1 / lambda^2.
    """

    def variance(self, parameters: Tensor) -> Tensor:
        return parameters[1:2] ** 2 / 12

    def _width_bounds(self) -> list[tuple[float, float]]:
        return [(_NARROWEST_SLAB, 2 * self.depth_limit)]

    def shapes(self, parameters: Tensor, weight: Tensor) -> tuple[Tensor, Derivatives]:
        centre, width, index = parameters
        side = parameters.new_tensor([[1.0], [-1.0]])
        faces, slopes = self.response.shapes(centre + side * width / 2, None, index + 2, weight)
        turn = width * self.response.reference
        factor = torch.stack([turn.sin().expand(2, -1), -side * turn.cos()], 1) / (2 * turn)
        faces, slopes = scaled(faces, factor), scaled(slopes, factor)
        shape = faces.sum(0, keepdim=True)
        by_width = (slopes[0] - slopes[1]) / 2 + self.response.reference * times_i(faces[0] - faces[1]) - shape / width

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            return [scaled(slopes.sum(0, keepdim=True), amplitude), scaled(by_width, amplitude), self._by_index(parts)]

        return shape, derivatives
