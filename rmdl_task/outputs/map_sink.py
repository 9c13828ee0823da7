"""The sink of a run on images: tiles go straight into the FITS files, and the rest is made from those."""

import logging
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits

from ..analysis.apertures import Photometer
from ..analysis.map_flags import map_flags
from ..analysis.results import Results, Timings
from ..analysis.stages import stage_class
from ..analysis.stages.stage import MapStage
from ..faraday.flags import FLAG_DTYPE
from ..faraday.terms.cross_hand import MIRROR_LIMIT
from ..imaging.blocks import Block
from ..imaging.islands import catalogue_threshold, island_peaks
from ..inputs.cubes.source import CubeSource, CubeTile
from ..inputs.positions import distinct_names, pixel_of, read_positions
from ..inputs.region_areas import Area, read_apertures
from ..parset.values import map_stages
from ..runtime.tuning import importing
from .apertures import measure_apertures
from .file_sink import DEFAULT_SPECTRA, Delivery, FileSink, Records
from .fits_writer import ImageFile
from .headers import ascii_text, field_header, product_header
from .maps import SECURE_SNR, Maps
from .products import Product, check_declared
from .screens import SCREEN_FILES
from .sink import Record
from .summary import Summary, band_text, covariance_facts
from .vectors import field_vectors, write_regions
from .views import chosen_pixel

if TYPE_CHECKING:
    from .catalogue import Entries

log = logging.getLogger(__name__)
_COMPARED_SIDE_PIXELS = 700
# A choice: moments are called for if this share of the field is securely detected, or of the detections is blended.
_DIFFUSE_SHARE = 0.25
_ROWS_AT_ONCE, _VOXELS_AT_ONCE = 5000, 2**20  # of the catalogue, and of its sources' noise


