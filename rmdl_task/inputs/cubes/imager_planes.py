"""Each channel's PSF, residual and model: finding them, and checking that they belong to its restored image."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from ...imaging.beams import covariance_pixels2, holds, smooth
from ...imaging.blocks import Block
from ...imaging.dirty_beam import Convolver, gaussian_kernel
from ..files import find_files
from ..imager_files import imager_files
from .beams import read_beams
from .channels import read_channels
from .image import Image, Planes
from .observation import Observation
from .opening import open_image
from .sky import SkyGrid
from .stack import Stack

_CHECKED_CHANNELS = 12  # of a cube, at most. Whatever changes a file after imaging changes most of its channels
_CHECKED_BEAMS = 16  # to either side of the image's middle
# Of the residual's typical pixel. It allows for a restoring beam that is sampled or cut off in another way than ours.
_MOST_MISMATCH = 0.15
_GAIN_BEAMS = 4  # the side of the box in which the primary beam is read off a pair of residuals
_PEAK_TOLERANCE = 0.02  # a choice: imagers scale a PSF to a peak of 1


class UnusablePSF(Exception):
    """Raised where the imager's PSFs cannot be used. Its text gives the cause."""


@dataclass(frozen=True)
class _Plane:
    planes: Planes
    number: int
    factor: float = 1.0

    def read(self, block: Block) -> np.ndarray:
        return self.planes.read(slice(self.number, self.number + 1), *block)[0] * np.float32(self.factor)


@dataclass(frozen=True, eq=False)
class ImagerPlanes:
    """The imager's products for one channel of one Stokes parameter, in Jy/beam; the model is in Jy/pixel."""

    image: Stack
    beam: np.ndarray
    to_sky: np.ndarray  # (2, 2): from a step in pixels to degrees east and north
    psf: _Plane
    psf_shape: tuple[int, int]
    psf_beam: np.ndarray  # NaN if its file states none
    residual: _Plane | None
    model: _Plane | None
    primary_beam: _Plane | None
    flat_residual: _Plane | None

    def _gain(self, block: Block) -> np.ndarray | np.float32:
        """The factor by which the image was corrected for the primary beam."""
        if self.primary_beam:
            return 1 / self.primary_beam.read(block)
        if not (self.flat_residual and self.residual):
            return np.float32(1)
        side = 2 * int(_GAIN_BEAMS * self.beam[0] / abs(np.linalg.det(self.to_sky)) ** 0.5 / 2) + 1
        corrected, flat = self.residual.read(block), self.flat_residual.read(block)
        valid = np.isfinite(corrected + flat) & (corrected != 0)
        corrected, flat = (ndimage.uniform_filter(np.where(valid, abs(part), 0), side) for part in (corrected, flat))
        return corrected / flat

    def parts(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | np.float32]:
        """Reads the image, the residual and any model (y, x) without the primary-beam correction; and its factor."""
        with np.errstate(all="ignore"):
            gain = self._gain(block)
            image = self.image.read(*block)[0] / gain
            image[np.isinf(image)] = np.nan
            model = self.model.read(block) if self.model else None
            if self.residual:
                residual = self.residual.read(block) / (gain if self.flat_residual else np.float32(1))
            else:
                residual = image - self._restored(model)
            return image, residual + 0 * image, model, gain

    def _restored(self, model: np.ndarray | None) -> np.ndarray:
        assert model is not None
        whole = slice(0, model.shape[0]), slice(0, model.shape[1])
        return Convolver(gaussian_kernel(covariance_pixels2(self.beam, self.to_sky)))(model, whole)

    def read_psf(self, reach: int) -> np.ndarray:
        """Reads the PSF (y, x), up to `reach` pixels to either side of its middle."""
        psf = self.psf.read(_middle(self.psf_shape, reach))
        return np.where(np.isfinite(psf), psf, np.float32(0))

    def check(self, shape: tuple[int, int], beam_pixels: float) -> None:
        """Raises `UnusablePSF` unless the middle of the image is the sum of its restored model and its residual."""
        image, residual, model, _ = self.parts(_middle(shape, int(_CHECKED_BEAMS * beam_pixels)))
        if not (valid := np.isfinite(residual)).any():
            return
        if abs(self.read_psf(2).max() - 1) > _PEAK_TOLERANCE:
            raise UnusablePSF("a PSF does not have a peak of 1 in its middle")

        def size(values: np.ndarray, share: float = 0.5) -> float:
            return float(np.quantile(np.abs(values[valid]), share))

        if model is None:
            # CLEAN has put nothing in a part of any image.
            belongs = size(image - residual, 0.25) <= _MOST_MISMATCH * size(residual, 0.25)
        else:
            image_less_model, candidates = image - self._restored(model), [residual]
            if np.isfinite(self.psf_beam).all() and holds(self.beam, self.psf_beam):
                candidates.append(smooth(residual, self.psf_beam, self.beam, self.to_sky, True))
            belongs = any(
                size(image_less_model - candidate) <= _MOST_MISMATCH * size(candidate) + 0.01 * size(image)
                for candidate in candidates
            )
        if not belongs:
            raise UnusablePSF("an image is not the sum of its model and its residual, so it was changed after imaging")


