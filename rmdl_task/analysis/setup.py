"""The settings of an analysis, resolved once for a band."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..faraday.band import Band, depth_axis_radm2
from ..faraday.terms.cross_hand import MIRROR_LIMIT
from ..faraday.terms.leakage import LEAKAGE_LIMIT
from ..parset.options import Settings
from ..parset.values import CUBES, SPECTRUM_STAGES, cube_names
from .qu_fitting.choices import QUChoices, choose

MAX_DEPTHS = 200_001
MAX_SEARCH_RESOLUTIONS = 10_000
CORRECTED_LEAKAGE_LIMIT = 0.003  # of Stokes I: what is left of 1% of leakage by a map that is good to 30%


@dataclass(frozen=True, eq=False)
class Setup:
    """The settings for one band, with every default filled in. It is small, and is sent to the workers."""

    band: Band
    stages: tuple[str, ...]  # those that see one spectrum at a time
    phi_max_radm2: float
    phi_step_radm2: float
    threshold: float  # the S/N of a detection
    leakage_window_radm2: float
    leakage_limit: float  # a share of Stokes I
    clean_cutoff_sigma: float
    clean_gain: float
    clean_max_iter: int
    presets: dict[str, str]  # by stage, as are the models
    cnn_spectral_index: float | str  # or "free"
    device: str
    cubes: tuple[str, ...]  # the names of the cubes to write
    qufit: QUChoices | None = None  # if that stage runs
    extras: tuple[str, ...] = ()  # slow products that only some sinks want
    models: dict[str, Path] = field(default_factory=dict)
    instrumental_rm_radm2: float = 0.0  # where leakage lies once the ionosphere is removed
    mirror_limit: float = MIRROR_LIMIT  # a share of the source
    band_edges_hz: tuple[float, ...] = ()
    batch_bytes: int = 500_000_000
    spectra_in_memory: int = 2**15  # how many a worker may hold at once
    redshift: float | None = None
    # If Stokes I is one image of the whole band: its relative error at the reference frequency, beside the noise.
    whole_band_err: float | None = None

    @property
    def depths_radm2(self) -> np.ndarray:
        """The evenly spaced Faraday depths (depth) of the cubes, symmetric about 0."""
        return depth_axis_radm2(self.phi_max_radm2, self.phi_step_radm2)

    @property
    def write_cubes(self) -> bool:
        """Whether any cube is to be written."""
        return bool(self.cubes)

    def writes_any(self, *parts: str) -> bool:
        """Whether a cube is wanted whose name holds one of these `parts`."""
        return any(part in name for name in self.cubes for part in parts)

    def wanted_cubes(self, cubes: dict[str, Any]) -> dict[str, Any]:
        """Keeps those of the `cubes`, by name, that are to be written."""
        return {name: cubes[name] for name in self.cubes if name in cubes}

    @property
    def secure_threshold(self) -> float:
        """The S/N threshold, raised to the default if it was set lower. It is for work that needs real sources."""
        return max(self.threshold, round(self.band.false_alarm_snr(self.phi_max_radm2), 3))


def _depth_range_radm2(settings: Settings, band: Band) -> tuple[float, float]:
    """Returns the checked `phi_max` and `phi_step`, or their defaults for this band."""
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
            f"{phi_max:g}. Set it under {coarsest:.3g}, or leave it out."
        )
    return phi_max, phi_step


def resolve(settings: Settings, band: Band) -> Setup:
    """Fills in the defaults that follow from the band.

    Args:
        settings: The run's parset values.
        band: The channels and their noise.

    Raises:
        InputError: If the settings do not suit the band, or each other.
    """
    phi_max, phi_step = _depth_range_radm2(settings, band)
    if settings.qufit_samples and "qufit" not in settings.stages:
        raise InputError("qufit_samples needs the qufit stage. Add qufit to stages, or leave the key out.")
    for name in settings.write_cubes if isinstance(settings.write_cubes, tuple) else ():
        if CUBES[name] not in settings.stages:
            raise InputError(f"write_cubes names {name}, which needs the {CUBES[name]} stage. Add that to stages.")
    return Setup(
        band=band,
        stages=tuple(stage for stage in settings.stages if stage in SPECTRUM_STAGES),
        phi_max_radm2=phi_max,
        phi_step_radm2=phi_step,
        threshold=round(band.false_alarm_snr(phi_max), 3) if settings.threshold is None else settings.threshold,
        leakage_window_radm2=settings.leakage_window,
        leakage_limit=LEAKAGE_LIMIT if settings.leakage_limit is None else settings.leakage_limit,
        clean_cutoff_sigma=settings.clean_cutoff,
        clean_gain=settings.clean_gain,
        clean_max_iter=settings.clean_max_iter,
        presets={"unet": settings.unet_preset, "cnn": settings.cnn_preset},
        cnn_spectral_index=settings.cnn_spectral_index,
        device=settings.device,
        cubes=cube_names(settings.write_cubes),
        qufit=choose(settings, band, phi_max) if "qufit" in settings.stages else None,
        band_edges_hz=settings.band_edges or (),
        redshift=settings.redshift,
    )
