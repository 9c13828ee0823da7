"""What every sink of results is, and the one that keeps them in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from ..analysis.results import Results
from ..analysis.setup import Setup
from ..inputs.source import Tile
from .products import Product, check_declared

# What a sink needs back of a finished tile at the end. A run that writes files keeps these on disk, to resume from.
Record = dict[str, np.ndarray]


class Sink(ABC):
    """The receiver of the tiles' results.

    Only the main process calls it, so workers need no write access and no locks.
    """

    extras: ClassVar[tuple[str, ...]] = ()  # the slow products that it wants: see `Setup.extras`

    @abstractmethod
    def add(self, tile: Tile, results: Results) -> Record:
        """Takes the results of one tile.

        Args:
            tile: The part of the source that was analysed.
            results: Its products.

        Returns:
            The arrays that the sink needs back when the run ends.
        """

    def sync(self) -> None:  # noqa: B027 (a sink that writes nothing itself has nothing to do)
        """Returns once whatever `add` wrote is on the disk."""


class RowSink(Sink):
    """Gathers each product into one array with an entry for each row of the source."""

    def __init__(self, products: list[Product], setups: list[Setup]) -> None:
        """Prepares the sink.

        Args:
            products: Those to keep.
            setups: One for each band of the source.
        """
        self.products, self.setups = products, setups

    def add(self, tile: Tile, results: Results) -> Record:
        depths = len(self.setups[tile.band_number].depths_radm2)
        check_declared(results.names)
        values = {product.name: product.values(results, depths) for product in self.products}
        return values | {"row": results.row} | results.tables

    @staticmethod
    def gather(
        records: Iterable[Record], names: Iterable[str], tables: tuple[str, ...] = ("components",)
    ) -> dict[str, np.ndarray]:
        """Joins the records of all tiles, in the order of the rows.

        Args:
            records: Those that `add` returned.
            names: The products to join. Cubes must have the same depths in all records.
            tables: The tables of results to join.

        Returns:
            Each product as (row) or (row, depth), and each table sorted by `x`.
        """
        parts: dict[str, list[np.ndarray]] = {name: [] for name in ("row", *names, *tables)}
        for record in records:
            for name, values in parts.items():
                values.append(record[name])
        order = np.argsort(np.concatenate(parts.pop("row")))
        joined = {name: np.concatenate(parts.pop(name)) for name in tables}
        products = {name: np.concatenate(values)[order] for name, values in parts.items()}
        return products | {name: rows[np.argsort(rows["x"], kind="stable")] for name, rows in joined.items()}
