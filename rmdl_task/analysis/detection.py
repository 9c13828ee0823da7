"""Detection: the maps that every spectrum gets, and the thin fit from which the stages start."""

from dataclasses import dataclass

import numpy as np
import torch

from ..faraday.band import MIN_CHANNELS
from ..faraday.batched import PerPixel
from ..faraday.fitting.instrument import Instrument
from ..faraday.fitting.thin_fit import ThinFit, beyond_range, fit_thin
from ..faraday.flags import Flag
from ..faraday.stokes_i import TotalIntensity
from ..networks.device import batch_size, choose_device, in_batches
from .batch import Batch, on_device
from .results import Results, on_host
from .setup import Setup

_ENOUGH_CHANNELS = 6  # for two components and their widths
_CPU_BATCH_VOXELS = 2**18  # larger batches fall out of the cache
# The fit's peak memory for one spectrum: for each channel, for the networks, and for each depth of a dense spectrum.
_CHANNEL_BYTES, _NETWORK_BYTES, _DEPTH_BYTES = 1500, 12_000, 200


@dataclass(frozen=True)
class Detections(PerPixel):
    """Some of a batch's detected spectra, on the device."""

    place: torch.Tensor  # in `Results.detected`
    thin: ThinFit
    total: TotalIntensity | None

    def __len__(self) -> int:
        return len(self.place)


class Detector:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.device = setup, choose_device(setup.device)
        self.instrument = Instrument(setup.band, setup.phi_max_radm2, self.device)
        channels, dense = len(setup.band), setup.write_cubes or setup.presets["unet"] == "paper"
        bytes_each = _CHANNEL_BYTES * channels + _NETWORK_BYTES + _DEPTH_BYTES * len(setup.depths_radm2) * dense
        self.batch_size = batch_size(self.device, bytes_each, setup.batch_bytes)
        if self.device.type == "cpu":
            self.batch_size = min(self.batch_size, max(256, _CPU_BATCH_VOXELS // channels))

    def _maps(self, batch: Batch) -> dict[str, np.ndarray]:
        spectra = batch.whitened(self.instrument.response)
        channels = spectra.channels
        valid = channels >= MIN_CHANNELS
        snr = self.instrument.search.peak(spectra.data, spectra.weight).snr
        half = len(self.setup.band) / 2 if batch.own_lambda0_sq_m2 is None else 0
        few = (channels > 0) & (channels < max(_ENOUGH_CHANNELS, half))
        maps = {
            "snr": snr.where(valid, torch.nan),
            "noise": spectra.noise.where(valid, torch.nan),
            "flags": (~valid * int(Flag.NO_DATA) + few * int(Flag.FEW_CHANNELS)).short(),
        }
        if batch.i is not None and batch.sigma_i is not None:
            total = on_device(batch.i, self.device)
            weight = on_device(batch.sigma_i, self.device).pow(-2).add_(total * 0)
            maps["stokes_i_mean"] = (weight * total).nan_to_num_(0.0).sum(0) / weight.nan_to_num_(0.0).sum(0)
        return {name: on_host(values) for name, values in maps.items()}

    def survey(self, batch: Batch) -> Results:
        """The S/N, noise and flags of every spectrum, and which pass the threshold."""
        parts = list(in_batches(lambda spectra: self._maps(batch.take(spectra)), len(batch), len(batch)))
        maps = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Results(batch.row, maps, np.flatnonzero(maps["snr"] >= self.setup.threshold))

    def fit(self, batch: Batch, results: Results) -> list[Detections]:
        """The thin fits of the detected spectra, in parts that suit the device. It sets their flags in `results`."""
        detected = batch.take(results.detected)

        def part(places: slice) -> Detections:
            spectra, total = detected.take(places).with_stokes_i(self.instrument.response)
            thin = fit_thin(self.instrument, spectra)
            flags = {Flag.BEYOND_RANGE: beyond_range(self.instrument, thin), Flag.AMBIGUOUS_RM: thin.ambiguous}
            if total is not None:
                flags |= {Flag.FAINT_STOKES_I: total.flux.isnan(), Flag.POOR_STOKES_I: total.poor}
            results.flag(places, flags)
            return Detections(torch.arange(places.start, places.stop, device=self.device), thin, total)

        return list(in_batches(part, len(detected), self.batch_size))
