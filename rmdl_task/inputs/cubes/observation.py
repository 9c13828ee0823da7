"""Stokes Q, U and I on one grid, in one band, unit and beam; or a refusal that says why they are not."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...faraday.band import MIN_CHANNELS
from ...imaging.beams import common_beam, covariance_pixels2, differs
from ...imaging.blocks import Block
from ...parset.options import Settings
from ..frequencies import check_frequencies
from ..ionosphere import correction_in_history, method_in_history
from ..text import read_list
from .beams import check_size, outsized
from .channels import read_channels, same_frequencies
from .disk_array import Index
from .fractions import stated_fraction, undo_fractions
from .image import Planes
from .observing import made_by_imager, observing_details
from .sky import SkyGrid
from .stack import Stack, flux_unit, gather_stack, written_unit
from .stokes import Sources, find_stokes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observation:
    """The cubes of Q, U and perhaps I on one grid, with channels that ascend in frequency."""

    stacks: dict[str, Stack]
    grid: SkyGrid
    unit: str
    target: str  # the OBJECT card
    number: np.ndarray  # each channel's place in the user's own order, from 0
    noise_factor: np.ndarray  # from the noise of the Q file to the noise of what `read` gives
    dropped: tuple[tuple[int, float, str], ...] = ()  # number, frequency in Hz, reason
    beam: np.ndarray | None = None  # (3), in degrees: the beam that all channels have, or can be smoothed to
    ionosphere_history: str = ""  # the card of Q or U, if any, that says that the ionosphere was removed
    ionosphere_rm_radm2: float = np.nan  # the RM that was then removed, if the files say
    details: dict[str, float | bytes] = field(default_factory=dict)  # any of `polspectra.DETAILS`
    edge_noise: Planes | None = None  # the factor by which smoothing leaves more noise beside blanks and edges
    whole_band_hz: float | None = None  # the frequency of Stokes I, if that is one image and not a cube
    from_imager: bool = False  # whether the files show that an interferometer's imager made them
    may_be_uncleaned: bool = False  # whether their faint emission may still be seen through the dirty beam
    receiver: np.ndarray | None = None  # see `Band`

    @property
    def freq_hz(self) -> np.ndarray:
        """The channels' centres."""
        return self.stacks["Q"].freq_hz

    @property
    def beam_pixels(self) -> float:
        """The beam's major FWHM, or a guess of 4 without a beam or a sky WCS."""
        return float(self.beam[0] / self.grid.pixel_deg) if self.beam is not None and self.grid.on_sky else 4.0

    @property
    def beam_covariance_pixels2(self) -> np.ndarray | None:
        """The beam's covariance (2, 2) along x and y, or None without a beam or a sky WCS."""
        if self.beam is None or not self.grid.on_sky:
            return None
        return covariance_pixels2(self.beam, self.grid.east_north_deg())

    def beams_of(self, stokes: str) -> np.ndarray:
        """Returns each channel's beam (channel, 3) in degrees, or the common one where it states none."""
        stated = self.stacks[stokes].beams
        return stated if self.beam is None else np.where(np.isnan(stated), self.beam, stated)

    def read(self, ys: Index, xs: Index) -> tuple[np.ndarray, np.ndarray]:
        """Reads Q and U as (channel, y, x). A voxel is flagged if either is NaN."""
        return self._flagged(self.stacks["Q"].read(ys, xs), self.stacks["U"].read(ys, xs))

    def read_points(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reads Q and U at single pixels, as (channel, *y.shape)."""
        return self._flagged(self.stacks["Q"].read_points(y, x), self.stacks["U"].read_points(y, x))

    def _flagged(self, q: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.stacks["Q"].is_integer or self.stacks["U"].is_integer:
            q[(q == 0) & (u == 0)] = np.nan
        return q, u

    def select(self, channels: np.ndarray) -> "Observation":
        """Keeps these channels, which are given as indices or a mask."""
        stacks = {stokes: stack.select(channels) for stokes, stack in self.stacks.items()}
        receiver = None if self.receiver is None else self.receiver[channels]
        return replace(
            self,
            stacks=stacks,
            number=self.number[channels],
            noise_factor=self.noise_factor[channels],
            receiver=receiver,
        )

    def scaled(self, factor: np.ndarray) -> "Observation":
        """Multiplies the values of each channel by its `factor` (channel)."""
        factor = factor.astype(np.float32)
        stacks = {stokes: replace(stack, factor=stack.factor * factor) for stokes, stack in self.stacks.items()}
        return replace(self, stacks=stacks, noise_factor=self.noise_factor * factor)

    def drop(self, bad: np.ndarray, reason: str) -> "Observation":
        """Drops the channels in the mask `bad`, and logs the `reason`. Raises `InputError` if too few are left."""
        lost = tuple(
            (int(number), float(hz), reason) for number, hz in zip(self.number[bad], self.freq_hz[bad], strict=True)
        )
        for number, hz, _ in lost:
            log.info("Dropped channel %d (%.7g MHz): %s.", number, hz / 1e6, reason)
        if (~bad).sum() < MIN_CHANNELS:
            raise InputError(
                f"Only {(~bad).sum()} valid channels are left, and at least {MIN_CHANNELS} are needed; "
                f"{bad.sum()} were dropped ({reason}). Check that the Q and U images are not blank or flagged."
            )
        return replace(self.select(~bad), dropped=self.dropped + lost)


def _one_grid_and_unit(sources: Sources) -> tuple[SkyGrid, str]:
    first = sources["Q"][0][0]
    grid, images = SkyGrid.of(first), [image for planes in sources.values() for image, _ in planes]
    checked = set()
    for image in images:
        # Channel images repeat the same sky cards thousands of times.
        other_axes = [str(axis) for axis in (image.axes.spectral, image.axes.stokes)]
        sky_keys = ("CTYPE", "CR", "CD", "CUNIT", "PC", "PV", "RADE", "EQUINOX", "EPOCH", "LONPOLE", "LATPOLE")
        cards = (
            image.shape,
            *(
                (key, image.header[key])
                for key in image.header
                if key.startswith(sky_keys) and key[-1] not in other_axes
            ),
        )
        if cards not in checked and not grid.matches(SkyGrid.of(image)):
            raise InputError(
                f"{image.path} is on another sky grid than {first.path}: their size or WCS differs. "
                "Image them on one grid, or regrid one onto the other if they share a frame."
            )
        checked.add(cards)
    # Units that are not understood are compared as they are written.
    if not (images := [image for image in images if stated_fraction(image) is None]):
        return grid, ""
    stated = {flux_unit(image)[0] or written_unit(image).lower(): image for image in images}
    # A missing BUNIT beside plain Jy/beam means the same; beside mJy/beam it could mean either.
    if len(stated) > 1 and not (set(stated) == {"", "Jy/beam"} and all(flux_unit(image)[1] == 1 for image in images)):
        described = " and ".join(
            f"{image.path} has BUNIT = {image.header.get('BUNIT', '')!r}" for image in stated.values()
        )
        raise InputError(f"The units cannot be converted into each other: {described}. Put them in one unit.")
    return grid, max(flux_unit(image)[0] for image in stated.values())


def _whole_band_hz(sources: Sources) -> float | None:
    """The frequency of Stokes I, if it is one plane that states one."""
    if len(sources.get("I", ())) != 1 or (image := sources["I"][0][0]).length(image.axes.spectral) > 1:
        return None
    freq_hz = float(read_channels(image, None).freq_hz[0])
    return freq_hz if np.isfinite(freq_hz) else None


def open_observation(settings: Settings, scratch: Path) -> Observation:
    """Opens the images of one band, and checks them against each other.

    Args:
        settings: The parset values of that band.
        scratch: A folder into which compressed and CASA images are unpacked.

    Raises:
        InputError: If the images differ in their grids, channels or units, or cannot be read.
    """
    sources = find_stokes(settings, scratch)
    grid, unit = _one_grid_and_unit(sources)
    listed_hz, list_label = None, f"freq_file = {settings.freq_file}"
    if settings.freq_file:
        listed_hz = read_list(Path(settings.freq_file), "freq_file", "Hz")
        check_frequencies(listed_hz, list_label)
    labels = {stokes: str(settings.cube or getattr(settings, f"stokes_{stokes.lower()}")) for stokes in sources}
    whole_band_hz = _whole_band_hz(sources)
    stacks = {
        stokes: gather_stack(stokes, planes, labels[stokes], listed_hz, list_label)
        for stokes, planes in sources.items()
        if stokes != "I" or whole_band_hz is None
    }
    if whole_band_hz is not None:
        q, total = stacks["Q"], gather_stack("I", sources["I"], labels["I"], None, list_label)
        if not q.freq_hz.min() <= whole_band_hz <= q.freq_hz.max():
            raise InputError(
                f"stokes_i = {labels['I']} is one image at {whole_band_hz / 1e6:.7g} MHz, which is outside the band of "
                "Q and U. Give an image of the same band, or a cube."
            )
        stacks["I"] = replace(total.select(np.zeros(len(q.file), int)), freq_hz=q.freq_hz, width_hz=q.width_hz)
    number = np.argsort(stacks["Q"].freq_hz)
    stacks = {stokes: stack.select(np.argsort(stack.freq_hz)) for stokes, stack in stacks.items()}

    def described(stokes: str) -> str:
        freq_hz = stacks[stokes].freq_hz
        return f"{labels[stokes]} has {len(freq_hz)} from {freq_hz[0] / 1e6:.7g} to {freq_hz[-1] / 1e6:.7g} MHz"

    for stokes, stack in stacks.items():
        if not same_frequencies(stacks["Q"].freq_hz, stack.freq_hz):
            raise InputError(
                f"The frequency channels differ: {described('Q')}, but {described(stokes)}. "
                "Image Q, U and I in the same channels."
            )
    if len(number) < MIN_CHANNELS:
        raise InputError(
            f"At least {MIN_CHANNELS} frequency channels are needed, but {described('Q')}. "
            "Give a cube, or a glob of channel images."
        )
    if np.ptp(stacks["Q"].freq_hz) < 1e-3 * stacks["Q"].freq_hz[0]:
        raise InputError(
            f"The channels span under 0.1% in frequency: {described('Q')}. "
            "If the header is wrong, list them in freq_file."
        )
    target = str(sources["Q"][0][0].header.get("OBJECT") or "")
    images = [image for stokes in "QU" for image, _ in sources[stokes]]
    removed = next((image.ionosphere_rm_radm2 for image in images if np.isfinite(image.ionosphere_rm_radm2)), np.nan)
    history_line = correction_in_history(line for image in images for line in image.header.get("HISTORY", ()))
    if np.isfinite(removed) and "spinifex" not in history_line:
        history_line = "spinifex has left its correction in them"
    details = observing_details(images[0].header) | {"ionosphere": method_in_history(history_line).encode()}
    stacks, holds_fluxes = undo_fractions(stacks, grid.shape, stated_fraction(sources["Q"][0][0]), settings, scratch)
    return Observation(
        stacks,
        grid,
        unit if holds_fluxes else "",
        target,
        number,
        np.abs(stacks["Q"].factor),
        ionosphere_history=history_line,
        ionosphere_rm_radm2=removed,
        details=details,
        whole_band_hz=whole_band_hz,
        from_imager=made_by_imager(images[0]),
    )


def choose_beam(observation: Observation) -> Observation:
    """Drops channels whose beam is missing or outsized, and finds the beam that the rest can share."""
    with_beams = [stokes for stokes, stack in observation.stacks.items() if np.isfinite(stack.beams).any()]
    for stokes in [stokes for stokes in with_beams if stokes != "I"]:
        observation = observation.drop(np.isnan(observation.stacks[stokes].beams).any(1), f"{stokes} has no beam")
        observation = observation.drop(
            outsized(observation.stacks[stokes].beams, observation.freq_hz),
            f"the beam of {stokes} is far larger than the rest",
        )
    stacks = dict(observation.stacks)
    if "I" in with_beams:
        total = stacks["I"]
        bad = np.isnan(total.beams).any(1) | outsized(total.beams, total.freq_hz)
        for number in observation.number[bad]:
            log.info("Dropped channel %d of Stokes I alone: its beam is missing or far larger than the rest.", number)
        stacks["I"] = replace(
            total, factor=np.where(bad, np.nan, total.factor), beams=np.where(bad[:, None], np.nan, total.beams)
        )
    if not with_beams:
        log.info("The images state no beam; all channels are taken to share one.")
        return observation
    beams = np.concatenate([stack.beams for stack in stacks.values()])
    check_size(beams[np.isfinite(beams).all(1)], observation.grid)
    beam = common_beam(beams[np.isfinite(beams).all(1)])
    if len(with_beams) < len(stacks) and differs(beams, beam).any():
        missing = ", ".join(set(stacks) - set(with_beams))
        raise InputError(
            f"The beam varies with channel, but Stokes {missing} states none. "
            "Give it its own beams, or smooth all images to one beam."
        )
    return replace(observation, stacks=stacks, beam=beam)


def region_box(settings: Settings, shape: tuple[int, int]) -> Block:
    """Returns the rows and columns of `region`, in an image of this (y, x) shape. Raises `InputError`."""
    x_min, y_min, x_max, y_max = settings.region or (0, 0, shape[1] - 1, shape[0] - 1)
    if x_max >= shape[1] or y_max >= shape[0]:
        raise InputError(
            f"region = {[x_min, y_min, x_max, y_max]} goes beyond the image, whose last pixel is x = "
            f"{shape[1] - 1}, y = {shape[0] - 1}."
        )
    return Block(slice(y_min, y_max + 1), slice(x_min, x_max + 1))
