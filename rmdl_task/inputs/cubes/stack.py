"""The channels of one Stokes parameter, gathered from one file or many."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import infer_widths_hz
from ..frequencies import check_frequencies
from ..units import FLUX_UNITS, convert_unit
from .beams import read_beams
from .channels import Channels, apply_frequency_list, read_channels
from .disk_array import DiskArray, Index
from .image import Axes, Image, Planes, scratch_file

log = logging.getLogger(__name__)
ALL = slice(None)
_CACHED_VALUES = 2**16


def written_unit(image: Image) -> str:
    return str(image.header.get("BUNIT") or "").strip()


def flux_unit(image: Image) -> tuple[str, float]:
    """The unit of the products and the factor to it; or no unit and 1, if BUNIT is missing or of another kind."""
    return convert_unit(written_unit(image), FLUX_UNITS) or ("", 1.0)


@dataclass(frozen=True)
class Stack:
    """Arrays have an entry a channel."""

    files: tuple[Planes, ...]
    file: np.ndarray
    plane: np.ndarray
    factor: np.ndarray  # to the unit of the products and the IAU convention
    freq_hz: np.ndarray
    width_hz: np.ndarray
    beams: np.ndarray
    zeros_are_blank: bool = True  # but never in integer files, where noise can round to zero
    paths: tuple[Path, ...] = ()  # the user's own names for `files`; none once the values are rewritten

    def select(self, channels: np.ndarray) -> "Stack":
        names = ("file", "plane", "factor", "freq_hz", "width_hz", "beams")
        return replace(self, **{name: getattr(self, name)[channels] for name in names})

    def rewritten(self, planes: Iterable[np.ndarray], shape: tuple[int, int], scratch: Path) -> "Stack":
        """The same channels with these planes, or their strips, in the unit of the products, kept in `scratch`."""
        array = DiskArray.create(scratch_file(scratch), (len(self.file), *shape))
        for plane in planes:
            array.append(plane)
        return self.stored_in(array)

    def stored_in(self, array: DiskArray) -> "Stack":
        """The same channels with the values of this array (channel, y, x), in the unit of the products."""
        count = len(self.file)
        files, factor = (Planes(array, Axes(1, 2, 3, None)),), np.ones(count, np.float32)
        return replace(self, files=files, file=np.zeros(count, int), plane=np.arange(count), factor=factor, paths=())

    @property
    def is_integer(self) -> bool:
        return any(planes.array.is_integer for planes in self.files)

    def _runs(self) -> Iterator[tuple[Planes, np.ndarray]]:
        """Each stretch of channels that lies in one file, with their planes."""
        for run in np.split(np.arange(len(self.file)), np.flatnonzero(np.diff(self.file)) + 1):
            yield self.files[self.file[run[0]]], self.plane[run]

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        values = np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts))
        with_zeros = self.zeros_are_blank and not self.is_integer
        for start in range(0, values.size, _CACHED_VALUES):
            some = values.ravel()[start : start + _CACHED_VALUES]
            if (blank := np.isinf(some) | (some == 0) if with_zeros else np.isinf(some)).any():
                some[blank] = np.nan
        if (self.factor != 1).any():
            values *= self.factor.reshape(-1, *[1] * (values.ndim - 1))
        return values

    def read_points(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(channel, *y.shape) at the pixels (y, x), with NaN for blanks."""
        return self._joined([planes.read_points(wanted, y, x) for planes, wanted in self._runs()])

    def read(self, ys: Index, xs: Index) -> np.ndarray:
        """(channel, y, x), with NaN for blanks."""
        parts = []
        for planes, wanted in self._runs():
            low, high = wanted.min(), wanted.max()
            if len(wanted) == high - low + 1 and (np.diff(wanted) == 1).all():
                parts.append(planes.read(slice(low, high + 1), ys, xs))
            elif isinstance(ys, slice) and high - low < 2 * len(wanted):
                parts.append(planes.read(slice(low, high + 1), ys, xs)[wanted - low])
            else:
                parts.append(planes.read(wanted, ys, xs))
        return self._joined(parts)


def image_stack(image: Image, stokes_plane: int) -> Stack:
    """A single image, as one channel of no frequency or beam."""
    first, unknown = np.zeros(1, int), np.full(1, np.nan)
    planes = Planes(image.array, image.axes, stokes_plane)
    return Stack((planes,), first, first, np.ones(1, np.float32), unknown, unknown, unknown)


def iau_sign(stokes: str, image: Image) -> int:
    """The factor that brings this Stokes parameter to the IAU convention."""
    return -1 if stokes == "U" and str(image.header.get("POLCCONV", "")).strip().upper().startswith("COSMO") else 1


