"""A posterior's draws as physical values, with their components told apart; and what is quoted of them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special

from ..terms import SCREEN
from ..terms.sky import WIDTHS
from .model import QUModel, Values
from .sampler import SEEN_SNR, Posterior

_INTERVAL = (0.5, 0.158655, 0.841345)  # the median, and 1 sigma to either side
_EDGE_SHARE = 0.275  # of the way from a Gaussian's median to its 97.5%, added on: the edge is then within 2.5 sigma
_STEP = 1e-4  # relative, in lambda^2, over which an envelope's turn is measured


@dataclass(frozen=True)
class Scales:
    """What turns the sampler's units into physical ones. Arrays are (pixel)."""

    resolution_radm2: float
    reference: float  # lambda0^2, in inverse resolutions
    top_flux: np.ndarray  # where the prior on amplitudes ends, at each spectrum's reference frequency
    top_err: np.ndarray  # its relative error; NaN if it is not Stokes I
    index: np.ndarray  # of the template
    reference_log_freq: np.ndarray  # as in `Spectra`
    lambda_sq: torch.Tensor  # (part): of a few parts of the band
    power: torch.Tensor  # (pixel, part): of the template in those
    window_radm2: tuple[float, float]  # the RMs between which a component is leakage

    def take(self, pixels: np.ndarray) -> "Scales":
        """The scales of these pixels, given as indices."""
        per_pixel = ("top_flux", "top_err", "index", "reference_log_freq", "power")
        return replace(self, **{name: getattr(self, name)[pixels] for name in per_pixel})


def quantiles(values: np.ndarray, shares: tuple[float, ...] = _INTERVAL) -> np.ndarray:
    """Computes quantiles along the last axis. A sort is several times faster than `np.quantile`.

    Args:
        values: (..., draw).
        shares: From 0 to 1. By default they give the median and the two ends of the 68% interval.

    Returns:
        (share, ...), in the unit of the values.
    """
    places = np.rint(np.multiply(shares, values.shape[-1]) - 0.5).astype(int)
    return np.moveaxis(np.sort(values)[..., places], -1, 0)


