"""One source's background and noise in each channel, from the probes in its ring.

Values are (channel, probe) with NaN for blanks: real for Stokes I, and complex for Q + iU. Emission is told from
noise by summing over the band, where it adds up and noise does not.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ...faraday.band import Band
from ...faraday.noise.median import median_variance
from ...faraday.synthesis import RMSynthesis

MIN_PROBES = 8
_PLANE, _QUADRATIC = 3, 6  # terms of the surface that is fitted
_NEAR_SHARE = 0.75  # of the ring's radius, which keeps half of its probes
_INNER_FACTOR = 1.15  # on the least radius, which takes in the first round of probes
_EXTENDED_SHARE = 0.05  # of the peak, in that round: a Gaussian 1.5 beams wide before convolution
_BETTER = 0.5  # a quadratic must halve the variance; on rough emission, a smaller gain is chance
_CLIP_POWER, _CLIP_ROUNDS = 12.0, 8  # times the usual power; noise in Q + iU passes it once in 160,000 tries
_NEIGHBOUR_CHANNELS = 15  # their median has a third of one channel's error
_SIGNIFICANT = 3.5  # sigma, of a variance; noise passes it in about 1 of 1000 tries
# Leftover emission may raise the rms at some depth this many times above the stated noise. At a threshold of 5.3,
# 0.2% of empty positions are then detected.
_TOLERATED_EXCESS = 1.5
# Diffuse emission is looked for within this depth, which holds the Galaxy's, but in no more resolutions than this.
_DIFFUSE_RADM2, _DIFFUSE_RESOLUTIONS, _STEPS_PER_RESOLUTION = 500.0, 50, 2.5
BAND_SUM = RMSynthesis(np.ones((1, 1), np.float32))  # at depth 0 alone, and real: for Stokes I


def diffuse_synthesis(band: Band) -> RMSynthesis:
    """RM synthesis at the depths where diffuse emission is looked for."""
    reach = min(_DIFFUSE_RADM2, band.half_sensitivity_radm2) / band.resolution_radm2
    steps = int(_STEPS_PER_RESOLUTION * np.clip(reach, 3, _DIFFUSE_RESOLUTIONS))
    depths_radm2 = np.arange(-steps, steps + 1) * band.resolution_radm2 / _STEPS_PER_RESOLUTION
    return RMSynthesis.plain(band, depths_radm2, np.complex64)


def _power(values: np.ndarray) -> np.ndarray:
    return values.real**2 + values.imag**2


def _shrunk_variance(variance: np.ndarray, dof: float) -> np.ndarray:
    """Each channel's variance, drawn towards its neighbours' as far as the two differ only by chance."""
    known, chance = variance > 0, 2 / dof
    if not known.any():
        return variance
    own = np.log(variance[known])
    around = ndimage.median_filter(own, min(_NEIGHBOUR_CHANNELS, len(own)), mode="mirror")
    real = max(0.0, float(median_variance((own - around) ** 2, dof=1)) - chance)
    usual = np.abs(own - around) < _SIGNIFICANT * chance**0.5
    drawn = around + (own - around) * real / (real + chance)
    drawn += np.log(np.exp(own - drawn)[usual].mean())
    shrunk = variance.copy()
    shrunk[known] = np.exp(np.where(usual, drawn, own))
    return shrunk


@dataclass(frozen=True)
class Background:
    """Arrays have a value for each channel, or NaN where it has too few probes."""

    level: np.ndarray  # at the source
    variance: np.ndarray  # of one probe, in I, Q or U
    level_share: np.ndarray  # the variance of `level`, over that
    residual: np.ndarray  # (channel, probe), 0 for blanks
    dof: float  # of each variance
    used: np.ndarray  # (probe)
    terms: int

    @property
    def typical_variance(self) -> float:
        """Of a source from which `level` is subtracted."""
        return float(np.ma.median(np.ma.masked_invalid(self.variance * (1 + self.level_share))) or np.inf)

    def _weights(self) -> np.ndarray:
        """They sum noise over the band to an rms of 1."""
        weight = np.divide(1, self.variance, out=np.zeros(len(self.variance), np.float32), where=self.variance > 0)
        return weight / np.float32(max(weight.sum(dtype=float), 1e-300) ** 0.5)

    def summed(self, values: np.ndarray, synthesis: RMSynthesis) -> np.ndarray:
        """(depth, ...): values (channel, ...) summed over the band at each depth, in units of the noise."""
        return synthesis(np.nan_to_num(values), self._weights())

    def excess(self, synthesis: RMSynthesis) -> np.ndarray:
        """(depth): the variance of the ring over what is usual at other depths, or 1 where that is not significant."""
        residual = self.residual[:, self.used]
        power = _power(self.summed(residual, synthesis)).mean(1)
        scatter = _power(residual).mean(1) * self._weights() ** 2
        excess = power / max(float(np.nansum(scatter)), float(np.median(power)), 1e-30)
        return np.where(excess > 1 + _SIGNIFICANT * (2 / self.dof) ** 0.5, excess, 1)


class Ring:
    """The geometry that all sources share: the probes' offsets (probe, 2) in beams, and their noise's correlation."""

    def __init__(self, probes_beams: np.ndarray, correlation: np.ndarray) -> None:
        x, y = probes_beams.T / np.abs(probes_beams).max()
        radius = np.hypot(x, y)
        self.near, self.inner = radius < _NEAR_SHARE, radius < _INNER_FACTOR * radius.min()
        self.terms, self.correlation = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1), correlation

    def _solver(self, used: np.ndarray, count: int) -> np.ndarray:
        """(..., term, probe): least squares on the probes in `used`, which is (..., probe)."""
        taken = self.terms[:, :count].T * used[..., None, :]
        # Probes along a line cannot tell a slope across it; the ridge then makes that slope 0.
        return np.linalg.solve(taken @ self.terms[:, :count] + 1e-6 * np.eye(count), taken)

    def fit(self, values: np.ndarray, used: np.ndarray, count: int = _PLANE) -> Background:
        """A surface of `count` terms through the probes in `used`, in each channel."""
        known = np.isfinite(values)
        valid, filled, terms = known & used, np.where(known, values, 0), self.terms[:, :count]
        enough, shared = valid.sum(1) >= max(MIN_PROBES, 2 * count), self._solver(used, count)
        fitted = filled @ shared.T
        level_share = np.full(len(values), shared[0] @ self.correlation @ shared[0])
        if (with_blanks := enough & (valid != used).any(1)).any():
            solver = self._solver(valid[with_blanks], count)
            fitted[with_blanks] = (solver @ filled[with_blanks, :, None])[..., 0]
            level_share[with_blanks] = (solver[:, 0] @ self.correlation * solver[:, 0]).sum(1)
        residual = ((filled - fitted @ terms.T) * (known & enough[:, None])).astype(values.dtype)

        # What the fit leaves of correlated noise, and Satterthwaite's degrees of freedom for its variance.
        left = ((np.eye(len(used)) - terms @ shared) @ self.correlation)[np.ix_(used, used)]
        parts, kept = 2 if np.iscomplexobj(values) else 1, max(np.trace(left), 1e-3)
        dof = parts * kept**2 / max((left * left.T).sum(), 1e-6)
        probes = np.where(enough, valid.sum(1) * kept / max(used.sum(), 1), np.nan)
        variance = _power(residual[:, used]).sum(1, dtype=float) / (parts * probes)
        level = np.where(enough, fitted[:, 0], np.nan)
        return Background(level, _shrunk_variance(variance, dof), level_share, residual, dof, used, count)

    def clip(self, values: np.ndarray, used: np.ndarray, synthesis: RMSynthesis) -> np.ndarray:
        """`used` without the probes that hold a source which is not in the list."""
        first, parts = self.fit(values, used), 2 if np.iscomplexobj(values) else 1
        summed, kept = first.summed(first.residual, synthesis), used
        for _ in range(_CLIP_ROUNDS):
            power = _power(summed - summed @ self._solver(kept, _PLANE).T @ self.terms[:, :_PLANE].T)
            usual = parts * median_variance(power[:, kept], dof=parts)[:, None]
            usual = np.maximum(usual, np.median(usual))
            clear = kept & (power <= _CLIP_POWER * usual).all(0)
            if clear.sum() == kept.sum() or clear.sum() < max(2 * MIN_PROBES, used.sum() / 2):
                break
            kept = clear
        return kept

    def is_extended(self, values: np.ndarray, used: np.ndarray, source: np.ndarray) -> bool:
        """Whether most of the innermost probes hold a good share of the Stokes I of `source`.

        Q and U could not tell this, since there a bump of the foreground looks the same.
        """
        inner, outer = used & self.inner, used & ~self.near
        if not inner.any() or outer.sum() < MIN_PROBES:
            return False
        found = self.fit(values, outer)
        peak, wings = (found.summed(part, BAND_SUM) for part in (source - found.level, found.residual[:, inner]))
        return bool(np.median(wings) > max(_EXTENDED_SHARE * peak, _SIGNIFICANT))

    def diffuse(
        self, values: np.ndarray, used: np.ndarray, source: np.ndarray, synthesis: RMSynthesis, may_curve: bool
    ) -> tuple[Background, float]:
        """The background of Q + iU, and the factor by which what it fails to follow widens the errors of `source`.

        It is a plane; or a quadratic, through all probes or the nearer ones, where that fits much better.
        What is left adds up over the band as a source does, so its share of each channel's scatter understates it.
        """
        found = self.fit(values, used)
        excess = found.excess(synthesis)
        for probes in (used, used & self.near):
            if may_curve and excess.max() > 1 and probes.sum() >= 4 * _QUADRATIC:
                quadratic = self.fit(values, probes, _QUADRATIC)
                rest = quadratic.excess(synthesis)
                if rest.max() * quadratic.typical_variance < _BETTER * excess.max() * found.typical_variance:
                    found, excess = quadratic, rest
        peak = _power(found.summed(source - found.level, synthesis)).argmax()
        return found, max(float(excess[peak]) ** 0.5, float(excess.max()) ** 0.5 / _TOLERATED_EXCESS)
