"""The files that a parset key names."""

import glob
import re
from pathlib import Path

from ..errors import InputError


def find_files(pattern: str, key: str) -> list[Path]:
    """The file itself, or a glob's matches in natural order."""
    if Path(pattern).exists():
        return [Path(pattern)]
    # Folders that exist are meant literally, whatever brackets their names hold.
    root = next(parent for parent in Path(pattern).absolute().parents if parent.exists())
    matches = glob.glob(str(Path(pattern).absolute().relative_to(root)), root_dir=root)  # noqa: PTH207 (it skips hidden files)
    if not matches:
        raise InputError(f"{key} = {pattern}: no such file. Paths are relative to the working directory, {Path.cwd()}.")
    matches.sort(key=lambda name: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)])
    return [root / name for name in matches]
