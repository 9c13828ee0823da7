"""The ring round each source: which of its probes hold only background, and the noise that they show.

Values are (source, probe, ...): real for Stokes I, and complex for Q + iU.
"""

import numpy as np
from scipy import ndimage

from ...faraday.noise.median import median_variance
from .aperture import CLEAR_BEAMS, CORE_BEAMS, OUTER_BEAMS, WEIGHT_SHARE, Aperture
from .gaussians import Layout

MIN_PROBES = 8
_WANTED_PROBES = 3 * MIN_PROBES  # in a crowd, those farthest from any source make up this number
PLANE, QUADRATIC, DOME = 3, 6, 7  # terms of a surface. The last adds the radius to the fourth power
_CLEAR_RESPONSE = 16 ** -((0.999 * CLEAR_BEAMS) ** 2 / (1 + WEIGHT_SHARE))
_NEIGHBOUR_CHANNELS = 15  # the median of so many has a third of one channel's error
SIGNIFICANT = 3.5  # sigma, of a variance; noise passes it in about 1 of 1000 tries
# The squared FWHM, in beams, of the correlation between means: in white noise, in noise shaped like the beam, and in
# noise that was smoothed after imaging. Any other noise is taken as a mixture of two of these.
_CORRELATION_WIDTHS_SQ = np.array([1.5 * WEIGHT_SHARE, 1 + 2 * WEIGHT_SHARE, 3.0])
_SHELL_BEAMS = 1.3  # beyond this, the places of the core show the correlation of the noise


def power(values: np.ndarray) -> np.ndarray:
    """Returns the squared modulus of real or complex values."""
    return values.real**2 + values.imag**2 if np.iscomplexobj(values) else values**2


def mix(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Multiplies a real matrix (source, row, place) with values (source, place, column) of float32 or complex64."""
    return (matrix.astype(np.float32) @ values.view(np.float32)).view(values.dtype)


def mean_power(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Averages the power of values (source, probe, column) over the `used` (source, probe), giving (source, column)."""
    return mix((used / used.sum(1, keepdims=True).clip(1))[:, None], power(values))[:, 0]


def shrunk_variance(variance: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Shrinks each channel's variance (source, channel) towards its neighbours', as far as they differ by chance.

    `dof` (source) is the number of degrees of freedom of each. Those that are not positive stay as they are.
    """
    known, sampling_variance, reach = variance > 0, 2 / dof[:, None], _NEIGHBOUR_CHANNELS // 2
    ln_variance = np.log(np.where(known, variance, 1), dtype=float)
    # A running median over the known channels alone, mirrored at their ends, with all sources in one line.
    last = (known.sum(1, keepdims=True) - 1).clip(1)
    mirrored = last - np.abs(np.arange(-reach, ln_variance.shape[1] + reach) % (2 * last) - last)
    line = np.take_along_axis(
        ln_variance, np.take_along_axis(np.argsort(~known, axis=1, kind="stable"), mirrored, 1), 1
    )
    line = ndimage.median_filter(line.ravel(), _NEIGHBOUR_CHANNELS).reshape(line.shape)
    running_median = np.take_along_axis(line, known.cumsum(1) - 1 + reach, 1)
    offset = np.where(known, ln_variance - running_median, np.nan)
    intrinsic_variance = (median_variance(offset**2, dof=1)[:, None] - sampling_variance).clip(0)
    consistent = np.abs(offset) < SIGNIFICANT * sampling_variance**0.5
    ln_shrunk = running_median + offset * intrinsic_variance / (intrinsic_variance + sampling_variance)
    scale = np.where(consistent, np.exp(ln_variance - ln_shrunk), 0).sum(1, keepdims=True) / consistent.sum(
        1, keepdims=True
    ).clip(1)
    return np.where(consistent, scale * np.exp(ln_shrunk), variance)


class Ring:
    """The geometry of the places round a source, in beam widths, which all sources share."""

    def __init__(self, aperture: Aperture) -> None:
        self.places, self.area, self.probes = aperture.places_beams, aperture.area, aperture.probes
        x, y = self.places.T / OUTER_BEAMS
        self.surface = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y, (x * x + y * y) ** 2])  # (term, place)
        self.radius = np.hypot(*self.places.T)
        self.is_probe = np.arange(len(x)) >= self.probes.start
        self.innermost = self.is_probe & (self.radius < 1.15 * max(CORE_BEAMS, self.radius[self.probes].min()))
        apart_sq = ((self.places[:, None] - self.places) ** 2).sum(-1)
        self.correlations = 16 ** -(apart_sq / _CORRELATION_WIDTHS_SQ[:, None, None])  # (kind, place, place)
        # Probes share some of their noise, so this many of them have one degree of freedom.
        self.probes_per_dof = (self.correlations[1, self.probes, self.probes] ** 2).sum(1).mean()
        shell = (self.radius > _SHELL_BEAMS) & (self.radius < 1.001 * self.radius[self.probes].min())
        apart_sq = np.where(np.triu(shell & shell[:, None], 1), apart_sq, np.inf)
        self._close_pairs = np.nonzero(apart_sq < 1.3 * max(0.25, apart_sq.min()))

    def clear(self, layout: Layout, gaussians: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Returns a mask (source, place) of the `usable` probes that no Gaussian reaches, or the least reached."""
        reached = np.where(usable & self.is_probe, layout.profiles(gaussians).max(1), np.inf)
        last = np.sort(reached, 1)[:, :_WANTED_PROBES][:, -1:]
        return np.isfinite(reached) & (reached <= np.maximum(_CLEAR_RESPONSE, last))

    def variance(self, values: np.ndarray, used: np.ndarray, count: int = PLANE) -> np.ndarray:
        """Computes the mean power (source, column) of values (source, probe, column) about a surface of `count` terms.

        Only the probes in `used` (source, probe) count. With too few of them it is 0.
        """
        terms, probes = self.surface[:count, self.probes], used.sum(1, keepdims=True)
        used_terms = terms * used[:, None]
        # Probes along a line cannot tell a slope across it; the ridge then makes that slope 0.
        fitted = mix(np.linalg.solve(used_terms @ terms.T + 1e-6 * np.eye(count), used_terms), values)
        # Each term takes up the noise of about 1.5 probes, if that is shaped like the beam.
        scale = (probes >= max(MIN_PROBES, 2 * count)) * probes / (probes - 1.5 * count).clip(1)
        return scale * mean_power(values - mix(terms.T, fitted), used)

    def noise_correlation(self, residual: np.ndarray, variance: np.ndarray, intact: np.ndarray) -> np.ndarray:
        """Estimates the noise's correlation (source, place, place), from the differences of close places.

        Args:
            residual: (source, place, depth): Q + iU summed over the band, less the model.
            variance: (source): of its real or imaginary part.
            intact: (source, place): the places that may be used.
        """
        first, second = self._close_pairs
        differences = power(residual[:, first] - residual[:, second])
        differences[~(intact[:, first] & intact[:, second])] = np.nan
        expected = self.correlations[:, first, second].mean(1)
        half_variance = median_variance(differences.reshape(len(residual), -1)) / 2
        measured = np.nan_to_num(1 - half_variance / np.where(variance > 0, variance, np.nan), nan=expected[1])
        shares = np.stack([np.interp(measured, expected, kind) for kind in np.eye(len(expected))], 1)
        return np.tensordot(shares, self.correlations, 1)
