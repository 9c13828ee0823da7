"""Spectra on one band, as every source hands them to the stages."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from ..faraday.response import Response
from ..faraday.spectra import Spectra
from ..faraday.stokes_i import TotalIntensity, fit_total_intensity, with_stokes_i_prior

_NEGLIGIBLE_ERROR = 0.4  # of the noise, which it would raise by 8% at RM 0. Spectra under it are spared its cost


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """As a float32 tensor whose last axis is contiguous, without a copy where none is needed."""
    in_rows = values.ndim == 2 and values.strides[0] > values.strides[1] == values.itemsize
    return torch.from_numpy(np.require(values, np.float32, ["W"] if in_rows else ["C", "W"])).to(device)


@dataclass(frozen=True)
class Batch:
    """Fluxes and their rms are float32 (channel, spectrum) in the source's unit, with NaN for flags."""

    row: np.ndarray  # (spectrum): the place of each in its source; for an image, the flattened pixel
    q: np.ndarray
    u: np.ndarray
    sigma: np.ndarray  # of Q or U
    i: np.ndarray | None = None
    sigma_i: np.ndarray | None = None
    foreground: np.ndarray | None = None  # (2, spectrum): the Galactic RM and its error, rad/m2
    # Complex, and gone once they are removed: the share of I in Q + iU, (channel or 1, spectrum); and the factor Theta
    # by which the ionosphere has multiplied Q + iU, (channel, spectrum).
    leakage: np.ndarray | None = None
    ionosphere: np.ndarray | None = None
    leaked_i: np.ndarray | None = None  # with `leakage`: Stokes I, with its gaps bridged
    mirror: np.ndarray | None = None  # (channel, spectrum), complex: the cross-hand phase's share of the conjugate of P
    leakage_err: np.ndarray | None = None  # (spectrum): the rms share of I that a field's solution leaves in Q or U
    # (spectrum), for those that came with their own channels and only share a band to be analysed together.
    own_lambda0_sq_m2: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.row)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {field.name: values for field in fields(self) if (values := getattr(self, field.name)) is not None}

    def take(self, spectra: np.ndarray | slice) -> "Batch":
        """Those at these places in the batch."""
        if isinstance(spectra, slice):
            return Batch(**{name: values[..., spectra] for name, values in self._arrays().items()})
        # Indexing with an array would put the spectrum axis first in memory.
        return Batch(**{name: values.take(spectra, -1) for name, values in self._arrays().items()})

    @classmethod
    def join(cls, parts: Sequence["Batch"]) -> "Batch":
        """One after the other. They must be on one band."""
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts], -1) for name in parts[0]._arrays()})

    def whitened(self, response: Response) -> Spectra:
        """Q and U over their noise, on the device of `response`."""
        device = response.offset.device
        spectra = Spectra.whiten(response, *(on_device(values, device) for values in (self.q, self.u, self.sigma)))
        if self.leakage_err is not None and self.i is not None:
            total, share = on_device(self.i, device), spectra.weight.square()
            mean = (total * share).nansum(0) / (share * total.isfinite()).sum(0)
            error = (on_device(self.leakage_err, device) * mean).abs()
            if (matters := error > _NEGLIGIBLE_ERROR * spectra.noise).any():
                spectra = replace(spectra, leakage_error=error.where(matters, 0))
        if self.own_lambda0_sq_m2 is None:
            return spectra
        return replace(spectra, own_reference=on_device(self.own_lambda0_sq_m2 * response.resolution_radm2, device))

    def stokes_i(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Stokes I and its rms on that device, if there is any."""
        if self.i is None or self.sigma_i is None:
            return None
        return on_device(self.i, device), on_device(self.sigma_i, device)

    def with_stokes_i(self, response: Response) -> tuple[Spectra, TotalIntensity | None]:
        """The whitened spectra, given what Stokes I says of their shape; and the model of Stokes I, if there is any."""
        spectra = self.whitened(response)
        if (stokes_i := self.stokes_i(spectra.data.device)) is None:
            return spectra, None
        total = fit_total_intensity(spectra, *stokes_i)
        return with_stokes_i_prior(spectra, total), total
