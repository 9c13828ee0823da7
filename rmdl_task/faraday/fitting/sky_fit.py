"""The sky model that won in each pixel, in one record although the pixels have different models."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import PerPixel, scaled, take, where
from ..spectra import Spectra
from ..terms import SKY_TERMS, THIN
from .instrument import WIDTH_CHI2, Instrument
from .least_squares import Fit
from .measure import MAX_COMPONENTS
from .scores import shown_excess, stated_goodness
from .source_model import SourceModel

INDEX_CHI2 = 6.6  # what each further spectral index must gain, which noise gives in 1% of spectra
_TERMS = list(SKY_TERMS.values())
_MAX_PARAMETERS = MAX_COMPONENTS * (2 + max(len(term.parameters) for term in _TERMS))


def form_chi2(model: SourceModel) -> float:
    """The threshold in chi^2 that a model must pass over as many screens with one spectral index."""
    return sum(term.delta_chi2_threshold for term in model.terms) + (model.indices - 1) * INDEX_CHI2


@dataclass(frozen=True)
class SkyFit(PerPixel):
    """Rows beyond a pixel's own components and parameters are 0."""

    model_number: Tensor  # (pixel): its terms and the kind of its indices, as the digits of one number
    count: Tensor  # (pixel): of components
    parameters: Tensor  # (parameter, pixel)
    amplitude: Tensor  # (component, 2, pixel), in the flux unit
    variance: Tensor  # (component, pixel), in depth
    cost: Tensor  # (pixel): chi^2 plus priors, as in `Fit`
    excess: Tensor  # (pixel): the reduced chi^2 for the stated noise, where that shows a misfit; else 1
    form_chi2: Tensor  # (pixel): the sum of the thresholds in chi^2 for its widths, terms and indices

    @classmethod
    def of(cls, model: SourceModel, spectra: Spectra, fit: Fit) -> "SkyFit":
        """The record for a `fit` of one `model` to all these `spectra`."""
        digits = enumerate(1 + _TERMS.index(term) for term in model.terms)
        number = 2 * sum(digit * (1 + len(_TERMS)) ** place for place, digit in digits) + (model.index == "own")
        ones = torch.ones_like(fit.cost, dtype=torch.long)
        return cls(
            number * ones,
            model.count * ones,
            functional.pad(fit.parameters, (0, 0, 0, _MAX_PARAMETERS - len(fit.parameters))),
            functional.pad(fit.amplitude * spectra.noise, (0, 0, 0, 0, 0, MAX_COMPONENTS - model.count)),
            functional.pad(model.variance(fit.parameters), (0, 0, 0, MAX_COMPONENTS - model.count)),
            fit.cost.clone(),
            shown_excess(*stated_goodness(spectra, fit)),
            torch.full_like(fit.cost, form_chi2(model) + WIDTH_CHI2 * (model.count == 1 and model.terms != (THIN,))),
        )

    @property
    def is_thin(self) -> Tensor:
        """(pixel): whether it is one thin component."""
        return (self.count == 1) & (self.form_chi2 == 0)

    def by_model(self, instrument: Instrument) -> Iterator[tuple[SourceModel, Tensor, Tensor, Tensor]]:
        """Each model that won anywhere, with those pixels, and its parameters and amplitudes in them."""
        for number in self.model_number.unique().tolist():
            rows, (digits, own_indices), terms = where(self.model_number == number), divmod(number, 2), []
            while digits:
                digits, digit = divmod(digits, 1 + len(_TERMS))
                terms.append(_TERMS[digit - 1])
            model = instrument.model(*terms, index="own" if own_indices else "common")
            yield model, rows, take(self.parameters[: len(model.rows)], rows), take(self.amplitude[: model.count], rows)

    def signals(self, instrument: Instrument, spectra: Spectra) -> Tensor:
        """Each component as `spectra` see it, (component, 2, channel, pixel)."""
        parts = spectra.data.new_zeros(int(self.count.max()), *spectra.data.shape)
        for model, rows, parameters, amplitude in self.by_model(instrument):
            group = spectra.take(rows)
            parts[: model.count, ..., rows] = scaled(model.shapes(parameters, group)[0], amplitude / group.noise)
        return parts
