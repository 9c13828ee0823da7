"""Sharing a run with a GPU: this process alone uses it, and RM-Tools' stages go to processes on every core."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from ..analysis.recipe import Recipe
from ..analysis.setup import Setup
from .recipes import RecipeKey, recipe_for

if TYPE_CHECKING:
    from ..analysis.stages.synthesis import Chunk, RMToolsStage

CPU_STAGES = ("synthesis", "rmclean")
# Choices: a chunk of synthesis takes little longer than sending it to a worker, and one of RMCLEAN takes a tenth of a
# second or more.
_CHUNKS_A_JOB = {"synthesis": 16, "rmclean": 1}


def _products(key: RecipeKey, setup: Setup, stage: str, chunk: "Chunk") -> dict[str, np.ndarray]:
    return cast("RMToolsStage", recipe_for(key, partial(Recipe, setup)).stages[stage]).products(chunk)


@dataclass(frozen=True)
class CPUWorkers:
    """Processes for RM-Tools' stages. They never touch the GPU, so they may be forked after it is in use."""

    pool: Executor
    batch_bytes: int  # for each

    def _map(self, key: RecipeKey, setup: Setup, stage: str, chunks: Iterable["Chunk"]) -> Iterator[dict]:
        return self.pool.map(partial(_products, key, setup, stage), chunks, chunksize=_CHUNKS_A_JOB[stage])

    def recipe(self, key: RecipeKey, setup: Setup) -> Recipe:
        """A recipe whose RM-Tools stages hand their chunks to these workers."""
        recipe, stages = Recipe(setup), tuple(name for name in setup.stages if name in CPU_STAGES)
        cpu_setup = replace(setup, device="cpu", stages=stages, batch_bytes=self.batch_bytes)
        for name in stages:
            stage = cast("RMToolsStage", recipe.stages[name])
            stage.setup, stage.map_chunks = cpu_setup, partial(self._map, key, cpu_setup, name)
        return recipe
