"""RM synthesis at chosen depths (Brentjens and de Bruyn 2005): F(phi) is the sum of w P conj(template) over channels.

It gives complex Faraday spectra. To find only the best depth of each spectrum, `DepthSearch` is faster.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from .band import Band
from .batched import without_common
from .response import Response
from .search import LEAST_SHARE_LEFT


@dataclass(frozen=True, eq=False)
class RMSynthesis:
    """RM synthesis at a fixed set of depths. Phases refer to lambda0^2, and the weights set the normalisation."""

    templates: np.ndarray  # (channel, depth): the spectrum of a thin source that is 1 at lambda0^2

    @classmethod
    def plain(cls, band: Band, depths_radm2: np.ndarray, dtype: DTypeLike = complex) -> "RMSynthesis":
        """Makes the synthesis for a flat spectrum, sampled at the channels' centres.

        Args:
            band: The channels.
            depths_radm2: (depth).
            dtype: The complex type of the templates.
        """
        return cls(np.exp(2j * np.outer(depths_radm2, band.lambda_sq_m2 - band.lambda0_sq_m2)).astype(dtype).T)

    @classmethod
    def matched(cls, response: Response, depths: np.ndarray) -> "RMSynthesis":
        """Makes the synthesis for the typical spectral index, averaged over each channel.

        Args:
            response: That of the band, on the CPU.
            depths: (depth), in resolutions.
        """
        parts = response.template(torch.tensor(depths, dtype=torch.float32), torch.ones(1, 1))
        return cls(torch.complex(*parts).numpy())

    @cached_property
    def _kernel(self) -> np.ndarray:
        return self.templates.conj().T

    def __call__(self, values: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """Computes complex Faraday spectra, (depth) or (depth, spectrum), in the unit of the weighted values.

        Args:
            values: Q + iU, (channel) or (channel, spectrum).
            weight: (channel); 1 if not given.
        """
        return (self._kernel if weight is None else self._kernel * weight) @ values

    def at_both_signs(self, spectra: Tensor) -> Tensor:
        """The Faraday spectra (sign, 2, spectrum, depth) at the depths and at minus them, of (2, channel, spectrum).

        The templates at minus the depths are the conjugates, so four real products serve both.
        """
        templates = torch.from_numpy(np.hstack([self.templates.real, self.templates.imag])).to(spectra.device)
        (q_real, q_imag), (u_real, u_imag) = ((part.T @ templates).chunk(2, 1) for part in spectra)
        both = q_real.new_empty(2, 2, *q_real.shape)
        for sign, (real, imag) in zip((1, -1), both, strict=True):
            torch.add(q_real, u_imag, alpha=sign, out=real)
            torch.sub(u_real, q_imag, alpha=sign, out=imag)
        return both

    def template_power(self, weight_sq: Tensor, common: Tensor | None) -> list[Tensor]:
        """The squared norm (spectrum, depth) of each whitened template, at the depths and at minus them.

        Args:
            weight_sq: (channel, spectrum): the square of `Spectra.weight`.
            common: As `prepare_common` leaves it. The part of each template along it is not counted.
        """
        whole = weight_sq.T @ torch.from_numpy(self.templates.real**2 + self.templates.imag**2).to(weight_sq.device)
        if common is None:
            return [whole, whole]
        first, *others = (self.at_both_signs(one).square_().sum(1) for one in common.reshape(-1, *common.shape[-3:]))
        return [torch.maximum(whole - lost, LEAST_SHARE_LEFT * whole) for lost in sum(others, first)]


def prepare_common(data: Tensor, weight: Tensor, common: Tensor) -> None:
    """Prepares spectra that have instrument terms for RM synthesis, in place.

    Args:
        data: `Spectra.data`, (2, channel, pixel). The templates' filter 1 - V V^H is applied to it instead.
        weight: `Spectra.weight`, (channel, pixel).
        common: V, (column, 2, channel, pixel). It is scaled so that the power of its own Faraday spectrum is what a
            template loses to that filter.
    """
    data.copy_(without_common(data, common))
    common *= (2 - common.square().sum((-3, -2), keepdim=True)).sqrt() * weight
