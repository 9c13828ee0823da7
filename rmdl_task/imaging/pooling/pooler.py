"""Pooling a block of cells: which peak, on which scale, each cell takes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from ...faraday.band import Band
from ...faraday.fitting.thin_fit import AMBIGUOUS_CHI2
from ...faraday.flags import Flag
from ...faraday.response import Response
from ...faraday.synthesis import RMSynthesis
from ...faraday.terms.leakage import at_zero
from ..blocks import Block
from ..doubts import LEAST_FRACTION
from .cells import Cells, CellSums
from .lattice import Lattice
from .peak_values import measure_peaks
from .peaks import DEPTHS_AT_ONCE, GUIDED_SNR, Peaks, Sweep
from .scales import MIDDLE, NARROW, SCALES, WIDE, BlockNoise

# The planes that `Pooler.measure` gives, as `measure_peaks` defines them. The flags come last.
CELL_VALUES = ["depth", "depth_err", "angle", "angle_err", "pol_int", "pol_int_err", "frac_pol", "frac_pol_err"]
CELL_VALUES += ["snr", "scale_number", "offset", "flags"]
SAME_DEPTH = 0.5  # resolutions
_BEYOND_RANGE = 16.0  # resolutions that are searched too, so that a source there does not pass its sidelobes for one
_STEPS_PER_RESOLUTION = 3  # a peak between two samples loses an eighth of its power, which interpolation restores
_WING_BEAMS = 0.75  # beyond the last bright pixel of a point source, which falls from S/N 7 to under 1 within it
# Inside a straight edge the centroid is under 0.8 sigma off, and 1.5 sigma at one sigma outside it, at any brightness.
_MOST_OFFSET, _MOST_WEAK_OFFSET = 0.9, 0.6  # noise moves the centroid of a weak peak by the difference
_LEAST_INNER_SHARE = 0.35  # of a scale's signal that its next smaller kernel must hold, so that gaps are not bridged
_RESIDUAL_BEAMS = 3.0  # within this, the Stokes I of a far brighter source is no counterpart, but its wings or errors
_OVER_SIDELOBE_SIGMA = 3.0
_WEAK_RATE = 1e-3  # at which noise gives a weak peak within a resolution of a known depth


def _best_of(group: np.ndarray, score: np.ndarray) -> np.ndarray:
    """For each entry, the place of the one in its group that has the highest score."""
    order = np.lexsort((-score, group))
    first = np.r_[True, np.diff(group[order]) != 0][: len(group)]
    best = np.empty(len(group), int)
    best[order] = order[first][first.cumsum() - 1]
    return best


@dataclass(frozen=True, eq=False)
class Pooler:
    """The settings with which a field is pooled."""

    band: Band
    lattice: Lattice
    phi_max_radm2: float
    threshold: float  # the S/N that a scale must reach
    leakage_limit: float = 0.0  # as a share of Stokes I
    leakage_window_radm2: float = 0.0
    instrumental_rm_radm2: float = 0.0
    device: str = "cpu"  # of torch, on which the cubes of Faraday depth are made and smoothed

    @property
    def response(self) -> Response:
        plain = Response.of(self.band, torch.device("cpu"))
        return replace(plain, instrumental_depth=self.instrumental_rm_radm2 / self.band.resolution_radm2)

    @property
    def max_depth(self) -> float:
        return self.phi_max_radm2 / self.band.resolution_radm2

    @cached_property
    def depths(self) -> np.ndarray:
        """The depths that are searched, in resolutions. Their negatives are searched too."""
        passed = 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2
        reach = float(np.clip(passed, self.max_depth + 1, self.max_depth + _BEYOND_RANGE))
        whole, rest = divmod(int(reach * _STEPS_PER_RESOLUTION), DEPTHS_AT_ONCE)
        # The last range of depths too fills whole vector registers, or it takes several times as long.
        count = whole * DEPTHS_AT_ONCE + (2 if not rest else 16 if rest <= 14 else DEPTHS_AT_ONCE + 2)
        return (np.arange(count) - 0.5) / _STEPS_PER_RESOLUTION

    @property
    def _thresholds(self) -> np.ndarray:
        """(scale): the S/N that a peak needs. The widest scales also keep weak ones, for `hysteresis` to judge."""
        weak = min(self.threshold, self.band.false_alarm_snr(self.band.resolution_radm2, _WEAK_RATE))
        return np.array([weak if scale.power_beams == WIDE else self.threshold for scale in SCALES])

    @property
    def _wing_cells(self) -> np.ndarray:
        return np.round(_WING_BEAMS * self.lattice.beam_cells).astype(int).clip(1)

    @property
    def margin(self) -> np.ndarray:
        """The cells along y and x, to either side, on which a cell's values depend."""
        reach = self.lattice.reach
        return 1 + reach(WIDE) + np.maximum(self._wing_cells, 1 + reach(NARROW))

    def _sidelobes(self, apart: np.ndarray) -> np.ndarray:
        """The highest that the RMSF is within a quarter of a resolution of these depths."""
        lags = np.arange(0, 2 * _BEYOND_RANGE, 1 / 8)
        synthesis, weight = RMSynthesis.matched(self.response, lags), self.band.inverse_variance
        norms = np.sqrt(weight @ np.abs(synthesis.templates) ** 2)
        rmsf = np.abs(synthesis(synthesis.templates[:, 0], weight)) / (norms * norms[0])
        return np.interp(np.abs(apart), lags, ndimage.maximum_filter1d(rmsf, 5))

    def _leakage(self, cell: np.ndarray, values: dict[str, np.ndarray]) -> np.ndarray:
        """The peaks that could be leakage; or, being as little polarised, its sidelobes."""
        depth = values["depth"] - self.instrumental_rm_radm2 / self.band.resolution_radm2
        faint = (values["frac_pol"] - 2 * values["frac_pol_err"] < self.leakage_limit) & (self.leakage_limit > 0)
        near = faint & at_zero(torch.tensor(depth), torch.tensor(values["depth_err"])).numpy()
        in_window = np.abs(depth) * self.band.resolution_radm2 < self.leakage_window_radm2
        return (faint & near[_best_of(cell, near * 1.0)]) | in_window

    def _choose(self, peaks: Peaks, values: dict[str, np.ndarray], flags: np.ndarray) -> np.ndarray:
        """The peak that each cell takes, if any. It sets the cells' flat `flags`, and their S/N to the highest."""
        depth, amplitude, snr, cell = values["depth"], values["amplitude"], values["snr"], peaks.cell
        top = _best_of(cell * len(SCALES) + peaks.scale, amplitude)
        over_sidelobe = amplitude - self._sidelobes(depth - depth[top]) * amplitude[top]
        not_sidelobe = (top == np.arange(len(top))) | (over_sidelobe > _OVER_SIDELOBE_SIGMA * values["amplitude_err"])
        largest_offset = np.where(snr < self.threshold, _MOST_WEAK_OFFSET, _MOST_OFFSET)
        centred = (peaks.offset < largest_offset) & (values["inner_share"] > _LEAST_INNER_SHARE)
        centred |= np.array([not scale.power_beams for scale in SCALES])[peaks.scale]
        usable = (snr >= self._thresholds[peaks.scale]) & not_sidelobe & centred & ~values["compact"]
        leakage = usable & self._leakage(cell, values)
        flags[cell[leakage & (snr >= self.threshold)]] |= Flag.LEAKAGE
        usable &= ~leakage
        significant = usable & (snr >= self.threshold)
        # Without a counterpart in Stokes I, a peak must stand above the beam-to-beam variations as well.
        snr = np.where(values["counterpart"], snr, values["snr_over_speckle"])
        usable &= snr >= self._thresholds[peaks.scale]
        smooth = usable & (values["snr_over_speckle"] >= self.threshold)
        flags[np.setdiff1d(cell[significant], cell[smooth])] |= Flag.RESIDUALS

        strong = usable & (snr >= self.threshold)
        competing = strong | (usable & ~strong[_best_of(cell, strong * 1.0)])
        best = _best_of(cell, np.where(competing, peaks.local_power, -np.inf))
        agrees = np.abs(depth - depth[best]) < SAME_DEPTH
        alternative = competing & ~agrees & (peaks.local_power > peaks.local_power[best] - AMBIGUOUS_CHI2)
        ambiguous, beyond = alternative[_best_of(cell, alternative * 1.0)], np.abs(depth[best]) > self.max_depth
        flags[cell[strong & ambiguous]] |= Flag.AMBIGUOUS_RM
        flags[cell[strong & beyond]] |= Flag.BEYOND_RANGE
        usable &= agrees & ~ambiguous & ~beyond
        most_significant = _best_of(cell, np.where(usable, snr, -np.inf))

        # The finest significant scale; or, where only the widest are, the better of the next if it sees the peak too.
        width = np.array([scale.power_beams for scale in SCALES])[peaks.scale]
        guided = usable[most_significant] & agrees & (width == MIDDLE) & (snr >= GUIDED_SNR)
        preference = np.select([usable & (width < WIDE), guided, usable], [2e3 - peaks.scale, 1e3 + snr, snr], -np.inf)
        values["snr"] = snr[most_significant]
        return np.flatnonzero((usable | guided) & (_best_of(cell, preference) == np.arange(len(cell))))

    def measure(self, sums: CellSums, bright: np.ndarray, stokes_i: np.ndarray, inner: Block) -> np.ndarray:
        """Pools a block, and returns the `CELL_VALUES` (value, y, x) of its `inner` cells, NaN where there is no RM.

        Args:
            sums: Of the block, which must reach `margin` beyond those cells or to the edge. Its arrays are used up.
            bright: (y, x): the cells that hold a pixel so bright that its wings must not be pooled.
            stokes_i: (y, x): the mean of each cell over all its pixels, bright ones too; 0 without Stokes I.
            inner: The cells whose values are wanted.
        """
        cells = Cells.of(sums, self.response, (0, NARROW), self.device)
        y, x = np.ogrid[-1 : 1 : (2 * self._wing_cells[0] + 1) * 1j, -1 : 1 : (2 * self._wing_cells[1] + 1) * 1j]
        noise = BlockNoise(self.lattice, sums.count, ~ndimage.binary_dilation(bright, np.hypot(y, x) < 1.2))
        wanted = np.zeros_like(bright)
        wanted[inner] = cells.noise[inner] > 0
        sweep = Sweep(cells, noise, self.depths, self._thresholds, wanted)
        peaks, highest = sweep.run()
        maps = np.full((len(CELL_VALUES), bright.size), np.nan, np.float32)
        flags = np.zeros(bright.size, int)
        if len(peaks.cell):
            values = measure_peaks(peaks, highest, sweep, sums)
            side = 2 * np.round(_RESIDUAL_BEAMS * self.lattice.beam_cells).astype(int) + 1
            brightest = ndimage.maximum_filter(stokes_i, side).ravel()[peaks.cell]
            values["counterpart"] &= values["pol_int"] > LEAST_FRACTION * brightest
            chosen = self._choose(peaks, values, flags)
            maps[:-1, peaks.cell[chosen]] = [values[name][chosen] for name in CELL_VALUES[:-1]]
        maps[-1] = flags | cells.had_spike.ravel() * Flag.OUTLIER.value
        return maps.reshape(-1, *bright.shape)[:, *inner]
