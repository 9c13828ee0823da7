"""The sink of a run on spectra: tables take the place of maps and cubes."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits
from astropy.table import Column, Table

from ..analysis.limits import LIMITS
from ..analysis.results import Results, Timings
from ..faraday.band import MIN_CHANNELS, SPREADS_PER_RESOLUTION
from ..faraday.flags import FLAG_DTYPE
from ..inputs.polspectra import DETAILS
from ..inputs.source import Tile
from ..inputs.tables import TableSource
from .file_sink import DEFAULT_SPECTRA, Delivery, FileSink, Records
from .fits_writer import write_table
from .headers import ascii_text
from .products import DEPTH, unit_of
from .sink import Record, RowSink
from .summary import Summary, band_text, count_flags, covariance_facts
from .views import chosen_row

if TYPE_CHECKING:
    from .figures.saving import Gallery
_SHOWN_DETAILS = ("beamdist", "leakage_removed", "confusion")


class TableSink(FileSink):
    extras = ("sigmaAddC", "mom2CCFDF", *LIMITS)

    def __init__(self, source: TableSource, delivery: Delivery) -> None:
        self.source, self.delivery = source, delivery
        self.rows = RowSink(delivery.products, delivery.setups)

    def check(self) -> None:
        for typed in self.delivery.positions:
            self.source.row_of(typed)

    def file_names(self) -> list[str]:
        return ["spectra.fits", "spectra_faraday.fits", *super().file_names()]

    def bytes_needed(self) -> int:
        # The tiles' records hold as much again until the end.
        return 2 * sum(
            len(batch) * product.bytes_each(len(setup.depths_radm2))
            for batch, setup in zip(self.source.batches, self.delivery.setups, strict=True)
            for product in self.delivery.products
        )

    def add(self, tile: Tile, results: Results) -> Record:
        depths = self.delivery.setups[tile.band_number].depths_radm2
        return self.rows.add(tile, results) | {"phi": depths}

    def _own_band_columns(self) -> Table:
        """What is the band's for an image, and each spectrum's own here."""
        spectra, search = self.source.spectra, np.empty((self.source.count, 2))
        blank = (np.nan, np.nan)
        mean, spread = np.array([own.lambda_sq_moments_m2 if len(own) >= MIN_CHANNELS else blank for own in spectra]).T
        for batch, setup in zip(self.source.batches, self.delivery.setups, strict=True):
            search[batch.row] = setup.phi_max_radm2, setup.threshold
        columns = {
            **dict(zip(("ra", "dec"), self.source.position_deg, strict=True)),
            "n_channels": np.array(list(map(len, spectra)), np.int32),
            "lambda0_sq": mean,
            "resolution": SPREADS_PER_RESOLUTION / spread,
            "phi_max": search[:, 0],
            "threshold": search[:, 1],
        }
        return Table(
            columns, units={"ra": "deg", "dec": "deg", "lambda0_sq": "m2", "resolution": DEPTH, "phi_max": DEPTH}
        )

    def _write_faraday_spectra(self, records: Records) -> None:
        """The cubes' counterpart: a row for each spectrum and depth."""
        cubes = [product for product in self.delivery.products if product.axis]
        dtype = np.dtype([("x", "i4"), ("phi", "f8"), *((product.name, "f4") for product in cubes)])

        def parts() -> Iterator[np.ndarray]:
            for record in records():
                depths = len(record["phi"])
                part = np.empty((len(record["row"]), depths), dtype)
                part["x"], part["phi"] = record["row"][:, None], record["phi"]
                for product in cubes:
                    values = record[product.name]
                    part[product.name] = values[:, (values.shape[1] - depths) // 2 :][:, :depths]
                yield part.ravel()

        units = {"phi": DEPTH} | {product.name: unit_of(product.unit, self.source.unit) for product in cubes}
        write_table(self.delivery.path("spectra_faraday.fits"), dtype, units, parts(), self.delivery.history)

    def _write_catalogue(self, table: Table, components: np.ndarray) -> None:
        from .catalogue import Entries, band_columns, write_catalogues

        def value(name: str) -> np.ndarray:
            return np.asarray(table[name], float) if name in table.colnames else np.full(len(table), np.nan)

        source, rows = self.source, np.arange(len(table))
        columns = band_columns((own.freq_hz, own.width_hz, own.values[2]) for own in source.spectra)
        columns |= {name: values for name, values in source.details.items() if name != "extraction_flags"}
        if "beam_maj" in columns:
            columns["reffreq_beam"] = 0 * columns["beam_maj"]
        entries = Entries(source.names, source.positions, rows, 0 * rows, value, columns, source.unit)
        write_catalogues(self.delivery, entries, [components])

    def _summary(self, table: Table, seconds: Timings) -> Summary:
        def span(name: str) -> str:
            return f"{np.nanmin(table[name]):.3g} to {np.nanmax(table[name]):.3g}"

        bands, detected = self.source.bands, int(np.count_nonzero(table["snr"] >= table["threshold"]))
        facts = {
            "Band": band_text(bands[0]) + f", and {len(bands) - 1} more" * (len(bands) > 1),
            "Resolution": f"{span('resolution')} rad/m2",
            "Noise": f"{span('noise')} {self.source.unit} over the band",
            **covariance_facts(bands),
            "Detected": f"{detected} of {len(table)} spectra",
        }
        return Summary(facts, count_flags(np.asarray(table["flags"])), seconds, detected)

    def draw_row(self, gallery: "Gallery", number: int, row: int, values: dict[str, np.ndarray]) -> None:
        """The figures of one spectrum, the `number`th that is drawn. `values` are the columns of spectra.fits."""
        self.draw_chosen(gallery, number, chosen_row(self.delivery.setups, self.source, row))

    def _draw(self, table: Table, summary: Summary) -> None:
        from .figures.grid import draw_grid
        from .figures.measurement import draw_measurement
        from .figures.saving import Gallery

        settings, values = self.delivery.settings, {name: np.asarray(table[name]) for name in table.colnames}
        gallery = Gallery(self.delivery.folder, settings.prefix)
        if self.delivery.has_rms:
            with gallery.attempt("grid"):
                draw_grid(gallery, values)
        setup, leakage = self.delivery.setups[0], values.get("leakage_frac", np.zeros(0))
        on_sky = values["ra"], values["dec"], ("Right ascension (deg)", "Declination (deg)")
        places = on_sky if self.source.on_sky else (np.arange(len(table)), 100 * leakage, ("Row", "Leakage (%)"))
        with gallery.attempt("measurement"):
            draw_measurement(gallery, setup.band, setup.phi_max_radm2, values["outlier_freq"], leakage, places)
        chosen = [self.source.row_of(typed) for typed in settings.plot_positions or ()]
        for number, row in enumerate(chosen or np.argsort(-values["snr"])[:DEFAULT_SPECTRA], 1):
            self.draw_row(gallery, number, int(row), values)
        self.write_report(gallery, summary, values, Path(str(settings.sources or settings.spectra)).name)

    def finish(self, records: Records, seconds: Timings) -> Summary:
        delivery, source = self.delivery, self.source
        units = {product.name: unit_of(product.unit, source.unit) for product in delivery.products if not product.axis}
        found = self.rows.gather(records(), units)
        self.write_components([components := found.pop("components")], source.unit, {})
        table = Table({"name": list(map(ascii_text, source.names)), **found}, units=units)
        table.update(self._own_band_columns())
        table["flags"] |= np.asarray(source.details.get("extraction_flags", 0), FLAG_DTYPE)
        for name in filter(source.details.__contains__, _SHOWN_DETAILS):
            table[name] = Column(source.details[name], unit=DETAILS[name][1] or None)
        fits.HDUList([fits.PrimaryHDU(header=delivery.history), fits.table_to_hdu(table)]).writeto(
            delivery.path("spectra.fits")
        )
        self.write_qufit(
            records,
            source.unit,
            lambda typed: chosen_row(delivery.setups, source, source.row_of(typed)),
            list(table["name"]),
        )
        if delivery.settings.write_cubes:
            self._write_faraday_spectra(records)
        if delivery.settings.catalogue and source.on_sky and delivery.has_rms:
            self._write_catalogue(table, components)
        summary = self._summary(table, seconds)
        if delivery.settings.plots:
            self._draw(table, summary)
        return summary
