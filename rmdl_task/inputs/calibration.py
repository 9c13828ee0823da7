"""The leakage and the ionosphere that the settings name, for any source."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated
from ..errors import InputError
from ..faraday.band import Band
from ..parset.options import Settings
from .cubes.observation import Observation
from .ionosphere import Ionosphere, log_unknown_rm, mean_rm_radm2, open_ionosphere
from .leakage import Leakage, LeakageMap, Places, open_leakage
from .source import KnownLeakage

log = logging.getLogger(__name__)


def _bridged(batch: Batch, band: Band) -> np.ndarray | None:
    """Stokes I, interpolated linearly across blank channels that have Q and U and lie between valid ones.

    Only its leaked share is used, so that is good enough to keep those channels.
    """
    if batch.i is None:
        return None
    blank = np.isnan(batch.i)
    wanted = np.flatnonzero((blank & np.isfinite(batch.q + batch.u)).any(0) & ~blank.all(0))
    total = batch.i.copy() if len(wanted) else batch.i
    for place, valid in zip(wanted, ~blank.T[wanted], strict=True):
        total[:, place] = np.interp(band.freq_hz, band.freq_hz[valid], total[valid, place], np.nan, np.nan)
    return total


@dataclass
class Losses:
    """Counts the values of Q and U that the corrections cannot keep, so that the log can tell of them once."""

    valid: int = 0
    without_i: int = 0
    without_share: int = 0
    depolarised_hz: set[float] = field(default_factory=set)

    def add(self, batch: Batch, band: Band) -> None:
        """Those of a batch that `Calibration.attach` has given."""
        valid = np.isfinite(batch.q + batch.u + batch.sigma)
        self.valid += int(valid.sum())
        if batch.leakage is not None:
            self.without_i += int((valid & (batch.leaked_i is None or np.isnan(batch.leaked_i))).sum())
            self.without_share += int((valid & np.isnan(batch.leakage)).sum())
        if batch.ionosphere is not None:
            self.depolarised_hz |= set(band.freq_hz[(valid & np.isnan(batch.ionosphere)).any(1)].tolist())

    def report(self) -> None:
        for freq_hz in sorted(self.depolarised_hz):
            log.info("Dropped the channel at %.7g MHz: depolarised by the ionosphere, or flagged there.", freq_hz / 1e6)
        causes = {
            "Stokes I is blank, in all channels or at an end of the band": self.without_i,
            "leakage_q or leakage_u is blank, or does not reach": self.without_share,
        }
        for cause, count in causes.items():
            if count:
                log.warning(
                    "Warning: the leakage is unknown at %.3g%% of the data, where Q and U are dropped: %s.",
                    100 * count / self.valid,
                    cause,
                )


@dataclass(frozen=True)
class Calibration:
    """Where a method takes `places`, None stands for spectra that have no position."""

    leakage: tuple[Leakage, Leakage] | None = None  # into Q and into U
    ionosphere: Ionosphere | None = None
    earlier_rm_radm2: float = np.nan  # of the ionosphere, where another program has removed it and says what it was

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

    def removed_rm_radm2(self, band: Band) -> float:
        """The mean RM of the ionosphere that this run or an earlier program removes; NaN if none, or not known."""
        return mean_rm_radm2(self.ionosphere, band) if self.ionosphere else self.earlier_rm_radm2

    def known_leakage(self, band: Band) -> KnownLeakage:
        return KnownLeakage(-float(np.nan_to_num(self.removed_rm_radm2(band))))

    def details(self, band: Band, places: Places | None, count: int) -> dict[str, np.ndarray]:
        """What the tables say of it at `count` places, under the names of `polspectra.DETAILS`."""
        found = {"ionosphere": np.full(count, self.ionosphere.method.encode())} if self.ionosphere else {}
        if np.isfinite(removed := self.removed_rm_radm2(band)):
            found["ionosphere_rm"] = np.full(count, removed)
        if self.leakage:
            sizes = np.ma.masked_invalid(np.abs(self.shares(band, places, count)))
            found["leakage_removed"] = sizes.mean(0).filled(np.nan).astype(float)
        return found

    def noise_gain(self, band: Band) -> np.ndarray:
        """(channel): the factor by which removing the ionosphere raises the noise; NaN where it flags the channel."""
        return 1 / np.abs(self.ionosphere.theta(band)) if self.ionosphere else np.ones(len(band))

    def check(self, band: Band, places: Places | None, count: int, has_stokes_i: bool) -> None:
        """Raises `InputError` unless it suits these data."""
        if np.isnan(self.noise_gain(band)).all():
            raise InputError("ionosphere has a Theta of 0 or blank in every channel. Predict it again.")
        if self.leakage is None:
            return
        if not has_stokes_i:
            raise InputError("leakage_q and leakage_u are shares of Stokes I, but the data have none. Give Stokes I.")
        if np.isnan(self.shares(band, places, count)).all():
            raise InputError(
                "leakage_q or leakage_u is blank at the data, or does not overlap them. Give this field's."
            )

    def attach(self, batch: Batch, band: Band, places: Places | None, earlier: np.ndarray | None = None) -> Batch:
        """The batch with the values that its corrections need. `earlier` is each spectrum's `earlier_rm_radm2`."""
        if self.leakage:
            shares = self.shares(band, places, len(batch))
            # The leakage arises in the telescope, so whoever removed the ionosphere has turned it too.
            if (removed := np.nan_to_num(self.earlier_rm_radm2 if earlier is None else earlier)).any():
                shares = shares * np.exp(-2j * np.outer(band.lambda_sq_m2, removed)).astype(np.complex64)
            batch = replace(batch, leakage=shares, leaked_i=_bridged(batch, band))
        if self.ionosphere:
            theta = self.ionosphere.theta(band).astype(np.complex64)
            batch = replace(batch, ionosphere=np.broadcast_to(theta[:, None], batch.q.shape))
        return batch

    def apply(
        self, batch: Batch, band: Band, places: Places | None, losses: Losses, earlier: np.ndarray | None = None
    ) -> Batch:
        """The corrected batch, for a source whose band must follow from the corrected noise."""
        losses.add(attached := self.attach(batch, band, places, earlier), band)
        return calibrated(attached)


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
        if leakage and np.isnan(cubes.ionosphere_rm_radm2):
            log.warning(
                "Warning: the ionosphere is already removed, so the leakage must be that of the corrected cubes."
            )
        if np.isnan(cubes.ionosphere_rm_radm2) and not settings.sources and "I" in cubes.stacks:
            log_unknown_rm()
    return Calibration(leakage, ionosphere, cubes.ionosphere_rm_radm2 if cubes else np.nan)
