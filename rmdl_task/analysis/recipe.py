"""One tile's recipe: detect, then run each stage on what was detected."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..faraday.band import MIN_CHANNELS, Band, depth_axis_radm2
from ..faraday.fitting.thin_fit import Instrument, beyond_range, fit_brightest
from ..faraday.flags import Flag
from ..networks.device import batch_size, choose_device, in_batches
from ..parset.options import Settings
from .batch import Pixels, Results, Timings, on_device
from .classical_stages import ClassicalStages
from .learned_stages import LearnedStages, Models
from .resolve import search_of

_ENOUGH_CHANNELS = 6
_CPU_BATCH_VOXELS = 2**18  # larger batches fall out of the cache


@dataclass(frozen=True, eq=False)
class Setup:
    """All that a recipe is made from. It is small, and travels to the workers."""

    band: Band
    settings: Settings  # resolved for the band
    models: Models
    batch_bytes: int = 500_000_000


def _store(target: dict[str, np.ndarray], count: int, rows: np.ndarray | slice, found: dict) -> None:
    for name, values in found.items():
        if name not in target:
            target[name] = np.full((count, *values.shape[1:]), np.nan, np.float32)
        target[name][rows] = values.cpu().numpy() if isinstance(values, Tensor) else values


class Recipe:
    def __init__(self, setup: Setup) -> None:
        self.band, self.settings = setup.band, setup.settings
        phi_max, phi_step, self.threshold = search_of(self.settings)
        self.device = choose_device(self.settings.device)
        self.instrument = Instrument(self.band, phi_max, self.device)
        self.depths_radm2 = depth_axis_radm2(phi_max, phi_step)
        self.learned = LearnedStages(self.instrument, self.settings, setup.models, self.depths_radm2)
        dense = self.settings.write_cubes or self.settings.unet_preset == "paper"
        self.batch = batch_size(
            self.device, 1500 * len(self.band) + 12_000 + 200 * len(self.depths_radm2) * dense, setup.batch_bytes
        )
        if self.device.type == "cpu":
            self.batch = min(self.batch, max(256, _CPU_BATCH_VOXELS // len(self.band)))

    @cached_property
    def classical(self) -> ClassicalStages:
        return ClassicalStages(self.band, self.settings)

    def _survey(self, pixels: Pixels) -> dict[str, np.ndarray]:
        """The maps that every pixel gets."""
        spectra = pixels.whitened(self.device)
        channels = spectra.channels
        valid = channels >= MIN_CHANNELS
        snr = self.instrument.search.peak(spectra.data, spectra.weight).snr
        few = (channels > 0) & (channels < max(_ENOUGH_CHANNELS, len(self.band) / 2))
        flags = ~valid * int(Flag.NO_DATA) + few * int(Flag.FEW_CHANNELS)
        maps = {
            "snr": snr.where(valid, torch.nan),
            "noise": spectra.noise.where(valid, torch.nan),
            "flags": flags.short(),
        }
        if pixels.i is not None and pixels.sigma_i is not None:
            total = on_device(pixels.i, self.device)
            weight = on_device(pixels.sigma_i, self.device).pow(-2).add_(total * 0)
            maps["stokes_i_mean"] = (weight * total).nan_to_num_(0.0).sum(0) / weight.nan_to_num_(0.0).sum(0)
        return {name: values.cpu().numpy() for name, values in maps.items()}

    def detect(self, pixels: Pixels) -> Results:
        parts = list(in_batches(lambda rows: self._survey(pixels.take(rows)), len(pixels), len(pixels)))
        maps = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Results(len(pixels), maps, np.flatnonzero(maps["snr"] >= self.threshold))

    def _synthesise(self, pixels: Pixels, results: Results) -> None:
        valid = np.flatnonzero(np.isfinite(results.everywhere["snr"]))
        for start in range(0, len(valid), self.classical.chunk):
            rows = valid[start : start + self.classical.chunk]
            _store(results.everywhere, len(pixels), rows, self.classical.synthesise(pixels.take(rows)))

    def _clean(self, lit: Pixels, results: Results) -> None:
        noise = results.everywhere["noise"][results.lit]
        for start in range(0, len(lit), self.classical.chunk):
            rows = slice(start, start + self.classical.chunk)
            _store(results.detected, len(lit), rows, self.classical.clean(lit.take(rows), noise[rows]))
        stopped = results.detected["CLEAN_nIter"] >= self.settings.clean_max_iter
        results.everywhere["flags"][results.lit[stopped]] |= Flag.CLEAN_LIMIT.value

    def _learn(self, lit: Pixels, results: Results) -> None:
        stages = self.settings.stages

        def batch(rows: slice) -> np.ndarray | None:
            pixel = results.lit[rows]
            with results.seconds.of("first fit"):
                tied, total = lit.take(rows).tied(self.instrument.response)
                brightest = fit_brightest(self.instrument, tied)
                flags = beyond_range(self.instrument, brightest) * int(Flag.BEYOND_RANGE) | brightest.ambiguous * int(
                    Flag.AMBIGUOUS_RM
                )
                if total is not None:
                    flags |= total.flux.isnan() * int(Flag.FAINT_STOKES_I) | total.poor * int(Flag.POOR_STOKES_I)
            components = None
            if "unet" in stages:
                with results.seconds.of("unet"):
                    maps, components = self.learned.deconvolve(brightest, total, flags)
                    components["x"] = pixel[components["x"]]
                    _store(results.detected, len(lit), rows, maps)
            if "cnn" in stages:
                with results.seconds.of("cnn"):
                    _store(results.detected, len(lit), rows, self.learned.classify(brightest, flags))
            results.everywhere["flags"][pixel] |= flags.short().cpu().numpy()
            return components

        parts = [part for part in in_batches(batch, len(lit), self.batch) if part is not None]
        results.components = np.concatenate([results.components, *parts])

    @staticmethod
    def _subtract_foreground(foreground: np.ndarray, results: Results) -> None:
        results.everywhere.update(galactic_rm=foreground[0], galactic_rm_err=foreground[1])
        rm, error = foreground[:, results.lit]
        for stage, name, error_name in (
            ("unet", "unet_rm", "unet_rm_err"),
            ("rmclean", "phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2"),
        ):
            if name in results.detected:
                results.detected[f"{stage}_rm_residual"] = results.detected[name] - rm
                results.detected[f"{stage}_rm_residual_err"] = np.hypot(results.detected[error_name], error)

    @torch.inference_mode()
    def __call__(self, pixels: Pixels) -> Results:
        """In `components`, x is the pixel's place in `pixels`."""
        seconds = Timings()
        with seconds.of("detection"):
            results = self.detect(pixels)
        results.seconds = seconds
        stages, lit = self.settings.stages, pixels.take(results.lit)
        if "synthesis" in stages:
            with results.seconds.of("synthesis"):
                self._synthesise(pixels, results)
        if "rmclean" in stages and len(lit):
            with results.seconds.of("rmclean"):
                self._clean(lit, results)
        if stages != ("synthesis",):
            self._learn(lit, results)
        if pixels.foreground is not None:
            self._subtract_foreground(pixels.foreground, results)
        return results
