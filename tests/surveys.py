"""A field of compact sources as telescopes see it: in tables of spectra, and in cubes on any grid."""

from dataclasses import dataclass

import numpy as np
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from scipy import ndimage
from signals import component, noise

SIGMA, CENTRE = 1e-4, SkyCoord(0.0, -40.0, unit="deg")


@dataclass
class Sky:
    offset: np.ndarray  # east + i north, from -1 to 1 across the field
    half_width_deg: float
    total: np.ndarray  # at 1 GHz, over the noise of a channel
    fraction: np.ndarray
    rm: np.ndarray
    angle: np.ndarray

    @classmethod
    def draw(cls, rng, side, half_width_deg=0.5, rm_rms=30.0):
        """On a jittered lattice. Every third is unpolarised."""
        count, lattice = side**2, (np.indices((side, side)).reshape(2, -1) + 0.5) * 2 / side - 1
        offset = [1, 1j] @ (lattice + rng.uniform(-0.15, 0.15, (2, count)) / side)
        fraction = (np.arange(count) % 3 > 0) * rng.uniform(0.02, 0.06, count)
        rm, angle = rng.normal(5, rm_rms, count), rng.uniform(0, np.pi, count)
        return cls(offset, half_width_deg, rng.uniform(200, 1000, count), fraction, rm, angle)

    @property
    def where(self):
        east, north = (self.half_width_deg * part * CENTRE.ra.unit for part in (self.offset.real, self.offset.imag))
        return CENTRE.spherical_offsets_by(east, north)

    def spectra(self, band, leakage=0.0, phase_deg=0.0, gain=1.0):
        """Q + iU and Stokes I (channel, source), without noise. `leakage` is that at the middle of an edge."""
        total = abs(gain) * self.total * (band.freq_hz[:, None] / 1e9) ** -0.7
        sky = gain / abs(gain) * total * self.fraction * component(band, self.rm, self.angle)
        return sky.real + 1j * np.cos(np.radians(phase_deg)) * sky.imag + self.share(band, leakage) * total, total

    def share(self, band, leakage):
        return leakage * (self.offset**2 + 0.2j) * (band.freq_hz[:, None] / band.freq_hz.max()) ** 2

    def sigmas_off(self, rows):
        """Of the polarised sources."""
        return np.nan_to_num((rows["unet_rm"] - self.rm) / rows["unet_rm_err"], nan=99)[self.fraction > 0]


def write_table(path, rng, sky, band, spectra, rows=slice(None), sigma=1.0, **columns):
    observed = spectra[0] + sigma * noise(rng, *spectra[0].shape)
    total = spectra[1] + sigma * rng.standard_normal(observed.shape)
    arrays = {"stokesQ": observed.real, "stokesU": observed.imag, "stokesI": total}
    arrays |= {f"{name}_error": np.full(total.shape, sigma) for name in arrays}
    table = Table({name: SIGMA * values.T for name, values in arrays.items()})
    table["freq"], table["cat_id"] = band.freq_hz[None], [f"S{row}" for row in range(len(table))]
    place = {"ra": sky.where.ra.deg, "dec": sky.where.dec.deg, "beam_maj": 0.004, "beam_min": 0.004}
    for name, values in (place | columns).items():
        table[name] = values
    table[rows].write(path, overwrite=True)
    return str(path)


def write_cubes(stem, rng, sky, band, spectra, size, beam_deg, galactic=False, unit="Jy/beam"):
    """Also writes list.csv. Returns the keys that name the cubes."""
    wcs, centre, pixel_deg = WCS(naxis=2), CENTRE.galactic if galactic else CENTRE, 2.3 * sky.half_width_deg / size
    wcs.wcs.ctype = ["GLON-SIN", "GLAT-SIN"] if galactic else ["RA---SIN", "DEC--SIN"]
    wcs.wcs.crval, wcs.wcs.crpix = [centre.spherical.lon.deg, centre.spherical.lat.deg], [size / 2] * 2
    wcs.wcs.cdelt, where, width = [-pixel_deg, pixel_deg], sky.where, beam_deg / pixel_deg
    polarised, total = spectra
    if galactic:
        polarised = polarised * np.exp(-2j * where.position_angle(SkyCoord(0, 90, unit="deg", frame="galactic")).rad)
    across, along = (16 ** -(((np.arange(size)[:, None] - own) / width) ** 2) for own in wcs.world_to_pixel(where))
    header = wcs.to_header()
    header.update(CTYPE3="FREQ", CRVAL3=band.freq_hz[0], CDELT3=band.width_hz[0], CRPIX3=1, BUNIT=unit)
    header.update(BMAJ=beam_deg, BMIN=beam_deg, BPA=0.0)
    for stokes, values in zip("qui", (polarised.real, polarised.imag, total), strict=True):
        rough = ndimage.gaussian_filter(
            rng.standard_normal((len(band), size, size), np.float32), width / 3.33, axes=(1, 2), mode="wrap"
        )
        cube = (along * values[:, None]) @ across.T + rough / rough.std()
        cube *= SIGMA * (1e3 if unit == "mJy/beam" else 1)
        fits.writeto(f"{stem}_{stokes}.fits", cube.astype(np.float32), header, overwrite=True)
    Table({"ra": where.ra.deg, "dec": where.dec.deg}).write("list.csv", overwrite=True)
    return {f"stokes_{stokes}": f"{stem}_{stokes}.fits" for stokes in "qui"}


def at_sources(products, sky, names):
    """Those maps at the pixel of each source."""
    y, x = WCS(products.header("snr")).world_to_array_index(sky.where)
    return {name: products[name][y, x] for name in names}
