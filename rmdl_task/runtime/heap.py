"""Having glibc reuse the memory of freed arrays. By default it returns it, and a new one faults in page by page."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_REUSED_BYTES = 2**25  # the most that glibc allows
_KEPT_BYTES = 2**28  # above what the steps of one tile free between them


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Lasts until `return_freed_memory`."""
    if library := _glibc():
        library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Leaves the limits where glibc itself moves them in a program that frees large arrays."""
    if library := _glibc():
        library.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED_BYTES)
        library.malloc_trim(0)
