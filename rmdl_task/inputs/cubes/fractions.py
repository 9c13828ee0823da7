"""Cubes that are already Q/I and U/I. Their noise differs in every voxel, so where they can be, they become fluxes."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...parset.options import Settings
from ..disk_space import check_disk_space
from .image import Image
from .stack import ALL, Stack, written_unit

log = logging.getLogger(__name__)
_FRACTION = re.compile(r"(?i)^(1|%|per ?cent|dimensionless|unitless|ratio)$|frac|[qu] ?/ ?i$")
_SAMPLE_SIDE, _SAMPLE_CHANNELS, _LEAST_VOXELS = 64, 12, 500  # the last gives the slope to 0.05
# The slope of ln |P| against ln |I| is -1 in the noise of a fraction. In fluxes it is 0 there, and 1 on sources.
_FRACTION_SLOPE = -0.4


def stated_fraction(image: Image) -> float | None:
    """Returns the factor to a plain fraction, if the header says that the image holds one; else None."""
    unit = written_unit(image)
    if not (_FRACTION.search(unit) or "frac" in str(image.header.get("BTYPE", "")).lower()):
        return None
    return 0.01 if re.match(r"(?i)%|per ?cent", unit) else 1.0


def _divided_by_stokes_i(stacks: dict[str, Stack], shape: tuple[int, int]) -> bool:
    """Whether |Q + iU| falls as Stokes I rises, as the noise of a fraction does."""
    ys, xs = (slice(0, length, 1 + length // _SAMPLE_SIDE) for length in shape)
    channels = np.arange(len(stacks["Q"].file))[:: 1 + len(stacks["Q"].file) // _SAMPLE_CHANNELS]
    q, u, total = (stacks[stokes].select(channels).read(ys, xs).astype(float) for stokes in "QUI")
    with np.errstate(all="ignore"):
        ln_pol_int, total = np.log(np.hypot(q, u)), np.log(np.abs(total))
    valid = np.isfinite(ln_pol_int + total)
    if valid.sum() < _LEAST_VOXELS:
        return False
    # Each channel has its own level.
    ln_pol_int, total = (np.ma.array(part, mask=~valid).reshape(len(channels), -1) for part in (ln_pol_int, total))
    ln_pol_int, total = (part - part.mean(1, keepdims=True) for part in (ln_pol_int, total))
    # The least-squares slope must be 5 sigma under the limit.
    sum_of_squares = (total**2).sum()
    return bool(
        (ln_pol_int * total).sum() < _FRACTION_SLOPE * sum_of_squares - 5 * sum_of_squares**0.5 * ln_pol_int.std()
    )


def _planes(stack: Stack) -> Iterable[np.ndarray]:
    return (stack.select(np.array([channel])).read(ALL, ALL)[0] for channel in range(len(stack.file)))


def undo_fractions(
    stacks: dict[str, Stack], shape: tuple[int, int], stated: float | None, settings: Settings, scratch: Path
) -> tuple[dict[str, Stack], bool]:
    """Multiplies fractional Q and U by Stokes I. Where their own noise is given, Stokes I is set to 1 instead.

    `stated` is from `stated_fraction`. Stacks that are no fractions are returned as they are.

    Returns:
        The stacks by Stokes parameter, and whether they hold fluxes.
    """
    fractional = settings.fractional
    if fractional is None:
        fractional = stated is not None or ("I" in stacks and _divided_by_stokes_i(stacks, shape))
    if not fractional:
        return stacks, True
    # A fraction has no unit, whatever BUNIT it was left with.
    plain = {name: replace(stacks[name], factor=np.sign(stacks[name].factor) * (stated or 1)) for name in "QU"}
    as_fluxes = "I" in stacks and not (settings.noise_file or settings.noise_map)
    if not (as_fluxes or settings.noise_file or settings.noise_map):
        raise InputError(
            "Q and U are fractions of Stokes I, so their noise differs in every voxel and cannot be measured. "
            "Give the stokes_i that they were divided by, or their rms as noise_map or noise_file."
        )
    size = 4 * len(plain["Q"].file) * shape[0] * shape[1]
    check_disk_space(scratch, size * (2 if as_fluxes else 1), "Reading fractions of Stokes I")
    if not as_fluxes:
        log.info("Q and U are fractions of Stokes I with their own noise, so I is taken as 1 and fluxes are fractions.")
        ones = (np.ones(shape, np.float32) for _ in plain["Q"].file)
        return plain | {"I": plain["Q"].rewritten(ones, shape, scratch)}, False
    log.info("Q and U are fractions of Stokes I, and are multiplied by it. If they are not, set fractional = false.")
    return stacks | {
        name: stack.rewritten(map(np.multiply, _planes(stack), _planes(stacks["I"])), shape, scratch)
        for name, stack in plain.items()
    }, True
