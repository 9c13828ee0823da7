"""The `unet` stage of either preset: each detection's components."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...faraday.batched import where
from ...faraday.fitting.explanation import Explanation
from ...faraday.fitting.instrument import Instrument
from ...faraday.fitting.measure import Components
from ...faraday.fitting.scores import POOR_FIT_SIGMA
from ...faraday.flags import Flag
from ...faraday.operator import FaradayOperator
from ...faraday.spectra import Spectra
from ...faraday.stokes_i import TotalIntensity
from ...faraday.terms import CROSS_HAND, LEAKAGE, SKY_TERMS, SLAB, THIN
from ...networks.store import load_stage_model
from ...networks.unet import paper
from ...networks.unet.cubes import model_spectrum, restored_size
from ..batch import Batch, on_device
from ..detection import Detections
from ..results import COMPONENT_DTYPE, COMPONENT_VALUES, Results, all_on_host, complex_parts, on_host
from ..setup import Setup
from .stage import Stage, on_each

_OF_ALL_COMPONENTS = (
    *(f"{name}{end}" for name in ("pol_int_total", "rm_mean", "rm_dispersion") for end in ("", "_err")),
    "chi2",
)
# Self-absorption rises with an index of 2.5 at most, and the steepest pulsars and relics fall with about -4.5.
_POSSIBLE_INDICES, _IMPOSSIBLE_SIGMA = (-5.0, 3.0), 3.0


def _component_rows(components: Components, places: np.ndarray) -> np.ndarray:
    """The rows of the table of components, for spectra that lie at `places` in the batch."""
    pixel, rank = components.rm.isfinite().T.nonzero().T
    names = (*COMPONENT_VALUES, "index", "index_err", "sigma", "delta", "curvature", "leakage")
    columns = all_on_host(
        {name: getattr(components, name)[rank, pixel] for name in (*names, "term")} | {"rank": rank + 1, "x": pixel}
    )
    columns |= {"x": places[columns["x"]], "term": np.array(list(SKY_TERMS), bytes)[columns["term"].astype(int)]}
    rows = np.zeros(len(pixel), COMPONENT_DTYPE)
    for name, values in columns.items():
        rows[name] = values
    rows["thin"], rows["slab"] = (rows["term"] == term.name.encode() for term in (THIN, SLAB))
    return rows


def _instrument_rows(
    instrument: Instrument, explanation: Explanation, components: Components, places: np.ndarray
) -> np.ndarray:
    """Rows for leakage and the brightest component's mirror image: thin, ranked last, and without errors."""
    if not (explanation.has(LEAKAGE.name) | explanation.has(CROSS_HAND.name)).any():
        return np.zeros(0, COMPONENT_DTYPE)
    amplitudes, response = explanation.instrument_signal(instrument)[0], instrument.response
    zero_radm2 = response.instrumental_depth * response.resolution_radm2
    zero_deg = np.degrees(response.instrumental_depth * response.reference)
    images: dict[str, tuple] = {}  # the share, and of what flux; then the RM, angle, index and curvature
    if LEAKAGE.name in amplitudes and explanation.total is not None:
        total, share = explanation.total, LEAKAGE.share(explanation.thin.spectra, amplitudes[LEAKAGE.name])
        shape = total.index.nan_to_num(0.0), total.curvature.nan_to_num(0.0)
        images[LEAKAGE.name] = share, total.flux, zero_radm2, -zero_deg, *shape
    if CROSS_HAND.name in amplitudes:
        place = 2 * zero_radm2 - components.rm[0], -components.pol_angle[0]
        share = CROSS_HAND.share(explanation.thin.spectra, amplitudes[CROSS_HAND.name])
        images[CROSS_HAND.name] = share, components.pol_int[0], *place, components.index[0], components.curvature[0]
    tables, rank = [], components.rm.isfinite().sum(0)
    for name, (share, flux, rm, angle_deg, index, curvature) in images.items():
        pixel, rank = where(explanation.has(name)), rank + explanation.has(name)
        columns = {"pol_int": share.abs() * flux, "pol_angle": (share.angle().rad2deg() / 2 + angle_deg) % 180}
        columns |= {"rm": rm + 0 * flux, "rank": rank, "index": index, "curvature": curvature}
        tables.append(rows := np.zeros(len(pixel), COMPONENT_DTYPE))
        for column in COMPONENT_DTYPE.names or ():
            if column in columns or column.endswith("_err"):
                rows[column] = on_host(columns[column][pixel]) if column in columns else np.nan
        rows["x"], rows["term"], rows["thin"], rows["leakage"] = places[on_host(pixel)], THIN.name, 1, 1
    return np.concatenate(tables)


