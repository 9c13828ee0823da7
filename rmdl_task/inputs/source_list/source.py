"""Cubes with a source list as a source: a table of spectra that are extracted, in Jy, and corrected."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...analysis.batch import Batch
from ...errors import InputError
from ...faraday.band import MIN_CHANNELS, Band
from ...imaging.extraction.spectra import Extracted
from ...parset.options import Settings
from ..calibration import Calibration, open_calibration
from ..cubes.beams import jansky_per_beam
from ..cubes.field_noise import band_of, listed_noise
from ..cubes.noise_map import open_noise_map
from ..cubes.observation import Observation, choose_beam, open_observation
from ..cubes.smoothing import smooth_channels
from ..ionosphere import method_in_history
from ..shared_bands import share_bands
from ..spectrum import Spectrum
from ..tables import TableSource
from .extraction import Group, extract
from .listed import ListedSources, nearest_pixels, open_listed

log = logging.getLogger(__name__)
# Calls a function on each group, perhaps in workers, and yields each group with its result.
Mapper = Callable[[Callable[[Group], list[Extracted]], Sequence[Group]], Iterable[tuple[Group, list[Extracted]]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class ListSource(TableSource):
    listed: ListedSources


def _to_jansky(observation: Observation, stokes: str) -> np.ndarray:
    """(channel, 1): from the peak of a point source to its flux density. It is 1 for a unit that is not known."""
    factor = jansky_per_beam(observation.unit, observation.beams_of(stokes), observation.freq_hz, observation.grid)
    return factor.astype(np.float32)[:, None]


def _stated_noise(settings: Settings, whole: Observation, listed: ListedSources, scratch: Path) -> np.ndarray | None:
    """(channel, wanted source): the rms that `noise_file` or a noise cube gives, NaN where they flag a voxel."""
    observation, noise_map = listed.observation, None
    if settings.noise_map:
        noise_map = open_noise_map(settings.noise_map, whole, bool(settings.freq_file), scratch)
    if settings.noise_file:
        level = listed_noise(settings.noise_file, len(whole.number))
    elif noise_map and noise_map.is_cube:
        level = noise_map.median
    else:
        if noise_map:
            log.info("noise_map gives only a shape, which the sources' own rings make needless; it is not used.")
        return None
    sigma = (level[observation.number] * observation.noise_factor)[:, None]
    if noise_map:
        sigma = sigma * noise_map.relative_at(observation.number, *nearest_pixels(listed.pixel[listed.wanted]))
    return np.where(sigma > 0, sigma, np.nan).astype(np.float32)


def _with_noise_floor(batch: Batch, stated: np.ndarray) -> Batch:
    ratio = batch.sigma / stated
    if np.isfinite(ratio).any() and not 0.8 < (typical := np.nanmedian(ratio)) < 1.4:
        log.warning(
            "Warning: the rings' noise is %.3g times that of noise_file or noise_map; the larger is used.", typical
        )
    sigma = np.fmax(batch.sigma, stated) + 0 * stated
    return replace(batch, sigma=sigma, sigma_i=None if batch.sigma_i is None else np.fmax(batch.sigma_i, stated))


def _extracted(listed: ListedSources, mapper: Mapper) -> tuple[Batch, dict[str, np.ndarray]]:
    """The wanted rows in the cubes' unit; and for all rows, their flags and confusion."""
    rows, flags = np.flatnonzero(listed.wanted), listed.flags()
    values = np.empty((5, len(listed.observation.number), len(rows)), np.float32)
    confusion = np.full(len(flags), np.nan)
    log.info("Extracting %d sources.", len(rows))
    for group, found in mapper(extract, listed.groups()):
        for row, one in zip(group.rows, found, strict=True):
            parts = one.polarisation.real, one.polarisation.imag, one.sigma, one.total, one.sigma_i
            values[..., np.searchsorted(rows, row)] = parts
            flags[row], confusion[row] = flags[row] | one.flags, one.confusion
    batch = Batch(rows, *(values if "I" in listed.observation.stacks else values[:3]))
    return batch, {"extraction_flags": flags, "confusion": confusion}


