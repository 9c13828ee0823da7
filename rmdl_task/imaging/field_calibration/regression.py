"""The pattern of an instrumental effect over the field: polynomials in position, with cross-validation.

The fit is expectation maximisation, in which each source's levels are judged against the solution of all the others.
Each order and column has its own prior, which falls to 0 if the data do not ask for it (MacKay 1992).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from .likelihood import DEVIATIONS, Levels, Likelihood, learned_ln_likelihood
from .spectra import CalibratorSpectra

# The columns (source, channel, column) of an effect in these spectra, whose sky (source, channel) is given.
# They are scaled so that usual amplitudes are about 0.01.
Effect = Callable[[CalibratorSpectra, np.ndarray], np.ndarray]
_FIRST_AMPLITUDE = 0.02  # the starting rms of each order's prior, as for the leakage of a dish at half power
_LEAST_AMPLITUDE = 1e-5  # the floor of that rms, from which an order can still grow back
# Deviations are at first taken to be at least `_FIRST_AMPLITUDE`, so that no chance alignment traps the fit. That floor
# falls by this factor in each step, to 7e-5. Each round of steps fits the sky again.
_ANNEALING_FACTOR, _ROUNDS, _STEPS_PER_ROUND = 0.6, 4, 3
# The fall in the cross-validated chi^2 that is needed for any pattern, which is about 4 sigma, and for a higher order.
_LEAST_GAIN_CHI2, _LEAST_FURTHER_CHI2 = 16.0, 6.0
# The significance with which the sources must prefer a pattern to its opposite. The folds share their sources, so this
# is 3.2 true sigma.
_LEAST_PREFERENCE_SIGMA = 4.5
_UNANIMOUS_SHARE, _UNANIMOUS_SIGMA = 0.7, 2.5  # a few sources cannot reach that, but they can nearly all agree
_MOST_PREFERENCE = 10.0  # in the log likelihood of one source, so that a few bright ones are not the whole test
# The least factor on the covariance, fitted to simulated fields where the jackknife asks for less.
_LEAST_WIDENING = 1.7
# Of the sources. Fewer that lie far from RM 0 may all be the second components of complex ones.
_LEAST_INFORMATIVE_SHARE = 0.1
_FOLDS, _FOLDS_OF_MANY, _MANY_SOURCES = 5, 2, 150
_LEAST_INFORMATIVE_DEPTH = 0.7  # resolutions: nearer to RM 0, a source's own polarisation could pass for a deviation
_COMPLEX_SHARE = 0.3  # of bright sources have further components, which may lie at RM 0


@dataclass(frozen=True)
class Fit:
    """A fitted pattern. Its terms are the lowest polynomials in position."""

    coefficients: np.ndarray  # (term, column)
    covariance: np.ndarray  # (term, column, term, column)
    signal: np.ndarray  # (source, channel): the pattern in each source's whitened spectrum
    measured: np.ndarray  # (source): each source's own amplitude of the first column
    weight: np.ndarray  # (source): the inverse variance of that
    deviation: float  # of a typical source from the pattern, as far as the sources show any

    def at(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the amplitudes (source, column) and their covariance, for polynomials `terms` (source, term)."""
        terms = terms[:, : len(self.coefficients)]
        return terms @ self.coefficients, _covariance_at_sources(terms, self.covariance)


