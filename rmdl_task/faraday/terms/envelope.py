"""A sky term that is given by its depolarisation D alone. The channel average and the derivatives follow from that."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from ..batched import scaled
from ..response import Response
from .sky import Derivatives, Limits, SkyTerm

_DIFFERENCE = 1e-3  # in a width times lambda^2, or its square: float32 then leaves slopes good to 0.1%
_DEEPEST = 30.0  # sigma^2 over that of an invisible screen: a slower fall than a Gaussian's is still seen there
_SMALL_TURN = 1e-3  # a width times the lambda^2 at which the first fall of D gives the variance in depth


class EnvelopeTerm(SkyTerm):
    symmetric = False

    @abstractmethod
    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        """D, real or complex. It depends only on sigma lambda^2 and delta lambda^2, and must be smooth in a channel."""

    def _moved(self, own: Tensor, reference: float) -> Iterator[tuple[Tensor, Tensor]]:
        """For each own parameter, `own` with that one moved a little; and the step (component, pixel)."""
        for row, name in enumerate(self.parameters):
            moved = own.clone()
            moved[row] += _DIFFERENCE * (reference**-2 + own[row] if name == "sigma" else 1 / reference)
            yield moved, moved[row] - own[row]

    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        lambda_sq, average = response.sampled(depth, index, weight)

        def envelope(own: Tensor) -> Tensor:
            sigma, delta = self.widths(own)
            return self.envelope(sigma[:, None], delta[:, None], lambda_sq)

        here = envelope(own)

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            by_depth = scaled(average(2j * (lambda_sq - response.reference) * here), amplitude)
            moves = self._moved(own, response.reference)
            return [by_depth, *(scaled(average(envelope(to) - here), amplitude / step[:, None]) for to, step in moves)]

        return average(here), derivatives

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        return [(0.0, _DEEPEST * limits.variance if name == "sigma" else 2 * limits.depth) for name in self.parameters]

    def with_variance(self, variance: Tensor) -> Tensor:
        """With the first of its widths alone."""
        one = torch.ones_like(variance)
        widths = (one, 0 * one) if self.parameters[0] == "sigma" else (0 * one, one)
        scale = (variance / self.variance(self.own(*widths))[0].clamp_min(1e-6)).sqrt()
        return self.own(widths[0] * scale, widths[1] * scale)

    def variance(self, own: Tensor) -> tuple[Tensor, Tensor]:
        def from_first_fall(own: Tensor) -> Tensor:
            sigma, delta = self.widths(own.double())
            lambda_sq = _SMALL_TURN / (sigma + delta.abs()).clamp_min(1e-9)
            return (-0.5 * self.envelope(sigma, delta, lambda_sq).abs().log()).clamp_min(0) / lambda_sq.square()

        here = from_first_fall(own)
        slopes = [(from_first_fall(moved) - here) / step for moved, step in self._moved(own, 1.0)]
        return here.to(own.dtype), torch.stack(slopes).to(own.dtype)
