"""The `unet` stage of either preset: each detection's components."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.measure import Components
from ...faraday.flags import Flag
from ...faraday.models import SLAB, TERMS, THIN
from ...faraday.operator import FaradayOperator
from ...faraday.spectra import Spectra
from ...faraday.stokes_i import TotalIntensity
from ...networks.store import load_stage_model
from ...networks.unet import fast, paper
from ...networks.unet.cubes import model_spectrum, restored_size
from ..batch import Batch, on_device
from ..detection import Detections
from ..results import COMPONENT_DTYPE, COMPONENT_VALUES, Results, complex_parts, on_host
from ..setup import Setup
from .stage import Stage, on_each

POOR_FIT_SIGMA = 4.0  # 3 in 100,000 right models


def _component_rows(found: Components, places: np.ndarray, curvature: Tensor, leakage: Tensor) -> np.ndarray:
    pixel, rank = found.rm.isfinite().T.nonzero().T
    names = (*COMPONENT_VALUES, "index", "index_err", "sigma", "delta")
    columns = {name: getattr(found, name)[rank, pixel] for name in names}
    columns |= {"rank": rank + 1, "curvature": curvature[pixel], "leakage": leakage[rank, pixel]}
    rows = np.zeros(len(pixel), COMPONENT_DTYPE)
    for name, values in columns.items():
        rows[name] = on_host(values)
    rows["x"], rows["term"] = (
        places[on_host(pixel)],
        np.array(list(TERMS), bytes)[on_host(found.term[rank, pixel].long())],
    )
    rows["thin"], rows["slab"] = (rows["term"] == term.name.encode() for term in (THIN, SLAB))
    return rows


def _stokes_i_maps(pol_int: Tensor, pol_int_err: Tensor, total: TotalIntensity) -> dict[str, Tensor]:
    fraction = pol_int / total.flux
    return {
        "unet_frac_pol": fraction,
        "unet_frac_pol_err": (pol_int_err / total.flux).hypot(fraction * total.flux_err / total.flux),
        "stokes_i_model": total.flux,
        "stokes_i_model_err": total.flux_err,
        "stokes_i_index": total.index,
        "stokes_i_index_err": total.index_err,
    }


class UNetStage(Stage):
    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        self.network = load_stage_model(setup.models["unet"], "unet", setup.presets["unet"], instrument.device).network

    @cached_property
    def _operator(self) -> FaradayOperator:
        return FaradayOperator(self.setup.band, self.setup.depths_radm2, self.instrument.device)

    def _cubes(self, found: Components, dense: Tensor | None, spectra: Spectra) -> dict:
        band, depths = self.setup.band, on_device(self.setup.depths_radm2, self.instrument.device)
        lambda0_sq_m2 = spectra.reference / band.resolution_radm2
        if dense is None:
            model = model_spectrum(found, depths, lambda0_sq_m2)
        else:
            model = dense * spectra.noise[:, None] * (2j * lambda0_sq_m2[:, None] * depths).exp()
        resolution_radm2 = band.resolution_radm2 * self.instrument.coarsening(spectra)
        restored = restored_size(model, self.setup.phi_step_radm2, resolution_radm2)
        return complex_parts("unet_fdf_{}", on_host(model)) | {"unet_restored_tot": restored}

    def _deconvolve(self, part: Detections, results: Results) -> np.ndarray:
        spectra, total, window_radm2, dense = part.thin.spectra, part.total, self.setup.leakage_window_radm2, None
        if self.setup.presets["unet"] == "fast":
            found = fast.deconvolve(self.network, self.instrument, part.thin, window_radm2)
        else:
            dense = paper.dense_spectrum(self.network, self._operator, spectra)
            found = paper.read_components(dense, self._operator, self.instrument, spectra, window_radm2)

        leakage = found.rm.abs() < window_radm2
        maps = {f"unet_{name}": getattr(found, name)[0].where(~leakage[0], torch.nan) for name in COMPONENT_VALUES}
        maps |= {f"unet_{name}": getattr(found, name) for name in ("rm_mean", "rm_mean_err", "rm_dispersion", "chi2")}
        maps |= {"unet_n_components": found.rm.isfinite().sum(0), "unet_b_angle": (maps["unet_pol_angle"] + 90) % 180}
        flags = {
            Flag.POOR_FIT: found.misfit > POOR_FIT_SIGMA,
            Flag.LEAKAGE: leakage.any(0),
            Flag.BEYOND_RANGE: found.rm[0].abs() > self.setup.phi_max_radm2,
        }
        curvature = torch.zeros_like(found.chi2)
        if total is not None:
            maps |= _stokes_i_maps(maps["unet_pol_int"], maps["unet_pol_int_err"], total)
            flags[Flag.POOR_STOKES_I] = maps["unet_frac_pol"] > 1 + 2 * maps["unet_frac_pol_err"]
            curvature = total.curvature.nan_to_num(0.0) * ~total.poor
        if self.setup.write_cubes:
            maps |= self._cubes(found, dense, spectra)
        places = on_host(part.place)
        results.store_detected(places, maps)
        results.flag(places, flags)
        return _component_rows(found, results.detected[places], curvature, leakage)

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        rows = on_each(lambda part: self._deconvolve(part, results), detections)
        results.components = np.concatenate([results.components, *rows])
