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
from ..calibration import Losses, open_calibration
from ..cubes.field_noise import band_of, listed_noise
from ..cubes.noise_map import open_noise_map
from ..cubes.observation import Observation, choose_beam
from ..cubes.restoring import restore_channels
from ..cubes.smoothing import smooth_channels
from ..cubes.whole_band import whole_band_error, with_spectral_index
from ..polspectra import DETAILS
from ..shared_bands import sample_of, share_bands
from ..spectrum import Spectrum
from ..spectrum_file import SpectrumFile
from ..tables import TableSource
from .calibrators import with_field_solution
from .extraction import Group, as_batch, extract, in_jansky
from .listed import ListedSources, nearest_pixels, open_listed

log = logging.getLogger(__name__)
_POSITIONS_AT_ONCE = 2**15
_MEASURED_DETAILS = ("confusion", "neighbours", "unlisted_neighbours", "area_ratio")  # of `Extracted`
# Calls a function on each group, perhaps in workers, and yields each group with its result.
Mapper = Callable[[Callable[[Group], list[Extracted]], Sequence[Group]], Iterable[tuple[Group, list[Extracted]]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class ListSource(TableSource):
    """The table of spectra that were extracted from cubes at listed positions."""

    listed: ListedSources  # on the first band
    channels: Band  # all the channels that any row can have
    whole_band_err: float | None = None  # see `Setup`


def _stated_noise(
    settings: Settings, all_channels: Observation, listed: ListedSources, scratch: Path
) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function from rows to the rms (channel, row) that `noise_file` or a noise cube gives, with NaN for flags."""
    observation, noise_map = listed.observation, None
    if settings.noise_map:
        noise_map = open_noise_map(settings.noise_map, all_channels, bool(settings.freq_file), scratch)
    if settings.noise_file:
        level = listed_noise(settings.noise_file, len(all_channels.number))
    elif noise_map and noise_map.is_cube:
        level = noise_map.median
    else:
        if noise_map:
            log.info("noise_map gives only a shape, which the sources' own rings make needless; it is not used.")
        return None

    def at(rows: np.ndarray) -> np.ndarray:
        sigma = (level[observation.number] * observation.noise_factor)[:, None]
        if noise_map:
            sigma = sigma * noise_map.relative_at(observation.number, *nearest_pixels(listed.pixel[rows]))
        return np.where(sigma > 0, sigma, np.nan).astype(np.float32)

    return at


def _with_noise_floor(batch: Batch, stated: np.ndarray) -> Batch:
    """Raises the rms of a batch to at least `stated` (channel, row), and flags where that is NaN."""
    sigma = np.fmax(batch.sigma, stated) + 0 * stated
    return replace(batch, sigma=sigma, sigma_i=None if batch.sigma_i is None else np.fmax(batch.sigma_i, stated))


def _warn_of_other_noise(ratios: list[float]) -> None:
    if ratios and not 0.8 < (typical := np.median(ratios)) < 1.4:
        log.warning(
            "Warning: the rings' noise is %.3g times that of noise_file or noise_map; the larger is used.", typical
        )


def _from_icrs_north(batch: Batch, north_deg: np.ndarray) -> Batch:
    """Rotates Q + iU so that angles count from ICRS north, and not from the north of the cubes' frame."""
    turned = (batch.q + 1j * batch.u) * np.exp(2j * np.radians(north_deg))
    return replace(batch, q=turned.real, u=turned.imag)


def _details(listed: ListedSources, north_deg: np.ndarray, corrections: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the tables say of how each row was made. `corrections` are `Calibration.details` for any one place."""
    observation, count = listed.observation, len(listed.names)
    major, minor, angle = np.asarray(observation.beam)
    shared = observation.details | {name: values[0] for name, values in corrections.items()}
    shared |= {"beam_maj": major, "beam_min": minor, "aperture": listed.aperture.diameter_deg}
    details = {name: np.broadcast_to(value, count) for name, value in shared.items()} | {
        "beam_pa": (angle + north_deg) % 180,
        "beamdist": observation.grid.centre.separation(listed.positions).deg,
        "extraction_flags": listed.flags(),
        # These are filled in as the rows are extracted.
        "flux_type": np.full(count, b"Gaussian fit - Peak"),
        **{
            name: np.full(count, DETAILS[name][0])
            for name in (*_MEASURED_DETAILS, *{"leakage_removed", "leakage_err"} & set(corrections))
        },
    }
    return {name: details[name] for name in DETAILS if name in details}


def extract_list(
    settings: Settings, all_channels: Observation, scratch: Path, mapper: Mapper, shared_beam: np.ndarray | None = None
) -> ListSource:
    """Reads each row of `settings.sources` from the cubes of one band. Raises `InputError`.

    `shared_beam` is the resolution at which they are measured if they are to be joined with other bands.
    """
    calibration = open_calibration(settings, scratch, all_channels)
    observation = choose_beam(all_channels)
    if settings.smooth_beam:
        observation = smooth_channels(observation, settings, scratch)
    else:  # each channel is measured with its own beam
        observation = restore_channels(observation, settings, scratch, for_points=True)
    observation = with_spectral_index(observation, settings, scratch)
    at_shared_beam = observation if shared_beam is None else replace(observation, beam=shared_beam)
    listed = open_listed(settings, at_shared_beam, scratch)
    band, stated_noise = band_of(observation), _stated_noise(settings, all_channels, listed, scratch)
    x, y = listed.pixel[sample_of(np.flatnonzero(listed.wanted), band)].T
    calibration.check(band, (x, y), len(x), "I" in observation.stacks)
    calibration = with_field_solution(calibration, observation, settings)
    chunks = (slice(start, start + _POSITIONS_AT_ONCE) for start in range(0, len(listed.names), _POSITIONS_AT_ONCE))
    north_deg = np.concatenate([observation.grid.north_deg(listed.positions[chunk]) for chunk in chunks])
    details = _details(listed, north_deg, calibration.details(band, (x[:1], y[:1]), 1))

    spectra, losses, noise_ratios = SpectrumFile(scratch, listed.names), Losses(), []
    log.info("Extracting %d sources.", listed.wanted.sum())
    for group, extracted in mapper(extract, listed.groups()):
        batch, rows, places = as_batch(group, extracted), group.rows, tuple(group.pixel.T)
        if stated_noise:
            stated = stated_noise(rows) * np.array([source.noise_gain for source in extracted], np.float32)
            if np.isfinite(ratio := batch.sigma / stated).any():
                noise_ratios.append(float(np.nanmedian(ratio)))
            batch = _with_noise_floor(batch, stated)
        batch = calibration.apply(in_jansky(batch, observation), band, places, losses)
        # The leakage is that of the cubes' own Q and U, so the angles are turned last.
        batch = _from_icrs_north(batch, north_deg[rows])
        spectra.put(rows, (Spectrum.in_batch("", batch, place, band) for place in range(len(rows))))
        details["extraction_flags"][rows] |= [source.flags for source in extracted]
        for name in _MEASURED_DETAILS:
            details[name][rows] = [getattr(source, name) for source in extracted]
        details["flux_type"][rows[details["area_ratio"][rows] > 1]] = b"Integrated"
        for name, values in calibration.details(band, places, len(rows)).items():
            if name in ("leakage_removed", "leakage_err"):
                details[name][rows] = values
    _warn_of_other_noise(noise_ratios)
    losses.report()
    if not spectra.usable.any():
        raise InputError(
            f"No position of sources = {settings.sources} has {MIN_CHANNELS} valid channels: the cubes are blank at "
            "each, or in its ring of 2 to 4 beams. If they are too small to hold a ring, set background = none and "
            "give noise_file."
        )
    unit = "Jy" if observation.unit else ""
    position_deg = np.stack([listed.positions.ra.deg, listed.positions.dec.deg])
    error, bands = whole_band_error(observation, settings, band.reference_hz), share_bands(spectra, details)
    return ListSource(
        spectra,
        position_deg,
        details,
        *bands,
        unit,
        calibration.solved_fields,
        listed=listed,
        channels=band,
        whole_band_err=error,
    )
