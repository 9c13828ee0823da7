"""The likelihood of an instrumental effect in one calibrator, with the source's own polarisation integrated out.

The whitened Q + iU of a source is

    sky + columns (amplitudes + deviation) + noise.

The columns are a few spectra, such as Stokes I times polynomials in frequency, and the complex amplitudes are those of
the field's pattern. The sky is one component of random angle. Its kind, and the size of the source's deviation from the
pattern, are each drawn from a few levels, whose shares are learned from the field. So unpolarised sources and those far
from RM 0 count most, and a complex source hardly counts. Every rms here is that of a real or an imaginary part.
"""

import numpy as np
from scipy import special

# The priors of the sky's three columns. A thin source may be 0.15 resolutions from its peak, or have an index that is
# not that of Stokes I; a thick one has emission within half a resolution. The first kind is unpolarised.
_THIN, _THICK = np.array([1.0, 0.3, 0.03]), np.array([1.0, 1.0, 0.4])
_SKIES = np.array(
    [0 * _THIN, *np.outer([0.002, 0.006, 0.02, 0.06, 0.2], _THIN), *np.outer([0.005, 0.02, 0.08], _THICK)]
)
DEVIATIONS = np.array([0, 0.0003, 0.0007, 0.0015, 0.003, 0.007, 0.02])
_LEARNING_STEPS = 12


class Likelihood:
    """Each source's likelihood as a function of its amplitudes, with each kind of sky integrated out.

    chi^2 is `constant` - 2 Re(a^H `projection`) + sum(`information` |a|^2), for the amplitudes a along `axes`.
    Arrays are (source, sky, ...).
    """

    def __init__(self, data: np.ndarray, columns: np.ndarray, sky_columns: np.ndarray) -> None:
        """Integrates out the sky.

        Args:
            data: (source, channel): Q + iU over their noise.
            columns: (source, channel, column): the effect's spectra, over the same noise.
            sky_columns: (source, channel, 3): those of the sky, from `CalibratorSpectra.fit_sky`.
        """
        count, all_columns = columns.shape[2], np.concatenate([columns, data[..., None], sky_columns], 2)
        gram = (all_columns.conj().mT @ all_columns)[:, None]
        sky_precision = np.eye(3) + gram[..., -3:, -3:] * _SKIES[:, None] * _SKIES[..., None]
        cross = gram[..., :-3, -3:] * _SKIES[:, None]
        marginal_gram = gram[..., :-3, :-3] - cross @ np.linalg.solve(sky_precision, cross.conj().mT)
        information, self.axes = np.linalg.eigh(marginal_gram[..., :count, :count])
        self.information = information.clip(0)
        self.projection = np.einsum("sfka,sfk->sfa", self.axes.conj(), marginal_gram[..., :count, count])
        self.constant = marginal_gram[..., count, count].real + 2 * np.linalg.slogdet(sky_precision)[1]

    def ln_likelihood(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Computes the log likelihood, as (source, sky, deviation).

        The amplitudes have this `mean` (source, column) and `variance` (source).
        """
        mean_along_axes = np.einsum("sfka,sk->sfa", self.axes.conj(), mean)
        gradient = self.projection - self.information * mean_along_axes
        chi2 = self.constant - (mean_along_axes.conj() * (self.projection + gradient)).real.sum(2)
        variance = (variance[:, None] + DEVIATIONS**2)[:, None]
        widening = 1 + variance * self.information.transpose(2, 0, 1)[..., None]
        chi2_reduction = variance * (np.abs(gradient).transpose(2, 0, 1)[..., None] ** 2 / widening).sum(0)
        return -0.5 * (chi2[..., None] - chi2_reduction) - np.log(widening.prod(0))

    def normal_equations(self, share: np.ndarray, variance: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the matrix (source, column, column) and the vector (source, column) for the amplitudes.

        They are averaged over the levels, with the probabilities `share` (source, sky, deviation). `variance` is added
        to that of each deviation.
        """
        axis_weight = (share[:, :, None] / (1 + (variance + DEVIATIONS**2) * self.information[..., None])).sum(3)
        matrix = (self.axes * (axis_weight * self.information)[:, :, None] @ self.axes.conj().mT).sum(1)
        return matrix, np.einsum("sfka,sfa->sk", self.axes, axis_weight * self.projection)


class Levels:
    """The shares of the sources that have each kind of sky, and each deviation."""

    def __init__(self) -> None:
        self.skies, self.deviations = (np.ones(len(levels)) / len(levels) for levels in (_SKIES, DEVIATIONS))

    def update(self, ln_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes one step of expectation maximisation, from the log likelihoods (source, sky, deviation).

        Returns:
            Each source's probability of each pair of levels, in the same shape; and its log likelihood (source).
        """
        highest = ln_likelihood.max((1, 2), keepdims=True)
        share = np.exp(ln_likelihood - highest) * np.outer(self.skies, self.deviations)
        share /= (total := share.sum((1, 2), keepdims=True))
        # Half a source at each level keeps any from being ruled out for good.
        counts = share.sum((0, 2)) + 0.5, share.sum((0, 1)) + 0.5
        self.skies, self.deviations = (count / count.sum() for count in counts)
        return share, (np.log(total) + highest).ravel()

    def by_deviation(self, ln_likelihood: np.ndarray) -> np.ndarray:
        """Averages the likelihood over the kinds of sky, and returns its logarithm (source, deviation)."""
        return np.asarray(special.logsumexp(ln_likelihood + np.log(self.skies)[:, None], 1))


def learned_ln_likelihood(ln_likelihood: np.ndarray) -> np.ndarray:
    """Returns each source's log likelihood, from (source, sky, deviation), with the shares of the levels fitted."""
    levels = Levels()
    for _ in range(_LEARNING_STEPS):
        by_source = levels.update(ln_likelihood)[1]
    return by_source
