"""How a module's tables enter a `state_dict()`, and come back from one."""

import warnings
from typing import Any

import torch

from heterps.comm.heter_comm import HeterComm
from heterps.engine.engine import Engine
from heterps.engine.front import engine_of
from heterps.engine.shard import TableShard
from heterps.nn.proxy import ProxyParameter
from heterps.nn.same_step import take_at_same_step
from heterps.table import snapshot
from heterps.table.config import TableConfig


class TableState(torch.nn.Module):
    """The part of an embedding module that saves and loads."""

    _configs: list[TableConfig]

    @property
    def comm(self) -> HeterComm:
        raise NotImplementedError

    @property
    def _engine(self) -> Engine:
        return engine_of(self.comm)

    def _engine_changed(self) -> None:
        """Follows the constructor, a move to another device, and a late join of the ranks."""

    def _proxy_keys(self, prefix: str) -> list[str]:
        return [prefix + n for n, p in self._parameters.items() if isinstance(p, ProxyParameter)]

    def _shards(self, prefix: str) -> dict[str, TableShard]:
        return {f"{prefix}tables.{c.name}.": self._engine.shard(c.name) for c in self._configs}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in self._proxy_keys(prefix):
            del destination[key]
        if self._engine.is_checkpointing():  # That streams the rows itself.
            return
        rank, world_size = self._engine.place
        if world_size > 1:
            warnings.warn(
                f"state_dict() holds only the rows of rank {rank} of {world_size}; use "
                "heterps.save, which loads at any world size",
                RuntimeWarning,
                stacklevel=2,
            )
        tensors = take_at_same_step(destination, self._engine, self._take_rows)
        destination.update((prefix + name, tensor) for name, tensor in tensors.items())

    def _take_rows(self) -> snapshot.Snapshot:
        return {
            prefix + name: tensor
            for prefix, shard in self._shards("").items()
            for name, tensor in snapshot.take(shard.group, shard.number, self._engine.place).items()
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
        others = [key for key in proxies if state_dict.pop(key, None) is not None]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, others, error_msgs
        )
        missing_keys += [key for key in missing if key not in proxies]
        if self._engine.is_checkpointing():
            unexpected_keys += others
            return
        loads, unused = [], set(others)
        for table_prefix, shard in self._shards(prefix).items():
            keys = {name: table_prefix + name for name in snapshot.ALL_NAMES}
            unused -= set(keys.values())
            if saved := {name: state_dict[key] for name, key in keys.items() if key in state_dict}:
                snapshot.check(shard.group, shard.number, saved, self._engine.place)
                loads.append((shard, saved))
            else:
                missing_keys += [keys[name] for name in snapshot.names(shard.group)]
        unexpected_keys += sorted(unused)
        with self._engine.context.lock.exclusive:
            self._engine.context.lock.note_step()
            for shard, saved in loads:
                snapshot.restore(shard.group, shard.number, saved)
