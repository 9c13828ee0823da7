"""The function that CASA's generated wrappers call."""

import logging
from typing import Any

from ..parset.external import casa_default
from ..parset.options import OPTIONS
from ..parset.render import as_text
from ..task import run


class _CasaLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from casatasks import casalog

        casalog.post(self.format(record), "WARN" if record.levelno >= logging.WARNING else "INFO", "rmdl")


def rmdl(parset: str, *values: Any) -> dict[str, str]:
    """Runs the task from CASA, and returns the paths of its products by name.

    CASA passes every parameter, in the XML's order, so only those that differ from their defaults overrule the parset.
    """
    changed = {
        option.name: value
        for option, value in zip(OPTIONS.values(), values, strict=True)
        if as_text(value) != as_text(casa_default(option))
    }
    package, handler = logging.getLogger("rmdl_task"), _CasaLog()
    package.addHandler(handler)
    try:
        return {name: str(path) for name, path in run(parset or None, **changed).items()}
    finally:
        package.removeHandler(handler)
