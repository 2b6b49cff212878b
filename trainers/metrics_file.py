"""`metrics.jsonl`: a run's learning curve, written anew from its progress at each save."""

import io
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import heterps

from .paths import AnyPath
from .progress import CurvePoint, Progress
from .temporary import replacing

METRICS = "metrics.jsonl"

_STEP_FIELDS = ["event", "epoch", "step", "samples", "keys", "train_logloss"]
_EPOCH_FIELDS = [*_STEP_FIELDS, "valid_auc", "valid_logloss", "valid_calibration", "samples_per_s"]


def events(progress: Progress) -> Iterator[dict[str, Any]]:
    """Yields a line for each point of the curve and each epoch, in order of step."""
    ends = {epoch.end.steps: epoch for epoch in progress.epochs}
    points = sorted(
        [*progress.marks, *(epoch.end for epoch in progress.epochs)], key=lambda point: point.steps
    )
    number, start = 1, CurvePoint(0, 0, 0.0, 0)
    before = start
    for point in points:
        line: dict[str, Any] = {"event": "step", "epoch": number, "step": point.steps}
        line |= {"samples": point.samples, "keys": point.keys}
        if (epoch := ends.get(point.steps)) is None:
            loss = (point.loss - before.loss) / (point.samples - before.samples)
            yield line | {"train_logloss": loss}
            before = point
            continue
        yield line | {
            "event": "epoch",
            "train_logloss": epoch.train_logloss,
            "valid_auc": epoch.valid and epoch.valid.auc,
            "valid_logloss": epoch.valid and epoch.valid.logloss,
            "valid_calibration": epoch.valid and epoch.valid.calibration,
            "samples_per_s": point.samples / epoch.seconds,
        }
        number, before = number + 1, start


def check_metrics(folder: AnyPath) -> None:
    """Raises if a run could not write its metrics there without replacing the user's file."""
    if not is_replaceable(folder / METRICS, _holds_metrics):
        raise ValueError(
            f"{folder / METRICS} is not as `heterps train` writes it, and a run keeps its metrics "
            "under that name; move it away, or give another --out"
        )


def write_metrics(folder: AnyPath, progress: Progress) -> None:
    """A resumed run thus has no line twice, and none from steps that it had to make again."""
    lines = (json.dumps(event, allow_nan=False) + "\n" for event in events(progress))
    replace_file(folder / METRICS, "".join(lines).encode(), _holds_metrics)


def replace_file(path: AnyPath, content: bytes, is_own: Callable[[AnyPath], bool]) -> None:
    """Replaces a file whole, if it `is_own`. A failure only warns: it must not end one rank."""
    try:
        if not is_replaceable(path, is_own):
            raise FileExistsError("`heterps train` did not write what is there; move it away")
        if path.exists() and path.read_bytes() == content:
            return
        if isinstance(path, heterps.StorePath):
            path.upload(io.BytesIO(content))
        else:
            with replacing(path) as stream:
                stream.write(content)
    except OSError as error:
        warnings.warn(f"cannot write {path} ({error})", RuntimeWarning, stacklevel=2)


def is_replaceable(path: AnyPath, is_own: Callable[[AnyPath], bool]) -> bool:
    """Tells whether nothing is there, or a plain file that `is_own`."""
    return not path.is_symlink() and (not path.exists() or (path.is_file() and is_own(path)))


def _holds_metrics(path: AnyPath) -> bool:
    """A run that has not reached its first point writes an empty file."""
    try:
        lines = path.read_bytes().splitlines()
        return all(list(json.loads(line)) in (_STEP_FIELDS, _EPOCH_FIELDS) for line in lines)
    except (ValueError, TypeError):
        return False
