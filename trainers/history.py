"""`metrics.jsonl`: a run's learning curve, written anew from its progress at each save."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .progress import Mark, Progress

METRICS = "metrics.jsonl"


def events(progress: Progress) -> Iterator[dict[str, Any]]:
    """Yields a line for each mark and each epoch, in order of step."""
    ends = {epoch.end.steps: epoch for epoch in progress.epochs}
    marks = sorted(
        [*progress.marks, *(its.end for its in progress.epochs)], key=lambda it: it.steps
    )
    number, start = 1, Mark(0, 0, 0.0, 0)
    before = start
    for mark in marks:
        line: dict[str, Any] = {"event": "step", "epoch": number, "step": mark.steps}
        line |= {"samples": mark.samples, "keys": mark.keys}
        if (epoch := ends.get(mark.steps)) is None:
            loss = (mark.loss - before.loss) / (mark.samples - before.samples)
            yield line | {"train_logloss": loss}
            before = mark
            continue
        yield line | {
            "event": "epoch",
            "train_logloss": epoch.train_logloss,
            "valid_auc": epoch.valid and epoch.valid.auc,
            "valid_logloss": epoch.valid and epoch.valid.logloss,
            "valid_calibration": epoch.valid and epoch.valid.calibration,
            "samples_per_s": mark.samples / epoch.seconds,
        }
        number, before = number + 1, start


def write_metrics(folder: Path, progress: Progress) -> None:
    """A resumed run thus has no line twice, and none from steps that it had to make again."""
    lines = (json.dumps(event, allow_nan=False) + "\n" for event in events(progress))
    replace_file(folder / METRICS, "".join(lines).encode())


def replace_file(path: Path, content: bytes) -> None:
    """Replaces a file whole. It only warns of a failure, which must not end a run on one rank."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        if not path.is_file() or path.read_bytes() != content:
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        warnings.warn(f"cannot write {path} ({error})", RuntimeWarning, stacklevel=2)
