"""Measuring a region: its pixels are read block by block, and handed to the estimators of `imaging/photometry/`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, cast

import numpy as np
import torch

from ..faraday.fitting.instrument import Instrument
from ..faraday.flags import Flag
from ..imaging.blocks import Block
from ..imaging.photometry.flux import PixelSpectra, RegionFlux, stacked_depth
from ..imaging.photometry.means import RegionMean
from ..imaging.photometry.rms import RegionRMs
from ..parset.values import APERTURE_STAGE
from .corrections import for_whole_band
from .images import ProductMaps, read_strips
from .stages.pool import PoolStage
from .stages.stage import MapStage

_SIDE_PIXELS = 400  # a choice: the side of the blocks in which a region is measured
_INHERITED_FLAGS = (
    Flag.FEW_CHANNELS,
    Flag.POOR_FIT,
    Flag.BEYOND_RANGE,
    Flag.AMBIGUOUS_RM,
    Flag.LEAKAGE,
    Flag.UNPHYSICAL,
    Flag.RESIDUALS,
)
_MOMENTS = {"rm": "unet_rm_mean", "rm_err": "unet_rm_mean_err", "rm_noise": "unet_rm_mean_err"}
_MOMENTS |= {"pol_int": "unet_pol_int_total", "pol_int_err": "unet_pol_int_total_err"}
QUFIT_MEANS = ("qufit_p0", "qufit_sigma_rm")
_NOTABLE_SHARE = 0.1  # a choice: a region gets a flag if over this share of its pixels with an RM or a flag have it
_LEAST_RM_COVERAGE = 0.05  # a choice: if less of a region has RMs, the depth of its other pixels is found by stacking


class Region(Protocol):
    """A region of the sky, in the pixels of the input images."""

    @property
    def shape(self) -> object:
        """Its outline; None for a region on the far side of the sky."""

    @property
    def centre(self) -> tuple[float, float]:
        """x and y of the point about which it was drawn; NaN if it has none."""

    def bounds(self, box: Block) -> Block | None:
        """Returns the part of `box` within its bounding box, or None if they do not overlap."""

    def leaves(self, box: Block) -> bool:
        """Whether it reaches beyond `box`."""

    def covers(self, block: Block) -> np.ndarray:
        """Returns a (y, x) mask of the block's pixels that lie inside the region."""


@dataclass
class _Counts:
    """Running totals over those pixels of a region that have data."""

    pixels: int = 0
    with_rm_or_flag: int = 0
    position: np.ndarray = field(default_factory=lambda: np.zeros(2))  # the sums of y and of x
    distance: float = 0.0  # the sum of the distances from the region's centre, in pixels
    flags: Counter[Flag] = field(default_factory=Counter)

    def add(self, position: np.ndarray, distance: np.ndarray, rm: np.ndarray, flags: np.ndarray) -> None:
        """Adds pixels: their y and x (2, pixel), and their distances, RMs and flags (pixel)."""
        self.distance += float(distance.sum())
        self.pixels += len(flags)
        self.with_rm_or_flag += int(np.count_nonzero((flags != 0) | np.isfinite(rm)))
        self.position += position.sum(1)
        self.flags.update({flag: np.count_nonzero(flags.astype(int) & flag.value) for flag in _INHERITED_FLAGS})

    def notable_flags(self) -> int:
        """The flags that enough of the pixels have to count for the whole region."""
        least = _NOTABLE_SHARE * max(self.with_rm_or_flag, _LEAST_RM_COVERAGE * self.pixels)
        return sum(flag for flag in _INHERITED_FLAGS if self.flags[flag] > least)


