"""How many workers a cluster that we have started should have, and the replacing of jobs that have ended."""

import logging
import math
import time
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed.deploy import Adaptive

log = logging.getLogger(__name__)


class TileScaling(Adaptive):
    """Sizes the cluster for the tiles that are left. Dask calls it every second, within the cluster file's bounds.

    Dask's own rule grows with the tasks that are queued, and we queue only two a thread. It also replaces a job that
    has ended, as at its walltime, only if that job had a single process.
    """

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__(*arguments, **keys)
        self.threads_wanted = 0  # set by the run
        self.jobs_ended = 0  # since the run last set it to 0
        self._gone_at: dict[Any, float] = {}  # when each job that had a worker was first seen without; else infinity

    def _ended_jobs(self) -> list:
        """Those whose workers have all been gone for longer than a nanny takes to start one again."""
        jobs, now = getattr(self.cluster, "worker_spec", {}), time.monotonic()
        present = set(map(str, self.observed))
        for name, spec in jobs.items():
            if any(f"{name}{suffix}" in present for suffix in spec.get("group", [""])):
                self._gone_at[name] = math.inf
            elif name in self._gone_at:
                self._gone_at[name] = min(self._gone_at[name], now)
        # After this time Dask cancels the job of that name, so a replacement must not be submitted any sooner.
        patience_s = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        return [name for name in jobs if now - self._gone_at.get(name, now) > patience_s]

    async def recommendations(self, target: int) -> dict:
        if ended := self._ended_jobs():
            log.info("%d of the cluster's jobs have ended, as at their walltime. New ones are submitted.", len(ended))
            self.jobs_ended += len(ended)
            for name in ended:
                del self._gone_at[name]
            await self.cluster.scale_down(ended)  # type: ignore[attr-defined]
        return dict(await super().recommendations(target))

    async def target(self) -> int:
        """It never shrinks, because Dask would end a whole job when one of its workers is idle."""
        workers = list(self.cluster.scheduler_info["workers"].values())
        wanted = math.ceil(self.threads_wanted / workers[0]["nthreads"]) if workers else 1
        return max(wanted, len(self.plan))

    async def safe_target(self) -> int:
        """Jobs come whole, so the plan may rightly have more workers than the maximum."""
        return max(int(await super().safe_target()), len(self.plan))
