"""Checking settings against each other, and filling in those that follow from the band."""

from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..faraday.band import Band
from ..parset.options import Settings

MAX_DEPTHS = 200_001
MAX_SEARCH_RESOLUTIONS = 10_000
_IMAGE_ONLY = ("freq_file", "noise_file", "noise_map", "region", "mask", "plot_positions")


def check_inputs_named(settings: Settings) -> None:
    separate = [key for key in ("stokes_q", "stokes_u", "stokes_i") if getattr(settings, key)]
    given = separate[:1] + [key for key in ("cube", "spectra") if getattr(settings, key)]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are set. Give one kind of input.")
    if not given or (separate and not (settings.stokes_q and settings.stokes_u)):
        raise InputError(
            "Give both stokes_q and stokes_u, or cube, or spectra. rmdl_task --template prints a parset to start from."
        )
    for key in _IMAGE_ONLY if settings.spectra else ():
        if getattr(settings, key):
            raise InputError(f"{key} applies to images, but the input is text spectra. Leave it out.")


def model_folder(settings: Settings) -> Path:
    return Path(settings.model_dir or Path(settings.out_dir) / "models")


def for_band(settings: Settings, band: Band) -> Settings:
    resolution = band.resolution_radm2
    phi_max = settings.phi_max or float(f"{band.default_phi_max_radm2:.3g}")
    # The paper samples 45 cells a resolution. RM-Tools' 10 can shift a bright source's cleaned peak by several sigma,
    # so the step grows to that only where the range would make the finer one slow.
    step = min(max(resolution / 45, phi_max / 2000), resolution / 10, phi_max / 4)
    phi_step = settings.phi_step or float(f"{step:.2g}")
    if phi_max > MAX_SEARCH_RESOLUTIONS * resolution:
        raise InputError(
            f"phi_max = {phi_max:g} is over {MAX_SEARCH_RESOLUTIONS} times the resolution of {resolution:.3g} "
            "rad/m2. Lower it."
        )
    if 2 * phi_max / phi_step + 1 > MAX_DEPTHS:
        raise InputError(
            f"phi_max = {phi_max:g} and phi_step = {phi_step:g} give over {MAX_DEPTHS} depths. "
            "Raise phi_step, or lower phi_max."
        )
    coarsest = min(resolution, phi_max) / 2
    if phi_step > coarsest and ("synthesis" in settings.stages or settings.write_cubes):
        raise InputError(
            f"phi_step = {phi_step:g} would miss peaks, with a resolution of {resolution:.3g} rad/m2 and phi_max = "
            f"{phi_max:g}. "
            f"Set it under {coarsest:.3g}, or leave it out."
        )
    threshold = round(band.false_alarm_snr(phi_max), 3) if settings.threshold is None else settings.threshold
    return replace(settings, phi_max=phi_max, phi_step=phi_step, threshold=threshold)


def search_of(settings: Settings) -> tuple[float, float, float]:
    """phi_max, phi_step and threshold, once `for_band` has filled them in."""
    if settings.phi_max is None or settings.phi_step is None or settings.threshold is None:
        raise ValueError("the settings have not been resolved for a band")
    return settings.phi_max, settings.phi_step, settings.threshold
