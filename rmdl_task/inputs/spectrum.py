"""One spectrum with its own channels, from a text file or a row of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..analysis.batch import Batch
from ..faraday.band import MIN_CHANNELS, SPEED_OF_LIGHT_M_S, Band, infer_widths_hz
from .frequencies import check_frequencies

_KEYS = ("freq", "width", "q", "u", "dq", "du", "i", "di", "receiver")


@dataclass(frozen=True, eq=False)
class Spectrum:
    """One spectrum's usable channels, in ascending frequency. Fluxes are in Jy."""

    name: str
    freq_hz: np.ndarray
    width_hz: np.ndarray
    values: np.ndarray  # (5, channel): Q, U, their rms, and I and its rms, which may be NaN
    receiver: np.ndarray  # (channel), int8: as in `Band`, and all 0 for a single band

    @classmethod
    def of(cls, name: str, columns: dict[str, np.ndarray], origin: str) -> "Spectrum":
        """Builds a spectrum from columns. A channel is dropped if it has a blank, no error, or Q and U both exactly 0.

        Args:
            name: The spectrum's name.
            columns: Arrays (channel) in any order of frequency: freq, q, u, dq and du, and any of i, di, width and
                receiver. They are in Hz and Jy. A column of one value serves all channels.
            origin: It names the spectrum in messages.
        """
        for number in np.unique(columns["receiver"]) if "receiver" in columns else [None]:
            check_frequencies(columns["freq"][columns.get("receiver") == number].ravel(), origin)
        table = np.empty((len(_KEYS), len(columns["freq"])))
        for place, key in enumerate(_KEYS):
            table[place] = columns.get(key, np.nan)
        ascending = (table[0, 1:] > table[0, :-1]).all()
        freq, width, q, u, dq, du, i, di, receiver = (
            table if ascending else table[:, np.argsort(table[0], kind="stable")]
        )
        sigma = (dq + du) / 2
        good = np.isfinite(q + u + sigma) & (np.minimum(dq, du) > 0) & ((q != 0) | (u != 0))
        if len(freq) >= MIN_CHANNELS and not (width > 0).all():
            width = infer_widths_hz(freq)
        values = np.array([q, u, sigma, np.where(i != 0, i, np.nan), np.where(di > 0, di, sigma)], np.float32)
        return cls(name, freq[good], width[good], values.compress(good, 1), np.fmax(receiver[good], 0).astype(np.int8))

    @classmethod
    def joined(cls, bands: Sequence["Spectrum"]) -> "Spectrum":
        """Joins the channels of several bands of one source, given from the lowest up. Without any, it is blank."""
        bands = [cls("", np.zeros(0), np.zeros(0), np.zeros((5, 0), np.float32), np.zeros(0, np.int8)), *bands]
        first = np.cumsum([0, *(band.receiver.max(initial=-1) + 1 for band in bands)])
        receiver = np.concatenate([band.receiver + start for band, start in zip(bands, first, strict=False)])
        freq, width = np.concatenate([(band.freq_hz, band.width_hz) for band in bands], 1)
        order, values = np.argsort(freq, kind="stable"), np.concatenate([band.values for band in bands], 1)
        return cls("", freq[order], width[order], values.take(order, 1), receiver[order].astype(np.int8))

    @classmethod
    def in_batch(cls, name: str, batch: Batch, place: int, band: Band) -> "Spectrum":
        """Takes the spectrum with the index `place` out of a batch on `band`."""
        arrays = {"q": batch.q, "u": batch.u, "dq": batch.sigma, "du": batch.sigma, "i": batch.i, "di": batch.sigma_i}
        columns = {key: values[:, place] for key, values in arrays.items() if values is not None}
        columns |= {} if band.receiver is None else {"receiver": band.receiver}
        return cls.of(name, columns | {"freq": band.freq_hz, "width": band.width_hz}, name)

    def __len__(self) -> int:
        return len(self.freq_hz)

    @cached_property
    def lambda_sq_moments_m2(self) -> tuple[float, float]:
        """The mean and standard deviation of its channels' lambda^2, weighted by inverse variance."""
        share, lambda_sq_m2 = self.values[2].astype(float) ** -2, (SPEED_OF_LIGHT_M_S / self.freq_hz) ** 2
        share /= share.sum()
        mean = share @ lambda_sq_m2
        return mean, (share @ (lambda_sq_m2 - mean) ** 2) ** 0.5

    @property
    def noise_and_snr_i(self) -> tuple[float, float]:
        """The rms of Q or U over the band, and the mean of Stokes I in units of that; 0 without Stokes I."""
        weight = self.values[2].astype(float) ** -2
        noise = weight.sum() ** -0.5
        return noise, float(np.where(np.isnan(self.values[3]), 0, self.values[3]) @ weight) * noise
