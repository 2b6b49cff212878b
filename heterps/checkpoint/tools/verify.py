"""`heterps verify`: reads every file, and checks what a load takes on trust."""

import contextlib
from collections.abc import Iterator, Sequence

from heterps.backend.host import owners
from heterps.checkpoint.files import damaged
from heterps.checkpoint.manifest import Part, SavedTable
from heterps.checkpoint.reader import Checkpoint, Columns
from heterps.checkpoint.tools.chain import (
    Chain,
    Integers,
    check_follows,
    joined,
    open_in,
    repeated,
)
from heterps.checkpoint.tools.columns import first_not_finite, read_part
from heterps.checkpoint.tools.formatting import shown_key
from heterps.errors import CheckpointError
from heterps.paths import AnyPath


@contextlib.contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        problems.append(str(error))


def _checked_part(checkpoint: Checkpoint, table: SavedTable, rank: int, part: Part) -> Columns:
    path, columns = checkpoint.folder / part.file.name, read_part(checkpoint, table, part)
    keys = columns["keys"]
    if bad := first_not_finite(columns):
        key = shown_key(int(keys[bad[1]]))
        raise damaged(path, f"has a value that is not finite in the {bad[0]} of key {key}")
    if part.content in ("rows", "waiting"):
        strays = keys[owners(keys, len(table.shards)) != rank]
        if len(strays):
            raise damaged(path, f"holds key {shown_key(int(strays[0]))}, which is another rank's")
    return columns


def _shard_problems(checkpoint: Checkpoint, table: SavedTable, rank: int) -> list[str]:
    """A key belongs to one shard, so keys that are distinct in each are distinct in all."""
    shard, problems, keys = table.shards[rank], list[str](), dict[str, Integers]()
    with_usage: dict[bool, str] = {}
    for part in shard.parts:
        with _noting(problems):
            columns = _checked_part(checkpoint, table, rank, part)
            if part.content in ("rows", "waiting"):
                keys[part.file.name] = columns["keys"].numpy().copy()
            if part.content == "rows":
                with_usage["usage" in columns] = part.file.name

    def note(path: AnyPath, problem: str) -> None:
        problems.append(str(damaged(path, problem)))

    if len(with_usage) > 1:
        note(checkpoint.folder / with_usage[False], f"lacks the 'usage' of {with_usage[True]}")
    if (key := repeated(joined(list(keys.values())))) is not None:
        for name in (name for name, listed in keys.items() if key in listed):
            note(checkpoint.folder / name, f"holds key {shown_key(key)}, which its table has twice")
    return problems


def _own_problems(checkpoint: Checkpoint) -> list[str]:
    manifest, problems = checkpoint.manifest, list[str]()
    for table in manifest.tables:
        for rank in range(manifest.world_size):
            problems += _shard_problems(checkpoint, table, rank)
    for file in manifest.values().values():
        with _noting(problems):
            checkpoint.value(file, take=lambda mapped: mapped)
    return problems


def _check_outcome(chain: Chain) -> None:
    for name, table in chain.tables.items():
        if not table.whole and chain.is_whole(name):
            found, live = len(chain.entries(name).keys), sum(shard.rows for shard in table.shards)
            if found != live:
                problem = f"leaves {found:,} rows in table {name!r}, which had {live:,}"
                raise damaged(chain.last.path, problem)


def problems_of(paths: Sequence[AnyPath]) -> list[str]:
    """Each delta must follow the checkpoint before it. A full checkpoint starts a new chain."""
    problems: list[str] = []
    chains: list[list[Checkpoint]] = [[]]
    with contextlib.ExitStack() as stack:
        for number, path in enumerate(paths):
            before, checkpoint = chains[-1], None
            with _noting(problems):
                checkpoint = open_in(stack, path, number)
            if checkpoint is None or checkpoint.manifest.kind == "full":
                chains.append([])
            elif before:
                with _noting(problems):
                    check_follows(before[-1], checkpoint)
            if checkpoint:
                chains[-1].append(checkpoint)
                problems += _own_problems(checkpoint)
        if not problems:
            for checkpoints in filter(None, chains):
                with _noting(problems):
                    _check_outcome(Chain(checkpoints))
    return problems
