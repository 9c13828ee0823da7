"""Finding an RM map and its error in a FITS or HDF5 file of HEALPix maps, whatever they are called there."""

import logging
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from astropy.io import fits

from .units import FLUX_UNITS, convert_unit

log = logging.getLogger(__name__)
ERROR_NAME = re.compile(r"err|std|sig|unc|rms|(?<![a-z])(e_|[de](rm|phi))")
_DEPTH = re.compile(r"(?<![a-z])([deg]?rm|phi)|faraday|depth|rotation")
_MEAN = re.compile(r"mean|median")
_NEITHER = re.compile(r"(?<![a-z])var|weight|mask|hits|count")


@dataclass(frozen=True)
class HealpixMap:
    name: str
    values: np.ndarray
    cards: dict[str, object]  # of its header, or its attributes, with keys in capitals
    unit: str = ""


def _is_whole_sky(size: int) -> bool:
    return size > 0 and 12 * round((size / 12) ** 0.5) ** 2 == size


def _fits_maps(path: Path) -> list[HealpixMap]:
    with warnings.catch_warnings(action="ignore"), fits.open(path, memmap=False) as file:
        return [
            HealpixMap(
                f"{hdu.name} {column.name}".strip().lower(),
                hdu.data[column.name],
                {**file[0].header, **hdu.header},
                column.unit or "",
            )
            for hdu in file
            if isinstance(hdu, fits.BinTableHDU)
            for column in hdu.columns
        ]


def _hdf5_maps(path: Path) -> list[HealpixMap]:
    import h5py

    maps = []
    with h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            if isinstance(item := file[name], h5py.Dataset):
                cards = {
                    key.upper(): value.decode() if isinstance(value, bytes) else value
                    for key, value in {**file.attrs, **item.attrs}.items()
                }
                maps.append(HealpixMap(name.lower(), np.asarray(item[()]), cards, str(cards.get("UNIT", ""))))
    return maps


def _only_one(maps: list[HealpixMap], purpose: str) -> HealpixMap:
    """Picks the one map whose name fits best. Raises `ValueError`, which names its `purpose`, if several do."""
    for pattern in (_DEPTH, _MEAN):
        if len(maps) > 1:
            maps = [candidate for candidate in maps if pattern.search(candidate.name)] or maps
    if len(maps) > 1:
        raise ValueError(f"any of {', '.join(candidate.name for candidate in maps[:10])} could be its {purpose}")
    return maps[0]


def _mean_and_error(maps: list[HealpixMap]) -> list[HealpixMap]:
    """Picks the RM and any error by their names; or, of two whose names say nothing, the first and the second."""
    errors = [candidate for candidate in maps if ERROR_NAME.search(candidate.name)]
    means = [
        candidate for candidate in maps if not (ERROR_NAME.search(candidate.name) or _NEITHER.search(candidate.name))
    ]
    if not errors and len(maps) == len(means) == 2 and not _DEPTH.search(maps[1].name.split()[-1]):
        means, errors = means[:1], means[1:]
    if not means:
        raise ValueError("it holds no whole HEALPix sky of RMs")
    if not errors and len(maps) > 1:
        raise ValueError(f"none of {', '.join(candidate.name for candidate in maps[:10])} is named as an error")
    return [_only_one(means, "RM"), *([_only_one(errors, "error")] if errors else [])]


def to_radm2(unit: str, name: str) -> float:
    """Returns the factor from `unit` to rad/m2, or 1 if it is not understood. Raises `ValueError` if it is no RM's."""
    others = (*FLUX_UNITS, "pc/cm3")
    converted = convert_unit(unit.lower().replace("rad/m/m", "rad/m2"), ("rad/m2", *others))
    if (converted and converted[0] != "rad/m2") or re.match(r"[mu]?K", unit):
        raise ValueError(f"{name} is in {unit}")
    return converted[1] if converted else 1.0


def _in_radm2(healpix: HealpixMap) -> np.ndarray:
    factor = to_radm2(healpix.unit, healpix.name)
    if not str(healpix.cards.get("COORDSYS", "G")).upper().startswith("G"):
        raise ValueError("it is not in Galactic coordinates")
    if str(healpix.cards.get("INDXSCHM", "")).upper() == "EXPLICIT":
        raise ValueError("it lists its pixels by number, where the whole sky is needed in order")
    values = np.ravel(healpix.values).astype(float)
    # Beyond 1e29 is HEALPix's mark for a blank.
    return np.where(np.abs(values) > 1e29, np.nan, values) * factor


def read_healpix(path: Path) -> tuple[np.ndarray, bool]:
    """Reads the RM and its error in rad/m2, as (2, HEALPix pixel), and whether the pixels are in nested order.

    Raises ValueError with the cause if the file holds no such map, or leaves a doubt about which it is.
    """
    import h5py

    maps = _hdf5_maps(path) if h5py.is_hdf5(path) else _fits_maps(path)
    chosen = _mean_and_error(
        [healpix for healpix in maps if healpix.values.dtype.kind == "f" and _is_whole_sky(healpix.values.size)]
    )
    # The published file has no ORDERING card, and is in RING order.
    nested = {str(healpix.cards.get("ORDERING", "")).upper().startswith("NEST") for healpix in chosen}
    if len(nested) > 1 or chosen[0].values.size != chosen[-1].values.size:
        raise ValueError("its RM and its error differ in NSIDE or ORDERING")
    mean, *error = map(_in_radm2, chosen)
    if error and (error[0] < 0).any():
        raise ValueError(f"{chosen[1].name} is partly negative, so it is not an error")
    log.info("The Galactic RM is %s, and its error %s.", chosen[0].name, chosen[1].name if error else "taken to be 0")
    return np.array([mean, error[0] if error else np.zeros_like(mean)]), nested.pop()