class MapSink(FileSink):
    def __init__(self, source: CubeSource, delivery: Delivery) -> None:
        self.field, self.delivery = source.field, delivery
        settings, self.positions = delivery.settings, None
        if settings.positions:
            self.positions = read_positions(
                settings.positions, "positions", self.field.observation.grid, settings.columns
            )
        self.files: dict[str, ImageFile] = {}
        self._map_stages: dict[str, MapStage] = {}
        self._depths = len(delivery.setups[0].depths_radm2)

    def _planes(self, product: Product) -> tuple[int, ...]:
        return product.planes(self._depths)

    def _header(self) -> fits.Header:
        observation = self.field.observation
        return (
            field_header(self.field.grid, self.field.band, observation.beam, observation.target) + self.delivery.history
        )

    def check(self) -> None:
        for position in self.delivery.positions:
            pixel_of(position, self.field.grid)
        if self.delivery.settings.apertures and not any(area.bounds(self.field.box) for area in self._areas):
            log.warning("Warning: no region of apertures = %s lies on the image.", self.delivery.settings.apertures)

    @cached_property
    def _areas(self) -> list[Area]:
        return read_apertures(str(self.delivery.settings.apertures), self.field.observation.grid)

    def file_names(self) -> list[str]:
        images = [f"{product.name}.fits" for product in self.delivery.products]
        images += SCREEN_FILES * bool(self.delivery.settings.apertures)
        return [*images, "b_vectors.reg", "b_vectors.crtf", *super().file_names()]

    def bytes_needed(self) -> int:
        return int(np.prod(self.field.grid.shape)) * sum(
            product.bytes_each(self._depths) for product in self.delivery.products
        )

    def layout(self) -> str:
        # The header's length fixes where in the files the finished tiles lie.
        return self._header().tostring()

    def begin(self) -> bool:
        delivery, shared = self.delivery, self._header()
        paths = {product: delivery.path(f"{product.name}.fits") for product in delivery.products}
        for stray in set(delivery.folder.iterdir()) - set(paths.values()):
            stray.unlink()
        whole = all(path.exists() for path in paths.values())
        for product, path in paths.items():
            shape = (*self._planes(product), *self.field.grid.shape)
            header = product_header(
                product, shared, shape, self.field.observation.unit, delivery.setups[0].phi_step_radm2
            )
            self.files[product.name] = ImageFile(path, header)
        return whole

    def add(self, tile: CubeTile, results: Results) -> Record:  # type: ignore[override]
        check_declared(results.names)
        for product in self.delivery.products:
            if not map_stages(product.needs):
                self.files[product.name].write(tile.ys, tile.xs, product.values(results, self._depths).T)
        return results.tables

    def flag_by_surroundings(self) -> None:
        """Adds the flags that need a pixel's neighbours. All tiles must be done."""
        self.sync()
        for pixels, flags in map_flags(self.delivery.setups[0], self.field, self.maps):
            self.add_maps(pixels, {"flags": flags})
        self.sync()

    def map_stage(self, name: str) -> MapStage:
        """That stage on this sink's field. It is made once, since it may measure the images."""
        if name not in self._map_stages:
            self._map_stages[name] = stage_class(name)(self.delivery.setups[0], self.field)
        return self._map_stages[name]

    def add_maps(self, pixels: Block, products: dict[str, np.ndarray]) -> None:
        """Writes those of a map stage's (y, x) products that this run makes."""
        check_declared(products)
        for name in products.keys() & self.files.keys():
            self.files[name].write(*pixels, products[name])

    def sync(self) -> None:
        for file in self.files.values():
            file.sync()

    def close(self) -> None:
        for file in self.files.values():
            file.close()

    @cached_property
    def maps(self) -> Maps:
        return Maps(self.delivery.folder, self.delivery.settings.prefix)

    @cached_property
    def _catalogue_threshold(self) -> float:
        if (stated := self.delivery.settings.catalogue_threshold) is not None:
            return stated
        setup, observation = self.delivery.setups[0], self.field.observation
        valid = sum(int(np.isfinite(self.maps.read("snr", ys)).sum()) for ys in self.maps.strips())
        beam = observation.beam if observation.grid.on_sky else None
        area = None if beam is None else float(beam[0] * beam[1]) / observation.grid.pixel_deg**2
        return max(setup.secure_threshold, catalogue_threshold(setup.band, setup.phi_max_radm2, valid, area))

    @cached_property
    def _island_peaks(self) -> tuple[np.ndarray, np.ndarray]:
        setup, lowest = self.delivery.setups[0], self._catalogue_threshold
        # With a threshold set low, islands would merge into one.
        strips = (self.maps.read("snr", ys) for ys in self.maps.strips())
        y, x = island_peaks(strips, min(setup.secure_threshold, max(lowest, setup.threshold)))
        listed = self.maps.at("snr", y, x) >= lowest
        return y[listed], x[listed]

    def _summary(self, seconds: Timings) -> Summary:
        field, maps, setup, summary = self.field, self.maps, self.delivery.setups[0], Summary(seconds)
        summary.title, summary.dropped = field.observation.target, field.observation.dropped
        detected = secure = valid = 0
        for ys in maps.strips():
            snr, flags = maps.read("snr", ys), maps.read("flags", ys).astype(FLAG_DTYPE)
            found = snr >= setup.threshold
            detected += int(np.count_nonzero(found))
            secure += int(np.count_nonzero(snr > SECURE_SNR))
            valid += int(np.count_nonzero(np.isfinite(snr)))
            if "pool_rm" in maps:
                scale = maps.read("pool_scale", ys)
                summary.pooled += int(np.count_nonzero(scale > 1))
                pooled_flags = np.where(scale > 0, maps.read("pool_flags", ys), 0).astype(FLAG_DTYPE)
                found, flags = found | (scale > 0), flags | pooled_flags
            components = maps.read("unet_n_components", ys) if "unet_n_components" in maps else np.zeros(0)
            summary.count(flags, found, components)
        summary.needs_moments = secure > _DIFFUSE_SHARE * valid or summary.several > _DIFFUSE_SHARE * secure > 0
        noise = maps.overview("noise", 500)
        low, typical, high = np.nanpercentile(noise, [1, 50, 99]) if np.isfinite(noise).any() else [np.nan] * 3
        searched = f"searched to +-{setup.phi_max_radm2:g} in steps of {setup.phi_step_radm2:g}"
        summary.facts = {
            "Band": f"{band_text(field.band)}; {len(field.observation.dropped)} dropped",
            "Resolution": f"{field.band.resolution_radm2:.3g} rad/m2; {searched}",
            "Noise": f"{typical:.3g} {field.observation.unit} over the band ({low:.3g} to {high:.3g} across the field)",
            **covariance_facts([field.band]),
            "Detected": f"{detected} of {valid} pixels at S/N {setup.threshold:g} or more",
        }
        if setup.mirror_limit < MIRROR_LIMIT:
            summary.facts["Mirrors"] = f"under {setup.mirror_limit:.0%} of their source, as the bright pixels show"
        for stage in self._map_stages.values():
            summary.facts |= stage.summary(maps)[0]
        if self.delivery.settings.catalogue and self.delivery.has_rms and not self.positions:
            summary.facts["Islands"] = f"{len(self._island_peaks[0])} that reach S/N {self._catalogue_threshold:g}"
        if setup.qufit:
            parts = ((maps.read("qufit_model", ys), maps.read("qufit_flags", ys)) for ys in maps.strips())
            summary.add_qufit(list(setup.qufit.models), parts)
        return summary

    def _entries(self, labels: np.ndarray, where: SkyCoord, x: np.ndarray, y: np.ndarray) -> "Entries":
        from .catalogue import Entries, band_columns

        field, band, observation = self.field, self.field.band, self.field.observation
        columns: dict = band_columns(band.freq_hz, band.width_hz, field.sigma_at(y, x).T)
        # All pixels' values are given at the band's reference frequency, whatever their own flags.
        columns.update(reffreq_pol=band.reference_hz, reffreq_I=band.reference_hz)
        columns.update(x=x, y=y, flux_type="Peak", aperture=0.0, beamdist=observation.grid.centre.separation(where).deg)
        columns |= observation.details | field.calibration.details(band, None, len(x))
        if observation.beam is not None:
            columns.update(zip(("beam_maj", "beam_min", "beam_pa"), observation.beam, strict=True), reffreq_beam=0.0)
        value = partial(self.maps.at, y=y, x=x)
        return Entries(labels, where, x, y, value, columns, observation.unit, field.grid.north_deg(where))

    def _write_catalogue(self, records: Records) -> None:
        from .catalogue import catalogues

        grid = self.field.grid
        if self.positions:
            names, where = self.positions
            x, y = (
                np.nan_to_num(pixel, nan=-1).clip(-1, 2**30).round().astype(int)
                for pixel in grid.wcs.world_to_pixel(where)
            )
        else:
            y, x = self._island_peaks
            names, where = [str(number + 1) for number in range(len(y))], grid.position(x, y)
        labels = np.array([ascii_text(name).encode() for name in distinct_names(names)], bytes)
        step = min(_ROWS_AT_ONCE, _VOXELS_AT_ONCE // len(self.field.band))
        with catalogues(self.delivery) as add:
            for rows in (slice(start, start + step) for start in range(0, max(1, len(x)), step)):
                add(
                    self._entries(labels[rows], where[rows], x[rows], y[rows]), (one["components"] for one in records())
                )

    def _draw(self, summary: Summary) -> None:
        with importing():
            from .figures import charts, sky_maps
            from .figures.atlas import Atlas
            from .figures.measurement import PEAK_RMS, draw_measurement
            from .figures.saving import Gallery

        field, maps, settings, setup = self.field, self.maps, self.delivery.settings, self.delivery.setups[0]
        observation, gallery = field.observation, Gallery(self.delivery.folder, settings.prefix)
        with gallery.attempt("rm and the other maps"):
            sky_maps.draw_maps(gallery, Atlas(maps), summary.needs_moments)
        chosen = [pixel_of(position, field.grid) for position in settings.plot_positions or ()]
        for number, (x, y) in enumerate(chosen or np.transpose(self._island_peaks)[:DEFAULT_SPECTRA, ::-1].tolist(), 1):
            self.draw_chosen(gallery, number, chosen_pixel(setup, field, x, y))
        values = {name: maps.overview(name, _COMPARED_SIDE_PIXELS).ravel() for name in charts.COMPARED if name in maps}
        self.draw_common(gallery, summary, values)
        with gallery.attempt("band"):
            noise, dropped = field.noise.channel, observation.dropped
            charts.draw_band(gallery, field.band, noise, dropped, observation.unit, setup.phi_max_radm2)
        with gallery.attempt("measurement"):
            (outliers, _, _), (leakage, y, x) = (maps.finite(name) for name in ("outlier_freq", "leakage_frac"))
            rms = [maps.at(name, y.astype(int), x.astype(int)) for name in PEAK_RMS if name in maps]
            draw_measurement(gallery, setup, outliers, leakage, rms, (x, y, ("x (pixel)", "y (pixel)")))

    def finish(self, records: Records, seconds: Timings) -> Summary:
        delivery, field = self.delivery, self.field
        cards = {"LAMSQ0": field.band.lambda0_sq_m2, "RADESYS": "ICRS"}
        self.write_components((record["components"] for record in records()), field.observation.unit, cards)
        self.write_qufit(
            records,
            field.observation.unit,
            lambda position: chosen_pixel(delivery.setups[0], field, *pixel_of(position, field.grid)),
        )
        summary = self._summary(seconds)
        self.write_field_calibration(summary)
        self.write_for_ds9(field.grid.on_sky)
        if delivery.settings.apertures:
            screens = measure_apertures(Photometer(self._map_stages, self.maps), field, self._areas)
            screens.write(delivery, summary, {**cards, "REFFREQ": field.band.reference_hz})
        if delivery.has_rms and not field.grid.on_sky:
            log.info("The images have no sky WCS, so there is no catalogue and there are no region files.")
        elif delivery.has_rms:
            vectors = field_vectors(self.maps, max(1, round(field.observation.beam_pixels)))
            write_regions(vectors, delivery.path("b_vectors.reg"), delivery.path("b_vectors.crtf"))
            if delivery.settings.catalogue:
                self._write_catalogue(records)
        if delivery.settings.plots:
            self._draw(summary)
        return summary
