"""Gathers the logs of a run: for training, for early stopping and for the final test."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ..columns.forms import form_notes, with_forms
from ..columns.infer import infer_schema
from ..columns.later_files import check_accepted
from ..paths import AnyPath
from ..reading.blocks import FileSequence
from ..reading.files import File, open_files
from ..reading.finding import find_paths
from ..reading.formats import Options
from ..reading.hints import Hints
from ..reading.partitions import varying_partitions
from ..reading.schema import Schema
from .checksum import RunningChecksum
from .holdout import MIN_ROWS_TO_HOLD_OUT, Holdout
from .log import Log, prescan
from .parts import ALONE, Place, Source

# The training rows that are read in full before the first step, and that `Log.checksum` covers.
CHECKED_ROWS = 2**18


@dataclass(frozen=True)
class Inputs:
    """What the user says about the data. A path may be a file, a folder or a pattern."""

    train: Sequence[AnyPath]
    valid: Sequence[AnyPath] = ()
    test: Sequence[AnyPath] = ()
    hints: Hints = field(default_factory=Hints)
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Dataset:
    """One rank's view of logs that are read by the same schema.

    Attributes:
        holdout: The rows of `train` that are `valid`, and are not trained on.
        tail: The checksum of the training rows past `CHECKED_ROWS`, if asked for and there are any.
        files: The training files.
        series: The training, validation and test files, unless the rows were generated.
        format: That of the first training file.
        unused: The columns of the training files that the schema leaves out.
        notes: What the user should know of how the files were read.
    """

    schema: Schema
    train: Log
    valid: Log | None = None
    test: Log | None = None
    holdout: Holdout | None = None
    tail: RunningChecksum | None = None
    files: Sequence[File] = ()
    series: Sequence[FileSequence] = ()
    format: str = "generated"
    unused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def held_out(self) -> NDArray[np.int64]:
        """The numbers of the rows that are held out."""
        return np.empty(0, np.int64) if self.holdout is None else self.holdout.rows

    @property
    def samples(self) -> int:
        """The number that an epoch trains on."""
        return self.train.total - len(self.held_out)

    @property
    def given(self) -> dict[str, Log]:
        """The logs that are not made from another, by their use."""
        valid = None if len(self.held_out) else self.valid
        logs = {"training": self.train, "validation": valid, "test": self.test}
        return {name: log for name, log in logs.items() if log is not None}


def read_dataset(
    inputs: Inputs,
    stack: ExitStack,
    *,
    schema: Schema | None = None,
    seed: int,
    most_kept: int,
    place: Place = ALONE,
    on_block: Callable[[int], None] = lambda checksum: None,
    sums_tail: bool = False,
) -> Dataset:
    """Prescans the files. Without a `schema`, one is inferred from the first training rows.

    The dataset can be read until `stack` is closed.
    """
    if not inputs.train:
        raise ValueError("there is no training file; give at least one")
    # A mistyped path is reported now, not after the training files have been read.
    paths = [
        find_paths(given, allow_pipes=place.world_size == 1)
        for given in (inputs.train, inputs.valid, inputs.test)
    ]
    files, *others = (open_files(given, stack) for given in paths)
    options = (schema or inputs.hints.schema or inputs.hints).reader_options(inputs.options)
    partitions, left_out = varying_partitions(paths[0])
    series = FileSequence(files, replace(options, partitions=partitions))
    if schema is None:
        schema = infer_schema(series, inputs.hints, inputs.options.columns)
    else:
        schema = with_forms(schema, series, inputs.hints.accepted)
    check_accepted(schema, inputs.hints.accepted)

    train = prescan(Source(series, schema, place), most_kept, CHECKED_ROWS, on_block)
    all_series = [
        series,
        *(FileSequence(log_files, schema.reader_options(inputs.options)) for log_files in others),
    ]
    valid, test = (
        prescan(Source(log, schema, place), most_kept, on_block=on_block) if log.files else None
        for log in all_series[1:]
    )
    tail = holdout = None
    if sums_tail and train.total > CHECKED_ROWS:
        tail = RunningChecksum(train, CHECKED_ROWS)
        train = replace(train, parts=tail.read_through)
    if valid is None and train.total >= MIN_ROWS_TO_HOLD_OUT:
        holdout = Holdout(train, seed)
        valid = Log(holdout.parts, len(holdout.rows))
        train = replace(train, parts=holdout.read_through)
    named = {name for _, reader in series.readers() for name in reader.names or ()}
    notes = [note for log in all_series for note in log.notes] + form_notes(schema)
    if train.total > most_kept and train.looks_sorted:
        notes.append(
            f"The training rows look sorted by label, and only {most_kept:,} are shuffled at a "
            "time, so the model will lean to the last; shuffle the files, or raise --shuffle-rows."
        )
    return Dataset(
        schema,
        train,
        valid,
        test,
        holdout,
        tail,
        files,
        all_series,
        format=series.first()[1].format.value,
        unused=tuple(sorted((train.columns | named | left_out) - {schema.label, *schema.inputs})),
        notes=tuple(dict.fromkeys(notes)),
    )
