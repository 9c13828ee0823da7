"""Refusing work that would fill the disk."""

import shutil
from pathlib import Path

from ..errors import InputError


def check_disk_space(folder: Path, needed_bytes: int, purpose: str) -> None:
    """Raises `InputError` unless a disk has enough room.

    Args:
        folder: Any folder on that disk.
        needed_bytes: The room that is needed.
        purpose: The subject of the message, such as "Writing the products".
    """
    free = shutil.disk_usage(folder).free
    if needed_bytes > free:
        raise InputError(
            f"{purpose} needs {needed_bytes / 1e9:.3g} GB, but the disk of out_dir has {free / 1e9:.3g} GB free. "
            "Choose another out_dir, or write less: write_cubes = false or a few, a region, or a larger phi_step."
        )
