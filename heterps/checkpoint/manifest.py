"""What a checkpoint holds: the records of manifest.json. docs/format.md describes them."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import xxhash

from heterps.checkpoint.files import File, check_size, damaged, require_size, unknown
from heterps.errors import CheckpointError
from heterps.paths import AnyPath, Stat, StorePath
from heterps.records import from_json

NAME, PREVIOUS = "manifest.json", "manifest.previous.json"
FORMAT, VERSION = "heterps checkpoint", 1

PARTS = re.compile("parts-[0-9a-f]{32}")
DATA = re.compile(
    r"(table\d+-rank\d+-\d+-(rows|removed|waiting|waiting_removed)"
    r"|dense|optimizer|program|receipts|extra-rank\d+)\.safetensors"
)
# What else heterps writes in a parts folder, besides a draft's manifest.
WRITE_LOG, MARKER, REVOKED = "writes.log", "draft", "revoked"

_OPTIONAL = ("program", "receipts", "saved_ns")

Content = Literal["rows", "removed", "waiting", "waiting_removed"]
REMOVAL_OF: dict[Content, Content] = {"rows": "removed", "waiting": "waiting_removed"}


@dataclass(frozen=True)
class Part:
    """A file with `count` keys of one shard of one table, and their columns."""

    file: File
    content: Content
    count: int


@dataclass(frozen=True)
class Shard:
    """One rank's share of a table. The counts are those of the live table, in a delta too."""

    rows: int
    waiting: int = 0
    dropped: int = 0
    evicted: int = 0
    parts: list[Part] = field(default_factory=list)


@dataclass(frozen=True)
class SavedTable:
    name: str
    dim: int
    dtype: Literal["float32", "float16", "bfloat16"]
    shards: list[Shard]
    rule: dict[str, Any] | None = None
    """The class's "name", and its fields. With none, the parts hold keys and vectors alone."""
    seed: int | None = None
    steps: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    """TableConfig's other fields, for the server. A load checks those that change outputs."""
    whole: bool = True
    """False if the parts hold only what has changed."""
    tracked: bool = False
    """In a full checkpoint: the parts also say what has changed since its first parent."""

    def parts(self, *contents: Content) -> list[Part]:
        return [part for shard in self.shards for part in shard.parts if part.content in contents]

    def count(self, content: Content) -> int:
        return sum(part.count for part in self.parts(content))


@dataclass(frozen=True)
class Manifest:
    id: str
    chain: str
    """The id of the checkpoint that began the chain."""
    tables: list[SavedTable]
    kind: Literal["full", "delta"] = "full"
    number: int = 0
    """Its place in the chain."""
    parents: list[str] = field(default_factory=list)
    """Oldest first. A delta applies to each of them."""
    world_size: int = 1
    dense: File | None = None
    optimizer: File | None = None
    extras: list[File] = field(default_factory=list)
    """One for each rank, or none."""
    receipts: File | None = None
    """Of the last writes that a server took."""
    program: File | None = None
    """The model's forward, for a server to score with."""
    saved_ns: int | None = field(default_factory=time.time_ns)
    """Since 1970. A file's own time does not outlast a copy."""

    @property
    def folder(self) -> str:
        return parts_folder(self.id)

    def files(self) -> Iterator[File]:
        for table in self.tables:
            yield from (part.file for shard in table.shards for part in shard.parts)
        yield from self.values().values()

    def check_sizes(
        self, folder: AnyPath, listing: Mapping[StorePath, Stat | None] | None = None
    ) -> None:
        """Refuses a file that is missing or of another size, without reading any."""
        if isinstance(folder, StorePath):
            listing = listing or folder.listing()
            for file in self.files():
                stat = listing.get(folder / file.name)
                require_size(folder, file, stat.st_size if stat else None)
        else:
            for file in self.files():
                check_size(folder, file)

    def values(self) -> dict[str, File]:
        """The files that are not of tables, by the names that a save gives them."""
        files = {"dense": self.dense, "optimizer": self.optimizer, "receipts": self.receipts}
        files["program"] = self.program
        files |= {extra_name(rank): file for rank, file in enumerate(self.extras)}
        return {name: file for name, file in files.items() if file}

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        if self.program is None:  # Then a heterps that knows no programs can read it too.
            del fields["program"]
        return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode()


def parts_folder(checkpoint: str) -> str:
    return f"parts-{checkpoint}"


