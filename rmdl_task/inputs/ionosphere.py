"""The `ionosphere` key: the factor Theta by which the ionosphere has multiplied Q + iU in each channel."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..errors import InputError
from ..faraday.band import SPEED_OF_LIGHT_M_S, Band
from .cubes.channels import SAME_CHANNEL
from .frequencies import check_frequencies
from .text import places_by_title, read_channel_rows, unit_factor

log = logging.getLogger(__name__)
_MAX_MODULUS = 1.02  # Theta is a mean of phase factors; FRion integrates it to 1%
_MIN_MODULUS = 0.01  # below it that integral fails, and the channel is flagged
_ROTATION = re.compile(r"(?i)faraday|rotation|(?<![a-z])(rm|fr)(?![a-z])")
# The ionosphere also delays the phases, which self-calibration corrects. That leaves its Faraday rotation as it was.
_PROGRAM = re.compile(r"(?i)\b(frion|rmextract|spinifex|ionfr|tecor)\b")
_PHASES = re.compile(r"(?i)phase|delay|refract|shift|position|astromet|direction|\bd?tec\b|screen|self-?cal|facet|peel")
_DONE = re.compile(r"(?i)correct|remov|appl(y|ied)|de-?rotat|tecor")
_DENIED = re.compile(r"(?i)\b(no|not|none|false|without|uncorrected|skip\w*)\b")


@dataclass(frozen=True)
class ConstantIonosphere:
    """An ionosphere whose RM did not change during the observation."""

    rm_radm2: float
    method: ClassVar[str] = "Constant RM"

    def theta(self, band: Band) -> np.ndarray:
        """Returns the complex factor (channel) by which it has multiplied Q + iU."""
        return np.exp(2j * self.rm_radm2 * (SPEED_OF_LIGHT_M_S / band.freq_hz) ** 2)


@dataclass(frozen=True, eq=False)
class PredictedIonosphere:
    """A prediction by FRion or spinifex, in ascending frequency."""

    path: Path
    freq_hz: np.ndarray
    values: np.ndarray
    method: str

    def theta(self, band: Band) -> np.ndarray:
        """Returns the complex factor (channel), or NaN where no signal is left. Rows are matched by frequency."""
        rows = np.searchsorted((self.freq_hz[1:] + self.freq_hz[:-1]) / 2, band.freq_hz)
        missing = np.abs(self.freq_hz[rows] - band.freq_hz) > SAME_CHANNEL * band.width_hz
        # Finer rows may hit every channel by chance, but they were made for other data.
        finer = np.median(np.gradient(self.freq_hz)[rows] / band.width_hz) < 0.6
        if missing.any() or finer:
            cause = f"none is at {band.freq_hz[missing][0] / 1e6:.7g} MHz" if missing.any() else "they are narrower"
            raise InputError(
                f"ionosphere = {self.path} is for other channels: it has {len(self.freq_hz)} from "
                f"{self.freq_hz[0] / 1e6:.7g} to {self.freq_hz[-1] / 1e6:.7g} MHz, and {cause}. "
                "Predict it for the frequencies of this observation."
            )
        return np.where(np.abs(self.values[rows]) >= _MIN_MODULUS, self.values[rows], np.nan)


Ionosphere = ConstantIonosphere | PredictedIonosphere


def open_ionosphere(value: float | str) -> Ionosphere:
    """Builds the ionosphere from an RM in rad/m2, or from the path of a prediction by FRion or spinifex."""
    if not isinstance(value, str):
        return ConstantIonosphere(value)
    rows, label, names = read_channel_rows(Path(value)), f"ionosphere = {value}", ("freq", "real", "imaginary")
    places = places_by_title(rows) if any(rows.titles) else dict(zip(names, range(3), strict=True))
    if not set(names) <= set(places) or (len(rows.titles) != 3 and not any(rows.titles)) or len(rows.places) < 2:
        raise InputError(
            f"{label} has {len(rows.places)} rows, with {rows.listing()}. Give the file that frion_predict or spinifex "
            "writes, or one with a row a channel under the titles freq, theta_real and theta_imag. Or give the RM."
        )
    freq_hz, real, imaginary = (rows.numbers(places[name]) for name in names)
    freq_hz, theta = freq_hz * (unit_factor(rows, places["freq"], ("Hz",)) or 1), real + 1j * imaginary
    check_frequencies(freq_hz, label)
    if not 0 < (largest := np.nanmax(np.abs(theta), initial=0)) <= _MAX_MODULUS:
        raise InputError(
            f"{label} has a largest |Theta| of {largest:.3g}, but that of a prediction is above 0 and at most 1. "
            "Its columns must be Hz, Re Theta and Im Theta."
        )
    order = np.argsort(freq_hz)
    method = "spinifex" if "spinifex" in str([rows.path.name, rows.remarks]).lower() else "FRion"
    return PredictedIonosphere(Path(value), freq_hz[order], theta[order], method)


def correction_in_history(lines: Iterable[str]) -> str:
    """Returns the first HISTORY line that says that the ionosphere's rotation was removed, or an empty string."""
    for line in lines:
        subject = "ionosph" in line.lower() and (_ROTATION.search(line) or not _PHASES.search(line))
        if (subject or _PROGRAM.search(line)) and _DONE.search(line) and not _DENIED.search(line):
            return line.strip()
    return ""


def method_in_history(line: str) -> str:
    """Returns the tables' name for the correction that a line from `correction_in_history` describes."""
    named = (name for name in ("FRion", "RMextract", "ionFR", "spinifex") if name.lower() in line.lower())
    return next(named, "Corrected" if line else "Unknown")


def names_a_method(entry: str) -> bool:
    """Whether an entry in a table's column `ionosphere` says that it was removed."""
    return entry.lower() not in ("unknown", "none", "no", "uncorrected")


def log_unknown_rm() -> None:
    """Warns that the ionosphere was removed earlier by an RM that is not known."""
    log.warning(
        "Warning: the ionosphere is already removed, but the input does not say what RM that was. Leakage then lies at "
        "minus that RM, where it is not looked for. Give the data as they were, with ionosphere; or set leakage_window."
    )


def mean_rm_radm2(ionosphere: Ionosphere, band: Band) -> float:
    """Estimates the ionosphere's mean RM in this band, from the rotation between neighbouring channels."""
    theta, step_m2 = ionosphere.theta(band), np.diff(band.lambda_sq_m2)
    return float(np.nanmedian(np.angle(theta[1:] * theta[:-1].conj()) / (2 * step_m2)))