def _without_whole_band_images(sources: list[tuple[Image, int]], channels: list[Channels]) -> list[int]:
    """WSClean's MFS image matches the same glob as its channels."""
    all_hz = np.concatenate([own.freq_hz for own in channels])
    placeholders = len(np.unique(all_hz)) == 1  # every header has the frequency of the whole band
    kept = []
    for number, ((image, _), own) in enumerate(zip(sources, channels, strict=True)):
        covered = 0 if placeholders else (np.abs(all_hz - own.freq_hz[0]) < 0.49 * own.width_hz[0]).sum()
        named = [
            re.search(r"(?<![A-Za-z])MFS(?![A-Za-z])", path.name)
            for path in (image.path, sources[0][0].path, sources[-1][0].path)
        ]
        if (
            len(sources) > 1
            and len(own.freq_hz) == 1
            and (covered > max(2, len(all_hz) / 2) or (named[0] and not all(named)))
        ):
            log.info("Skipped %s: it is a whole-band image, not a channel.", image.path.name)
        else:
            kept.append(number)
    return kept


def gather_stack(
    stokes: str, sources: list[tuple[Image, int]], label: str, listed_hz: np.ndarray | None, list_label: str
) -> Stack:
    """`sources` are images, each with the plane of its Stokes axis to take; `label` names them in messages."""
    channels = [read_channels(image, listed_hz) for image, _ in sources]
    kept = _without_whole_band_images(sources, channels)
    if not kept:
        raise InputError(
            f"{label} matches only images of the same frequency. Give a glob that matches each channel once."
        )
    sources, channels = [sources[number] for number in kept], [channels[number] for number in kept]
    file = np.concatenate([np.full(len(own.freq_hz), number) for number, own in enumerate(channels)])
    plane = np.concatenate([own.first_plane + np.arange(len(own.freq_hz)) for own in channels])
    beams = np.concatenate(
        [read_beams(*source)[own.first_plane :] for source, own in zip(sources, channels, strict=True)]
    )
    freq_hz, width_hz = (np.concatenate([getattr(own, name) for own in channels]) for name in ("freq_hz", "width_hz"))

    # Lists of channels follow the file's order, or for a glob the order of frequency.
    known = len(sources) > 1 and len(np.unique(freq_hz[np.isfinite(freq_hz)])) > 1
    order = np.argsort(freq_hz, kind="stable") if known else np.arange(len(file))
    edges_hz = np.concatenate([own.edges_hz for own in channels])[order]
    found = Channels(0, freq_hz[order], width_hz[order], edges_hz, per_plane=known or channels[0].per_plane)
    if len(sources) > 1 and not known:
        ends = f"{sources[0][0].path.name} to {sources[-1][0].path.name}"
        if listed_hz is None:
            raise InputError(
                f"The headers of {label} do not tell its {len(sources)} images apart in frequency. "
                f"If each is one channel, list their frequencies in freq_file, in the order from {ends}."
            )
        log.info("The frequencies of freq_file are given to the images in the order from %s.", ends)
        found = replace(found, freq_hz=np.full(len(file), np.nan))
    if listed_hz is not None:
        found = apply_frequency_list(found, listed_hz, list_label, label)
    if not np.isfinite(found.freq_hz).all():
        raise InputError(f"The header of {label} does not give the frequency of each channel. List them in freq_file.")
    check_frequencies(found.freq_hz, f"The header of {label}")
    width_hz = found.width_hz
    if len(file) > 1:
        # A width that overlaps the neighbours, or is a mere placeholder, is not the channel's own.
        inferred = infer_widths_hz(found.freq_hz)
        plausible = (width_hz < 1.5 * inferred) & (width_hz > 1e-4 * inferred)
        # Flagging can bring the centres of sub-bands close together, but their edges still do not overlap.
        low, high = found.edges_hz[np.argsort(found.freq_hz)].T
        width_hz = np.where(plausible | (low[1:] > high[:-1] - 0.1 * (high - low)[1:]).all(), width_hz, inferred)

    signs = [iau_sign(stokes, image) for image, _ in sources]
    if -1 in signs:
        log.info("%s has POLCCONV = COSMO; the sign of U is changed to the IAU convention.", label)
    factor = np.array([sign * flux_unit(image)[1] for sign, (image, _) in zip(signs, sources, strict=True)], np.float32)
    files = tuple(Planes(image.array, image.axes, stokes_plane) for image, stokes_plane in sources)
    stack = Stack(files, file[order], plane[order], factor[file[order]], found.freq_hz, width_hz, beams[order])
    return replace(stack, paths=tuple(image.path for image, _ in sources))
