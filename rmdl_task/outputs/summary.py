"""What a run found, for the end of the log and the top of the report."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from astropy.table import Table

from ..analysis.qu_fitting.table import QUFlag
from ..analysis.results import Timings
from ..faraday.band import Band
from ..faraday.flags import FLAG_DTYPE, MEANINGS, Flag

_NOTABLE_SHARE = 0.05  # a choice: a flag on more of the detections is warned of
_LOGGED_ROWS, _NAME_COLUMNS, _LINE_COLUMNS = 5, 14, 120
# A flag that has no advice here is warned of with its meaning.
_ADVICE = {
    Flag.FEW_CHANNELS: "Their resolution is coarser than the band's, and their RMs may be ambiguous.",
    Flag.LEAKAGE: "Leakage or a mirror image is there, or may be. Their RMs are in doubt within a resolution of RM 0.",
    Flag.FAINT_STOKES_I: "Stokes I is too faint there, so they have no polarised fraction.",
    Flag.STOKES_I_TEMPLATE: "Their Stokes I is no power law, so their fluxes are means over the band.",
    Flag.EDGE: "They lie near the edge of the image or a blank, so their background and noise are less certain.",
    Flag.BLENDED: "A neighbour or extended emission may be mixed in, so the RM may not be the source's own.",
    Flag.POOR_FIT: "The noise may be understated, or calibration errors large; their errors have been widened.",
    Flag.BEYOND_RANGE: "Their RMs are probably wrong: raise phi_max.",
    Flag.AMBIGUOUS_RM: "Raise the threshold, or narrow phi_max.",
    Flag.POOR_STOKES_I: "Their fractions are unreliable, and sidelobes may reach Q and U: check the Stokes I images.",
    Flag.OUTLIER: "The product outlier_freq names the channels. If one recurs, flag it in the input.",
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


@dataclass(frozen=True)
class Guide:
    """Where to start with a run's files. Their names include the prefix."""

    main_file: str
    holds: str  # what that file holds
    main_figure: str  # the PNG that shows it, if there is one
    publish: str  # which RM to publish, in sentences
    open_first: dict[str, str]  # a few files, and what each holds