class Photometer:
    """Measures regions on the images and the maps of a run whose stages on maps are finished."""

    def __init__(self, stages: Mapping[str, MapStage], maps: ProductMaps) -> None:
        """Prepares the measurements.

        Args:
            stages: The run's stages on maps, by name. They must include `pool`.
            maps: The run's finished maps.
        """
        stage = cast(PoolStage, stages[APERTURE_STAGE])
        self.setup, self.images, self.pooler, self.lattice = stage.setup, stage.images, stage.pooler, stage.lattice
        self.maps, self.bright_snr, setup = maps, stage.bright_snr, stage.setup
        self.instrument = Instrument(setup.band, setup.phi_max_radm2, torch.device("cpu"), setup.instrumental_rm_radm2)

    def _blocks(self, region: Region, margin: int) -> Iterator[tuple[Block, Block, np.ndarray]]:
        """Yields each padded block, its inner part, and a (y, x) mask of the region's pixels that have data."""
        box = self.images.box
        if bounds := region.bounds(box):
            for block in bounds.within(box).split(_SIDE_PIXELS):
                outer, inner = block.padded((margin, margin), box.shape)
                inside = region.covers(outer.placed_in(box)) & np.isfinite(self.maps.read("snr", *outer))
                if inside[inner].any():
                    yield outer, inner, inside

    def _pooled(self, block: Block, *names: str) -> dict[str, np.ndarray]:
        """Reads the pool stage's maps. An unpooled pixel with several components gets their moments."""
        names = ("rm", "rm_err", "rm_noise", "scale", "flags", *names)
        pooled = {name: self.maps.read(f"pool_{name}", *block) for name in names}
        several = (pooled["scale"] == 1) & (self.maps.read("unet_n_components", *block) > 1)
        for name in pooled.keys() & _MOMENTS.keys():
            moment = self.maps.read(_MOMENTS[name], *block)
            pooled[name] = np.where(several & np.isfinite(moment), moment, pooled[name])
        return pooled | {"several": several}

    def _spectra(self, block: Block, wanted: np.ndarray) -> Iterator[PixelSpectra]:
        for rows, strip in read_strips(self.images, block, wanted):
            batch = strip.take(places := np.flatnonzero(wanted[rows]))
            spectra = batch.whitened(self.instrument.response)
            yield PixelSpectra(places + rows.start * block.shape[1], spectra, batch.sigma, batch.i, batch.sigma_i)

    def _one_pixel_per_cell(self, region: Region) -> Iterator[PixelSpectra]:
        cell_rows, cell_columns = self.lattice.cell
        for block, _, inside in self._blocks(region, 0):
            thinned = np.zeros_like(inside)
            thinned[::cell_rows, ::cell_columns] = inside[::cell_rows, ::cell_columns]
            yield from self._spectra(block, thinned if thinned.any() else inside)

    def _rms(self, region: Region, bounds: Block) -> tuple[RegionRMs, _Counts]:
        rms, counts = RegionRMs(self.lattice, self.setup.band.resolution_radm2, int(np.prod(bounds.shape))), _Counts()
        foreground = [name for name in ("galactic_rm", "galactic_rm_err") if name in self.maps]
        centre = np.subtract(region.centre, (self.images.box.xs.start, self.images.box.ys.start))
        for block, inner, inside in self._blocks(region, rms.margin(self.lattice)):
            maps = self._pooled(block, "snr") | {name: self.maps.read(name, *block) for name in foreground}
            y, x = position = np.mgrid[block]
            rms.add(maps | {"y": y, "x": x}, inside, inner)
            parts = position, np.hypot(x - centre[0], y - centre[1]), maps["rm"], maps["flags"]
            counts.add(*(part[..., *inner][..., inside[inner]] for part in parts))
        return rms, counts

    def _qufit_means(self, region: Region, pixels: int) -> dict[str, float]:
        """Averages the QU-fitted values, unless most fitted pixels are so faint that noise has selected them."""
        if not (means := {name: RegionMean(self.lattice.correlation) for name in QUFIT_MEANS if name in self.maps}):
            return {}
        bright = 0
        for block, inner, inside in self._blocks(region, len(self.lattice.correlation.by_lag) // 2):
            bright += int((inside & (self.maps.read("snr", *block) >= self.bright_snr))[inner].sum())
            for name, mean in means.items():
                mean.add(self.maps.read(name, *block), self.maps.read(f"{name}_err", *block), inside, inner)
        columns = {"qufit_coverage": (fitted := means["qufit_sigma_rm"].pixels) / pixels}
        for name, mean in means.items() if 2 * bright > fitted else ():
            columns |= mean.columns(name)
        return columns

    def _intensities(self, region: Region, typical_rm: float | None) -> dict[str, float]:
        """Measures the mean intensities. Pixels far from any RM use `typical_rm`, which is searched for if None."""
        band, searched_radm2 = self.setup.band, 0.0
        if typical_rm is None:
            depth = stacked_depth(self.instrument.search, (part.spectra for part in self._one_pixel_per_cell(region)))
            typical_rm, searched_radm2 = depth * band.resolution_radm2, self.setup.phi_max_radm2
        flux = RegionFlux(band, self.instrument.response, self.lattice, typical_rm)
        for block, inner, inside in self._blocks(region, flux.margin(self.lattice)):
            maps = self._pooled(block, "pol_int", "pol_int_err")
            maps["brightest_rm"] = self.maps.read("pool_rm", *block)
            flux.add(partial(self._spectra, block), maps, inside, inner)
        return flux.means(searched_radm2, self.images.from_imager, self.images.may_be_uncleaned)

    @torch.inference_mode()
    def measure(self, region: Region) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Measures one region. What cannot be measured is left out.

        Returns:
            Its values, named as the columns of `apertures.fits` are, with intensities in the unit of the images; with
            its centroid `x`, `y` on the maps, and its `radius` in pixels. Then its pixels, as `RegionRMs.screen`.
        """
        box, threshold = self.images.box, self.pooler.threshold
        leaves = region.shape is None or region.leaves(box)
        empty: dict[str, float] = {"n_pixels": 0, "n_beams": 0, "flags": Flag.NO_DATA | Flag.EDGE * leaves}
        if not (bounds := region.bounds(box)):
            return empty, {}
        rms, counts = self._rms(region, bounds)
        if not counts.pixels:
            return empty, {}
        y, x = counts.position / counts.pixels
        row = {"x": x, "y": y, "n_pixels": counts.pixels, "n_beams": counts.pixels / self.lattice.beam_area_pixels}
        row |= {"radius": counts.distance / counts.pixels} | rms.columns(threshold)
        row |= self._qufit_means(region, counts.pixels)
        row |= self._intensities(region, rms.median if row["rm_coverage"] > _LEAST_RM_COVERAGE else None)

        drawn = sum(int(region.covers(part).sum()) for part in bounds.split(_SIDE_PIXELS))
        flags = counts.notable_flags() | Flag.EDGE * (leaves or counts.pixels < drawn)
        flags |= Flag.UNCLEANED * bool(row.pop("uncleaned"))
        flags |= Flag.AMBIGUOUS_RM * ("rm_mean" in row and rms.marginal(threshold))
        if "frac_pol" in row:
            flags |= Flag.UNPHYSICAL * bool(row["frac_pol"] > 1 + 2 * row["frac_pol_err"])
        elif "stokes_i_mean" in self.maps:
            flags |= Flag.FAINT_STOKES_I
        return row | for_whole_band(row, self.setup.whole_band_err) | {"flags": flags}, rms.screen(threshold)
