"""What `heterps bench step` finds, and its form in JSON."""

import json
from dataclasses import dataclass
from pathlib import Path

from heterps.bench import saved
from heterps.records import from_json

_KIND = "step"


@dataclass
class StepResult:
    """Times are microseconds a step. New keys and policies are replayed on a GPU."""

    workload: str
    output_dtype: str
    keys: int
    distinct: int
    floor_us: float
    replay_us: float | None
    fbgemm_replay_us: float | None
    eager_us: float
    fbgemm_us: float | None
    """Eager."""
    torch_us: float
    dictionary_us: float | None
    """The eager step from a dictionary of tensors, where each bag has one key."""
    one_thread_us: float | None
    """The eager step again, for a run on several CPU threads."""
    empty_step_us: float
    lock_us: float
    new_keys_us: float | None
    policies_us: float | None
    admitted_a_step: float | None
    evicted_a_step: float | None


@dataclass
class StepReport:
    device: str
    copy_gb_s: float
    scale: float
    fbgemm: str | None
    """Its version."""
    results: list[StepResult]


def to_json(report: StepReport) -> str:
    return saved.to_json(_KIND, report)


def is_report(path: Path) -> bool:
    return saved.has_kind(path, [_KIND])


def load(path: Path) -> StepReport:
    try:
        fields = json.loads(path.read_bytes())
        del fields["kind"]
        report: StepReport = from_json(StepReport, fields)
        if not report.results:
            raise ValueError("it has no results")
    except ValueError as error:
        raise ValueError(
            f"{path} is not the JSON of `heterps bench step` ({error}); write it with --json"
        ) from error
    return report
