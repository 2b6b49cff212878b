import dataclasses
import json

import pytest
import torch
from typer.testing import CliRunner

import heterps
from heterps.bench.step import checks, fbgemm, plot, report, sparse
from heterps.bench.step.tables import HeterpsTables
from heterps.bench.timing import WrongAnswerError
from heterps.bench.workloads import WORKLOADS
from heterps.cli import app

pytestmark = pytest.mark.usefixtures("threads")

BRIEF = "--no-policies --no-new-keys"
BOTH_DTYPES = "--output-dtype float32 --output-dtype bfloat16"


def bench(command):
    result = CliRunner().invoke(app, ["bench", *command.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def results(command):
    return json.loads(bench(f"{command} --json"))["results"]


@pytest.fixture
def with_fbgemm(device):
    if fbgemm.version(torch.device(device)) is None:
        pytest.skip("FBGEMM is not installed for this device")


def test_bench_step_reports_each_workload(device):
    found = results(f"step sequence multihot cpu16 --scale 0.002 --device {device}")
    assert [result["workload"] for result in found] == ["sequence", "multihot", "cpu16"]
    assert [result["keys"] for result in found] == [2100, 16 * 214, 8 * 26]
    assert all((r["replay_us"] is None) == (device == "cpu") for r in found)
    assert all(r["admitted_a_step"] > 0 < r["evicted_a_step"] for r in found)


def test_bench_step_checks_ragged_bags_and_adam_and_leaves_out_what_is_not_wanted(device):
    ragged, adam = results(f"step ragged adam --scale 0.002 {BRIEF} --no-fbgemm --device {device}")
    assert (ragged["keys"], adam["keys"]) == (16 * 214, 131 * 26)
    assert {ragged[f"{name}_us"] for name in ("policies", "new_keys", "fbgemm")} == {None}
    lengths = WORKLOADS["ragged"].lengths(torch.device("cpu")).view(26, -1)
    assert lengths[20].unique().tolist() == list(range(201))


def test_a_16_bit_output_and_its_gradient_take_half_the_bytes_in_the_floor(device):
    command = f"step history --scale 0.004 {BRIEF} {BOTH_DTYPES} --device {device} --json"
    report = json.loads(bench(command))
    wide, narrow = report["results"]
    assert (wide["output_dtype"], narrow["output_dtype"]) == ("float32", "bfloat16")
    saved_bytes = (wide["floor_us"] - narrow["floor_us"]) * report["copy_gb_s"] * 1e3
    samples, features, dim = 4, 2, 64
    assert saved_bytes == pytest.approx(2 * 2 * samples * features * dim)


@pytest.mark.usefixtures("with_fbgemm")
def test_fbgemm_is_timed_as_heterps_is_with_an_odd_dim_padded(device):
    for result in results(f"step onehot17 --scale 0.002 {BRIEF} {BOTH_DTYPES} --device {device}"):
        assert result["fbgemm_us"] > 0
        assert (result["fbgemm_replay_us"] is None) == (device == "cpu")


@pytest.mark.usefixtures("with_fbgemm")
def test_bench_step_times_nothing_if_fbgemm_runs_another_rule(device, monkeypatch):
    monkeypatch.setattr(fbgemm, "_rule_arguments", lambda *_: {})
    with pytest.raises(WrongAnswerError, match="an update of FBGEMM"):
        bench(f"step small --scale 0.001 --device {device}")


@pytest.mark.parametrize("command", ["step small", "dlrm --no-compile"])
def test_nothing_is_timed_if_the_rows_are_not_updated(command, monkeypatch):
    monkeypatch.setattr(heterps.Optimizer, "step", lambda self: None)
    with pytest.raises(WrongAnswerError, match="an update of heterps"):
        bench(f"{command} --scale 0.001 --device cpu")


def test_a_replay_must_read_its_own_batch_and_change_rows():
    workload, generator = WORKLOADS["small"].scaled(0.002), torch.Generator().manual_seed(0)
    tables = HeterpsTables(workload, workload.weights(generator), torch.float32)
    own, other = workload.draw(generator), workload.draw(generator)
    with torch.no_grad():
        outputs = [tables.forward(tables.batch(tables.keys(each))) for each in (own, other)]
    with pytest.raises(WrongAnswerError, match="changed no row"):
        checks.later_step(tables, own, lambda: outputs[0])
    with pytest.raises(WrongAnswerError, match="the output of heterps"):
        checks.later_step(tables, own, lambda: outputs[1])


def test_a_step_on_many_threads_is_set_beside_one_thread(monkeypatch):
    monkeypatch.setattr(sparse, "_STEPS", 8)
    command = f"step cpu16 --scale 0.002 {BRIEF} --device cpu"
    assert results(command)[0]["one_thread_us"] is None
    assert results(f"{command} --threads 2")[0]["one_thread_us"] > 0
    assert torch.get_num_threads() == 2


@pytest.fixture
def saved(tmp_path):
    command = f"step history cpu16 --scale 0.002 {BRIEF} {BOTH_DTYPES} --no-fbgemm --device cpu"
    (path := tmp_path / "step.json").write_text(bench(f"{command} --json"))
    return path


def test_a_saved_step_is_shown_and_drawn_but_over_no_other_file(saved):
    picture = saved.with_suffix(".png")
    printed = bench(f"show {saved} --plot {picture}")
    assert all(word in printed for word in ("history", "cpu16", "bfloat16", "floor us"))
    assert picture.read_bytes().startswith(b"\x89PNG")
    picture.write_text("mine")
    with pytest.raises(ValueError, match="no benchmark wrote"):
        bench(f"show {saved} --plot {picture}")
    saved.write_text(saved.read_text()[:-9])
    with pytest.raises(ValueError, match=r"step\.json is not the JSON of `heterps bench step`"):
        bench(f"show {saved}")


@pytest.mark.parametrize(
    ("replays", "bars"), [((None, None), [300, 900]), ((100, 250), [100, 250])]
)
def test_the_chart_sets_replay_beside_replay_and_eager_beside_eager(saved, replays, bars):
    found = report.load(saved)
    times = dict(zip(("replay_us", "fbgemm_replay_us"), replays, strict=True))
    found.results = [dataclasses.replace(found.results[0], eager_us=300, fbgemm_us=900, **times)]
    (axes,) = plot.chart(found).axes
    assert sorted(bar.get_width() for bar in axes.patches) == bars


@pytest.mark.slow
def test_bench_dlrm_times_the_whole_step_beside_its_dense_half(device, monkeypatch):
    monkeypatch.setattr("heterps.bench.step.dcn._CROSS_RANK", 8)
    monkeypatch.setattr("heterps.bench.step.dcn._TOP", (16,))
    (result,) = results(f"dlrm --scale 0.001 --no-compile --device {device}")
    assert (result["samples"], result["keys"]) == (7, 7 * 214)
    assert result["samples_a_second"] == pytest.approx(7e6 / result["step_us"])
    assert (result["fbgemm_us"] is None) == (fbgemm.version(torch.device(device)) is None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("big", "no workload 'big'"), ("--output-dtype int8", "--output-dtype is 'int8'; use any")],
)
def test_an_unknown_workload_or_dtype_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bench(f"step {arguments}")
