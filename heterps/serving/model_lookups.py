"""The lookups that a scored model makes: those of its modules, on the server's tables."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from heterps.engine.accumulator import GradientAccumulator
from heterps.engine.engine import Engine
from heterps.errors import BatchError
from heterps.nn.inputs import SparseBatch
from heterps.nn.lookup import ModuleLookup
from heterps.program.graph import TableRead
from heterps.serving.catalog import Catalog
from heterps.table.config import CVM_COLUMNS, TableConfig, counts_clicks


class _FeatureConfig(NamedTuple):
    """All that a lookup reads of a TableConfig."""

    name: str
    pooling: str
    features: list[str]


def described(read: TableRead, catalog: Catalog) -> str:
    """What `ModelLookups` and other ranks know it by. Raises ValueError unless the tables fit."""
    for feature in read.features:
        config, is_cvm = catalog.tables.get(feature.table), read.pooled and feature.pooling == "cvm"
        fits = config is not None and (counts_clicks(config) or not is_cvm)
        if not fits or catalog.widths[feature.table] + CVM_COLUMNS * is_cvm != feature.dim:
            raise ValueError(f"it reads table {feature.table!r:.40}, which is not served that way")
    return json.dumps([read.pooled, [(f.table, f.pooling, [f.name]) for f in read.features]])


def check_lengths(batch: Any) -> None:
    """A GPU would tell other ranks of bad ones only in a later call, which is another request's."""
    if isinstance(batch, SparseBatch):
        batch = {"": (batch.values(), batch.lengths())}
    assert isinstance(batch, Mapping)
    for keys, lengths, *_ in (given for given in batch.values() if not isinstance(given, Tensor)):
        wide = lengths.long()
        if ((wide < 0) | (wide > len(keys))).any() or wide.sum() != len(keys):
            raise BatchError("a batch's lengths were negative, or did not add up to its keys")


class ModelLookups:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._lookups = engine, dict[str, ModuleLookup]()

    @torch.inference_mode()
    def look_up(self, read: str, batch: Any) -> Tensor:
        """All ranks call it, and those other than 0 give no batch."""
        if (lookup := self._lookups.get(read)) is None:
            pooled, features = json.loads(read)
            configs = cast(list[TableConfig], [_FeatureConfig(*each) for each in features])
            lookup = ModuleLookup(GradientAccumulator(self._engine), configs, pooled, [])
            lookup.take_parameters({})
            self._lookups[read] = lookup
        if batch is None:
            batch = dict.fromkeys(lookup.dims, self._engine.backend.longs(0))
        return lookup(batch, lookup.pack, False, {}, torch.float32)[0]

    def finish(self) -> None:
        """Raises what the device has found in the lookups so far, before it can meet others."""
        self._engine.context.fault.check(wait=True)
