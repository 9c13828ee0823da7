"""Cleaned spectra whose last bits do not depend on the batch that they came in.

In float32 a sum over channels rounds differently at the end of a batch. A sampler makes choices, and would turn that
into a different draw. So the spectra are whitened again in float64, with what the cleaning decided.
"""

from dataclasses import fields, replace
from typing import TypeVar

import torch
from torch import Tensor

from ...faraday.batched import PerPixel, power, where
from ...faraday.spectra import Spectra
from ...faraday.stokes_i import TotalIntensity, fit_total_intensity, with_stokes_i_prior
from ..batch import Batch
from ..detection import Detections

Record = TypeVar("Record", bound=PerPixel)
_SAME = 1e-3  # relative: far over rounding, and far under anything that the cleaning does on purpose


def in_float64(record: Record) -> Record:
    """A copy. Records within it are left as they are."""
    parts = {field.name: getattr(record, field.name) for field in fields(record)}
    floats = {name: part for name, part in parts.items() if isinstance(part, Tensor) and part.is_floating_point()}
    return replace(record, **{name: part.to(torch.float64, copy=True) for name, part in floats.items()})


def rounded(values: Tensor, step: float) -> Tensor:
    return (values.double() / step).round() * step


def stokes_i_colour(spectra: Spectra, index: Tensor) -> Tensor:
    """(channel, pixel): a power law that is 1 at each spectrum's reference frequency."""
    return (index * (spectra.response.log_freq - spectra.reference_log_freq)).exp()


def repeatable(part: Detections, batch: Batch, leakage_limit: float) -> tuple[Spectra, TotalIntensity | None]:
    """The spectra of `part` and their Stokes I, from `batch`, which holds just those.

    One that the cleaning has changed in another way, as it does a burst, is taken as it is.
    """
    cleaned, total = in_float64(part.thin.spectra), part.total and in_float64(part.total)
    cleaned = replace(cleaned, response=in_float64(cleaned.response), leakage_ceiling=None)
    plain = Spectra.whiten(cleaned.response, *map(cleaned.data.new_tensor, (batch.q, batch.u, batch.sigma)))
    spectra, own_total = replace(plain, own_reference=cleaned.own_reference), None
    if stokes_i := batch.stokes_i(plain.data.device):
        own_total = fit_total_intensity(spectra, *(values.double() for values in stokes_i))
        spectra = with_stokes_i_prior(spectra, own_total)
    spectra = spectra.without_channels(cleaned.weight == 0)
    if own_total is not None and part.leakage_term.isfinite().any():
        colour = stokes_i_colour(spectra, own_total.index.nan_to_num(0.0))
        spectra = spectra.with_common(spectra.weight * colour * leakage_limit * own_total.flux / spectra.noise)
    spectra = spectra.with_artefact()
    if cleaned.inflation is not None:
        inflation = rounded(cleaned.inflation.log(), 2**-7).exp()
        spectra = replace(spectra.noisier(inflation.sqrt()), inflation=inflation)

    def close(mine: Tensor, theirs: Tensor) -> Tensor:
        return power(mine - theirs) < _SAME**2 * power(theirs)

    same = close(spectra.data * spectra.noise, cleaned.data * cleaned.noise)
    same &= close(spectra.weight[None], cleaned.weight[None])
    if (spectra.common is None) == (cleaned.common is None):
        cleaned.put(rows := where(same), spectra.take(rows))
        if total is not None and own_total is not None:
            total.put(rows, own_total.take(rows))
    return cleaned, total
