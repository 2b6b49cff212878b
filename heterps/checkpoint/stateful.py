"""A model as torch.distributed.checkpoint saves and loads it.

That library asks for each tensor's shape before it loads, which neither an empty table nor a fresh
optimizer can give. But it stores a tuple whole, as one item of any size. So those travel in tuples.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from heterps.backend.operands import ELEMENTS
from heterps.checkpoint import ranges, tree
from heterps.checkpoint.dense import (
    DenseModel,
    DenseOptimizer,
    check_optimizer,
    gathered,
)
from heterps.checkpoint.target import CheckpointTarget
from heterps.engine.shard import TableShard
from heterps.errors import CheckpointError
from heterps.nn.modules import poolings_of
from heterps.table import snapshot
from heterps.table.snapshot import Snapshot

T = TypeVar("T")

_FORMAT = 1
_SOURCE = Path("the distributed checkpoint")


class Stateful:
    """What `torch.distributed.checkpoint` saves and loads for a model with heterps tables.

    Each rank writes and reads its own rows, and a checkpoint loads at any world size. It holds the
    tables, the model's dense state under DDP or FSDP2, and the optimizer's state, which need not
    have taken a step before a load. All ranks save and load together. Unlike `heterps.save`, it
    copies a rank's rows to host memory first.

    Args:
        model: A module that holds heterps modules, with or without its wrappers.
        optimizer: Its `heterps.Optimizer`, or None for the model alone.

    Example:
        >>> import torch.distributed.checkpoint as dcp
        >>> state = {"model": heterps.Stateful(model, optimizer)}
        >>> dcp.save(state, checkpoint_id="latest")
        >>> dcp.load(state, checkpoint_id="latest")
    """

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; pass a torch module")
        check_optimizer(optimizer)
        self._model, self._optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        """`dcp.save` and `dcp.load` call it, on all ranks.

        Returns:
            This rank's items. Only the dense tensors are live; the rest are copies.
        """
        return self._exclusively("Stateful.state_dict()", self._take)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`dcp.load` calls it, on all ranks.

        Args:
            state_dict: What `state_dict()` gave on this rank, with the saved items in place.

        Raises:
            CheckpointError: The items do not fit. The tables and the optimizer stay as they were,
                but `dcp.load` has written the dense parameters by then.
        """
        self._exclusively("Stateful.load_state_dict()", lambda t: self._load(t, state_dict))

    def _exclusively(self, operation: str, work: Callable[[CheckpointTarget], T]) -> T:
        target = CheckpointTarget(self._model, operation)
        return target.exclusively("", self._optimizer, lambda: work(target))

    def _take(self, target: CheckpointTarget) -> dict[str, Any]:
        shards, place = list(target.tables.values()), (target.rank, target.world_size)
        with target.together():
            dense, taken = DenseModel(self._model).state(), snapshot.take(shards)
            tables = {
                name: {"stamp": rows["stamp"].tolist(), "kind": _kind(shard)}
                for (name, shard), rows in zip(target.tables.items(), taken, strict=True)
            }
            pieces = ranges.cut([shard.group for shard in shards], taken, place)
        others = {"poolings": poolings_of(self._model), "dense": list(dense)}
        index = json.dumps({"format": _FORMAT, "tables": tables, **others})
        state: dict[str, Any] = {
            "index": index,
            "dense": dense,
            "rows": _whole_ranges(target, pieces),
        }
        if self._optimizer is not None:
            whole = gathered(DenseOptimizer(self._optimizer).state(), keep=True)
            data = bytearray().join(tree.Packed("optimizer", whole).pieces())
            state["optimizer"] = (torch.frombuffer(data, dtype=torch.uint8),)
        return state

    def _load(self, target: CheckpointTarget, state: dict[str, Any]) -> None:
        model = DenseModel(self._model)
        optimizer = None if self._optimizer is None else DenseOptimizer(self._optimizer)
        with target.together():
            try:
                index = json.loads(state["index"])
                shards, tables = _checked_tables(target, index, state["rows"])
                _require_same_poolings(index["poolings"], poolings_of(self._model))
                _require_same("dense state", index["dense"], model.state())
                model.check(_SOURCE, dense := state.get("dense", {}), strict=True)
                if optimizer is not None:
                    saved = tree.unpack(state["optimizer"][0].numpy().data, lambda tensor: tensor)
                    optimizer.check(_SOURCE, saved)
            except CheckpointError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise CheckpointError(
                    f"{_SOURCE} is damaged, or does not fit the model ({error!r}); load what "
                    "heterps.Stateful has saved, through dcp.load"
                ) from error
        with target.together():
            for engine in target.engines:
                engine.context.lock.note_step()
            snapshot.restore(shards, tables)
            model.restore(dense)
            if optimizer is not None:
                optimizer.restore(saved)


