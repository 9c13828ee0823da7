"""The sink of a run on spectra: tables take the place of maps and cubes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits
from astropy.table import Table

from ..analysis.limits import LIMITS
from ..analysis.results import Results, Timings
from ..faraday.band import SPREADS_PER_RESOLUTION
from ..faraday.flags import FLAG_DTYPE
from ..imaging.repeats import Agreement
from ..inputs.polspectra import DETAILS
from ..inputs.source import Tile
from ..inputs.tables import TableSource
from ..runtime.tuning import importing
from .file_sink import DEFAULT_SPECTRA, Delivery, FileSink, Records
from .grid_screens import grid_areas, measure_grid
from .growing_table import growing_table, write_table
from .headers import ascii_text
from .products import DEPTH, check_declared, unit_of
from .repeats import add_repeats, repeat_columns
from .screens import SCREEN_FILES
from .sink import Record, RowSink
from .summary import Summary, band_text, covariance_facts, flag_names, with_error
from .views import chosen_row

if TYPE_CHECKING:
    from .catalogue import Entries
    from .figures.saving import Gallery
Columns = dict[str, np.ndarray]
_SHOWN_DETAILS = ["beamdist", "leakage_removed", "leakage_err", "ionosphere_rm", "confusion"]
_SHOWN_DETAILS += ["area_ratio", "neighbours", "unlisted_neighbours"]
_SUMMARISED = ["snr", "threshold", "resolution", "noise", "flags", "qufit_model", "qufit_flags"]
_SUMMARISED += ["group", "primary", "unet_rm", "unet_rm_err", "phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2"]
_SUMMARISED += ["unet_n_components", "unet_rm_mean", "unet_rm_mean_err", "qufit_rm_mean", "qufit_rm_mean_err"]
_SUMMARISED += ["unet_frac_pol", "unet_frac_pol_err", "galactic_rm"]
# The summary's table shows these if a run has them: each column with its error, its title and a factor.
_TABULATED = (
    ("unet_rm", "unet_rm_err", "RM, rad/m2", 1),
    ("unet_rm_mean", "unet_rm_mean_err", "Mean RM", 1),
    ("phiPeakPIfit_rm2", "dPhiPeakPIfit_rm2", "RMCLEAN's RM", 1),
    ("qufit_rm_mean", "qufit_rm_mean_err", "QU-fit's mean RM", 1),
    ("unet_frac_pol", "unet_frac_pol_err", "P / I, %", 100),
)
_TABULATED_ROWS = 10
_ROWS_AT_ONCE = 5000  # whose catalogue takes about 30 MB to write
_MOST_DRAWN = 20_000


def _by_brightness(table: np.ndarray) -> np.ndarray:
    """Returns the rows with data from the highest S/N down, with the repeats of a source after all the others."""
    repeat = ~table["primary"] if "primary" in (table.dtype.names or ()) else np.zeros(len(table), bool)
    order = np.lexsort((-table["snr"], repeat))
    return order[np.isfinite(table["snr"][order])]


class TableSink(FileSink):
    extras = ("sigmaAddC", "mom2CCFDF", *LIMITS)

    def __init__(self, source: TableSource, delivery: Delivery) -> None:
        self.source, self.delivery = source, delivery
        self.rows = RowSink(delivery.products, delivery.setups)
        self._searches = np.array([(setup.phi_max_radm2, setup.threshold) for setup in delivery.setups])
        self._blocks = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, source.count, _ROWS_AT_ONCE)]

    def check(self) -> None:
        for typed in self.delivery.positions:
            self.row_of(typed)
        grid_areas(self.delivery, self.source)

    def file_names(self) -> list[str]:
        return ["spectra.fits", "spectra_faraday.fits", *SCREEN_FILES, *super().file_names()]

    def bytes_needed(self) -> int:
        # The tiles' records hold as much again until the end.
        return 2 * sum(
            len(batch) * product.bytes_each(len(setup.depths_radm2))
            for batch, setup in zip(self.source.batches, self.delivery.setups, strict=True)
            for product in self.delivery.products
        )

    def add(self, tile: Tile, results: Results) -> Record:
        depths = self.delivery.setups[tile.band_number].depths_radm2
        return self.rows.add(tile, results) | {"phi": depths, "band": np.full(len(results.row), tile.band_number)}

    @cached_property
    def labels(self) -> np.ndarray:
        """The rows' names as FITS holds them."""
        return np.array([ascii_text(name).encode() for name in self.source.names])

    @cached_property
    def repeats(self) -> Columns:
        """`group` and `primary` of every row, if they have positions."""
        return repeat_columns(self.source) if self.source.on_sky else {}

    def _gathered(self, records: Records, rows: slice, names: Iterable[str]) -> dict[str, np.ndarray]:
        """These products, the number of the band, and the components, of a block of rows."""

        def parts() -> Iterator[Record]:
            for record in records():
                if (inside := (rows.start <= (row := record["row"])) & (row < rows.stop)).any():
                    components = record["components"]
                    found = {name: record[name][inside] for name in ("row", "band", *names)}
                    yield found | {"components": components[np.isin(components["x"], row[inside])]}

        return self.rows.gather(parts(), ("band", *names))

    def _block(self, records: Records, rows: slice) -> tuple[Table, np.ndarray]:
        """Rows of spectra.fits, and their components."""
        source, products, entries = self.source, self.delivery.products, self.source.spectra.entries[rows]
        units = {product.name: unit_of(product.unit, source.unit) for product in products if not product.axis}
        found = self._gathered(records, rows, units)
        components, search = found.pop("components"), self._searches[found.pop("band")]
        found["flags"] |= source.details.get("extraction_flags", np.zeros(source.count, bool))[rows].astype(FLAG_DTYPE)
        shown = [name for name in _SHOWN_DETAILS if name in source.details]
        columns = {
            **dict(zip(("ra", "dec"), source.position_deg[:, rows], strict=True)),
            # These are the band's for an image, and each spectrum's own here.
            "n_channels": entries["channels"],
            "lambda0_sq": entries["mean_m2"],
            "resolution": SPREADS_PER_RESOLUTION / entries["spread_m2"],
            "phi_max": search[:, 0],
            "threshold": search[:, 1],
            **{name: source.details[name][rows] for name in shown},
            **{name: values[rows] for name, values in self.repeats.items()},
        }
        units |= {"ra": "deg", "dec": "deg", "lambda0_sq": "m2", "resolution": DEPTH, "phi_max": DEPTH}
        units |= {name: DETAILS[name][1] for name in shown if DETAILS[name][1]}
        return Table({"name": self.labels[rows], **found, **columns}, units=units), components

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

    def _entries(self, table: Table, rows: slice) -> "Entries":
        from .catalogue import Entries, band_columns_of

        def value(name: str) -> np.ndarray:
            check_declared([name])
            return np.asarray(table[name], float) if name in table.colnames else np.full(len(table), np.nan)

        source, x = self.source, rows.start + np.arange(len(table))
        columns = band_columns_of(source.spectra, rows)
        columns |= {name: values[rows] for name, values in source.details.items() if name != "extraction_flags"}
        columns |= {name: values[rows] for name, values in self.repeats.items()}
        if "beam_maj" in columns:
            columns["reffreq_beam"] = 0 * columns["beam_maj"]
        return Entries(self.labels[rows], source.sky(rows), x, 0 * x, value, columns, source.unit)

    def _write_tables(self, records: Records) -> tuple[np.ndarray, Columns]:
        """Writes spectra.fits and the catalogues, a block of rows at a time.

        Returns:
            The columns that the summary needs; and all columns of a sample of the rows with data, for the figures.
        """
        delivery, source, summarised, sampled = self.delivery, self.source, [], []
        drawn = np.flatnonzero(source.spectra.usable)
        drawn = drawn[:: 1 + len(drawn) // _MOST_DRAWN] if delivery.settings.plots else drawn[:0]
        with ExitStack() as stack:
            add_rows, add_entries = (
                stack.enter_context(growing_table(delivery.path("spectra.fits"), delivery.history)),
                None,
            )
            if delivery.settings.catalogue and source.on_sky and delivery.has_rms:
                from .catalogue import catalogues

                add_entries = stack.enter_context(catalogues(delivery))
            for rows in self._blocks:
                table, components = self._block(records, rows)
                add_rows(fits.table_to_hdu(table))
                if add_entries:
                    add_entries(self._entries(table, rows), [components])
                summarised.append(table[[name for name in _SUMMARISED if name in table.colnames]].as_array())
                sampled.append(table.as_array()[drawn[(rows.start <= drawn) & (drawn < rows.stop)] - rows.start])
        sample = np.concatenate(sampled)
        return np.concatenate(summarised), {name: sample[name] for name in sample.dtype.names or ()} | {"row": drawn}

    def _brightest(self, table: np.ndarray) -> list[list[str]]:
        """Returns the titles and the rows of a table of the brightest detections; or nothing, without any."""
        order, names = _by_brightness(table), table.dtype.names or ()
        order = order[table["snr"][order] >= table["threshold"][order]][:_TABULATED_ROWS]
        rows = table[order]
        columns = {"Name": [self.labels[row].decode() for row in order], "S/N": [f"{snr:.1f}" for snr in rows["snr"]]}
        for name, error, title, factor in _TABULATED:
            if name in names:
                columns[title] = list(map(with_error, factor * rows[name], factor * rows[error]))
        for name, title in (("galactic_rm", "Galactic RM"), ("unet_n_components", "Components")):
            if name in names:
                columns[title] = [f"{value:.4g}" if np.isfinite(value) else "" for value in rows[name]]
        columns["Flags"] = list(map(flag_names, rows["flags"]))
        return [
            list(row) for row in zip(*([title, *texts] for title, texts in columns.items() if any(texts)), strict=True)
        ]

    def _summary(self, table: np.ndarray, seconds: Timings) -> Summary:
        def span(name: str) -> str:
            return " to ".join(dict.fromkeys(f"{end(table[name]):.3g}" for end in (np.nanmin, np.nanmax)))

        bands, settings, names = self.source.bands, self.delivery.settings, table.dtype.names or ()
        summary = Summary(seconds, brightest=self._brightest(table))
        summary.title = Path(str(settings.sources or settings.spectra)).name
        summary.sources = int(table["primary"].sum()) if "primary" in names else len(table)
        components = table["unet_n_components"] if "unet_n_components" in names else np.zeros(0)
        summary.count(table["flags"], table["snr"] >= table["threshold"], components)
        summary.facts = {
            "Band": band_text(bands[0]) + f", and {len(bands) - 1} more" * (len(bands) > 1),
            "Resolution": f"{span('resolution')} rad/m2",
            "Noise": f"{span('noise')} {self.source.unit} over the band",
            **covariance_facts(bands),
            "Detected": f"{summary.detected} of {len(table)} spectra",
        }
        if choices := self.delivery.setups[0].qufit:
            summary.add_qufit(list(choices.models), [(table["qufit_model"], table["qufit_flags"])])
        return summary

    def draw_row(self, gallery: "Gallery", number: int, row: int) -> None:
        """The figures of one spectrum, the `number`th that is drawn."""
        self.draw_chosen(gallery, number, chosen_row(self.delivery.setups, self.source, row))

    def row_of(self, typed: str) -> int:
        """The row that an entry of `plot_positions` or `qufit_samples` stands for."""
        return self.source.row_of(typed)

    def _draw(self, values: Columns, brightest: np.ndarray, summary: Summary, repeats: Agreement | None) -> None:
        with importing():
            from .figures.calibration import draw_repeats
            from .figures.grid import draw_grid
            from .figures.measurement import PEAK_RMS, draw_measurement
            from .figures.saving import Gallery

        settings = self.delivery.settings
        gallery = Gallery(self.delivery.folder, settings.prefix)
        if self.delivery.has_rms:
            with gallery.attempt("grid"):
                draw_grid(gallery, values)
        if repeats:
            with gallery.attempt("repeats"):
                draw_repeats(gallery, repeats)
        chosen = [self.row_of(typed) for typed in settings.plot_positions or ()]
        for number, row in enumerate(chosen or brightest[:DEFAULT_SPECTRA], 1):
            self.draw_row(gallery, number, int(row))
        self.draw_common(gallery, summary, values)
        leakage = values.get("leakage_frac", np.full(len(values["row"]), np.nan))
        places = values["ra"], values["dec"], ("Right ascension (deg)", "Declination (deg)")
        rms, setup = [values[name] for name in PEAK_RMS if name in values], self.delivery.setups[0]
        with gallery.attempt("measurement"):
            where = places if self.source.on_sky else values["row"]
            draw_measurement(gallery, setup, values["outlier_freq"], leakage, rms, where)

    def finish(self, records: Records, seconds: Timings) -> Summary:
        delivery, source = self.delivery, self.source
        self.write_components(
            (self._gathered(records, rows, ())["components"] for rows in self._blocks), source.unit, {}
        )
        summarised, sampled = self._write_tables(records)
        if delivery.setups[0].qufit:
            self.write_qufit(
                records,
                source.unit,
                lambda typed: chosen_row(delivery.setups, source, self.row_of(typed)),
                self.labels,
            )
        if delivery.settings.write_cubes:
            self._write_faraday_spectra(records)
        summary = self._summary(summarised, seconds)
        self.write_field_calibration(summary)
        if source.on_sky:
            self.write_for_ds9(on_sky=True)
        repeats = add_repeats(summary, summarised)
        if source.on_sky and delivery.has_rms:
            measure_grid(delivery, grid_areas(delivery, source)).write(delivery, summary, {"RADESYS": "ICRS"})
        if delivery.settings.plots:
            self._draw(sampled, _by_brightness(summarised), summary, repeats)
        return summary
