"""Units as imagers and people write them."""

import re
import warnings
from functools import lru_cache

from astropy import units

# WSClean and AIPS write units in capitals, and people spell them out. astropy parses what these leave.
_SPELLINGS = (
    (r"(?i)\bmilli[- ]?", "m"),
    (r"(?i)\b(micro[- ]?|mu(?=j))|\u00b5|\u03bc", "u"),
    (r"(?i)jansk(ys?|ies)", "Jy"),
    (r"(?i)kelvins?", "K"),
    (r"(?i)[ _]*per[ _]*", "/"),
    (r"(?i)(?<=jy)_?(?=beam$|bm$)", "/"),
    (r"(?i)\bmjy(?=\s*/\s*sr)", "MJy"),
    (r"\b[MUN]JY", lambda match: match[0].lower()),
    (r"(?i)jy", "Jy"),
    (r"(?i)\b(beam|bm)(?![a-z])", "beam"),
    (r"(?i)\bpix(els?)?(?![a-z])", "pix"),
    (r"\bSR\b", "sr"),
    (r"(?i)\b([mgt]?)hz", lambda match: f"{match[1].upper()}Hz"),
    (r"(?i)\bkhz", "kHz"),
)
FLUX_UNITS = ("Jy/beam", "Jy/pixel", "Jy", "K", "MJy/sr")


@lru_cache(256)
def convert_unit(written: str, targets: tuple[str, ...]) -> tuple[str, float] | None:
    """Returns the first of `targets` that the unit `written` converts to, and the factor; None if there is none."""
    for pattern, replacement in _SPELLINGS:
        written = re.sub(pattern, replacement, written.strip())  # type: ignore[call-overload]
    with warnings.catch_warnings(action="ignore"):
        unit = units.Unit(written, parse_strict="silent")
    return next(((target, float(unit.to(target))) for target in targets if unit.is_equivalent(target)), None)
