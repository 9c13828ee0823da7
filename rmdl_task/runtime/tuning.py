"""Setting the heap, the garbage collector and idle threads for speed, in the command's process and in workers alone.

They cannot be put back as it was, so a program that calls `run` or `analyse` is left untouched.
"""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_REUSED_BYTES = 2**25  # the most that glibc allows
_KEPT_BYTES = 2**28  # above what the steps of one tile free between them
# For which an idle thread of OpenBLAS spins. Its default of 28 wastes a tenth of a second on every core at each import.
_SPIN_LOG2_CYCLES = "20"
_tuned = False


def tune_process() -> None:
    """Has glibc reuse the memory of freed arrays. By default it returns it, and a new one faults in page by page.

    If numpy is yet to be imported, its idle threads are also made to sleep.
    """
    global _tuned
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _SPIN_LOG2_CYCLES)
    if not _tuned and platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    _tuned = True


@contextmanager
def importing() -> Iterator[None]:
    """In a tuned process, no garbage is collected within the block, and what it imports is never searched for any.

    Torch, astropy and scipy define a million lasting objects, which set off many collections that find nothing.
    """
    if not _tuned or not gc.isenabled():
        yield
        return
    gc.disable()
    modules = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()  # or each later full collection would take a quarter of a second to go through them
        gc.enable()
