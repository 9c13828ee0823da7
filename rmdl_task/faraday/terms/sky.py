"""What every kind of Faraday component provides.

A component has a depth, a complex amplitude and a spectral index. A term adds the widths of its profile in depth. These
are passed as `term_params`, shaped (parameter, component, pixel). As everywhere in a fit, depths are in resolutions and
lambda^2 in their inverse. A term states its physics once, in `spectra`, which both the fit and the sampler call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..response import Response

# From the amplitudes (component, 2, pixel) and the spectra scaled by them, the derivatives of those spectra:
# by depth, and then by each of the term's parameters. Each is shaped like the spectra.
Derivatives = Callable[[Tensor, Tensor], list[Tensor]]

WIDTHS = ("sigma", "delta")
# A chosen prior: in a blend, a dispersion over a tenth of a resolution (a FWHM of a quarter) is penalised.
_NARROW_VARIANCE = 0.1**2


@dataclass(frozen=True)
class Limits:
    """The largest depth (in resolutions) and variance (in their square) that a fitted component may have."""

    depth: float
    variance: float  # of a Gaussian that is invisible even in the highest channel


class SkyTerm(ABC):
    """A profile in Faraday depth. The defaults are those of a term with no width."""

    name: str
    # Those of `WIDTHS` that it has. For sigma, the parameter that is fitted is its square.
    parameters: tuple[str, ...] = ()
    symmetric = True  # whether what survives in any band is centred on its depth
    replayable = True  # whether a CUDA graph may record it: see `replay`
    delta_chi2_threshold = 0.0  # by how much it must lower chi^2 to replace a screen
    blend_discount_chi2 = 0.0  # where it is the best model, the threshold for a further component is lower by this

    def __eq__(self, other: object) -> bool:
        """By name, since workers get copies."""
        return isinstance(other, SkyTerm) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @abstractmethod
    def spectra(
        self, response: Response, depth: Tensor, term_params: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        """Weighted, channel-averaged spectra (component, 2, channel, pixel) of unit amplitude, and their derivatives.

        `depth`, `index` and `weight` are as in `Response.gaussians`.
        """

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        """The lowest and highest value of each of the term's parameters."""
        return []

    def prior(self, term_params: Tensor, in_blend: bool) -> tuple[Tensor, Tensor, Tensor] | None:
        """The prior's part of chi^2 (pixel), and half its downhill gradient and curvature, like `term_params`."""
        if not (in_blend and self.parameters):
            return None
        variance, gradient = self.variance(term_params)
        scale = variance + _NARROW_VARIANCE
        slope = gradient / scale
        return 2 * (scale / _NARROW_VARIANCE).log().sum(0), -slope, slope.square()

    def with_variance(self, variance: Tensor) -> Tensor:
        """The term's parameters that give this variance in depth, (component, pixel)."""
        return variance.new_zeros(0, *variance.shape)

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        """Roughly its variance if it depolarises as fast, at lambda^2 = `reference`, as a screen of `variance`."""
        return variance

    def variance(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        """The variance in depth (component, pixel), and its gradient, like `term_params`."""
        return term_params.sum(0), term_params

    def profile(self, distance: Tensor, dispersion: Tensor, step: Tensor) -> Tensor:
        """The emission, to any scale, in cells of width `step` at these distances (spectrum, cell) from the centre."""
        # Widening by half a cell lets a thin component keep its depth between two cells.
        return torch.softmax(-0.5 * distance.square() / (dispersion.square() + (step / 2) ** 2), 1)

    def widths(self, term_params: Tensor) -> tuple[Tensor, Tensor]:
        """Sigma and delta, each (component, pixel); 0 where the term has none."""
        named, zero = dict(zip(self.parameters, term_params, strict=True)), term_params.new_zeros(term_params.shape[1:])
        return named.get("sigma", zero).sqrt(), named.get("delta", zero)

    def params_from_widths(self, sigma: Tensor, delta: Tensor) -> Tensor:
        """The inverse of `widths`, for tensors of one shape."""
        return torch.stack([sigma.square(), delta])[[WIDTHS.index(name) for name in self.parameters]]

    def _at_wavelengths(self, term_params: Tensor, response: Response) -> tuple[Tensor, Derivatives]:
        """`spectra` at depth 0 and index 0."""
        zero = term_params.new_zeros(term_params.shape[1:])
        return self.spectra(response, zero, term_params, zero, torch.ones_like(response.offset))

    def envelope(self, sigma: Tensor, delta: Tensor, lambda_sq: Tensor) -> Tensor:
        """Computes the complex factor D by which the term depolarises. The arguments broadcast.

        Args:
            sigma, delta: Its widths, in rad/m2 or in resolutions.
            lambda_sq: The wavelength squared, in the inverse of that unit.
        """
        sigma, delta, lambda_sq = torch.broadcast_tensors(sigma, delta, lambda_sq)
        term_params = self.params_from_widths(sigma.reshape(1, -1), delta.reshape(1, -1))
        response = Response.monochromatic(lambda_sq.reshape(1, -1), 1.0).before_depolarisation()
        return torch.complex(*self._at_wavelengths(term_params, response)[0][0]).reshape(sigma.shape)

    def surviving(self, term_params: Tensor, reference: float, lambda_sq: Tensor) -> tuple[Tensor, Tensor]:
        """The modulus of `spectra` at `lambda_sq` (pixel) for index 0, (component, pixel); and its gradient."""
        if not self.parameters:
            return 1 + term_params.sum(0), term_params
        shape, derivatives = self._at_wavelengths(term_params, Response.monochromatic(lambda_sq[None], reference))
        size, one = shape.square().sum((1, 2)).sqrt(), torch.zeros_like(shape[:, :, 0])
        one[:, 0] = 1
        slopes = torch.stack(derivatives(one, shape)[1:])
        return size, (slopes * shape).sum((2, 3)) / size.clamp_min(1e-20)
