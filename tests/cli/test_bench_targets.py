from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from heterps.bench import allreduce, step
from heterps.bench.workloads import WORKLOADS
from heterps.cli import app

pytestmark = pytest.mark.usefixtures("threads")


@pytest.mark.parametrize(
    ("time_us", "speedup", "missed"),
    [(8, 1.2, []), (8.1, 1.3, ["16384_bytes_us"]), (5, 1.19, ["80_rows_speedup"])],
)
def test_the_allreduce_is_judged_at_the_sizes_that_were_timed(time_us, speedup, missed):
    sums = [allreduce.SumResult(size, time_us, 99, 99, 99, None) for size in (4096, 16384)]
    norms = [allreduce.NormResult(80, 7168, 1, 1, 1, speedup)]
    assert allreduce._verdict(sums, norms) == (
        {"16384_bytes_us": 8, "80_rows_speedup": 1.2},
        missed,
    )
    assert allreduce._verdict(sums[:1], [replace(norms[0], rows=1)]) == ({}, [])


def test_a_step_on_many_threads_is_set_beside_one_thread(monkeypatch):
    monkeypatch.setattr(step, "_THREADS", 2)
    monkeypatch.setattr(step, "_STEPS", 8)
    monkeypatch.setattr(step.baselines, "fbgemm_step", lambda *_: None)
    workload = WORKLOADS["cpu16"].scaled(0.002)
    monkeypatch.setattr(step, "CPU_WORKLOADS", [workload])
    torch.set_num_threads(2)
    result = step.measure(workload, torch.device("cpu"), 10.0, policies=False)
    assert torch.get_num_threads() == 2
    assert result.targets_us["threads"] == result.one_thread_us / 8
    assert ("threads" in result.missed) == (result.eager_us > result.one_thread_us / 8)


def test_a_size_of_message_is_given_as_other_sizes_are():
    with pytest.raises(ValueError, match="--largest is '1KB'; give a size from 1KiB"):
        CliRunner().invoke(app, ["bench", "allreduce", "--largest=1KB"], catch_exceptions=False)
