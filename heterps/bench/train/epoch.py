"""Times `heterps train` on a log and on a tenth of it, each in a new process."""

import contextlib
import gc
import io
import resource
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

import heterps
from heterps.bench.new_process import in_new_process
from heterps.bench.proc import kilobytes
from heterps.bench.timing import WrongAnswerError
from heterps.bench.train.click_log import NAMES, write_log
from heterps_trainers.config import Request, TrainConfig
from heterps_trainers.feeding.dataset import Inputs
from heterps_trainers.report import Report
from heterps_trainers.run import run_files

_WARM_UP_BATCHES = 4
_RUNS = 3
# A model that had learnt nothing would score 0.5.
_LEAST_AUC = 0.6


@dataclass(frozen=True)
class Result:
    """The median run of one epoch.

    Attributes:
        seconds: All of the run: the prescan of the file, the epoch and the validation.
        samples_per_s: The samples trained on, over those seconds.
        epoch_samples_per_s: The same over the epoch alone, with its reading.
        host_mb: The most resident memory of the process. On the CPU, less the tables'.
        device_mb: The most that torch held on the GPU. The tables are not in it.
    """

    format: str
    rows: int
    file_mb: float
    seconds: float
    samples_per_s: float
    epoch_samples_per_s: float
    host_mb: float
    device_mb: float | None
    table_mb: float
    keys: int
    valid_auc: float | None


class _Run(NamedTuple):
    report: Report
    seconds: float
    host_bytes: int
    device_bytes: int | None


def measure(
    folder: Path, rows: int, formats: Sequence[str], config: TrainConfig, device: torch.device
) -> list[Result]:
    """`config` has a batch size, so that both runs have the same."""
    write_log(warm_up := folder / "warm-up", _WARM_UP_BATCHES * (config.batch_size or 0), formats)
    results = []
    for count in (rows // 10, rows):
        clicks, aucs = write_log(logs := folder / str(count), count, formats), set()
        for format in formats:
            path = logs / NAMES[format]
            run = in_new_process(_run, warm_up / NAMES[format], path, config, device)
            report = run.report
            aucs.add(report.valid_auc)
            if (report.rows, report.positives) != (count, clicks) or len(aucs) > 1:
                raise WrongAnswerError(f"the run on {path.name} did not read the rows written")
            if count == rows and not (report.valid_auc or 0) > _LEAST_AUC:
                raise WrongAnswerError(
                    f"the model reached an AUC of only {report.valid_auc}; give more --rows, or a "
                    "lower --batch-size"
                )
            results.append(_result(format, path, run))
            path.unlink()
    return results


def _result(format: str, path: Path, run: _Run) -> Result:
    report = run.report
    rate = (report.rows - report.held_out_rows) / run.seconds
    return Result(
        format,
        report.rows,
        path.stat().st_size / 1e6,
        run.seconds,
        rate,
        report.samples_per_s,
        (run.host_bytes - report.table_bytes * (run.device_bytes is None)) / 1e6,
        run.device_bytes and run.device_bytes / 1e6,
        report.table_bytes / 1e6,
        report.keys,
        report.valid_auc,
    )


def _run(warm_up: Path, path: Path, config: TrainConfig, device: torch.device) -> _Run:
    """The first run starts CUDA and loads the kernels, which does not grow with a log."""
    request, runs = Request(replace(config, epochs=1)), []
    with heterps.Communicator(device=device) as alone, contextlib.redirect_stderr(io.StringIO()):
        run_files(Inputs([warm_up]), request, alone)
        for _ in range(_RUNS):
            gc.collect()  # The last run's tables.
            started = time.perf_counter()
            report = run_files(Inputs([path]), request, alone)
            runs.append((time.perf_counter() - started, report))
    seconds, report = sorted(runs, key=lambda run: run[0])[_RUNS // 2]
    host_kib = (
        kilobytes("self/status", "VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    return _Run(report, seconds, 1024 * host_kib, on_device)