def _in_jansky(batch: Batch, observation: Observation) -> Batch:
    stokes = {"q": "Q", "u": "U", "sigma": "Q"} | ({} if batch.i is None else {"i": "I", "sigma_i": "I"})
    return replace(batch, **{name: getattr(batch, name) * _to_jansky(observation, own) for name, own in stokes.items()})


def _from_icrs_north(batch: Batch, north_deg: np.ndarray) -> Batch:
    turned = (batch.q + 1j * batch.u) * np.exp(2j * np.radians(north_deg))
    return replace(batch, q=turned.real, u=turned.imag)


def _details(listed: ListedSources, calibration: Calibration, band: Band, north_deg: np.ndarray) -> dict:
    """What the tables say of how each row was made; one value, or one a row."""
    observation, wanted = listed.observation, listed.wanted
    major, minor, angle = np.asarray(observation.beam)
    removed = np.full(len(wanted), np.nan)
    removed[wanted] = calibration.typical_leakage(band, tuple(listed.pixel[wanted].T), int(wanted.sum()))
    return {
        **{"beam_maj": major, "beam_min": minor, "beam_pa": (angle + north_deg) % 180},
        "flux_type": "Gaussian fit - Peak",
        "aperture": listed.aperture.diameter_deg,
        "beamdist": observation.grid.centre.separation(listed.positions).deg,
        "ionosphere": method_in_history(observation.ionosphere_history),
        **calibration.details(removed),
    }


def _spectra(listed: ListedSources, batch: Batch, band: Band, details: dict) -> list[Spectrum]:
    count, places = len(listed.names), dict(zip(batch.row.tolist(), range(len(batch)), strict=True))
    columns = {name: np.broadcast_to(values, count).tolist() for name, values in details.items()}
    blank = Spectrum("", np.zeros(0), np.zeros(0), np.zeros((5, 0), np.float32))
    return [
        replace(
            Spectrum.in_batch(name, batch, places[row], band) if row in places else blank,
            name=name,
            details={key: values[row] for key, values in columns.items()},
        )
        for row, name in enumerate(listed.names)
    ]


def open_source_list(settings: Settings, scratch: Path, mapper: Mapper) -> ListSource:
    """Reads the spectrum of each row of `settings.sources`. Raises `InputError`."""
    whole = open_observation(settings, scratch)
    calibration = open_calibration(settings, scratch, whole)
    observation = choose_beam(whole)
    if settings.smooth_beam:  # or else each channel is measured with its own beam
        observation = smooth_channels(observation, settings, scratch)
    listed = open_listed(settings, observation, scratch)
    band, (x, y) = band_of(observation), listed.pixel[listed.wanted].T
    calibration.check(band, (x, y), len(x), "I" in observation.stacks)
    stated = _stated_noise(settings, whole, listed, scratch)

    batch, details = _extracted(listed, mapper)
    batch = _in_jansky(batch if stated is None else _with_noise_floor(batch, stated), observation)
    # The leakage is that of the cubes' own Q and U, so the angles are turned last.
    north_deg = observation.grid.north_deg(listed.positions)
    batch = _from_icrs_north(calibration.apply(batch, band, (x, y)), north_deg[listed.wanted])
    spectra = _spectra(listed, batch, band, details | _details(listed, calibration, band, north_deg))
    if max(map(len, spectra)) < MIN_CHANNELS:
        raise InputError(
            f"No position of sources = {settings.sources} has {MIN_CHANNELS} valid channels: the cubes are blank at "
            "each, or in its ring of 2 to 5 beams. If they are too small to hold a ring, set background = none and "
            "give noise_file."
        )
    unit = "Jy" if observation.unit else ""
    return ListSource(*share_bands(spectra), listed.positions, spectra=spectra, unit=unit, listed=listed)
