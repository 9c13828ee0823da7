"""The output folder: one run at a time, products staged out of sight, and published only when all are there."""

import errno
import fcntl
import json
import logging
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError, RunError
from ..outputs.run_warnings import RunWarnings
from ..parset.options import Settings
from ..version import VERSION
from .identity import content_hash, file_status, fingerprint, input_files, stamps

log = logging.getLogger(__name__)
MANIFEST, PARSET, LOG = "rmdl_run.json", "rmdl_resolved.in", "rmdl.log"
MANIFEST_FORMAT = 1


def read_manifest(path: Path) -> dict | None:
    """Reads a finished run's `rmdl_run.json`; None if there is none. Raises `InputError` if it is damaged."""
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if any(Path(name).name != name for name in manifest["files"]):
            raise ValueError("it names files in other folders")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}, the record of an earlier run, is damaged ({error}). Remove that run, or choose another out_dir."
        ) from error
    return dict(manifest)


class OutputFolder:
    """The folder `out_dir`, with a hidden work folder in which the products wait until they are published."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.path, self.prefix = settings, Path(settings.out_dir), settings.prefix
        self.work = self.path / f".{self.prefix}rmdl_work"
        self.stage, self.journal, self.scratch = (self.work / name for name in ("products", "tiles", "scratch"))
        self.inputs, self.warnings = input_files(settings), RunWarnings()
        try:
            self._statuses, self.input_stamps = list(map(file_status, self.inputs)), stamps(self.inputs)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None

    def check_inputs(self) -> None:
        """Raises `RunError` if an input file has changed since the run began."""
        try:
            statuses = list(map(file_status, self.inputs))
            if statuses == self._statuses:
                return
            changed = [
                path
                for path, *marks in zip(self.inputs, stamps(self.inputs), self.input_stamps, strict=True)
                if len(set(marks)) > 1
            ]
        except OSError as error:
            changed = [error.filename]
        if changed:
            raise RunError(
                f"The input {changed[0]} was changed or removed during the run, so nothing was published. "
                "Earlier products are untouched. Run again once it is as it should be."
            )
        self._statuses = statuses

    def staged(self, name: str) -> Path:
        """Returns the path at which a product is written during the run."""
        return self.stage / f"{self.prefix}{name}"

    def published(self, name: str) -> Path:
        """Returns the path of a product once the run is finished."""
        return self.path / f"{self.prefix}{name}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder's lock and gives it an empty `scratch`. Raises `InputError` if another run has the lock."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / f".{self.prefix}rmdl_lock").open("a")
        except OSError as error:
            raise InputError(
                f"out_dir = {self.path} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        with lock:
            try:
                # The system drops this lock when the process dies, and forked workers do not inherit it.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"Another run is writing to out_dir = {self.path}. "
                        "Wait for it, or choose another out_dir or prefix."
                    ) from None
                log.warning(
                    "Warning: this file system has no locks, so take care that no other run uses %s.", self.path
                )
            if self.staged(MANIFEST).exists():
                self._swap()
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(parents=True)
            try:
                yield
            except Exception:
                self.check_inputs()  # a file that changes while it is read can cause any error
                raise
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)
                if not ((self.work / "identity").exists() or self.staged(MANIFEST).exists()):
                    shutil.rmtree(self.work, ignore_errors=True)

    @property
    def manifest(self) -> dict | None:
        """The record of the finished run in this folder, if there is one."""
        return read_manifest(self.published(MANIFEST))

    def holds_this_run(self) -> bool:
        """Whether this same run is already here and complete. Raises `InputError` for another, without `overwrite`."""
        if not (manifest := self.manifest):
            return False
        same = fingerprint(self.settings, self.input_stamps) in manifest["fingerprints"]
        same = same and all(
            not Path(path).exists() or content_hash(Path(path)) == mark for path, mark in manifest["models"].items()
        )
        if not same and not self.settings.overwrite:
            raise InputError(
                f"out_dir = {self.path} holds a finished run with other inputs, settings or models. "
                "Set overwrite = true to replace it, or choose another out_dir or prefix."
            )
        complete = all(
            (self.path / name).is_file() and (self.path / name).stat().st_size == size
            for name, size in manifest["files"].items()
        )
        return same and complete and all(Path(path).exists() for path in manifest["models"])

    def check_names(self, names: Iterable[str]) -> None:
        """Raises `InputError` if these products would replace an input, or a file that no earlier run wrote."""
        earlier = set((self.manifest or {}).get("files", ()))
        replaced = {(self.path / name).resolve() for name in earlier}
        if clash := [path for path in self.inputs if path.resolve() in replaced]:
            raise InputError(
                f"The input {clash[0]} is a product of the run that would be replaced. "
                "Copy it elsewhere, or choose another out_dir."
            )
        for path in map(self.published, (*names, PARSET, LOG)):
            if os.path.lexists(path) and path.name not in earlier:
                raise InputError(
                    f"{path} would be replaced, but rmdl_task did not write it. "
                    "Move it, or choose another out_dir or prefix."
                )

    def begin(self, identity: str | None) -> None:
        """Prepares the work folders. An interrupted run's files are kept only if it had the same `identity`."""
        mark = self.work / "identity"
        if not (mark.exists() and mark.read_text() == identity):
            mark.unlink(missing_ok=True)
            for folder in (self.journal, self.stage):
                if folder.exists():
                    shutil.rmtree(folder)
            mark.write_text(identity or "")
        for folder in (self.journal, self.stage):
            folder.mkdir(exist_ok=True)
        self.warnings.keep_in(self.journal / "warnings.json")

    def publish(self, resolved: Settings, models: Iterable[Path]) -> None:
        """Writes the manifest for the `resolved` settings and the `models` used, and moves the products into place."""
        self.check_inputs()
        files = {path.name: path.stat().st_size for path in sorted(self.stage.iterdir())}
        self.check_names(name.removeprefix(self.prefix) for name in files)
        manifest = {
            "format_version": MANIFEST_FORMAT,
            "version": VERSION,
            "fingerprints": [fingerprint(settings, self.input_stamps) for settings in (self.settings, resolved)],
            "inputs": self.input_stamps,
            "models": {str(path): content_hash(path) for path in models},
            "files": files,
        }
        draft = self.work / MANIFEST
        draft.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        for path in (*self.stage.iterdir(), draft):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            draft.replace(self.staged(MANIFEST))
            self._swap()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _swap(self) -> None:
        """Moves all old products out, and then the new ones in."""
        # These are only renames, and if the process is killed the next run goes on from here.
        (self.work / "identity").unlink(missing_ok=True)
        for name in (self.manifest or {}).get("files", ()):
            if (self.path / name).is_file():
                (self.path / name).replace(self.work / f"old_{name}")
        self.published(MANIFEST).unlink(missing_ok=True)
        for path in sorted(self.stage.iterdir(), key=lambda path: path == self.staged(MANIFEST)):
            path.replace(self.path / path.name)
        shutil.rmtree(self.work, ignore_errors=True)

    def files(self) -> dict[str, Path]:
        """Returns the published files, by their names without the prefix; FITS files also without `.fits`."""
        return {
            name.removeprefix(self.prefix).removesuffix(".fits"): self.path / name
            for name in (self.manifest or {})["files"]
        }