def _require_same(what: str, saved: Iterable[str], live: Iterable[str]) -> None:
    if names := set(saved) ^ set(live):
        raise CheckpointError(
            f"only one of {_SOURCE} and the model has the {what} {min(names)!r}; build the model "
            "as it was when saved"
        )


def _kind(shard: TableShard, dtype: torch.dtype | None = None) -> dict[str, object]:
    """All that the meaning of a table's records depends on, perhaps with vectors of `dtype`."""
    columns = [
        [prefix + column.name, str(column.dtype), column.width]
        for prefix, side in snapshot.sides(shard.group)
        for column in side.layout.columns
    ]
    columns[0][1] = str(dtype or shard.table.config.dtype)
    return {"rule": shard.group.format.rule, "columns": columns}


def _require_same_poolings(saved: dict[str, list[str]], live: dict[str, list[str]]) -> None:
    for name in saved.keys() & live.keys():
        if set(saved[name]).isdisjoint(live[name]):
            raise CheckpointError(
                f"{_SOURCE} has table {name!r} with pooling={saved[name][0]!r}, and the model has "
                f"{live[name][0]!r}; configure the table as it was when saved"
            )


def _whole_ranges(
    target: CheckpointTarget, pieces: dict[int, Tensor]
) -> dict[str, tuple[Tensor, ...]]:
    """Any one of the ranks that have an item writes it, so those that share a range swap pieces."""
    whole, router = {number: [piece] for number, piece in pieces.items()}, target.engines[0].router
    if router.job is not None and ranges.RANGES % target.world_size:
        own = ranges.of_rank((target.rank, target.world_size))
        shared = {}  # Two ranks share one range at most.
        for peer in range(target.world_size):
            theirs = ranges.of_rank((peer, target.world_size))
            if peer != target.rank and (first := max(own[0], theirs[0])) <= min(
                own[-1], theirs[-1]
            ):
                shared[peer] = first
        with router.moving("Stateful.state_dict()"):
            received = router.job.swap({peer: pieces[number] for peer, number in shared.items()})
        for peer, number in shared.items():
            whole[number].append(received[peer])
    return {str(number): tuple(parts) for number, parts in whole.items()}


def _checked_tables(
    target: CheckpointTarget, index: dict[str, Any], items: dict[str, tuple[Tensor, ...]]
) -> tuple[list[TableShard], list[Snapshot]]:
    """The model's tables in the order in which they were saved, and this rank's rows for each."""
    if index["format"] != _FORMAT:
        raise CheckpointError(f"{_SOURCE} has the format {index['format']}; upgrade heterps")
    saved, place = index["tables"], (target.rank, target.world_size)
    _require_same("table", saved, target.tables)
    shards = [target.tables[name] for name in saved]
    by_name = {str(dtype): dtype for dtype in ELEMENTS}
    dtypes = [by_name[saved[name]["kind"]["columns"][0][1]] for name in saved]
    for name, shard, dtype in zip(saved, shards, dtypes, strict=True):
        if saved[name]["kind"] != _kind(shard, dtype):
            raise CheckpointError(
                f"{_SOURCE} has table {name!r} as {saved[name]['kind']}, and the model has "
                f"{_kind(shard)}; configure the table as it was when saved"
            )
    pieces = [piece for number in ranges.of_rank(place) for piece in items[str(number)]]
    tables = ranges.join([shard.group for shard in shards], dtypes, pieces)
    for at, (name, shard) in enumerate(zip(saved, shards, strict=True)):
        tables[at]["stamp"] = torch.tensor(saved[name]["stamp"], device="cpu")
        snapshot.check(shard.group, shard.number, tables[at], place)
        tables[at] = snapshot.owned(shard.group, tables[at], place)
    return shards, tables
