"""Whether the polarised emission has a spectral index of its own, as it does beside an unpolarised core or halo."""

from dataclasses import replace

import torch
from torch import Tensor

from ..batched import where
from ..fitting.explanation import Explanation
from ..fitting.instrument import Instrument
from ..fitting.least_squares import minimise
from ..fitting.sky_fit import INDEX_CHI2
from ..terms import SKY_TERMS, SkyTerm

INDEX_KINDS = ("tied", "common", "own")
_FREE_INDEX_CHI2 = 9.0  # 3 sigma: noise asks for an index in 0.3% of spectra
_WORTH_A_FIT_SIGMA = 2.0  # of an index from that of Stokes I; the errors allow for widths, and so are wide
_TOLERANCE_CHI2 = 0.1


def index_kind(instrument: Instrument, explanation: Explanation, other_terms: list[SkyTerm]) -> Tensor:
    """Decides for each spectrum whether the polarised index is tied to that of Stokes I, or is free.

    It is tied unless the deconvolver's indices fit far better. A width imitates a flatter index, so a single component
    is tried with the tied index in every profile.

    Args:
        instrument: The band and the search range.
        explanation: The deconvolver's fit.
        other_terms: The profiles of the run's models, which are tried beside the deconvolver's own.

    Returns:
        (pixel): a place in `INDEX_KINDS`.
    """
    spectra, sky = explanation.thin.spectra, explanation.components
    deviant = where(((sky.index - spectra.index_prior[0]).abs() > _WORTH_A_FIT_SIGMA * sky.index_err).any(0))
    kind, reference = torch.zeros_like(explanation.sky.count), instrument.response.reference
    for model, rows, parameters, _ in explanation.sky.take(deviant).by_model(instrument):
        pixel = deviant[rows]
        group, starts = spectra.take(pixel), {replace(model, index="tied"): parameters[: model.index_rows.start]}
        if model.count == 1:
            flatter = (parameters[-1:] - group.index_prior[0]) / (8 * reference**2)
            variance = (model.variance(parameters) + flatter).clamp_min(1e-4)
            for term in dict.fromkeys([*SKY_TERMS.values(), *other_terms]):
                if term.parameters and term != model.terms[0]:
                    term_params = term.with_variance(term.variance_for_slope(variance, reference))[:, 0]
                    starts[instrument.model(term, index="tied")] = torch.cat([parameters[:1], term_params])
        tied_fits = [minimise(tied_model, group, start, _TOLERANCE_CHI2) for tied_model, start in starts.items()]
        tied = torch.stack([fit.cost for fit in tied_fits]).amin(0)
        excess = explanation.sky.excess[pixel] / (1 if group.scatter is None else group.scatter)
        gain = (tied - explanation.sky.cost[pixel]) / excess.clamp_min(1)
        kind[pixel] = INDEX_KINDS.index(model.index) * (gain > _FREE_INDEX_CHI2 + (model.indices - 1) * INDEX_CHI2)
    return kind