def _covariance_at_sources(terms: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The covariance (source, column, column) of the amplitudes at each source."""
    return np.tensordot(terms[:, :, None] * terms[:, None], covariance, ((1, 2), (0, 2)))


def _mean_variance(covariance: np.ndarray) -> np.ndarray:
    return np.asarray(covariance.diagonal(0, 1, 2).real.mean(1).clip(0))


def _solve(
    matrix: np.ndarray, vector: np.ndarray, terms: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Solves for the coefficients and their covariance, from the normal equations and the prior's variances."""
    normal = np.tensordot(terms[:, :, None] * terms[:, None], matrix, (0, 0)).transpose(0, 2, 1, 3)
    scale = np.outer(prior**0.5, prior**0.5)
    covariance = np.linalg.inv(normal.reshape(scale.shape) * scale + np.eye(prior.size)) * scale
    return (covariance @ (terms.T @ vector).ravel()).reshape(prior.shape), covariance.reshape(normal.shape)


def _usual_deviation(ln_likelihood: np.ndarray) -> float:
    """The least deviation that suits most sources to 1 sigma, from their log likelihoods (source, deviation)."""
    likelihood = special.softmax(ln_likelihood, 1)
    total = np.log((1 - _COMPLEX_SHARE) * likelihood + _COMPLEX_SHARE / len(DEVIATIONS)).sum(0)
    return float(DEVIATIONS[np.argmax(total > total.max() - 0.5)])


def _fit(spectra: CalibratorSpectra, effect: Effect, terms: np.ndarray, orders: np.ndarray) -> Fit:
    """Fits the pattern and the sources' own polarisation in turn."""
    signal, levels, floor, same_order = 0 * spectra.data, Levels(), _FIRST_AMPLITUDE, orders[:, None] == orders
    for round_number in range(_ROUNDS):
        sky, sky_columns = spectra.less(signal).fit_sky()
        likelihood = Likelihood(spectra.data, columns := effect(spectra, sky), sky_columns)
        if not round_number:
            prior = np.outer(_FIRST_AMPLITUDE / (1 + orders), np.ones(columns.shape[2])) ** 2
            expected, uncertainty = np.zeros((len(spectra), columns.shape[2])), np.zeros(len(spectra))
        for _ in range(_STEPS_PER_ROUND):
            ln_likelihood = likelihood.ln_likelihood(expected, uncertainty + floor**2)
            matrix, vector = likelihood.normal_equations(levels.update(ln_likelihood)[0], floor**2)
            coefficients, covariance = _solve(matrix, vector, terms, prior)
            # The amplitudes at each source had it been left out, and their variance.
            local_covariance = _covariance_at_sources(terms, covariance)
            leave_one_out = np.linalg.inv(np.eye(matrix.shape[1]) - local_covariance @ matrix)
            expected = (leave_one_out @ ((terms @ coefficients)[..., None] - local_covariance @ vector[..., None]))[
                ..., 0
            ]
            uncertainty = _mean_variance(leave_one_out @ local_covariance)
            # MacKay's update of the priors, from how well the data determine each coefficient.
            determined = 1 - np.einsum("mkmk->mk", covariance).real / prior
            prior = (same_order @ np.abs(coefficients) ** 2) / (2 * same_order @ determined).clip(1e-12)
            prior, floor = prior.clip(_LEAST_AMPLITUDE**2, 1), floor * _ANNEALING_FACTOR
        signal = (columns @ (terms @ coefficients)[..., None])[..., 0]
    informative = spectra.less(signal).far_from_zero(_LEAST_INFORMATIVE_DEPTH)
    informative &= informative.mean() >= _LEAST_INFORMATIVE_SHARE
    weight = matrix[:, 0, 0].real
    gradient = vector - (matrix @ expected[..., None])[..., 0]
    measured = expected[:, 0] + gradient[:, 0] / weight.clip(1e-12)
    deviation = _usual_deviation(levels.by_deviation(ln_likelihood)[informative])
    return Fit(coefficients, covariance, signal, measured, weight, deviation)


def _ln_likelihood_of(
    spectra: CalibratorSpectra, effect: Effect, signal: np.ndarray, amplitudes: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """The log likelihood (source) of these amplitudes (source, column), given their variance and their signal."""
    sky, sky_columns = spectra.less(signal).fit_sky()
    return learned_ln_likelihood(
        Likelihood(spectra.data, effect(spectra, sky), sky_columns).ln_likelihood(amplitudes, variance)
    )


def _cross_validated(
    spectra: CalibratorSpectra, effect: Effect, terms: np.ndarray, orders: np.ndarray
) -> tuple[float, np.ndarray]:
    """Fits all but one fold of the sources in turn, and judges each source by the fit that has not seen it.

    Returns:
        Twice the log likelihood, or minus infinity if the sources do not prefer the pattern to its opposite; and the
        jackknife variance (source) of the first amplitude.
    """
    folds = _FOLDS_OF_MANY if len(spectra) > _MANY_SOURCES else _FOLDS
    fold, sources = np.arange(len(spectra)) % folds, np.arange(len(spectra))
    fits = (_fit(spectra.take(fold != left_out), effect, terms[fold != left_out], orders) for left_out in range(folds))
    amplitudes, covariances = map(np.array, zip(*(fit.at(terms) for fit in fits), strict=True))
    expected, uncertainty = amplitudes[fold, sources], _mean_variance(covariances[fold, sources])
    signal = (effect(spectra, spectra.fit_sky()[0]) @ expected[..., None])[..., 0]
    with_pattern, with_opposite = (
        _ln_likelihood_of(spectra, effect, sign * signal, sign * expected, uncertainty) for sign in (1, -1)
    )
    # The sky's angles are random, so without an effect the opposite of any pattern suits a source just as well. That
    # holds even where the sky is not as `Likelihood` takes it, and a false pattern would seem to gain.
    preference = (with_pattern - with_opposite).clip(-_MOST_PREFERENCE, _MOST_PREFERENCE)
    unanimous = max(_UNANIMOUS_SHARE * np.abs(preference).sum(), _UNANIMOUS_SIGMA * np.linalg.norm(preference))
    significant = preference.sum() > min(unanimous, _LEAST_PREFERENCE_SIGMA * np.linalg.norm(preference))
    return 2 * with_pattern.sum() if significant else -np.inf, (folds - 1) * amplitudes[..., 0].var(0) / 2


def fit_pattern(
    spectra: CalibratorSpectra, effect: Effect, terms: np.ndarray, orders: np.ndarray, tried_orders: Sequence[int]
) -> Fit | None:
    """Fits the smooth amplitudes of an effect. None unless they predict sources that the fit has not seen.

    Args:
        spectra: The calibrators'.
        effect: Gives the effect's columns in those spectra.
        terms: (source, term): the polynomials in position at each source, with an rms of 1.
        orders: (term): the order of each, ascending.
        tried_orders: Each is tried as long as the one before has improved the fit.
    """
    zeros = np.zeros((len(spectra), effect(spectra, spectra.data).shape[2]))
    score_to_beat, best = (
        2 * _ln_likelihood_of(spectra, effect, 0 * spectra.data, zeros, zeros[:, 0]).sum() + _LEAST_GAIN_CHI2,
        None,
    )
    for used in (orders <= order for order in tried_orders):
        score, jackknife_variance = _cross_validated(spectra, effect, terms[:, used], orders[used])
        if score < score_to_beat:
            break
        score_to_beat, best = score + _LEAST_FURTHER_CHI2, (used, jackknife_variance)
    if best is None:
        return None
    fit = _fit(spectra, effect, terms[:, best[0]], orders[best[0]])
    # The fit takes each source's levels as known, so its own errors are too small where they are in doubt.
    understated = np.median(best[1] / fit.at(terms)[1][:, 0, 0].real)
    return replace(fit, covariance=fit.covariance * max(_LEAST_WIDENING, float(understated)))
