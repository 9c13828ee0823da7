"""A Dask cluster: a running one by its address, or one started from a YAML file."""

import importlib
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..errors import InputError, RunError

log = logging.getLogger(__name__)
_CONNECT_TIMEOUT_S = 10
_REMIND_EVERY_S = 60
# How many workers Dask will have is not known beforehand, so tiles are sized for this many. No more are asked for.
DASK_WORKERS = 256
# A choice: after so many rounds of jobs that finish no tile, more would only spend the allocation.
_FRUITLESS_ROUNDS = 3
_TOO_LARGE = (
    "Raise the jobs' walltime or memory, or lower memory_limit. The same command goes on from the finished tiles."
)


class _WithoutTracebacks(logging.Filter):
    """Shortens the tracebacks that dask-jobqueue logs when a job fails to be submitted in the background."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            log.warning("Warning from the cluster: %s", _one_line(record.exc_info[1]))
        return not record.exc_info


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:1000]


def _close(cluster: Any) -> None:
    # Dask asserts that every job has closed, which one that was never submitted has not.
    with suppress(AssertionError):
        cluster.close()


def _start(path: Path, stack: ExitStack) -> tuple[Any, Any]:
    """Starts the cluster that a YAML file describes, and returns it with its `TileScaling`."""
    import yaml
    from distributed.deploy import Cluster

    from .scaling import TileScaling

    try:
        described = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    if (
        not isinstance(described, dict)
        or "cluster_class" not in described
        or set(described) - {"cluster_class", "cluster_kwargs", "adapt_kwargs"}
    ):
        raise ValueError("it must hold cluster_class, and may hold cluster_kwargs and adapt_kwargs")
    module, _, name = str(described["cluster_class"]).rpartition(".")
    kind = getattr(importlib.import_module(module), name)
    if not (isinstance(kind, type) and issubclass(kind, Cluster)):
        raise ValueError(f"{described['cluster_class']} is not a Dask cluster class")
    for logger in map(logging.getLogger, ("tornado.application", "asyncio")):
        logger.addFilter(quiet := _WithoutTracebacks())
        stack.callback(logger.removeFilter, quiet)
    cluster = kind(**described.get("cluster_kwargs") or {})
    stack.callback(_close, cluster)
    size = max(1, len(cluster.plan))
    return cluster, cluster.adapt(
        Adaptive=TileScaling, **described.get("adapt_kwargs") or {"minimum": size, "maximum": size}
    )


class DaskCluster:
    """A client that lives as long as `stack`. Raises `InputError` if `scheduler` cannot be used."""

    def __init__(self, scheduler: str, stack: ExitStack) -> None:
        self.scheduler, self._reminded_at, self._unfinished = scheduler, time.monotonic(), 0
        self._started: Any = None
        self._scaling: Any = None
        try:
            from distributed import Client

            if Path(scheduler).is_absolute():
                self._started, self._scaling = _start(Path(scheduler), stack)
            self.client = stack.enter_context(
                Client(
                    scheduler if self._started is None else self._started,
                    timeout=_CONNECT_TIMEOUT_S,
                    set_as_default=False,
                )
            )
        except ImportError as error:
            raise InputError(
                f"scheduler = {scheduler} needs {error.name}. Install the cluster extra: pip install '.[cluster]'."
            ) from error
        except (OSError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(
                f"scheduler = {scheduler} cannot be used: {_one_line(error)}. "
                "Give a running scheduler's address or a cluster file."
            ) from error

    def _check_submissions(self) -> None:
        """Submits a job again if none was accepted, so that the cause reaches the user as an `InputError`."""
        jobs = list(getattr(self._started, "workers", {}).values())
        if not jobs or any(job.status.name != "created" for job in jobs):
            return

        async def submit() -> None:
            await jobs[0]

        try:
            self.client.sync(submit)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"scheduler = {self.scheduler} could not submit a job: {_one_line(error)} "
                "Mend cluster_kwargs, such as the queue and the account, and run where jobs can be submitted."
            ) from error

    def _scale_for(self, unfinished: int) -> None:
        scaling, progress, self._unfinished = self._scaling, unfinished != self._unfinished, unfinished
        scaling.threads_wanted = min(unfinished, DASK_WORKERS) if scaling.maximum == float("inf") else unfinished
        if progress:
            scaling.jobs_ended = 0
        elif scaling.jobs_ended >= _FRUITLESS_ROUNDS * max(1, len(getattr(self._started, "worker_spec", ()))):
            raise RunError(f"{scaling.jobs_ended} jobs of the cluster ended, and no tile was finished. {_TOO_LARGE}")

    def threads(self, unfinished: int) -> int:
        """Scales the cluster for the `unfinished` tiles, and returns how many it can take now, or else 1."""
        if self._scaling:
            self._scale_for(unfinished)
        if count := sum(self.client.nthreads().values()):
            return int(count)
        self._check_submissions()
        if time.monotonic() - self._reminded_at > _REMIND_EVERY_S:
            log.info("Waiting for Dask workers. If their jobs are no longer queued, their own logs say why they ended.")
            self._reminded_at = time.monotonic()
        return 1


_shared: ContextVar[tuple[ExitStack, dict[str, DaskCluster]] | None] = ContextVar("shared", default=None)


@contextmanager
def one_cluster() -> Iterator[None]:
    """Makes all passes within the block use one cluster, so that its jobs wait in the queue only once."""
    with ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set((stack, {})))
        yield


@contextmanager
def cluster_at(scheduler: str) -> Iterator[DaskCluster]:
    """Gives the cluster that `scheduler` names. It is started now, unless `one_cluster` already holds it."""
    with ExitStack() as local_stack:
        stack, started = _shared.get() or (local_stack, {})
        if scheduler not in started:
            started[scheduler] = DaskCluster(scheduler, stack)
        from distributed import KilledWorker

        try:
            yield started[scheduler]
        except KilledWorker as error:
            raise RunError(f"Several workers in turn died on the same tile. {_TOO_LARGE}") from error
