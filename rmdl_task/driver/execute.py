"""Running one function on many jobs: in this process, in local processes, or on a Dask cluster."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from itertools import islice
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..analysis.stages import STAGES, stage_class
from ..networks.device import choose_device, start_in_background, use_full_precision, wait_for_start
from ..outputs.run_warnings import with_warnings
from ..parset.cores import worker_count
from ..parset.options import Settings
from ..runtime.tuning import importing, tune_process
from .cluster import cluster_at

log = logging.getLogger(__name__)
Job = TypeVar("Job")
Result = TypeVar("Result")
_POLL_S = 1  # how soon a cluster that grows or fails is noticed
_LOG_EVERY_S = 10
_GPU_THREADS = 4  # each with a tile, so that some read while others fit
_NUFFT_THREADS = "OMP_NUM_THREADS"  # RM-Tools' NUFFT heeds nothing else


def feeds_gpu(settings: Settings) -> bool:
    """Whether the tiles are analysed on a GPU of this machine."""
    return not settings.scheduler and choose_device(settings.device).type == "cuda"


def jobs_at_once(settings: Settings, gpu_threads: int = _GPU_THREADS) -> int:
    """How many tiles this machine works on at a time."""
    return gpu_threads if feeds_gpu(settings) else worker_count(settings)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Within the block, torch and the libraries under numpy and RM-Tools use `count` threads."""
    before, variable = torch.get_num_threads(), os.environ.get(_NUFFT_THREADS)
    torch.set_num_threads(count)
    os.environ[_NUFFT_THREADS] = str(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)
        os.environ.pop(_NUFFT_THREADS, None)
        os.environ.update({} if variable is None else {_NUFFT_THREADS: variable})


@contextmanager
def prepared(settings: Settings) -> Iterator[None]:
    """Readies the main process for a run, and leaves it afterwards as the calling program had it."""
    with ExitStack() as stack:
        stack.callback(use_full_precision())
        if feeds_gpu(settings):  # it starts while the stages are imported and the noise is measured
            start_in_background(choose_device(settings.device))
            stack.callback(wait_for_start)
        with importing():  # once here, and not in each forked worker
            for name in STAGES.keys() & settings.stages:
                stage_class(name)
        yield


def _start_worker(parent: int) -> None:
    """Workers leave Ctrl-C to their parent, and die with it if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    gc.freeze()  # or a forked worker's first collection would copy every page that holds an object
    tune_process()
    package = logging.getLogger("rmdl_task")
    package.handlers, package.propagate = [], False  # the parent logs its warnings: see `with_warnings`
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ[_NUFFT_THREADS] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)
    threading.Thread(target=watch, daemon=True).start()


def process_pool(workers: int) -> Executor:
    """Local workers on one thread each. On Linux they are forked, and so start with torch already imported."""
    wait_for_start()  # a fork must not copy the locks that the thread may hold
    if sys.platform != "linux":
        import loky

        return loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
    # The first job forks them all. OpenMP hangs in a fork of a thread that has used it, so a new thread submits it.
    starter = threading.Thread(target=pool.submit, args=(int,))
    starter.start()
    starter.join()
    return pool


def _executor(
    settings: Settings, jobs: int, gpu_threads: int, stack: ExitStack
) -> tuple[Executor | None, Callable[[int], int]]:
    """The executor, if any; and a function from the number of unfinished jobs to how many to keep submitted."""
    # Twice the workers keeps them busy, and bounds the results held in memory.
    if settings.scheduler:
        cluster = stack.enter_context(cluster_at(settings.scheduler))
        return cluster.client.get_executor(pure=False), lambda unfinished: 2 * cluster.threads(unfinished)
    if (workers := min(jobs_at_once(settings, gpu_threads), jobs)) <= 1:
        return None, lambda _: 1
    if feeds_gpu(settings):
        return stack.enter_context(ThreadPoolExecutor(workers)), lambda _: workers + 1
    return stack.enter_context(process_pool(workers)), lambda _: 2 * workers


def _on_dask_worker(client_pid: int, function: Callable[[Job], Result], job: Job) -> Result:
    if os.getpid() != client_pid:  # a local cluster may run its workers as threads of the calling program
        tune_process()
    return function(job)


def _completed(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    settings: Settings,
    gpu_threads: int,
    later_modules: Sequence[str],
) -> Iterator[tuple[Job, Result]]:
    with ExitStack() as stack:
        executor, capacity = _executor(settings, len(jobs), gpu_threads, stack)
        stack.enter_context(threads(1))
        if executor is None:
            yield from ((job, function(job)) for job in jobs)
            return
        if settings.scheduler:
            function = partial(_on_dask_worker, os.getpid(), function)
        waiting, function = iter(jobs), partial(with_warnings, os.getpid(), function)  # type: ignore[assignment]
        running: dict[Future, Job] = {}
        stack.callback(lambda: [future.cancel() for future in running])
        unfinished = len(jobs)
        while unfinished:
            room = max(0, capacity(unfinished) - len(running))
            running |= {executor.submit(function, job): job for job in islice(waiting, room)}
            for name in later_modules:  # at no cost after the first time
                import_module(name)
            for future in wait(running, _POLL_S, FIRST_COMPLETED).done:
                unfinished -= 1
                result, warnings = future.result()
                for message in warnings:
                    log.warning("%s", message)
                yield running.pop(future), result


def execute(
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    settings: Settings,
    gpu_threads: int = _GPU_THREADS,
    later_modules: Sequence[str] = (),
) -> Generator[tuple[Job, Result], None, None]:
    """Applies a function to each job, with a progress bar on a terminal and log lines elsewhere.

    Args:
        function: It is sent to the workers, as the jobs are.
        jobs: Its arguments.
        settings: They choose the workers.
        gpu_threads: How many threads of this process do the jobs, if they use its GPU.
        later_modules: Modules that will be needed later, and are imported while this thread waits for the workers.

    Returns:
        Each job with its result, in the order in which they finish.
    """
    logged_at, on_terminal = time.monotonic(), sys.stderr.isatty()
    tqdm.monitor_interval = 0  # its thread must not be alive when workers are forked
    with tqdm(total=len(jobs), unit=" tiles", disable=not on_terminal, leave=False) as bar:
        completed = _completed(function, jobs, settings, gpu_threads, later_modules) if jobs else ()
        for done, pair in enumerate(completed, 1):
            yield pair
            bar.update()
            if not on_terminal and (time.monotonic() - logged_at > _LOG_EVERY_S or done == len(jobs)):
                log.info("%d of %d tiles done.", done, len(jobs))
                logged_at = time.monotonic()
