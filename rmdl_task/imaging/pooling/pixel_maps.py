"""From pooled cells to maps of pixels, in which those that are bright enough keep their own values."""

import numpy as np
from scipy import ndimage

from ...faraday.flags import FLAG_DTYPE, Flag
from ..blocks import Block
from ..doubts import UNCLEANED_FLUX_ERR
from . import hysteresis, roughness
from .lattice import Lattice
from .peak_values import RANDOM_ANGLE_RAD, THIN_CURVATURE
from .pooler import CELL_VALUES, SAME_DEPTH, Pooler
from .scales import SCALES

_POOLING_GAIN = 1.2  # in S/N: smoothing gives a point source under 1, and extended emission over 1.4
# What a kernel of 1.7 beams misses of an RM rms of a third of a resolution, with an outer scale of 40 beams.
_TYPICAL_DEPTH, _TYPICAL_ANGLE_RAD = 0.03, 0.06
_RESIDUAL_COVER = 0.14  # of a box of 7 beams: twice what the rim of patchy emission, half a beam wide, can cover
_RESOLUTIONS_BEAMS = np.sqrt([1 + scale.kernel_sq for scale in SCALES])
_NO_RM = Flag.AMBIGUOUS_RM | Flag.BEYOND_RANGE | Flag.LEAKAGE | Flag.RESIDUALS  # why a signal may have none


def _with_roughness(cells: dict[str, np.ndarray], lattice: Lattice) -> dict[str, np.ndarray]:
    """Widens the errors, so that they describe the scatter about each pixel's own true value."""
    widened = cells | {"depth_noise": cells["depth_err"]}
    for name, typical, jump, period in (
        ("depth", _TYPICAL_DEPTH, 1.0, None),
        ("angle", _TYPICAL_ANGLE_RAD, np.pi, np.pi),
    ):
        maps = cells[name], cells[f"{name}_err"], cells["scale_number"], cells["offset"]
        widened[f"{name}_err"] = np.sqrt(maps[1] ** 2 + roughness.missed_variance(lattice, maps, typical, jump, period))
    # RMs that differ within a kernel widen its peak, and lower it by as much.
    spread = roughness.gradient_variance(lattice, cells["depth"], cells["scale_number"], 1.0)
    gain = (1 + 2 * THIN_CURVATURE * (spread + widened["depth_err"] ** 2 - cells["depth_err"] ** 2)) ** 0.25
    for name in ("pol_int", "frac_pol"):
        widened[name] = gain * cells[name]
        widened[f"{name}_err"] = np.hypot(gain * cells[f"{name}_err"], (gain - 1) * cells[name])
    # The pixels of a cell on an edge in RM may lie on either side of it.
    step = roughness.largest_step(cells["depth"])
    edge = step > SAME_DEPTH
    widened["depth_err"] = np.hypot(widened["depth_err"], edge * step / 2)
    widened["angle_err"] = np.where(edge, np.pi, widened["angle_err"])
    widened["flags"] = np.nan_to_num(cells["flags"]).astype(FLAG_DTYPE) | edge * FLAG_DTYPE(Flag.AMBIGUOUS_RM)
    resolution_beams = _RESOLUTIONS_BEAMS[np.nan_to_num(cells["scale_number"]).astype(int)]
    return widened | {"scale": np.where(cells["scale_number"] >= 0, resolution_beams, np.nan)}


def _at_pixels(cells: dict[str, np.ndarray], lattice: Lattice, pixels: Block) -> dict[str, np.ndarray]:
    """Bilinear between a pixel's own cell and those beside it that have the same RM, so that edges stay sharp."""
    own_cell, next_cell, share = [], [], []
    for part, size, length in zip(pixels, lattice.cell, cells["depth"].shape, strict=True):
        cell, place = np.divmod(np.r_[part], size)
        offset = (place + 0.5) / size - 0.5
        own_cell.append(cell)
        next_cell.append((cell + np.sign(offset).astype(int)).clip(0, length - 1))
        share.append(np.abs(offset).astype(np.float32))
    at_pixels = {name: values[np.ix_(*own_cell)] for name, values in cells.items()}
    y, x = np.nonzero(np.isfinite(at_pixels["depth"]))
    rows, columns = (np.stack([own_cell[axis][at], next_cell[axis][at]]) for axis, at in enumerate((y, x)))
    corners = (rows[:, None] * cells["depth"].shape[1] + columns).reshape(4, -1)
    weight = (np.stack([1 - share[0], share[0]])[:, None, y] * np.stack([1 - share[1], share[1]])[:, x]).reshape(4, -1)
    weight *= np.abs(cells["depth"].take(corners) - at_pixels["depth"][y, x]) < SAME_DEPTH
    for name in cells.keys() - {"flags", "scale_number", "offset", "scale", "snr"}:
        steps = cells[name].take(corners) - at_pixels[name][y, x]
        if name == "angle":
            steps = (steps + np.pi / 2) % np.pi - np.pi / 2
        at_pixels[name][y, x] += np.where(np.isfinite(steps), weight * steps, 0).sum(0) / weight.sum(0)
    return at_pixels


