"""The spectrum of one source: its weighted mean, less the background, with the noise of its ring."""

from dataclasses import dataclass, field

import numpy as np

from ...faraday.band import Band
from ...faraday.flags import Flag
from ...faraday.synthesis import RMSynthesis
from .aperture import CLEAR_BEAMS, Aperture, Means
from .ring import BAND_SUM, MIN_PROBES, Background, Ring, diffuse_synthesis

# The share of the weight that must be on valid pixels. A source on the image's last row has about 0.6.
_SOURCE_COVER, _PROBE_COVER = 0.4, 0.7
_WANTED_PROBES = 2 * MIN_PROBES  # in a crowd, those farthest from any source make up this number


@dataclass
class Extracted:
    """One source, in the cube's unit at each channel's own beam. Arrays are (channel), with NaN for blanks."""

    polarisation: np.ndarray
    sigma: np.ndarray
    total: np.ndarray
    sigma_i: np.ndarray
    used: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # (probe): those that gave the background
    flags: int = 0
    confusion: float = 1.0  # the factor in `sigma` for diffuse emission that the background does not follow


def _valid(means: Means, source: int) -> tuple[np.ndarray, np.ndarray]:
    """The source (channel) and its probes (channel, probe), NaN where too many of their pixels are blank."""
    value, cover, blank = means.value[:, source], means.cover[:, source], np.float32(np.nan)
    return np.where(cover[:, 0] >= _SOURCE_COVER, value[:, 0], blank), np.where(
        cover[:, 1:] >= _PROBE_COVER, value[:, 1:], blank
    )


def _flux(value: np.ndarray, level: np.ndarray | float, means: Means, source: int) -> np.ndarray:
    return (value - level) / means.gain[:, source]


def _error(background: Background, means: Means, source: int, subtract: bool) -> np.ndarray:
    own = 1 / means.cover[:, source, 0].clip(_SOURCE_COVER)
    return np.sqrt(background.variance * (own + subtract * background.level_share)) / means.gain[:, source]


def _extract(
    ring: Ring, synthesis: RMSynthesis, means: dict[str, Means], source: int, clearance: np.ndarray, subtract: bool
) -> Extracted:
    (q, q_ring), (u, u_ring) = _valid(means["Q"], source), _valid(means["U"], source)
    centre, probes = q + 1j * u, q_ring + np.complex64(1j) * u_ring
    blank = np.full(len(centre), np.nan)
    if not (seen := np.isfinite(centre)).any():
        return Extracted(blank, blank, blank, blank)

    present = np.isfinite(probes[seen]).mean(0) >= 0.5
    farthest = np.sort(clearance[present])[-_WANTED_PROBES:].min(initial=np.inf)
    used = present & (clearance >= min(0.999 * CLEAR_BEAMS, farthest))
    cut = not present[ring.inner].all() or np.median(means["Q"].cover[seen, source, 0]) < _PROBE_COVER
    value, around = _valid(means["I"], source) if "I" in means else (blank, blank)
    extended, few = "I" in means and ring.is_extended(around, used, value), used.sum() < MIN_PROBES
    flags = Flag.EDGE * bool(cut or few) | Flag.BLENDED * bool(extended or farthest < 0.999 * CLEAR_BEAMS)
    if extended:
        used = used & ~ring.near
    if not few and "I" in means:
        used = ring.clip(around, used, BAND_SUM)
    if not few:
        used = ring.clip(probes, used, synthesis)

    if subtract:
        # A curved surface under an extended source would follow the source itself.
        background, confusion = ring.diffuse(probes, used, centre, synthesis, may_curve=not extended)
    else:
        background, confusion = ring.fit(probes, used), 1.0
    level = background.level if subtract else 0j
    polarisation = _flux(q, np.real(level), means["Q"], source) + 1j * _flux(u, np.imag(level), means["U"], source)
    sigma, total, sigma_i = confusion * _error(background, means["Q"], source, subtract), blank, blank
    if "I" in means:
        # With the same surface, what the ring takes of the source itself leaves its fraction as it is.
        background = ring.fit(around, background.used, background.terms)
        total = _flux(value, background.level if subtract else 0.0, means["I"], source)
        sigma_i = _error(background, means["I"], source, subtract)
    return Extracted(polarisation, sigma, total, sigma_i, background.used, int(flags), confusion)


def extract_spectra(
    aperture: Aperture, means: dict[str, Means], band: Band, clearance_beams: np.ndarray, subtract: bool
) -> list[Extracted]:
    """Measures each source's spectrum and its errors. It depends on the other sources only by where they are.

    Args:
        means: Those of "Q", "U" and, if there is one, "I", filled in for all channels.
        clearance_beams: (source, probe): the distance from each probe to the nearest listed source.
        subtract: Whether the background is subtracted.
    """
    ring, synthesis = Ring(aperture.probes_beams, aperture.correlation), diffuse_synthesis(band)
    return [_extract(ring, synthesis, means, *source, subtract) for source in enumerate(clearance_beams)]
