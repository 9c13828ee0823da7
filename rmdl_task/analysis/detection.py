"""Detection: the maps that every spectrum gets, and the fit of sky and instrument that the stages read."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..faraday.band import MIN_CHANNELS
from ..faraday.batched import PerPixel, where
from ..faraday.binning import BINS
from ..faraday.fitting.explain import explain
from ..faraday.fitting.explainer import Explainer
from ..faraday.fitting.explanation import Explanation
from ..faraday.fitting.instrument import ENOUGH_CHANNELS, Instrument
from ..faraday.fitting.thin_fit import beyond_range
from ..faraday.flags import Flag
from ..faraday.spectra import Spectra
from ..faraday.terms import INSTRUMENT_TERMS, LEAKAGE
from ..networks.device import batch_size, choose_device, in_batches
from ..networks.store import load_stage_model
from ..networks.unet.proposals import proposer
from .batch import Batch, on_device
from .results import Results, all_on_host, on_host
from .setup import Setup

# A batch costs a tenth of a second however small it is, for the few spectra that need many steps. From this size on,
# that no longer shows on a CPU.
_CPU_BATCH_SPECTRA = 2**16
# Arrays over 32 MB are slow, since their memory is not reused: see `runtime/tuning.py`. Q and U stay under that with so
# many voxels. But a batch is never cut to fewer spectra than the second number for that reason.
_CPU_BATCH_VOXELS, _LEAST_CPU_BATCH_SPECTRA = 4_000_000, 2**12
# A choice: a step that under this share of a batch need may be postponed. So few spectra cost little to fit afresh.
_RARE_STEP_SHARE = 1 / 32
_CPU_SURVEY_VOXELS = 2**18  # which stay in the cache
# The fit's memory for one spectrum: for itself, for each channel or bin that is fitted, and for each channel that is
# binned. They are the peak measured on blends, with room to spare for the selection loop, which gets a third.
# A CPU needs less, since it makes each step's arrays for a few spectra at a time.
_FIT_BYTES = {"cpu": (2000, 450, 125), "cuda": (12_000, 1500, 300)}
_SELECTION_BYTES = 800  # for each channel of a spectrum in that loop, measured on blends with leakage and a spike
_DEPTH_BYTES = 200  # for each depth of a dense spectrum


@dataclass(frozen=True)
class Detections(PerPixel):
    """Some of a batch's detected spectra, on the device."""

    place: torch.Tensor  # in `Results.detected`
    found: Explanation

    def __len__(self) -> int:
        return len(self.place)

    def as_observed(self, batch: Batch, results: Results) -> Spectra:
        """For the `paper` networks, which are trained on plain spectra: with only the rejected channels taken out."""
        fitted = self.found.thin.spectra
        spectra = batch.take(results.detected[on_host(self.place)]).whitened(fitted.response)
        spectra = replace(spectra.without_channels(fitted.weight == 0), index_prior=fitted.index_prior)
        return spectra.at_depth(self.found.thin.depth)


