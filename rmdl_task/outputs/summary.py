"""What a run found, for the end of the log and the top of the report."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..analysis.batch import Timings
from ..analysis.learned_stages import Models
from ..analysis.resolve import search_of
from ..driver.folder import OutputFolder
from ..driver.plan import Plan
from ..faraday.band import Band
from ..faraday.flags import Flag
from ..networks.model_file import SHIPPED
from ..parset.options import Settings
from .maps import Maps

_NOTABLE_SHARE = 0.05
_ADVICE = {
    Flag.POOR_FIT: "The noise may be understated, or calibration errors large; their errors have been widened.",
    Flag.BEYOND_RANGE: "Their RMs are probably wrong: raise phi_max.",
    Flag.AMBIGUOUS_RM: "Raise the threshold, or narrow phi_max.",
    Flag.POOR_STOKES_I: "Their fractional polarisation is unreliable: check the Stokes I images.",
    Flag.CNN_UNTRAINED: "Their probability of being complex is not calibrated.",
    Flag.CLEAN_LIMIT: "Raise clean_cutoff or clean_max_iter.",
}


@dataclass
class Summary:
    settings: Settings  # as resolved
    models: list[Path]
    facts: dict[str, str]
    flags: dict[Flag, int]
    seconds: Timings
    detected: int

    def warnings(self) -> list[str]:
        """What to do about each flag that marks a good share of the detections."""
        if not self.detected:
            return ["Nothing was detected. Check the noise, the threshold, and that phi_max reaches the expected RMs."]
        common = [flag for flag in _ADVICE if self.flags[flag] > _NOTABLE_SHARE * self.detected]
        return [
            f"{self.flags[flag]} of {self.detected} detections are flagged {flag.name}. {_ADVICE[flag]}"
            for flag in common
        ]

    def lines(self) -> list[str]:
        flagged = ", ".join(f"{flag.name} {count}" for flag, count in self.flags.items() if count) or "none"
        timing = ", ".join(f"{stage} {spent:.1f}" for stage, spent in self.seconds.items())
        rows = {
            **self.facts,
            "Flags": flagged,
            "Time, s": f"{timing} (summed over workers)",
            "Products": self.settings.out_dir,
        }
        return [
            f"  {name:<12}{text}" for name, text in [*rows.items(), *(("Warning", text) for text in self.warnings())]
        ]


def model_notes(models: Models) -> list[str]:
    notes = [f"{stage} model: {'shipped' if path.parent == SHIPPED else path}" for stage, path in models.paths.items()]
    return notes + (
        ["classifier's spectral index: {:.3f} +- {:.3f}".format(*models.common_index)] if models.common_index else []
    )


def band_text(band: Band) -> str:
    low, high, reference = (hz / 1e6 for hz in (band.freq_hz[0], band.freq_hz[-1], band.reference_hz))
    return f"{len(band)} channels, {low:.6g} to {high:.6g} MHz, reference {reference:.6g} MHz"


def count_flags(flags: np.ndarray) -> Counter[Flag]:
    flags = flags[flags != 0].astype(np.int16)
    return Counter({flag: np.count_nonzero(flags & flag.value) for flag in Flag})


def summarise_images(plan: Plan, folder: OutputFolder, seconds: Timings) -> Summary:
    field, (phi_max, phi_step, threshold) = plan.field, search_of(plan.settings)
    maps, flags = Maps(folder.stage, folder.prefix), Counter[Flag]()
    detected = valid = 0
    for ys in maps.strips():
        snr = maps.read("snr", ys)
        detected += int(np.count_nonzero(snr >= threshold))
        valid += int(np.count_nonzero(np.isfinite(snr)))
        flags.update(count_flags(maps.read("flags", ys)))
    noise = maps.overview("noise", 500)
    low, typical, high = np.nanpercentile(noise, [1, 50, 99]) if np.isfinite(noise).any() else [np.nan] * 3
    facts = {
        "Band": f"{band_text(field.band)}; {len(field.observation.dropped)} dropped",
        "Resolution": f"{field.band.resolution_radm2:.3g} rad/m2; searched to +-{phi_max:g} in steps of {phi_step:g}",
        "Noise": f"{typical:.3g} {field.observation.unit} over the band ({low:.3g} to {high:.3g} across the field)",
        "Detected": f"{detected} of {valid} pixels at S/N {threshold:g} or more",
    }
    return Summary(
        plan.settings,
        list(plan.setup.models.paths.values()),
        facts,
        {flag: flags[flag] for flag in Flag},
        seconds,
        detected,
    )
