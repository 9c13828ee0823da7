"""Which weights a run uses: shipped, kept in `model_dir`, or trained now."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..analysis.batch import Pixels
from ..analysis.learned_stages import load_stage_model
from ..analysis.resolve import model_folder, search_of
from ..errors import InputError
from ..faraday.band import Band, depth_axis_radm2
from ..faraday.fitting.thin_fit import Instrument, fit_brightest
from ..faraday.operator import FaradayOperator
from ..parset.options import Settings
from .cnn import paper as paper_cnn
from .cnn import training as cnn_training
from .device import choose_device
from .model_file import SHIPPED, Trained, save_model
from .unet import paper as paper_unet
from .unet import paper_training
from .unet import training as unet_training

log = logging.getLogger(__name__)
# Gives up to so many observed spectra in random order: those that are detected, or those that the paper trains on.
Sampler = Callable[[int, bool], Pixels]
MIN_ADAPTATION_SPECTRA, MIN_PAPER_SPECTRA = 500, 50
_ADAPTATION_VOXELS = 2**18


class ModelStore:
    def __init__(self, settings: Settings, band: Band) -> None:
        self.settings, self.band, self.device = settings, band, choose_device(settings.device)
        self.phi_max, self.phi_step, _ = search_of(settings)
        self.stages = [stage for stage in ("unet", "cnn") if stage in settings.stages]
        self.recipes: dict[str, Any] = {
            "unet": paper_training.Recipe(
                settings.unet_width,
                settings.unet_epochs,
                settings.unet_observed,
                settings.unet_simulated,
                settings.unet_learning_rate,
            ),
            "cnn": paper_cnn.Recipe(
                settings.cnn_width, settings.cnn_epochs, settings.cnn_training, settings.cnn_validation
            ),
        }

    def _is_paper(self, stage: str) -> bool:
        return getattr(self.settings, f"{stage}_preset") == "paper"

    def _kept_path(self, stage: str) -> Path:
        """A fast model's name holds its band, so that one folder can serve several."""
        band_tag = hashlib.sha256(np.round(self.band.freq_hz, -3).tobytes()).hexdigest()[:8]
        return (
            model_folder(self.settings)
            / f"{stage}_{'paper' if self._is_paper(stage) else f'fast_{band_tag}'}.safetensors"
        )

    def _check_paper_model(self, stage: str, path: Path, card: dict) -> None:
        fix = "Delete it to train again, or set model_dir to another folder."
        freq_hz, band = np.array(card["freq_hz"]), self.band
        if len(freq_hz) != len(band) or (np.abs(freq_hz - band.freq_hz) > 0.1 * band.width_hz).any():
            spans = [
                f"{len(hz)} channels from {hz[0] / 1e6:.6g} to {hz[-1] / 1e6:.6g} MHz" for hz in (freq_hz, band.freq_hz)
            ]
            raise InputError(
                f"The model {path} was trained for another band: {spans[0]}, where the data have {spans[1]}. {fix}"
            )
        if stage == "unet" and not np.isclose(card["phi_step"], self.phi_step):
            raise InputError(
                f"The model {path} was trained with phi_step = {card['phi_step']:g}, not {self.phi_step:g}. "
                f"Set that. Or: {fix}"
            )
        if self.settings.train is not False and card["recipe"] != asdict(self.recipes[stage]):
            raise InputError(
                f"The model {path} was trained with other settings, {card['recipe']}. Set train = false to use it. "
                f"Or: {fix}"
            )

    def check(self) -> None:
        """Refuses now whatever would be refused after long work."""
        for stage in self.stages:
            path = self._kept_path(stage)
            if path.exists():
                card = load_stage_model(path, stage, self.settings, self.device).card
                if self._is_paper(stage):
                    self._check_paper_model(stage, path, card)
            elif self._is_paper(stage) and self.settings.train is False:
                raise InputError(
                    f"{stage}_preset = paper has no shipped weights, and there is no {path}. "
                    "Set train = true, or model_dir."
                )
        if (
            "unet" in self.stages
            and self._is_paper("unet")
            and 2 * self.phi_max / self.phi_step + 1 > paper_unet.MAX_DEPTHS
        ):
            raise InputError(
                f"unet_preset = paper takes at most {paper_unet.MAX_DEPTHS} depths. Lower phi_max, or raise phi_step."
            )

    def _train_paper(self, stage: str, sample: Sampler) -> Trained:
        recipe, seed, checkpoint = (
            self.recipes[stage],
            self.settings.seed,
            self._kept_path(stage).with_suffix(".checkpoint"),
        )
        if stage == "cnn":
            model = paper_cnn.train_paper(self.band, recipe, seed, self.device, checkpoint)
        else:
            observed = sample(recipe.observed, True)
            if len(observed) < MIN_PAPER_SPECTRA:
                raise InputError(
                    "unet_preset = paper trains on pixels with Stokes I at 3 to 30 sigma (without I, on detected "
                    "ones). There are "
                    f"{len(observed)}, and it needs {MIN_PAPER_SPECTRA}. "
                    "Use unet_preset = fast, or a model_dir with a model for this band."
                )
            log.info("Training the paper U-Net on %d observed spectra.", len(observed))
            operator = FaradayOperator(self.band, depth_axis_radm2(self.phi_max, self.phi_step), self.device)
            model = paper_training.train_paper(operator, observed.whitened(self.device), recipe, seed, checkpoint)
        model.card.update(recipe=asdict(recipe), freq_hz=self.band.freq_hz.tolist(), phi_step=self.phi_step)
        return model

    def _adapt(self, stage: str, sample: Sampler) -> Trained | None:
        observed = sample(max(2 * MIN_ADAPTATION_SPECTRA, _ADAPTATION_VOXELS // len(self.band)), False)
        if len(observed) < MIN_ADAPTATION_SPECTRA:
            log.info(
                "Not adapting the %s: %d spectra are detected, and that needs %d.",
                stage,
                len(observed),
                MIN_ADAPTATION_SPECTRA,
            )
            return None
        log.info("Adapting the %s to %d observed spectra.", stage, len(observed))
        instrument = Instrument(self.band, self.phi_max, self.device)
        with torch.no_grad():
            brightest = fit_brightest(instrument, observed.tied(instrument.response)[0])
        shipped = load_stage_model(SHIPPED / f"{stage}.safetensors", stage, self.settings, self.device)
        model = (unet_training if stage == "unet" else cnn_training).adapt(
            shipped, instrument, brightest, self.settings.seed
        )
        losses = model.card["history"]["validation"]
        log.info("Validation loss: %.4g as shipped, %.4g as kept.", losses[0], min(losses))
        return model

    def paths(self, sample: Sampler) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for stage in self.stages:
            path = self._kept_path(stage)
            if path.exists():
                log.info("Using the model %s.", path)
            elif (
                model := self._train_paper(stage, sample)
                if self._is_paper(stage)
                else self.settings.train and self._adapt(stage, sample)
            ):
                save_model(path, model)
                log.info("Saved the model %s.", path)
            else:
                path = SHIPPED / f"{stage}.safetensors"
            found[stage] = path
        return found