class Detector:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.device = setup, choose_device(setup.device)
        self.instrument = Instrument(
            setup.band,
            setup.phi_max_radm2,
            self.device,
            setup.instrumental_rm_radm2,
            setup.leakage_limit,
            setup.band_edges_hz,
            setup.mirror_limit,
        )
        propose = None
        if "unet" in setup.models and setup.presets["unet"] == "fast":
            network = load_stage_model(setup.models["unet"], "unet", "fast", self.device).network
            propose = proposer(network, self.instrument)
        needs_components = bool(propose or setup.qufit or setup.leakage_window_radm2)
        in_selection = batch_size(self.device, 3 * _SELECTION_BYTES * len(setup.band), setup.batch_bytes)
        self.explainer = Explainer(self.instrument, propose, setup.leakage_window_radm2, needs_components, in_selection)
        self._noise_at_zero = self.instrument.response.variance_at_zero**0.5
        channels, dense = len(setup.band), setup.write_cubes or setup.presets["unet"] == "paper"
        own_bytes, fitted_bytes, binned_bytes = _FIT_BYTES[self.device.type]
        fitted = BINS if self.instrument.binning else channels
        bytes_each = own_bytes + max(fitted_bytes * fitted, binned_bytes * channels)
        bytes_each += _DEPTH_BYTES * len(setup.depths_radm2) * dense
        self.batch_size = batch_size(self.device, bytes_each, setup.batch_bytes)
        if self.device.type == "cpu":
            fastest = max(_LEAST_CPU_BATCH_SPECTRA, min(_CPU_BATCH_SPECTRA, _CPU_BATCH_VOXELS // channels))
            self.batch_size = min(self.batch_size, fastest)

    def _maps(self, batch: Batch) -> dict[str, np.ndarray]:
        spectra = batch.whitened(self.instrument.response).with_artefact()
        channels = spectra.channels
        valid = channels >= MIN_CHANNELS
        snr = self.instrument.peak(spectra, spectra.data).snr
        half = len(self.setup.band) / 2 if batch.own_lambda0_sq_m2 is None else 0
        few = (channels > 0) & (channels < max(ENOUGH_CHANNELS, half))
        maps = {
            "snr": snr.where(valid, torch.nan),
            "noise": (spectra.noise * self._noise_at_zero).where(valid, torch.nan),
            "flags": (~valid * int(Flag.NO_DATA) + few * int(Flag.FEW_CHANNELS)).int(),
        }
        if stokes_i := batch.stokes_i(self.device):
            total, weight = stokes_i[0], stokes_i[1].pow(-2).add(stokes_i[0], alpha=0)
            maps["stokes_i_mean"] = (weight * total).nan_to_num_(0.0).sum(0) / weight.nan_to_num_(0.0).sum(0)
        return all_on_host(maps)

    def survey(self, batch: Batch) -> Results:
        """The S/N, noise and flags of every spectrum, and which pass the threshold."""
        size = max(64, _CPU_SURVEY_VOXELS // len(batch.q)) if self.device.type == "cpu" else len(batch)
        parts = list(in_batches(lambda spectra: self._maps(batch.take(spectra)), len(batch), size))
        maps = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Results(batch.row, maps, np.flatnonzero(maps["snr"] >= self.setup.threshold))

    def explained(self, batch: Batch, may_postpone: bool = False) -> list[Explanation]:
        """The sky and the instrument terms of these spectra. Each part's `pixel` is a place in the batch."""

        def parts(places: slice) -> list[Explanation]:
            some = batch.take(places)
            fewest = int(_RARE_STEP_SHARE * len(some)) if may_postpone else 0
            found = explain(self.explainer, some.whitened(self.instrument.response), some.stokes_i(self.device), fewest)
            return [replace(part, pixel=part.pixel + places.start) for part in found]

        return [part for found in in_batches(parts, len(batch), self.batch_size) for part in found]

    def _leakage_frac(self, part: Explanation) -> torch.Tensor:
        """(pixel): the share of Stokes I in the leakage term, or else in a component that could be leakage; or NaN."""
        assert part.total is not None
        share = part.components.pol_int.where(part.could_be_leakage, 0).amax(0) / part.total.flux
        if (accepted := part.has(LEAKAGE.name)).any():
            amplitude = part.instrument_signal(self.instrument)[0][LEAKAGE.name]
            share = torch.where(accepted, LEAKAGE.share(part.thin.spectra, amplitude).abs(), share)
        return share.where(share > 0, torch.nan)

    def _record(self, part: Explanation, results: Results) -> None:
        """Puts what the fit found of the instrument, and the S/N that follows, in the maps of every spectrum."""
        thin, choice, total, places = part.thin, part.choice, part.total, on_host(part.pixel)
        rows, maps = results.detected[places], {"outlier_freq": torch.full_like(thin.snr, torch.nan)}
        # The search is made again where channels were rejected or Stokes I is the template.
        searched = torch.zeros_like(thin.ambiguous) if total is None else total.is_template
        snr = thin.peak_snr
        if choice is not None:
            spiked, worst = choice.rejected.any(0), (choice.plain.data.square().sum(0) * choice.rejected).argmax(0)
            maps["outlier_freq"] = snr.new_tensor(self.setup.band.freq_hz)[worst].where(spiked, torch.nan)
            searched, snr = searched | spiked, snr * choice.scatter.sqrt()
        maps["snr"] = snr.where(searched, on_device(results.everywhere["snr"][rows], self.device))
        source = maps["snr"] >= self.setup.threshold
        flags = {Flag.BEYOND_RANGE: beyond_range(self.instrument, thin), Flag.AMBIGUOUS_RM: thin.ambiguous}
        flags[Flag.LEAKAGE] = part.could_be_mirror.any(0)
        if total is not None:
            maps["leakage_frac"] = self._leakage_frac(part).where(source, torch.nan)
            flags |= {
                Flag.FAINT_STOKES_I: total.flux.isnan(),
                Flag.POOR_STOKES_I: total.poor | total.confused,
                Flag.LEAKAGE: flags[Flag.LEAKAGE] | maps["leakage_frac"].isfinite(),
                Flag.STOKES_I_TEMPLATE: total.is_template,
            }
        results.store(rows, maps)
        flags = {flag: mask & source for flag, mask in flags.items()}
        for name, term in INSTRUMENT_TERMS.items() if choice is not None else ():
            flags[term.flag] = part.has(name) & (source | term.rejects_channels) | flags.get(term.flag, False)
        results.flag(places, flags)

    def fit(self, batch: Batch, results: Results, may_postpone: bool = False) -> list[Detections]:
        """The explanations of the detected spectra, in parts that suit the device.

        It sets their flags in `results`, and drops from `results.detected` those that were no more than a spike.
        With `may_postpone`, it also drops those that need a rare step of the fit, and sets their S/N to NaN.
        """
        detected = batch if len(results.detected) == len(batch) else batch.take(results.detected)
        parts, postponed = self.explained(detected, may_postpone), np.ones(len(detected), bool)
        for part in parts:
            self._record(part, results)
            postponed[on_host(part.pixel)] = False
        results.everywhere["snr"][results.detected[postponed]] = np.nan
        kept = results.everywhere["snr"][results.detected] >= self.setup.threshold
        results.detected = results.detected[kept]
        place = torch.from_numpy(np.where(kept, kept.cumsum() - 1, -1)).to(self.device)
        found = [Detections(place[part.pixel], part) for part in parts]
        if not kept.all():
            found = [part.take(where(part.place >= 0)) for part in found]
        return [part for part in found if len(part)]
