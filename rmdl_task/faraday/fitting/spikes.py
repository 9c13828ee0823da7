"""Bad voxels. A spike is a term like any other: it is accepted where it explains more than Faraday structure can."""

import torch
from torch import Tensor
from torch.nn import functional

from ..batched import power, take, where
from ..noise.outliers import FALSE_OUTLIER_RATE, isolated_outliers, misfit_sigma, outlier_chi2, typical_variance
from ..spectra import Spectra
from ..terms import SCREEN
from .greedy import fit_screen, with_screen_at
from .instrument import ENOUGH_CHANNELS, WIDTH_CHI2, Instrument
from .least_squares import Fit, minimise
from .scores import MISFIT_SIGMA, goodness
from .thin_fit import ThinFit, fit_thin

_ROUNDS = 3  # each uncovers spikes that brighter ones hid
_TOLERANCE, _STEPS = 0.5, 12  # of the rival fits, which need only be good to a small part of the price
_SURE = 20.0  # times its price: a spike that gains so much is no edge of a blend's pattern
_SPLIT = 0.2  # resolutions to either side, at the least, from which a close pair is sought
_MAX_LEVERAGE = 0.6  # of one channel on a thin fit; an edge channel of twelve has 0.35
# Under Faraday structure a spike need not stand out from the median. It is still tried if it has this many times its
# neighbours' power, and this share of that of the residual's peak.
_OVER_NEIGHBOURS, _OF_LEFTOVER = 4.0, 0.5


def _deletion_power(thin: ThinFit, residual_power: Tensor) -> Tensor:
    """(channel, pixel): by how much chi^2 would fall without each channel, to first order."""
    spectra = thin.spectra
    share, offset = spectra.weight.square(), spectra.response.offset
    share = share / share.sum(0)
    lever = (offset - (share * offset).sum(0)) / spectra.lambda_sq_spread
    return residual_power / (1 - (share * (1 + lever.square())).clamp_max(_MAX_LEVERAGE))


def _likeliest_spike(spectra: Spectra, thin: ThinFit, residual_power: Tensor) -> Tensor:
    """(channel, pixel): at most one of a few channels. A spike far above the source has drawn the fit to itself."""
    price, gain = outlier_chi2(len(residual_power)), _deletion_power(thin, residual_power)
    (first, second), (brightest, _) = spectra.data.square().sum(0).topk(2, 0)
    towering = first > (_OVER_NEIGHBOURS * second).clamp_min(price)
    highest, channel = gain.max(0)
    around = functional.pad(residual_power, (0, 0, 1, 1)).gather(0, torch.stack([channel, channel + 2])).amax(0)
    sharp = (highest > _OVER_NEIGHBOURS * around) & (highest > _OF_LEFTOVER * thin.leftover.snr.square())
    likely = towering | (highest > price * torch.where(sharp, 1, typical_variance(gain, spectra.weight != 0)))
    return likely & (torch.arange(len(gain), device=gain.device)[:, None] == brightest.where(towering, channel))


def _one_more(instrument: Instrument, spectra: Spectra, screens: Fit) -> Fit:
    model, start = with_screen_at(instrument, screens, instrument.peak(spectra, screens.residual).depth)
    return minimise(model, spectra, start, _TOLERANCE, _STEPS)


def _beats_structure(instrument: Instrument, spectra: Spectra, spike: Tensor) -> Tensor:
    """(pixel): whether no source, a thin one, a screen or a pair is better without the spike than any model with it."""
    count, each = len(spectra), instrument.near_threshold
    twice = torch.arange(count, device=spike.device).repeat(2)
    thin = fit_thin(instrument, spectra.take(twice).without_channels(torch.cat([torch.zeros_like(spike), spike], 1)))
    both, screen = thin.spectra, fit_screen(instrument, thin.spectra, thin.fit)
    pair = _one_more(instrument, both, screen)
    chi2, dof = (part[count:] for part in goodness(both, pair))
    # Where the rest fits poorly too, it sets the scale, and the test is an F test.
    scaled = chi2 * ((len(spike) / FALSE_OUTLIER_RATE) ** (2 / dof) - 1)
    price = torch.where(misfit_sigma(chi2, dof) > MISFIT_SIGMA, scaled, outlier_chi2(len(spike)))
    costs = [power(both.data) - instrument.far_threshold, thin.fit.cost, screen.cost + WIDTH_CHI2, pair.cost + each]
    in_channel_units = torch.ones_like(pair.cost) if both.inflation is None else both.inflation
    kept, deleted = (torch.stack(costs).amin(0) * in_channel_units).chunk(2)
    wins = deleted + price < kept
    # That pair may be a local minimum, or a third component may do what the spike does.
    if len(rows := where(wins & (kept - deleted < _SURE * price))):
        whole, (depth, variance, _) = both.take(rows.repeat(2)), take(screen.parameters, rows + count)
        half = variance.sqrt().clamp_min(_SPLIT)
        split = torch.stack([depth - half, depth + half, 0 * half, 0 * half, spectra.index_prior[0, rows]])
        start = torch.cat([take(pair.parameters, rows + count), split], 1)
        pair = minimise(instrument.model(SCREEN, SCREEN), whole, start, _TOLERANCE, _STEPS)
        richer = torch.stack([pair.cost + each, _one_more(instrument, whole, pair).cost + 2 * each]).view(4, -1).amin(0)
        wins[rows] = (deleted + price)[rows] < richer * in_channel_units[rows]
    return wins


def _spikes(instrument: Instrument, spectra: Spectra, thin: ThinFit) -> tuple[Tensor, Tensor]:
    """The pixels that have any, and their spikes as (channel, one of those)."""
    real, imag = thin.fit.residual
    residual_power = (real * real).addcmul_(imag, imag)
    if thin.spectra.inflation is not None:
        residual_power *= thin.spectra.inflation
    least = outlier_chi2(len(real)) * (1 if instrument.binning else 1 - _MAX_LEVERAGE)
    rows = where(residual_power.amax(0) > least)
    rows = rows[take(spectra.weight, rows).count_nonzero(0) > ENOUGH_CHANNELS]
    residual_power = take(residual_power, rows)
    if not len(rows):
        return rows, residual_power.bool()
    if instrument.binning:
        spikes = isolated_outliers(residual_power, take(spectra.weight, rows) != 0, spectra.response.half_width)
    else:
        spikes = _likeliest_spike(spectra.take(rows), thin.take(rows), residual_power)
    found = where(spikes.any(0))
    if len(found) and not instrument.binning:
        found = found[_beats_structure(instrument, spectra.take(rows[found]), take(spikes, found))]
    return rows[found], take(spikes, found)


def reject_spikes(instrument: Instrument, spectra: Spectra, thin: ThinFit) -> Tensor:
    """Flags bad voxels in `spectra`, and puts their pixels' new fits in `thin`, which is `fit_thin` of them.

    Returns:
        (pixel): the channel of the brightest voxel that was rejected, or -1.
    """
    worst = torch.full((len(spectra),), -1, device=instrument.device)
    pixels, part, fitted = torch.arange(len(spectra), device=instrument.device), spectra, thin
    for number in range(_ROUNDS):
        rows, spikes = _spikes(instrument, part, fitted)
        if not len(rows):
            break
        pixels, part = pixels[rows], part.take(rows)
        if number == 0:
            worst[pixels] = (part.data.square().sum(0) * spikes).argmax(0)
        part = part.without_channels(spikes)
        fitted = fit_thin(instrument, part)
        spectra.put(pixels, part)
        thin.put(pixels, fitted)
    return worst
