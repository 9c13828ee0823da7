"""The sink of a run on a source list: the tables of a run on spectra, and the spectra themselves."""

from typing import TYPE_CHECKING

import numpy as np

from ..analysis.results import Timings
from ..inputs.cubes.field_noise import band_of
from ..inputs.source_list.source import ListSource
from .file_sink import Records
from .polspectra import write_polspectra
from .summary import Summary
from .table_sink import TableSink

if TYPE_CHECKING:
    from .figures.saving import Gallery

_CHANNEL_BYTES = 40  # of one source in polspectra.fits


class ListSink(TableSink):
    source: ListSource

    def file_names(self) -> list[str]:
        return ["polspectra.fits", *super().file_names()]

    def bytes_needed(self) -> int:
        return super().bytes_needed() + _CHANNEL_BYTES * self.source.count * len(self.source.listed.observation.number)

    def draw_row(self, gallery: "Gallery", number: int, row: int, values: dict[str, np.ndarray]) -> None:
        from .figures.source import draw_source

        with gallery.attempt(figure := f"source_{number}"):
            draw_source(gallery, figure, self.source, row, {name: own[row] for name, own in values.items()})
        super().draw_row(gallery, number, row, values)

    def finish(self, records: Records, seconds: Timings) -> Summary:
        band = band_of(self.source.listed.observation)
        write_polspectra(self.delivery.path("polspectra.fits"), self.source, band, self.delivery.history)
        return super().finish(records, seconds)
