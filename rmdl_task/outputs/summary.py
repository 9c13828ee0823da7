"""What a run found, for the end of the log and the top of the report."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from astropy.table import Table

from ..analysis.qu_fitting.table import QUFlag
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
    Flag.RIPPLE: "Their gains have errors across the band. Their errors allow for that, and faint components are lost.",
    Flag.RESIDUALS: "They have no counterpart in Stokes I, and are probably sidelobes or errors of the calibration.",
    Flag.UNCLEANED: "Their fluxes may be off by a factor of 2. Keep the imager's PSFs and residuals beside the images.",
}
_QU_ADVICE = {
    QUFlag.NOT_CONVERGED: "Their evidences are unreliable: try another seed, or fewer terms.",
    QUFlag.PRIOR_EDGE: "A prior cuts off a value: check phi_max and qufit_max_width, and quote it as a limit.",
    QUFlag.POOR_FIT: "No model fits, so the probabilities mean little: add models, or check the noise.",
    QUFlag.NO_STOKES_I: "They have no p0, and their widths are less certain.",
    QUFlag.FREE_INDEX: "They do not follow Stokes I, so p0 holds at the reference frequency only.",
}


@dataclass
class Summary:
    facts: dict[str, str]
    flags: Counter[Flag]
    seconds: Timings
    detected: int
    regions: Table | None = None  # the rows of apertures.fits
    structure: Table | None = None  # those of structure_function.fits
    problems: list[str] = field(default_factory=list)  # other warnings, as sentences

    def add_qufit(self, models: Sequence[str], parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Adds which of the `models` won, and QU-fitting's warnings, from parts of `qufit_model` and `qufit_flags`."""
        won, flags = np.zeros(1 + len(models), int), Counter[QUFlag]()
        for numbers, bits in parts:
            won += np.bincount(np.nan_to_num(numbers).astype(int).ravel(), minlength=len(won))
            flags.update({flag: np.count_nonzero(bits.astype(FLAG_DTYPE) & flag.value) for flag in QUFlag})
        winners = ", ".join(f"{name} {count}" for name, count in zip(models, won[1:], strict=True) if count)
        flagged = ", ".join(f"{flag.name} {count}" for flag, count in flags.items() if count)
        self.facts["QU-fits"] = f"likeliest: {winners or 'none'}; flags: {flagged or 'none'}"
        self.problems += [
            f"{count} of {won[1:].sum()} QU-fits are flagged {flag.name}. {_QU_ADVICE[flag]}"
            for flag, count in flags.items()
            if count > _NOTABLE_SHARE * won[1:].sum()
        ]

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
