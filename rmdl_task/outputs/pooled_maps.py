"""The pool stage's maps: its cells brought to the pixels, with the pixels that are bright enough by themselves."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits

from ..analysis.corrections import in_rest_frame
from ..analysis.setup import Setup
from ..faraday.flags import FLAG_DTYPE, Flag
from ..imaging.blocks import Block, blocks_of
from ..imaging.pooling import hysteresis as anchors
from ..imaging.pooling import roughness
from ..imaging.pooling.lattice import Lattice
from ..imaging.pooling.pooler import FIELDS, RANDOM_ANGLE_RAD, SAME_DEPTH, THIN_CURVATURE, Ladder
from ..imaging.pooling.scales import LADDER
from ..inputs.cubes.field import Field
from ..inputs.cubes.image import scratch_file
from ..inputs.cubes.patches import beam_and_correlation
from .fits_writer import ImageFile
from .maps import Maps

# Over the threshold. A pixel that is only just detected owes that to its noise, and its neighbours know better.
_BRIGHT_MARGIN = 2.0
_POOLING_GAIN = 1.2  # in S/N: smoothing gives a point source under 1, and extended emission over 1.4
_SIDE_PIXELS = 360  # with 300 bytes a pixel, a block stays under half of the least memory limit
# What a kernel of 1.7 beams misses of an RM rms of a third of a resolution, with an outer scale of 40 beams.
_TYPICAL_DEPTH, _TYPICAL_ANGLE_RAD = 0.03, 0.06
_SCALES = np.sqrt([1 + rung.kernel_sq for rung in LADDER])
_OWN = ("rm", "rm_err", "pol_int", "pol_int_err", "pol_angle", "pol_angle_err", "frac_pol", "frac_pol_err")
_NO_RM = Flag.AMBIGUOUS_RM | Flag.BEYOND_RANGE | Flag.LEAKAGE  # why a cell with a signal may have none


@dataclass(frozen=True, eq=False)
class Pooling:
    """The pool stage of a field, with no blanks."""

    field: Field
    setup: Setup
    ladder: Ladder

    @classmethod
    def of(cls, field: Field, setup: Setup) -> "Pooling":
        lattice = Lattice.of(*beam_and_correlation(field.observation, setup.phi_max_radm2))
        leakage = setup.leakage_limit, setup.leakage_window_radm2, setup.instrumental_rm_radm2
        return cls(field, setup, Ladder(setup.band, lattice, setup.phi_max_radm2, setup.secure_threshold, *leakage))

    @property
    def bright_snr(self) -> float:
        """From which a pixel keeps its own values, and is left out of its neighbours'."""
        return max(self.setup.threshold, self.setup.band.false_alarm_snr(self.setup.phi_max_radm2) + _BRIGHT_MARGIN)


def _with_roughness(cells: dict[str, np.ndarray], lattice: Lattice) -> dict[str, np.ndarray]:
    """Errors become those about each pixel's own true value."""
    found = cells | {"depth_noise": cells["depth_err"]}
    for name, *prior in (("depth", _TYPICAL_DEPTH, 1.0), ("angle", _TYPICAL_ANGLE_RAD, np.pi, np.pi)):
        maps = cells[name], cells[f"{name}_err"], cells["rung"], cells["offset"]
        found[f"{name}_err"] = np.sqrt(maps[1] ** 2 + roughness.missed_variance(lattice, maps, *prior))  # type: ignore[arg-type]
    # RMs that differ within a kernel widen its peak, and lower it by as much.
    spread = roughness.gradient_variance(lattice, cells["depth"], cells["rung"], 1.0)
    gain = (1 + 2 * THIN_CURVATURE * (spread + found["depth_err"] ** 2 - cells["depth_err"] ** 2)) ** 0.25
    for name in ("pol_int", "frac_pol"):
        found[name] = gain * cells[name]
        found[f"{name}_err"] = np.hypot(gain * cells[f"{name}_err"], (gain - 1) * cells[name])
    # The pixels of a cell on an edge in RM may lie on either side of it.
    step = roughness.largest_step(cells["depth"])
    edge = step > SAME_DEPTH
    found["depth_err"] = np.hypot(found["depth_err"], edge * step / 2)
    found["angle_err"] = np.where(edge, np.pi, found["angle_err"])
    found["flags"] = np.nan_to_num(cells["flags"]).astype(FLAG_DTYPE) | edge * FLAG_DTYPE(Flag.AMBIGUOUS_RM)
    return found | {"scale": np.where(cells["rung"] >= 0, _SCALES[np.nan_to_num(cells["rung"]).astype(int)], np.nan)}


