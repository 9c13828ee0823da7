"""A whole run: lock the folder, do the work, and publish it with its log and parset."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..parset.options import Settings
from ..parset.render import parset_text
from ..version import VERSION
from .folder import LOG, PARSET, OutputFolder

log = logging.getLogger(__name__)


@contextmanager
def _recorded_log() -> Iterator[io.StringIO]:
    """Keeps the run's log lines, and shows them too unless the caller has set up logging."""
    package, record = logging.getLogger("rmdl_task"), io.StringIO()
    handlers: list[logging.Handler] = [logging.StreamHandler(record)]
    handlers[0].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handlers += [] if package.hasHandlers() else [logging.StreamHandler()]
    level = package.level
    package.setLevel(logging.INFO)
    package.handlers += handlers
    try:
        yield record
    finally:
        package.handlers = [handler for handler in package.handlers if handler not in handlers]
        package.setLevel(level)


def run_job(settings: Settings) -> dict[str, Path]:
    folder = OutputFolder(settings)
    with _recorded_log() as record, folder.locked():
        if folder.holds_this_run():
            log.info(
                "This run is already finished, with the same inputs and settings. Its products are in %s.", folder.path
            )
            return folder.files()
        # Torch is imported only now, so that a repeated or refused run ends at once.
        from ..networks.device import choose_device
        from .image_run import run_images
        from .spectra_run import run_spectra

        log.info("rmdl_task %s: %s on %s.", VERSION, ", ".join(settings.stages), choose_device(settings.device))
        summary = (run_spectra if settings.spectra else run_images)(settings, folder)
        text = "\n".join(["Finished.", *summary.lines()])
        folder.staged(PARSET).write_text(parset_text(summary.settings), encoding="utf-8")
        folder.staged(LOG).write_text(f"{record.getvalue()}{text}\n", encoding="utf-8", errors="backslashreplace")
        folder.publish(summary.settings, summary.models)
        log.info("%s", text)
        return folder.files()
