"""Applies a saved model to new files."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

import heterps

from .budgets import NO_BUDGETS, Budgets
from .columns.later_files import check_accepted, check_files
from .columns.unknown import UnknownIds, has_rows
from .feeding.parts import Part, Source
from .folder import Folder
from .loop import apply
from .metrics import probabilities
from .models import build_model
from .paths import AnyPath
from .reading.blocks import FileSequence
from .reading.files import open_files
from .reading.finding import find_paths
from .reading.formats import Options
from .report import describe_unknown


def predict(
    checkpoint: AnyPath,
    paths: Sequence[AnyPath],
    options: Options,
    write: Callable[[NDArray[np.float32]], None],
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
    accepted: Collection[str] = (),
) -> list[str]:
    """Calls `write` with the probabilities of all rows, in order. Labels are not read.

    The `accepted` columns are read even if their form has changed. Returns what the user should
    know of how the files were read.
    """
    record = Folder(checkpoint).model("heterps predict")
    check_accepted(record.schema, accepted)
    schema = record.schema.accepting(accepted)
    options = replace(schema.reader_options(options), for_prediction=True)
    with ExitStack() as stack:
        series = FileSequence(open_files(find_paths(paths), stack), options)
        series.check(schema.inputs)  # Before a large model is loaded.
        with budgets.explaining():
            with budgets.opening():
                model = build_model(schema, record.config, communicator, budgets)
            stack.enter_context(closing(model.embeddings.comm))
            heterps.load(checkpoint, model)
            check_files([*series.one_by_one()], schema, partial(has_rows, model), accepted)
            empty, unknown = _EmptyRows(Source(series, schema, labelled=False)), UnknownIds(model)
            for _, logits in stack.enter_context(closing(apply(model, empty.parts, unknown))):
                write(probabilities(logits).astype(np.float32))
            shares = unknown.shares()
        return (
            series.notes + empty.notes + [f"unknown ids: {describe_unknown(shares)}"] * bool(shares)
        )


class _EmptyRows:
    """Notes the first row with no value, which may be one that a spreadsheet has added."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.notes: list[str] = []

    def parts(self, start: int) -> Generator[Part]:
        """As the source's."""
        with closing(self._source.parts(start)) as parts:
            for part in parts:
                empty = part.numbers[np.diff(part.samples.starts) == 0]
                if len(empty) and not self.notes:
                    self.notes.append(
                        "Empty rows, with no value that the model reads, get a prediction like any "
                        f"other. The first is row {empty[0] + 1:,} of the output."
                    )
                yield part
