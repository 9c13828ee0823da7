"""Alternatives to adding a component to a sum of screens: other profiles in depth, and a spectral index for each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..spectra import Spectra
from ..terms import SCREEN, SKY_TERMS, SLAB
from .instrument import WIDTH_CHI2, Instrument
from .least_squares import Fit
from .source_model import SourceModel

# A model, its starting parameters, and in which pixels it is worth a try.
Trial = tuple[SourceModel, Tensor, Tensor]

PROFILE_SNR = 20.0  # below it the index is too uncertain to tell a slab from a pair, whose RMs matter more
_INDEX_SNR = 10.0  # of the second component: below it, an index off by 1 changes chi^2 by under 4
_PROFILES = [term for term in SKY_TERMS.values() if term.parameters and term is not SCREEN]
_FACE_POWER = 0.3  # a choice: two components may be a slab's faces if the fainter has this share of the power


def width_chi2(spectra: Spectra, screens: Fit) -> Tensor:
    """(component, pixel): roughly the chi^2 that each screen's width gains, beyond what a steeper index would."""
    count = len(screens.amplitude)
    bend = 2 * spectra.lambda_sq_spread.square() * screens.parameters[count : 2 * count]
    return 4 * bend.square() * screens.amplitude.square().sum(1)


def other_profiles(instrument: Instrument, spectra: Spectra, screens: Fit, widths: Tensor) -> Iterator[Trial]:
    """Each other term in place of the screen whose width matters most. `widths` are from `width_chi2`."""
    count, order = len(widths), widths.argsort(0, descending=True)
    depth, variance = (part.gather(0, order) for part in screens.parameters[:-1].split(count))
    # A screen's fit may have put some depolarisation into a steeper index. The start turns that back into width.
    expected, reference = spectra.index_prior[0], spectra.response.reference
    variance[0] = (variance[0] + (screens.parameters[-1] - expected) / (8 * reference**2)).clamp_min(variance[0] / 2)
    for term in _PROFILES:
        model = instrument.model(term, *[SCREEN] * (count - 1))
        start = torch.cat([term.variance_for_slope(variance[:1], reference), variance[1:]])
        yield model, model.start(depth, start, expected), widths.amax(0) > WIDTH_CHI2


def own_indices(instrument: Instrument, model: SourceModel, fit: Fit) -> Trial:
    """The same terms with an index each. Screens start thin, since a width may have stood in for a steep index."""
    free, common = instrument.model(*model.terms, index="own"), fit.parameters[:-1].clone()
    for run in model.runs:
        if run.term is SCREEN:
            common[run.rows] /= 4
    second = fit.amplitude.square().sum(1).topk(2, 0).values[1]
    return free, torch.cat([common, fit.parameters[-1].expand(model.count, -1)]), second > _INDEX_SNR**2


def slabs_from_faces(instrument: Instrument, spectra: Spectra, screens: Fit) -> Iterator[Trial]:
    """Trials in which two neighbouring screens are replaced by one slab.

    A slab looks like two equal thin components at its faces, with an index 2 above the true one. Where the band sees
    its main lobe, it looks like two screens within it.
    """
    count, index, expected = len(screens.amplitude), screens.parameters[-1], spectra.index_prior[0]
    depth, order = screens.parameters[:count].sort(0)
    variance, size = (
        part.gather(0, order) for part in (screens.parameters[count:-1], screens.amplitude.square().sum(1))
    )
    model = instrument.model(SLAB, *[SCREEN] * (count - 2))
    for first in range(count - 1):
        faces, others = slice(first, first + 2), [slot for slot in range(count) if slot not in (first, first + 1)]
        start = model.start(
            torch.cat([depth[faces].mean(0, keepdim=True), depth[others]]),
            torch.cat([depth[faces].diff(dim=0).square() / 12 + variance[faces].sum(0), variance[others]]),
            expected if others else index - 2,
        )
        # Beside another component, the common index may be that one's.
        index_allows = bool(others) | (index > expected + 1)
        equal_faces = size[faces].amin(0) > _FACE_POWER * size[faces].amax(0)
        yield model, start, equal_faces & index_allows
