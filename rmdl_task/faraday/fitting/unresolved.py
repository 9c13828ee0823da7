"""How far a blend that the fit cannot resolve may have moved the mean RM.

Two close components imitate one, at a depth that need not lie between them. They show only as an odd spectral index
and a slight bend in the residual. Those features are compared with a sample of pairs and screens on the same band, and
the pairs' offsets are averaged over the posterior.
"""

import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from ..band import TYPICAL_INDEX
from ..batched import power, scaled
from ..spectra import USUAL_INDEX_SCATTER, Spectra
from ..terms import THIN
from .instrument import Instrument
from .least_squares import Fit, minimise

_PAIRS, _SCREENS = 176, 15  # a choice: with so many samples, their kernels overlap
# With these odds, the errors cover the blends of benchmarks/real_skies.py and grow by a fifth on thin sources.
# Further apart than these separations, in resolutions, a pair is resolved or invisible.
_THIN_ODDS, _SCREEN_ODDS, _PAIR_ODDS = 0.65, 0.15, 0.2
_SEPARATIONS, _FLUX_RATIOS = (0.04, 1.2), (0.15, 1.0)
_WIDEST_SCREEN = 1.2  # sigma times lambda0^2
_EVEN_STEPS = [1.2207440846**-power for power in (1, 2, 3)]  # fill a cube evenly: Roberts' (2018) sequence
_BANDWIDTH = 0.15  # each sample stands for those whose features are within about this share of its own
_CURVATURE_SCATTER = 0.2  # of real spectra, as in the training prior
_CHUNK_CELLS = 2**17  # pixels times samples that stay in a CPU's cache


def _features(spectra: Spectra, thin: Fit) -> tuple[Tensor, Tensor, Tensor]:
    """The signs of a blend in a thin fit (5, pixel), their slope's change for a unit of index, and the S/N^2."""
    # The signs are the slope of the modulus beyond the expected index, and the complex second and third orders of the
    # residual in orthogonal polynomials of lambda^2. All are shares of the signal.
    model, response = spectra.data - thin.residual, spectra.response
    channel_snr_sq = model.square().sum(0)
    snr_sq = channel_snr_sq.sum(0).clamp_min(1e-6)
    share, basis = channel_snr_sq / snr_sq, [torch.ones_like(channel_snr_sq[:1])]
    for _ in range(3):
        order = basis[-1] * response.offset
        for lower in basis[-2:]:
            order = order - lower * (share * order * lower).sum(0)
        basis.append(order * (share * order.square()).sum(0).clamp_min(1e-12).rsqrt())
    (real, imag), residual = model / snr_sq, thin.residual
    along, across = real * residual[0] + imag * residual[1], real * residual[1] - imag * residual[0]
    per_index = (share * response.log_freq * basis[1]).sum(0)
    slope = (thin.parameters[-1] - spectra.index_prior[0]) * per_index + (along * basis[1]).sum(0)
    bends = torch.stack([(part * order).sum(0) for part in (along, across) for order in basis[2:]])
    # A pair and its mirror image in depth have conjugate features, and offsets of one size.
    bends[2:] *= torch.where(bends[2] < 0, -1.0, 1.0)
    return torch.cat([slope[None], bends]), per_index, snr_sq


@lru_cache(maxsize=4)
def _samples(instrument: Instrument) -> tuple[Tensor, Tensor, Tensor]:
    """The features (5, sample), squared offsets and prior odds of a thin source, the screens and the pairs."""
    device, response = instrument.device, instrument.response
    separation, ratio, turn = (
        0.5 + torch.tensor(_EVEN_STEPS, device=device)[:, None] * torch.arange(_PAIRS, device=device)
    ) % 1
    # Close pairs are sampled densely, because they are those that stay hidden.
    root = _SEPARATIONS[0] ** 0.5 * (1 - separation) + _SEPARATIONS[1] ** 0.5 * separation
    ratio = _FLUX_RATIOS[0] * (1 - ratio) + _FLUX_RATIOS[1] * ratio
    single = torch.zeros(1 + _SCREENS, device=device)
    separation, ratio, turn = (torch.cat([single, part]) for part in (root.square(), ratio, 2 * torch.pi * turn))
    dispersion = torch.cat([torch.linspace(0, _WIDEST_SCREEN, len(single), device=device), 0 * root])
    odds = [_THIN_ODDS, *[_SCREEN_ODDS / _SCREENS] * _SCREENS, *(_PAIR_ODDS * root / root.sum()).tolist()]

    zeros = separation.new_zeros(len(instrument.band), len(separation))
    empty = Spectra.whiten(response, zeros, zeros, zeros.new_tensor(instrument.band.inverse_variance[:, None] ** -0.5))
    empty = instrument.binning(empty, zeros[0]) if instrument.binning else empty
    variance, index = (dispersion / response.reference).square().expand(2, -1), zeros[:1] + TYPICAL_INDEX
    shapes = empty.response.gaussians(torch.stack([0 * separation, separation]), variance, index, empty.weight)[0]
    amplitude = torch.stack([torch.stack([1 + 0 * turn, 0 * turn]), ratio * torch.stack([turn.cos(), turn.sin()])])
    signal = scaled(shapes, amplitude).sum(0)
    spectra = replace(empty, data=100 * signal / power(signal).sqrt())
    start = torch.stack([instrument.peak(spectra, spectra.data).depth, index[0]])
    fit = minimise(instrument.model(THIN), spectra, start, 0.1)
    offset = fit.parameters[0] - separation * ratio / (1 + ratio)
    return _features(spectra, fit)[0], offset.square(), separation.new_tensor(odds)


def blend_variance(instrument: Instrument, spectra: Spectra, thin: Fit, excess: Tensor) -> Tensor:
    """(pixel): what possible blends add to the variance of the mean depth of one component, in resolutions squared.

    `thin` is the fit of a thin source to `spectra`, and `excess` the variance of their noise over the stated one.
    """
    samples, offset_sq, odds = _samples(instrument)
    features, per_index, snr_sq = _features(spectra, thin)
    bend_sq = samples[1:].square().sum(0)
    slope_blur, bend_blur = (_BANDWIDTH * samples[0]).square(), _BANDWIDTH**2 * bend_sq
    noise = excess / snr_sq
    slope_noise = noise + (USUAL_INDEX_SCATTER * spectra.index_prior[1] * per_index).square()
    bend_noise = noise + (_CURVATURE_SCATTER * per_index.square() / 2).square()
    columns = torch.cat([features, slope_noise[None], bend_noise[None]]).T.contiguous()
    prior, sums = torch.stack([offset_sq * odds, odds], 1), []
    for part in columns.split(max(1, len(columns)) if columns.is_cuda else _CHUNK_CELLS // len(odds)):
        per_slope, per_bend = (part[:, 5:6] + slope_blur).rsqrt_(), (part[:, 6:] + bend_blur).reciprocal_()
        bends = part[:, 1:5]
        distance = torch.addmm(bend_sq, bends, samples[1:], alpha=-2).add_(bends.square().sum(1, True)).mul_(per_bend)
        slope = (part[:, :1] - samples[0]).mul_(per_slope)
        distance.addcmul_(slope, slope)
        # Odds under e^-40 would become denormal numbers, which are slow.
        likelihood = distance.sub_(distance.amin(1, keepdim=True)).clamp_max_(80).mul_(-0.5 / math.log(2)).exp2_()
        sums.append(likelihood.mul_(per_bend.square_()).mul_(per_slope) @ prior)
    moment, total = torch.cat(sums).T
    return (moment / total * instrument.coarsening(spectra).square()).nan_to_num(0.0)
