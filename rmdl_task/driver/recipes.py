"""The recipe that a process has ready. Tiles come band by band, so it keeps only its latest."""

import threading
from collections.abc import Callable

from ..analysis.recipe import Recipe
from ..faraday.replay import forget_graphs
from ..networks.device import use_full_precision

# A run's own token, which tells its recipes from those that a long-lived worker has built before; and a band's number.
RecipeKey = tuple[str, int]
_latest: dict[RecipeKey, Recipe] = {}
_lock = threading.Lock()


def recipe_for(key: RecipeKey, build: Callable[[], Recipe]) -> Recipe:
    """This process's recipe for the `key`. `build` makes it at the first call."""
    with _lock:
        if key not in _latest:
            _latest.clear()
            use_full_precision()  # a spawned or Dask worker has inherited nothing
            _latest[key] = build()
        return _latest[key]


def forget_recipes() -> None:
    """Frees the networks and tables, on the GPU too."""
    with _lock:
        _latest.clear()
    forget_graphs()
