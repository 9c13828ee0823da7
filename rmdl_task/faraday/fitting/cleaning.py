"""The one measurement model: whatever in a spectrum is not Faraday structure gets its place here, before any stage."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batched import PerPixel, take, where
from ..spectra import Spectra
from ..stokes_i import TotalIntensity, fit_total_intensity, with_stokes_i_prior
from .bursts import follow_stokes_i
from .instrument import Instrument
from .leakage import fit_leakage, lone_leakage
from .spikes import reject_spikes
from .thin_fit import ThinFit, fit_thin


@dataclass(frozen=True)
class Cleaned(PerPixel):
    """Spectra as every learned stage sees them, with their thin fits."""

    pixel: Tensor  # the place of each among those that were given
    thin: ThinFit
    total: TotalIntensity | None
    snr: Tensor  # of the search, made again where channels were rejected or Stokes I is the template; else NaN
    rejected_channel: Tensor  # the worst, or -1
    leakage_frac: Tensor  # of Stokes I, in a term that is or could be leakage; else NaN
    leakage_term: Tensor  # (2, pixel): its shares in Q and U, where it is left out of the source; else NaN

    def __len__(self) -> int:
        return len(self.pixel)


def clean(
    instrument: Instrument, plain: Spectra, stokes_i: tuple[Tensor, Tensor] | None = None, leakage_limit: float = 0.0
) -> list[Cleaned]:
    """Fits Stokes I, follows bursts, rejects spikes and allows for leakage.

    Args:
        plain: The spectra as whitened. They are changed.
        stokes_i: Its values and their rms, (channel, pixel), in the spectra's flux unit.
        leakage_limit: The largest share of Stokes I that may be leakage.

    Returns:
        Parts that cover the spectra once. Those with a leakage term are apart, so that the others do not pay for it.
    """
    total = None if stokes_i is None else fit_total_intensity(plain, *stokes_i)
    spectra = plain if total is None else with_stokes_i_prior(plain, total)
    thin = fit_thin(instrument, spectra)
    changed = torch.zeros_like(thin.ambiguous)
    if stokes_i and total is not None and len(rough := where(total.rough)):
        values, sigma = (take(part, rough) for part in stokes_i)
        rows, *found = follow_stokes_i(
            instrument, plain.take(rough), values, sigma, total.take(rough), thin.take(rough)
        )
        for whole, part in zip((spectra, total, thin), found, strict=True):
            whole.put(rough[rows], part)
        changed[rough[rows]] = True
    rejected = reject_spikes(instrument, spectra, thin)
    snr = thin.peak_snr.where(changed | (rejected >= 0), torch.nan)
    pixel, blank = torch.arange(len(snr), device=snr.device), torch.full_like(snr, torch.nan)
    whole = Cleaned(pixel, thin, total, snr, rejected, blank, blank.repeat(2, 1))
    if total is None or not leakage_limit:
        return [whole]

    ceiling = leakage_limit * total.flux.nan_to_num(0.0)
    thin, spectra = thin.with_leakage_ceiling(ceiling), replace(spectra, leakage_ceiling=ceiling)
    whole = replace(whole, thin=thin, leakage_frac=lone_leakage(thin, total))
    rows, beside, term = fit_leakage(instrument, spectra, total, thin)
    if not len(rows):
        return [whole]
    leaky = replace(whole.take(rows), thin=beside, leakage_frac=term.square().sum(0).sqrt(), leakage_term=term)
    others = where(torch.ones_like(changed).index_fill_(0, rows, False))
    return [part for part in (whole.take(others), leaky) if len(part)]
