"""What every kind of Faraday component provides.

A component has a depth, a complex amplitude and a spectral index. A term adds the parameters of its profile in depth.
These travel as `own`, shaped (parameter, component, pixel). As everywhere in a fit, depths are in resolutions and
lambda^2 in their inverse. The defaults here are those of a term with no width.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..response import Response
from .profile import Profile

# From the amplitudes (component, 2, pixel) and the spectra scaled by them, the derivatives of those spectra:
# by depth, and then by each own parameter. Each is shaped like the spectra.
Derivatives = Callable[[Tensor, Tensor], list[Tensor]]

# In a blend, a dispersion over a tenth of a resolution (a FWHM of a quarter) has to be asked for by the data.
_NARROW_VARIANCE = 0.1**2


@dataclass(frozen=True)
class Limits:
    """How far a band and a search range let components go."""

    depth: float
    variance: float  # of a Gaussian that is invisible even in the highest channel


class Term(Profile):
    parameters: ClassVar[tuple[str, ...]] = ()
    delta_chi2: ClassVar[float] = 0.0  # that it must gain over a screen in its place
    handicap_chi2: ClassVar[float] = 0.0  # by which a further component's threshold is lowered against it

    @abstractmethod
    def spectra(
        self, response: Response, depth: Tensor, own: Tensor, index: Tensor, weight: Tensor
    ) -> tuple[Tensor, Derivatives]:
        """Weighted, channel-averaged spectra (component, 2, channel, pixel) of unit amplitude, and their derivatives.

        `depth`, `index` and `weight` are as in `Response.gaussians`.
        """

    def bounds(self, limits: Limits) -> list[tuple[float, float]]:
        """The lowest and highest value of each own parameter."""
        return []

    def prior(self, own: Tensor, in_blend: bool) -> tuple[Tensor, Tensor, Tensor] | None:
        """What the prior adds to chi^2 (pixel), with half its downhill gradient and half its curvature, like `own`."""
        if not (in_blend and self.parameters):
            return None
        variance, gradient = self.variance(own)
        scale = variance + _NARROW_VARIANCE
        return 2 * (scale / _NARROW_VARIANCE).log().sum(0), -gradient / scale, (gradient / scale).square()

    def with_variance(self, variance: Tensor) -> Tensor:
        """Own parameters that give this variance in depth (component, pixel)."""
        return variance.new_zeros(0, *variance.shape)

    def variance_for_slope(self, variance: Tensor, reference: float) -> Tensor:
        """Roughly the variance at which it falls at lambda^2 = `reference` as fast as a screen of `variance` does."""
        return variance

    def variance(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """The variance in depth (component, pixel), and its gradient, like `own`."""
        return own.sum(0), own

    def widths(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """The sigma and delta of `envelope`, each (component, pixel)."""
        return own.sum(0), own.sum(0)

    def surviving(self, own: Tensor, reference: float, lambda_sq: Tensor) -> tuple[Tensor, Tensor]:
        """The modulus of `spectra` in a narrow channel at `lambda_sq` (pixel), for index 0; and its gradient."""
        return 1 + own.sum(0), own

    def profile(self, distance: Tensor, dispersion: Tensor, step: Tensor) -> Tensor:
        """The emission, to any scale, in cells of width `step` at these distances (spectrum, cell) from the centre."""
        # Widening by half a cell lets a thin component keep its depth between two cells.
        return torch.softmax(-0.5 * distance.square() / (dispersion.square() + (step / 2) ** 2), 1)
