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


def index_kind(instrument: Instrument, found: Explanation, other_terms: list[SkyTerm]) -> Tensor:
    """(pixel): a place in `INDEX_KINDS`. It is "tied" unless the deconvolver's indices fit far better than that.

    A width imitates a flatter index, so one component with the index of Stokes I is tried in every profile: the
    deconvolver's, and the `other_terms` of the run's models.
    """
    spectra, sky = found.thin.spectra, found.components
    odd = where(((sky.index - spectra.index_prior[0]).abs() > _WORTH_A_FIT_SIGMA * sky.index_err).any(0))
    kind, reference = torch.zeros_like(found.sky.count), instrument.response.reference
    for model, rows, parameters, _ in found.sky.take(odd).by_model(instrument):
        pixel = odd[rows]
        some, starts = spectra.take(pixel), {replace(model, index="tied"): parameters[: model.index_rows.start]}
        if model.count == 1:
            flatter = (parameters[-1:] - some.index_prior[0]) / (8 * reference**2)
            variance = (model.variance(parameters) + flatter).clamp_min(1e-4)
            for term in dict.fromkeys([*SKY_TERMS.values(), *other_terms]):
                if term.parameters and term != model.terms[0]:
                    own = term.with_variance(term.variance_for_slope(variance, reference))[:, 0]
                    starts[instrument.model(term, index="tied")] = torch.cat([parameters[:1], own])
        tied = torch.stack([minimise(one, some, start, _TOLERANCE_CHI2).cost for one, start in starts.items()]).amin(0)
        excess = found.sky.excess[pixel] / (1 if some.scatter is None else some.scatter)
        gain = (tied - found.sky.cost[pixel]) / excess.clamp_min(1)
        kind[pixel] = INDEX_KINDS.index(model.index) * (gain > _FREE_INDEX_CHI2 + (model.indices - 1) * INDEX_CHI2)
    return kind
