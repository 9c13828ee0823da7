"""The part of many sources' spectra that is instrumental, told from their own polarisation by being smooth.

The whitened Q + iU of source s is

    sky_s + columns_s (amplitude(position_s) + deviation_s) + noise.

The columns are a few spectra, such as Stokes I times polynomials in frequency, and their complex amplitudes are
polynomials in position. The sky is one nearly thin component of random angle. Its fraction, and the size of each
source's deviation from the smooth pattern, are drawn from a few levels whose shares are learned from the field. So
unpolarised sources, and those far from RM 0, count most, and a complex source hardly counts.

The fit is expectation maximisation. Each source is judged against the solution of all the others, which makes the
likelihood a leave-one-out cross-validation. Each order of the polynomials has its own prior, which falls to 0 if the
data do not ask for that order (MacKay 1992). Every rms here is that of a real or an imaginary part.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from .spectra import CalibratorSpectra

_FRACTIONS = np.array([0, 0.002, 0.006, 0.02, 0.06, 0.2])  # the levels of the sky's polarised fraction
_DEVIATIONS = np.array([0, 0.0003, 0.0007, 0.0015, 0.003, 0.007, 0.015, 0.05])
_FIRST_AMPLITUDE = 0.02  # of each order's prior, as for the leakage of a dish at half power
_LEAST_AMPLITUDE = 1e-5  # from which an order can still return
# Deviations are at first taken to be at least `_FIRST_AMPLITUDE`, so that no chance alignment traps the fit. That floor
# falls by this factor in each step, to 3e-5. Each round of steps fits the sky again.
_COOLING, _ROUNDS, _STEPS_A_ROUND = 0.63, 5, 3
_NULL_STEPS = 12
_LEAST_KEPT = 0.1  # of the information: errors grow by at most a factor of 3


@dataclass(frozen=True)
class Fit:
    coefficients: np.ndarray  # (term in position, column)
    covariance: np.ndarray  # (term in position, column, term in position, column)
    deviation: float  # of a typical source from the pattern
    gain_chi2: float  # twice the cross-validated log likelihood, over that without any pattern
    signal: np.ndarray  # (source, channel): the pattern in each source's whitened spectrum
    measured: np.ndarray  # (source): each source's own amplitude of the first column
    weight: np.ndarray  # (source): how much that counted


class _Likelihood:
    """Each source's likelihood as a function of its amplitudes, with its sky integrated out at each of `_FRACTIONS`.

    chi^2 is `constant` - 2 Re(a^H `projection`) + sum(`information` |a|^2), for the amplitudes a along `axes`.
    Arrays are (source, fraction, ...).
    """

    def __init__(self, data: np.ndarray, columns: np.ndarray, sky_columns: np.ndarray) -> None:
        count, every = columns.shape[2], np.concatenate([columns, data[..., None], sky_columns], 2)
        gram = every.conj().mT @ every
        strength, modes = np.linalg.eigh(gram[:, count + 1 :, count + 1 :])
        cross = gram[:, : count + 1, count + 1 :] @ modes
        widening = 1 + _FRACTIONS[:, None] ** 2 * strength.clip(0)[:, None]
        absorbed = cross[:, None] * (_FRACTIONS[:, None] ** 2 / widening)[:, :, None] @ cross.conj().mT[:, None]
        left = gram[:, None, : count + 1, : count + 1] - absorbed
        information, self.axes = np.linalg.eigh(left[..., :count, :count])
        self.information = information.clip(0)
        self.projection = np.einsum("sfka,sfk->sfa", self.axes.conj(), left[..., :count, count])
        self.constant = left[..., count, count].real + 2 * np.log(widening).sum(2)

    def ln_likelihood(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """(source, fraction, deviation), for amplitudes of this `mean` (source, column) and `variance`.

        The variance is (source, deviation).
        """
        along = np.einsum("sfka,sk->sfa", self.axes.conj(), mean)
        pull = self.projection - self.information * along
        chi2 = self.constant - (along.conj() * (self.projection + pull)).real.sum(2)
        variance = variance[:, None, :, None]
        widening = 1 + variance * self.information[:, :, None]
        relief = (np.abs(pull[:, :, None]) ** 2 * variance / widening).sum(3)
        return -0.5 * (chi2[..., None] - relief) - np.log(widening.prod(3))

    def normal_equations(self, share: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each source's matrix and vector for the smooth amplitudes, averaged over the levels with their `share`."""
        kept = (share[..., None] / (1 + variance[:, None] * self.information[:, :, None])).sum(2)
        matrix = (self.axes * (kept * self.information)[:, :, None] @ self.axes.conj().mT).sum(1)
        return matrix, np.einsum("sfka,sfa->sk", self.axes, kept * self.projection)

    def lost_information(self, share: np.ndarray, variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """What that matrix overstates at the amplitudes `mean`, since the levels are not known (Louis 1982)."""
        pull = self.projection - self.information * np.einsum("sfka,sk->sfa", self.axes.conj(), mean)
        score = pull[:, :, None] / (1 + variance[:, None] * self.information[:, :, None]) @ self.axes.mT
        score -= (share[..., None] * score).sum((1, 2), keepdims=True)
        return np.einsum("sfd,sfdk,sfdl->skl", share / 2, score, score.conj())


class _Levels:
    """The shares of the sources at each fraction and each deviation."""

    def __init__(self) -> None:
        self.fractions, self.deviations = (np.ones(len(own)) / len(own) for own in (_FRACTIONS, _DEVIATIONS))

    def update(self, ln_likelihood: np.ndarray) -> tuple[np.ndarray, float]:
        """Learns them. Returns each source's probability of each pair of levels, and the whole log likelihood."""
        joint = ln_likelihood + np.log(np.outer(self.fractions, self.deviations))
        total = special.logsumexp(joint, (1, 2), keepdims=True)
        share = np.exp(joint - total)
        # Half a source at each level keeps any from being ruled out for good.
        counts = share.sum((0, 2)) + 0.5, share.sum((0, 1)) + 0.5
        self.fractions, self.deviations = (count / count.sum() for count in counts)
        return share, float(total.sum())

    @property
    def median_deviation(self) -> float:
        return float(np.interp(0.5, self.deviations.cumsum() - self.deviations / 2, _DEVIATIONS))


def _ln_likelihood_without_pattern(likelihood: _Likelihood) -> float:
    levels, zero = _Levels(), np.zeros_like(likelihood.projection[:, 0])
    ln_likelihood = likelihood.ln_likelihood(zero, _DEVIATIONS[None] ** 2)
    return [levels.update(ln_likelihood)[1] for _ in range(_NULL_STEPS)][-1]


def _summed(matrix: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """From each source's matrix for its amplitudes to that of the coefficients: (term, column, term, column)."""
    return np.tensordot(terms[:, :, None] * terms[:, None], matrix, (0, 0)).transpose(0, 2, 1, 3)


def _widened(covariance: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """The covariance once this information is taken away. Some is kept in every direction, as the fit is a maximum."""
    size = covariance.shape[0] * covariance.shape[1]
    variances, axes = np.linalg.eigh(covariance.reshape(size, size))
    root = axes * variances.clip(0) ** 0.5
    shares, directions = np.linalg.eigh(root.conj().T @ lost.reshape(size, size) @ root)
    root = root @ directions / (1 - shares).clip(_LEAST_KEPT) ** 0.5
    return (root @ root.conj().T).reshape(covariance.shape)


def _solve(
    matrix: np.ndarray, vector: np.ndarray, terms: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and their covariance, from the sources' normal equations and the prior's variances."""
    normal = _summed(matrix, terms)
    scale = np.outer(prior**0.5, prior**0.5)
    covariance = np.linalg.inv(normal.reshape(scale.shape) * scale + np.eye(prior.size)) * scale
    return (covariance @ (terms.T @ vector).ravel()).reshape(prior.shape), covariance.reshape(normal.shape)


def _from_the_others(
    matrix: np.ndarray, vector: np.ndarray, terms: np.ndarray, coefficients: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The amplitudes (source, column) at each source had it been left out, and their mean variance (source)."""
    local = np.tensordot(terms[:, :, None] * terms[:, None], covariance, ((1, 2), (0, 2)))
    undo = np.linalg.inv(np.eye(local.shape[1]) - local @ matrix)
    mean = undo @ (terms @ coefficients - (local @ vector[..., None])[..., 0])[..., None]
    return mean[..., 0], (undo @ local).diagonal(0, 1, 2).real.mean(1).clip(0)


def fit_pattern(
    spectra: CalibratorSpectra,
    data: np.ndarray,
    columns_for: Callable[[np.ndarray], np.ndarray],
    terms: np.ndarray,
    orders: np.ndarray,
) -> Fit:
    """Fits the smooth amplitudes of an instrumental effect.

    Args:
        data: (source, channel): whitened Q + iU, with 0 for flags.
        columns_for: Gives the columns (source, channel, column) from the whitened sky (source, channel). They are
            scaled so that usual amplitudes are about 0.01.
        terms: (source, term): the polynomials in position at each source, with an rms of 1.
        orders: (term): the order of each.
    """
    signal, levels, floor = np.zeros_like(data), _Levels(), _FIRST_AMPLITUDE
    same_order = orders[:, None] == orders
    for round_number in range(_ROUNDS):
        sky, sky_columns = spectra.fit_sky(data - signal)
        likelihood = _Likelihood(data, columns := columns_for(sky), sky_columns)
        if not round_number:
            without_pattern = _ln_likelihood_without_pattern(likelihood)
            prior = np.outer(_FIRST_AMPLITUDE / (1 + orders), np.ones(columns.shape[2])) ** 2
            expected, uncertainty = np.zeros((len(data), columns.shape[2])), np.zeros(len(data))
        for _ in range(_STEPS_A_ROUND):
            variance = _DEVIATIONS**2 + floor**2
            share, _ = levels.update(likelihood.ln_likelihood(expected, uncertainty[:, None] + variance))
            matrix, vector = likelihood.normal_equations(share, variance)
            coefficients, covariance = _solve(matrix, vector, terms, prior)
            expected, uncertainty = _from_the_others(matrix, vector, terms, coefficients, covariance)
            determined = 1 - np.einsum("mkmk->mk", covariance).real / prior
            prior = (same_order @ np.abs(coefficients) ** 2) / (2 * same_order @ determined).clip(1e-12)
            prior, floor = prior.clip(_LEAST_AMPLITUDE**2, 1), floor * _COOLING
        signal = (columns @ (terms @ coefficients)[..., None])[..., 0]
    ln_likelihood = likelihood.ln_likelihood(expected, uncertainty[:, None] + _DEVIATIONS**2)
    gain_chi2 = 2 * ([levels.update(ln_likelihood)[1] for _ in range(_NULL_STEPS)][-1] - without_pattern)
    weight = matrix[:, 0, 0].real
    lost = likelihood.lost_information(share, variance, terms @ coefficients)
    covariance = _widened(covariance, _summed(lost, terms))
    pull = (vector - (matrix @ expected[..., None])[..., 0])[:, 0] / weight.clip(1e-12)
    return Fit(coefficients, covariance, levels.median_deviation, gain_chi2, signal, expected[:, 0] + pull, weight)
