"""The structure function of RMs: their mean squared difference by separation, less what the noise adds."""

from dataclasses import dataclass

import numpy as np

from .pairs import diameter, pairs_by_separation, variance_of_mean

ARCSEC_PER_RADIAN = 180 * 3600 / np.pi
COLUMNS = ("separation", "value", "value_err", "noise", "smoothed_away", "n_pairs")
_LEAST_SOURCE_ARCSEC = 1.0  # sources that are closer are the same one
_NOISE_ACCURACY = 0.1  # of a variance that follows from the stated errors, in benchmarks/screens.py
_MODELLED_PAIRS = 300  # of each bin
# A screen is modelled as a sum of random fields with Gaussian correlations of these FWHMs, in beams, because smoothing
# leaves such a field Gaussian. Their variances rise as a power of that length, up to an outer scale.
_EDDIES_BEAMS, _OUTER_BEAMS = np.geomspace(0.25, 256, 21), np.geomspace(1.5, 256, 22)
_SLOPE_ODDS = {1.0: 0.15, 5 / 3: 0.45, 3.0: 0.2, 6.0: 0.2}  # a rough screen, Kolmogorov's, and two smooth ones
# The number of bins that the models are fitted to; the share of a bin's error that its neighbours do not have too; and
# how well such a model can follow a screen.
_FITTED_BINS, _OWN_ERROR_SHARE, _MODEL_ACCURACY = 5, 0.4, 0.03
_SMOOTHING_ACCURACY = 0.25  # of what is added for the smoothing. These are fitted to benchmarks/screens.py


