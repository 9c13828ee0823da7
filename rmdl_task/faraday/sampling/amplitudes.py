"""The complex amplitudes, in which a model is linear: their Gaussian at each point, and draws from it.

Their prior is uniform in modulus up to 1 and in angle, which is 1 / (2 pi |a|) on the unit disc. They are drawn one
after another, each within the disc (Geweke, Hajivassiliou and Keane's simulator), and the weight of a draw is an
estimate of the likelihood averaged over that prior.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..batched import anywhere
from ..vectorised import log

# Within this many sigma of 0 the prior is replaced by its mean there. That bounds the weights, and moves ln Z by 0.003.
_CORE_SIGMA = 0.3
_FAR_TAIL_SIGMA = 6.0  # beyond which a Gaussian's tail is drawn as an exponential


def _modulus(values: Tensor) -> Tensor:
    return (values.real.square() + values.imag.square()).sqrt()


def _ln_far_tail(deviate: Tensor) -> Tensor:
    """The ln of the Gaussian's area below `deviate`, by its asymptotic series: to 6e-5 from `_FAR_TAIL_SIGMA` on."""
    small = deviate.square().reciprocal()
    series = 1 - small * (1 - 3 * small * (1 - 5 * small))
    return log(series / (-((2 * torch.pi) ** 0.5) * deviate)) - deviate.square() / 2


class Amplitudes:
    """chi^2 + ridge |a|^2 = least + the sum over k of norm_k |a_k - mean_k|^2, and mean_k depends on the later a."""

    def __init__(self, cost: Tensor, best: Tensor, curvature: Tensor, ridge: Tensor) -> None:
        """From the fields of a `LinearFit`, with (pixel, point) in place of the pixel axis."""
        self.count, self.least, self._ridge = len(best), cost.double(), ridge[::2].double()
        matrix = torch.complex(curvature[::2, ::2].double(), curvature[1::2, ::2].double())
        self._seen = (matrix.diagonal().real.movedim(-1, 0) - self._ridge).clamp_min(0)
        self._best, self._norms, self._slopes = torch.complex(*best.double().unbind(1)), [], []
        for k in range(self.count):
            self._norms.append(torch.maximum(matrix[0, 0].real, self._ridge[k]))
            self._slopes.append(matrix[0, 1:] / self._norms[k])
            matrix = matrix[1:, 1:] - matrix[1:, :1] * self._slopes[k]

    def _conditionals(self, chosen: list[Tensor]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each component from the last, with its mean and norm. The caller puts its amplitude first in `chosen`."""
        for k in reversed(range(self.count)):
            moves = zip(self._slopes[k], chosen, self._best[k + 1 :], strict=True)
            yield k, self._best[k] - sum(slope * (later - best) for slope, later, best in moves), self._norms[k]

    def least_chi2(self) -> Tensor:
        """(pixel, point): chi^2 for the amplitudes that fit best within the prior, or nearly so."""
        chosen: list[Tensor] = []
        chi2 = self.least
        for k, mean, norm in self._conditionals(chosen):
            size = _modulus(mean)
            chosen.insert(0, mean * size.clamp_min(1).reciprocal())
            chi2 = chi2 + norm * (size - 1).clamp_min(0).square() - self._ridge[k] * size.clamp_max(1).square()
        return chi2

    def draw(self, across: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
        """Amplitudes (pixel, component, point), and the ln of exp(-chi^2 / 2) averaged over their prior.

        `across` holds Gaussian deviates and `along` uniform ones, each (component, point).
        """
        chosen: list[Tensor] = []
        ln_weight = -0.5 * self.least
        for k, mean, norm in self._conditionals(chosen):
            size, spread = _modulus(mean).clamp_min(1e-100), norm.rsqrt()
            side = across[k] * spread
            rim = (1 - side.square()).clamp_min(0).sqrt()
            rim_sigma = (rim - size) / spread
            inside = torch.special.ndtr(rim_sigma.clamp(-_FAR_TAIL_SIGMA, _FAR_TAIL_SIGMA))
            step, ln_inside = 2**0.5 * (2 * along[k] * inside - 1).erfinv(), log(inside)
            if anywhere(far := rim_sigma < -_FAR_TAIL_SIGMA):
                step = torch.where(far, rim_sigma - along[k].log() / rim_sigma, step)
                ln_inside = torch.where(far, _ln_far_tail(rim_sigma), ln_inside)
            forward = size + step * spread
            chosen.insert(0, torch.complex(forward / size, side / size) * mean)
            modulus_sq, core = forward.square() + side.square(), _CORE_SIGMA * spread
            modulus = torch.where(modulus_sq < core.square(), core / 2, modulus_sq.sqrt())
            ln_weight = ln_weight + ln_inside + 0.5 * self._ridge[k] * modulus_sq - log(norm * modulus)
            ln_weight = ln_weight.masked_fill((forward < -rim) | (rim == 0), -torch.inf)
        return torch.stack(chosen, 1), ln_weight

    def snr(self, amplitude: Tensor) -> Tensor:
        """(pixel, component, point): the S/N of each component by itself, at these amplitudes."""
        return _modulus(amplitude) * self._seen.sqrt().transpose(0, 1)
