"""Running one function on many jobs: in this process, in local processes, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..networks.device import choose_device
from ..parset.options import Settings
from ..parset.values import size_bytes
from .cluster import DaskCluster

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Result = TypeVar("Result")
_POLL_S = 1  # how soon a cluster that grows or fails is noticed
_LOG_EVERY_S = 10
_GPU_PROCESSES = 4  # each holds a CUDA context and up to a fifth of the device's memory
_WORKER_BYTES = 100e6  # the least in which a worker's tiles are still large enough to be fast


def worker_count(settings: Settings) -> int:
    """By default all cores, or as many as the memory limit gives room to work in."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings.workers or max(1, min(cores, int(size_bytes(settings.memory_limit) / _WORKER_BYTES)))


def jobs_at_once(settings: Settings) -> int:
    """How many tiles this machine works on at a time."""
    if choose_device(settings.device).type == "cpu":
        return worker_count(settings)
    return min(worker_count(settings), _GPU_PROCESSES) if "synthesis" in settings.stages else 2


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)


def _start_worker(parent: int) -> None:
    """Workers leave Ctrl-C to their parent, and die with it if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"  # for RM-Tools' NUFFT, which heeds nothing else
    torch.set_num_threads(1)
    threadpool_limits(1)
    threading.Thread(target=watch, daemon=True).start()


def _forked_pool(workers: int) -> Executor:
    """Forked workers start with torch already imported."""
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
    # The first job forks them all. OpenMP hangs in a fork of a thread that has used it, so a new thread submits it.
    starter = threading.Thread(target=pool.submit, args=(int,))
    starter.start()
    starter.join()
    return pool


def _executor(settings: Settings, jobs: int, stack: ExitStack) -> tuple[Executor | None, Callable[[], int]]:
    """With a function that gives how many jobs it can run at once just now."""
    if settings.scheduler:
        cluster = DaskCluster(settings.scheduler, stack)
        return cluster.client.get_executor(pure=False), cluster.threads
    on_gpu = choose_device(settings.device).type == "cuda"
    workers = min(jobs_at_once(settings), jobs)
    executor: Executor
    if workers <= 1:
        return None, lambda: 1
    if on_gpu and "synthesis" not in settings.stages:
        # One thread reads while another keeps the GPU busy. Only RM-Tools needs processes.
        executor = ThreadPoolExecutor(workers)
    elif sys.platform == "linux" and not on_gpu:
        executor = _forked_pool(workers)
    else:
        import loky

        executor = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))
    stack.enter_context(executor)
    return executor, lambda: workers


def _completed(
    function: Callable[[Job], Result], jobs: Sequence[Job], settings: Settings
) -> Iterator[tuple[Job, Result]]:
    with ExitStack() as stack:
        executor, capacity = _executor(settings, len(jobs), stack)
        stack.enter_context(threads(1))
        if executor is None:
            yield from ((job, function(job)) for job in jobs)
            return
        waiting = iter(jobs)
        flying: dict[Future, Job] = {}
        stack.callback(lambda: [future.cancel() for future in flying])
        while True:
            # Twice the workers keeps them busy, and bounds the results held in memory.
            flying |= {
                executor.submit(function, job): job for job in islice(waiting, max(0, 2 * capacity() - len(flying)))
            }
            if not flying:
                return
            for future in wait(flying, _POLL_S, FIRST_COMPLETED).done:
                yield flying.pop(future), future.result()


def execute(function: Callable[[Job], Result], jobs: Sequence[Job], settings: Settings) -> Iterator[tuple[Job, Result]]:
    """Results in the order in which they finish, with a progress bar on a terminal and log lines elsewhere."""
    logged_at, on_terminal = time.monotonic(), sys.stderr.isatty()
    tqdm.monitor_interval = 0  # its thread must not be alive when workers are forked
    with tqdm(total=len(jobs), unit=" tiles", disable=not on_terminal, leave=False) as bar:
        for done, pair in enumerate(_completed(function, jobs, settings) if jobs else (), 1):
            yield pair
            bar.update()
            if not on_terminal and (time.monotonic() - logged_at > _LOG_EVERY_S or done == len(jobs)):
                log.info("%d of %d tiles done.", done, len(jobs))
                logged_at = time.monotonic()
