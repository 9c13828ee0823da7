"""The pixels on which the noise of a field is measured: an even lattice within each block of the image."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

MIN_SAMPLES = 30  # for an rms to 13%
_SAMPLE_VOXELS = 1_500_000  # about a second's work
_MAX_BLOCKS_A_SIDE = 32
_DIFFERENCE_BEAMS = 2  # so far apart, the noise of two pixels is independent


@contextmanager
def blanks_allowed() -> Iterator[None]:
    """Stops numpy from warning of NaNs and empty slices within the block."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@dataclass(frozen=True)
class Samples:
    """Q + iU at the sample pixels, as (channel, block row, block column, sample), with NaN for flags."""

    values: np.ndarray
    differences: np.ndarray  # second differences with the pixels two beams to either side, scaled to the same noise
    block_pixels: int
    y: np.ndarray  # (block row, block column, sample), as is x; -1 where a block ends early
    x: np.ndarray
    beams_a_block: float  # how many independent samples a block can hold

    @property
    def spectra(self) -> np.ndarray:
        """The values as (channel, sample)."""
        return self.values.reshape(len(self.values), -1)

    @property
    def differenced_spectra(self) -> np.ndarray:
        """The differences as (channel, sample)."""
        return self.differences.reshape(len(self.values), -1)

    def spread(self, count: int) -> np.ndarray:
        """Returns the indices into `spectra` of up to `count` samples, spread across the field."""
        return np.unique(np.linspace(0, self.y.size - 1, count).astype(int))

    def pixels(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pixels y and x (sample) of the samples with these indices into `spectra`."""
        return self.y.ravel()[places].clip(0), self.x.ravel()[places].clip(0)


@dataclass(frozen=True)
class SampleGrid:
    """The rows and columns of an image at whose crossings the noise is sampled."""

    rows: np.ndarray  # (block, sample), as are the columns; -1 where a block ends early
    columns: np.ndarray
    block_pixels: int
    neighbours: np.ndarray  # (2, block, sample): the columns two beams to either side; -1 if one is off the image
    beams_a_block: float

    @classmethod
    def of(cls, shape: tuple[int, int], channels: int, beam_pixels: float) -> "SampleGrid":
        """Divides an image into blocks, and lays out the samples in each.

        Args:
            shape: The image's (y, x).
            channels: The number of channels. With more of them, fewer pixels are sampled.
            beam_pixels: The beam's FWHM.
        """
        pixels = _SAMPLE_VOXELS / channels
        block = max(24, 8 * beam_pixels, max(shape) / _MAX_BLOCKS_A_SIDE, (np.prod(shape) * 25 / pixels) ** 0.5)
        block = 2 * int(np.ceil(block / 2))
        counts = [-(-length // block) for length in shape]
        samples_per_block = max(25, pixels / np.prod(counts))
        rows_per_block = min(int(samples_per_block**0.5), block, shape[0])
        lines = []
        for length, count, wanted in zip(
            shape, counts, (rows_per_block, min(int(samples_per_block / rows_per_block), block, shape[1])), strict=True
        ):
            line = np.full((count, wanted), -1)
            for number, start in enumerate(range(0, length, block)):
                size = min(block, length - start)
                taken = min(size, wanted)
                line[number, :taken] = start + ((np.arange(taken) + 0.5) * size / taken).astype(int)
            lines.append(line)
        (rows, columns), lag = lines, int(np.ceil(_DIFFERENCE_BEAMS * beam_pixels))
        flanked = (columns >= lag) & (columns + lag < shape[1])
        beams = min(block, shape[0]) * min(block, shape[1]) / max(1, beam_pixels) ** 2
        return cls(rows, columns, block, np.where(flanked, [columns - lag, columns + lag], -1), beams)

    @property
    def to_read(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and the columns with their neighbours.

        They are read at once, since most time goes in reaching a row.
        """
        return self.rows.ravel(), np.ravel([self.columns, *self.neighbours]).clip(0)

    def samples(self, q: np.ndarray, u: np.ndarray, relative_noise: np.ndarray) -> Samples:
        """Sorts the pixels that were read into blocks.

        Args:
            q, u: (channel, row, column): Stokes Q and U at `to_read`.
            relative_noise: Any known pattern of the noise, by which they are divided. It broadcasts against them.
        """

        def in_blocks(values: np.ndarray) -> np.ndarray:
            values = values.reshape(-1, *self.rows.shape, *self.columns.shape).swapaxes(2, 3)
            return values.reshape(len(values), len(self.rows), len(self.columns), -1)

        on_image = (self.rows.reshape(-1, 1) >= 0) & (np.ravel([self.columns, *self.neighbours]) >= 0)
        scale = 1 / np.where(on_image & (relative_noise > 0), relative_noise, np.float32(np.nan))
        y, x = (in_blocks(pixels)[0] for pixels in np.meshgrid(self.rows.ravel(), self.columns.ravel(), indexing="ij"))
        values, differences = np.empty((2, len(q), *y.shape), np.complex64)
        # One channel at a time, since fresh memory for the whole sample costs more than the arithmetic.
        for channel, (channel_q, channel_u, channel_scale) in enumerate(
            zip(q, u, np.broadcast_to(scale, q.shape), strict=True)
        ):
            middle, left, right = map(in_blocks, np.split((channel_q + 1j * channel_u) * channel_scale, 3, -1))
            values[channel], differences[channel] = middle, (left - 2 * middle + right) * np.float32(6**-0.5)
        return Samples(values, differences, self.block_pixels, y, x, self.beams_a_block)