@dataclass
class Summary:
    """What a run found. The sinks fill it in, and the counts are of pixels or of rows."""

    seconds: Timings
    facts: dict[str, str] = field(default_factory=dict)
    flags: Counter[Flag] = field(default_factory=Counter)  # of all spectra
    flagged: Counter[Flag] = field(default_factory=Counter)  # of the detections
    detected: int = 0
    with_flags: int = 0  # detections with any flag
    several: int = 0  # detections with several Faraday components
    pooled: int = 0  # pixels that have an RM only with their neighbours
    sources: int = 0  # rows of a table, less the repeats
    needs_moments: bool = False  # whether a map's emission is diffuse or blended
    brightest: list[list[str]] = field(default_factory=list)  # of a table: the titles, and a few rows, as text
    regions: Table | None = None  # the rows of apertures.fits
    structure: Table | None = None  # those of structure_function.fits
    problems: list[str] = field(default_factory=list)  # warnings about the results, as sentences
    logged: list[str] = field(default_factory=list)  # the warnings of the log
    # The rest is for the report alone.
    title: str = ""
    dropped: tuple = ()  # the number, the frequency in Hz and the reason of each dropped channel
    agreement: dict[str, str] = field(default_factory=dict)  # of U-Net and RMCLEAN
    figures: list[tuple[Path, str, bool]] = field(default_factory=list)  # as in `Gallery.entries`

    def count(self, flags: np.ndarray, detected: np.ndarray, components: np.ndarray) -> None:
        """Adds some spectra, from their flags, whether each was detected, and its number of components or NaN."""
        for counter, bits in ((self.flags, flags), (self.flagged, flags[detected])):
            bits = bits[bits != 0].astype(FLAG_DTYPE)
            counter.update({flag: np.count_nonzero(bits & flag.value) for flag in Flag})
        self.detected += int(np.count_nonzero(detected))
        self.with_flags += int(np.count_nonzero(flags[detected]))
        self.several += int(np.count_nonzero(components > 1))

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
        """Returns all that the user should know before quoting a value."""
        return [*self._flag_warnings(), *self.problems, *self.logged]

    def _flag_warnings(self) -> list[str]:
        """What to do about each flag that marks a good share of the detections."""
        if not self.detected:
            return ["Nothing was detected. Check the noise, the threshold, and that phi_max reaches the expected RMs."]
        notable = _NOTABLE_SHARE * self.detected
        common = [
            f"{count} of {self.detected} detections are flagged {flag.name}. {_ADVICE.get(flag, MEANINGS[flag])}"
            for flag, count in self.flagged.most_common()
            if count > notable
        ]
        if common or self.with_flags <= notable:
            return common
        names = ", ".join(str(flag.name) for flag, count in self.flagged.most_common() if count)
        return [f"{self.with_flags} of {self.detected} detections have one of the flags {names}. Cut on flags first."]

    def lines(self, guide: Guide, out_dir: Path) -> list[str]:
        """Returns the end of the log: where to start, what was found, and the warnings."""

        def entry(name: str, *lines: str) -> list[str]:
            return [f"{'' if number else f'  {name}':<{_NAME_COLUMNS}}{line}" for number, line in enumerate(lines)]

        def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

        drawn = f", drawn in {guide.main_figure}" * bool(guide.main_figure)
        table = [[text.replace("\u00b1", "+-") for text in row] for row in self.brightest[: 1 + _LOGGED_ROWS]]
        flagged = ", ".join(f"{flag.name} {count}" for flag, count in self.flags.items() if count) or "none"
        timing = ", ".join(f"{stage} {spent:.1f}" for stage, spent in self.seconds.items())
        rows = {**self.facts, "Flags": flagged, "Time, s": f"{timing} (summed over workers)", "Products": str(out_dir)}
        return [
            *entry("Result", f"{guide.main_file}: {guide.holds}{drawn}", *aligned(table)),
            *entry("Publish", *textwrap.wrap(guide.publish, _LINE_COLUMNS - _NAME_COLUMNS, break_on_hyphens=False)),
            *entry("Open first", *aligned(list(guide.open_first.items()))),
            *(line for name, text in rows.items() for line in entry(name, text)),
            *(line for text in self.warnings() for line in entry("Warning", text)),
        ]


def with_error(value: float, error: float) -> str:
    """Returns a value and its error as text, to two digits of the error; or "" if either is blank."""
    if not (np.isfinite(value) and 0 < error < np.inf):
        return ""
    digits = max(0, 1 - int(np.floor(np.log10(error))))
    return f"{value:.{digits}f} \u00b1 {error:.{digits}f}"


def flag_names(bits: int) -> str:
    """Returns the names of the flags that are set."""
    return ", ".join(str(flag.name) for flag in Flag(int(bits)))


def band_text(band: Band) -> str:
    low, high, reference = (hz / 1e6 for hz in (band.freq_hz[0], band.freq_hz[-1], band.reference_hz))
    return f"{len(band)} channels, {low:.6g} to {high:.6g} MHz, reference {reference:.6g} MHz"


def covariance_facts(bands: list[Band]) -> dict[str, str]:
    """Returns the summary's lines on correlated channels and on imaging artefacts, for the band that has the most."""
    covariance = max((band.covariance for band in bands), key=lambda found: (found.correlation, found.artefact))
    lags = ", ".join(f"{rho:.2f}" for rho in covariance.correlation)
    level = f"{covariance.artefact:.2g} times the noise of the band, at RM 0, with index {covariance.artefact_index:g}"
    facts = {"Channels": f"correlated by {lags} with the next ones" if lags else "independent"}
    return facts | {"Artefact": level if covariance.artefact else "none found"}
