"""Telling whether two runs have the same inputs and settings."""

import hashlib
from pathlib import Path

from ..io.stack import find_files
from ..parset.options import OPTIONS, PRACTICAL_KEYS, Settings
from ..version import VERSION

_INPUT_KEYS = (
    "stokes_q",
    "stokes_u",
    "stokes_i",
    "cube",
    "spectra",
    "freq_file",
    "noise_file",
    "noise_map",
    "mask",
    "positions",
)
_PROBES, _PROBE_BYTES = 8, 4096


def input_files(settings: Settings) -> list[Path]:
    keys = [*_INPUT_KEYS, *(["galactic_rm"] if Path(str(settings.galactic_rm)).is_absolute() else [])]
    return [path for key in keys if getattr(settings, key) for path in find_files(getattr(settings, key), key)]


def stamp(path: Path) -> str:
    """Size, time and a few samples of the content: hashing whole cubes would take longer than analysing them."""
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        # CASA rewrites an image's lock and log whenever it is opened.
        if file.is_file() and file.name != "table.lock" and "logtable" not in file.relative_to(path).parts:
            status = file.stat()
            digest.update(f"{file.name} {status.st_size} {status.st_mtime_ns}".encode(errors="surrogateescape"))
            with file.open("rb") as stream:
                for probe in range(_PROBES):
                    stream.seek(status.st_size * probe // _PROBES)
                    digest.update(stream.read(_PROBE_BYTES))
    return digest.hexdigest()


def fingerprint(settings: Settings, inputs: list[str], ignored: tuple[str, ...] = ()) -> str:
    values = [(key, getattr(settings, key)) for key in OPTIONS if key not in (*PRACTICAL_KEYS, *ignored)]
    return hashlib.sha256(ascii([VERSION, values, inputs]).encode()).hexdigest()
