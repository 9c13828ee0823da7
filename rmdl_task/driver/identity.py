"""Telling whether two runs have the same inputs and settings."""

import hashlib
from pathlib import Path

from ..inputs.files import find_files
from ..inputs.imager_files import imager_files
from ..parset.bands import split_bands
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
    "sources",
    "apertures",
)
_FILE_OR_VALUE_KEYS = ("galactic_rm", "psf", "stokes_i_index", "leakage_q", "leakage_u", "ionosphere")
_HASHED_BYTES = 500_000_000


def input_files(settings: Settings) -> list[Path]:
    """Lists every file that the settings name as input, and the imager's PSFs, residuals and models beside them."""
    if len(bands := split_bands(settings)) > 1:
        return list(dict.fromkeys(path for band_settings in bands for path in input_files(band_settings)))
    keys = [*_INPUT_KEYS, *(key for key in _FILE_OR_VALUE_KEYS if Path(str(getattr(settings, key))).is_absolute())]
    named = [path for key in keys if getattr(settings, key) for path in find_files(getattr(settings, key), key)]
    beside = [path for image in named if settings.psf != "none" for path in imager_files(image) if path]
    return named + sorted(set(beside) - set(named))


def _files(path: Path) -> list[Path]:
    """The file itself, or those of a CASA image but its lock and log, which CASA rewrites whenever it is opened."""
    if not path.is_dir():
        return [path]
    if not (path / "table.dat").exists():
        return []  # not an image, so it will be refused
    inside = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [file for file in inside if file.name != "table.lock" and "logtable" not in file.relative_to(path).parts]


def file_status(path: Path) -> str:
    """Hashes a file's size and times. That changes with every write, even one that sets the time back."""
    statuses = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, _files(path))]
    return hashlib.sha256(str(statuses).encode()).hexdigest()


def content_hash(path: Path) -> str:
    """Returns the SHA-256 of the name and the content of a file or a CASA image."""
    digest = hashlib.sha256(ascii(path.name).encode())
    for file in _files(path):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def stamps(paths: list[Path]) -> list[str]:
    """Returns a hash for each path: of its content if all are small, and else of its size and times."""
    total_bytes = sum(file.stat().st_size for path in paths for file in _files(path))
    return list(map(content_hash if total_bytes <= _HASHED_BYTES else file_status, paths))


def fingerprint(settings: Settings, inputs: list[str], ignored: tuple[str, ...] = ()) -> str:
    """Hashes the version, the `stamps` of the inputs, and the settings that change a product, less `ignored`."""
    values = [(key, getattr(settings, key)) for key in OPTIONS if key not in (*PRACTICAL_KEYS, *ignored)]
    return hashlib.sha256(ascii([VERSION, values, inputs]).encode()).hexdigest()
