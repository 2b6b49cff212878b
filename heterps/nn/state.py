"""How a module's tables enter a `state_dict()`, and come back from one."""

from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from heterps.comm.heter_comm import HeterComm
from heterps.engine.engine import Engine
from heterps.engine.front import engine_of, joined_engine
from heterps.engine.offer import keep_for_peers, offer
from heterps.engine.shard import TableShard
from heterps.engine.whole import take_whole
from heterps.nn.distributed_state import Stamp, StateNames, refuse_if_torch_lost
from heterps.nn.proxy import ProxyParameter
from heterps.nn.same_step import take_at_same_step
from heterps.table import snapshot
from heterps.table.config import TableConfig
from heterps.table.snapshot import Snapshot

_is_local = ContextVar("is_local", default=False)
# For the keys of each table in a live state, the stamp that was taken with them.
_stamp_of = WeakTensorKeyDictionary()

_WHOLE = "their shapes change with its rows, so load all of a table's tensors, or none"


def local_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """As `model.state_dict()`, but with only the rows that this rank holds.

    It needs no other rank, so it also works after a peer has died. On one rank the two are equal.

    Args:
        model: Any module. Its heterps modules give their shards, and the rest its usual state.

    Returns:
        A state that `load_state_dict` takes on the same rank at the same world size. The tables'
        tensors are copies in host memory, and the dense ones are the live parameters.

    Example:
        >>> torch.save(heterps.local_state_dict(model), f"rank{job.rank}.pt")
        >>> model.load_state_dict(torch.load(f"rank{job.rank}.pt"))
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch module")
    token = _is_local.set(True)
    try:
        return model.state_dict()
    finally:
        _is_local.reset(token)


class TableState(torch.nn.Module):
    """The part of an embedding module that saves and loads."""

    _configs: list[TableConfig]
    _state_names = StateNames()

    @property
    def comm(self) -> HeterComm:
        raise NotImplementedError

    @property
    def _engine(self) -> Engine:
        return engine_of(self.comm)

    def _engine_changed(self) -> None:
        """Follows the constructor, a move to another device, and a late join of the ranks."""
        offer(self.comm, self)

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tells `get_model_state_dict` where to follow the names under "tables"."""
        return {"tables": "_state_names"}

    def _proxy_keys(self, prefix: str) -> list[str]:
        return [prefix + n for n, p in self._parameters.items() if isinstance(p, ProxyParameter)]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in self._proxy_keys(prefix):
            del destination[key]
        if self._engine.is_checkpointing():  # That streams the rows itself.
            return
        is_whole = not (_is_local.get() or self._engine.router.is_alone)
        take = self._take_whole if is_whole else self._take_shard
        tensors = take_at_same_step(destination, self._engine, take, is_whole)
        destination.update((prefix + name, tensor) for name, tensor in tensors.items())

    def _take_whole(self) -> Snapshot:
        return self._named(take_whole(self._engine, [config.name for config in self._configs]))

    def _take_shard(self) -> Snapshot:
        shards = [self._engine.shard(config.name) for config in self._configs]
        return self._named(snapshot.take(shards, self._engine.place))

    def _named(self, snapshots: list[Snapshot]) -> Snapshot:
        for taken in snapshots:
            taken["stamp"] = _stamp_of[taken["keys"]] = taken["stamp"].as_subclass(Stamp)
        return {
            f"tables.{config.name}.{name}": tensor
            for config, taken in zip(self._configs, snapshots, strict=True)
            for name, tensor in taken.items()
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
        proxies, missing = self._proxy_keys(prefix), list[str]()
        others: list[str] = []
        if held := [key for key in proxies if key in state_dict]:
            raise ValueError(
                f"the state has {held[0]!r}, the parameter that stands for tables and holds none "
                "of their rows; save state_dict(), and not named_parameters()"
            )
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, others, error_msgs
        )
        missing_keys += [key for key in missing if key not in proxies]
        if self._engine.is_checkpointing():
            unexpected_keys += others
            return
        loads, unused = {}, set(others)
        for table in (config.name for config in self._configs):
            keys = {name: f"{prefix}tables.{table}.{name}" for name in snapshot.ALL_NAMES}
            unused -= set(keys.values())
            if saved := {name: state_dict[key] for name, key in keys.items() if key in state_dict}:
                shard = self._checked(table, saved)
                loads[table] = snapshot.owned(shard.group, saved, self._engine.place)
            else:
                refuse_if_torch_lost(table)
                missing_keys += [
                    keys[name] for name in snapshot.names(self._engine.shard(table).group)
                ]
        unexpected_keys += sorted(unused)
        if loads:
            self._restore(loads)

    def _checked(self, table: str, saved: Snapshot) -> TableShard:
        """Raises ValueError unless the table can take the tensors."""
        if not {"stamp", "keys"} <= saved.keys():
            raise ValueError(f"the state has only {list(saved)} of table {table!r}; {_WHOLE}")
        stamp = saved["stamp"]
        is_shard = isinstance(stamp, torch.Tensor) and stamp.shape == (5,) and stamp[2] > 1
        if is_shard and self._engine.router.is_alone:  # Then all ranks load, so it can join them.
            joined_engine(self.comm)
        shard = self._engine.shard(table)
        snapshot.check(shard.group, shard.number, saved, self._engine.place)
        if _stamp_of.get(saved["keys"], stamp) is not stamp:
            raise ValueError(f"the state mixes two states' tensors for table {table!r}; {_WHOLE}")
        return shard

    def _restore(self, loads: dict[str, Snapshot]) -> None:
        engine = self._engine
        with engine.guard:
            engine.context.lock.note_step()
            if not engine.router.is_alone:
                keep_for_peers(engine, list(loads))
            snapshot.restore([engine.shard(table) for table in loads], list(loads.values()))
            if not engine.router.is_alone:
                engine.router.loads.note(loads)
