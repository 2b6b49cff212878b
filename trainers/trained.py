"""A model of `heterps train` that scores columns in memory."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from numpy.typing import NDArray

import heterps

from .columns.later_files import check_accepted, check_cells
from .columns.unknown import has_rows
from .feeding.batches import join
from .folder import Folder
from .models import build_model
from .reading.cells import Cells
from .reading.errors import DataError
from .reading.formats import column_name
from .reading.in_memory import MemoryReader, for_a_program
from .reading.samples import FeatureMajor
from .scoring import OUTPUT, finite_probabilities

# These are the batches of `heterps predict`, so that the layers round as they do there.
_BATCH_ROWS = 4096
# The last rows are checked too, since a table may have been joined from two sources.
_LAST_ROWS = 200
_ACCEPTING = ", or name it in load's accept_changed"


def load(
    path: str | os.PathLike[str] | heterps.StorePath,
    *,
    device: torch.device | str | None = None,
    storage: heterps.Storage | None = None,
    accept_changed: Collection[str] | bool = (),
) -> "TrainedModel":
    """Loads the best epoch of a run of `heterps train`. In a job, it needs no other rank.

    Args:
        path: The run's `--out`, as a path or a URL.
        device: By default the current GPU, or the CPU if there is none.
        storage: The budgets of its tables. By default all rows are on the device.
        accept_changed: Columns that are read even if their ids have changed their form. True is
            all, which spares each call about a millisecond a column.

    Example:
        >>> with heterps_trainers.load("model") as model:
        ...     model.predict({"user": "ann", "item": [11, 13]})["probability"]
    """
    return TrainedModel(path, device=device, storage=storage, accept_changed=accept_changed)


class TrainedModel:
    """What `load` returns, for the same arguments. Any thread may call it.

    Attributes:
        columns: The names of those that it reads.
        module: The torch module, in `eval()`. From what `encode` returns, it gives `[rows]` logits.

    Example:
        >>> frozen = heterps.for_inference(model.module)
        >>> logits = frozen(*model.encode({"user": "ann", "item": [11, 13]}))
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | heterps.StorePath,
        *,
        device: torch.device | str | None = None,
        storage: heterps.Storage | None = None,
        accept_changed: Collection[str] | bool = (),
    ) -> None:
        record = Folder(heterps.as_path(path)).model("heterps_trainers.load")
        if isinstance(accept_changed, bool):
            accept_changed = record.schema.inputs * accept_changed
        names = [accept_changed] if isinstance(accept_changed, str) else accept_changed
        accepted = {*map(column_name, names)}
        check_accepted(record.schema, accepted, "accept_changed")
        schema = record.schema.accepting(accepted)
        self.columns, self._reader = schema.inputs, MemoryReader(schema)
        self._checked = [name for name in schema.inputs if name not in accepted]
        # torch's `new_group` would need the other ranks. A group of one needs no backend.
        alone = dist.ProcessGroup(dist.HashStore(), 0, 1)  # type: ignore[attr-defined]
        with ExitStack() as stack:
            communicator = stack.enter_context(heterps.Communicator(alone, device=device, rings=0))
            self.module = build_model(schema, record.config, communicator, storage=storage)
            stack.enter_context(closing(self.module.embeddings.comm))
            heterps.load(path, self.module)
            self.module.eval()
            self._stack = stack.pop_all()

    def predict(self, columns: Any) -> dict[str, NDArray[np.float32]]:
        """Gives what `heterps predict` gives for the same rows.

        Args:
            columns: A DataFrame, an Arrow table, or a mapping from names to lists, arrays, tensors,
                Series or single values. A column of one row is repeated against the others. Those
                that the model does not read are passed over.

        Returns:
            `{"probability": float32 [rows]}`.

        Raises:
            ValueError: A column is missing, cannot be read, or has changed its form. The message
                counts rows from 0.

        Example:
            >>> model.predict({"user": "ann", "item": [11, 13], "tags": [["a", "b"], []]})
        """
        module, results = self.module, [np.empty(0, np.float32)]
        with torch.no_grad(), torch.autocast(module.device.type, enabled=False):
            for part in self._parts(columns):
                batch = join([part], module.schema, module.device)
                results.append(finite_probabilities(module(batch.features, batch.numbers)))
        return {OUTPUT: np.concatenate(results)}

    def encode(self, columns: Any) -> tuple[heterps.SparseBatch, torch.Tensor]:
        """Turns what `predict` takes, with at least one row, into the arguments of `module`.

        Returns:
            The keys, and float32 `[rows, numbers]` with NaN for a missing one, on the device.

        Example:
            >>> features, numbers = model.encode({"user": "ann", "item": [11, 13]})
        """
        if not (parts := [*self._parts(columns)]):
            raise ValueError("the columns have no rows; give at least one")
        batch = join(parts, self.module.schema, self.module.device)
        # The batch's tensors are views of one, in several dtypes, which torch cannot save.
        keys, lengths = batch.features.values().clone(), batch.features.lengths().clone()
        weights = batch.features.weights_or_none()
        weights = None if weights is None else weights.clone()
        return heterps.SparseBatch(
            batch.features.keys(), keys, lengths, weights
        ), batch.numbers.clone()

    def _parts(self, columns: Any) -> Iterator[FeatureMajor]:
        reader = self._reader
        given = reader.choose(_named_columns(columns))
        try:
            repeated = reader.with_slots(reader.cells(given.repeated, range(1)))
            for start in range(0, given.rows, _BATCH_ROWS):
                stop = min(start + _BATCH_ROWS, given.rows)
                whole = reader.with_slots(reader.cells(given.whole, range(start, stop)))
                samples = reader.encode(whole, repeated)
                if start == 0:
                    self._check([whole, repeated])
                if stop == given.rows >= 2 * _LAST_ROWS:
                    self._check([whole], max(len(whole) - _LAST_ROWS, 0))
                yield samples
        except DataError as error:
            raise ValueError(for_a_program(error, _ACCEPTING)) from None

    def _check(self, parts: list[Cells], start: int = 0) -> None:
        if self._checked:
            known = partial(has_rows, self.module)
            check_cells(parts, self._reader.schema, known, self._checked, start)

    def close(self) -> None:
        """Frees the tables. A `with` block calls it."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _named_columns(columns: Any) -> Iterable[tuple[Any, Any]]:
    if hasattr(columns, "items"):  # A DataFrame has it too.
        return [*columns.items()]
    if not hasattr(columns, "__arrow_c_stream__"):
        raise TypeError(
            f"columns is a {type(columns).__name__}; pass a DataFrame, an Arrow table, or a "
            "mapping from each column's name to its values"
        )
    table = pa.table(columns)
    return zip(table.column_names, table.columns, strict=True)
