"""The frequency and width of each plane of an image, from its header or from `freq_file`."""

import logging
import warnings
from dataclasses import dataclass, replace
from itertools import count, takewhile

import numpy as np
from astropy import units
from astropy.wcs import WCS

from ...errors import InputError
from .image import SPECTRAL_TYPES, Image

log = logging.getLogger(__name__)
_HZ = {"": 1.0, "hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9, "thz": 1e12, "s-1": 1.0}
SAME_CHANNEL = 0.1  # of the step between channels
_SAME_LIST = 1e-3  # of that step too: the rounding of a list that was copied from the header


@dataclass(frozen=True)
class Channels:
    """The centres and widths of an image's channels, in its own order. They are NaN where the header does not say."""

    first_plane: int  # Obit puts fitted planes before the sub-bands
    freq_hz: np.ndarray
    width_hz: np.ndarray
    edges_hz: np.ndarray  # (channel, 2): those of Obit's sub-bands, before any flagging
    per_plane: bool = False  # whether each was written down, and not just implied by a linear axis


def _without_edges(first_plane: int, freq_hz: np.ndarray, width_hz: np.ndarray, per_plane: bool = False) -> Channels:
    return Channels(first_plane, freq_hz, width_hz, np.full((len(freq_hz), 2), np.nan), per_plane)


def _from_cards(image: Image, planes: int, listed_hz: np.ndarray | None) -> Channels | None:
    """Reads Obit's cards FREQ0001, ...; None if the header has none."""
    header = image.header
    numbers = list(takewhile(lambda number: f"FREQ{number:04}" in header, count(1)))
    if not numbers:
        return None
    nominal, effective, *edges = (
        np.array([float(header.get(f"{key}{n:04}", np.nan)) for n in numbers])
        for key in ("FREQ", "FEFF", "FREL", "FREH")
    )
    low, high = np.sort(np.where(edges[0] != edges[1], edges, np.nan), axis=0)
    # FEFF is the weighted frequency of what flagging left, and 0 in a lost sub-band. What is left is taken to reach
    # as far on both sides of it as on the nearer one.
    moved = (effective > 0) & ~(effective <= low) & ~(effective >= high)
    freq_hz = np.where(moved, effective, nominal)
    width_hz = np.where(moved, 2 * np.minimum(effective - low, high - effective), high - low)
    if planes in (len(numbers), len(numbers) + int(header.get("NTERM", 0))):
        return Channels(planes - len(numbers), freq_hz, width_hz, np.c_[low, high], per_plane=True)
    if listed_hz is not None and len(listed_hz) == planes:
        nearest = np.abs(listed_hz[:, None] - nominal).argmin(1)
        return Channels(0, freq_hz[nearest], width_hz[nearest], np.c_[low, high][nearest], per_plane=True)
    raise InputError(
        f"{image.path} has {planes} planes but frequency cards (FREQ0001, ...) for {len(numbers)}. "
        "If planes were removed, list the frequencies of the rest in freq_file."
    )


def _from_axis(image: Image, axis: int | None, planes: int) -> tuple[np.ndarray, np.ndarray]:
    """Reads the centres and the widths in Hz from the spectral axis; NaN where it cannot give them."""
    kind, header, unknown = image.axis_type(axis), image.header, np.full(planes, np.nan)
    if axis is None:
        return np.array([float(header.get("FREQ", header.get("REFFREQ", np.nan)))]), unknown
    # Obit's SPECL axes are not linear, and their one plane is a whole-band image.
    incomplete = planes > 1 and not (image.step(axis) and f"CRPIX{axis}" in header)
    if not kind.startswith(SPECTRAL_TYPES) or kind.startswith("SPECL") or kind.endswith("TAB") or incomplete:
        return unknown, unknown
    if kind.startswith("FREQ") and not kind.endswith(("LOG", "2F")) and "2" not in kind:
        unit = str(header.get(f"CUNIT{axis}") or "").strip()
        if unit.lower() not in _HZ:
            raise InputError(
                f"{image.path} has CUNIT{axis} = {unit!r} on its frequency axis. Set it to Hz, MHz or GHz."
            )
        scale = _HZ[unit.lower()]
        return image.linear_values(axis) * scale, np.full(planes, abs(image.step(axis) or np.nan) * scale)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            wcs = WCS(header).sub([axis])
            low, centre, high = (
                wcs.pixel_to_world(np.arange(planes) + side).to_value(units.Hz) for side in (-0.5, 0, 0.5)
            )
    except (ValueError, TypeError, AttributeError):
        return unknown, unknown
    return centre, np.abs(high - low)


def read_channels(image: Image, listed_hz: np.ndarray | None) -> Channels:
    """Reads the channels of one image, in its own order. `listed_hz` only tells which sub-bands a cut cube has."""
    axis = image.axes.spectral
    planes = image.length(axis)
    if image.tabulated_hz is not None:
        return _without_edges(0, image.tabulated_hz, np.full(planes, np.nan), per_plane=True)
    if channels := _from_cards(image, planes, listed_hz):
        return channels
    fitted = int(image.header.get("NTERM", 0))
    first = fitted if planes == fitted + int(image.header.get("NSPEC", -1)) else 0
    freq_hz, width_hz = _from_axis(image, axis, planes)
    return _without_edges(first, freq_hz[first:], width_hz[first:])


def same_frequencies(first_hz: np.ndarray, second_hz: np.ndarray, share: float = SAME_CHANNEL) -> bool:
    """Whether two lists of channels agree to this `share` of the smallest step between channels."""
    if len(first_hz) != len(second_hz):
        return False
    step = np.diff(np.sort(first_hz)).min() if len(first_hz) > 1 else 0
    return bool((np.abs(first_hz - second_hz) <= share * step).all())


def apply_frequency_list(channels: Channels, listed_hz: np.ndarray, origin: str, cube: str) -> Channels:
    """Lets the frequencies of `freq_file` overrule a linear axis. Raises `InputError` if they cannot be this cube's.

    `origin` and `cube` name the list and the cube in messages.
    """
    header_hz = channels.freq_hz
    if len(listed_hz) != len(header_hz):
        raise InputError(
            f"{origin} has {len(listed_hz)} frequencies, but {cube} has {len(header_hz)} channels. "
            "List every channel, flagged ones too."
        )
    if np.isfinite(header_hz).all():
        if same_frequencies(header_hz, listed_hz, _SAME_LIST) or same_frequencies(channels.edges_hz.mean(1), listed_hz):
            return channels
        # Imagers write the nominal centre of a channel that is partly flagged. What is left of it is taken to reach as
        # far on both sides of the true centre as on the nearer one.
        unflagged_width_hz = channels.width_hz - 2 * np.abs(header_hz - listed_hz)
        if channels.per_plane and (unflagged_width_hz > 0).all():
            log.info("freq_file moves the centres of %s within their channels.", cube)
            edges_hz = listed_hz[:, None] + np.c_[-unflagged_width_hz, unflagged_width_hz] / 2
            return replace(channels, freq_hz=listed_hz, width_hz=unflagged_width_hz, edges_hz=edges_hz)
        if channels.per_plane and same_frequencies(header_hz, listed_hz):
            return channels
        if channels.per_plane:
            worst = np.abs(header_hz - listed_hz).argmax()
            raise InputError(
                f"{origin} contradicts the frequencies written for each plane of {cube}: channel {worst} is "
                f"{listed_hz[worst]:.9g} Hz in the list and {header_hz[worst]:.9g} Hz there. Leave freq_file out."
            )
        if np.median(np.diff(listed_hz)) * (header_hz[-1] - header_hz[0]) < 0:
            raise InputError(
                f"{origin} runs in the opposite direction to the frequency axis of {cube}. "
                "List the channels in the cube's order."
            )
        log.info(
            "freq_file overrules the frequency axis of %s, by up to %.4g MHz.",
            cube,
            np.abs(header_hz - listed_hz).max() / 1e6,
        )
    return _without_edges(channels.first_plane, listed_hz, np.full(len(listed_hz), np.nan))
