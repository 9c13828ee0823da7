"""From whitened spectra and Stokes I to their `Explanation`. Detection and the figures both start here."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..batched import take, where
from ..spectra import Spectra
from ..stokes_i import fit_total_intensity, with_stokes_i_prior
from .bursts import follow_stokes_i
from .explainer import Explainer
from .explanation import Explanation


def explain(
    explainer: Explainer, plain: Spectra, stokes_i: tuple[Tensor, Tensor] | None = None, fewest: int = 0
) -> Iterator[Explanation]:
    """Fits Stokes I, and then the sky and the instrument terms of each spectrum.

    Args:
        explainer: The settings of the fit, for the band of these spectra.
        plain: The spectra as whitened. They are changed.
        stokes_i: Its values and their rms, each (channel, pixel), in the spectra's flux unit.
        fewest: Spectra are left out if they need a step that under so many need.

    Returns:
        Groups of spectra, in which each spectrum appears at most once. `Explanation.pixel` is the place in `plain`.
    """
    if stokes_i is None:
        return explainer.in_place(plain, fewest)
    total = fit_total_intensity(plain, *stokes_i)
    spectra = with_stokes_i_prior(plain, total)
    if len(rough := where(total.rough)):
        values, sigma = (take(part, rough) for part in stokes_i)
        rows, bursts, measured = follow_stokes_i(explainer, plain.take(rough), values, sigma, total.take(rough))
        spectra.put(rough[rows], bursts)
        total.put(rough[rows], measured)
    return (replace(part, total=total.take(part.pixel)) for part in explainer.in_place(spectra, fewest))
