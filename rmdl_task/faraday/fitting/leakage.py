"""Leakage of Stokes I into Q and U: a term at RM 0 that follows Stokes I, and is less polarised than a limit.

"RM 0" is the instrumental depth of `Response` throughout.
"""

import torch
from torch import Tensor

from ..batched import diagonal, inner, take, where
from ..spectra import Spectra
from ..stokes_i import TotalIntensity
from ..terms import THIN
from .greedy import fit_screen
from .instrument import CLOSE, TRIAL_SHARE_APART, TRIAL_SHARE_CLOSE, WIDTH_CHI2, Instrument
from .least_squares import covariance, minimise
from .scores import RIPPLE_FLOOR, excess_variance
from .thin_fit import ThinFit, fit_thin

APART = 0.5  # resolutions from RM 0, beyond which a fit can tell a component from leakage
# Leakage changes across the band, and a delay between the feeds turns it, so it may seem this far from RM 0.
_AT_ZERO, _BRIGHTEST_AT_ZERO = 0.3, 0.1  # resolutions
_AT_ZERO_SIGMA = 3.0  # holds 99.7% of true leakage
_MOST_LEFT = 0.5  # the power of the residual's peak, over that of the leakage or of the source
_BRIGHTEST_MIRROR = 0.1  # of the source: a phase of 35 degrees
_LEEWAY_SNR = 2.0  # resolutions times S/N: 3 sigma for a component beside another


def at_zero(depth: Tensor, depth_err: Tensor) -> Tensor:
    """Whether these depths, in resolutions, could be that of leakage."""
    return depth.abs() < (_AT_ZERO_SIGMA * depth_err).clamp(_AT_ZERO, APART)


def set_aside(depth: Tensor, depth_err: Tensor, snr: Tensor, brightest: Tensor) -> Tensor:
    """Whether components lie so near RM 0 that they can be left out of a source as leakage.

    Real sources lie there too, so the `brightest` in a spectrum gets less leeway, and none for a poor or blended fit.
    """
    return at_zero(depth, depth_err) & (~brightest | (depth.abs() < (_LEEWAY_SNR / snr).clamp_min(_BRIGHTEST_AT_ZERO)))


def mirror_images(depth: Tensor, depth_err: Tensor, flux: Tensor) -> Tensor:
    """(component, pixel): faint ones at minus the depth of the brightest.

    A cross-hand phase or delay lets U leak into V. What is left is P with a little of its conjugate.
    """
    brightest, place = flux.max(0, keepdim=True)
    source = depth.gather(0, place)
    opposite = (depth + source).abs() < (_AT_ZERO_SIGMA * depth_err).clamp(_BRIGHTEST_AT_ZERO, _AT_ZERO)
    return opposite & (source.abs() > APART) & (flux < _BRIGHTEST_MIRROR * brightest)


def lone_leakage(thin: ThinFit, total: TotalIntensity) -> Tensor:
    """(pixel): the polarised fraction of the thin fit where that could be leakage, else NaN."""
    spectra, excess = thin.spectra, excess_variance(thin.spectra, thin.fit).sqrt()
    assert spectra.leakage_ceiling is not None
    flux = thin.fit.amplitude[0].square().sum(0).sqrt() * spectra.noise
    depth_err = excess / (2 * spectra.lambda_sq_spread * thin.snr)
    return (flux / total.flux).where(
        at_zero(thin.depth - spectra.response.instrumental_depth, depth_err) & (flux < spectra.leakage_ceiling),
        torch.nan,
    )


def _confirmed(instrument: Instrument, alone: ThinFit, beside: ThinFit, cost: Tensor, excess: Tensor) -> Tensor:
    """Whether no width explains as much, and the term stays at RM 0 when its depth is freed."""
    spectra, (depth, index) = alone.spectra, beside.fit.parameters
    zero = spectra.response.instrumental_depth
    screen = fit_screen(instrument, spectra, alone.fit)
    model = instrument.model(THIN, THIN, own_indices=True)
    pair = minimise(
        model, spectra, torch.stack([torch.full_like(depth, zero), depth, spectra.index_prior[0], index]), 0.1
    )
    variance = diagonal(covariance(model, spectra, pair)[0])[2 * model.count]
    thick = screen.cost + WIDTH_CHI2 * excess < cost + instrument.far_threshold * excess
    snr = pair.amplitude.square().sum(1).sqrt()
    return ~thick & set_aside(pair.parameters[0] - zero, (variance * excess).sqrt(), snr[0], snr[0] > snr[1])


def fit_leakage(
    instrument: Instrument, spectra: Spectra, total: TotalIntensity, thin: ThinFit
) -> tuple[Tensor, ThinFit, Tensor]:
    """Tries leakage beside one thin component, at the price of a further component. `thin` is the fit without it.

    Returns:
        The pixels that have it; their fits, to spectra that allow for it; and its share of I in Q and U (2, pixel).
    """
    assert spectra.leakage_ceiling is not None
    threshold, reach = instrument.far_threshold, spectra.leakage_ceiling / spectra.noise
    near = (thin.leftover.depth - spectra.response.instrumental_depth).abs() < CLOSE
    telling = thin.leftover.snr.square() > threshold * torch.where(near, TRIAL_SHARE_CLOSE, TRIAL_SHARE_APART)
    rows = where((reach.square() > threshold) & telling)
    if not len(rows):
        return rows, thin.take(rows), spectra.noise.new_zeros(2, 0)
    spectra, total, thin = spectra.take(rows), total.take(rows), thin.take(rows)
    colour = (total.index.nan_to_num(0.0) * (spectra.response.log_freq - spectra.reference_log_freq)).exp()
    shape = spectra.weight * colour * reach[rows]
    beside = fit_thin(instrument, spectra.with_common(shape))

    # What the common term leaves of itself is its amplitude in units of its prior, which is the limit.
    unit = spectra.response.instrumental(shape / shape.square().sum(0).sqrt())
    at_origin = spectra.response.variance_at_zero
    of_limit = torch.stack(inner(unit, beside.fit.residual)) * beside.spectra.noise / spectra.noise / at_origin**0.5
    cost = beside.fit.cost * (beside.spectra.noise / thin.spectra.noise).square()
    excess = excess_variance(beside.spectra, beside.fit) * (beside.spectra.noise / thin.spectra.noise).square()
    excess = torch.maximum(excess, at_origin * (spectra.noise / thin.spectra.noise).square())
    price = torch.maximum(threshold * excess, (RIPPLE_FLOOR * thin.snr).square())
    likely = (thin.fit.cost - cost > price) & (beside.snr.square() > price) & (of_limit.square().sum(0) < 1)
    # Under more structure than that, the two cannot be told apart here. The deconvolver may yet do so.
    fainter = torch.minimum(thin.fit.cost - cost, beside.snr.square())
    likely &= beside.leftover.snr.square() < torch.maximum(price, _MOST_LEFT * fainter)
    found = where(likely & ((beside.depth - spectra.response.instrumental_depth).abs() > APART))
    if len(found):
        found = found[_confirmed(instrument, thin.take(found), beside.take(found), cost[found], excess[found])]
    assert spectra.leakage_ceiling is not None
    return rows[found], beside.take(found), take(of_limit * spectra.leakage_ceiling / total.flux, found)
