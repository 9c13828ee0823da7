"""What the sinks that write a run's files share: where they go, their provenance, the components and the report."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from astropy.io import fits

from ..analysis.results import COMPONENT_DTYPE, Timings
from ..analysis.setup import Setup
from ..inputs.field_calibration import SolvedField
from ..networks.model_file import SHIPPED
from ..networks.store import load_stage_model
from ..parset.options import Settings
from .ds9_analysis import write_analysis_file
from .field_leakage import write_field_leakage
from .growing_table import write_table
from .headers import provenance
from .posterior_view import posterior_view
from .products import Product, component_units
from .qufit_tables import write_qufit_table, write_samples
from .sink import Record, Sink
from .summary import Summary
from .views import Chosen, spectrum_view

if TYPE_CHECKING:
    from .figures.saving import Gallery

log = logging.getLogger(__name__)
DEFAULT_SPECTRA = 3  # drawn where no positions are asked for
_DESCRIBED_FIELDS = 4  # the solutions of more are only counted, and these are drawn
_MAPS = ("b_vectors", "rm", "b_vectors_close", "rm_close", "frac_pol", "complexity", "width", "qufit_maps")
_FIGURES = (*_MAPS, "pool_rm", "pool_frac_pol", "pool_scale", "band", "measurement", "comparison", "loss")
_GRID_FIGURES = ("grid", "rm_snr", "frac_pol_radius", "repeats")
_DIFFUSE_FIGURES = ("moments", "rmclean_moments", "profile", "structure_function")
Records = Callable[[], Iterator[Record]]  # each call goes through those of all tiles, in order


@dataclass(frozen=True)
class Delivery:
    """What a run is to write, and where."""

    folder: Path
    settings: Settings  # as the resolved parset will have them
    setups: list[Setup]
    products: list[Product]
    foreground_origin: str
    solved_fields: Sequence[SolvedField] = ()

    def path(self, name: str) -> Path:
        return self.folder / f"{self.settings.prefix}{name}"

    @property
    def models(self) -> list[tuple[str, Path]]:
        """Each stage's model files, once each."""
        return list(dict.fromkeys(pair for setup in self.setups for pair in setup.models.items()))

    @property
    def history(self) -> fits.Header:
        notes = [f"{stage} model: {'shipped' if path.parent == SHIPPED else path}" for stage, path in self.models]
        notes += [f"Galactic map: {self.foreground_origin}"] * bool(self.foreground_origin)
        return provenance(self.settings, notes, [field.solution for field in self.solved_fields])

    @property
    def corrected_fields(self) -> dict[str, SolvedField]:
        """The solutions that changed the data, by the name of their file and figure."""
        fields = (field for field in self.solved_fields if field.corrects)
        return {"field_leakage" + f"_{number}" * (number > 1): field for number, field in enumerate(fields, 1)}

    @property
    def positions(self) -> tuple[str, ...]:
        """All that the user has picked out, as they were typed."""
        return (*(self.settings.plot_positions or ()), *(self.settings.qufit_samples or ()))

    @property
    def has_rms(self) -> bool:
        return "unet" in self.settings.stages or "rmclean" in self.settings.stages


