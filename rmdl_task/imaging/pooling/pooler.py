"""Going up the ladder: which peak, on which rung, a cell takes, and what that measures."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from ...faraday.band import SPREADS_PER_RESOLUTION, Band
from ...faraday.fitting.leakage import at_zero
from ...faraday.fitting.thin_fit import AMBIGUOUS_CHI2
from ...faraday.flags import Flag
from ...faraday.response import Response
from ...faraday.stokes_i import MIN_SNR
from .cells import Cells, CellSums, thin_templates
from .lattice import Lattice
from .peaks import DEPTHS_AT_ONCE, GUIDED_SNR, Block, Peaks, Sweep
from .scales import LADDER, MIDDLE, NARROW, WIDE, BlockNoise, Rung, equivalent_snr

# What `Ladder.climb` gives for each cell. Errors are of the noise alone, depths in resolutions, angles in radians.
VALUES = ("depth", "depth_err", "angle", "angle_err", "pol_int", "pol_int_err", "frac_pol", "frac_pol_err", "snr")
FIELDS = (*VALUES, "rung", "offset", "flags")
SAME_DEPTH = 0.5  # resolutions
_BEYOND_RANGE = 16.0  # resolutions that are searched too, so that a source there does not pass its sidelobes for one
_STEPS_PER_RESOLUTION = 3  # a peak between two samples loses an eighth of its power, which interpolation restores
_WING_BEAMS = 0.75  # beyond the last bright pixel of a point source, which falls from S/N 7 to under 1 within it
# Inside a straight edge the centroid is under 0.8 sigma off, and 1.5 sigma at one sigma outside it, at any brightness.
_MOST_OFFSET, _MOST_WEAK_OFFSET = 0.9, 0.6  # noise moves the centroid of a weak peak by the difference
_LEAST_INNER_SHARE = 0.35  # of a rung's signal that its next smaller kernel must hold, so that gaps are not bridged
_OVER_SIDELOBE_SIGMA = 3.0
_WEAK_RATE = 1e-3  # at which noise gives a weak peak within a resolution of a known depth
THIN_CURVATURE = (2 * SPREADS_PER_RESOLUTION) ** 2  # the main lobe's power is exp(-this depth^2)
RANDOM_ANGLE_RAD = np.pi / 12**0.5


def _best_of(group: np.ndarray, score: np.ndarray) -> np.ndarray:
    """For each entry, the place of the one in its group that has the highest score."""
    order = np.lexsort((-score, group))
    first = np.r_[True, np.diff(group[order]) != 0][: len(group)]
    best = np.empty(len(group), int)
    best[order] = order[first][first.cumsum() - 1]
    return best


def _power_err(excess: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Of a mean power that holds this signal: its product with the noise, and the power of the noise."""
    return 2 * np.sqrt(excess.clip(0) / samples[0] + 1 / samples[1])


