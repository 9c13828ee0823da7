"""A posterior's draws as physical values, with their components told apart; and what is quoted of them."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from ..terms.profile import WIDTHS
from .model import QUModel, Values
from .sampler import Posterior

_INTERVAL = (0.5, 0.158655, 0.841345)  # the median, and 1 sigma to either side
DETECTED_SNR = 5.0  # under which a component may be noise, or unseen, and so has no part in the totals
_EDGE_SHARE = 0.275  # of the way from a Gaussian's median to its 97.5%, added on: the edge is then within 2.5 sigma
_SLOPE_TURN = 1e-3  # a width times the lambda^2 at which an envelope's curvature gives its dispersion


@dataclass(frozen=True)
class Scales:
    """What turns the sampler's units into physical ones. Arrays are (pixel)."""

    resolution_radm2: float
    reference: float  # lambda0^2, in inverse resolutions
    origin: np.ndarray  # resolutions
    top_flux: np.ndarray  # where the prior on amplitudes ends: at Stokes I, if there is any
    top_err: np.ndarray  # its relative error; NaN if it is not Stokes I
    index: np.ndarray  # of the template


def quantiles(values: np.ndarray, shares: tuple[float, ...] = _INTERVAL) -> np.ndarray:
    """(share, ...), along the last axis. A sort is several times faster than `np.quantile`."""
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


def _dispersion(model: QUModel, values: Values) -> np.ndarray:
    """(pixel, component, draw): the standard deviation in depth, from how fast each envelope first falls."""
    lambda_sq = _SLOPE_TURN / (values.sigma + values.delta + values.screen).clamp_min(1e-9)
    arguments = zip(*(part.unbind(1) for part in (values.sigma, values.delta, values.screen, lambda_sq)), strict=True)
    size = torch.stack([model.envelope(k, *own).abs() for k, own in enumerate(arguments)], 1)
    return ((-0.5 * size.log()).clamp_min(0).sqrt() / lambda_sq).cpu().numpy()


@dataclass(frozen=True)
class Draws:
    """Of one model, with the components in ascending order of their median RM."""

    # (pixel, component, draw). They are p0, pol_int0, angle (deg), rm, sigma and delta (rad/m2), index and snr.
    # Those that a component lacks are NaN. Each angle's draws are unwrapped about its median.
    values: dict[str, np.ndarray]
    sigma_screen: np.ndarray  # (pixel, draw)
    term: np.ndarray  # (pixel, component): names
    totals: dict[str, np.ndarray]  # (pixel, draw): p0, pol_int0, rm_mean and sigma_rm of the components that are seen
    at_edge: np.ndarray  # (pixel): whether the prior cuts off some parameter

    @classmethod
    def of(cls, model: QUModel, posterior: Posterior, scales: Scales, max_depth: float) -> "Draws":
        """`max_depth` is the end of the prior, in resolutions."""
        radm2, own = scales.resolution_radm2, model.values(posterior.points)
        depth, sigma, delta, index, screen = (part.cpu().numpy() for part in vars(own).values())
        amplitude, snr = posterior.amplitude.cpu().numpy(), posterior.snr.cpu().numpy()
        size, absolute = np.abs(amplitude), depth + scales.origin[:, None, None]
        # An even spread of deviates, in an order that has nothing to do with that of the draws.
        deviates = special.ndtri(((np.arange(size.shape[2]) + 0.5) * (5**0.5 - 1) / 2) % 1)
        has = {name: np.array([[1.0 if name in t.sampled else np.nan] for t in model.terms]) for name in WIDTHS}
        values = {
            "p0": size * (1 + scales.top_err[:, None, None] * deviates),
            "pol_int0": size * scales.top_flux[:, None, None],
            # The data were de-rotated about lambda0^2, which leaves the phase there as it was.
            "angle": np.degrees(np.angle(amplitude) / 2 - absolute * scales.reference),
            "rm": absolute * radm2,
            "sigma": sigma * radm2 * has["sigma"],
            "delta": delta * radm2 * has["delta"],
            "index": index + scales.index[:, None, None],
            "snr": snr,
        }
        totals = _totals(values, _dispersion(model, own) * radm2)

        # Each is a share of its prior, whose end is at 1.
        limited = [size, absolute / max_depth, -absolute / max_depth]
        limited += [part / model.max_width for part in (sigma, delta, screen) if part.any()]
        limited += [side * index / model.index_reach for side in (1, -1) if model.index != "tied"]
        shares = np.array(limited, np.float32)
        if len(model.relabellings) > 1:
            features = [depth, np.log(snr + 1), *(part for part in (sigma, delta) if part.any())]
            own_order = _told_apart(model, np.array(features, np.float32))
            values = {name: np.take_along_axis(part, own_order, 1) for name, part in values.items()}
            shares = np.take_along_axis(shares, own_order[None], 2)
        middle, high = quantiles(shares, (0.5, 0.975))
        order = quantiles(values["rm"])[0].argsort(1)
        if model.count > 1:
            values = {name: part[np.arange(len(order))[:, None], order] for name, part in values.items()}
        values["angle"] = _unwrapped(values["angle"])
        return cls(
            values,
            screen[:, 0] * (radm2 if model.behind_screen else np.nan),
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


def _totals(values: dict[str, np.ndarray], dispersion: np.ndarray) -> dict[str, np.ndarray]:
    seen = (values["snr"] >= DETECTED_SNR) | (values["snr"] == values["snr"].max(1, keepdims=True))
    # By what the band sees of each: the intrinsic share of a depolarised component is hardly known.
    share = (values["snr"] + 1e-30) * seen
    share /= share.sum(1, keepdims=True)
    mean = (share * values["rm"]).sum(1)
    variance = (share * (dispersion**2 + (values["rm"] - mean[:, None]) ** 2)).sum(1)
    sums = {name: (values[name] * seen).sum(1) for name in ("p0", "pol_int0")}
    return sums | {"sigma_rm": np.sqrt(variance), "rm_mean": mean}