def _middle(shape: tuple[int, int], reach: int) -> Block:
    return Block(*(slice(max(0, length // 2 - reach), min(length, length // 2 + reach + 1)) for length in shape))


def _stokes_plane(image: Image, stokes: str) -> int:
    labels = image.stokes_labels or []
    return labels.index(stokes) if stokes in labels else 0


def _listed_psf(listed: list[tuple[Image, int, float]], freq_hz: float, width_hz: float) -> tuple[Image, int]:
    image, number, psf_hz = min(listed, key=lambda entry: abs(entry[2] - freq_hz))
    if not abs(psf_hz - freq_hz) <= width_hz:
        raise UnusablePSF(f"no PSF is at {freq_hz / 1e6:.7g} MHz")
    return image, number


class _ImagerFiles:
    """Remembers what is known of each file, since a cube's channels all ask the same."""

    def __init__(self, scratch: Path) -> None:
        self.opened, self.beside = cache(partial(open_image, scratch=scratch)), cache(imager_files)
        self.beams = cache(lambda path, stokes: read_beams(self.opened(path), _stokes_plane(self.opened(path), stokes)))
        self._pixel_deg: dict[tuple, float] = {}

    def pixel_deg(self, image: Image) -> float:
        """The size of its pixels, or NaN without a sky WCS. Images with the same steps are taken to agree."""
        steps = tuple((image.axis_type(axis), image.step(axis)) for axis in (image.axes.x, image.axes.y))
        if steps not in self._pixel_deg:
            self._pixel_deg[steps] = grid.pixel_deg if (grid := SkyGrid.of(image)).on_sky else np.nan
        return self._pixel_deg[steps]


def _channel_planes(
    observation: Observation,
    stokes: str,
    channel: int,
    known: _ImagerFiles,
    listed: list[tuple[Image, int, float]],
    to_sky: np.ndarray,
) -> ImagerPlanes:
    stack, grid = observation.stacks[stokes].select(np.array([channel])), observation.grid
    path, number = stack.paths[stack.file[0]], int(stack.plane[0])
    files, opened, psf = known.beside(path), known.opened, None
    if listed:
        psf = _listed_psf(listed, stack.freq_hz[0], stack.width_hz[0])
        files = files if files.tells_cleaned_part else known.beside(path, psf[0].path.parent)
    elif files.psf:
        psf = opened(files.psf), number
    if psf is None or not files.tells_cleaned_part:
        raise UnusablePSF(f"{path.name} has no {'residual or model' if psf else 'PSF'} under its imager's names")
    if not abs(known.pixel_deg(psf[0]) / grid.pixel_deg - 1) <= 1e-3:
        raise UnusablePSF(f"{psf[0].path.name} has other pixels than the images")

    def plane_of(image: Image, number: int, factor: float = 1.0) -> _Plane:
        if number >= image.length(image.axes.spectral):
            raise UnusablePSF(f"{image.path.name} has fewer channels than {path.name}")
        return _Plane(Planes(image.array, image.axes, _stokes_plane(image, stokes)), number, factor)

    def beside(other: Path | None, factor: float = stack.factor[0]) -> _Plane | None:
        if other and opened(other).shape != grid.shape:
            raise UnusablePSF(f"{other.name} has another size than {path.name}")
        return plane_of(opened(other), number, factor) if other else None

    return ImagerPlanes(
        stack,
        observation.beams_of(stokes)[channel],
        to_sky,
        plane_of(*psf),
        psf[0].shape,
        known.beams(psf[0].path, stokes)[psf[1]],
        beside(files.residual),
        beside(files.model),
        beside(files.primary_beam, 1.0),
        beside(files.flat_residual),
    )


def find_imager_planes(observation: Observation, stokes: str, psf: str, scratch: Path) -> list[ImagerPlanes]:
    """Finds and checks each channel's products, for the key `psf`: `auto`, or files. Raises `UnusablePSF`."""
    if not observation.stacks[stokes].paths or observation.unit not in ("Jy/beam", ""):
        raise UnusablePSF("the images are not in Jy/beam")
    if observation.beam is None or not observation.grid.on_sky:
        raise UnusablePSF("the images have no beam or no sky WCS")
    known, to_sky, stack = _ImagerFiles(scratch), observation.grid.east_north_deg(), observation.stacks[stokes]
    listed = [
        (image, number, float(freq_hz))
        for image in (map(known.opened, find_files(psf, "psf")) if psf != "auto" else ())
        for number, freq_hz in enumerate(read_channels(image, None).freq_hz)
        if "MFS" not in image.path.name.split("-")
    ]
    planes = [
        _channel_planes(observation, stokes, channel, known, listed, to_sky) for channel in range(len(stack.file))
    ]
    for channels in (np.flatnonzero(stack.file == file) for file in np.unique(stack.file)):
        for channel in channels[:: 1 + len(channels) // _CHECKED_CHANNELS]:
            planes[channel].check(observation.grid.shape, observation.beam_pixels)
    return planes
