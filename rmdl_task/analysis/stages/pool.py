"""The `pool` stage: each faint pixel is measured together with as few neighbours as it needs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...imaging.blocks import Block, blocks_of
from ...imaging.pooling import pixel_maps
from ...imaging.pooling.cells import CellSums
from ...imaging.pooling.lattice import Lattice
from ...imaging.pooling.peaks import DEPTHS_AT_ONCE
from ...imaging.pooling.pooler import CELL_VALUES, Pooler
from ...networks.device import choose_device
from ..corrections import for_whole_band, in_rest_frame
from ..images import Images, ProductMaps, read_strips
from ..setup import Setup
from .stage import MapStage

# A choice, in S/N above the threshold. A pixel that is only just detected owes that partly to its noise, so it is still
# pooled with its neighbours.
_BRIGHT_MARGIN = 2.0
_WING_FACTOR = 1.5  # times `bright_snr`: above it a source's wings are left out. Noise lifts no faint emission so high
_READ_BYTES = 50e6  # what reading strips and the templates take at the peak
# For each cell: a channel's sums and flags, an artefact's shape, a depth's cubes, and its peaks where all are detected.
_CHANNEL_BYTES, _ARTEFACT_BYTES, _DEPTH_BYTES, _PEAK_BYTES = 14, 8, 130, 3000
_SIDES_IN_MARGINS = (1.5, 12)  # the first costs 5 times the work; beyond the second the cubes fall out of the cache
_GPU_SIDE_CELLS = 240  # the cubes of a block then take about 300 MB of its memory
_SIDE_PIXELS = 360  # with 300 bytes a pixel, a block of products stays under half of the least memory limit
_FROM_UNET = ("rm", "rm_err", "pol_int", "pol_int_err", "pol_angle", "pol_angle_err", "frac_pol", "frac_pol_err")


class PoolStage(MapStage):
    """Pools faint pixels. Its working array holds the `CELL_VALUES` of each cell of a `Lattice`.

    The methods are described in `MapStage`.
    """

    def __init__(self, setup: Setup, images: Images) -> None:
        super().__init__(setup, images)
        self.lattice = Lattice.of(*images.beam_and_correlation(setup.phi_max_radm2))
        leakage = setup.leakage_limit, setup.leakage_window_radm2, setup.instrumental_rm_radm2
        self.pooler = Pooler(setup.band, self.lattice, setup.phi_max_radm2, setup.secure_threshold, *leakage)
        # From this S/N a pixel keeps its own values, and is left out of its neighbours'.
        self.bright_snr = max(setup.threshold, setup.band.false_alarm_snr(setup.phi_max_radm2) + _BRIGHT_MARGIN)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(CELL_VALUES), *self.lattice.cells_in(self.images.box.shape)

    def plan(self, memory_bytes: float, workers: int) -> tuple[list[Block], int]:
        band, cells, margin = self.images.band, self.shape[1:], int(self.pooler.margin.max())
        cell_bytes = len(band) * (_CHANNEL_BYTES + _ARTEFACT_BYTES * bool(band.covariance.artefact))
        on_gpu = choose_device(self.setup.device).type == "cuda"  # which then holds the cubes
        cell_bytes += _DEPTH_BYTES * DEPTHS_AT_ONCE * (not on_gpu) + _PEAK_BYTES
        least, most = (int(margin * count) for count in _SIDES_IN_MARGINS)
        most = max(most, _GPU_SIDE_CELLS) if on_gpu else most
        # Fewer workers on larger blocks do less work twice.
        workers = int(np.clip(memory_bytes // (_READ_BYTES + cell_bytes * (4 * margin) ** 2), 1, workers))
        side = int(np.sqrt((memory_bytes / workers - _READ_BYTES) / cell_bytes)) - 2 * margin
        side_per_worker = max(4 * margin, int(np.sqrt(np.prod(cells) / workers)) + 1) if workers > 1 else most
        return blocks_of(cells, max(least, min(side, side_per_worker, most))), workers

    def measure(self, block: Block, maps: ProductMaps) -> np.ndarray:
        lattice, response = self.lattice, self.pooler.response
        outer, inner = block.padded(self.pooler.margin, self.shape[1:])
        pixels = outer.scaled(lattice.cell, self.images.box.shape)
        snr = maps.read("snr", *pixels)
        faint, cell_rows = snr < self.bright_snr, lattice.cell[0]
        sums = CellSums.empty(lattice, faint, len(self.images.band))
        if not sums.count[inner].any():
            return np.full((len(CELL_VALUES), *block.shape), np.nan, np.float32)
        for rows, batch in read_strips(self.images, pixels, faint, cell_rows):
            sigma = np.where(faint[rows].ravel(), batch.sigma, np.float32(np.nan))
            parts = (batch.q, batch.u, sigma, batch.i, batch.sigma_i)
            q, u, sigma, *total = (part.reshape(-1, *faint[rows].shape) for part in parts if part is not None)
            sums.add(slice(rows.start // cell_rows, -(-rows.stop // cell_rows)), response, q, u, sigma, tuple(total))
        mean_i = np.nan_to_num(maps.read("stokes_i_mean", *pixels)) if "stokes_i_mean" in maps else np.zeros_like(snr)
        bright = lattice.binned(snr > _WING_FACTOR * self.bright_snr) > 0
        pooler = replace(self.pooler, device=str(choose_device(self.setup.device)))
        return pooler.measure(sums, bright, lattice.binned(mean_i) / lattice.cell_pixels, inner)

    def products(
        self, measured: Callable[[Block], np.ndarray], maps: ProductMaps
    ) -> Iterator[tuple[Block, dict[str, np.ndarray]]]:
        cell, cells, shape = self.lattice.cell, self.shape[1:], self.images.box.shape
        for block in blocks_of(cells, max(8, _SIDE_PIXELS // max(cell))):
            outer, pixels = block.padded(pixel_maps.margin(self.lattice), cells)[0], block.scaled(cell, shape)
            pooled = pixel_maps.pooled_pixels(self.pooler, measured(outer), pixels.within(outer.scaled(cell, shape)))
            unpooled = {name: maps.read(f"unet_{name}", *pixels) for name in _FROM_UNET if f"unet_{name}" in maps}
            unpooled |= {name: maps.read(name, *pixels) for name in ("snr", "flags")}
            pooled |= for_whole_band(pooled, self.setup.whole_band_err)
            products = pixel_maps.with_bright_pixels(pooled, unpooled, self.pooler.threshold, self.bright_snr)
            if self.images.may_be_uncleaned:
                products = pixel_maps.with_dirty_beam_errors(products)
            if "galactic_rm" in maps:
                products["rm_residual"] = products["rm"] - maps.read("galactic_rm", *pixels)
                products["rm_residual_err"] = np.hypot(products["rm_err"], maps.read("galactic_rm_err", *pixels))
            products = {f"pool_{name}": values for name, values in products.items()}
            yield pixels, products | in_rest_frame(products, self.setup.redshift)

    def summary(self, maps: ProductMaps) -> tuple[dict[str, str], int]:
        with_rm = pooled = 0
        for scale in (maps.read("pool_scale", ys) for ys in maps.strips()):
            with_rm, pooled = with_rm + int((scale > 0).sum()), pooled + int((scale > 1).sum())
        text = f"{with_rm} pixels have an RM, {pooled} of them from their neighbours"
        return {"Pooled": f"{text}; the noise is correlated over {self.lattice.noise_beams:.2f} beams"}, with_rm
