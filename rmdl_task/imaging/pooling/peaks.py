"""The sweep through Faraday depth that finds each scale's significant peaks in a block of cells."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...faraday.band import FWHM_PER_SIGMA
from .cells import Cells
from .scales import MIDDLE, NARROW, SCALES, WIDE, BlockNoise, Scale, broadcast_map, power_threshold

DEPTHS_AT_ONCE = 30  # enough for fast matrix products, and few enough for a block's cubes to stay in the cache
_KEPT_SHARE = 0.15  # of the power of a cell's highest peak; most of what lies under it is sidelobes
# The fourth root of the main lobe's power is a parabola, to 0.002 resolutions in its top at 3 samples a resolution.
_LOBE_ROOT = 0.25
# Where the widest kernel detects a signal, the next smaller needs only this S/N to locate it. Noise passes it in 1% of
# cells.
GUIDED_SNR = 3.0


@dataclass(frozen=True)
class Peaks:
    """Arrays have an entry a peak. Powers are in units of the noise's variance, so that noise has a mean of 2."""

    cell: np.ndarray  # in the flattened block
    scale: np.ndarray  # its place in `SCALES`
    depth: np.ndarray  # in resolutions
    power: np.ndarray
    curvature: np.ndarray  # minus half the second derivative by depth of ln(power - 2)
    offset: np.ndarray  # of the centroid of the signal in the kernel, in units of the kernel's sigma
    inner_power: np.ndarray  # at that depth, in the next smaller kernel
    local_power: np.ndarray  # at that depth, in the smallest kernels: how well the cell itself supports it
    plain_power: np.ndarray  # the mean over `Scale.intensity_beams`, without coherent smoothing
    # At that depth, the means over the two kernels of power: without coherent smoothing, and after the narrow one.
    middle_power: np.ndarray
    smoothed_middle_power: np.ndarray
    wide_power: np.ndarray
    smoothed_wide_power: np.ndarray
    sensitivity: np.ndarray  # at that depth, as `Cells.faraday_spectra` gives it
    phase: np.ndarray  # of P at lambda0^2
    phase_power: np.ndarray  # of the smoothed spectrum that gave the phase

    def take(self, which: np.ndarray) -> "Peaks":
        return Peaks(*(getattr(self, field.name)[which] for field in fields(self)))

    @classmethod
    def join(cls, parts: list["Peaks"]) -> "Peaks":
        none = [np.zeros(0, np.int32)] * 2 + [np.zeros(0, np.float32)] * (len(fields(cls)) - 2)
        return cls(
            *(
                np.concatenate([empty, *(getattr(part, field.name) for part in parts)])
                for field, empty in zip(fields(cls), none, strict=True)
            )
        )


def _picked(values: Tensor, places: np.ndarray) -> np.ndarray:
    """`values[places]`. From a GPU, only those are copied."""
    if values.is_cuda:
        return values[torch.from_numpy(places).to(values.device)].cpu().numpy()
    return values.numpy()[places]


