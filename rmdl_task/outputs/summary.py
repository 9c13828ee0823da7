"""What a run found, for the end of the log and the top of the report."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from astropy.table import Table

from ..analysis.results import Timings
from ..faraday.band import Band
from ..faraday.flags import FLAG_DTYPE, Flag

_NOTABLE_SHARE = 0.05
_ADVICE = {
    Flag.POOR_FIT: "The noise may be understated, or calibration errors large; their errors have been widened.",
    Flag.BEYOND_RANGE: "Their RMs are probably wrong: raise phi_max.",
    Flag.AMBIGUOUS_RM: "Raise the threshold, or narrow phi_max.",
    Flag.POOR_STOKES_I: "Their fractions are unreliable, and sidelobes may reach Q and U: check the Stokes I images.",
    Flag.OUTLIER: "The map outlier_freq names the channels. If one recurs, flag it in the input.",
    Flag.UNPHYSICAL: "Check the units and beams of the images, and whether Q and U are fractions.",
    Flag.CNN_UNTRAINED: "Their probability of being complex is not calibrated.",
    Flag.CLEAN_LIMIT: "Raise clean_cutoff or clean_max_iter.",
}


@dataclass
class Summary:
    facts: dict[str, str]
    flags: Counter[Flag]
    seconds: Timings
    detected: int
    regions: Table | None = None  # the rows of apertures.fits
    problems: list[str] = field(default_factory=list)  # other warnings, as sentences

    def warnings(self) -> list[str]:
        """All that the user should know before quoting a value."""
        return [*self._flag_warnings(), *self.problems]

    def _flag_warnings(self) -> list[str]:
        """What to do about each flag that marks a good share of the detections."""
        if not self.detected:
            return ["Nothing was detected. Check the noise, the threshold, and that phi_max reaches the expected RMs."]
        common = [flag for flag in _ADVICE if self.flags[flag] > _NOTABLE_SHARE * self.detected]
        return [
            f"{self.flags[flag]} of {self.detected} detections are flagged {flag.name}. {_ADVICE[flag]}"
            for flag in common
        ]

    def lines(self, out_dir: Path) -> list[str]:
        """For the end of the log."""
        flagged = ", ".join(f"{flag.name} {count}" for flag, count in self.flags.items() if count) or "none"
        timing = ", ".join(f"{stage} {spent:.1f}" for stage, spent in self.seconds.items())
        rows = {
            **self.facts,
            "Flags": flagged,
            "Time, s": f"{timing} (summed over workers)",
            "Products": out_dir,
        }
        return [
            f"  {name:<12}{text}" for name, text in [*rows.items(), *(("Warning", text) for text in self.warnings())]
        ]


def band_text(band: Band) -> str:
    low, high, reference = (hz / 1e6 for hz in (band.freq_hz[0], band.freq_hz[-1], band.reference_hz))
    return f"{len(band)} channels, {low:.6g} to {high:.6g} MHz, reference {reference:.6g} MHz"


def covariance_facts(bands: list[Band]) -> dict[str, str]:
    """What the channels' noise shares, in the band where that is most."""
    covariance = max((band.covariance for band in bands), key=lambda found: (found.correlation, found.artefact))
    lags = ", ".join(f"{rho:.2f}" for rho in covariance.correlation)
    level = f"{covariance.artefact:.2g} times the noise of the band, at RM 0, with index {covariance.artefact_index:g}"
    facts = {"Channels": f"correlated by {lags} with the next ones" if lags else "independent"}
    return facts | {"Artefact": level if covariance.artefact else "none found"}


def count_flags(flags: np.ndarray) -> Counter[Flag]:
    flags = flags[flags != 0].astype(FLAG_DTYPE)
    return Counter({flag: np.count_nonzero(flags & flag.value) for flag in Flag})
