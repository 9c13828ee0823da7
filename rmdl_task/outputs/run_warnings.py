"""The warnings of a run, gathered from its log for the summary and the report."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Result = TypeVar("Result")


class RunWarnings(logging.Handler):
    """Keeps the text of each warning and error that is logged, once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages.append(message)
            self._save()

    def _save(self) -> None:
        if self._path and self._path.parent.exists():  # it goes when the products are published
            (draft := self._path.with_suffix(".part")).write_text(json.dumps(self.messages), encoding="utf-8")
            draft.replace(self._path)

    def keep_in(self, path: Path) -> None:
        """Keeps the warnings in this file too, and logs again those that an interrupted run left there."""
        for message in json.loads(path.read_text(encoding="utf-8")) if path.exists() else []:
            if message not in self.messages:
                log.warning("%s", message)
        self._path = path
        if self.messages:
            self._save()

    def sentences(self) -> list[str]:
        """Returns the warnings without the word that marks them in the log."""
        return [re.sub(r"^(?:Warning|Error): ", "", message) for message in self.messages]


def with_warnings(main_pid: int, function: Callable[[Job], Result], job: Job) -> tuple[Result, list[str]]:
    """Calls `function` in a worker, and returns its result and the warnings that the main process must still log."""
    package, caught, thread = logging.getLogger("rmdl_task"), RunWarnings(), threading.get_ident()
    # A thread of the main process has logged them itself, and a Dask worker may run other jobs beside this one.
    caught.addFilter(lambda record: os.getpid() != main_pid and record.thread == thread)
    package.addHandler(caught)
    try:
        return function(job), caught.messages
    finally:
        package.removeHandler(caught)
