"""The steps from the means round each source to its spectrum, with its errors and flags."""

from dataclasses import dataclass, replace

import numpy as np

from ...faraday.flags import Flag
from .aperture import CORE_BEAMS, PLACE_COVER, Aperture, Means
from .clipping import clip_probes
from .diffuse import follow_diffuse
from .gaussians import Layout, distance
from .neighbours import choose_gaussians, separable
from .ring import MIN_PROBES, Ring, power
from .separation import Equations, Separated, separate
from .sums import Channels, Syntheses, at_peaks, channel_weights, noise_of_sums

_FLAT_AREA = 4.0  # times a point's. A curved surface under a larger source would follow the source itself
# What the neighbours add is taken to be known to this share, which an error of 0.003 beams in a position, or of 0.2% in
# the beam's width, gives at one beam. A source is mixed if that exceeds both its noise and this share of its own flux.
_REMOVAL_ERROR, _MIXED_SHARE = 0.01, 0.05
_CONFUSED_NOISE = 5.0  # times the noise of Q and U; a choice, which allows for Stokes I being noisier than they are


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
        means: Those of "Q", "U" and, if there is one, "I", filled in for all channels.
        listed: (source, slot) of `GAUSSIAN`: each source, then the listed ones that reach its ring, nearest first.
        subtract: Whether the background is subtracted.
    """
    ring, polarisation = Ring(aperture), Channels.of(means["Q"], means["U"])
    total = Channels.of(means["I"]) if "I" in means else None
    gaussians, merged, others = separable(layout, listed, polarisation.usual)

    # Sum over the band. Stokes I is 0 where there is none.
    clear = ring.clear(layout, listed, polarisation.usual)[:, ring.probes]
    weight = channel_weights(ring, polarisation, clear)
    diffuse = polarisation.summed(weight, syntheses.diffuse.templates)
    peaks = at_peaks(ring, polarisation, weight, clear, syntheses.compact)
    intact, total_sum = polarisation.intact, np.zeros_like(peaks.real[..., :1])
    if total:
        total_sum = total.summed(weight, np.ones((weight.shape[1], 1), np.float32))
        intact = intact & (total.intact | ~total.usual[:, :1])

    # Leave out the probes that the listed sources do not explain.
    usable = polarisation.usual & (ring.clear(layout, others, polarisation.usual) | ~ring.is_probe)
    equations = Equations.of(ring, layout, gaussians, usable, usable & ring.is_probe)
    good_i, left_i, telling_i = clip_probes(ring, equations.at(intact), total_sum)
    good, left, telling = clip_probes(ring, equations.at(good_i), np.concatenate([peaks, diffuse], -1))
    usable &= good_i & good

    # Fit the sums. The Gaussians that this gives may clear some probes, and cover others.
    noise, thermal = noise_of_sums(ring, left_i, left, telling_i & telling)
    sums = np.concatenate([total_sum, peaks], -1).mT / noise[..., None]
    gaussians, mixed = choose_gaussians(ring, layout, gaussians, sums, usable & intact)
    kept = ring.clear(layout, np.hstack([gaussians, others]), usable)

    # Solve each channel. With one surface for I, Q and U, what the ring takes of a source leaves its fraction as it is.
    equations, area = Equations.of(ring, layout, gaussians, usable, kept), layout.area_ratio(gaussians)[:, 0]
    background = follow_diffuse(ring, equations, diffuse, intact, subtract & (area < _FLAT_AREA), subtract)
    equations = replace(equations, terms=background.terms)
    found = separate(ring, equations, polarisation, background.correlation, subtract)
    confusion = background.confusion(np.nansum(weight**2 * found.probe_variance, 1)) if subtract else 1.0
    found, confusion, swamped = _with_widened_errors(found, confusion)
    seen = polarisation.seen
    stokes_i = [np.full(seen.shape, np.nan)] * 2
    if total:
        found_i, _, swamped_i = _with_widened_errors(
            separate(ring, equations, total, background.correlation, subtract), 1
        )
        stokes_i, swamped = [found_i.flux, found_i.sigma], swamped | swamped_i
        # Other emission in the ring leaves the background of Stokes I in doubt.
        flux = np.nansum(weight * found_i.flux, 1) / area
        swamped |= (noise[:, 0] > _CONFUSED_NOISE * thermal) & (noise[:, 0] > _MIXED_SHARE * flux)
    else:  # in Q and U alone, a large source looks like diffuse emission
        mixed |= background.centred

    cut = ((polarisation.cover < PLACE_COVER) & seen).sum(1) > seen.sum(1) / 2
    cut |= ~polarisation.usual[:, ring.innermost].all(1) | (kept.sum(1) < MIN_PROBES)
    flags = seen.any(1) * (int(Flag.EDGE) * cut | int(Flag.BLENDED) * (mixed | merged | swamped))
    near = (distance(gaussians) < CORE_BEAMS)[:, 1:]
    columns = (
        *(found.flux, found.sigma, *stokes_i),
        *(kept, [own[own["present"]] for own in gaussians], flags, confusion, background.noise_gain, area),
        *(near.sum(1), (near & gaussians["unlisted"][:, 1:]).sum(1)),
    )
    return [Extracted(*values) for values in zip(*columns, strict=True)]