def _among_residuals(cells: dict[str, np.ndarray], lattice: Lattice) -> np.ndarray:
    """(y, x): the cells that owe their RM to a counterpart in Stokes I, where the sky round them is as speckled.

    All that have an RM and are not among these lose the flag `RESIDUALS`.
    """
    speckled = np.nan_to_num(cells["flags"]).astype(FLAG_DTYPE) & FLAG_DTYPE(Flag.RESIDUALS) != 0
    has_rm, side = np.isfinite(cells["depth"]), 2 * hysteresis.margin(lattice) + 1
    crowded = ndimage.uniform_filter((speckled & ~has_rm).astype(float), side, mode="constant") > _RESIDUAL_COVER
    cells["flags"][speckled & has_rm & ~crowded] -= Flag.RESIDUALS
    return speckled & has_rm & crowded


def margin(lattice: Lattice) -> np.ndarray:
    """The cells along y and x, to either side of its pixels, on which `pooled_pixels` depends."""
    return hysteresis.margin(lattice) + roughness.margin(lattice) + 1


def pooled_pixels(pooler: Pooler, cell_values: np.ndarray, pixels: Block) -> dict[str, np.ndarray]:
    """Drops the cells' unsupported detections, widens their errors for what the kernels hide, and interpolates.

    Args:
        pooler: The one that measured the cells.
        cell_values: (value, y, x), as from `Pooler.measure`, reaching `margin` beyond the pixels or to the edge. It is
            changed.
        pixels: Those that are wanted, counted from the corner of the first cell.

    Returns:
        Maps (y, x) named as the pool stage's products are, without the prefix: RMs in rad/m2, and angles in degrees.
    """
    lattice, cells = pooler.lattice, dict(zip(CELL_VALUES, cell_values, strict=True))
    unsupported = hysteresis.unsupported(lattice, cells["depth"], cells["snr"], pooler.threshold)
    cell_values[:-1, unsupported | _among_residuals(cells, lattice)] = np.nan
    pooled = _at_pixels(_with_roughness(cells, lattice), lattice, pixels)
    names = ("pol_int", "pol_int_err", "frac_pol", "frac_pol_err", "snr", "scale", "flags")
    products = {name: pooled[name] for name in names}
    products |= {f"rm{end}": pooler.band.resolution_radm2 * pooled[f"depth{end}"] for end in ("", "_err", "_noise")}
    products["pol_angle"] = np.degrees(pooled["angle"]) % 180
    products["pol_angle_err"] = np.degrees(np.minimum(pooled["angle_err"], RANDOM_ANGLE_RAD))
    return products


def with_bright_pixels(
    pooled: dict[str, np.ndarray], unpooled: dict[str, np.ndarray], threshold: float, bright_snr: float
) -> dict[str, np.ndarray]:
    """Gives each pixel its own values where its neighbours add nothing, and the pooled ones elsewhere.

    Args:
        pooled: As from `pooled_pixels`.
        unpooled: What each pixel's own spectrum gave, under the same names. It has a `frac_pol` only with Stokes I.
        threshold: The S/N from which a compact source keeps its own values.
        bright_snr: The S/N from which any pixel does.
    """
    snr, own_flags = unpooled["snr"], unpooled["flags"].astype(FLAG_DTYPE)
    flags, has_rm = pooled["flags"], np.isfinite(pooled["rm"])
    unpooled = unpooled | {"rm_noise": unpooled["rm_err"], "scale": np.ones_like(snr)}
    alone = (snr >= threshold) & ~(pooled["snr"] > _POOLING_GAIN * snr)
    alone &= has_rm | (flags & FLAG_DTYPE(Flag.LEAKAGE | Flag.BEYOND_RANGE) == 0)
    alone |= snr >= bright_snr
    # The pool knows better than a single pixel whether its angle is smooth.
    residual = (own_flags & FLAG_DTYPE(Flag.RESIDUALS) != 0) & ~has_rm
    from_pool, from_own = ~alone & np.isfinite(snr), alone & np.isfinite(unpooled["rm"]) & ~residual
    products = {
        name: np.where(from_own, unpooled.get(name, np.nan), np.where(from_pool, values, np.nan))
        for name, values in pooled.items()
        if name != "flags"
    }
    if "frac_pol" in unpooled:
        flags = flags | (has_rm & np.isnan(pooled["frac_pol"])) * FLAG_DTYPE(Flag.FAINT_STOKES_I)
    flags = np.where(has_rm, flags, flags & FLAG_DTYPE(_NO_RM))
    products["flags"] = np.where(from_pool, flags | own_flags & FLAG_DTYPE(Flag.FEW_CHANNELS), own_flags)
    return products | {"b_angle": (products["pol_angle"] + 90) % 180}


def with_dirty_beam_errors(products: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Flags the pooled pixels in the maps of `with_bright_pixels` as `UNCLEANED`, and widens the flux errors."""
    flags = products["flags"] | (products["scale"] > 1) * FLAG_DTYPE(Flag.UNCLEANED)
    share = UNCLEANED_FLUX_ERR * (flags & FLAG_DTYPE(Flag.UNCLEANED) != 0)
    errors = {
        f"{name}_err": np.hypot(products[f"{name}_err"], share * products[name]) for name in ("pol_int", "frac_pol")
    }
    return products | errors | {"flags": flags}
