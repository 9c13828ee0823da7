"""Other forms of a blend of screens, which compete with a further component: other profiles, and an index each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..models import SCREEN, SLAB, TERMS
from ..models.source_model import SourceModel
from ..spectra import Spectra
from .instrument import WIDTH_CHI2, Instrument
from .least_squares import Fit

# A model, its starting parameters, and in which pixels it is worth a try.
Trial = tuple[SourceModel, Tensor, Tensor]

PROFILE_SNR = 20.0  # below it the index is too uncertain to tell a slab from a pair, whose RMs matter more
_INDEX_SNR = 10.0  # of the second component: below it, an index off by 1 changes chi^2 by under 4
_PROFILES = [term for term in TERMS.values() if term.parameters and term is not SCREEN]
_START_VARIANCE = 0.75  # of the screen's: other profiles fall more slowly at first, or pass through a null


def width_chi2(spectra: Spectra, screens: Fit) -> Tensor:
    """(component, pixel): roughly what each screen's width gains, beyond what a steeper index would."""
    count = len(screens.amplitude)
    bend = 2 * spectra.lambda_sq_spread.square() * screens.parameters[count : 2 * count]
    return 4 * bend.square() * screens.amplitude.square().sum(1)


def other_profiles(instrument: Instrument, screens: Fit, widths: Tensor) -> Iterator[Trial]:
    """Each other term in place of the screen whose width matters most. `widths` are from `width_chi2`."""
    count, order = len(widths), widths.argsort(0, descending=True)
    depth, variance = (part.gather(0, order) for part in screens.parameters[:-1].split(count))
    variance[0] *= _START_VARIANCE
    for term in _PROFILES:
        model = instrument.model(term, *[SCREEN] * (count - 1))
        yield model, model.start(depth, variance, screens.parameters[-1]), widths.amax(0) > WIDTH_CHI2


def own_indices(instrument: Instrument, model: SourceModel, fit: Fit) -> Trial:
    """The same terms with an index each. Screens start thin, since a width may have stood in for a steep index."""
    free, common = instrument.model(*model.terms, own_indices=True), fit.parameters[:-1].clone()
    for run in model.runs:
        if run.term is SCREEN:
            common[run.rows] /= 4
    second = fit.amplitude.square().sum(1).topk(2, 0).values[1]
    return free, torch.cat([common, fit.parameters[-1].expand(model.count, -1)]), second > _INDEX_SNR**2


def slab_from_faces(instrument: Instrument, spectra: Spectra, screens: Fit) -> Trial:
    """A slab looks like two equal thin components at its faces, with an index 2 above the true one."""
    count, index = len(screens.amplitude), screens.parameters[-1]
    depth, order = screens.parameters[:count].sort(0)
    variance, size = (
        part.gather(0, order) for part in (screens.parameters[count:-1], screens.amplitude.square().sum(1))
    )
    likeness, first = (torch.minimum(size[1:], size[:-1]) / torch.maximum(size[1:], size[:-1])).max(0)
    slot = torch.arange(count, device=depth.device)[:, None]
    order = ((slot != first) & (slot != first + 1)).byte().argsort(dim=0, stable=True)
    depth, variance = depth.gather(0, order), variance.gather(0, order)
    model = instrument.model(SLAB, *[SCREEN] * (count - 2))
    start = model.start(
        torch.cat([depth[:2].mean(0, keepdim=True), depth[2:]]),
        torch.cat([(depth[1:2] - depth[:1]).square() / 12, variance[2:]]),
        index - 2 if count == 2 else spectra.index_prior[0],
    )
    # Beside another component, the common index lies between theirs.
    return model, start, (likeness > 0.3) & (index > spectra.index_prior[0] + (1 if count == 2 else 0.5))
