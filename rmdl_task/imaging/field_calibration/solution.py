"""Solving a field's leakage and cross-hand phase, and the solution at any position and frequency.

The telescope turns the sky's P = Q + iU into (P + mirror conj(P)) / (1 + |mirror|) + leakage I. For linear feeds with a
phase between the hands, the mirror is tan^2(phase / 2), and U is lowered by the cosine of that phase.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import legendre

from ...faraday.band import Band
from ...faraday.terms.instrumental import APART
from .regression import Fit, fit_pattern
from .spectra import CalibratorSpectra

MIN_CALIBRATORS = 10
_TRIED_ORDERS, _SOURCES_PER_TERM = (2, 4, 6), 4  # of the polynomial in position. A dish's clover leaf is of order 2
# The relative size of the mean and of each further Legendre polynomial in frequency, as in the leakage term of the fit.
_RMS_BY_DEGREE = np.array([1.0, 0.5, 0.25, 0.12])
_MIRROR_SCALE, _MIRROR_DEGREES = 5.0, 3  # mirror images are about that many times as bright as leakage
_ALTERNATIONS = 2  # of the two fits. The first leakage takes up to a tenth of the mirror, and the second a hundredth
_BRIGHTEST_MIRROR = 0.4  # a phase of 65 degrees, where U would have to be multiplied by 2.3
# The most that leakage may rotate across a band: as much as a source 0.3 resolutions from RM 0. What all sources share
# and rotates more is not leakage.
_MOST_TURN_RAD = 2.3
# Of the outermost calibrator, a choice. Beyond it the polynomials are held, and their error is as large as they are.
_FARTHEST_RADII = 1.8
_RAYLEIGH_LOWEST_TENTH = 0.459  # of the modulus of a complex Gaussian with an rms of 1 in each part


def _in_frequency(freq_hz: np.ndarray, spans_hz: np.ndarray, degrees: int = len(_RMS_BY_DEGREE)) -> np.ndarray:
    """Legendre polynomials (channel, column) across each of the `spans_hz` (span, 2), and 0 in the other spans."""
    span = np.searchsorted((spans_hz[1:, 0] + spans_hz[:-1, 1]) / 2, freq_hz)
    low, high = spans_hz[span].T
    scaled_freq = ((2 * freq_hz - low - high) / np.maximum(high - low, 1)).clip(-1.2, 1.2)
    values = legendre.legvander(scaled_freq, degrees - 1) * (_RMS_BY_DEGREE * (2 * np.arange(4) + 1) ** 0.5)[:degrees]
    return np.concatenate([values * (span == number)[:, None] for number in range(len(spans_hz))], 1)


def _monomials(offset: np.ndarray, count: int) -> np.ndarray:
    """The first `count` of 1, x, y, x^2, xy, y^2, ... of the `offset` x + iy, as (term, position)."""
    x, y = offset.real.astype(np.float32), offset.imag.astype(np.float32)
    terms, latest = [np.ones_like(x)], 1
    while len(terms) < count:
        terms += [term * x for term in terms[-latest:]] + [terms[-1] * y]
        latest += 1
    return np.stack(terms[:count])


@dataclass(frozen=True, eq=False)
class LeakagePattern:
    """The leakage of Stokes I into Q + iU, as polynomials in position and frequency.

    Positions are x + iy, in the plane and the unit in which the calibrators' were given.
    """

    centre: complex
    radius: float
    spans_hz: np.ndarray
    coefficients: np.ndarray  # (monomial, column of `_in_frequency`)
    covariance: np.ndarray  # (monomial, monomial): of the mean over the band
    deviation: float  # the rms by which a typical source's leakage differs from the pattern
    most_deviation: float  # what that rms would be if even the least polarised sources showed nothing but leakage

    def at(self, freq_hz: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Evaluates the leakage.

        Args:
            freq_hz: (channel).
            position: (position): x + iy.

        Returns:
            (channel, position): the complex share of Stokes I in Q + iU.
        """
        by_channel = _in_frequency(freq_hz, self.spans_hz) @ self.coefficients.T
        return by_channel.astype(np.complex64) @ self._terms(position)[0]

    def error(self, position: np.ndarray) -> np.ndarray:
        """Returns the rms share of Stokes I that the pattern leaves in Q or U, at each `position` x + iy."""
        terms, beyond = self._terms(position)
        variance = ((self.covariance @ terms) * terms).sum(0).clip(0) + self.deviation**2
        variance[beyond] += np.abs(self.coefficients[:, 0] @ terms[:, beyond]) ** 2
        return np.sqrt(variance).astype(np.float32)

    def _terms(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The monomials (term, position), and whether each position lies beyond `_FARTHEST_RADII`."""
        offset = (position - self.centre) / self.radius
        excess = np.maximum(np.abs(offset) / _FARTHEST_RADII, 1)
        return _monomials(offset / excess, len(self.covariance)), excess > 1


@dataclass(frozen=True, eq=False)
class Mirror:
    """The effect of a cross-hand phase: a mirror image of each source at minus its RM, the same all over the field."""

    spans_hz: np.ndarray
    coefficients: np.ndarray  # (column of `_in_frequency`)

    def at(self, freq_hz: np.ndarray) -> np.ndarray:
        """Returns the complex share (channel) of the conjugate of Q + iU, at these frequencies."""
        return (_in_frequency(freq_hz, self.spans_hz, _MIRROR_DEGREES) @ self.coefficients).astype(np.complex64)

    def phase_deg(self, freq_hz: np.ndarray) -> np.ndarray:
        """Returns the size of the phase between the hands (channel). Its sign would need Stokes V."""
        return np.degrees(2 * np.arctan(np.abs(self.at(freq_hz)) ** 0.5))


@dataclass(frozen=True, eq=False)
class FieldSolution:
    """The solved effects, each None unless the sources show it. The last three arrays are (calibrator)."""

    leakage: LeakagePattern | None
    mirror: Mirror | None
    freq_hz: np.ndarray  # the channels on which it was solved
    position: np.ndarray
    measured: np.ndarray  # each calibrator's own complex leakage, as a mean over the band
    weight: np.ndarray  # the inverse variance of that


def _terms_in_position(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns polynomials (source, term) that are orthogonal over the sources, their orders and their coefficients."""
    most = max(
        order for order in _TRIED_ORDERS if (order + 1) * (order + 2) / 2 <= max(6, len(offset) / _SOURCES_PER_TERM)
    )
    orders = np.repeat(np.arange(most + 1), np.arange(most + 1) + 1)
    monomials = _monomials(offset, len(orders)).T.astype(float)
    # The ridge is for sources that lie along a line.
    factors = np.linalg.inv(np.linalg.cholesky(monomials.T @ monomials / len(offset) + 1e-6 * np.eye(len(orders)))).T
    return monomials @ factors, orders, factors


def _turn_rad(pattern: np.ndarray) -> float:
    """How far a `pattern` (source, channel) typically rotates in the Q-U plane from the first channel to the last."""
    return float(np.abs(np.angle((pattern[:, 1:] * pattern[:, :-1].conj()).sum(0)).sum()))


def _fit_leakage(
    spectra: CalibratorSpectra, freq_hz: np.ndarray, spans_hz: np.ndarray, position: np.ndarray
) -> tuple[LeakagePattern, Fit] | None:
    """Fits the leakage. It is None unless it is significant and lies at RM 0."""
    centre, shapes = complex(position.mean()), _in_frequency(freq_hz, spans_hz)
    radius = float(np.abs(position - centre).max())
    terms, orders, factors = _terms_in_position((position - centre) / radius)
    tried = [order for order in _TRIED_ORDERS if order <= orders[-1]]
    if not (
        fit := fit_pattern(
            spectra, lambda calibrators, _: calibrators.stokes_i[..., None] * shapes, terms, orders, tried
        )
    ):
        return None
    pattern = fit.at(terms)[0] @ shapes.T
    if min(_turn_rad(pattern[:, (low <= freq_hz) & (freq_hz <= high)]) for low, high in spans_hz) > _MOST_TURN_RAD:
        return None
    factors = factors[: len(fit.coefficients), : len(fit.coefficients)]
    covariance = factors @ fit.covariance[:, 0, :, 0].real @ factors.T
    leftover_share = ((spectra.data - fit.signal) * spectra.stokes_i).sum(1) / (spectra.stokes_i**2).sum(1)
    deviations = fit.deviation, float(np.quantile(np.abs(leftover_share), 0.1)) / _RAYLEIGH_LOWEST_TENTH
    return LeakagePattern(centre, radius, spans_hz, factors @ fit.coefficients, covariance, *deviations), fit


def _fit_mirror(
    spectra: CalibratorSpectra, freq_hz: np.ndarray, spans_hz: np.ndarray
) -> tuple[Mirror, np.ndarray] | None:
    """Fits the mirror to the bright sources that lie apart from their images. Also returns its whitened signal."""
    if (useful := spectra.far_from_zero(APART / 2)).sum() < MIN_CALIBRATORS / 2:
        return None
    shapes, signal = _MIRROR_SCALE * _in_frequency(freq_hz, spans_hz, _MIRROR_DEGREES), 0 * spectra.data
    constant = np.ones((useful.sum(), 1)), np.zeros(1, int), [0]
    if not (fit := fit_pattern(spectra.take(useful), lambda _, sky: sky.conj()[..., None] * shapes, *constant)):
        return None
    mirror, signal[useful] = Mirror(spans_hz, _MIRROR_SCALE * fit.coefficients[0]), fit.signal
    size = np.abs(mirror.at(freq_hz))
    shared_by_all = size.mean() > 2 * _MIRROR_SCALE * fit.deviation  # as the effect of a phase must be
    return (mirror, signal) if shared_by_all and size.max() < _BRIGHTEST_MIRROR else None


def solve_field(
    band: Band,
    polarisation: np.ndarray,
    sigma: np.ndarray,
    stokes_i: np.ndarray,
    position: np.ndarray,
    band_edges_hz: tuple[float, ...] = (),
    with_leakage: bool = True,
) -> FieldSolution:
    """Solves the leakage and the mirror from at least `MIN_CALIBRATORS` compact, separate sources.

    Args:
        band: The channels.
        polarisation: (channel, source): Q + iU as the telescope measured it, with the ionosphere still in it, and NaN
            for flags.
        sigma, stokes_i: (channel, source): the rms of Q or U, and Stokes I, in the same unit.
        position: (source): x + iy in any flat projection.
        band_edges_hz: Frequencies that separate bands, each of which has its own solution.
        with_leakage: False if the leakage has been removed, so that only the mirror is sought.
    """
    spectra, freq_hz = CalibratorSpectra.of(band, polarisation, sigma, stokes_i), band.freq_hz
    spans_hz = np.array(
        [(part[0], part[-1]) for part in np.split(freq_hz, freq_hz.searchsorted(band_edges_hz)) if len(part)]
    )
    leakage = _fit_leakage(spectra, freq_hz, spans_hz, position) if with_leakage else None
    mirror = None
    for _ in range(_ALTERNATIONS):
        mirror = _fit_mirror(spectra.less(leakage[1].signal if leakage else 0), freq_hz, spans_hz)
        if not (mirror and with_leakage):
            break
        if not (leakage := _fit_leakage(spectra.less(mirror[1]), freq_hz, spans_hz, position)):
            break
    per_calibrator = (leakage[1].measured, leakage[1].weight) if leakage else (0 * position, np.zeros(len(position)))
    return FieldSolution(
        leakage[0] if leakage else None, mirror[0] if mirror else None, freq_hz, position, *per_calibrator
    )