@dataclass(frozen=True)
class Resolution:
    """How the pixels of a map are blurred. All widths are the FWHMs of Gaussians."""

    beam_arcsec: float
    noise_beams: float  # that of the correlation of the noise before pooling
    scale_beams: np.ndarray  # (pixel): the resolution after pooling; 1 for a pixel that stands alone

    def covariance(self, width_sq: np.ndarray | float, pairs: np.ndarray, arcsec: np.ndarray | float) -> np.ndarray:
        """Computes the covariance between pooled pixels, for a random field of unit variance.

        Args:
            width_sq: The squared FWHM of the field's Gaussian correlation, in beams. It broadcasts against (pair).
            pairs: (2, pair): the indices of the two pixels.
            arcsec: (pair): their separations.

        Returns:
            (..., pair).
        """
        pooled_sq = width_sq + (self.scale_beams[pairs] ** 2 - 1).sum(0)
        return width_sq / pooled_sq * 16 ** -((arcsec / self.beam_arcsec) ** 2 / pooled_sq)

    def variances(self, width_sq: np.ndarray | float, pairs: np.ndarray) -> list[np.ndarray]:
        """Returns the variance (..., pair) of that pooled field at the first pixels of the pairs, and at the second."""
        return [self.covariance(width_sq, np.stack([end, end]), 0.0) for end in pairs]

    def noise_correlation(self, pairs: np.ndarray, arcsec: np.ndarray) -> np.ndarray:
        """Returns the correlation (pair) of the noise between pooled pixels that lie `arcsec` apart."""
        first, second = self.variances(self.noise_beams**2, pairs)
        return self.covariance(self.noise_beams**2, pairs, arcsec) / np.sqrt(first * second)

    def eddy_responses(self, pairs: np.ndarray, arcsec: np.ndarray) -> np.ndarray:
        """Returns the structure function (2, eddy) that each eddy gives these pairs, after pooling and before."""
        thinned = slice(None, None, 1 + len(arcsec) // _MODELLED_PAIRS)
        pairs, arcsec, width_sq = (
            pairs[:, thinned],
            arcsec[thinned],
            _EDDIES_BEAMS[:, None] ** 2 + 2,
        )  # through two beams
        pooled = sum(self.variances(width_sq, pairs)) - 2 * self.covariance(width_sq, pairs, arcsec)
        unpooled = 2 - 2 * 16 ** -((arcsec / self.beam_arcsec) ** 2 / width_sq)
        return np.mean([pooled, unpooled], -1) * _EDDIES_BEAMS**2 / width_sq[:, 0]


def _smoothed_away(value: np.ndarray, error: np.ndarray, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What pooling took from a structure function (bin), and its error. `responses` are (bin, 2, eddy)."""
    # Power laws are fitted to the closest bins as they were measured. What each loses is averaged by its probability.
    slopes = np.array(list(_SLOPE_ODDS))[:, None, None]
    cutoffs = np.exp(-((_EDDIES_BEAMS / _OUTER_BEAMS[:, None]) ** 2))
    spectra = (_EDDIES_BEAMS**slopes * cutoffs).reshape(-1, responses.shape[2])  # (model, eddy)
    pooled, unpooled = np.moveaxis(responses @ spectra.T, 1, 0)  # (bin, model)
    sigma = np.hypot(_OWN_ERROR_SHARE * error, _MODEL_ACCURACY * value)[:_FITTED_BINS, None].clip(1e-12)
    data, shape = value[:_FITTED_BINS, None] / sigma, pooled[:_FITTED_BINS] / sigma
    amplitude = (data * shape).sum(0) / np.square(shape).sum(0)
    chi2 = np.square(data - amplitude * shape).sum(0)
    odds = np.repeat(list(_SLOPE_ODDS.values()), len(_OUTER_BEAMS)) * np.exp((chi2.min() - chi2) / 2)
    lost = np.average(amplitude * (unpooled - pooled), 1, odds)
    # Neighbouring bins share their noise, so the amplitude is known only as well as the best of them.
    amplitude_err = 1 / (_OWN_ERROR_SHARE * np.abs(shape).max(0))
    variance = (amplitude * (unpooled - pooled) - lost[:, None]) ** 2 + (amplitude_err * (unpooled - pooled)) ** 2
    return lost, np.hypot(np.sqrt(np.average(variance, 1, odds)), _SMOOTHING_ACCURACY * lost)


def structure_function(
    directions: np.ndarray, rm_radm2: np.ndarray, noise_radm2: np.ndarray, resolution: Resolution | None = None
) -> dict[str, np.ndarray]:
    """Computes the structure function of sources, or of the pixels of a map, out to half of the field's diameter.

    Args:
        directions: (point, 3): unit vectors on the sky.
        rm_radm2, noise_radm2: (point): the RMs, and the rms of their noise.
        resolution: That of a map. Its structure function is then the one at the resolution of the beam.

    Returns:
        The `COLUMNS`, each (bin): the mean separation in arcsec; the value and its error; what was taken out for the
        noise and added for the smoothing, all in rad2/m4; and how many pairs were averaged.
    """
    points, rows, responses = ARCSEC_PER_RADIAN * directions, [], []
    if len(points) < 2:
        return dict.fromkeys(COLUMNS, np.zeros(0))
    least = resolution.beam_arcsec * resolution.scale_beams.mean() if resolution else _LEAST_SOURCE_ARCSEC
    for pairs, chord in pairs_by_separation(points, least, diameter(points) / 2):
        arcsec, (first, second) = 2 * ARCSEC_PER_RADIAN * np.arcsin(chord / (2 * ARCSEC_PER_RADIAN)), noise_radm2[pairs]
        noise = first**2 + second**2
        if resolution:
            noise -= 2 * first * second * resolution.noise_correlation(pairs, arcsec)
            responses.append(resolution.eddy_responses(pairs, arcsec))
        excess = (rm_radm2[pairs[0]] - rm_radm2[pairs[1]]) ** 2 - noise
        # A few patches that happen to agree must not give a smaller error than independent Gaussian RMs would. The
        # squared differences of two pairs that share a point then have a correlation of a quarter.
        sharing = 0.5 + np.square(np.bincount(pairs.ravel())).sum() / (4 * len(excess))
        least_variance = 2 * np.mean((max(0, excess.mean()) + noise) ** 2) * sharing / len(excess)
        variance = max(variance_of_mean(excess, pairs, points, chord.mean()), least_variance)
        error = np.hypot(variance**0.5, _NOISE_ACCURACY * noise.mean())
        rows.append((arcsec.mean(), excess.mean(), error, noise.mean(), 0.0, len(excess)))
    columns = dict(zip(COLUMNS, np.reshape(rows, (-1, len(COLUMNS))).T, strict=True))
    if responses:
        lost, lost_err = _smoothed_away(columns["value"], columns["value_err"], np.array(responses))
        columns |= {
            "value": columns["value"] + lost,
            "value_err": np.hypot(columns["value_err"], lost_err),
            "smoothed_away": lost,
        }
    return columns
