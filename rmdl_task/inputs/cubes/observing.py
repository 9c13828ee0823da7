"""What a header says of the observation, for the catalogue."""

import re
import warnings
from contextlib import suppress

import numpy as np
from astropy.io import fits
from astropy.time import Time

from ..imager_files import imager_files
from .image import Image

_DAY_S = 86_400
_IMAGERS = re.compile(r"(?i)wsclean|tclean|ddfacet|askapsoft|yandasoft|\b(casa|obit|mfimage|aips|miriad)\b")


def _mjd(header: fits.Header, *moments: str) -> float:
    """The first of these moments, such as OBS or END, that has a card MJD-... or DATE-...; else NaN."""
    for moment in moments:
        if isinstance(mjd := header.get(f"MJD-{moment}"), int | float) and mjd > 0:
            return float(mjd)
        with suppress(ValueError, KeyError), warnings.catch_warnings(action="ignore"):
            if (mjd := float(Time(str(header[f"DATE-{moment}"]).strip(), scale="tai").mjd)) > 0:
                return mjd
    return np.nan


def observing_details(header: fits.Header) -> dict[str, float | bytes]:
    """Reads the telescope, epoch, interval and integration_time from a header, as `polspectra.DETAILS` has them.

    What the header does not state is left out. The epoch is the middle of the observation, or its start where the
    header gives no more.
    """
    start, end = _mjd(header, "BEG", "OBS"), _mjd(header, "END")
    stated = (header.get(key) for key in ("XPOSURE", "EXPTIME", "DURATION"))
    seconds = next((float(value) for value in stated if isinstance(value, int | float) and value > 0), np.nan)
    days = end - start if end > start else np.nan
    middle = start + np.nan_to_num(seconds / _DAY_S if np.isnan(days) else days) / 2
    numbers = {"epoch": np.nan_to_num(_mjd(header, "AVG"), nan=middle), "interval": days, "integration_time": seconds}
    details: dict[str, float | bytes] = {name: float(value) for name, value in numbers.items() if np.isfinite(value)}
    if telescope := str(header.get("TELESCOP") or "").strip():
        details["telescope"] = telescope.encode("ascii", "backslashreplace")
    return details


def made_by_imager(image: Image) -> bool:
    """Whether an image is a CASA image, has an imager's other products beside it, or names an imager in its header."""
    header = image.header
    cards = [header.get(key, "") for key in ("ORIGIN", "CREATOR", "SOFTNAME")] + list(header.get("HISTORY", ()))
    return bool(image.path.is_dir() or any(imager_files(image.path)) or _IMAGERS.search(" ".join(map(str, cards))))
