import json

import pytest
from helpers import run_python
from jobs import Shape, launch
from typer.testing import CliRunner

from heterps.bench import allreduce
from heterps.bench.timing import WrongAnswerError
from heterps.cli import app

pytestmark = pytest.mark.usefixtures("threads")
COMMAND = ["bench", "allreduce", "--largest", "20000"]


def invoke(*options):
    line = [*COMMAND, "--device", "cpu", *options]
    return CliRunner().invoke(app, line, catch_exceptions=False).stdout


@pytest.mark.slow
def test_without_a_launcher_the_ranks_share_the_device_and_the_report_says_so(device):
    line = [*COMMAND, "--ranks", "3", "--device", device, "--json"]
    report = json.loads(run_python(f"from heterps.cli import app; app({line!r})"))
    assert (report["ranks"], report["library"], report["fallback"]) == (3, None, None)
    assert report["replayed"] == (device == "cuda")
    assert "says nothing of NVLink" in report["note"]
    assert [row.pop("bytes") for row in report["sums"]] == [1024, 4096, 16384]
    assert all(row.pop("library_us") is None and min(row.values()) > 0 for row in report["sums"])
    (norm,) = report["norms"]
    faster = min(norm["unfused_us"], norm["unfused_one_shot_us"])
    assert norm["speedup"] == pytest.approx(faster / norm["fused_us"])


@pytest.mark.parametrize(
    "shape", [Shape("cpu", "torchrun", "2x2").param(), Shape("cuda", "torchrun", "1x2").param()]
)
def test_under_a_launcher_the_library_allreduce_is_timed_too(shape, tmp_path):
    (script := tmp_path / "bench.py").write_text(
        "import os; os.environ['NCCL_HOSTID'] = os.environ['RANK']\n"
        "from heterps.cli import main; main()"
    )
    line = [*COMMAND[:-1], 1024, "--device", shape.device, "--dtype", "bfloat16", "--json"]
    done = launch("torchrun", shape.ranks, script, *line, HETERPS_RANKS_PER_NODE="2")
    assert done.returncode == 0, done.stderr
    report, on_gpu = json.loads(done.stdout), shape.device == "cuda"
    assert (report["nodes"], report["replayed"]) == (shape.ranks // 2, on_gpu)
    assert report["library"] == ("nccl" if on_gpu else "gloo")
    assert report["sums"][0]["library_us"] > 0
    assert (report["sums"][0]["one_shot_us"] is None) == (report["nodes"] > 1)


def test_the_tables_have_a_row_for_each_size():
    text = invoke("--ranks", "2")
    assert all(part in text for part in ("16,384", "registered", "7,168", "microseconds a call"))


@pytest.mark.parametrize(
    ("owner", "name", "what"),
    [
        (allreduce.heterps.CustomAllreduce, "all_reduce", "custom mean"),
        (allreduce, "add_norm", "unfused residual"),
    ],
)
def test_no_allreduce_is_timed_if_an_answer_is_wrong(monkeypatch, owner, name, what):
    monkeypatch.setattr(owner, name, lambda *_, **__: None)
    with pytest.raises(WrongAnswerError, match=what):
        invoke("--ranks", "2")


def test_the_unfused_check_notices_a_missing_sum_after_the_fused_timing(monkeypatch):
    all_reduce = allreduce.heterps.CustomAllreduce.all_reduce

    def skip_rows(self, tensor, op):
        return tensor if tensor.dim() == 2 else all_reduce(self, tensor, op)

    monkeypatch.setattr(allreduce.heterps.CustomAllreduce, "all_reduce", skip_rows)
    with pytest.raises(WrongAnswerError, match="unfused residual"):
        invoke("--dtype", "bfloat16")


def test_an_unknown_dtype_is_named():
    with pytest.raises(ValueError, match="--dtype is 'int8'"):
        invoke("--dtype", "int8")


def test_a_size_of_message_is_given_as_other_sizes_are():
    with pytest.raises(ValueError, match="--largest is '1KB'; give a size from 1KiB"):
        CliRunner().invoke(app, ["bench", "allreduce", "--largest=1KB"], catch_exceptions=False)