class FileSink(Sink):
    delivery: Delivery

    def check(self) -> None:
        """Raises now the `InputError` that would otherwise come after long work."""

    def file_names(self) -> list[str]:
        """Returns the names of all the files that it may write, without the prefix."""
        settings = self.delivery.settings
        drawn = range(1, 1 + (len(settings.plot_positions or ()) or DEFAULT_SPECTRA))
        spectra = [f"{kind}_{number}" for number in drawn for kind in ("spectrum", "source", "qufit", "corner")]
        figures = [
            f"fig_{name}.{kind}"
            for name in (*_FIGURES, *_GRID_FIGURES, *_DIFFUSE_FIGURES, *spectra, *self.delivery.corrected_fields)
            for kind in ("png", "pdf")
        ]
        return [
            "unet_components.fits",
            "qufit.fits",
            "rmdl.ds9",
            *(f"{name}.fits" for name in self.delivery.corrected_fields),
            *(f"qufit_samples_{number}.fits" for number, _ in enumerate(settings.qufit_samples or (), 1)),
            *["catalogue.fits", "catalogue_components.fits"] * settings.catalogue,
            *["report.html", *figures] * settings.plots,
        ]

    @abstractmethod
    def bytes_needed(self) -> int:
        """Returns about how many bytes it will write."""

    def layout(self) -> str:
        """Returns whatever else must be the same for an interrupted run's files to be of use."""
        return ""

    def begin(self) -> bool:
        """Readies the folder. Returns whether what an interrupted run wrote there is whole."""
        for stray in self.delivery.folder.iterdir():
            stray.unlink()
        return True

    def close(self) -> None:
        """Called once no more tiles will come, whether or not all did."""

    @abstractmethod
    def finish(self, records: Records, seconds: Timings) -> Summary:
        """Writes all that is made from the `records` of the finished tiles, except for the report."""

    def write_components(self, parts: Iterable[np.ndarray], flux_unit: str, cards: dict) -> None:
        if "unet" in self.delivery.settings.stages:
            path, primary = self.delivery.path("unet_components.fits"), fits.Header(cards) + self.delivery.history
            write_table(path, COMPONENT_DTYPE, component_units(flux_unit), parts, primary)

    def write_for_ds9(self, on_sky: bool) -> None:
        write_analysis_file(self.delivery.path("rmdl.ds9"), self.delivery.settings.prefix, on_sky)

    def write_field_calibration(self, summary: Summary) -> None:
        """Writes each field's solution, and adds it to the summary."""
        delivery, solved = self.delivery, self.delivery.solved_fields
        for name, field in delivery.corrected_fields.items():
            write_field_leakage(delivery.path(f"{name}.fits"), field, delivery.history)
        if len(solved) > _DESCRIBED_FIELDS:
            summary.facts["Leakage"] = f"{len(delivery.corrected_fields)} of {len(solved)} fields were corrected"
        elif solved:
            summary.facts["Leakage"] = "; ".join(f"solved {field.describe()}" for field in solved)

    def write_qufit(
        self, records: Records, flux_unit: str, chosen: Callable[[str], Chosen], names: np.ndarray | None = None
    ) -> None:
        """The table, with the rows' `names` if they have any; and the samples of the spectra `chosen` by position."""
        delivery = self.delivery
        if choices := delivery.setups[0].qufit:

            def parts() -> Iterator[np.ndarray]:
                return (record["qufit"] for record in records())

            write_qufit_table(delivery.path("qufit.fits"), choices, parts, names, flux_unit, delivery.history)
        for number, position in enumerate(delivery.settings.qufit_samples or (), 1):
            if view := posterior_view(chosen(position)):
                write_samples(delivery.path(f"qufit_samples_{number}.fits"), view, delivery.history)
            else:
                log.warning("Warning: there are no data at %r, so it has no samples.", position)

    def draw_chosen(self, gallery: "Gallery", number: int, chosen: Chosen) -> None:
        """The figures of one spectrum, the `number`th that is drawn."""
        from .figures.qufit import draw_posterior
        from .figures.spectrum import draw_spectrum

        with gallery.attempt(f"spectrum_{number}"):
            draw_spectrum(gallery, f"spectrum_{number}", spectrum_view(chosen))
        with gallery.attempt(f"qufit_{number}"):
            if chosen.setup.qufit and (view := posterior_view(chosen)):
                draw_posterior(gallery, number, view)

    def draw_common(self, gallery: "Gallery", summary: Summary, values: dict[str, np.ndarray]) -> None:
        """Adds the figures that every kind of run has, and hands all to the summary.

        `values` are a sample of the products, each (spectrum).
        """
        from .figures import calibration, charts
        from .figures.screens import draw_screens

        settings, presets = self.delivery.settings, self.delivery.setups[0].presets
        draw_screens(gallery, summary.regions, summary.structure, settings.redshift)
        for name, field in list(self.delivery.corrected_fields.items())[:_DESCRIBED_FIELDS]:
            with gallery.attempt(name):
                calibration.draw_field_solution(gallery, name, field)
        if {"unet", "rmclean"} <= set(settings.stages):
            with gallery.attempt("comparison"):
                summary.agreement = charts.compare_methods(gallery, values)
        with gallery.attempt("loss"):
            cards = {
                stage: load_stage_model(path, stage, presets[stage], torch.device("cpu")).card
                for stage, path in self.delivery.models
                if path.parent != SHIPPED
            }
            names = {"unet": "U-Net", "cnn": "CNN"}
            charts.draw_losses(
                gallery, {f"{names[stage]}, {presets[stage]} preset": card["history"] for stage, card in cards.items()}
            )
        summary.figures = gallery.entries
