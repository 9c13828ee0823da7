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

_FLAT_AREA = 4.0  # times a point's. A curved surface under a larger source would follow the source itself
# What the neighbours add is taken to be known to this share, which an error of 0.003 beams in a position, or of 0.2% in
# the beam's width, gives at one beam. A source is mixed if that exceeds both its noise and this share of its own flux.
_REMOVAL_ERROR, _MIXED_SHARE = 0.01, 0.05


@dataclass
class Extracted:
    """One source, as the peak that a point of its flux has in the cube. Spectra are (channel), with NaN for blanks."""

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


def _with_widened_errors(found: Separated, diffuse: np.ndarray | float) -> tuple[Separated, np.ndarray, np.ndarray]:
    """Adds what may be left of the neighbours to the factor `diffuse` (source), and widens the errors by the result.

    What is left adds up over the band. Also returns that factor, and whether the source is mixed: (source) each.
    """
    variance = np.where(found.sigma > 0, found.sigma, np.nan) ** 2
    own, removed = (np.sqrt(np.nansum(power(values) / variance, 1)) for values in (found.flux, found.removed))
    factor, mixed = np.hypot(diffuse, left := _REMOVAL_ERROR * removed), left > np.maximum(diffuse, _MIXED_SHARE * own)
    return replace(found, sigma=factor[:, None] * found.sigma), factor, mixed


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
        layout: Where the means lie, from `Aperture.empty_means`.
        means: Those of "Q", "U" and, if there is one, "I", filled in for all channels.
        listed: (source, slot) of `GAUSSIAN`: each source, then the listed ones that reach its ring, nearest first.
        subtract: Whether the background is subtracted.
    """
    ring, polarisation = Ring(aperture), Channels.of(means["Q"], means["U"])
    total = Channels.of(means["I"]) if "I" in means else None
    around = find_surroundings(ring, layout, listed, polarisation, total, syntheses)
    gaussians, area = around.gaussians, layout.area_ratio(around.gaussians)[:, 0]
    may_curve = subtract & (area < _FLAT_AREA)
    background = follow_diffuse(ring, around.equations, around.diffuse, around.intact, may_curve, subtract)

    # With one surface for I, Q and U, what the ring takes of a source leaves its fraction as it is.
    equations, seen = replace(around.equations, terms=background.terms), polarisation.seen
    found = separate(ring, equations, polarisation, background.correlation, subtract)
    diffuse = background.confusion(np.nansum(around.weight**2 * found.probe_variance, 1)) if subtract else 1.0
    found, confusion, mixed = _with_widened_errors(found, diffuse)
    if total:
        found_i = separate(ring, equations, total, background.correlation, subtract)
        found_i, _, mixed_i = _with_widened_errors(found_i, 1)
        flux_i, sigma_i, mixed = found_i.flux, found_i.sigma, mixed | mixed_i
    else:  # in Q and U alone, a large source looks like diffuse emission
        (flux_i, sigma_i), mixed = np.full((2, *seen.shape), np.nan), mixed | background.centred

    cut = ((polarisation.cover < PLACE_COVER) & seen).sum(1) > seen.sum(1) / 2
    cut |= ~polarisation.usual[:, ring.innermost].all(1) | (equations.probes.sum(1) < MIN_PROBES)
    near = (distance(gaussians) < CORE_BEAMS)[:, 1:]
    columns = {
        **{"polarisation": found.flux, "sigma": found.sigma, "total": flux_i, "sigma_i": sigma_i},
        "used": equations.probes,
        "gaussians": [own[own["present"]] for own in gaussians],
        "flags": seen.any(1) * (int(Flag.EDGE) * cut | int(Flag.BLENDED) * (mixed | around.mixed)),
        **{"confusion": confusion, "noise_gain": background.noise_gain, "area_ratio": area},
        **{"neighbours": near.sum(1), "unlisted_neighbours": (near & gaussians["unlisted"][:, 1:]).sum(1)},
    }
    return [Extracted(**{name: values[at] for name, values in columns.items()}) for at in range(len(listed))]
