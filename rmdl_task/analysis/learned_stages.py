"""The `unet` and `cnn` stages of either preset, as named arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..faraday.fitting.common_index import with_index
from ..faraday.fitting.measure import Components
from ..faraday.fitting.thin_fit import Brightest, Instrument, fit_brightest
from ..faraday.flags import Flag
from ..faraday.operator import FaradayOperator
from ..faraday.stokes_i import TotalIntensity
from ..networks.cnn import fast as fast_cnn
from ..networks.cnn import paper as paper_cnn
from ..networks.cnn.network import Inception
from ..networks.model_file import Trained, load_model
from ..networks.unet import fast as fast_unet
from ..networks.unet import paper as paper_unet
from ..networks.unet.cubes import model_spectrum, restored_size
from ..networks.unet.network import UNet
from ..outputs.products import COMPONENT_COLUMNS, complex_parts
from ..parset.options import Settings
from .batch import COMPONENT_DTYPE, on_device

POOR_FIT_SIGMA = 4.0
_NETWORKS: dict[str, tuple[str, Callable[..., nn.Module]]] = {"unet": ("U-Net", UNet), "cnn": ("CNN", Inception)}


@dataclass(frozen=True)
class Models:
    paths: dict[str, Path]  # by stage
    common_index: tuple[float, float] | None = None  # and its spread, for the fast classifier


@lru_cache(maxsize=4)
def _load(path: Path, _modified_ns: int, stage: str, preset: str, device: torch.device) -> Trained:
    name, build = _NETWORKS[stage]
    with torch.inference_mode(False):
        return load_model(path, f"{preset} {name}", build, device)


def load_stage_model(path: Path, stage: str, settings: Settings, device: torch.device) -> Trained:
    """Once in each process."""
    return _load(path, path.stat().st_mtime_ns, stage, getattr(settings, f"{stage}_preset"), device)


def _component_rows(found: Components, curvature: Tensor, leakage_radm2: float) -> np.ndarray:
    pixel, rank = found.rm.isfinite().T.nonzero().T
    columns = {name: getattr(found, name)[rank, pixel] for name in COMPONENT_COLUMNS}
    columns |= {name: getattr(found, name)[pixel] for name in ("index", "index_err", "thin", "slab")}
    columns |= {
        "x": pixel,
        "rank": rank + 1,
        "curvature": curvature[pixel],
        "leakage": columns["rm"].abs() < leakage_radm2,
    }
    rows = np.zeros(len(pixel), COMPONENT_DTYPE)
    for name, values in columns.items():
        rows[name] = values.cpu().numpy()
    return rows


class LearnedStages:
    """Each stage also sets its bits in the `flags` that it is given."""

    def __init__(self, instrument: Instrument, settings: Settings, models: Models, depths_radm2: np.ndarray) -> None:
        self.instrument, self.settings, self.depths_radm2 = instrument, settings, depths_radm2
        self.common_index = models.common_index
        self.networks = {
            stage: load_stage_model(path, stage, settings, instrument.device).network
            for stage, path in models.paths.items()
        }

    @cached_property
    def _unet_operator(self) -> FaradayOperator:
        return FaradayOperator(self.instrument.band, self.depths_radm2, self.instrument.device)

    @cached_property
    def _cnn_operator(self) -> FaradayOperator:
        return paper_cnn.make_operator(self.instrument.band, self.instrument.device)

    def _cubes(self, found: Components, dense: Tensor | None, brightest: Brightest) -> dict:
        band, depths = self.instrument.band, on_device(self.depths_radm2, self.instrument.device)
        if dense is None:
            model = model_spectrum(found, depths, band.lambda0_sq_m2)
        else:
            model = dense * brightest.spectra.noise[:, None] * (2j * band.lambda0_sq_m2 * depths).exp()
        resolution_radm2 = band.resolution_radm2 * self.instrument.coarsening(brightest.spectra)
        restored = restored_size(model, float(depths[1] - depths[0]), resolution_radm2)
        return complex_parts("unet_fdf_{}", model.cpu().numpy()) | {"unet_restored_tot": restored}

    def deconvolve(self, brightest: Brightest, total: TotalIntensity | None, flags: Tensor) -> tuple[dict, np.ndarray]:
        network, leakage_radm2, dense = self.networks["unet"], self.settings.leakage_window, None
        if self.settings.unet_preset == "fast":
            found = fast_unet.deconvolve(network, self.instrument, brightest, leakage_radm2)
        else:
            dense = paper_unet.dense_spectrum(network, self._unet_operator, brightest.spectra)
            found = paper_unet.read_components(
                dense, self._unet_operator, self.instrument, brightest.spectra, leakage_radm2
            )

        leakage = found.rm.abs() < leakage_radm2
        maps = {f"unet_{name}": getattr(found, name)[0].where(~leakage[0], torch.nan) for name in COMPONENT_COLUMNS}
        maps |= {f"unet_{name}": getattr(found, name) for name in ("rm_mean", "rm_mean_err", "rm_dispersion", "chi2")}
        maps |= {"unet_n_components": found.rm.isfinite().sum(0), "unet_b_angle": (maps["unet_pol_angle"] + 90) % 180}
        flags |= (found.misfit > POOR_FIT_SIGMA) * int(Flag.POOR_FIT) | leakage.any(0) * int(Flag.LEAKAGE)
        flags |= (found.rm[0].abs() > self.instrument.phi_max_radm2) * int(Flag.BEYOND_RANGE)
        curvature = torch.zeros_like(found.index)
        if total is not None:
            fraction = maps["unet_pol_int"] / total.flux
            error = (maps["unet_pol_int_err"] / total.flux).hypot(fraction * total.flux_err / total.flux)
            maps |= {
                "unet_frac_pol": fraction,
                "unet_frac_pol_err": error,
                "stokes_i_model": total.flux,
                "stokes_i_model_err": total.flux_err,
            }
            maps |= {"stokes_i_index": total.index, "stokes_i_index_err": total.index_err}
            flags |= (fraction > 1 + 2 * error) * int(Flag.POOR_STOKES_I)
            curvature = total.curvature.nan_to_num(0.0) * ~total.poor
        if self.settings.write_cubes:
            maps |= self._cubes(found, dense, brightest)
        return maps, _component_rows(found, curvature, leakage_radm2)

    def classify(self, brightest: Brightest, flags: Tensor) -> dict:
        network = self.networks["cnn"]
        if self.settings.cnn_preset == "paper":
            p_complex, kind = paper_cnn.classify(network, self._cnn_operator, brightest.spectra)
            untrained = paper_cnn.outside_training(self.instrument.band, brightest)
        else:
            if self.common_index:
                brightest = fit_brightest(self.instrument, with_index(brightest.spectra, *self.common_index))
            p_complex, kind = fast_cnn.classify(network, self.instrument, brightest)
            untrained = fast_cnn.outside_training(self.instrument, brightest)
        flags |= untrained * int(Flag.CNN_UNTRAINED)
        return {"cnn_p_complex": p_complex, "cnn_class": kind}
