"""What a stand-in must know of the table module that it replaces."""

import dataclasses
from typing import NamedTuple, NoReturn

import torch

from heterps.engine.front import engine_of
from heterps.errors import StateError
from heterps.nn.modules import EmbeddingBagCollection, TableModule
from heterps.table.config import TableConfig


class Description(NamedTuple):
    configs: list[TableConfig]
    """With the module's own features and pooling. The rest of a shared table's is its owner's."""
    pooled: bool
    output_dtype: torch.dtype
    dims: dict[str, int]
    """Each feature's columns in the output, in configuration order."""


def describe(module: TableModule) -> Description:
    shards, pooled = engine_of(module.comm).shards, isinstance(module, EmbeddingBagCollection)
    configs = [
        dataclasses.replace(
            shards[own.name].table.config, features=own.features, pooling=own.pooling
        )
        for own in module._configs  # noqa: SLF001  A member with no underscore would be public.
    ]
    dims = dict(module._lookup.dims)  # noqa: SLF001
    return Description(configs, pooled, module.output_dtype, dims)


class NoComm:
    """A stand-in's `comm`."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise StateError(
            "a copy of the model has no comm; let forward return the queries, and call sample, "
            "top_k or find on the live table, or on the server's through Client"
        )

    find = pull_sparse = size = keys = sample = top_k = _refuse
