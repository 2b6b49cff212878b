"""The embedding modules."""

from typing import Any

import torch
from torch import Tensor

from heterps.backend import Device
from heterps.nn.base import TableModule
from heterps.nn.inputs import Packed
from heterps.nn.outputs import PooledOutput, UnpooledOutput
from heterps.table.checks import as_int64, integer_tensor
from heterps.table.config import TableConfig
from heterps.table.storage import Storage


class EmbeddingBagCollection(TableModule):
    """Looks up each feature's bags of keys, and pools each bag into one vector.

    A batch is a SparseBatch, anything shaped like TorchRec's KeyedJaggedTensor, or a mapping from
    each feature to [samples] keys, [samples, length] keys, (keys, lengths) or
    (keys, lengths, weights). Features that no table lists are passed over.

    `device=None` is the current GPU if there is one. With `share=other`, tables that have the
    names of `other`'s are the same tables. `heterps.Optimizer` updates the rows.
    `storage`, `group` and `compression` are as for HeterComm. On several ranks, all call forward
    together.

    To train tables with rules.Ctr, pass each sample's `click`, and its `show` unless that is 1.
    """

    _pooled = True

    @torch.compiler.disable
    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> PooledOutput:
        lookup = self._lookup
        values, _, _ = lookup(batch, self._pack, self.training, show, click)
        return PooledOutput(values, lookup.dims)


class EmbeddingCollection(TableModule):
    """As EmbeddingBagCollection, but with one vector for each key. Weights are not used."""

    _pooled = False

    @torch.compiler.disable
    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> UnpooledOutput:
        lookup = self._lookup
        rows, packed, bags = lookup(batch, self._pack, self.training, show, click)
        return UnpooledOutput(rows, lookup.dims, packed, bags, lookup.check_fault)


class Embedding(TableModule):
    """Replaces one torch.nn.Embedding: keys of any shape in, [..., dim] out.

    `table` takes TableConfig's other arguments, such as `rule`, `init` and `padding_key`.
    """

    _pooled = False

    def __init__(
        self,
        dim: int,
        *,
        name: str,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
        share: TableModule | None = None,
        **table: Any,
    ) -> None:
        config = TableConfig(name, dim, features=[name], **table)
        shared = share.comm._shards.get(name) if isinstance(share, TableModule) else None
        if (config if shared is None else shared.config)._counts_clicks:
            raise ValueError("rule=Ctr() needs each sample's click; use EmbeddingCollection")
        super().__init__(
            [config],
            device=device,
            seed=seed,
            storage=storage,
            group=group,
            compression=compression,
            share=share,
        )
        self.name, self.dim = name, config.dim

    def _pack(self, batch: Any) -> Packed:
        flat = as_int64(integer_tensor("keys", batch), self.device).view(-1)
        return Packed((self.name,), flat.numel(), flat)

    @torch.compiler.disable
    def forward(self, keys: Tensor) -> Tensor:
        rows, _, _ = self._lookup(keys, self._pack, self.training)
        return rows.view(*keys.shape, self.dim)
