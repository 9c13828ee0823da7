"""The Galactic Faraday sky of Hutschenreuter et al. (2022), or another HEALPix map of it."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
    """A `Foreground` in a HEALPix map."""

    values: np.ndarray  # (2, HEALPix pixel): mean and error in rad/m2, in Galactic coordinates
    nested: bool
    origin: str  # where the file came from and its SHA-256, for the products

    @property
    def nside(self) -> int:
        return round((self.values.shape[1] / 12) ** 0.5)

    def at(self, positions: SkyCoord) -> np.ndarray:
        """Interpolates the RM and its error bilinearly, as (2, position) in rad/m2."""
        from astropy_healpix import HEALPix

        sphere = HEALPix(self.nside, "nested" if self.nested else "ring", Galactic())
        galactic, rm_and_error = positions.galactic, np.full((2, len(positions)), np.nan)
        valid = np.isfinite(galactic.b.deg)  # the corners of a whole-sky image are not
        pixels, weights = sphere.bilinear_interpolation_weights(galactic.l[valid], galactic.b[valid])
        rm_and_error[:, valid] = (self.values[:, pixels] * weights).sum(1)
        return rm_and_error

    def on_grid(self, grid: SkyGrid) -> CoarseGrid:
        """Samples the map over an image. Its pixels are far larger than an image's, so a coarse grid is enough."""
        map_pixel_deg = (4 * 180**2 / np.pi / self.values.shape[1]) ** 0.5
        step = int(np.clip(map_pixel_deg / _NODES_PER_MAP_PIXEL / grid.pixel_deg, 1, 64))
        return CoarseGrid.of(lambda x, y: self.at(grid.wcs.pixel_to_world(x, y)), grid.shape, step)


def origin_of(paths: list[Path], source: str) -> str:
    """Describes files that came from `source`, for the products' headers. Only the published map is cited."""
    digests = []
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    citation = "Hutschenreuter et al. 2022, " if digests == [PUBLISHED_SHA256] else ""
    return ", SHA-256 ".join([f"{citation}{source}", *digests])


@contextmanager
def refusing(source: str) -> Iterator[None]:
    """Turns what goes wrong in reading a foreground into an `InputError`."""
    try:
        yield
    except (OSError, KeyError, IndexError, ValueError, TypeError) as error:
        raise InputError(
            f"galactic_rm = {source} cannot be used: {str(error).rstrip('.')}. Give hutschenreuter, none, a number in "
            "rad/m2 such as 12.5 +- 3, an image of RMs, a catalogue with ra, dec, rm and rm_err, "
            f"or a FITS or HDF5 HEALPix map in Galactic coordinates with {NAMES[0]} and {NAMES[1]}."
        ) from error


def read_map(path: Path, source: str) -> FaradaySky:
    """Reads the map in a file that came from `source`. Raises `InputError`."""
    with refusing(source):
        return FaradaySky(*read_healpix(path), origin_of([path], source))


def _source() -> tuple[str, str]:
    """The address to download from, and the same without any password or token, to be shown and recorded."""
    address = os.environ.get(MIRROR_VARIABLE) or URL
    return address, re.sub(r"(?<=//)[^/]*@|\?.*", "", address)


def fetch_map() -> Path:
    """Returns the path of the default map in astropy's cache, and first downloads it if it is not there.

    The cache holds it under the address that it came from. What arrives is checked before it is kept. Raises
    `InputError`.
    """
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
    """Opens the map that the key names: hutschenreuter, which is downloaded once, or a path."""
    if galactic_rm != "hutschenreuter":
        sky = read_map(Path(galactic_rm), galactic_rm)
    elif PUBLISHED_SHA256 not in (sky := read_map(fetch_map(), _source()[1])).origin:
        sky = replace(sky, origin=f"{sky.origin}, which is not that of the published map")
    log.info("Galactic RM from %s; NSIDE %d.", sky.origin, sky.nside)
    return sky
