"""How bright a mirror image can be in a field, from a sample of its bright pixels.

In one spectrum, a faint component at minus the RM of the brightest may be sky, or the image that a cross-hand phase
makes. Such a phase gives an image to every source. So where hardly any bright pixel shows one, the few that do are sky.
"""

import numpy as np
import torch

from ...faraday.band import Band
from ...faraday.fitting.explainer import Explainer
from ...faraday.fitting.instrument import Instrument
from ...faraday.spectra import Spectra
from ...faraday.terms import CROSS_HAND
from ...faraday.terms.cross_hand import MIRROR_LIMIT
from ...faraday.terms.leakage import LEAKAGE_LIMIT

_LEAST_SNR = 30.0  # a choice: a fainter source cannot show an image under a seventh of itself
_SEEN_SNR = 4.0  # about that of the faintest image that the fit accepts
# Choices. Of the pairs of components in benchmarks/complexity.py, 0.4% pass for a source and its image.
_FEWEST_SPECTRA, _MOST_SPECTRA, _COINCIDENT_SHARE = 20, 200, 0.02
_LEAST_LIMIT = 0.03  # a choice: a phase of 20 degrees, for parts of the field that have no bright source


def _bright_spectra(polarisation: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """The indices of the spectra to fit, evenly spread among those whose power is well above that of the noise."""
    excess_power = np.nansum(np.square(np.abs(polarisation) / sigma) - 2, 0)
    bright = np.flatnonzero(excess_power > _LEAST_SNR**2)
    return bright[np.linspace(0, len(bright) - 1, min(len(bright), _MOST_SPECTRA)).astype(int)]


@torch.inference_mode()
def mirror_limit(
    band: Band,
    polarisation: np.ndarray,
    sigma: np.ndarray,
    instrumental_rm_radm2: float = 0.0,
    band_edges_hz: tuple[float, ...] = (),
) -> float:
    """Fits a sample of a field's pixels, and bounds the mirror images of the field if it finds hardly any.

    Args:
        band: The channels.
        polarisation: Q + iU of pixels that are spread evenly over the field, (channel, pixel), with NaN for flags.
        sigma: Their rms, in the same unit and shape.
        instrumental_rm_radm2, band_edges_hz: As for `Instrument`.

    Returns:
        The largest share of a source that its image may have. It is `MIRROR_LIMIT` if the sample shows images, or if
        too few of its pixels are bright and lie apart from their images.
    """
    if len(chosen := _bright_spectra(polarisation, sigma)) < _FEWEST_SPECTRA:
        return MIRROR_LIMIT
    instrument = Instrument(
        band, band.default_phi_max_radm2, torch.device("cpu"), instrumental_rm_radm2, LEAKAGE_LIMIT, band_edges_hz
    )
    response = instrument.response
    parts = (polarisation[:, chosen].real, polarisation[:, chosen].imag, sigma[:, chosen])
    spectra = Spectra.whiten(response, *(torch.tensor(np.ascontiguousarray(part, np.float32)) for part in parts))
    snr, images = [], 0
    for found in Explainer(instrument)(spectra):
        is_own_image = CROSS_HAND.confusable(found.thin.depth - response.instrumental_depth)
        can_tell = ~is_own_image & (found.thin.snr > _LEAST_SNR)
        snr += found.thin.snr[can_tell].tolist()
        images += int(found.has(CROSS_HAND.name)[can_tell].sum())
    if len(snr) < _FEWEST_SPECTRA or images > _COINCIDENT_SHARE * len(snr):
        return MIRROR_LIMIT
    # It is rounded so that a run that resumes on another processor has the same limit.
    return round(max(_SEEN_SNR / float(np.median(snr)), _LEAST_LIMIT), 2)
