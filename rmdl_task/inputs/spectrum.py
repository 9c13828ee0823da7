"""One spectrum with its own channels, from a text file or a row of a table."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..faraday.band import Band
from .frequencies import check_frequencies
from .text import read_columns


@dataclass(frozen=True)
class TextSpectrum:
    name: str
    band: Band
    q: np.ndarray
    u: np.ndarray
    sigma: np.ndarray
    i: np.ndarray | None
    sigma_i: np.ndarray | None


def read_spectrum(path: Path) -> TextSpectrum:
    column = read_columns(path)
    check_frequencies(column["freq"], str(path))
    column = {name: values[np.argsort(column["freq"])] for name, values in column.items()}
    sigma = (column["dq"] + column["du"]) / 2
    good = np.isfinite(column["q"] + column["u"] + sigma) & (np.minimum(column["dq"], column["du"]) > 0)
    good &= (column["q"] != 0) | (column["u"] != 0)
    band = Band.of(column["freq"][good], Band.of(column["freq"], column.get("width")).width_hz[good], sigma[good])
    total = sigma_total = None
    if "i" in column:
        total = np.where(column["i"] != 0, column["i"], np.nan)[good]
        sigma_total = np.where(column["di"] > 0, column["di"], sigma)[good]
    return TextSpectrum(path.stem, band, column["q"][good], column["u"][good], sigma[good], total, sigma_total)
