"""A rank's share of a log's rows, parsed on several threads. Nothing here talks to another rank."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..reading.blocks import FileSequence
from ..reading.cells import Block, Cells
from ..reading.encode import encode
from ..reading.errors import DataError, quote_names
from ..reading.samples import Samples
from ..reading.schema import Schema
from ..threads import count_threads, in_order

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """A rank among `world_size`. It holds row n, counted from 0, if n % world_size == rank."""

    rank: int = 0
    world_size: int = 1
    ranks_on_node: int = 1

    def among(self, first: int) -> slice:
        """Returns which are this rank's, of rows that are numbered from `first` on."""
        return slice((self.rank - first) % self.world_size, None, self.world_size)


ALONE = Place()


class Part(NamedTuple):
    """This rank's samples among some rows of a log.

    Attributes:
        numbers: Each sample's row in the log, ascending.
        stop: All of the log's rows before this one are in this part or an earlier, on some rank.
    """

    samples: Samples
    numbers: NDArray[np.int64]
    stop: int


class Parsed(NamedTuple):
    """A block's part, and what else its parsing has found.

    Attributes:
        negatives: As in `Encoded`.
        columns: Those that this rank's rows have.
    """

    block: Block
    part: Part
    negatives: dict[int, DataError]
    columns: set[str]


@dataclass(frozen=True)
class Source:
    """Files, and how one rank makes samples of them. Labels or features may be left unread."""

    series: FileSequence
    schema: Schema
    place: Place = ALONE
    labelled: bool = True
    has_features: bool = True

    def parts(self, start: int = 0) -> Generator[Part]:
        """Yields those that hold the rows from `start` on."""
        return self.read(lambda parsed: parsed.part, start)

    def read(self, finish: Callable[[Parsed], T], start: int = 0) -> Generator[T]:
        """As `parts`, but with `finish` applied to each block on the thread that parsed it."""
        schema = self.schema if self.has_features else replace(self.schema, features=())

        def work(item: tuple[int, Block, bool]) -> T:
            first, block, starts_file = item
            rows, stop = self.place.among(first), first + len(block)
            cells = block.parse(rows)
            if starts_file:
                _check_slots(block, cells, self.schema)
            samples, negatives = encode(cells, schema, labelled=self.labelled)
            part = Part(samples, np.arange(first, stop)[rows].copy(), stop)
            return finish(Parsed(block, part, negatives, {*cells.columns, *cells.skipped}))

        threads = count_threads(self.place.ranks_on_node)
        return in_order(work, self._blocks(start, schema), threads=threads, ahead=threads + 1)

    def _blocks(self, start: int, read: Schema) -> Generator[tuple[int, Block, bool]]:
        label, first, path = [self.schema.label] * self.labelled, 0, None
        needed, wanted = [*label, *self.schema.inputs], [*label, *read.inputs]
        with closing(self.series.blocks(needed, wanted)) as blocks:
            for block in blocks:
                if first + len(block) > start:
                    yield first, block, block.path != path
                first, path = first + len(block), block.path


def _check_slots(block: Block, own: Cells, schema: Schema) -> None:
    """Raises if a file that names its slots on each line starts with none that the model knows."""
    if not own.columns.keys().isdisjoint(schema.inputs):
        return
    found = block.parse(slice(None)).columns.keys() - {schema.label}  # Another rank's rows count.
    if found and found.isdisjoint(schema.inputs):
        problem = (
            f"its rows have {quote_names(sorted(found))}, and none of the model's "
            f"{quote_names(schema.inputs)}; give a file like those that it was trained on"
        )
        raise DataError(block.path, None, problem)