def _told_apart(model: QUModel, features: np.ndarray) -> np.ndarray:
    """(pixel, component, draw): which of a draw's components stands for each of the posterior's.

    `features` are (feature, pixel, component, draw). Sorting by depth alone would mix a real component with one that
    is not there and may lie on either side. So the sorting that leaves the narrowest intervals is taken, and each draw
    is then matched to their medians.
    """
    orders = np.array(model.relabellings)
    candidates = features[:, :, orders]  # (feature, pixel, order, component, draw)

    def taken(choice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        middle, low, high = quantiles(np.take_along_axis(candidates, choice[None, :, None, None], 2))
        return middle[..., None], (high - low)[..., None] + 1e-12

    rank = np.arange(model.count, dtype=features.dtype)
    sortings = np.stack([(rank @ feature).argmax(1) for feature in candidates])
    spreads = np.stack([np.log(taken(choice)[1]).sum((0, 2, 3, 4)) for choice in sortings])
    choice = sortings[spreads.argmin(0), np.arange(spreads.shape[1])]
    middle, width = taken(choice)
    choice = np.log1p((2 * (candidates - middle) / width) ** 2).sum((0, 3)).argmin(1)
    return orders[choice].swapaxes(1, 2)


def _dispersion(model: QUModel, values: Values) -> torch.Tensor:
    """(pixel, component, draw): the standard deviation in depth."""
    term_params = (
        term.params_from_widths(values.sigma[:, k], values.delta[:, k]) for k, term in enumerate(model.terms)
    )
    variance = torch.stack([term.variance(part)[0] for term, part in zip(model.terms, term_params, strict=True)], 1)
    return (variance + values.screen.square()).sqrt()


def _surviving_offset(model: QUModel, values: Values, scales: Scales) -> torch.Tensor:
    """(pixel, component, draw): the mean depth of the emission that survives in the band, from each one's centre.

    It is half the slope of the envelope's phase against lambda^2, weighted by power.
    """
    offset, lambda_sq = torch.zeros_like(values.depth), scales.lambda_sq[:, None, None]
    for k, term in enumerate(model.terms):
        if not term.symmetric:
            envelope, next_envelope = (
                term.envelope(values.sigma[:, k], values.delta[:, k], lambda_sq * f) for f in (1, 1 + _STEP)
            )
            power = scales.power.T[..., None]
            if model.behind_screen:
                power = power * SCREEN.envelope(values.screen[:, k], values.screen[:, k], lambda_sq).abs().square()
            turn = (envelope.conj() * next_envelope + 0j).imag / (2 * _STEP * lambda_sq)
            offset[:, k] = (power * turn).sum(0) / (power * envelope.abs().square()).sum(0).clamp_min(1e-100)
    return offset


@dataclass(frozen=True)
class Draws:
    """Posterior draws of one model as physical values, with the components in ascending order of their median RM."""

    # (pixel, component, draw). They are p0, pol_int0, angle (deg), rm, sigma and delta (rad/m2), index and snr.
    # Those that a component lacks are NaN. Each angle's draws are unwrapped about its median.
    values: dict[str, np.ndarray]
    sigma_screen: np.ndarray  # (pixel, draw)
    term: np.ndarray  # (pixel, component): names
    totals: dict[str, np.ndarray]  # (pixel, draw): p0, pol_int0, rm_mean and sigma_rm of the components that are seen
    at_edge: np.ndarray  # (pixel): whether the prior cuts off some parameter

    @classmethod
    def of(cls, model: QUModel, posterior: Posterior, scales: Scales) -> "Draws":
        """Converts the sampler's draws to physical values, and gives the components the same labels in all draws.

        Args:
            model: The model that was sampled.
            posterior: Its draws, in the sampler's units.
            scales: The units of the same pixels.
        """
        resolution_radm2, sampled = scales.resolution_radm2, model.values(posterior.points)
        derived = _surviving_offset(model, sampled, scales), _dispersion(model, sampled), posterior.snr
        stacked = torch.stack([*vars(sampled).values(), *derived, posterior.amplitude.real, posterior.amplitude.imag])
        depth, sigma, delta, index, screen, offset, dispersion, snr, real, imag = stacked.cpu().numpy()
        amplitude = real + 1j * imag
        size, max_depth = np.abs(amplitude), model.limits.depth
        at_reference = size * np.exp(index * scales.reference_log_freq[:, None, None])
        # An even spread of deviates, in an order that has nothing to do with that of the draws.
        deviates = special.ndtri(((np.arange(size.shape[2]) + 0.5) * (5**0.5 - 1) / 2) % 1)
        nan_unless_has = {
            name: np.array([[1.0 if name in t.parameters else np.nan] for t in model.terms]) for name in WIDTHS
        }
        values = {
            "p0": at_reference * (1 + scales.top_err[:, None, None] * deviates),
            "pol_int0": at_reference * scales.top_flux[:, None, None],
            "angle": np.degrees(np.angle(amplitude) / 2 - depth * scales.reference),
            "rm": depth * resolution_radm2,
            "sigma": sigma * resolution_radm2 * nan_unless_has["sigma"],
            "delta": delta * resolution_radm2 * nan_unless_has["delta"],
            "index": index + scales.index[:, None, None],
            "snr": snr,
        }
        totals = _totals(values, offset * resolution_radm2, dispersion * resolution_radm2, scales.window_radm2)

        # Each is a share of its prior, whose end is at 1.
        limited = [size, depth / max_depth, -depth / max_depth]
        limited += [part / model.max_width for part in (sigma, delta, screen) if part.any()]
        limited += [side * index / model.index_reach for side in (1, -1) if model.index != "tied"]
        shares = np.array(limited, np.float32)
        if len(model.relabellings) > 1:
            features = [depth, np.log(snr + 1), *(part for part in (sigma, delta) if part.any())]
            labels = _told_apart(model, np.array(features, np.float32))
            values = {name: np.take_along_axis(part, labels, 1) for name, part in values.items()}
            shares = np.take_along_axis(shares, labels[None], 2)
        middle, high = quantiles(shares, (0.5, 0.975))
        order = quantiles(values["rm"])[0].argsort(1)
        if model.count > 1:
            values = {name: part[np.arange(len(order))[:, None], order] for name, part in values.items()}
        values["angle"] = _unwrapped(values["angle"])
        return cls(
            values,
            screen[:, 0] * (resolution_radm2 if model.behind_screen else np.nan),
            np.array([term.name for term in model.terms])[order],
            totals,
            (high + _EDGE_SHARE * (high - middle) > 1).any((0, 2)),
        )


def _unwrapped(angle_deg: np.ndarray) -> np.ndarray:
    """Within 90 degrees of their circular mean, and with their median from 0 to 180."""
    turns = angle_deg / 180
    doubled = (2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    mean = np.arctan2(np.sin(doubled).sum(-1), np.cos(doubled).sum(-1))[..., None] / (2 * np.pi)
    turns = turns - np.rint(turns - mean)
    return 180 * (turns - np.floor(quantiles(turns)[0])[..., None])


def _totals(
    values: dict[str, np.ndarray], offset_radm2: np.ndarray, dispersion_radm2: np.ndarray, window: tuple[float, float]
) -> dict[str, np.ndarray]:
    """(pixel, draw), over the components that are seen and lie outside the leakage `window`; NaN if there are none."""
    rm, snr = values["rm"], values["snr"]
    seen = ((snr >= SEEN_SNR) | (snr == snr.max(1, keepdims=True))) & ~((window[0] < rm) & (rm < window[1]))
    # By what the band sees of each: the intrinsic share of a depolarised component is hardly known.
    share = np.where(seen.any(1, keepdims=True), (snr + 1e-30) * seen, np.nan)
    share /= share.sum(1, keepdims=True)
    centre = (share * rm).sum(1, keepdims=True)
    variance = (share * (dispersion_radm2**2 + (rm - centre) ** 2)).sum(1)
    sums = {name: (values[name] * seen + 0 * share).sum(1) for name in ("p0", "pol_int0")}
    return sums | {"sigma_rm": np.sqrt(variance), "rm_mean": (share * (rm + offset_radm2)).sum(1)}