@dataclass(frozen=True, eq=False)
class Ladder:
    band: Band
    lattice: Lattice
    phi_max_radm2: float
    threshold: float  # the S/N that a rung must reach
    leakage_limit: float = 0.0  # as a share of Stokes I
    leakage_window_radm2: float = 0.0
    instrumental_rm_radm2: float = 0.0

    @property
    def response(self) -> Response:
        plain = Response.of(self.band, torch.device("cpu"))
        return replace(plain, instrumental_depth=self.instrumental_rm_radm2 / self.band.resolution_radm2)

    @property
    def max_depth(self) -> float:
        return self.phi_max_radm2 / self.band.resolution_radm2

    @cached_property
    def depths(self) -> np.ndarray:
        passed = 3 * self.band.half_sensitivity_radm2 / self.band.resolution_radm2
        reach = float(np.clip(passed, self.max_depth + 1, self.max_depth + _BEYOND_RANGE))
        whole, rest = divmod(int(reach * _STEPS_PER_RESOLUTION), DEPTHS_AT_ONCE)
        # The last slab too fills whole vector registers, or it takes several times as long.
        count = whole * DEPTHS_AT_ONCE + (2 if not rest else 16 if rest <= 14 else DEPTHS_AT_ONCE + 2)
        return (np.arange(count) - 0.5) / _STEPS_PER_RESOLUTION

    @property
    def _thresholds(self) -> np.ndarray:
        """(rung). The widest also give weak peaks, which count only beside a secure one: see `anchors`."""
        weak = min(self.threshold, self.band.false_alarm_snr(self.band.resolution_radm2, _WEAK_RATE))
        return np.array([weak if rung.power_beams == WIDE else self.threshold for rung in LADDER])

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
        shapes = np.tensordot([1, 1j], thin_templates(self.response, lags), 1)
        shapes *= self.band.inverse_variance[:, None] ** 0.5
        shapes /= np.linalg.norm(shapes, axis=0)
        return np.interp(np.abs(apart), lags, ndimage.maximum_filter1d(np.abs(shapes[:, 0].conj() @ shapes), 5))

    def _noise_level(self, sweep: Sweep, highest: dict[Rung, np.ndarray], coherent_beams: float) -> np.ndarray:
        """(y, x): how many times its stated variance the noise has here, or 1. A mean of many powers would take a few
        per cent for a source, and interference in one channel too. It is what the channels hold beside the highest
        peak: of the wide mean, or of each cell where the RM changes, whichever leaves less.
        """
        cells, noise = sweep.cells, sweep.noise
        total, channels = cells.total_power[coherent_beams] * noise.precision[coherent_beams], cells.channels.clip(2)
        # A peak may lie midway between two samples.
        gain = float(cells.response.variance_at_zero) * float(np.exp(THIN_CURVATURE * np.diff(self.depths)[0] ** 2 / 4))
        common = noise.mean(total, WIDE) - gain * (highest[Rung(coherent_beams, WIDE)] - 2)
        # The share that noise keeps beside its own highest peak, from Rice's level crossings.
        kept = (0.56 / (3.5 * self.depths[-1])) ** (1 / (channels - 1))
        own = noise.mean((total - gain * highest[Rung(coherent_beams, 0)]) / kept, WIDE)
        return (np.minimum(common, own) / noise.mean(2 * channels, WIDE).clip(1e-6)).clip(1)

    def _stokes_i(self, sums: CellSums, noise: BlockNoise, peaks: Peaks) -> tuple[np.ndarray, np.ndarray]:
        """Stokes I and its error at each peak. It is an rms over the kernel, as the polarised intensity is."""
        product, weight, variance = sums.stokes_i
        with np.errstate(all="ignore"):
            variance = variance / weight / weight * self.lattice.variance(sums.count, 0) / sums.count
            parts = np.nan_to_num(
                [weight > 0, product / weight, (product / weight) ** 2 - variance, variance], posinf=0
            )
            found = np.empty((2, len(peaks.cell)), np.float32)
            for beams in (NARROW, MIDDLE, WIDE):
                which = np.array([rung.intensity_beams == beams for rung in LADDER])[peaks.rung]
                means = noise.mean(parts, beams).reshape(4, -1)[:, peaks.cell[which]]
                mean, square, variance = means[1:] / means[0]
                error = np.sqrt(variance / noise.samples(0, beams)[0].ravel()[peaks.cell[which]])
                found[:, which] = np.where(mean > MIN_SNR * error, np.sqrt(np.maximum(square, mean**2)), np.nan), error
        return found[0], found[1]

    def _measured(self, peaks: Peaks, sweep: Sweep, sums: CellSums, levels: dict) -> dict[str, np.ndarray]:
        """The `VALUES` of each peak."""
        cells, noise, cell = sweep.cells, sweep.noise, peaks.cell

        def at_peaks(by_rung: list[np.ndarray]) -> np.ndarray:
            return np.stack(by_rung).reshape(len(LADDER), -1, cells.count.size)[peaks.rung, :, cell].T

        (level,), samples = (
            at_peaks([levels[min(rung.coherent_beams, NARROW)] for rung in LADDER]),
            at_peaks(list(sweep.samples)),
        )
        excess = (peaks.power / level - 2).clip(1e-3)
        curvature = peaks.curvature.clip(0.1 * THIN_CURVATURE, 1.2 * THIN_CURVATURE)
        depth_err = np.sqrt((excess / samples[0] + 2 * (1 - 1 / samples[0]) / samples[1]) / curvature) / excess

        # A cell of n pixels holds n^2 times the power of one.
        with np.errstate(all="ignore"):
            unit = np.median(cells.noise[cells.noise > 0]) if cells.noise.any() else np.float32(1)
            gain = np.nan_to_num((cells.count * unit / cells.noise) ** 2 * noise.precision[0], posinf=0)
        beams = [rung.intensity_beams for rung in LADDER]
        (gain,), plain_samples = (
            at_peaks([noise.mean(gain, b) for b in beams]),
            at_peaks([noise.samples(0, b) for b in beams]),
        )
        plain_level = levels[0].ravel()[cell]
        # Fitting the depth adds one part of noise to the two of Q and U.
        plain = peaks.plain_power / plain_level - 2 - 1 / plain_samples[0]
        error = _power_err(plain, plain_samples)
        # The root of a noisy power is low by its variance over twice the root; and it cannot be told from 0 below that.
        root = np.sqrt(np.maximum(plain + error**2 / (4 * np.maximum(plain, error)), error / 4))
        scale = unit * np.sqrt(plain_level / (gain * peaks.sensitivity).clip(1e-12))
        pol_int, pol_int_err = scale * root, scale * error / (2 * np.sqrt(np.maximum(plain, error)))
        total, total_err = self._stokes_i(sums, noise, peaks)

        lever = cells.response.reference
        phase_err = 1 / np.sqrt((peaks.phase_power / levels[NARROW].ravel()[cell] - 2).clip(0.3))
        return {
            "depth": peaks.depth,
            "depth_err": depth_err,
            "angle": (peaks.phase / 2 - peaks.depth * lever) % np.pi,
            "angle_err": np.hypot(phase_err / 2, lever * depth_err).clip(0, RANDOM_ANGLE_RAD),
            "pol_int": pol_int,
            "pol_int_err": pol_int_err,
            "frac_pol": pol_int / total,
            "frac_pol_err": np.hypot(pol_int_err, pol_int * total_err / total) / total,
            "snr": equivalent_snr(peaks.power / level, samples[1]),
            "rung": peaks.rung,
            "offset": peaks.offset,
            "amplitude": np.sqrt(excess),
            "amplitude_err": _power_err(excess, samples) / (2 * np.sqrt(excess)),
            "inner_share": (peaks.inner_power / level - 2) / excess,
        }

    def _leakage(self, cell: np.ndarray, found: dict[str, np.ndarray]) -> np.ndarray:
        """The peaks that could be leakage; or, being as little polarised, its sidelobes."""
        depth = found["depth"] - self.instrumental_rm_radm2 / self.band.resolution_radm2
        faint = (found["frac_pol"] - 2 * found["frac_pol_err"] < self.leakage_limit) & (self.leakage_limit > 0)
        near = faint & at_zero(torch.tensor(depth), torch.tensor(found["depth_err"])).numpy()
        in_window = np.abs(depth) * self.band.resolution_radm2 < self.leakage_window_radm2
        return (faint & near[_best_of(cell, near * 1.0)]) | in_window

    def _choose(self, peaks: Peaks, found: dict[str, np.ndarray], flags: np.ndarray) -> np.ndarray:
        """The peak that each cell takes, if any. It sets the cells' flat `flags`, and their S/N to that of any rung."""
        depth, amplitude, snr, cell = found["depth"], found["amplitude"], found["snr"], peaks.cell
        top = _best_of(cell * len(LADDER) + peaks.rung, amplitude)
        beside = amplitude - self._sidelobes(depth - depth[top]) * amplitude[top]
        real = (top == np.arange(len(top))) | (beside > _OVER_SIDELOBE_SIGMA * found["amplitude_err"])
        here = (peaks.offset < np.where(snr < self.threshold, _MOST_WEAK_OFFSET, _MOST_OFFSET)) & (
            found["inner_share"] > _LEAST_INNER_SHARE
        )
        here |= np.array([not rung.power_beams for rung in LADDER])[peaks.rung]
        usable = (snr >= self._thresholds[peaks.rung]) & real & here
        leakage = usable & self._leakage(cell, found)
        flags[cell[leakage & (snr >= self.threshold)]] |= Flag.LEAKAGE
        usable &= ~leakage

        strong = usable & (snr >= self.threshold)
        competing = strong | (usable & ~strong[_best_of(cell, strong * 1.0)])
        best = _best_of(cell, np.where(competing, peaks.local_power, -np.inf))
        agrees = np.abs(depth - depth[best]) < SAME_DEPTH
        rival = competing & ~agrees & (peaks.local_power > peaks.local_power[best] - AMBIGUOUS_CHI2)
        ambiguous, beyond = rival[_best_of(cell, rival * 1.0)], np.abs(depth[best]) > self.max_depth
        flags[cell[strong & ambiguous]] |= Flag.AMBIGUOUS_RM
        flags[cell[strong & beyond]] |= Flag.BEYOND_RANGE
        usable &= agrees & ~ambiguous & ~beyond
        surest = _best_of(cell, np.where(usable, snr, -np.inf))

        # The finest rung that is significant; or, where only the widest are, the better of the next if it sees it too.
        width = np.array([rung.power_beams for rung in LADDER])[peaks.rung]
        guided = usable[surest] & agrees & (width == MIDDLE) & (snr >= GUIDED_SNR)
        merit = np.select([usable & (width < WIDE), guided, usable], [2e3 - peaks.rung, 1e3 + snr, snr], -np.inf)
        found["snr"] = snr[surest]
        return np.flatnonzero((usable | guided) & (_best_of(cell, merit) == np.arange(len(cell))))

    def climb(self, sums: CellSums, glare: np.ndarray, inner: Block) -> np.ndarray:
        """(field, y, x): the `FIELDS` of the `inner` cells of a block, with NaN where there is no RM.

        Args:
            sums: Of the block, which must reach `margin` beyond those cells or to the edge. Its arrays are used up.
            glare: (y, x): the cells that hold a pixel so bright that its wings must not be pooled.
        """
        cells = Cells.of(sums, self.response, (0, NARROW))
        y, x = np.ogrid[-1 : 1 : (2 * self._wing_cells[0] + 1) * 1j, -1 : 1 : (2 * self._wing_cells[1] + 1) * 1j]
        noise = BlockNoise(self.lattice, sums.count, ~ndimage.binary_dilation(glare, np.hypot(y, x) < 1.2))
        wanted = np.zeros_like(glare)
        wanted[inner] = cells.noise[inner] > 0
        sweep = Sweep(cells, noise, self.depths, self._thresholds, wanted)
        peaks, highest = sweep.run()
        maps = np.full((len(FIELDS), glare.size), np.nan, np.float32)
        flags = np.zeros(glare.size, int)
        if len(peaks.cell):
            levels = {beams: self._noise_level(sweep, highest, beams) for beams in (0, NARROW)}
            found = self._measured(peaks, sweep, sums, levels)
            chosen = self._choose(peaks, found, flags)
            maps[:-1, peaks.cell[chosen]] = [found[name][chosen] for name in FIELDS[:-1]]
        maps[-1] = flags | cells.had_spike.ravel() * Flag.OUTLIER.value
        return maps.reshape(-1, *glare.shape)[:, *inner]
