"""The intensities in a region, from each of its pixels' own spectra, so that pooling moves no flux in or out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage, signal

from ..analysis.batch import Batch
from ..analysis.corrections import calibrated
from ..faraday.band import TYPICAL_INDEX
from ..faraday.fitting.instrument import Instrument
from ..faraday.flags import Flag
from ..imaging.blocks import Block
from ..imaging.photometry.pixels import ring_reach, thin_amplitudes, unbiased_intensity
from ..imaging.pooling.cells import inverse_variance, stokes_i_sums, weighted
from ..imaging.pooling.pooler import THIN_CURVATURE
from ..imaging.pooling.scales import equivalent_snr
from ..inputs.region_areas import Area
from .maps import Maps
from .pooled_maps import Pooling

_SIDE_PIXELS = 400  # of the blocks in which a region is measured
_SEARCHED_PIXELS = 1024  # at once
_FALSE_POWER_RATE = 2e-3  # of empty regions whose mean power passes for emission
# The root of a mean power is the mean of even emission, and above that of patchy emission. Rings give under either.
_MISSED_SHARE, _MISSED_SHARE_ERR = 0.8, 0.35
_LIMIT_SIGMA = 1.645  # 95%
_GUIDE_BEAMS = 3.0  # a pixel without an RM borrows the nearest one within this


def variance_of_sum(errors: np.ndarray, inner: Block, correlation: np.ndarray) -> float:
    """The share of the `inner` pixels in the variance of a sum whose terms have these errors and this correlation."""
    return float((errors * signal.fftconvolve(errors, correlation, "same"))[inner].sum())


@dataclass(frozen=True, eq=False)
class Photometer:
    pooling: Pooling
    maps: Maps

    @cached_property
    def _instrument(self) -> Instrument:
        setup = self.pooling.setup
        return Instrument(setup.band, setup.phi_max_radm2, torch.device("cpu"), setup.instrumental_rm_radm2)

    def blocks(self, area: Area, margin: int) -> Iterator[tuple[Block, Block, np.ndarray]]:
        """Blocks of the maps with this margin; the part of each that is its own; and its region's pixels with data."""
        box = Block(*self.pooling.field.box)
        if bounds := area.bounds(box):
            for block in bounds.within(box).split(_SIDE_PIXELS):
                outer, inner = block.padded((margin, margin), self.maps.shape)
                inside = area.covers(outer.placed_in(box)) & np.isfinite(self.maps.read("snr", *outer))
                if inside[inner].any():
                    yield outer, inner, inside

    def _batches(self, block: Block, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """The wanted pixels' flat places in the block, and their corrected spectra."""
        field, columns = self.pooling.field, block.shape[1]
        step = field.rows_at_once(columns)
        for start in range(0, len(wanted), step):
            if len(places := np.flatnonzero(rows := wanted[start : start + step])):
                batch = field.read(slice(block.ys.start + start, block.ys.start + start + len(rows)), block.xs)
                yield places + start * columns, calibrated(batch.take(places))

    def _stacked_rm(self, area: Area) -> float:
        """The depth at which the region's pixels together hold the most power."""
        instrument, (high, wide) = self._instrument, self.pooling.ladder.lattice.cell
        power = torch.zeros_like(instrument.search.depths)
        for block, _, inside in self.blocks(area, 0):
            some = np.zeros_like(inside)
            some[::high, ::wide] = inside[::high, ::wide]
            for _, batch in self._batches(block, some if some.any() else inside):
                for start in range(0, len(batch), _SEARCHED_PIXELS):
                    spectra = batch.take(slice(start, start + _SEARCHED_PIXELS)).whitened(instrument.response)
                    spectra = spectra.with_artefact()
                    power += instrument.search.snr_squared(spectra.data, spectra.weight, spectra.common).sum(0)
        return float(instrument.search.depths[power.argmax()]) * instrument.band.resolution_radm2

    def _guide(self, rm: np.ndarray, typical_rm: float) -> np.ndarray:
        if np.isnan(rm).all():
            return np.full_like(rm, typical_rm)
        steps = 1 / np.array(self.pooling.ladder.lattice.beam_pixels)
        beams, nearest = ndimage.distance_transform_edt(np.isnan(rm), steps, return_indices=True)
        return np.where(beams < _GUIDE_BEAMS, rm[*nearest], np.float32(typical_rm))

    def _block_sums(self, block: Block, inner: Block, inside: np.ndarray, typical_rm: float) -> dict:
        response, correlation = self._instrument.response, self.pooling.ladder.lattice.correlation
        names = ("rm", "rm_err", "rm_noise", "pol_int", "pol_int_err", "scale", "flags")
        pool = {name: self.maps.read(f"pool_{name}", *block) for name in names}
        depth = (self._guide(pool["rm"], typical_rm) / response.resolution_radm2).ravel()
        counted = np.zeros_like(inside)
        counted[inner] = inside[inner]
        amplitude, (noise, level) = np.zeros(inside.size, np.complex64), np.zeros((2, inside.size), np.float32)
        total = np.zeros((3, inside.size), np.float32)
        sums: dict = {"spectrum": np.zeros((2, len(response.offset)))}
        near = ndimage.maximum_filter(counted, 2 * ring_reach(correlation) + 1)
        for places, batch in self._batches(block, near):
            amplitude[places], noise[places], level[places] = thin_amplitudes(
                batch.whitened(response), torch.from_numpy(depth[places])
            )
            if batch.i is not None and batch.sigma_i is not None:
                total[:, places] = stokes_i_sums(
                    response, batch.i, batch.sigma_i, inverse_variance(batch.i, batch.sigma)
                )
                weight = inverse_variance(batch.i, batch.sigma_i) * counted.ravel()[places]
                sums["spectrum"] += weighted(batch.i, weight).sum(1), weight.sum(1)

        has_rm, bright = np.isfinite(pool["rm"]), pool["scale"] == 1
        noise = np.nan_to_num(noise.reshape(inside.shape), posinf=0)
        faint = unbiased_intensity(amplitude.reshape(inside.shape), noise, has_rm, correlation)
        # A pixel's own RM is not quite the pooled one, at which it was measured.
        missed = np.nan_to_num(pool["rm_err"] ** 2 - pool["rm_noise"] ** 2) / response.resolution_radm2**2
        faint *= (1 + 2 * THIN_CURVATURE * missed * (pool["flags"].astype(int) & Flag.AMBIGUOUS_RM == 0)) ** 0.25
        faint *= (sky := has_rm | (pool["flags"].astype(int) & Flag.LEAKAGE == 0))
        dim = counted & sky & ~has_rm & (noise > 0)
        sums |= {"dim_pixels": dim.sum(), "dim": faint[dim].sum(dtype=float), "dim_noise": noise[dim].sum(dtype=float)}
        sums["dim_power"] = np.sum(np.abs(amplitude[dim.ravel()] / noise[dim]) ** 2, dtype=float)
        sums["dim_level"] = np.nansum(level[dim.ravel()], dtype=float)
        sums["dim_pairs"] = variance_of_sum(1.0 * (inside & sky & ~has_rm), inner, correlation.by_lag**2)
        errors = np.where(bright, pool["pol_int_err"], noise) * inside
        with np.errstate(all="ignore"):
            with_i = inside & (total[1] > 0).reshape(inside.shape)
            stokes_i, errors_i = (
                np.where(with_i, (part / total[1]).reshape(inside.shape), 0) for part in (total[0], total[2] ** 0.5)
            )
        return sums | {
            "bright": float(pool["pol_int"][counted & bright].sum(dtype=float)),
            "faint": float(faint[counted & ~bright].sum(dtype=float)),
            "variance": variance_of_sum(errors, inner, correlation.by_lag),
            "pixels": int(counted.sum()),
            "stokes_i": float(stokes_i[inner].sum(dtype=float)),
            "variance_i": variance_of_sum(errors_i, inner, correlation.by_lag),
            "pixels_i": int(with_i[inner].sum()),
        }

    def _index(self, sums: dict) -> tuple[float, float]:
        """That of the region's Stokes I, and its error; NaN where it is too faint."""
        product, weight = sums["spectrum"]
        with np.errstate(all="ignore"):
            values, sigma = product / weight, weight**-0.5
            sigma *= np.sqrt(sums["variance_i"] * weight.sum()) / sums["pixels_i"]
        values, sigma = (part[:, None].astype(np.float32) for part in (values, sigma))
        total = Batch(np.zeros(1, int), values, values, sigma, values, sigma).with_stokes_i(self._instrument.response)[
            1
        ]
        assert total is not None
        return float(total.index), float(total.index_err)

    def _missed_by_rings(self, sums: dict, least_snr: float) -> tuple[float, float]:
        """How much more the pixels without an RM hold by their mean power, if they hold any; and how much they may."""
        if not (count := sums["dim_pixels"]) or not sums["dim_level"] > 0:
            return 0.0, 0.0
        # The level is measured too, from the other channels.
        samples = max(1.0, count**2 / sums["dim_pairs"] * (1 - 1 / len(self._instrument.band)))
        power, rings = sums["dim_power"] / sums["dim_level"], max(0.0, sums["dim"] / sums["dim_noise"])
        rings_snr = rings * max(1.0, count / self.pooling.ladder.lattice.correlation.area_pixels) ** 0.5
        seen = np.hypot(equivalent_snr(np.array(power), np.array(samples)), rings_snr) >= least_snr
        excess = max(0.0, power - 2)
        most = excess + _LIMIT_SIGMA * 2 * ((1 + 2 * excess) / samples) ** 0.5
        found, limit = (
            np.sqrt(np.array([excess, most]) * sums["dim_level"] / count) * sums["dim_noise"] - sums["dim"]
        ).clip(0)
        return found * seen, limit

    def means(self, area: Area, typical_rm: float | None) -> dict[str, float]:
        """The mean intensities at the reference frequency. `typical_rm` is for pixels that have none near them.

        Without one, the depth is searched for.
        """
        least_snr = self.pooling.setup.band.false_alarm_snr(
            self.pooling.setup.phi_max_radm2 * (typical_rm is None), _FALSE_POWER_RATE
        )
        typical_rm = self._stacked_rm(area) if typical_rm is None else typical_rm
        lattice, sums = self.pooling.ladder.lattice, Counter[str]()
        margin = ring_reach(lattice.correlation) + int(_GUIDE_BEAMS * max(lattice.beam_pixels)) + 1
        for block in self.blocks(area, margin):
            for name, value in self._block_sums(*block, typical_rm).items():
                sums[name] += value
        found, gain = {}, 1.0
        if count := sums["pixels_i"]:
            index, index_err = self._index(sums)
            # What a template with the typical index makes of a source with this one.
            log_freq = self._instrument.response.log_freq[:, 0].numpy()
            weight = self._instrument.band.inverse_variance * np.exp(2 * TYPICAL_INDEX * log_freq)
            gain = float(np.average(np.exp(np.nan_to_num(index - TYPICAL_INDEX) * log_freq), weights=weight))
            found = {"stokes_i_index": index, "stokes_i_index_err": index_err}
            found["stokes_i_mean"] = sums["stokes_i"] / gain / count
            found["stokes_i_mean_err"] = max(sums["variance_i"], 0) ** 0.5 / gain / count
        missed, most = self._missed_by_rings(sums, least_snr)
        measured, error = sums["bright"] + sums["faint"] / gain, max(sums["variance"], 0) ** 0.5
        return found | {
            "pol_int_mean": (measured + _MISSED_SHARE * missed / gain) / sums["pixels"],
            "pol_int_mean_err": np.hypot(error, _MISSED_SHARE_ERR * missed) / sums["pixels"],
            "pol_int_limit": (measured + max(most / gain, _LIMIT_SIGMA * error)) / sums["pixels"],
        }
