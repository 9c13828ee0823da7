"""Spectra kept in a scratch file, so that a table may be far larger than memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..analysis.batch import Batch
from ..faraday.band import MIN_CHANNELS, Band
from .cubes.image import scratch_file
from .spectrum import Spectrum

# What stays in memory of each: where it starts in the file, its channels, and from `Spectrum` its
# `lambda_sq_moments_m2` and `noise_and_snr_i`.
_MEASURES = ("mean_m2", "spread_m2", "noise", "snr_i")
_ENTRY = np.dtype([("start", "i8"), ("channels", "i4"), ("has_i", "?"), *((name, "f8") for name in _MEASURES)])
_BLANK_ENTRY = np.array((0, 0, False, *[np.nan] * len(_MEASURES)), _ENTRY)
_RECEIVER_OFFSET_HZ = 1e13  # above every frequency, so that no two receivers' channels are near each other
_CHANNEL_BYTES = 2 * 8 + 5 * 4 + 1


def _read(path: Path, entries: np.ndarray) -> Iterator[Spectrum]:
    with path.open("rb") as file:
        for start, count in zip(entries["start"].tolist(), entries["channels"].tolist(), strict=True):
            file.seek(start)
            stored = file.read(_CHANNEL_BYTES * count)
            freq_hz, width_hz = np.frombuffer(stored, float, 2 * count).reshape(2, count)
            values = np.frombuffer(stored, np.float32, 5 * count, 16 * count).reshape(5, count)
            yield Spectrum("", freq_hz, width_hz, values, np.frombuffer(stored, np.int8, count, 36 * count))


def nearest_channels(channels_hz: np.ndarray, receiver: np.ndarray | None, spectrum: Spectrum) -> np.ndarray:
    """Returns, for each channel of a spectrum, the index of the nearest ascending `channels_hz` of its `receiver`."""
    if receiver is None or not receiver.any():
        return np.searchsorted((channels_hz[1:] + channels_hz[:-1]) / 2, spectrum.freq_hz)
    order = np.argsort(keys := channels_hz + _RECEIVER_OFFSET_HZ * receiver)
    middles = (keys[order[1:]] + keys[order[:-1]]) / 2
    return order[np.searchsorted(middles, spectrum.freq_hz + _RECEIVER_OFFSET_HZ * spectrum.receiver)]


class SpectrumFile:
    """A scratch file with a named spectrum for each row. It starts with a blank one for each of `names`."""

    def __init__(self, scratch: Path, names: Sequence[str] = ()) -> None:
        """Creates the file.

        Args:
            scratch: The folder for it.
            names: Those of the first rows, which start blank.
        """
        self.path, self.names = scratch_file(scratch), list(names)
        self._entries = np.full(len(names), _BLANK_ENTRY)
        self.path.touch()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, row: int) -> Spectrum:
        (spectrum,) = self.each([row])
        return replace(spectrum, name=self.names[row])

    @property
    def entries(self) -> np.ndarray:
        """The summary (row) of each spectrum, as `_ENTRY`. Its measures are NaN if it has too few channels."""
        return self._entries[: len(self)]

    @property
    def usable(self) -> np.ndarray:
        """A mask (row) of the spectra that have enough channels to be analysed."""
        return self.entries["channels"] >= MIN_CHANNELS

    def each(self, rows: np.ndarray | slice | list[int]) -> Iterator[Spectrum]:
        """Yields the spectra of these rows, without their names."""
        return _read(self.path, self.entries[rows])

    def put(self, rows: Iterable[int], spectra: Iterable[Spectrum]) -> None:
        """Replaces the spectra of some rows, in place where they fit.

        Args:
            rows: Their indices.
            spectra: One for each of them.
        """
        with self.path.open("r+b") as file:
            for row, spectrum in zip(rows, spectra, strict=True):
                fits = len(spectrum) <= self._entries["channels"][row]
                start = file.seek(self._entries["start"][row]) if fits else file.seek(0, 2)
                parts = (spectrum.freq_hz, spectrum.width_hz, spectrum.values, spectrum.receiver)
                file.write(b"".join(part.tobytes() for part in parts))
                usable = len(spectrum) >= MIN_CHANNELS
                measures = (*spectrum.lambda_sq_moments_m2, *spectrum.noise_and_snr_i) if usable else [np.nan] * 4
                self._entries[row] = start, len(spectrum), np.isfinite(spectrum.values[3]).any(), *measures

    def extend(self, spectra: Sequence[Spectrum]) -> None:
        """Appends a row for each spectrum."""
        rows = range(len(self), len(self) + len(spectra))
        self.names += [spectrum.name for spectrum in spectra]
        if len(self) > len(self._entries):
            self._entries = np.concatenate([self._entries, np.full(len(self), _BLANK_ENTRY)])
        self.put(rows, spectra)


@dataclass(frozen=True, eq=False)
class StoredBatch:
    """Rows of a `SpectrumFile` that share a band. It is small, and can travel to a worker that reads it."""

    path: Path
    row: np.ndarray
    entries: np.ndarray  # of these rows
    band: Band
    has_stokes_i: bool
    foreground: np.ndarray | None = None  # as in `Batch`, as is the next
    leakage_err: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.row)

    def part(self, places: np.ndarray | slice) -> "StoredBatch":
        """Selects spectra by their indices or a mask, without reading them."""
        foreground = None if self.foreground is None else self.foreground[:, places]
        error = None if self.leakage_err is None else self.leakage_err[places]
        return replace(
            self, row=self.row[places], entries=self.entries[places], foreground=foreground, leakage_err=error
        )

    def take(self, places: np.ndarray | slice) -> Batch:
        """Reads the spectra with these indices. Those with too few channels stay blank."""
        part = self.part(places)
        values = np.full((len(part), 5, len(self.band)), np.nan, np.float32)
        usable = np.flatnonzero(part.entries["channels"] >= MIN_CHANNELS)
        for place, spectrum in zip(usable, _read(self.path, part.entries[usable]), strict=True):
            values[place][:, nearest_channels(self.band.freq_hz, self.band.receiver, spectrum)] = spectrum.values
        q, u, sigma, i, sigma_i = np.ascontiguousarray(values.transpose(1, 2, 0))
        total = {"i": i, "sigma_i": sigma_i} if self.has_stokes_i else {}
        lambda0_sq_m2 = part.entries["mean_m2"].copy()
        return Batch(
            part.row,
            q,
            u,
            sigma,
            foreground=part.foreground,
            leakage_err=part.leakage_err,
            own_lambda0_sq_m2=lambda0_sq_m2,
            **total,
        )
