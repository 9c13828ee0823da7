"""The noise of a single spectrum that comes without errors."""

import numpy as np

from ...faraday.band import Band
from ...faraday.synthesis import RMSynthesis

MIN_CHANNELS_FOR_NOISE = 8
# A block of this many channels gives its own level to 5%, so that the noise may change across the band.
_BLOCK_CHANNELS = 96
# With fewer channels than this, a complex source cannot be told from noise, and Stokes V is trusted alone.
_FEW_CHANNELS = 32
_FALSE_COMPONENT_RATE = 0.05


def _residual_rms(freq_hz: np.ndarray, values: np.ndarray) -> float:
    """The rms of the real and of the imaginary part, once all that stands out has been projected out."""
    # Differences between channels would count Faraday rotation as noise. So thin components and single bad channels are
    # removed in turn, by orthogonal least squares, for as long as the best one passes an F test.
    band, count = Band.of(freq_hz), len(freq_hz)
    reach = 2 * band.default_phi_max_radm2
    depths = np.arange(-reach, reach, band.resolution_radm2 / 4)
    synthesis = RMSynthesis.plain(band, depths)

    def overlaps(spectrum: np.ndarray) -> np.ndarray:
        """Its squared inner products with the candidates: thin sources and then single channels, of unit norm."""
        return np.abs(np.r_[synthesis(spectrum) / count**0.5, spectrum]) ** 2

    residual, dof, removed = values.astype(complex), count, np.zeros((count, 0), complex)
    norms_sq = np.ones(len(depths) + count)  # of each candidate's part that is orthogonal to those removed
    while dof > count // 2 and (power := np.vdot(residual, residual).real) > 0:
        gains = overlaps(residual) / np.maximum(norms_sq, 1e-12)
        best = gains.argmax()
        # Half of the candidates count as independent trials, since the depths are oversampled.
        if len(gains) / 2 * max(0, 1 - gains[best] / power) ** (dof - 1) > _FALSE_COMPONENT_RATE:
            break
        candidate = synthesis.templates[:, best] if best < len(depths) else np.arange(count) == best - len(depths)
        removed = np.linalg.qr(np.c_[removed, candidate])[0]
        residual = residual - removed @ (removed.conj().T @ residual)
        norms_sq, dof = norms_sq - overlaps(removed[:, -1]), dof - 1
    return float(np.linalg.norm(residual) / (2 * dof) ** 0.5)


def noise_from_scatter(freq_hz: np.ndarray, polarisation: np.ndarray, v: np.ndarray | None) -> np.ndarray:
    """Estimates the rms of Q and of U in each channel from the scatter of the spectrum itself.

    Stokes V gives the level, unless Q and U scatter more, as they do around a bright source.

    Args:
        freq_hz: (channel): distinct, in any order.
        polarisation: (channel): Q + iU, all finite.
        v: (channel): Stokes V, all finite and in the same unit; or None.

    Returns:
        (channel), in that unit.
    """
    noise = np.empty(len(freq_hz))
    for block in np.array_split(np.argsort(freq_hz), max(1, len(freq_hz) // _BLOCK_CHANNELS)):
        levels = [] if v is None else [2**0.5 * _residual_rms(freq_hz[block], v[block])]
        if v is None or len(block) >= _FEW_CHANNELS:
            levels.append(_residual_rms(freq_hz[block], polarisation[block]))
        # A model has no noise, but the analysis has only single precision.
        noise[block] = max(*levels, 1e-5 * np.abs(polarisation[block]).mean())
    return noise
