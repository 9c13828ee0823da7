"""The steps from the means round each source to its spectrum, with its errors and flags."""

from dataclasses import dataclass, replace

import numpy as np

from ...faraday.flags import Flag
from .aperture import CORE_BEAMS, PLACE_COVER, Aperture, Means
from .diffuse import follow_diffuse
from .gaussians import Layout, distance
from .ring import MIN_PROBES, Ring, power
from .separation import Separated, separate
from .sums import Channels, Syntheses
from .surroundings import find_surroundings

_FLAT_AREA = 4.0  # times a point source's area. A curved surface under a larger source would follow the source itself
# What the neighbours add is taken to be known to this share, which an error of 0.003 beams in a position, or of 0.2% in
# the beam's width, gives at one beam. A source is mixed if that exceeds both its noise and this share of its own flux.
_REMOVAL_ERROR, _MIXED_SHARE = 0.01, 0.05


@dataclass
class Extracted:
    """One source's spectrum, in the cube's unit: the peak that a point source of its total flux would have.

    Spectra are (channel), with NaN for blanks. `polarisation` is Q + iU, `total` is Stokes I, and `sigma` and `sigma_i`
    are their rms.
    """

    polarisation: np.ndarray
    sigma: np.ndarray
    total: np.ndarray
    sigma_i: np.ndarray
    used: np.ndarray  # (place): the probes that gave the background
    gaussians: np.ndarray  # of `GAUSSIAN`: the source, and the neighbours that were fitted with it
    flags: int
    confusion: float  # the factor in `sigma` for what is left of diffuse emission and of neighbours
    noise_gain: float  # the error of its flux over that of a lone point source
    area_ratio: float  # its total flux over its peak in the means
    neighbours: int  # those fitted within 2 beams
    unlisted_neighbours: int  # those of them that are not in the list


def _with_widened_errors(separated: Separated, diffuse: np.ndarray | float) -> tuple[Separated, np.ndarray, np.ndarray]:
    """Widens the errors for leftover neighbours and by the factor `diffuse` (source)."""
    # What is left adds up over the band. The whole factor (source) is returned too, with a mask of the mixed sources.
    variance = np.where(separated.sigma > 0, separated.sigma, np.nan) ** 2
    source_snr, removed_snr = (
        np.sqrt(np.nansum(power(values) / variance, 1)) for values in (separated.flux, separated.removed)
    )
    leftover_snr = _REMOVAL_ERROR * removed_snr
    factor, mixed = np.hypot(diffuse, leftover_snr), leftover_snr > np.maximum(diffuse, _MIXED_SHARE * source_snr)
    return replace(separated, sigma=factor[:, None] * separated.sigma), factor, mixed


def extract_spectra(
    aperture: Aperture,
    layout: Layout,
    means: dict[str, Means],
    syntheses: Syntheses,
    listed: np.ndarray,
    subtract: bool,
) -> list[Extracted]:
    """Measures each source's spectrum and its errors. It does not depend on which sources are measured with it.

    Args:
        aperture: The pattern of places round a source.
        layout: Where the means lie, from `Aperture.empty_means`.
        means: Those of "Q", "U" and, if there is one, "I", filled in for all channels, in the cube's unit.
        syntheses: The RM syntheses of the band.
        listed: (source, slot) of `GAUSSIAN`: each source, then the listed ones that reach its ring, nearest first.
        subtract: Whether the background is subtracted.

    Returns:
        An entry for each source, in the same order.
    """
    ring, polarisation = Ring(aperture), Channels.of(means["Q"], means["U"])
    total = Channels.of(means["I"]) if "I" in means else None
    surroundings = find_surroundings(ring, layout, listed, polarisation, total, syntheses)
    gaussians, area = surroundings.gaussians, layout.area_ratio(surroundings.gaussians)[:, 0]
    may_curve = subtract & (area < _FLAT_AREA)
    background = follow_diffuse(
        ring, surroundings.equations, surroundings.diffuse, surroundings.intact, may_curve, subtract
    )

    # With one surface for I, Q and U, what the ring takes of a source leaves its fraction as it is.
    equations, seen = replace(surroundings.equations, terms=background.terms), polarisation.seen
    separated = separate(ring, equations, polarisation, background.correlation, subtract)
    diffuse = background.confusion(np.nansum(surroundings.weight**2 * separated.probe_variance, 1)) if subtract else 1.0
    separated, confusion, mixed = _with_widened_errors(separated, diffuse)
    if total:
        separated_i = separate(ring, equations, total, background.correlation, subtract)
        separated_i, _, mixed_i = _with_widened_errors(separated_i, 1)
        flux_i, sigma_i, mixed = separated_i.flux, separated_i.sigma, mixed | mixed_i
    else:  # in Q and U alone, a large source looks like diffuse emission
        (flux_i, sigma_i), mixed = np.full((2, *seen.shape), np.nan), mixed | background.centred

    at_edge = ((polarisation.cover < PLACE_COVER) & seen).sum(1) > seen.sum(1) / 2
    at_edge |= ~polarisation.usual[:, ring.innermost].all(1) | (equations.probes.sum(1) < MIN_PROBES)
    near = (distance(gaussians) < CORE_BEAMS)[:, 1:]
    columns = {
        "polarisation": separated.flux,
        "sigma": separated.sigma,
        "total": flux_i,
        "sigma_i": sigma_i,
        "used": equations.probes,
        "gaussians": [slots[slots["present"]] for slots in gaussians],
        "flags": seen.any(1) * (int(Flag.EDGE) * at_edge | int(Flag.BLENDED) * (mixed | surroundings.mixed)),
        "confusion": confusion,
        "noise_gain": background.noise_gain,
        "area_ratio": area,
        "neighbours": near.sum(1),
        "unlisted_neighbours": (near & gaussians["unlisted"][:, 1:]).sum(1),
    }
    return [Extracted(**{name: values[source] for name, values in columns.items()}) for source in range(len(listed))]
