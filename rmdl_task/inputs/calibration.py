"""The leakage and the ionosphere that the settings name, for any source."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated
from ..errors import InputError
from ..faraday.band import Band
from ..parset.options import Settings
from .cubes.observation import Observation
from .ionosphere import Ionosphere, open_ionosphere
from .leakage import Leakage, LeakageMap, Places, open_leakage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """Where a method takes `places`, None stands for spectra that have no position."""

    leakage: tuple[Leakage, Leakage] | None = None  # into Q and into U
    ionosphere: Ionosphere | None = None

    def __bool__(self) -> bool:
        return self.leakage is not None or self.ionosphere is not None

    def shares(self, band: Band, places: Places | None, count: int) -> np.ndarray:
        """The leakage into Q + iU at `count` places: complex, (channel or 1, place)."""
        if self.leakage is None:
            return np.zeros((1, count), np.complex64)
        if places is None and (maps := [part for part in self.leakage if isinstance(part, LeakageMap)]):
            raise InputError(f"{maps[0].label} is a map, but the spectra have no positions. Give those, or a number.")
        into_q, into_u = (
            part.at(band.freq_hz, (np.zeros(count),) * 2 if places is None else places) for part in self.leakage
        )
        return into_q + np.complex64(1j) * into_u

    def typical_leakage(self, band: Band, places: Places | None, count: int) -> np.ndarray:
        """(place): the modulus of `shares`, averaged over the channels."""
        return np.ma.masked_invalid(np.abs(self.shares(band, places, count))).mean(0).filled(np.nan)

    def details(self, typical_leakage: np.ndarray | float) -> dict:
        """What the tables say of it, under the names of `polspectra.DETAILS`."""
        found: dict = {"leakage_removed": typical_leakage} if self.leakage else {}
        return found | ({"ionosphere": self.ionosphere.method} if self.ionosphere else {})

    def noise_gain(self, band: Band) -> np.ndarray:
        """(channel): the factor by which removing the ionosphere raises the noise; NaN where it flags the channel."""
        return 1 / np.abs(self.ionosphere.theta(band)) if self.ionosphere else np.ones(len(band))

    def check(self, band: Band, places: Places | None, count: int, has_stokes_i: bool) -> None:
        """Raises `InputError` unless it suits these data, and warns of the places that it leaves blank."""
        if np.isnan(self.noise_gain(band)).all():
            raise InputError("ionosphere has a Theta of 0 or blank in every channel. Run FRion again.")
        if self.leakage is None:
            return
        if not has_stokes_i:
            raise InputError("leakage_q and leakage_u are shares of Stokes I, but the data have none. Give Stokes I.")
        uncovered = np.isnan(self.shares(band, places, count)).all(0).mean()
        if uncovered == 1:
            raise InputError(
                "leakage_q or leakage_u is blank at the data, or does not overlap them. Give this field's."
            )
        if uncovered:
            log.warning("Warning: the leakage is unknown at %.3g%% of the data, which stay blank.", 100 * uncovered)

    def attach(self, batch: Batch, band: Band, places: Places | None) -> Batch:
        """The batch with the values that its corrections need."""
        if self.leakage:
            batch = replace(batch, leakage=self.shares(band, places, len(batch)))
        if self.ionosphere:
            theta = self.ionosphere.theta(band).astype(np.complex64)
            batch = replace(batch, ionosphere=np.broadcast_to(theta[:, None], batch.q.shape))
        return batch

    def apply(self, batch: Batch, band: Band, places: Places | None) -> Batch:
        """The corrected batch, for a source whose band must follow from the corrected noise."""
        return calibrated(self.attach(batch, band, places))


NO_CALIBRATION = Calibration()


def open_calibration(settings: Settings, scratch: Path, cubes: Observation | None = None) -> Calibration:
    """`cubes` must still have all their channels. Packed maps are unpacked into `scratch`."""
    leakage, ionosphere = None, None
    if settings.corrects_leakage:
        leakage = (
            open_leakage(settings.leakage_q, "Q", cubes, scratch, bool(settings.freq_file)),
            open_leakage(settings.leakage_u, "U", cubes, scratch, bool(settings.freq_file)),
        )
        if len({part.stack.files if isinstance(part, LeakageMap) else id(part) for part in leakage}) == 1:
            raise InputError(f"leakage_q and leakage_u are the same data, {settings.leakage_q}. Give each its own.")
    if settings.ionosphere is not None:
        ionosphere = open_ionosphere(settings.ionosphere)
    if cubes and (said := cubes.ionosphere_history):
        if ionosphere:
            raise InputError(
                f"The history of the cubes says that they are already corrected for the ionosphere: {said!r}. "
                "Leave ionosphere out, or give the cubes as they were before."
            )
        if leakage:
            log.warning(
                "Warning: the ionosphere is already removed, so the leakage must be that of the corrected cubes."
            )
    return Calibration(leakage, ionosphere)
