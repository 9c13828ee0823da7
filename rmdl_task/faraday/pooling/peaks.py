"""The sweep through Faraday depth that finds each rung's significant peaks in a block of cells."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from ..band import FWHM_PER_SIGMA
from .cells import Cells
from .rungs import LADDER, MIDDLE, NARROW, WIDE, BlockNoise, Rung, power_threshold

DEPTHS_AT_ONCE = 30  # enough for fast matrix products, and few enough for a block's cubes to stay in the cache
_KEPT_SHARE = 0.15  # of the power of a cell's highest peak; most of what lies under it is sidelobes
# The fourth root of the main lobe's power is a parabola, to 0.002 resolutions in its top at 3 samples a resolution.
_LOBE_ROOT = 0.25
# Where the widest kernel shows a signal, the next needs no more than this to place it: noise passes it in 1%.
GUIDED_SNR = 3.0
Block = tuple[slice, slice]


@dataclass(frozen=True)
class Peaks:
    """Arrays have an entry a peak. Powers are in units of the noise's variance, so that noise has a mean of 2."""

    cell: np.ndarray  # in the flattened block
    rung: np.ndarray
    depth: np.ndarray  # in resolutions
    power: np.ndarray
    curvature: np.ndarray  # minus half the second derivative by depth of ln(power - 2)
    offset: np.ndarray  # of the centroid of the signal in the kernel, in units of the kernel's sigma
    inner_power: np.ndarray  # at that depth, in the next smaller kernel
    local_power: np.ndarray  # at that depth, in the smallest kernels: how well the cell itself supports it
    plain_power: np.ndarray  # the mean over `Rung.intensity_beams`, without coherent smoothing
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


