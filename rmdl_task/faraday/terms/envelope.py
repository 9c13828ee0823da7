"""A sky term that is given by its depolarisation D alone. The channel average and the derivatives follow from that."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from ..batched import scaled
from ..response import Response
from .sky import Derivatives, Limits, SkyTerm

# The step for numerical derivatives, in a width times lambda^2 or its square. Float32 then leaves slopes good to 0.1%.
_DIFFERENCE = 1e-3
# A choice: the largest sigma^2, over that of an invisible screen. A profile that depolarises more slowly than a
# Gaussian is still seen there.
_DEEPEST = 30.0
_SMALL_TURN = 1e-3  # the variance in depth is read from the fall of D where a width times lambda^2 is this small


class EnvelopeTerm(SkyTerm):
    """A sky term that needs only its `envelope`. CONTRIBUTING.md has a worked example of a subclass."""

    symmetric = False

    @abstractmethod
    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        """Computes the depolarisation D, real or complex. The arguments broadcast.

        D may depend only on sigma lambda^2 and delta lambda^2, and must be smooth within a channel.

        Args:
            sigma, delta: The widths, in rad/m2 or in resolutions.
            lambda_sq: The wavelength squared, in the inverse of that unit.
        """

    def _moved(self, term_params: Tensor, reference: float) -> Iterator[tuple[Tensor, Tensor]]:
        """For each parameter in turn, `term_params` with that one moved a little; and the step (component, pixel)."""
        for row, name in enumerate(self.parameters):
            moved = term_params.clone()
            moved[row] += _DIFFERENCE * (reference**-2 + term_params[row] if name == "sigma" else 1 / reference)
            yield moved, moved[row] - term_params[row]

    def spectra(
        self, response: Response, depth: Tensor, term_params: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        lambda_sq, average = response.sampled(depth, index, weight)

        def envelope(term_params: Tensor) -> Tensor:
            sigma, delta = self.widths(term_params)
            return self.envelope(sigma[:, None], delta[:, None], lambda_sq)

        unmoved = envelope(term_params)

        def derivatives(amplitude: Tensor, parts: Tensor) -> list[Tensor]:
            by_depth = scaled(average(2j * (lambda_sq - response.reference) * unmoved), amplitude)
            moves = self._moved(term_params, response.reference)
            return [
                by_depth,
                *(scaled(average(envelope(to) - unmoved), amplitude / step[:, None]) for to, step in moves),
            ]

        return average(unmoved), derivatives

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        """The lowest and highest value of each of the term's parameters."""
        return [(0.0, _DEEPEST * limits.variance if name == "sigma" else 2 * limits.depth) for name in self.parameters]

    def with_variance(self, variance: Tensor) -> Tensor:
        """The parameters that give this variance in depth, using only the first of the term's widths."""
        one = torch.ones_like(variance)
        widths = (one, 0 * one) if self.parameters[0] == "sigma" else (0 * one, one)
        scale = (variance / self.variance(self.params_from_widths(*widths))[0].clamp_min(1e-6)).sqrt()
        return self.params_from_widths(widths[0] * scale, widths[1] * scale)

    def variance(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        """The variance in depth and its gradient, from ln|D| = -2 variance lambda^4 at short wavelengths."""

        def from_first_fall(term_params: Tensor) -> Tensor:
            sigma, delta = self.widths(term_params.double())
            lambda_sq = _SMALL_TURN / (sigma + delta.abs()).clamp_min(1e-9)
            return (-0.5 * self.envelope(sigma, delta, lambda_sq).abs().log()).clamp_min(0) / lambda_sq.square()

        unmoved = from_first_fall(term_params)
        slopes = [(from_first_fall(moved) - unmoved) / step for moved, step in self._moved(term_params, 1.0)]
        return unmoved.to(term_params.dtype), torch.stack(slopes).to(term_params.dtype)