def is_own_file(name: str) -> bool:
    """Whether heterps writes a file of this name in a parts folder."""
    return bool(DATA.fullmatch(name)) or name in (NAME, WRITE_LOG, MARKER, REVOKED)


def parts_names(path: AnyPath) -> set[str]:
    return {entry.name for entry in path.iterdir() if PARTS.fullmatch(entry.name)}


def extra_name(rank: int) -> str:
    return f"extra-rank{rank}"


def begins_as_manifest(data: bytes) -> bool:
    """Whether it can be a manifest of this version that was cut short, or damaged further on."""
    head = json.dumps({"format": FORMAT, "version": VERSION})[:-1].encode() + b","
    expected, found = (b"".join(text.split()) for text in (head, data.rstrip(b"\0")[:200]))
    return expected.startswith(found[: len(expected)])


def _checksum(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return xxhash.xxh3_128_hexdigest(text.encode())


def _check_counts(table: SavedTable) -> None:
    """A load reserves memory by them, so they must not say more than the files can hold."""
    for rank, shard in enumerate(table.shards):
        for content, live in (("rows", shard.rows), ("waiting", shard.waiting)):
            held = sum(part.count for part in shard.parts if part.content == content)
            if held > live or (table.whole and held < live):
                where = f"for rank {rank} of table {table.name!r}"
                raise ValueError(f"it counts {live:,} {content} {where}, and lists {held:,}")
        if small := [part for part in shard.parts if 8 * part.count > part.file.bytes]:
            raise ValueError(f"{small[0].file.name} is too small for {small[0].count:,} keys")
    if max(table.steps, sum(shard.dropped + shard.evicted for shard in table.shards)) >= 2**63:
        raise ValueError(f"a count of table {table.name!r} is too large")


def _check(manifest: Manifest) -> None:
    names = [manifest.folder, *(file.name for file in manifest.files())]
    if bad := [name for name in names if not re.fullmatch(r"\w[\w.-]*", name)]:
        raise ValueError(f"{bad[0]!r:.40} is not a plain file name")
    if len({table.name for table in manifest.tables}) < len(manifest.tables):
        raise ValueError("two tables have one name")
    for table in manifest.tables:
        if not table.shards or len(table.shards) != manifest.world_size:
            raise ValueError("a table lacks a shard")
        if manifest.kind == "full" and not table.whole:
            raise ValueError(f"it is no delta, and has only the changes to table {table.name!r}")
        _check_counts(table)


def _record(path: AnyPath, fields: dict[str, Any]) -> Manifest:
    try:
        manifest: Manifest = from_json(Manifest, dict.fromkeys(_OPTIONAL) | fields)
    except ValueError as error:
        raise unknown(path, f"cannot be read: {error}") from None
    return manifest


def manifest_files(folder: AnyPath) -> list[AnyPath]:
    """The first that exists is the manifest. HDFS cannot rename a file onto another."""
    is_hdfs = isinstance(folder, StorePath) and folder.scheme == "hdfs"
    return [folder / NAME, *[folder / PREVIOUS] * is_hdfs]


def manifest_bytes(folder: AnyPath) -> bytes | None:
    """None if there is no manifest. No two saves write the same."""
    for file in manifest_files(folder):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            data, before = file.read_bytes(), None
            # pyarrow asks for the size and then for that many bytes, and a save may come between.
            while isinstance(file, StorePath) and not data.endswith(b"\n}") and data != before:
                data, before = file.read_bytes(), data
            return data
    return None


def read_manifest(folder: AnyPath) -> Manifest:
    if (data := manifest_bytes(folder)) is None:
        raise CheckpointError(
            f"there is no checkpoint at {folder}: {folder / NAME} is missing; give a folder that "
            "heterps.save has finished writing"
        )
    return parse_manifest(folder, data)


def parse_manifest(folder: AnyPath, data: bytes) -> Manifest:
    path = folder / NAME
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise damaged(path, "is not the manifest of a heterps checkpoint")
    if fields.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has format version {fields.get('version')!r:.20}, and this heterps reads "
            f"version {VERSION}; upgrade heterps"
        )
    try:
        if fields.pop("checksum", None) != _checksum(fields):
            raise ValueError("it does not match its checksum")
        del fields["format"], fields["version"]
        _check(manifest := _record(path, fields))
    except CheckpointError:
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is damaged: {error}") from None
    return manifest
