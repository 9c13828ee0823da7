"""The Galactic Faraday sky of Hutschenreuter et al. (2022), or another HEALPix map of it."""

import hashlib
import logging
import os
import re
import warnings
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

import numpy as np
from astropy.coordinates import Galactic, SkyCoord
from astropy.utils import data as download_cache

from ..errors import InputError
from ..imaging.coarse_grid import CoarseGrid
from .cubes.sky import SkyGrid
from .healpix_file import read_healpix

log = logging.getLogger(__name__)
URL = "https://wwwmpa.mpa-garching.mpg.de/ift/data/faraday2020/faraday2020v2.fits"
# As other packages' download scripts pin it. A file that differs is used, but recorded as not being this one.
PUBLISHED_SHA256 = "2540555659ddaf2fd9e44143c4ee5778dd04c922350b69f3fb3b759241aa97a0"
MIRROR_VARIABLE = "RMDL_GALACTIC_URL"
NAMES = ("faraday_sky_mean", "faraday_sky_std")
_TIMEOUT_S = 5
_NODES_PER_MAP_PIXEL = 32  # interpolating between these misses under 1% of a step between map pixels


@dataclass(frozen=True)
class FaradaySky:
    values: np.ndarray  # (2, HEALPix pixel): mean and error in rad/m2, in Galactic coordinates
    nested: bool
    origin: str  # where the file came from and its SHA-256, for the products

    @property
    def nside(self) -> int:
        return round((self.values.shape[1] / 12) ** 0.5)

    def at(self, positions: SkyCoord) -> np.ndarray:
        """Mean and error in rad/m2, (2, position), interpolated bilinearly."""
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


def read_map(path: Path, source: str) -> FaradaySky:
    """The map in a file that came from `source`. It is credited to its authors only if it is the published file."""
    try:
        values, nested = read_healpix(path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, KeyError, IndexError, ValueError, TypeError) as error:
        raise InputError(
            f"galactic_rm = {source} cannot be used: {str(error).rstrip('.')}. "
            "Give hutschenreuter, none, a number in rad/m2 such as 12.5 +- 3, "
            f"or a FITS or HDF5 HEALPix map in Galactic coordinates with {NAMES[0]} and {NAMES[1]}."
        ) from error
    credit = "Hutschenreuter et al. 2022, " if digest == PUBLISHED_SHA256 else ""
    return FaradaySky(values, nested, f"{credit}{source}, SHA-256 {digest}")


def _source() -> tuple[str, str]:
    """The address to download from, and the same without any password or token, to be shown and recorded."""
    address = os.environ.get(MIRROR_VARIABLE) or URL
    return address, re.sub(r"(?<=//)[^/]*@|\?.*", "", address)


def fetch_map() -> Path:
    """The map in astropy's cache, under the address that it came from. What arrives is checked before it is kept."""
    address, shown = _source()
    if not download_cache.is_url_in_cache(address):
        log.info("Downloading the Galactic RM map from %s.", shown)
        downloaded = None
        try:
            downloaded = Path(
                download_cache.download_file(address, cache=False, timeout=_TIMEOUT_S, show_progress=False)
            )
            read_map(downloaded, shown)
            download_cache.import_file_to_cache(address, str(downloaded))
        except (OSError, HTTPException, InputError, ValueError) as error:
            cause = "what arrived is not the map" if isinstance(error, InputError) else error
            raise InputError(
                f"galactic_rm = hutschenreuter, but the map cannot be downloaded from {shown} ({cause}).\n"
                f"On a login node that shares your home folder, and any {MIRROR_VARIABLE}, run once: "
                "rmdl_tools fetch-map\n"
                "Or set galactic_rm to the path of a copy, to a number in rad/m2, or to none."
            ) from error
        finally:
            if downloaded:
                downloaded.unlink(missing_ok=True)
    return Path(download_cache.download_file(address, cache=True, sources=[]))


def open_sky(galactic_rm: str) -> FaradaySky:
    """The map that the key names: hutschenreuter, which is downloaded once, or a path."""
    if galactic_rm != "hutschenreuter":
        sky = read_map(Path(galactic_rm), galactic_rm)
    elif PUBLISHED_SHA256 not in (sky := read_map(fetch_map(), _source()[1])).origin:
        sky = replace(sky, origin=f"{sky.origin}, which is not that of the published map")
    log.info("Galactic RM from %s; NSIDE %d.", sky.origin, sky.nside)
    return sky
