"""What the embedding modules share: their tables, and how torch's module machinery treats them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from heterps.backend import Device, resolve_device
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.communicator import communicator_for
from heterps.nn.inputs import Packed
from heterps.nn.lookup import Lookup, check_features
from heterps.nn.prefetch import one_ahead
from heterps.nn.same_step import take_at_same_step
from heterps.nn.stand_in import StandIn
from heterps.table import snapshot
from heterps.table.checks import whole_number
from heterps.table.config import POLICIES, TableConfig, table_list
from heterps.table.hash_table import HashTable
from heterps.table.storage import Storage

T = TypeVar("T")

_ROW_FIELDS = ("rule", "init", "dtype", "padding_key", *POLICIES)


def _check_shared(mine: TableConfig, theirs: TableConfig) -> None:
    """A field of a shared table is either left at its default, or the same as the owner's."""
    default = TableConfig(theirs.name, theirs.dim)
    for field in ("dim", *_ROW_FIELDS):
        value, owners = getattr(mine, field), getattr(theirs, field)
        if value not in (owners, getattr(default, field)):
            raise ValueError(
                f"{field}={value!r} differs from {owners!r} in the shared table {mine.name!r}; "
                "give the same"
            )


def _check_same_place(
    share: object, device: Device, storage: object, group: Any, compression: str | None
) -> None:
    if not isinstance(share, TableModule):
        raise TypeError(f"share is a {type(share).__name__}; pass a heterps embedding module")
    comm = share.comm
    if device is not None and resolve_device(device) != comm.device:
        raise ValueError(f"device={device!r} differs from share's, {comm.device}; leave it out")
    if storage not in (None, comm._storage):
        raise ValueError(f"storage={storage!r} differs from share's; leave it out")
    if group is not None and communicator_for(group, comm.device) is not comm._communicator:
        raise ValueError(f"group={group!r} differs from share's; leave it out")
    if compression not in (None, comm._compression):
        raise ValueError(f"compression={compression!r} differs from share's; leave it out")


class TableModule(torch.nn.Module):
    _pooled: bool

    def __init__(
        self,
        tables: Iterable[TableConfig],
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
        share: "TableModule | None" = None,
    ) -> None:
        super().__init__()
        self._configs = table_list(tables)
        check_features(self._configs)
        if share is None:
            comm = HeterComm(
                self._configs,
                device=device,
                seed=seed,
                storage=storage,
                group=group,
                compression=compression,
            )
            self._stand_in = StandIn.of(comm)
        else:
            _check_same_place(share, device, storage, group, compression)
            self._stand_in = self._join(share, whole_number("seed", seed))
        self._lookup = Lookup(self._stand_in.ledger, self._configs, self._pooled)

    def _join(self, other: "TableModule", seed: int) -> StandIn:
        shards = other.comm._shards
        for config in self._configs:
            if config.name in shards:
                _check_shared(config, shards[config.name].config)
        other.comm._add_new([config for config in self._configs if config.name not in shards], seed)
        return other._stand_in

    @property
    def comm(self) -> HeterComm:
        return self._stand_in.ledger.comm

    @property
    def device(self) -> torch.device:
        return self.comm.device

    def _pack(self, batch: Any) -> Packed:
        return self._lookup.packer.pack(batch)

    @torch.compiler.disable
    def prefetch(self, batch: Any) -> None:
        """Copies, plans and routes a batch, and fetches its rows, behind the dense work before it.

        Give forward the same tensors, unchanged. No result depends on it, and no row is created.
        On several ranks, all call it together.
        """
        self._lookup.prefetch(batch, self._pack, self.training)

    def prefetching(
        self, batches: Iterable[T], select: Callable[[T], Any] | None = None
    ) -> Iterator[T]:
        """Yields a loader's batches, and prefetches each next one, or `select(batch)` of it."""
        return one_ahead(batches, lambda its: self.prefetch(its if select is None else select(its)))

    def extra_repr(self) -> str:
        tables = ", ".join(f"{config.name!r}: dim {config.dim}" for config in self._configs)
        return f"{tables}, device='{self.device}'"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts leave the rows alone. A move to another device is refused."""
        target = fn(torch.empty(0, device=self.device)).device
        if target != self.device:
            raise ValueError(
                f"tables on {self.device} cannot move to {target}; build the module with "
                f"device='{target}', and load this one's state_dict() into it"
            )
        rest = torch.nn.Module()  # Whatever a subclass has added, for torch to handle.
        rest._parameters = {name: p for name, p in self._parameters.items() if name != "_stand_in"}
        rest._buffers, rest._modules = self._buffers, self._modules
        rest._apply(fn, recurse)
        self._parameters.update(rest._parameters)
        return self

    def _shards(self, prefix: str) -> dict[str, HashTable]:
        return {f"{prefix}tables.{c.name}.": self.comm._shard(c.name) for c in self._configs}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}_stand_in"]
        if self.comm._is_checkpointing():  # That streams the rows itself.
            return
        rank, world_size = self.comm._place
        if world_size > 1:
            warnings.warn(
                f"state_dict() holds only the rows of rank {rank} of {world_size}; use "
                "heterps.save, which loads at any world size",
                RuntimeWarning,
                stacklevel=2,
            )
        tensors = take_at_same_step(destination, self.comm, self._take_rows)
        destination.update((prefix + name, tensor) for name, tensor in tensors.items())

    def _take_rows(self) -> snapshot.Snapshot:
        return {
            prefix + name: tensor
            for prefix, shard in self._shards("").items()
            for name, tensor in snapshot.take(shard._store, shard._index, self.comm._place).items()
        }

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stand_in, missing = f"{prefix}_stand_in", list[str]()
        others = [stand_in] * (state_dict.pop(stand_in, None) is not None)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, others, error_msgs
        )
        missing_keys += [key for key in missing if key != stand_in]
        if self.comm._is_checkpointing():
            unexpected_keys += others
            return
        loads, unused = [], set(others)
        for its_prefix, shard in self._shards(prefix).items():
            keys = {name: its_prefix + name for name in snapshot.ALL_NAMES}
            unused -= set(keys.values())
            if saved := {name: state_dict[key] for name, key in keys.items() if key in state_dict}:
                snapshot.check(shard._store, shard._index, saved, self.comm._place)
                loads.append((shard, saved))
            else:
                missing_keys += [keys[name] for name in snapshot.names(shard._store)]
        unexpected_keys += sorted(unused)
        with self.comm._site.lock.exclusive:
            self.comm._site.lock.note_step()
            for shard, saved in loads:
                snapshot.restore(shard._store, shard._index, saved)

    def __getstate__(self) -> dict[str, Any]:
        state = torch.nn.Module.__getstate__(self)
        return {name: value for name, value in state.items() if name != "_lookup"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        self._lookup = Lookup(self._stand_in.ledger, self._configs, self._pooled)
