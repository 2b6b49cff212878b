"""Gathers the samples of a run: for training, for early stopping and for the final test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np

from .cells import Cells, DataError, quote_names
from .clicklog import ClickLog
from .delimited import read_delimited
from .encode import encode
from .schema import SAMPLE_ROWS, Hints, Schema, infer_schema

HELD_OUT_SHARE = 0.1
# A tenth of fewer rows than this would stop the training at random.
MIN_ROWS_TO_HOLD_OUT = 1000


@dataclass(frozen=True)
class Dataset:
    """Logs with the same features, read by the same schema."""

    schema: Schema
    train: ClickLog
    valid: ClickLog | None = None
    test: ClickLog | None = None

    def with_validation(self, seed: int) -> Self:
        """Holds out a seeded share of the training samples, if needed and if there are enough."""
        if self.valid is not None or len(self.train) < MIN_ROWS_TO_HOLD_OUT:
            return self
        order = np.random.default_rng(seed).permutation(len(self.train))
        held, kept = np.split(order, [round(HELD_OUT_SHARE * len(order))])
        return replace(self, train=self.train.select(kept), valid=self.train.select(held))


def read_dataset(
    train: Sequence[Path],
    valid: Path | None = None,
    test: Path | None = None,
    hints: Hints | None = None,
) -> Dataset:
    """Reads the files, by a schema inferred from the first training rows."""
    if not train:
        raise ValueError("there is no training file; give at least one")
    # A mistyped path is reported now, not after the training files have been read.
    for path in filter(None, [*train, valid, test]):
        if path.is_dir():
            raise DataError(path, None, "this is a folder; name the files in it")
        if not path.exists():
            raise DataError(path, None, "there is no such file")

    blocks = _training_blocks(train)
    sample: list[Cells] = []
    for cells in blocks:
        sample.append(cells)
        if sum(map(len, sample)) >= SAMPLE_ROWS:
            break
    schema = infer_schema(sample, hints or Hints())

    def collect(source: Iterator[Cells]) -> ClickLog:
        return ClickLog.concatenate([encode(cells, schema) for cells in source])

    return Dataset(
        schema,
        train=collect(chain(sample, blocks)),
        valid=collect(read_delimited(valid)) if valid else None,
        test=collect(read_delimited(test)) if test else None,
    )


def _training_blocks(paths: Sequence[Path]) -> Iterator[Cells]:
    expected: set[str] = set()
    for cells in chain.from_iterable(map(read_delimited, paths)):
        expected = expected or set(cells.columns)
        if unshared := sorted(expected ^ set(cells.columns)):
            problem = (
                f"only one of this file and {paths[0]} has {quote_names(unshared)}; "
                "training files must have the same columns"
            )
            raise DataError(cells.path, None, problem)
        yield cells
