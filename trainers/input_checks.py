"""What is checked of a run's logs once all ranks have read them. The ranks call these together."""

from collections.abc import Collection
from functools import partial

import torch

import heterps

from .columns.compared import Known
from .columns.later_files import check_files, known_in_first_file
from .columns.unknown import has_rows
from .feeding.dataset import Dataset
from .lockstep import InputError, reading_together
from .models.base import ClickModel
from .reading.errors import DataError, quote, quote_names
from .reading.schema import Schema
from .resume_policy import Start
from .signal_handler import SignalHandler


def check_labels(dataset: Dataset, communicator: heterps.Communicator) -> None:
    """Raises if no row has a value of `--positive`, or if a log has both 0 and -1."""
    schema, positives = dataset.schema, torch.tensor([dataset.train.positives])
    if schema.positives and not communicator.all_reduce(positives):
        raise InputError(
            f"column {quote(schema.label)} is {quote_names(schema.positives)} on no training row; "
            "name the label's positive values as the log writes them"
        )
    # Each rank has checked its own rows.
    for log in dataset.given.values():
        own = torch.tensor([0 in log.negatives, -1 in log.negatives], dtype=torch.int64)
        if communicator.all_reduce(own).all():
            with reading_together(communicator):
                if -1 in log.negatives:
                    raise log.negatives[-1]


def check_forms(
    model: ClickModel,
    dataset: Dataset,
    start: Start,
    saved: Schema | None,
    accepted: Collection[str],
    signals: SignalHandler,
) -> None:
    """Compares the files with the model that the run starts from, or else with the first file.

    `saved` is that model's schema, before this run's first file has filled in any forms.
    """
    if not dataset.series:
        return
    train, valid, test = ([*series.one_by_one()] for series in dataset.series)
    known: Known = partial(has_rows, model)
    if start.run.progress.steps:  # The checksums show that its other files are as they were.
        files = test
    elif start.source is not None:
        files = train + valid + test
    elif files := train[1:] + valid + test:
        with reading_together(model.communicator):
            known = known_in_first_file(dataset.series[0], dataset.schema)
    try:
        check_files(files, saved or dataset.schema, known, accepted, signals.reading)
    except DataError as error:  # All ranks have found the same.
        raise InputError(str(error)) from None
