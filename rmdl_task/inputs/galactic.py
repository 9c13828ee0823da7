"""The Galactic Faraday sky of Hutschenreuter et al. (2022), or another map in its layout."""

import hashlib
import logging
import os
import warnings
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

import numpy as np
from astropy.coordinates import Galactic, SkyCoord
from astropy.io import fits
from astropy.utils import data as download_cache

from ..errors import InputError
from ..faraday.coarse_grid import CoarseGrid
from .cubes.sky import SkyGrid

log = logging.getLogger(__name__)
URL = "https://wwwmpa.mpa-garching.mpg.de/ift/data/faraday2020/faraday2020v2.fits"
MIRROR_VARIABLE = "RMDL_GALACTIC_URL"
NAMES = ("faraday_sky_mean", "faraday_sky_std")
_TIMEOUT_S = 5
_NODES_PER_MAP_PIXEL = 32


@dataclass(frozen=True)
class FaradaySky:
    values: np.ndarray  # (2, HEALPix pixel): mean and error in rad/m2, in Galactic coordinates
    nested: bool
    origin: str

    @property
    def nside(self) -> int:
        return round((self.values.shape[1] / 12) ** 0.5)

    def at(self, positions: SkyCoord) -> np.ndarray:
        from astropy_healpix import HEALPix

        sphere = HEALPix(self.nside, "nested" if self.nested else "ring", Galactic())
        return np.stack([sphere.interpolate_bilinear_skycoord(positions, values) for values in self.values])

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        """Its pixels are far larger than an image's, so it is interpolated at a few of those only."""
        from reproject import reproject_from_healpix

        map_pixel_deg = (4 * 180**2 / np.pi / self.values.shape[1]) ** 0.5
        step = int(np.clip(map_pixel_deg / _NODES_PER_MAP_PIXEL / grid.pixel_deg, 1, 64))
        rows, columns = (len(CoarseGrid.nodes(length, step)) for length in grid.shape)
        nodes, chunk = SkyGrid(grid.thinned(step), (rows, columns)), max(1, 2**19 // columns)
        found = np.empty((2, rows, columns), np.float32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for start in range(0, rows, chunk):
                ys = slice(start, min(start + chunk, rows))
                strip = nodes.cut(ys, slice(0, columns))
                for part, values in zip(found, self.values, strict=True):
                    part[ys] = reproject_from_healpix(
                        (values, "galactic"), strip.wcs, shape_out=strip.shape, nested=self.nested
                    )[0]
        return CoarseGrid(found, step)


def read_map(path: Path) -> FaradaySky:
    import h5py

    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                values, cards = [file[name][()] for name in NAMES], {}
        else:
            with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=False) as file:
                values, cards = [file[1].data[name] for name in NAMES], {**file[0].header, **file[1].header}
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # The published file has no ORDERING card, and is in RING order.
        nested = str(cards.get("ORDERING", "")).upper().startswith("NEST")
        sky = FaradaySky(np.array([np.ravel(part) for part in values], float), nested, f"SHA-256 {digest}")
        if 12 * sky.nside**2 != sky.values.shape[1] or not str(cards.get("COORDSYS", "G")).upper().startswith("G"):
            raise ValueError("it is not a whole HEALPix sky in Galactic coordinates")
    except (OSError, KeyError, IndexError, ValueError, TypeError) as error:
        raise InputError(
            f"galactic_rm = {path} cannot be used ({error}). Give hutschenreuter, none, a number in rad/m2, "
            f"or a FITS or HDF5 HEALPix map with {NAMES[0]} and {NAMES[1]}."
        ) from error
    sky.values[np.abs(sky.values) > 1e29] = np.nan  # HEALPix's mark for a blank
    return sky


def fetch_map() -> Path:
    """The map in astropy's cache, downloaded once. What arrives is checked before it is kept."""
    if not download_cache.is_url_in_cache(URL):
        source = os.environ.get(MIRROR_VARIABLE) or URL
        log.info("Downloading the Galactic RM map from %s.", source)
        downloaded = None
        try:
            downloaded = Path(
                download_cache.download_file(source, cache=False, timeout=_TIMEOUT_S, show_progress=False)
            )
            read_map(downloaded)
            download_cache.import_file_to_cache(URL, str(downloaded))
        except (OSError, HTTPException, InputError) as error:
            cause = "what arrived is not the map" if isinstance(error, InputError) else error
            raise InputError(
                f"galactic_rm = hutschenreuter, but the map cannot be downloaded from {source} ({cause}).\n"
                "On a login node that shares your home folder, run once: rmdl_tools fetch-map\n"
                "Or set galactic_rm to the path of a copy, to a number in rad/m2, or to none."
            ) from error
        finally:
            if downloaded:
                downloaded.unlink(missing_ok=True)
    return Path(download_cache.download_file(URL, cache=True, sources=[]))


def open_sky(galactic_rm: str) -> FaradaySky:
    sky = read_map(fetch_map() if galactic_rm == "hutschenreuter" else Path(galactic_rm))
    log.info("Galactic RM from %s: NSIDE %d, %s.", galactic_rm, sky.nside, sky.origin)
    return sky
