"""Keeping Python's garbage collector off the million lasting objects that torch, astropy and scipy define."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def old_objects_spared() -> Iterator[None]:
    """Within the block, a collection looks only at the objects made there."""
    gc.collect(1)  # young garbage would otherwise count as old from now on
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def importing() -> Iterator[None]:
    """No collections within the block: a large import sets off many, and they find nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with the next line, this makes them all old at once
        gc.unfreeze()
        if enabled:
            gc.enable()