class _DepthRange:
    """Some depths of a block, as cubes (y, x, depth) on the device of the cells' spectra."""

    def __init__(self, noise: BlockNoise, depths: np.ndarray, spectra: Tensor, sensitivity: Tensor) -> None:
        self.noise, self.depths, self.sensitivity = noise, depths, sensitivity
        smoothed = noise.lattice.smoothed_cubes
        wider = smoothed(spectra if noise.clear.all() else spectra * broadcast_map(noise.clear, spectra), MIDDLE)
        self.spectra = {0: spectra, NARROW: smoothed(spectra, NARROW), MIDDLE: wider}
        self._powers: dict[Scale, Tensor] = {}

    def power(self, scale: Scale) -> Tensor:
        if scale not in self._powers:
            if scale.power_beams:
                power = self.noise.mean_cube(self.power(Scale(scale.coherent_beams, 0)), scale.power_beams)
            else:
                real, imag = self.spectra[scale.coherent_beams]
                power = (real * real).addcmul_(imag, imag)
                power *= broadcast_map(self.noise.precision[scale.coherent_beams], power)
            self._powers[scale] = power
        return self._powers[scale]

    def over(self, scale: Scale, limit: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """(cell, depth): where the power of these cells is above the map `limit`."""
        return _picked(self.power(scale).flatten(0, 1), cells) > limit.ravel()[cells, None]

    def _offset(self, scale: Scale, at: np.ndarray) -> np.ndarray:
        """Under a Gaussian kernel, the centroid is its variance times the slope of the log of the mean."""
        power, lattice, slopes = self.power(scale), self.noise.lattice, []
        flat, (*lengths, depths) = power.ravel(), power.shape
        places, strides = np.divmod(at // depths, lengths[1]), (lengths[1] * depths, depths)
        for place, length, stride, cells in zip(places, lengths, strides, lattice.beam_cells, strict=True):
            ahead, behind = (place < length - 1) * 1, (place > 0) * 1
            after, before = _picked(flat, at + stride * np.stack([ahead, -behind]))
            rise = (after - before) / np.maximum(ahead + behind, 1)
            slopes.append(rise * cells * scale.kernel_sq**0.5 / FWHM_PER_SIGMA)
        return np.hypot(*slopes) / (_picked(flat, at) - 2)

    def peaks(self, number: int, at: np.ndarray) -> Peaks:
        """Those among these flat places of the cubes that are higher than the depths to either side."""
        scale = SCALES[number]
        power = _picked(self.power(scale).ravel(), around := at + np.arange(-1, 2)[:, None])
        is_peak = (power[1] > power[0]) & (power[1] >= power[2])
        at, around, excess = at[is_peak], around[:, is_peak], power[:, is_peak] - 2
        cell, sample = np.divmod(at, len(self.depths))
        left, top, right = (excess / excess[1]).clip(0.02) ** _LOBE_ROOT
        bend = (2 * top - left - right).clip(1e-4)
        shift, step = 0.5 * (right - left) / bend, float(self.depths[1] - self.depths[0])
        lagrange = np.stack([shift * (shift - 1) / 2, 1 - shift**2, shift * (shift + 1) / 2])

        def at_top(cube: Tensor) -> np.ndarray:
            return (_picked(cube.ravel(), around) * lagrange).sum(0)

        def power_at_top(coherent_beams: float, power_beams: float) -> np.ndarray:
            samples = _picked(self.power(Scale(coherent_beams, power_beams)).ravel(), around)
            return np.maximum((samples.clip(0) ** 0.5 * lagrange).sum(0) ** 2, 0.5 * samples[1])

        narrow, middle = power_at_top(NARROW, 0), power_at_top(MIDDLE, 0)
        wider = (middle > narrow) & (scale.kernel_sq > NARROW**2)
        real, imag = (
            np.where(wider, *(at_top(self.spectra[beams][part]) for beams in (MIDDLE, NARROW))) for part in (0, 1)
        )
        inner = {WIDE: MIDDLE, MIDDLE: 0 if scale.coherent_beams else NARROW, 0: 0}[scale.power_beams]
        columns = (
            self.depths[sample] + step * shift,
            power_at_top(scale.coherent_beams, scale.power_beams),
            bend / (2 * _LOBE_ROOT * step**2),
            self._offset(scale, at),
            power_at_top(scale.coherent_beams, inner),
            (narrow + power_at_top(NARROW, MIDDLE)) / 2 + power_at_top(0, NARROW),
            power_at_top(0, scale.intensity_beams),
            *(power_at_top(coherent, beams) for beams in (MIDDLE, WIDE) for coherent in (0, NARROW)),
            _picked(self.sensitivity.ravel(), at),
            np.arctan2(imag, real),
            np.where(wider, middle, narrow),
        )
        return Peaks(
            cell.astype(np.int32),
            np.full(len(at), number, np.int32),
            *(part.astype(np.float32) for part in columns),
        )


@dataclass(frozen=True, eq=False)
class Sweep:
    """The search of one block of cells through all depths, on every scale."""

    cells: Cells
    noise: BlockNoise
    depths: np.ndarray  # evenly spaced, from half a step below 0; minus each is searched too
    thresholds: np.ndarray  # (scale): as equivalent S/Ns
    wanted: np.ndarray  # (y, x): the cells whose peaks are sought

    @cached_property
    def samples(self) -> np.ndarray:
        """(scale, 2, y, x): see `BlockNoise.samples`."""
        return np.stack([self.noise.samples(scale.coherent_beams, scale.power_beams) for scale in SCALES])

    def _least_power(self, number: int, snr: float) -> np.ndarray:
        return np.where(self.wanted, power_threshold(snr, self.samples[number, 1]), np.float32(np.inf))

    @cached_property
    def _power_thresholds(self) -> dict[Scale, np.ndarray]:
        """The powers from which each scale is significant."""
        return {scale: self._least_power(number, self.thresholds[number]) for number, scale in enumerate(SCALES)}

    @cached_property
    def _guided_power_thresholds(self) -> dict[Scale, np.ndarray]:
        return {
            scale: self._least_power(number, GUIDED_SNR)
            for number, scale in enumerate(SCALES)
            if scale.power_beams == MIDDLE
        }

    def _search(
        self, depth_range: _DepthRange, range_highest: dict[Scale, np.ndarray], highest: dict[Scale, np.ndarray]
    ) -> Iterator[Peaks]:
        """Yields each scale's peaks in this range, given each cell's highest power in it and in all ranges so far."""
        limits, widest = self._power_thresholds, [scale for scale in SCALES if scale.power_beams == WIDE]
        guided_cells = np.any([range_highest[scale] > limits[scale] for scale in widest], 0)
        for number, scale in enumerate(SCALES):
            least_power = np.where(guided_cells, self._guided_power_thresholds.get(scale, limits[scale]), limits[scale])
            least_power = np.maximum(least_power, _KEPT_SHARE * highest[scale])
            if not len(cells := np.flatnonzero(range_highest[scale] > least_power)):
                continue
            over = depth_range.over(scale, least_power, cells)[:, 1:-1]
            if scale in self._guided_power_thresholds:
                detected = np.any([depth_range.over(wide, limits[wide], cells) for wide in widest], 0)
                over &= (
                    depth_range.over(scale, limits[scale], cells)[:, 1:-1]
                    | detected[:, :-2]
                    | detected[:, 1:-1]
                    | detected[:, 2:]
                )
            row, sample = np.nonzero(over)
            yield depth_range.peaks(number, cells[row] * len(depth_range.depths) + sample + 1)

    def run(self) -> tuple[Peaks, dict[Scale, np.ndarray]]:
        """The peaks; and each cell's highest power at any depth, on the scales and without smoothing."""
        highest = {scale: np.zeros_like(self.noise.count) for scale in (*SCALES, Scale(0, 0))}
        parts: list[Peaks] = []
        for start in range(0, len(self.depths) - 2, DEPTHS_AT_ONCE):
            for spectra in self.cells.faraday_spectra(self.depths[start : start + DEPTHS_AT_ONCE + 2]):
                depth_range = _DepthRange(self.noise, *spectra)
                tops = torch.stack([depth_range.power(scale).amax(-1) for scale in highest]).cpu().numpy()
                range_highest = dict(zip(highest, tops, strict=True))
                for scale, top in highest.items():
                    np.maximum(top, range_highest[scale], out=top)
                parts += self._search(depth_range, range_highest, highest)
        peaks = Peaks.join(parts)
        tops = np.stack([highest[scale].ravel() for scale in SCALES])
        # Between two samples a peak is up to a sixth higher, so this drops all that an earlier top would have.
        return peaks.take(peaks.power > 1.25 * _KEPT_SHARE * tops[peaks.scale, peaks.cell]), highest
