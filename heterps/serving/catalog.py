"""A checkpoint's tables as the server holds them, and as the protocol describes them."""

import dataclasses
from collections.abc import Collection

import torch
import xxhash

from heterps.checkpoint.files import unknown
from heterps.checkpoint.manifest import NAME, Manifest, SavedTable
from heterps.checkpoint.options import described
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tools.columns import rule_of, width_of
from heterps.errors import CheckpointError, ServerError
from heterps.serving.protocol import TOP_K, TensorSpec
from heterps.table import rules
from heterps.table.config import (
    CVM_COLUMNS,
    SPECIAL_KEYS,
    ReadOnlyConfig,
    TableConfig,
    counts_clicks,
    vector_width,
)
from heterps.table.quantize import RowDtype


def version_of(manifest: Manifest) -> str:
    return f"{manifest.number}-{manifest.id[:8]}"


def _config(saved: SavedTable, writable: bool, dtype: RowDtype | None) -> TableConfig:
    """A server that only reads keeps vectors alone, unless pooling needs show and click."""
    options, rule = described(saved.options), rule_of(saved)
    if writable:
        options |= {} if rule is None else {"rule": rule}
        return TableConfig(saved.name, saved.dim, dtype=getattr(torch, saved.dtype), **options)
    options = {name: options[name] for name in ("pooling", *SPECIAL_KEYS) if name in options}
    options["row_dtype"] = dtype or getattr(torch, saved.dtype)
    if options.get("pooling") == "cvm" and isinstance(rule, rules.Ctr):
        return ReadOnlyConfig(
            saved.name, saved.dim, rule=rules.Ctr(optimizer=rule.optimizer), **options
        )
    return ReadOnlyConfig(saved.name, width_of(saved), rule=rules.SGD(), **options)


class Catalog:
    """Each table is a model of its name, and has one that searches it. One more is over all."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        all_tables_model: str,
        writable: bool,
        dtype: RowDtype | None = None,
    ) -> None:
        """With no `dtype`, each table has the one that it was saved with."""
        self.all_tables_model, self._writable = all_tables_model, writable
        self.tables: dict[str, TableConfig] = {}
        for saved in checkpoint.manifest.tables:
            try:
                self.tables[saved.name] = _config(saved, writable, dtype)
            except (ValueError, TypeError, LookupError, OverflowError) as error:
                problem = f"has a bad table {saved.name!r}: {error}"
                raise unknown(checkpoint.path / NAME, problem) from None
        if not self.tables:
            raise CheckpointError(f"{checkpoint.path} has no table; use another checkpoint")
        if all_tables_model in self.tables:
            raise CheckpointError(
                f"{checkpoint.path} has a table named {all_tables_model!r}, like the model over "
                "all tables; give that another name with --all-tables-model"
            )
        self.widths = {name: vector_width(config) for name, config in self.tables.items()}
        self.layout = xxhash.xxh3_64_hexdigest(repr(self.widths).encode())
        """It changes with the names, order or widths of the tables."""

    def as_held(self, checkpoint: Checkpoint) -> Checkpoint:
        """To a load, a table with no rule is one of vectors alone."""
        whole = {
            name for name, config in self.tables.items() if self._writable or counts_clicks(config)
        }
        tables = [
            saved
            if saved.name in whole
            else dataclasses.replace(saved, rule=None, dim=width_of(saved))
            for saved in checkpoint.manifest.tables
        ]
        return Checkpoint(checkpoint.path, dataclasses.replace(checkpoint.manifest, tables=tables))

    def table(self, model: str) -> TableConfig:
        if model not in self.tables:
            raise ServerError(404, f"there is no table {model!r:.80}; GET /v2 lists them")
        return self.tables[model]

    def width(self, model: str) -> int:
        """The length of a table's vectors."""
        return self.widths[self.table(model).name]

    def searched_by(self, model: str, inputs: Collection[str] = ()) -> str | None:
        """The table, if `model` is its search. Where a model of rows has that name too, only a
        request with QUERIES among its `inputs` is a search.
        """
        if not model.endswith(TOP_K):
            return None
        if (model in self.tables or model == self.all_tables_model) and "QUERIES" not in inputs:
            return None
        return self.table(model.removesuffix(TOP_K)).name

    def pooled_width(self, table: str) -> int:
        return self.widths[table] + CVM_COLUMNS * (self.tables[table].pooling == "cvm")

    def require_tables_of(self, served: "Catalog") -> None:
        """Raises unless each request that fits `served` gets a reply of the same shape here."""
        for name, width in served.widths.items():
            if name not in self.widths:
                problem = f"it has no table {name!r}"
            elif self.widths[name] != width:
                problem = f"its table {name!r} has vectors of {self.widths[name]}, not {width}"
            elif self.pooled_width(name) != served.pooled_width(name):
                problem = f"its table {name!r} pools to another length"
            else:
                continue
            raise CheckpointError(
                f"{problem}, so the clients of the served model would fail; to serve it, restart "
                "the server with it as CKPT"
            )

    def signature(self, model: str) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """Its inputs and outputs. The protocol has no way to say that one may have any shape."""
        if (table := self.searched_by(model)) is not None:
            inputs = [
                TensorSpec("QUERIES", "FP32", (-1, self.width(table))),
                TensorSpec("K", "INT64", (1,)),
                TensorSpec("EXCLUDE", "INT64", (-1,), optional=True),
                TensorSpec("EXCLUDE_LENGTHS", "INT64", (-1,), optional=True),
            ]
            best = TensorSpec("SCORES", "FP32", (-1, -1)), TensorSpec("KEYS", "INT64", (-1, -1))
            return inputs, [*best, TensorSpec("COUNTS", "INT64", (-1,))]
        if model == self.all_tables_model:
            counts = TensorSpec("NUMKEYS", "INT32", (1, len(self.tables)))
            inputs = [TensorSpec("KEYS", "INT64", (1, -1)), counts]
            return inputs, [TensorSpec("OUTPUT0", "FP32", (-1,))]
        inputs = [
            TensorSpec("KEYS", "INT64", (-1,)),
            TensorSpec("LENGTHS", "INT64", (-1,), optional=True),
            TensorSpec("WEIGHTS", "FP32", (-1,), optional=True),
        ]
        values = TensorSpec("VALUES", "FP32", (-1, self.width(model)))
        return inputs, [values, TensorSpec("FOUND", "BOOL", (-1,))]
