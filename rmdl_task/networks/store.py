"""Which weights a run uses: shipped, kept in `model_dir`, or trained now."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import nn

from ..errors import InputError
from ..faraday.band import Band, depth_axis_radm2
from ..faraday.fitting.instrument import Instrument
from ..faraday.fitting.thin_fit import fit_thin
from ..faraday.operator import FaradayOperator
from ..faraday.spectra import Spectra
from .cnn import paper as paper_cnn
from .cnn import training as cnn_training
from .cnn.network import Inception
from .model_file import SHIPPED, TRAIN_AGAIN, Trained, load_model, save_model
from .unet import paper as paper_unet
from .unet import paper_training
from .unet import training as unet_training
from .unet.network import UNet

log = logging.getLogger(__name__)
MIN_ADAPTATION_SPECTRA, MIN_PAPER_SPECTRA = 500, 50  # so that the tenth held out can tell epochs apart
_DIVERGED = 3.0  # times the untrained network's loss: more than a few unlucky steps give
_ADAPTATION_VOXELS = 2**18
_NETWORKS: dict[str, tuple[str, Callable[..., nn.Module]]] = {"unet": ("U-Net", UNet), "cnn": ("CNN", Inception)}


class Sampler(Protocol):
    def __call__(self, count: int, as_in_paper: bool) -> Spectra:
        """Up to `count` observed spectra in random order: detected ones, or those that the paper trains on."""


@lru_cache(maxsize=4)
def _load(path: Path, _modified_ns: int, stage: str, preset: str, device: torch.device) -> Trained:
    name, build = _NETWORKS[stage]
    with torch.inference_mode(False):
        return load_model(path, f"{preset} {name}", build, device)


def load_stage_model(path: Path, stage: str, preset: str, device: torch.device) -> Trained:
    """Reads a model, once in each process. Raises `InputError` if it is damaged or of another kind.

    Args:
        path: Its file.
        stage: `unet` or `cnn`.
        preset: `fast` or `paper`.
        device: Where the network is put.
    """
    return _load(path, path.stat().st_mtime_ns, stage, preset, device)


def _check_learning(stage: str, validation: list[float]) -> None:
    """Training keeps the best weights, which are the untrained ones if no epoch did better."""
    untrained, *losses = validation
    if any(loss < untrained for loss in losses):
        return
    course = f"The validation loss of the paper {_NETWORKS[stage][0]} went from {untrained:.4g} to {losses[-1]:.4g}"
    if not losses[-1] < _DIVERGED * untrained:
        cure = "Lower unet_learning_rate" if stage == "unet" else "Try another seed"
        raise InputError(f"{course}: its training diverged. {cure}.")
    log.warning("Warning: %s, so it has learnt nothing and its results mean nothing. Raise %s_epochs.", course, stage)


@dataclass(frozen=True)
class ModelStore:
    """The models for one band and search range."""

    folder: Path
    band: Band
    phi_max_radm2: float
    phi_step_radm2: float
    presets: dict[str, str]  # of the stages that are run
    unet_design: paper_training.UNetTraining
    cnn_design: paper_cnn.ClassifierTraining
    train: bool | None  # None trains the paper presets alone
    seed: int
    device: torch.device

    def _design(self, stage: str) -> dict:
        return asdict(self.unet_design if stage == "unet" else self.cnn_design)

    def _kept_path(self, stage: str) -> Path:
        """A fast model's name holds its band, so that one folder can serve several."""
        band_tag = hashlib.sha256(np.round(self.band.freq_hz, -3).tobytes()).hexdigest()[:8]
        return self.folder / f"{stage}_{'paper' if self.presets[stage] == 'paper' else f'fast_{band_tag}'}.safetensors"

    def _check_paper_model(self, stage: str, path: Path, card: dict) -> None:
        freq_hz, band = np.array(card["freq_hz"]), self.band
        if len(freq_hz) != len(band) or (np.abs(freq_hz - band.freq_hz) > 0.1 * band.width_hz).any():
            trained, given = (
                f"{len(hz)} channels from {hz[0] / 1e6:.6g} to {hz[-1] / 1e6:.6g} MHz" for hz in (freq_hz, band.freq_hz)
            )
            raise InputError(
                f"The model {path} was trained for another band: {trained}, where the data have {given}. {TRAIN_AGAIN}"
            )
        if stage == "unet" and not np.isclose(card["phi_step"], self.phi_step_radm2):
            raise InputError(
                f"The model {path} was trained with phi_step = {card['phi_step']:g}, not {self.phi_step_radm2:g}. "
                f"Set that. Or: {TRAIN_AGAIN}"
            )
        if self.train is not False and card["recipe"] != self._design(stage):
            raise InputError(
                f"The model {path} was trained with other settings, {card['recipe']}. Set train = false to use it. "
                f"Or: {TRAIN_AGAIN}"
            )

    def check(self) -> None:
        """Raises `InputError` if the kept models do not suit the run, so that this is known before any long work."""
        for stage, preset in self.presets.items():
            path = self._kept_path(stage)
            if path.exists():
                card = load_stage_model(path, stage, preset, self.device).card
                if preset == "paper":
                    self._check_paper_model(stage, path, card)
            elif preset == "paper" and self.train is False:
                raise InputError(
                    f"{stage}_preset = paper has no shipped weights, and there is no {path}. "
                    "Set train = true, or model_dir."
                )
        depths = 2 * self.phi_max_radm2 / self.phi_step_radm2 + 1
        if self.presets.get("unet") == "paper" and depths > paper_unet.MAX_DEPTHS:
            raise InputError(
                f"unet_preset = paper takes at most {paper_unet.MAX_DEPTHS} depths. Lower phi_max, or raise phi_step."
            )

    def _train_paper(self, stage: str, sample: Sampler) -> Trained:
        checkpoint = self._kept_path(stage).with_suffix(".checkpoint")
        if stage == "cnn":
            model = paper_cnn.train_paper(self.band, self.cnn_design, self.seed, self.device, checkpoint)
        else:
            observed = sample(self.unet_design.observed, as_in_paper=True)
            if len(observed) < MIN_PAPER_SPECTRA:
                raise InputError(
                    "unet_preset = paper trains on spectra with Stokes I at 3 to 30 sigma (without I, on detected "
                    f"ones). There are {len(observed)}, and it needs {MIN_PAPER_SPECTRA}. "
                    "Use unet_preset = fast, or a model_dir with a model for this band."
                )
            log.info("Training the paper U-Net on %d observed spectra.", len(observed))
            operator = FaradayOperator(
                self.band, depth_axis_radm2(self.phi_max_radm2, self.phi_step_radm2), self.device
            )
            model = paper_training.train_paper(operator, observed, self.unet_design, self.seed, checkpoint)
        _check_learning(stage, model.card["history"]["validation"])
        model.card.update(recipe=self._design(stage), freq_hz=self.band.freq_hz.tolist(), phi_step=self.phi_step_radm2)
        return model

    def _adapt(self, stage: str, sample: Sampler) -> Trained | None:
        observed = sample(max(2 * MIN_ADAPTATION_SPECTRA, _ADAPTATION_VOXELS // len(self.band)), as_in_paper=False)
        if (count := len(observed)) < MIN_ADAPTATION_SPECTRA:
            log.info(
                "Not adapting the %s: %d spectra are detected, and that needs %d.", stage, count, MIN_ADAPTATION_SPECTRA
            )
            return None
        log.info("Adapting the %s to %d observed spectra.", stage, count)
        instrument = Instrument(self.band, self.phi_max_radm2, self.device)
        with torch.no_grad():
            thin = fit_thin(instrument, observed)
        shipped = load_stage_model(SHIPPED / f"{stage}.safetensors", stage, "fast", self.device)
        model = (unet_training if stage == "unet" else cnn_training).adapt(shipped, instrument, thin, self.seed)
        losses = model.card["history"]["validation"]
        log.info("Validation loss: %.4g as shipped, %.4g as kept.", losses[0], min(losses))
        return model

    def _path(self, stage: str, sample: Sampler) -> Path:
        path = self._kept_path(stage)
        if path.exists():
            log.info("Using the model %s.", path)
            return path
        if self.presets[stage] == "paper":
            model = self._train_paper(stage, sample)
        elif not self.train or not (model := self._adapt(stage, sample)):  # type: ignore[assignment]
            return SHIPPED / f"{stage}.safetensors"
        save_model(path, model)
        log.info("Saved the model %s.", path)
        return path

    def paths(self, sample: Sampler) -> dict[str, Path]:
        """The file of each stage's model, trained first if it must be."""
        return {stage: self._path(stage, sample) for stage in self.presets}
