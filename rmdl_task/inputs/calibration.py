"""The leakage and the ionosphere that the settings name, and a field's own solution, for any source."""

import logging
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from pathlib import Path

import numpy as np

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated, mirror_noise_gain
from ..errors import InputError
from ..faraday.band import Band
from ..faraday.terms.leakage import LEAKAGE_LIMIT
from ..imaging.field_calibration.solution import LeakagePattern, Mirror
from ..parset.options import Settings
from .cubes.observation import Observation
from .field_calibration import SolvedField
from .ionosphere import Ionosphere, log_unknown_rm, mean_rm_radm2, open_ionosphere
from .leakage import Leakage, LeakageMap, Places, open_leakage
from .source import KnownLeakage

log = logging.getLogger(__name__)
_MODULUS_PER_PART = 1.5  # about the rms of a complex leakage's modulus, over that of its part in Q or U


def _bridged(batch: Batch, band: Band, beyond_ends: bool) -> np.ndarray | None:
    """Stokes I, interpolated linearly across blank channels that have Q and U and lie between valid ones."""
    # Only its leaked share is used, so that is good enough to keep those channels. With `beyond_ends`, the last valid
    # value serves out to the ends of the band, and a spectrum without any Stokes I has 0.
    if batch.i is None:
        return None
    blank = np.isnan(batch.i)
    with_gaps = np.flatnonzero((blank & np.isfinite(batch.q + batch.u)).any(0) & ~blank.all(0))
    total = batch.i.copy() if len(with_gaps) else batch.i
    outside = None if beyond_ends else np.nan
    for place, valid in zip(with_gaps, ~blank.T[with_gaps], strict=True):
        total[:, place] = np.interp(band.freq_hz, band.freq_hz[valid], total[valid, place], outside, outside)
    return np.nan_to_num(total) if beyond_ends and blank.any() else total


