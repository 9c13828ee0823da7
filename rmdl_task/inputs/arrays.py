"""Arrays in memory as a source."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.batch import Batch
from ..errors import InputError
from ..faraday.band import MIN_CHANNELS, Band
from ..faraday.noise.correlation import with_correlation
from ..parset.options import Settings
from .calibration import Losses, open_calibration
from .frequencies import check_frequencies
from .source import HeldSource


def _columns(values: ArrayLike, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcasts a number, a value a channel or a value a voxel to (channel, pixel). Masked values become NaN."""
    array = np.ma.filled(np.ma.asarray(values, np.float32), np.nan)
    if array.shape not in ((), shape[:1], shape):
        raise InputError(f"{name} has shape {array.shape}, but q has {shape}. The channel axis comes first.")
    return np.broadcast_to(array.T, shape[::-1]).T.reshape(shape[0], -1)


def open_arrays(freq_hz: ArrayLike, width_hz: ArrayLike | None, arrays: dict[str, ArrayLike]) -> HeldSource:
    """Checks arrays in memory, and makes a source of their usable channels in ascending frequency.

    Args:
        freq_hz: (channel): the centres, in any order.
        width_hz: The channels' widths, or None to infer them.
        arrays: `q` and `u` as (channel, ...) in any one unit, and `noise`; perhaps also `i` and `i_noise`. Each noise
            is one number, (channel), or shaped like `q`.

    Raises:
        InputError: If the shapes differ, or too few channels are usable.
    """
    freq, shape = np.asarray(freq_hz, float), np.shape(arrays["q"])
    if shape[:1] != freq.shape or freq.ndim != 1 or np.shape(arrays["u"]) != shape:
        raise InputError(
            f"q and u must have one shape, whose first axis has the {freq.size} channels of freq_hz; q has {shape}."
        )
    if 0 in shape:
        raise InputError(f"q has shape {shape}, so it holds no spectra.")
    check_frequencies(freq, "freq_hz")
    order = np.argsort(freq)
    given = {name: _columns(values, name, shape)[order] for name, values in arrays.items()}
    sigma = np.where(given["noise"] > 0, given["noise"], np.float32(np.nan))
    used = np.isfinite(given["q"] + given["u"] + sigma).any(1)
    if used.sum() < MIN_CHANNELS:
        raise InputError(
            f"Only {used.sum()} channels have finite q and u and a noise above 0; at least {MIN_CHANNELS} are needed."
        )
    band = Band.of(freq[order][used], Band.of(freq, width_hz).width_hz[order][used], np.nanmedian(sigma[used], 1))
    total = {"i": given["i"][used], "sigma_i": given.get("i_noise", sigma)[used]} if "i" in given else {}
    batch = Batch(np.arange(sigma.shape[1]), given["q"][used], given["u"][used], sigma[used], **total)
    return HeldSource([with_correlation(band, batch.q + 1j * batch.u, batch.sigma)], [batch])


def calibrated_arrays(source: HeldSource, settings: Settings) -> HeldSource:
    """Removes the leakage and the ionosphere from spectra in memory.

    Args:
        source: From `open_arrays`.
        settings: They give `leakage_q`, `leakage_u` and `ionosphere`.

    Returns:
        The corrected source, whose band has the corrected noise.
    """
    (band,), (batch,) = source.bands, source.batches
    with TemporaryDirectory() as scratch:
        calibration = open_calibration(settings, Path(scratch))
    calibration.check(band, None, 1, source.has_stokes_i)
    batch = calibration.apply(batch, band, None, losses := Losses())
    losses.report()
    total = {} if batch.i is None or batch.sigma_i is None else {"i": batch.i, "i_noise": batch.sigma_i}
    source = open_arrays(band.freq_hz, band.width_hz, {"q": batch.q, "u": batch.u, "noise": batch.sigma, **total})
    return replace(source, leakage=[calibration.known_leakage(band)])
