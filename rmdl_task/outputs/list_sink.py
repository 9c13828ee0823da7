"""The sink of a run on a source list: the tables of a run on spectra, and the spectra themselves."""

from typing import TYPE_CHECKING

from astropy.io import fits

from ..analysis.results import Timings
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
        listed = self.source.listed
        return super().bytes_needed() + _CHANNEL_BYTES * int(listed.wanted.sum()) * len(self.source.channels)

    def draw_row(self, gallery: "Gallery", number: int, row: int) -> None:
        from .figures.source import draw_source

        with gallery.attempt(figure := f"source_{number}"):
            (values,) = fits.getdata(self.delivery.path("spectra.fits"))[row : row + 1]
            draw_source(gallery, figure, self.source, row, dict(zip(values.array.names, values, strict=True)))
        super().draw_row(gallery, number, row)

    def row_of(self, typed: str) -> int:
        return self.source.row_of(typed, self.source.listed.observation.grid)

    def finish(self, records: Records, seconds: Timings) -> Summary:
        band = self.source.channels
        write_polspectra(self.delivery.path("polspectra.fits"), self.source, self.labels, band, self.delivery.history)
        return super().finish(records, seconds)