def _at_pixels(cells: dict[str, np.ndarray], lattice: Lattice, pixels: Block) -> dict[str, np.ndarray]:
    """Bilinear between a pixel's own cell and those beside it that have the same RM, so that edges stay sharp."""
    own, beside, share = [], [], []
    for part, size, length in zip(pixels, lattice.cell, cells["depth"].shape, strict=True):
        cell, place = np.divmod(np.r_[part], size)
        offset = (place + 0.5) / size - 0.5
        own.append(cell)
        beside.append((cell + np.sign(offset).astype(int)).clip(0, length - 1))
        share.append(np.abs(offset).astype(np.float32))
    found = {name: values[np.ix_(*own)] for name, values in cells.items()}
    y, x = np.nonzero(np.isfinite(found["depth"]))
    rows, columns = (np.stack([own[axis][at], beside[axis][at]]) for axis, at in enumerate((y, x)))
    corners = (rows[:, None] * cells["depth"].shape[1] + columns).reshape(4, -1)
    weight = (np.stack([1 - share[0], share[0]])[:, None, y] * np.stack([1 - share[1], share[1]])[:, x]).reshape(4, -1)
    weight *= np.abs(cells["depth"].take(corners) - found["depth"][y, x]) < SAME_DEPTH
    for name in cells.keys() - {"flags", "rung", "offset", "scale", "snr"}:
        steps = cells[name].take(corners) - found[name][y, x]
        if name == "angle":
            steps = (steps + np.pi / 2) % np.pi - np.pi / 2
        found[name][y, x] += np.where(np.isfinite(steps), weight * steps, 0).sum(0) / weight.sum(0)
    return found


def _merged(pooling: Pooling, pooled: dict[str, np.ndarray], maps: Maps, pixels: Block) -> dict[str, np.ndarray]:
    setup, resolution = pooling.setup, pooling.setup.band.resolution_radm2
    found = {name: pooled[name] for name in ("pol_int", "pol_int_err", "frac_pol", "frac_pol_err", "snr", "scale")}
    found |= {f"rm{end}": resolution * pooled[f"depth{end}"] for end in ("", "_err", "_noise")}
    found["pol_angle"] = np.degrees(pooled["angle"]) % 180
    found["pol_angle_err"] = np.degrees(np.minimum(pooled["angle_err"], RANDOM_ANGLE_RAD))

    own = {name: maps.read(f"unet_{name}", *pixels) for name in _OWN if f"unet_{name}" in maps}
    snr, flags = maps.read("snr", *pixels), maps.read("flags", *pixels).astype(FLAG_DTYPE)
    own |= {"rm_noise": own["rm_err"], "snr": snr, "scale": np.ones_like(snr)}
    pooled_flags = pooled["flags"]
    # A compact source gains nothing from its neighbours, and keeps its own values as soon as it is detected.
    alone = (snr >= setup.secure_threshold) & ~(pooled["snr"] > _POOLING_GAIN * snr)
    alone &= np.isfinite(found["rm"]) | (pooled_flags & FLAG_DTYPE(Flag.LEAKAGE | Flag.BEYOND_RANGE) == 0)
    alone |= snr >= pooling.bright_snr
    kept = ~alone & np.isfinite(snr)
    if pooling.field.total_excess is not None:
        pooled_flags |= (np.isfinite(found["rm"]) & np.isnan(found["frac_pol"])) * FLAG_DTYPE(Flag.FAINT_STOKES_I)
    pooled_flags &= np.where(np.isfinite(found["rm"]), FLAG_DTYPE(-1), FLAG_DTYPE(_NO_RM))
    for name, values in found.items():
        found[name] = np.where(alone & np.isfinite(own["rm"]), own.get(name, np.nan), np.where(kept, values, np.nan))
    found["flags"] = np.where(kept, pooled_flags | flags & FLAG_DTYPE(Flag.FEW_CHANNELS), flags)
    found["b_angle"] = (found["pol_angle"] + 90) % 180
    if "galactic_rm" in maps:
        found["rm_residual"] = found["rm"] - maps.read("galactic_rm", *pixels)
        found["rm_residual_err"] = np.hypot(found["rm_err"], maps.read("galactic_rm_err", *pixels))
    found = {f"pool_{name}": values for name, values in found.items()}
    return found | in_rest_frame(found, setup.redshift)


def pooled_maps(
    pooling: Pooling, blocks: Iterable[tuple[Block, np.ndarray]], maps: Maps, scratch: Path
) -> Iterator[tuple[Block, dict[str, np.ndarray]]]:
    """The products by name, a block of pixels at a time, from the `FIELDS` of all blocks of cells."""
    lattice = pooling.ladder.lattice
    shape = lattice.cells_in(maps.shape)
    axes = {"BITPIX": -32, "NAXIS": 3, "NAXIS1": shape[1], "NAXIS2": shape[0], "NAXIS3": len(FIELDS)}
    stored = ImageFile(scratch_file(scratch), fits.Header(axes))
    for block, fields in blocks:
        stored.write(*block, fields)
    stored.close()
    for block in blocks_of(shape, max(8, _SIDE_PIXELS // max(lattice.cell))):
        outer, _ = block.padded(anchors.margin(lattice) + roughness.margin(lattice) + 1, shape)
        fields = stored.array.read((slice(None), *outer))
        cells = dict(zip(FIELDS, fields, strict=True))
        fields[:-1, anchors.adrift(lattice, cells["depth"], cells["snr"], pooling.ladder.threshold)] = np.nan
        cells = _with_roughness(cells, lattice)
        pixels = block.scaled(lattice.cell, maps.shape)
        pooled = _at_pixels(cells, lattice, pixels.within(outer.scaled(lattice.cell, maps.shape)))
        yield pixels, _merged(pooling, pooled, maps, pixels)
