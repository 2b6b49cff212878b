"""Admitting, expiring and evicting rows. See csrc/common/policy_ops.h.

`waiting` is the address of the group of keys that are not yet admitted, or 0.
"""

from contextlib import AbstractContextManager

from torch import Tensor

from heterps.backend.launcher import Backend
from heterps.backend.operands import ANY_FORMAT, Arguments, KeyCounts, KeyList, Located, Scratch
from heterps.backend.structs import constant, layout

MOST_POLICY_TABLES = constant("kMostPolicyTables")

# Most evictions have nothing to do, and then cost by their blocks. This many keep memory busy.
_EVICT_BLOCKS_EACH = 3
# Among more keys than this, most repeat, and counting them takes longer than a fork.
_FEW_KEYS = 2**18
# For each kind of claim. They all run at once, and leave room for the update.
_ADMIT_BLOCKS_EACH = 1


def counting(
    backend: Backend, target: Located, waiting: int, counts: KeyCounts, factor: Tensor | None
) -> AbstractContextManager[object]:
    """Adds a step's occurrences to the keys' counts, and admits those that then have enough.

    The `with` block is for their update, beside which it may run. `evict` must follow.
    """
    keys = target.list.bound
    op = {"target": target, "waiting": waiting, "key_counts": counts, "factor": {"at": factor}}
    op["totals"] = backend.scratch(keys) if waiting else None
    blocks = backend.blocks(keys if keys <= _FEW_KEYS else keys // 4)

    def launch() -> None:
        backend.launch("count", ANY_FORMAT, blocks, op=op)
        if waiting:
            admitting = min(blocks, _ADMIT_BLOCKS_EACH * backend.runtime.multiprocessors) or 1
            backend.launch("admit", target.format, 2 * admitting, op=op)

    return backend.beside(launch, slow=keys > _FEW_KEYS)


def pin(backend: Backend, group: int, keys: KeyList, pinned: bool) -> None:
    op = {"group": group, "list": keys, "pinned": pinned}
    backend.launch("pin", ANY_FORMAT, backend.resident_blocks(keys.bound), op=op)


def eviction_scratch(backend: Backend, tables: int) -> Scratch | None:
    """Memory that all of a group's evictions use."""
    if not backend.is_gpu:
        return None
    scratch = backend.arrays(
        backend.ints,
        progress=layout("EvictProgress").size,
        selections=2 * tables * layout("Selection").size,
        histograms=2 * tables * 4 * constant("kRadix"),
        ties=2 * tables * 4 * constant("kMostTies"),
        passes=2 * tables * 8,
    )
    scratch.memory.zero_()
    return scratch


def evict(
    backend: Backend,
    publish: Arguments,
    waiting: int,
    tables: int,
    stepping: bool,
    scratch: Scratch | None,
) -> None:
    """Publishes the counts of a group and its waiting keys, and then expires and evicts rows."""
    op = {"publish": publish, "waiting": waiting, "tables": tables, "stepping": stepping}
    if scratch is None:
        return backend.launch("evict", ANY_FORMAT, 1, op=op)
    blocks = _EVICT_BLOCKS_EACH * backend.runtime.multiprocessors
    backend.launch("plan_eviction", ANY_FORMAT, 1, op=op, scratch=scratch.fields)
    backend.launch("evict", ANY_FORMAT, blocks, op=op, scratch=scratch.fields)
