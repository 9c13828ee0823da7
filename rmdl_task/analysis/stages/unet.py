"""The `unet` stage of either preset: each detection's components."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...faraday.batched import where
from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.measure import Components
from ...faraday.fitting.scores import POOR_FIT_SIGMA
from ...faraday.flags import Flag
from ...faraday.operator import FaradayOperator
from ...faraday.spectra import Spectra
from ...faraday.stokes_i import TotalIntensity
from ...faraday.terms import SLAB, TERMS, THIN
from ...networks.store import load_stage_model
from ...networks.unet import fast, paper
from ...networks.unet.cubes import model_spectrum, restored_size
from ..batch import Batch, on_device
from ..detection import Detections
from ..results import COMPONENT_DTYPE, COMPONENT_VALUES, Results, all_on_host, complex_parts, on_host
from ..setup import Setup
from .stage import Stage, on_each

_OF_ALL_COMPONENTS = ("rm_mean", "rm_mean_err", "rm_dispersion", "rm_dispersion_err", "chi2")
# Self-absorption rises with an index of 2.5 at most, and the steepest pulsars and relics fall with about -4.5.
_POSSIBLE_INDICES, _IMPOSSIBLE_SIGMA = (-5.0, 3.0), 3.0


def _component_rows(found: Components, places: np.ndarray) -> np.ndarray:
    pixel, rank = found.rm.isfinite().T.nonzero().T
    names = (*COMPONENT_VALUES, "index", "index_err", "sigma", "delta", "curvature", "leakage")
    columns = all_on_host(
        {name: getattr(found, name)[rank, pixel] for name in (*names, "term")} | {"rank": rank + 1, "x": pixel}
    )
    columns |= {"x": places[columns["x"]], "term": np.array(list(TERMS), bytes)[columns["term"].astype(int)]}
    rows = np.zeros(len(pixel), COMPONENT_DTYPE)
    for name, values in columns.items():
        rows[name] = values
    rows["thin"], rows["slab"] = (rows["term"] == term.name.encode() for term in (THIN, SLAB))
    return rows


def _leakage_rows(part: Detections, found: Components, places: np.ndarray) -> np.ndarray:
    """The leakage terms, as thin components that rank last. They have no errors."""
    pixel = where(part.leakage_term[0].isfinite())
    rows = np.zeros(len(pixel), COMPONENT_DTYPE)
    if part.total is None or not len(pixel):
        return rows
    leak, rank = torch.complex(*part.leakage_term), found.rm.isfinite().sum(0) + 1
    response = part.thin.spectra.response
    angle_deg = (leak.angle() / 2 - response.instrumental_depth * response.reference).rad2deg() % 180
    rows["rm"] = response.instrumental_depth * response.resolution_radm2
    columns = {"pol_int": leak.abs() * part.total.flux, "pol_angle": angle_deg, "rank": rank}
    for name, values in (
        columns | {"index": part.total.index.nan_to_num(0.0), "curvature": part.total.curvature.nan_to_num(0.0)}
    ).items():
        rows[name] = on_host(values[pixel])
    for name in COMPONENT_DTYPE.names or ():
        if name.endswith("_err"):
            rows[name] = np.nan
    rows["x"], rows["term"], rows["thin"], rows["leakage"] = places[on_host(pixel)], THIN.name, 1, 1
    return rows


def _impossible(index: Tensor, index_err: Tensor) -> Tensor:
    return (index - index.clamp(*_POSSIBLE_INDICES)).abs() > _IMPOSSIBLE_SIGMA * index_err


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

    def _deconvolve(self, part: Detections, batch: Batch, results: Results) -> np.ndarray:
        spectra, total, window_radm2, dense = part.thin.spectra, part.total, self.setup.leakage_window_radm2, None
        if self.setup.presets["unet"] == "fast":
            found = fast.deconvolve(self.network, self.instrument, part.thin, window_radm2)
        else:
            spectra = part.as_observed(batch, results)
            dense = paper.dense_spectrum(self.network, self._operator, spectra)
            found = paper.read_components(dense, self._operator, self.instrument, spectra, window_radm2)

        leakage = found.leakage == 1
        maps = {f"unet_{name}": getattr(found, name)[0].where(~leakage[0], torch.nan) for name in COMPONENT_VALUES}
        maps |= {f"unet_{name}": getattr(found, name) for name in _OF_ALL_COMPONENTS}
        maps |= {"unet_n_components": found.count, "unet_b_angle": (maps["unet_pol_angle"] + 90) % 180}
        flags = {
            Flag.POOR_FIT: found.misfit > POOR_FIT_SIGMA,
            Flag.LEAKAGE: leakage.any(0),
            Flag.BEYOND_RANGE: found.rm[0].abs() > self.setup.phi_max_radm2,
            Flag.UNPHYSICAL: _impossible(found.index, found.index_err).any(0),
        }
        if total is not None:
            maps |= _stokes_i_maps(maps["unet_pol_int"], maps["unet_pol_int_err"], total)
            flags[Flag.POOR_STOKES_I] = maps["unet_frac_pol"] > 1 + 2 * maps["unet_frac_pol_err"]
            flags[Flag.UNPHYSICAL] |= flags[Flag.POOR_STOKES_I] | _impossible(total.index, total.index_err)
        if self.setup.write_cubes:
            maps |= self._cubes(found, dense, spectra)
        places = on_host(part.place)
        results.store_detected(places, maps)
        results.flag(places, flags)
        places = results.detected[places]
        return np.concatenate([_component_rows(found, places), _leakage_rows(part, found, places)])

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        rows = on_each(lambda part: self._deconvolve(part, batch, results), detections)
        found = np.concatenate([results.components, *rows])
        results.components = found[np.argsort(found["x"], kind="stable")]