class _Slab:
    """Some depths of a block, as cubes (depth, y, x)."""

    def __init__(self, cells: Cells, noise: BlockNoise, depths: np.ndarray) -> None:
        self.noise, self.depths = noise, depths
        spectra, self.sensitivity = cells.faraday_spectra(depths)
        smoothed = noise.lattice.smoothed
        wider = smoothed(spectra if noise.clear.all() else spectra * noise.clear, MIDDLE)
        self.spectra = {0: spectra, NARROW: smoothed(spectra, NARROW), MIDDLE: wider}
        self._powers: dict[Rung, np.ndarray] = {}

    def power(self, rung: Rung) -> np.ndarray:
        if rung not in self._powers:
            if rung.power_beams:
                found = self.noise.mean(self.power(Rung(rung.coherent_beams, 0)), rung.power_beams)
            else:
                parts = self.spectra[rung.coherent_beams]
                found = np.einsum("i...,i...->...", parts, parts)
                found *= self.noise.precision[rung.coherent_beams]
            self._powers[rung] = found
        return self._powers[rung]

    def _offset(self, rung: Rung, at: np.ndarray) -> np.ndarray:
        """Under a Gaussian kernel, the centroid is its variance times the slope of the log of the mean."""
        power, lattice, slopes = self.power(rung), self.noise.lattice, []
        flat, columns = power.ravel(), power.shape[2]
        places = np.divmod(at % power[0].size, columns)
        for place, length, stride, cells in zip(places, power.shape[1:], (columns, 1), lattice.beam_cells, strict=True):
            ahead, behind = (place < length - 1) * 1, (place > 0) * 1
            rise = (flat[at + stride * ahead] - flat[at - stride * behind]) / np.maximum(ahead + behind, 1)
            slopes.append(rise * cells * rung.kernel_sq**0.5 / FWHM_PER_SIGMA)
        return np.hypot(*slopes) / (flat[at] - 2)

    def peaks(self, number: int, at: np.ndarray) -> Peaks:
        """Those among these flat places of the cubes that are higher than the depths to either side."""
        rung, plane = LADDER[number], self.noise.count.size
        flat = self.power(rung).ravel()
        at = at[(flat[at] > flat[at - plane]) & (flat[at] >= flat[at + plane])]
        around = at + plane * np.arange(-1, 2)[:, None]
        excess = flat[around] - 2
        left, top, right = (excess / excess[1]).clip(0.02) ** _LOBE_ROOT
        bend = (2 * top - left - right).clip(1e-4)
        shift, step = 0.5 * (right - left) / bend, float(self.depths[1] - self.depths[0])
        lagrange = np.stack([shift * (shift - 1) / 2, 1 - shift**2, shift * (shift + 1) / 2])

        def at_top(cube: np.ndarray) -> np.ndarray:
            return (cube.ravel()[around] * lagrange).sum(0)

        def power_at_top(coherent_beams: float, power_beams: float) -> np.ndarray:
            cube = self.power(Rung(coherent_beams, power_beams)).ravel()
            return np.maximum((cube[around] ** 0.5 * lagrange).sum(0) ** 2, 0.5 * cube[at])

        narrow, middle = power_at_top(NARROW, 0), power_at_top(MIDDLE, 0)
        wider = (middle > narrow) & (rung.kernel_sq > NARROW**2)
        real, imag = (
            np.where(wider, *(at_top(self.spectra[beams][part]) for beams in (MIDDLE, NARROW))) for part in (0, 1)
        )
        inner = {WIDE: MIDDLE, MIDDLE: 0 if rung.coherent_beams else NARROW, 0: 0}[rung.power_beams]
        found = (
            self.depths[at // plane] + step * shift,
            power_at_top(rung.coherent_beams, rung.power_beams),
            bend / (2 * _LOBE_ROOT * step**2),
            self._offset(rung, at),
            power_at_top(rung.coherent_beams, inner),
            (narrow + power_at_top(NARROW, MIDDLE)) / 2 + power_at_top(0, NARROW),
            power_at_top(0, rung.intensity_beams),
            self.sensitivity.ravel()[at],
            np.arctan2(imag, real),
            np.where(wider, middle, narrow),
        )
        return Peaks(
            (at % plane).astype(np.int32),
            np.full(len(at), number, np.int32),
            *(part.astype(np.float32) for part in found),
        )


@dataclass(frozen=True, eq=False)
class Sweep:
    cells: Cells
    noise: BlockNoise
    depths: np.ndarray
    thresholds: np.ndarray  # (rung): as equivalent S/Ns
    wanted: np.ndarray  # (y, x): the cells whose peaks are sought

    @cached_property
    def samples(self) -> np.ndarray:
        """(rung, 2, y, x): see `BlockNoise.samples`."""
        return np.stack([self.noise.samples(rung.coherent_beams, rung.power_beams) for rung in LADDER])

    def _floor(self, number: int, snr: float) -> np.ndarray:
        return np.where(self.wanted, power_threshold(snr, self.samples[number, 1]), np.float32(np.inf))

    def run(self) -> tuple[Peaks, dict[Rung, np.ndarray]]:
        """The peaks; and each cell's highest power at any depth, on the rungs and without smoothing."""
        floors = [self._floor(number, snr) for number, snr in enumerate(self.thresholds)]
        guided = {n: self._floor(n, GUIDED_SNR) for n, rung in enumerate(LADDER) if rung.power_beams == MIDDLE}
        highest = {rung: np.zeros_like(self.noise.count) for rung in (*LADDER, Rung(0, 0))}
        parts = []
        for start in range(0, len(self.depths) - 2, DEPTHS_AT_ONCE):
            slab = _Slab(self.cells, self.noise, self.depths[start : start + DEPTHS_AT_ONCE + 2])
            here = {rung: slab.power(rung)[1:-1].max(0) for rung in highest}
            for rung, top in highest.items():
                np.maximum(top, here[rung], out=top)
            wide = [(rung, floor) for rung, floor in zip(LADDER, floors, strict=True) if rung.power_beams == WIDE]
            lit = np.logical_or(*(slab.power(rung) > floor for rung, floor in wide))
            lit = lit[:-2] | lit[1:-1] | lit[2:]
            for number, (rung, floor) in enumerate(zip(LADDER, floors, strict=True)):
                least, power = (
                    np.maximum(guided.get(number, floor), _KEPT_SHARE * highest[rung]),
                    slab.power(rung)[1:-1],
                )
                if (here[rung] > least).any():
                    over = (power > least) & (lit | (power > floor)) if number in guided else power > least
                    if len(at := np.flatnonzero(over)):
                        parts.append(slab.peaks(number, at + floor.size))
        peaks = Peaks.join(parts)
        tops = np.stack([highest[rung].ravel() for rung in LADDER])
        # Between two samples a peak is up to a sixth higher, so this drops all that an earlier top would have.
        return peaks.take(peaks.power > 1.25 * _KEPT_SHARE * tops[peaks.rung, peaks.cell]), highest