@dataclass
class Losses:
    """Counts the values of Q and U that the corrections cannot keep, so that the log can tell of them once."""

    valid: int = 0
    without_i: int = 0
    without_share: int = 0
    depolarised_hz: set[float] = dataclass_field(default_factory=set)

    def add(self, batch: Batch, band: Band) -> None:
        """Counts the losses in a batch that has been through `Calibration.attach`."""
        valid = np.isfinite(batch.q + batch.u + batch.sigma)
        self.valid += int(valid.sum())
        if batch.leakage is not None:
            self.without_i += int((valid & (batch.leaked_i is None or np.isnan(batch.leaked_i))).sum())
            self.without_share += int((valid & np.isnan(batch.leakage)).sum())
        if batch.ionosphere is not None:
            self.depolarised_hz |= set(band.freq_hz[(valid & np.isnan(batch.ionosphere)).any(1)].tolist())

    def report(self) -> None:
        """Logs the dropped channels, and warns of the share of the data that was dropped."""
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
    """The instrumental and ionospheric corrections of one band.

    Where a method takes `places`, those are the spectra's positions, and None stands for spectra that have none.
    """

    leakage: tuple[Leakage, Leakage] | None = None  # into Q and into U
    ionosphere: Ionosphere | None = None
    earlier_rm_radm2: float = np.nan  # of the ionosphere, where another program has removed it and says what it was
    field: SolvedField | None = None  # it has a leakage only if none is given

    def __bool__(self) -> bool:
        return bool(self.leakage or self.ionosphere or (self.field and self.field.corrects))

    @property
    def solved_fields(self) -> tuple[SolvedField, ...]:
        """The field's own solution, if it has one."""
        return (self.field,) if self.field else ()

    @property
    def _pattern(self) -> LeakagePattern | None:
        return self.field.solution.leakage if self.field else None

    @property
    def _mirror(self) -> Mirror | None:
        return self.field.solution.mirror if self.field else None

    def shares(self, band: Band, places: Places | None, count: int) -> np.ndarray:
        """Returns the complex share of Stokes I in Q + iU at `count` places, as (channel or 1, place)."""
        if self.field and self._pattern and places is not None:
            return self._pattern.at(band.freq_hz, self.field.position(places))
        if self.leakage is None:
            return np.zeros((1, count), np.complex64)
        if places is None and (maps := [part for part in self.leakage if isinstance(part, LeakageMap)]):
            raise InputError(f"{maps[0].label} is a map, but the spectra have no positions. Give those, or a number.")
        into_q, into_u = (
            part.at(band.freq_hz, (np.zeros(count),) * 2 if places is None else places) for part in self.leakage
        )
        return into_q + np.complex64(1j) * into_u

    def removed_rm_radm2(self, band: Band) -> float:
        """Returns the mean ionospheric RM that this run or an earlier program removes; NaN if none, or not known."""
        return mean_rm_radm2(self.ionosphere, band) if self.ionosphere else self.earlier_rm_radm2

    def known_leakage(self, band: Band) -> KnownLeakage:
        """Returns where the leakage lies in Faraday depth after the corrections, and how much may be left."""
        rm_radm2, pattern = -float(np.nan_to_num(self.removed_rm_radm2(band))), self._pattern
        # Real polarisation raises `most_deviation`, so it is capped where it would put `leakage_limit` back to its
        # default.
        leftover_share = min(_MODULUS_PER_PART * pattern.most_deviation, LEAKAGE_LIMIT / 2) if pattern else 0.0
        return KnownLeakage(rm_radm2, leftover_share, bool(self.leakage or pattern))

    def details(self, band: Band, places: Places | None, count: int) -> dict[str, np.ndarray]:
        """Describes the corrections at `count` places, as arrays (place) under the names of `polspectra.DETAILS`.

        Without `places`, those that depend on the position are left out.
        """
        details = {"ionosphere": np.full(count, self.ionosphere.method.encode())} if self.ionosphere else {}
        if np.isfinite(removed := self.removed_rm_radm2(band)):
            details["ionosphere_rm"] = np.full(count, removed)
        if self.field:
            mirror = np.abs(self._mirror.at(band.freq_hz)).mean() if self._mirror else 0
            details["cross_hand_removed"] = np.full(count, mirror, float)
        if self.field and self._pattern and places is not None:
            details["leakage"] = np.full(count, self.known_leakage(band).share)
            details["leakage_err"] = self._pattern.error(self.field.position(places)).astype(float)
        uniform = self.leakage and not any(isinstance(part, LeakageMap) for part in self.leakage)
        if uniform or (places is not None and (self.leakage or self._pattern)):
            sizes = np.ma.masked_invalid(np.abs(self.shares(band, places, count)))
            details["leakage_removed"] = sizes.mean(0).filled(np.nan).astype(float)
        return details

    def noise_gain(self, band: Band) -> np.ndarray:
        """Returns the factor (channel) by which the corrections raise the noise; NaN where they flag the channel."""
        gain = 1 / np.abs(self.ionosphere.theta(band)) if self.ionosphere else np.ones(len(band))
        return gain * mirror_noise_gain(self._mirror.at(band.freq_hz)) if self._mirror else gain

    def check(self, band: Band, places: Places | None, count: int, has_stokes_i: bool) -> None:
        """Raises `InputError` unless the corrections can be applied to data on this band, at these `count` places."""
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
        """Adds to a batch the values that its corrections need, without applying them.

        `earlier` (spectrum) is the ionospheric RM that another program has removed, in rad/m2, if it differs between
        spectra.
        """
        # These arise in the telescope, so whoever removed the ionosphere has turned them too.
        removed = np.nan_to_num(self.earlier_rm_radm2 if earlier is None else earlier)
        derotation = np.exp(-2j * np.outer(band.lambda_sq_m2, removed)).astype(np.complex64) if removed.any() else None
        if self.leakage or (self._pattern and batch.i is not None):
            shares = self.shares(band, places, len(batch))
            # A correction that nobody asked for must not cost any data.
            leaked_i = _bridged(batch, band, beyond_ends=not self.leakage)
            batch = replace(batch, leakage=shares if derotation is None else shares * derotation, leaked_i=leaked_i)
        if self.field and self._pattern and places is not None:
            batch = replace(batch, leakage_err=self._pattern.error(self.field.position(places)))
        if self._mirror:
            mirror = self._mirror.at(band.freq_hz)[:, None]
            batch = replace(
                batch, mirror=np.broadcast_to(mirror if derotation is None else mirror * derotation**2, batch.q.shape)
            )
        if self.ionosphere:
            theta = self.ionosphere.theta(band).astype(np.complex64)
            batch = replace(batch, ionosphere=np.broadcast_to(theta[:, None], batch.q.shape))
        return batch

    def apply(
        self, batch: Batch, band: Band, places: Places | None, losses: Losses, earlier: np.ndarray | None = None
    ) -> Batch:
        """Corrects a batch at once, and counts its `losses`.

        It is for a source whose band follows from the corrected noise.
        """
        losses.add(attached := self.attach(batch, band, places, earlier), band)
        return calibrated(attached)

    def without_given_leakage(
        self, batch: Batch, band: Band, places: Places, earlier: np.ndarray | None = None
    ) -> Batch:
        """Removes only the leakage that the settings name, and leaves the ionosphere in the batch."""
        return calibrated(replace(self, ionosphere=None, field=None).attach(batch, band, places, earlier))


NO_CALIBRATION = Calibration()


def open_calibration(settings: Settings, scratch: Path, cubes: Observation | None = None) -> Calibration:
    """Opens the leakage and the ionosphere that the settings name. Raises `InputError`.

    `cubes` must still have all their channels. Compressed maps are unpacked into `scratch`.
    """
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
    if cubes and (history_line := cubes.ionosphere_history):
        if ionosphere:
            raise InputError(
                f"The history of the cubes says that they are already corrected for the ionosphere: {history_line!r}. "
                "Leave ionosphere out, or give the cubes as they were before."
            )
        if leakage and np.isnan(cubes.ionosphere_rm_radm2):
            log.warning(
                "Warning: the ionosphere is already removed, so the leakage must be that of the corrected cubes."
            )
        if np.isnan(cubes.ionosphere_rm_radm2) and not settings.sources and "I" in cubes.stacks:
            log_unknown_rm()
    return Calibration(leakage, ionosphere, cubes.ionosphere_rm_radm2 if cubes else np.nan)
