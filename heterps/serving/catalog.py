"""A checkpoint's tables as the server holds them, and as the protocol describes them."""

import ast
import dataclasses
from typing import Any

import torch
import xxhash

from heterps.checkpoint.files import damaged
from heterps.checkpoint.manifest import NAME, Manifest, SavedTable
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tools.columns import rule_of, width_of
from heterps.errors import CheckpointError, ServerError
from heterps.table import rules
from heterps.table.config import CVM_COLUMNS, POLICIES, TableConfig
from heterps.table.initializers import Constant, Initializer, Normal, Uniform

_INITIALIZERS = {kind.__name__: kind for kind in (Constant, Normal, Uniform)}


def version_of(manifest: Manifest) -> str:
    return f"{manifest.number}-{manifest.id[:8]}"


def _initializer(text: str) -> Initializer:
    """From its repr. NumPy's numbers show as calls, such as np.float32(0.5)."""
    match ast.parse(text, mode="eval").body:
        case ast.Call(ast.Name(name), [], keywords) if name in _INITIALIZERS:
            given = {str(its.arg): its.value for its in keywords}
            given |= {at: its.args[0] for at, its in given.items() if isinstance(its, ast.Call)}
            return _INITIALIZERS[name](**{at: ast.literal_eval(its) for at, its in given.items()})
    raise ValueError(f"{text!r:.40} is no initializer")


def _config(saved: SavedTable, writable: bool) -> TableConfig:
    """A server that only reads keeps vectors alone, unless pooling needs show and click."""
    names = ("pooling", "padding_key", *(("features", "init", *POLICIES) if writable else ()))
    options = {name: saved.options[name] for name in names if name in saved.options}
    options["dtype"] = getattr(torch, saved.dtype)
    if not writable and options.get("pooling") != "cvm":
        return TableConfig(saved.name, width_of(saved), rule=rules.SGD(), **options)
    if "init" in options:
        options["init"] = _initializer(options["init"])
    if (rule := rule_of(saved)) is not None:
        options["rule"] = rule if writable else rules.Ctr(optimizer=vars(rule)["optimizer"])
    return TableConfig(saved.name, saved.dim, **options)


class Catalog:
    """Each table is a model of its name, and one more model is over all of them."""

    def __init__(self, checkpoint: Checkpoint, joint_model: str, writable: bool) -> None:
        self.joint_model, self._writable = joint_model, writable
        self.tables: dict[str, TableConfig] = {}
        for saved in checkpoint.manifest.tables:
            try:
                self.tables[saved.name] = _config(saved, writable)
            except (ValueError, TypeError, LookupError, SyntaxError) as error:
                problem = f"has a bad table {saved.name!r}: {error}"
                raise damaged(checkpoint.path / NAME, problem) from None
        if not self.tables:
            raise CheckpointError(f"{checkpoint.path} has no table; use another checkpoint")
        if joint_model in self.tables:
            raise CheckpointError(
                f"{checkpoint.path} has a table named {joint_model!r}, like the model over all "
                "tables; give that another name with --all-tables-model"
            )
        self.widths = {name: config._width for name, config in self.tables.items()}
        self.layout = xxhash.xxh3_64_hexdigest(repr(self.widths).encode())
        """It changes with the names, order or widths of the tables."""

    def as_held(self, checkpoint: Checkpoint) -> Checkpoint:
        """To a load, a table with no rule is one of vectors alone."""
        whole = {name for name, its in self.tables.items() if self._writable or its._counts_clicks}
        tables = [
            its if its.name in whole else dataclasses.replace(its, rule=None, dim=width_of(its))
            for its in checkpoint.manifest.tables
        ]
        return Checkpoint(checkpoint.path, dataclasses.replace(checkpoint.manifest, tables=tables))

    def table(self, model: str) -> TableConfig:
        if model not in self.tables:
            raise ServerError(404, f"there is no table {model!r:.80}; GET /v2 lists them")
        return self.tables[model]

    def pooled_width(self, table: str) -> int:
        return self.widths[table] + CVM_COLUMNS * (self.tables[table].pooling == "cvm")

    def signature(self, model: str) -> dict[str, Any]:
        """The protocol has no way to say that an input is optional, or may have any shape."""
        if model == self.joint_model:
            inputs = [("KEYS", "INT64", [1, -1]), ("NUMKEYS", "INT32", [1, len(self.tables)])]
            outputs = [("OUTPUT0", "FP32", [-1])]
        else:
            width = self.table(model)._width
            inputs = [
                ("KEYS", "INT64", [-1]),
                ("LENGTHS", "INT64", [-1]),
                ("WEIGHTS", "FP32", [-1]),
            ]
            outputs = [("VALUES", "FP32", [-1, width]), ("FOUND", "BOOL", [-1])]
        return {
            side: [dict(zip(("name", "datatype", "shape"), its, strict=True)) for its in tensors]
            for side, tensors in (("inputs", inputs), ("outputs", outputs))
        }
