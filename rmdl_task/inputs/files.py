"""The files that a parset key names."""

import glob
import os
import re
from pathlib import Path

from ..errors import InputError
from .text_table import read_lines

_LIST_ENDINGS = (".lis", ".list", ".lst")
# The endings that mark a file as a list of other files. A spectrum is itself a text file.
_LISTS = {
    **dict.fromkeys(
        ("stokes_q", "stokes_u", "stokes_i", "cube", "psf", "noise_map", "leakage_q", "leakage_u"),
        (*_LIST_ENDINGS, ".txt", ".dat"),
    ),
    "spectra": _LIST_ENDINGS,
}


def _listed_files(listing: Path, key: str) -> list[Path]:
    files: list[Path] = []
    for number, line in enumerate(read_lines(listing), 1):
        if not (name := line.strip().strip("\"'")) or name.startswith("#"):
            continue
        candidates = [(folder / Path(name).expanduser()).absolute() for folder in (listing.parent, Path())]
        existing = {path.resolve(): path for path in candidates if os.path.exists(path)}  # noqa: PTH110 (never raises)
        if len(existing) != 1:
            cause = "is both beside the list and in the working directory" if existing else "is no file"
            raise InputError(
                f"{key} = {listing} is read as a list of files, but {name[:200]!r} on line {number} {cause}. "
                "Give one full path a line."
            )
        files += existing.values()
    if not files:
        raise InputError(f"{key} = {listing} lists no files. Give one path a line.")
    return files


def find_files(pattern: str, key: str) -> list[Path]:
    """Finds the files that a parset value names.

    Args:
        pattern: A path, a glob, or the path of a text file that lists paths.
        key: The parset key. It names the value in messages, and sets which endings mark a list.

    Returns:
        The file itself, the files that it lists in their order, or the glob's matches in natural order.

    Raises:
        InputError: If there is no such file.
    """
    if (path := Path(pattern)).exists():
        return _listed_files(path, key) if path.is_file() and path.suffix.lower() in _LISTS.get(key, ()) else [path]
    # Folders that exist are meant literally, whatever brackets their names hold.
    root = next(parent for parent in Path(pattern).absolute().parents if parent.exists())
    matches = glob.glob(str(Path(pattern).absolute().relative_to(root)), root_dir=root)  # noqa: PTH207 (it skips hidden files)
    if not matches:
        raise InputError(f"{key} = {pattern}: no such file. Paths are relative to the working directory, {Path.cwd()}.")
    matches.sort(key=lambda name: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)])
    return [root / name for name in matches]
