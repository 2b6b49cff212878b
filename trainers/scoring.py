"""Scores a server's requests: the layers are here, and the rows are the server's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import heterps

from .columns.later_files import check_cells
from .columns.screen import Screen
from .feeding.batches import join
from .metrics import probabilities
from .models import build_dense
from .reading.cells import Cells
from .reading.errors import DataError
from .reading.in_memory import MemoryReader, for_a_program
from .reading.samples import FeatureMajor
from .reading.schema import Feature
from .record import Record

OUTPUT = "probability"

# Before lists are parted, their marks are counted. An id has two in "[1, 2]", and may have more.
_MARKS_PER_KEY = 4


def finite_probabilities(logits: Tensor) -> NDArray[np.float32]:
    """Returns those that `heterps predict` writes."""
    if not np.isfinite(values := logits.cpu().numpy()).all():
        raise heterps.Error("the model's output is not finite; train it again with lower rates")
    return probabilities(values).astype(np.float32)


class Request(NamedTuple):
    """One that has been read, with the columns whose form has yet to be compared with training."""

    samples: FeatureMajor
    doubted: list[Cells]


def _require_few(most: int, what: str, count: int) -> None:
    if count > most:
        raise heterps.ServerError(
            413,
            f"the request has {count:,} {what}, and the limit is {most:,}; split the request, or "
            "raise --max-keys",
        )


def _input(feature: Feature) -> tuple[str, str, tuple[int, ...]]:
    """It does not depend on the column's form, which a later version of the model may change."""
    if feature.is_number:
        return feature.column, "FP32", (-1, feature.width) if feature.width > 1 else (-1,)
    return feature.column, "BYTES" if feature.has_ids else "INT64", (-1,)


class RequestScorer:
    """One version of a model. `bags` gives the lookup of some tables, as one tensor.

    Attributes:
        inputs: Each column's name, with a datatype and a shape that hold any of its values.
        row_bytes: The most that a row takes in any tensor.
    """

    def __init__(
        self,
        record: Record,
        dense: Mapping[str, Tensor],
        device: torch.device,
        bags: Callable[[Sequence[heterps.TableConfig]], Callable[[Any], Tensor]],
    ) -> None:
        self._schema = schema = record.schema
        self._model, self._device = build_dense(schema, record.config, dense, device), device
        self._bags, self._look_up = bags, bags(self._model.tables)
        self._reader = MemoryReader(schema)
        self._screens = {
            feature.column: (place, Screen(feature, schema.forms[feature.column]))
            for place, feature in enumerate(schema.features)
            if feature.has_ids and feature.column in schema.forms
        }
        self.inputs = [_input(feature) for feature in self._reader.features.values()]
        # A row with CVM has three more numbers, and DLRM multiplies each pair in both orders.
        widths = (2 * size for weights in dense.values() for size in weights.shape)
        self.row_bytes = 4 * max(sum(table.dim + 3 for table in self._model.tables), *widths)

    def read(self, inputs: Mapping[str, NDArray[Any]], most_keys: int) -> Request:
        """Reads no table. Raises ServerError, with status 413 before it has made many more keys."""
        reader, features = self._reader, len(self._schema.features)
        require_few = partial(_require_few, most_keys)
        try:
            given = reader.choose(inputs.items())
            require_few("bags, one for each row and feature", given.rows * features)
            arrays: Any = (given.whole | given.repeated).values()
            require_few("elements", sum(array.size for array in arrays))
            parts = (
                reader.cells(given.whole, range(given.rows)),
                reader.cells(given.repeated, range(1)),
            )
            marks = sum(reader.count_marks(cells, most_keys // features) for cells in parts)
            if marks > _MARKS_PER_KEY * most_keys:
                require_few("separators in its lists", marks)
            whole, repeated = map(reader.with_slots, parts)
            what = "keys, once its lists are parted and its single rows repeated"
            samples = reader.encode(whole, repeated, partial(require_few, what))
        except ValueError as error:
            raise heterps.ServerError(400, for_a_program(error)) from None
        return Request(samples, [*self._doubted((whole, repeated), samples)] if given.rows else [])

    def _doubted(self, parts: Sequence[Cells], samples: FeatureMajor) -> Iterator[Cells]:
        for cells in parts:
            for name, column in cells.columns.items():
                if name in self._screens:
                    place, screen = self._screens[name]
                    if screen.doubts(cells, samples.keys[place]):
                        yield replace(cells, columns={name: column})

    def score(self, requests: Sequence[Request]) -> list[dict[str, NDArray[np.float32]]]:
        """Scores them as one batch. Raises ServerError if a column has changed its form."""
        with torch.no_grad():
            for request in requests:
                if request.doubted:
                    try:
                        check_cells(request.doubted, self._schema, self._has_rows, [*self._screens])
                    except DataError as error:
                        raise heterps.ServerError(400, for_a_program(error)) from None
            batch = join([request.samples for request in requests], self._schema, self._device)
            scores = np.empty(0, np.float32)
            if batch.total:
                pooled = self._look_up(batch.features)
                scores = finite_probabilities(self._model.dense_forward(pooled, batch.numbers))
        ends = accumulate((len(request.samples.numbers) for request in requests), initial=0)
        return [{OUTPUT: scores[start:stop]} for start, stop in pairwise(ends)]

    def _has_rows(self, column: str, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """A key with no row reads as zeros."""
        place = self._screens[column][0]
        look_up = self._bags([self._model.tables[place]])
        lengths = torch.ones(len(keys), dtype=torch.int32)
        batch = heterps.SparseBatch([self._schema.names[place]], torch.from_numpy(keys), lengths)
        found: NDArray[np.bool_] = look_up(batch).any(1).cpu().numpy()
        return found
