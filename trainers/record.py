"""What the trainer writes into a checkpoint, beside the model and the optimizer."""

import zlib
from dataclasses import asdict, dataclass
from typing import Any

import heterps

from .config import FIXED_IN_RUN, TrainConfig
from .metrics import Scores
from .paths import AnyPath
from .progress import CurvePoint, Epoch, Progress
from .reading.formats import Format
from .reading.schema import Feature, Kind, LeftOut, Schema

_VERSION = 3
_OLDEST_VERSION = 2


@dataclass(frozen=True)
class Tail:
    """What is known of a long log's training rows past those that `Record.checksums` cover.

    Attributes:
        stop: `checksum` covers the rows before this one, which include all that were trained on.
        checksum: Their sum, which does not depend on the files' form.
        digest: That of the files' bytes. It is None if a later row is bad, and must be corrected.
    """

    stop: int
    checksum: int
    digest: int | None


@dataclass(frozen=True)
class Record:
    """A run, as of one save.

    Attributes:
        config: Its settings.
        schema: How it reads its files.
        checksums: Those of its "training" rows and, if it was given any, its "validation" rows.
        parent: The `identity` of the run whose model it started from, if any.
        progress: How far it had come.
        serial: Counts the saves into one folder, so that the newest can be told.
        fingerprint: What heterps 0.1.0 recorded in place of `tail`.
        tail: The rest of the training rows, if there are more than `checksums` cover.
        server_save: The id of the writable server's checkpoint that `heterps erase` made this from.
        server_save_loaded: That of a server's save over the best epoch, if the run has loaded it.
    """

    config: TrainConfig
    schema: Schema
    checksums: dict[str, int]
    parent: int | None
    progress: Progress
    serial: int = 0
    fingerprint: int | None = None
    tail: Tail | None = None
    server_save: str | None = None
    server_save_loaded: str | None = None

    @property
    def identity(self) -> int:
        """A number that all saves of one run share."""
        settings = [getattr(self.config, name) for name in FIXED_IN_RUN]
        return zlib.crc32(repr((settings, sorted(self.checksums.items()), self.parent)).encode())

    @property
    def is_finished(self) -> bool:
        """Whether the run had no step left to make."""
        return self.progress.is_finished(self.config)

    def to_extra(self) -> dict[str, Any]:
        """Returns plain values, for `heterps.save`."""
        fields = asdict(self)
        for feature in fields["schema"]["features"]:
            feature["kind"] = feature["kind"].value
        fields["schema"]["format"] = self.schema.format.value
        fields["schema"]["left_out"] = {
            name: why.value for name, why in self.schema.left_out.items()
        }
        return {"trainer": _VERSION, **fields}


def read_record(path: AnyPath) -> Record:
    """Returns the record in a checkpoint. It needs no other rank."""
    extra = heterps.read_extra(path)
    if not isinstance(extra, dict) or "trainer" not in extra:
        raise ValueError(
            f"{path} holds a checkpoint that `heterps train` did not write; give the --out of an "
            "earlier run, or load this one with heterps.load"
        )
    return record_of(extra, str(path))


def record_of(extra: dict[str, Any], holder: str) -> Record:
    """Returns the record that `Record.to_extra` has written. An error names its `holder`."""
    if not _OLDEST_VERSION <= extra["trainer"] <= _VERSION:
        remedy = "upgrade heterps" if extra["trainer"] > _VERSION else "train the model again"
        raise ValueError(f"{holder} was written by another version of `heterps train`; {remedy}")
    progress = extra["progress"]
    epochs = [
        Epoch(
            **epoch
            | {
                "valid": epoch["valid"] and Scores(**epoch["valid"]),
                "end": CurvePoint(**epoch["end"]),
            }
        )
        for epoch in progress["epochs"]
    ]
    return Record(
        TrainConfig(**extra["config"]),
        _read_schema(extra["schema"], extra["trainer"]),
        extra["checksums"],
        extra["parent"],
        Progress(
            **progress
            | {"epochs": epochs, "marks": [CurvePoint(**point) for point in progress["marks"]]}
        ),
        extra["serial"],
        extra["fingerprint"],
        Tail(**extra["tail"]) if extra.get("tail") else None,
        extra.get("server_save"),
        extra.get("server_save_loaded"),
    )


def _read_schema(stored: dict[str, Any], record_version: int) -> Schema:
    fields = dict(stored)
    if record_version == 2:
        fields |= {"version": 1, "left_out": dict.fromkeys(fields.pop("unique"), LeftOut.UNIQUE)}
    features = (Feature(**each | {"kind": Kind(each["kind"])}) for each in stored["features"])
    fields["features"], fields["format"] = tuple(features), Format(stored["format"])
    fields["left_out"] = {name: LeftOut(why) for name, why in fields["left_out"].items()}
    return Schema(**fields)
