"""Gathers the samples of a run: for training, for early stopping and for the final test."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from .cells import Cells, DataError, quote_names
from .clicklog import ClickLog
from .delimited import Block, read_delimited
from .encode import encode
from .schema import Hints, Schema, infer_schema
from .share import ALONE, Place, Share

SAMPLE_ROWS = 100_000
HELD_OUT_SHARE = 0.1
# A tenth of fewer rows than this would stop the training at random.
MIN_ROWS_TO_HOLD_OUT = 1000
# Where a shell puts the pipe of <(command). A launcher does not pass it on to the ranks.
_DESCRIPTOR_FOLDERS = (Path("/dev/fd"), Path("/proc/self/fd"))


@dataclass(frozen=True)
class Dataset:
    """One rank's share of logs with the same features, read by the same schema.

    Attributes:
        unused: The columns of the training files that the schema leaves out.
    """

    schema: Schema
    train: Share
    valid: Share | None = None
    test: Share | None = None
    unused: tuple[str, ...] = field(default=(), kw_only=True)

    def with_validation(self, seed: int) -> Self:
        """Holds out a seeded share of the training samples, if needed and if there are enough."""
        if self.valid is not None or self.train.total < MIN_ROWS_TO_HOLD_OUT:
            return self
        order = np.random.default_rng(seed).permutation(self.train.total)
        held, kept = np.split(order, [round(HELD_OUT_SHARE * len(order))])
        return replace(self, train=self.train.select(kept), valid=self.train.select(held))


def read_dataset(
    train: Sequence[Path],
    valid: Path | None = None,
    test: Path | None = None,
    hints: Hints | Schema | None = None,
    *,
    place: Place = ALONE,
    on_block: Callable[[int], None] = lambda checksum: None,
) -> Dataset:
    """Reads one rank's rows of the files, by a schema inferred from the first training rows.

    If `hints` is a whole schema, nothing is inferred.

    Rows are numbered through all training files, and anew in each of the other two. `on_block` is
    called after each block of rows, with a checksum of all of them, this rank's or not.
    """
    if not train:
        raise ValueError("there is no training file; give at least one")
    # A mistyped path is reported now, not after the training files have been read.
    for path in filter(None, [*train, valid, test]):
        _check_path(path, place)

    def collect(source: Iterator[Block]) -> Share:
        logs, total = [], 0
        for block in source:
            rows = place.rows(total, total + len(block)) - total
            logs.append(encode(block.parse(rows), schema))
            total += len(block)
            on_block(block.checksum())
        return Share(ClickLog.concatenate(logs), place.rows(0, total), total)

    is_known = isinstance(hints, Schema)
    sample, blocks = _take_sample(_training_blocks(train), 1 if is_known else SAMPLE_ROWS)
    schema = hints if isinstance(hints, Schema) else infer_schema(sample, hints or Hints())
    return Dataset(
        schema,
        train=collect(blocks),
        valid=collect(read_delimited(valid)) if valid else None,
        test=collect(read_delimited(test)) if test else None,
        unused=tuple(sorted(sample[0].columns.keys() - schema.columns)),
    )


def _check_path(path: Path, place: Place) -> None:
    if path.is_dir():
        raise DataError(path, None, "this is a folder; name the files in it")
    is_stream = path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file())
    if is_stream and place.world_size > 1:
        problem = "several ranks cannot read one pipe or stream; save it to a file, or use one rank"
        raise DataError(path, None, problem)
    if not path.exists():
        raise DataError(path, None, "there is no such file")


def _take_sample(blocks: Iterator[Block], wanted: int) -> tuple[list[Cells], Iterator[Block]]:
    """Returns the first rows, whichever rank holds them, and all the blocks again."""
    taken, sample = [], []
    while wanted and (block := next(blocks, None)) is not None:
        taken.append(block)
        sample.append(block.parse(np.arange(min(wanted, len(block)))))
        wanted -= len(sample[-1])
    return sample, chain(taken, blocks)


def _training_blocks(paths: Sequence[Path]) -> Iterator[Block]:
    expected: set[str] = set()
    for block in chain.from_iterable(map(read_delimited, paths)):
        expected = expected or block.columns
        if unshared := sorted(expected ^ block.columns):
            problem = (
                f"only one of this file and {paths[0]} has {quote_names(unshared)}; "
                "training files must have the same columns"
            )
            raise DataError(block.path, None, problem)
        yield block
