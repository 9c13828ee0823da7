"""Writing a tool's files where the user says, without replacing any that the tools did not write."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..driver.identity import content_hash
from ..errors import InputError

RECORD = ".rmdl_tools.json"  # in each folder: the hash of each file that the tools have written there


def _record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / RECORD).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def check_replaceable(paths: Iterable[Path], option: str) -> None:
    """Raises `InputError` unless each path is free, or still holds what a tool wrote. The message names `option`."""
    for path in filter(os.path.lexists, paths):
        mark = _record(path.parent).get(path.name)
        if not (mark and path.is_file() and not path.is_symlink() and mark == content_hash(path)):
            raise InputError(
                f"{option} would replace {path}, which rmdl_tools did not write, or which has changed since. "
                "Move it, or choose another name."
            )


@contextmanager
def writing_into(folder: Path, option: str) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files then move into `folder`, if `check_replaceable` allows them all."""
    try:
        with TemporaryDirectory(prefix=".rmdl_tools_", dir=folder) as name:
            yield (drafts := Path(name))
            written = {path.name: content_hash(path) for path in drafts.iterdir()}
            check_replaceable((folder / name for name in written), option)
            (drafts / RECORD).write_text(json.dumps(_record(folder) | written, indent=1), encoding="utf-8")
            for file_name in (*written, RECORD):
                (drafts / file_name).replace(folder / file_name)
    except (OSError, ValueError) as error:
        raise InputError(f"{option} cannot be written: {getattr(error, 'strerror', None) or error}.") from error