def _impossible(index: Tensor, index_err: Tensor) -> Tensor:
    """Whether each spectral index lies significantly outside the physical range."""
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
    """Stores each detection's components and their maps.

    With the `fast` preset, detection has fitted them already, from the U-Net's proposals. With `paper`, they are read
    from the network's Faraday spectrum here.
    """

    def __init__(self, setup: Setup, instrument: Instrument) -> None:
        super().__init__(setup, instrument)
        if setup.presets["unet"] == "paper":
            self.network = load_stage_model(setup.models["unet"], "unet", "paper", instrument.device).network

    @cached_property
    def _operator(self) -> FaradayOperator:
        return FaradayOperator(self.setup.band, self.setup.depths_radm2, self.instrument.device)

    def _cubes(self, components: Components, dense: Tensor | None, spectra: Spectra) -> dict:
        band, depths = self.setup.band, on_device(self.setup.depths_radm2, self.instrument.device)
        lambda0_sq_m2 = spectra.reference / band.resolution_radm2
        if dense is None:
            model = model_spectrum(components, depths, lambda0_sq_m2)
        else:
            model = dense * spectra.noise[:, None] * (2j * lambda0_sq_m2[:, None] * depths).exp()
        resolution_radm2 = band.resolution_radm2 * self.instrument.coarsening(spectra)
        restored = restored_size(model, self.setup.phi_step_radm2, resolution_radm2)
        return complex_parts("unet_fdf_{}", on_host(model)) | {"unet_restored_tot": restored}

    def _deconvolve(self, part: Detections, batch: Batch, results: Results) -> np.ndarray:
        """Stores the maps and flags of these detections, and returns their rows of the table of components."""
        spectra, total, components, dense = part.found.thin.spectra, part.found.total, part.found.components, None
        if self.setup.presets["unet"] == "paper":
            spectra = part.as_observed(batch, results)
            dense = paper.dense_spectrum(self.network, self._operator, spectra)
            components = paper.read_components(
                dense, self._operator, self.instrument, spectra, self.setup.leakage_window_radm2
            )

        leakage = components.leakage == 1
        maps = {f"unet_{name}": getattr(components, name)[0].where(~leakage[0], torch.nan) for name in COMPONENT_VALUES}
        maps |= {f"unet_{name}": getattr(components, name) for name in _OF_ALL_COMPONENTS}
        maps |= {"unet_n_components": components.count, "unet_b_angle": (maps["unet_pol_angle"] + 90) % 180}
        flags = {
            Flag.POOR_FIT: components.misfit > POOR_FIT_SIGMA,
            Flag.LEAKAGE: leakage.any(0),
            Flag.BEYOND_RANGE: components.rm[0].abs() > self.setup.phi_max_radm2,
            Flag.UNPHYSICAL: _impossible(components.index, components.index_err).any(0),
        }
        if total is not None:
            maps |= _stokes_i_maps(maps["unet_pol_int"], maps["unet_pol_int_err"], total)
            flags[Flag.POOR_STOKES_I] = maps["unet_frac_pol"] > 1 + 2 * maps["unet_frac_pol_err"]
            flags[Flag.UNPHYSICAL] |= flags[Flag.POOR_STOKES_I] | _impossible(total.index, total.index_err)
        if self.setup.writes_any("unet_"):
            maps |= self.setup.wanted_cubes(self._cubes(components, dense, spectra))
        places = on_host(part.place)
        results.store_detected(places, maps)
        results.flag(places, flags)
        places = results.detected[places]
        return np.concatenate(
            [_component_rows(components, places), _instrument_rows(self.instrument, part.found, components, places)]
        )

    def run(self, batch: Batch, detections: list[Detections], results: Results) -> None:
        rows = on_each(lambda part: self._deconvolve(part, batch, results), detections)
        components = np.concatenate([results.components, *rows])
        results.components = components[np.argsort(components["x"], kind="stable")]
