"""Applies a saved model to new files."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import heterps

from .budgets import NO_BUDGETS, Budgets
from .feeding.parts import Source
from .folder import Folder
from .loop import apply
from .metrics import probabilities
from .models import build_model
from .reading.blocks import FileSequence
from .reading.files import find_paths, open_files
from .reading.formats import Options


def predict(
    checkpoint: Path,
    paths: Sequence[Path],
    options: Options,
    write: Callable[[NDArray[np.float32]], None],
    communicator: heterps.Communicator,
    budgets: Budgets = NO_BUDGETS,
) -> list[str]:
    """Calls `write` with the probabilities of all rows, in order. Labels are not read.

    Returns what the user should know of how the files were read.
    """
    record = Folder(checkpoint).model("heterps predict")
    schema = record.schema
    options = replace(schema.reader_options(options), for_prediction=True)
    with ExitStack() as stack:
        series = FileSequence(open_files(find_paths(paths), stack), options)
        series.check(schema.inputs)  # Before a large model is loaded.
        with budgets.explaining():
            with budgets.opening():
                model = build_model(schema, record.config, communicator, budgets)
            stack.enter_context(closing(model.embeddings.comm))
            heterps.load(checkpoint, model)
            source = Source(series, schema, labelled=False)
            for _, logits in stack.enter_context(closing(apply(model, source.parts))):
                write(probabilities(logits).astype(np.float32))
        return series.notes
