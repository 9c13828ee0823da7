"""A whole run: lock the folder, do the work, and publish it with its log and parset."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError
from ..parset.options import Settings
from ..parset.render import parset_text
from ..parset.values import map_stages
from ..runtime.tuning import importing
from ..version import VERSION
from .folder import LOG, PARSET, OutputFolder

log = logging.getLogger(__name__)
_IMAGE_ONLY = ("freq_file", "noise_file", "noise_map", "region", "mask", "sources", "smooth_beam")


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


def check_inputs_named(settings: Settings) -> None:
    """Raises `InputError` unless the settings name one kind of input, and only keys that apply to it."""
    separate = [key for key in ("stokes_q", "stokes_u", "stokes_i") if getattr(settings, key)]
    given = separate[:1] + [key for key in ("cube", "spectra") if getattr(settings, key)]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} are set. Give one kind of input.")
    if not given or (separate and not (settings.stokes_q and settings.stokes_u)):
        raise InputError(
            "Give both stokes_q and stokes_u, or cube, or spectra. rmdl_task --template prints a parset to start from."
        )
    if settings.sources and settings.positions:
        raise InputError(
            "Both sources and positions are set. With sources, the catalogue has its rows: leave positions out."
        )
    for key in (*_IMAGE_ONLY, "stokes_i_index") if settings.spectra else ():
        if getattr(settings, key):
            raise InputError(f"{key} applies to images, but the input is spectra. Leave it out.")
    if settings.join_bands and not settings.spectra:
        raise InputError("join_bands applies to spectra. Give cubes as a list, as in stokes_q = [L_Q.fits, S_Q.fits].")
    on_maps = map_stages(settings.stages)
    if (settings.spectra or settings.sources) and on_maps:
        raise InputError(
            f"The {on_maps[0]} stage needs maps, but a run with {'spectra' if settings.spectra else 'sources'} makes "
            "none. Leave one of them out."
        )


def run_job(settings: Settings) -> dict[str, Path]:
    """Returns the published files by name."""
    check_inputs_named(settings)
    folder = OutputFolder(settings)
    with _recorded_log() as record, folder.locked():
        if folder.holds_this_run():
            log.info(
                "This run is already finished, with the same inputs and settings. Its products are in %s.", folder.path
            )
            return folder.files()
        # Torch is imported only now, so that a repeated or refused run ends at once.
        with importing():
            from ..networks.device import choose_device
            from .execute import prepared
            from .files import stage_products

        log.info("rmdl_task %s: %s on %s.", VERSION, ", ".join(settings.stages), choose_device(settings.device))
        with prepared(settings):
            delivery, summary = stage_products(settings, folder)
        text = "\n".join(["Finished.", *summary.lines(folder.path)])
        folder.staged(PARSET).write_text(parset_text(delivery.settings), encoding="utf-8")
        folder.staged(LOG).write_text(f"{record.getvalue()}{text}\n", encoding="utf-8", errors="backslashreplace")
        folder.publish(delivery.settings, [path for _, path in delivery.models])
        log.info("%s", text)
        return folder.files()
