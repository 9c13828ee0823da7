"""Keys that take a list with an entry for each band, such as `stokes_q = [L_Q.fits, S_Q.fits]`."""

from dataclasses import replace

from ..errors import InputError
from .options import OPTIONS, Settings
from .values import band_entries

_DATA_KEYS = ("stokes_q", "stokes_u", "cube", "spectra")
PER_BAND_KEYS = tuple(name for name, option in OPTIONS.items() if option.per_band)


def split_bands(settings: Settings) -> list[Settings]:
    """Returns the settings of each band alone. A key with a single value serves them all. Raises `InputError`."""
    lists = {key: entries for key in PER_BAND_KEYS if (entries := band_entries(getattr(settings, key)))}
    if not lists:
        return [settings]
    data_key = next((key for key in _DATA_KEYS if key in lists), None)
    count = len(lists[data_key]) if data_key else 1
    lengths = {key: 1 for key in _DATA_KEYS if getattr(settings, key)} | {
        key: len(per_band) for key, per_band in lists.items()
    }
    if odd := [key for key, length in lengths.items() if length != count]:
        raise InputError(
            f"{odd[0]} has {lengths[odd[0]]} entries, but there are {count} bands. Give one for each band."
        )

    def value(key: str, text: str) -> object:
        if text == "none" and key in _DATA_KEYS:
            raise InputError(f"{key} has none for one of its bands. Give a file for each.")
        return None if text == "none" and key != "psf" else OPTIONS[key].parse(text)

    return [
        replace(settings, **{key: value(key, entries[number]) for key, entries in lists.items()})  # type: ignore[arg-type]
        for number in range(count)
    ]
