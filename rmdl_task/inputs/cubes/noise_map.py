"""The `noise_map` key: an image of how the noise varies over the field, or a cube with the rms of each voxel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..files import find_files
from .channels import read_channels, same_frequencies
from .disk_array import Index
from .image import Image
from .maps import on_grid
from .observation import Observation
from .opening import open_image
from .stack import Stack, flux_unit, gather_stack, image_stack

_MEDIAN_SAMPLE_VOXELS = 2**20


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """A noise image or cube. A cube's channels are in the order of the user's Q cube, and an image has just one."""

    stacks: tuple[Stack, ...]  # one; or those of Q and of U
    median: np.ndarray  # of each channel, in the unit of the Q file; NaN for a blank one

    @property
    def is_cube(self) -> bool:
        return len(self.median) > 1

    def relative(self, numbers: np.ndarray, ys: Index, xs: Index) -> np.ndarray:
        """Reads the noise over its median, as (channel or 1, y, x), for these channel `numbers`; NaN for blanks."""
        return self._relative(numbers, lambda stack: stack.read(ys, xs))

    def relative_at(self, numbers: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Reads the noise over its median at single pixels, as (channel or 1, pixel)."""
        return self._relative(numbers, lambda stack: stack.read_points(y, x)[..., None])[..., 0]

    def _relative(self, numbers: np.ndarray, read: Callable[[Stack], np.ndarray]) -> np.ndarray:
        channels = numbers if self.is_cube else np.zeros(1, int)
        values = np.mean([read(stack.select(channels)) for stack in self.stacks], axis=0)
        return np.where(values > 0, values / self.median[channels, None, None], np.float32(np.nan))


def _stokes_planes(image: Image, label: str) -> list[int]:
    labels = image.stokes_labels or []
    planes = [0] if len(labels) < 2 else [labels.index(stokes) for stokes in "QU" if stokes in labels]
    if not planes:
        raise InputError(f"{label} has the planes {', '.join(labels)}. Give the rms of Q or U.")
    return planes


def _cube_stack(sources: list[tuple[Image, int]], observation: Observation, label: str, freq_file: bool) -> Stack:
    to_user_order, q = np.argsort(observation.number), observation.stacks["Q"]
    header_hz = np.concatenate([read_channels(image, q.freq_hz[to_user_order]).freq_hz for image, _ in sources])
    # Where its header is silent, or freq_file overrules that of Q, it follows the channels of Q.
    listed_hz = q.freq_hz[to_user_order] if freq_file or np.isnan(header_hz).any() else None
    stack = gather_stack("rms", sources, label, listed_hz, "Stokes Q")
    stack = stack.select(np.argsort(stack.freq_hz))
    if not same_frequencies(q.freq_hz, stack.freq_hz):
        raise InputError(
            f"{label} has {len(stack.freq_hz)} channels from {stack.freq_hz[0] / 1e6:.7g} MHz, which are not the "
            f"{len(q.freq_hz)} from {q.freq_hz[0] / 1e6:.7g} MHz of Stokes Q. "
            "Give an rms for the same channels, or one image."
        )
    unit = flux_unit(sources[0][0])[0]
    if unit and observation.unit and unit != observation.unit:
        raise InputError(f"{label} is in {unit}, but Stokes Q in {observation.unit}. Put them in one unit.")
    factor = stack.factor / np.abs(q.factor) if unit and observation.unit else np.ones_like(stack.factor)
    return replace(stack, factor=factor).select(to_user_order)


def open_noise_map(pattern: str, observation: Observation, freq_file: bool, scratch: Path) -> NoiseMap:
    """Opens the noise map on the grid of `observation`, which must still have all its channels. Raises `InputError`."""
    label, grid = f"noise_map = {pattern}", observation.grid
    images = [open_image(path, scratch) for path in find_files(pattern, "noise_map")]
    stacks = []
    for plane in _stokes_planes(images[0], label):
        if len(images) == 1 and images[0].length(images[0].axes.spectral) == 1:
            stack = image_stack(images[0], plane)
        else:
            stack = _cube_stack([(image, plane) for image in images], observation, label, freq_file)
        by_array = {image.array: image for image in images}
        files = [on_grid(by_array[file.array], plane, "noise_map", grid, scratch, "bilinear") for file in stack.files]
        stacks.append(replace(stack, files=tuple(files)))
    step = 1 + int((np.prod(grid.shape) * len(stacks[0].file) / _MEDIAN_SAMPLE_VOXELS) ** 0.5)
    values = np.mean([stack.read(slice(None, None, step), slice(None, None, step)) for stack in stacks], axis=0)
    if not (values > 0).any() or (values < 0).mean() > 0.1:
        raise InputError(f"{label} is blank or partly negative. Give an image or a cube of the rms.")
    median = [np.median(plane[plane > 0]) if (plane > 0).any() else np.nan for plane in values]
    return NoiseMap(tuple(stacks), np.array(median, np.float32))
