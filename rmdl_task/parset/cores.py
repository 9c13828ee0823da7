"""How many of this machine's cores the settings let a run use."""

import os

from .options import Settings
from .values import size_bytes

_WORKER_BYTES = 100e6  # the least in which a worker's tiles are still large enough to be fast


def worker_count(settings: Settings) -> int:
    """By default all cores, or as many as the memory limit gives room to work in."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.workers or max(1, min(cores, int(size_bytes(settings.memory_limit) / _WORKER_BYTES)))
