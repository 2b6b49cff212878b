import dataclasses
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
from helpers import run_python
from jobs import PATIENCE, Shape, free_port, launch
from torch.multiprocessing.reductions import StorageWeakRef
from typer.testing import CliRunner

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.bench.scaling import (
    cost_model,
    dlrm,
    job_probe,
    kernel_probe,
    plain,
    plot,
    projection,
    rank_scheduler,
    reports,
    work,
    worlds,
)
from heterps.bench.scaling.reports import Host, Kernels, Links, Routing, Variant
from heterps.bench.scaling.traffic import Counters, Traffic, measured
from heterps.bench.scaling.traffic_simulator import TrafficSimulator
from heterps.bench.timing import BATCHES, WrongAnswerError
from heterps.cli import app
from heterps.comm.exchange import peer_link
from heterps.comm.job.communicator import job_of

pytestmark = pytest.mark.usefixtures("one_thread")
CPU = torch.device("cpu")
SMALL = ["--rank-batch-size", 48, "--batch-size", 50, "--steps", 8, "--hidden", 8]
STORED = Path(__file__).parent / "stored/reports"
SLOW_LINKS = Path(__file__).parents[2] / "examples/slow_links/scaling.sh"
COPY_US = {"none": 0.25, "bfloat16": 0.75, "int16": 1.0}
SPEEDS = ["--inner-gb-s", 100, "--inter-gb-s", 10, "--latency-us", 20]


def invoke(*line):
    return CliRunner().invoke(app, ["bench", *map(str, line)], catch_exceptions=False).stdout


def launched(shape, folder, *options):
    (script := folder / "bench.py").write_text(
        "import os, pathlib\n"
        "os.environ['NCCL_HOSTID'] = os.environ.get('RANK') or os.environ['OMPI_COMM_WORLD_RANK']\n"
        "import heterps.cli\n"
        f"assert pathlib.Path(heterps.__file__).samefile({heterps.__file__!r})\n"
        "heterps.cli.main()"
    )
    line = ["bench", "scaling", *SMALL, "--device", shape.device, *options]
    done = launch(
        shape.launcher, shape.ranks, script, *line, HETERPS_RANKS_PER_NODE=shape.layout[2]
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a whole run on two nodes of two ranks."""
    folder = tmp_path_factory.mktemp("scaling")
    outputs = ["--out", folder / "scaling.json", "--plot", folder / "scaling.svg"]
    (folder / "printed").write_text(launched(Shape("cpu", "torchrun", "2x2"), folder, *outputs))
    return folder


@pytest.fixture
def job_of_one(monkeypatch):
    settings = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def routing_file(tmp_path):
    """Its figures are chosen so that a key costs a whole microsecond."""
    kernels = Kernels(100, 1, False, COPY_US, Host(50, 300, 600, overlaps=True))
    report = Routing(
        "a card", "onehot16", 0.001, 66, 8, True, 1716, 5, 300, 5, 100, 400, 4, "", kernels
    )
    (path := tmp_path / "routing.json").write_text(reports.to_json(report))
    return path


one_job = pytest.mark.xdist_group("bench scaling")


@pytest.mark.slow
@one_job
def test_one_launch_gives_each_curve(saved):
    report = reports.load(saved / "scaling.json")
    assert [(runs[0].mode, runs[0].model) for runs in report.parts()] == [
        (mode, model) for mode in ("weak", "strong") for model in ("sparse", "dlrm")
    ]
    flat = ["flat", "flat bfloat16", "plain"]
    for runs in report.parts():
        assert [(run.ranks, run.nodes, str(run.variant)) for run in runs] == [
            *((1, 1, name) for name in ("two-level", "plain")),
            *((2, 1, name) for name in ("two-level", *flat)),
            *((4, 2, name) for name in ("two-level", "two-level bfloat16", *flat)),
        ]
        plain_us = {run.ranks: run.step_us for run in runs if run.variant.routing == "plain"}
        for run in runs:
            assert run.batch == (48 if run.mode == "weak" else 50 // run.ranks)
            assert run.samples_a_second == pytest.approx(run.ranks * run.batch / run.step_us * 1e6)
            ideal = run.ranks * runs[0].samples_a_second
            assert run.efficiency == pytest.approx(run.samples_a_second / ideal)
            if run.variant.routing != "plain":
                assert run.over_plain == pytest.approx(plain_us[run.ranks] / run.step_us)
            assert sum(run.phases_us.values()) < sum(run.stages_us.values())
    assert report.notes == ["Nodes share a machine, so the links between them are no real network."]


@pytest.mark.slow
@one_job
def test_phases_and_links_follow_the_routing(saved):
    runs = {(r.ranks, str(r.variant)): r for r in reports.load(saved / "scaling.json").parts()[0]}
    for case, within, between in [
        ((2, "two-level"), True, False),
        ((4, "two-level"), True, True),
        ((4, "flat"), False, True),
    ]:
        phases, links = runs[case].phases_us, runs[case].links
        assert (phases["inner_exchange"] > 0, phases["all_to_all"] > 0) == (within, between)
        assert links.inner_gb_s is None or not within
        assert links.inter_gb_s is None or between
        assert (links.latency_us > 0, links.rendezvous_us > 0) == (between, True)
    traffic, bytes_a_key = runs[4, "plain"].traffic, 8 + 2 * 4 * 16
    assert traffic.keys == traffic.distinct == traffic.hop_keys[0] == 48 * 26
    assert traffic.inner_bytes == pytest.approx(48 * 26 * bytes_a_key / 4, rel=0.1)
    assert traffic.inter_bytes == pytest.approx(48 * 26 * bytes_a_key / 2, rel=0.1)


@pytest.mark.slow
@one_job
def test_simulated_traffic_is_what_real_ranks_report(saved):
    workload = work.shaped("onehot16", batch=48)
    nodes = [
        TrafficSimulator((work.draw(workload, 2 * n + r, CPU) for r in (0, 1)), n) for n in (0, 1)
    ]
    runs = reports.load(saved / "scaling.json").parts()[0]
    for run in (run for run in runs if run.ranks > 1 and run.variant.routing != "plain"):
        routing, compression = dataclasses.astuple(run.variant)
        counted = [node.traffic(node.hops(run.ranks, routing), 16, compression) for node in nodes]
        for field in ("keys", "distinct", "hop_keys", "inner_bytes", "inter_bytes"):
            views = torch.tensor(
                [getattr(traffic, field) for traffic in counted[: run.nodes]], dtype=float
            )
            assert views.mean(0).tolist() == getattr(run.traffic, field)


@pytest.mark.parametrize(("routing", "compression"), [("two-level", "int16"), ("flat", None)])
def test_simulated_traffic_has_the_bytes_of_each_link(routing, compression):
    workload, nodes = work.shaped("multihot", batch=3), [[0, 1], [2, 3], [4, 5]]

    def hops_of(communicator):
        tables = work.Collection(workload, CPU, communicator, compression)
        numbers = work.draw(workload, communicator.rank, CPU)
        learner = work.Learner(tables, work.FixedGradient(workload, 0, CPU), numbers)
        for batch in range(BATCHES):
            learner.step(batch)
        return tables.comm.stats()["exchange"]["hops"]

    topology = heterps.Topology(nodes if routing == "two-level" else [[rank] for rank in range(6)])
    reported = on_local_ranks(6, CPU, hops_of, topology=topology)
    simulators = [
        TrafficSimulator((work.draw(workload, r, CPU) for r in members), n)
        for n, members in enumerate(nodes)
    ]
    for hop, views in enumerate(zip(*(node.hops(6, routing) for node in simulators), strict=True)):
        moved = torch.zeros(6, 6, dtype=torch.int64)
        for receiver, hops in enumerate(reported):
            for sender, payload in hops[hop]["bytes_by_rank"].items():
                moved[sender, receiver] = sum(payload.values())
        counted = torch.cat([view.bytes(workload.dim, compression) for view in views])
        assert counted.fill_diagonal_(0).tolist() == moved.tolist()
        received = torch.cat([view.keys for view in views]).sum(0)
        assert received.tolist() == [hops[hop]["keys_before_dedup"] for hops in reported]
    assert hop + 1 == len(reported[0])


def test_the_hops_of_unequal_nodes_end_together():
    everyone = [
        Counters(9, 6, hops, 3, moved, {})
        for hops, moved in [([6, 3], {1: 30, 2: 9}), ([6, 3], {0: 30}), ([6], {0: 3})]
    ]
    found = measured(everyone, 1, heterps.Topology([[0, 1], [2]]))
    assert found == Traffic(9, 6, [4, 4], inner_bytes=20, inter_bytes=4, balance=1.5)


@pytest.mark.slow
@one_job
def test_saved_json_gives_the_same_tables_and_a_plot_later(saved, tmp_path):
    printed = invoke("show", saved / "scaling.json", "--plot", tmp_path / "later.png")
    assert printed == (saved / "printed").read_text()
    assert all(part in printed for part in ("strong scaling, dlrm", "barrier", "dedup", "One rank"))
    assert "…" not in printed
    assert (tmp_path / "later.png").read_bytes().startswith(b"\x89PNG")
    assert "Strong scaling, whole DLRM" in (saved / "scaling.svg").read_text()


@pytest.mark.parametrize(
    "shape", [Shape("cpu", "mpirun", "1x2").param(), Shape("cuda", "torchrun", "2x1").param()]
)
def test_options_choose_what_runs(shape, tmp_path):
    choice = ["--ranks", 2, "--mode", "strong", "--model", "dlrm", "--compression", "int16"]
    report = json.loads(launched(shape, tmp_path, "multihot", *choice, "--json"))
    on_gpu = shape.device == "cuda"
    assert (report["library"], report["workload"]) == ("nccl" if on_gpu else "gloo", "multihot")
    second = (
        [Variant("two-level", "int16")] if on_gpu else [Variant("flat", c) for c in (None, "int16")]
    )
    assert [Variant(**run["variant"]) for run in report["runs"]] == [
        Variant("two-level", None),
        *second,
        Variant("plain", None),
    ]
    assert {(run["ranks"], run["mode"], run["model"]) for run in report["runs"]} == {
        (2, "strong", "dlrm")
    }


@pytest.mark.parametrize(
    ("owner", "name", "fault", "what"),
    [
        (heterps.Optimizer, "step", lambda *_: None, "two-level update"),
        (plain.PlainTables, "swap", lambda _, tensor, *__: tensor.flip(0) * 2 // 2, "plain output"),
        (dlrm.torch.optim.SGD, "step", lambda *_: None, "dense weights"),
    ],
)
def test_nothing_is_timed_if_an_answer_is_wrong(monkeypatch, job_of_one, owner, name, fault, what):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(WrongAnswerError, match=what):
        invoke("scaling", *SMALL, "--device", "cpu", "--model", "dlrm")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["sequence"], "workload 'sequence' is not offered"),
        (["--mode", "both"], "--mode is 'both'"),
        (["--compression", "fp8"], "--compression is 'fp8'"),
        (["--hidden", "8,0"], "--hidden is '8,0'"),
        (["--ranks", 0], "--ranks"),
        (["--ranks", 2], "the job has 1"),
        (["--out", "no/such/folder.json"], "can be written"),
        (["--plot", "picture.txt"], r"end it in \.png"),
    ],
)
def test_bad_options_of_bench_scaling_are_named(job_of_one, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        invoke("scaling", "--device", "cpu", *options)


@pytest.mark.parametrize("name", ["sequence", "ragged", "adam"])
def test_a_workload_that_cannot_be_checked_is_refused(name):
    with pytest.raises(ValueError, match=f"workload '{name}'"):
        invoke("routing", name, "--device", "cpu")


def test_scaling_needs_a_launcher_and_routing_refuses_one(request):
    with pytest.raises(ValueError, match="needs a job"):
        invoke("scaling")
    request.getfixturevalue("job_of_one")
    with pytest.raises(ValueError, match="no launcher"):
        invoke("routing")


def test_a_missing_matplotlib_is_reported_before_any_work(monkeypatch, job_of_one, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "matplotlib" else find(n)
    )
    with pytest.raises(heterps.BackendError, match=r"\[plot\]"):
        invoke("scaling", "--out", tmp_path / "s.json", "--plot", tmp_path / "s.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_routing_times_a_rank_whose_peers_send_real_keys(device, tmp_path):
    line = ["bench", "routing", "--ranks", "3", "--scale", "0.002", "--device", device]
    line += ["--out", str(tmp_path / "routing.json")]
    printed = run_python(f"from heterps.cli import app; app({line!r})")
    report = reports.load(tmp_path / "routing.json")
    assert "says nothing of NVLink" in " ".join(printed.split())
    assert (report.replayed, report.keys) == (device == "cuda", 131 * 26)
    assert report.received / 3 < report.owned < report.received < report.keys
    assert report.received == pytest.approx(report.distinct, rel=0.2)
    assert report.ratio == pytest.approx(report.routed_us / report.alone_us)
    kernels, on_gpu = report.kernels, device == "cuda"
    assert (kernels.host.overlaps, kernels.has_inner_link) == (on_gpu, not on_gpu)
    assert (kernels.alone_us == report.alone_us, list(kernels.copy_us)) == (on_gpu, list(COPY_US))


def test_routing_notices_gradients_that_do_not_arrive(monkeypatch):
    send_rows = peer_link._PeerHandle.send_rows

    def forgetful(self, channels, writers, *others, **options):
        writers = writers if self._link.own == 0 else [lambda _, to: to.zero_()]
        return send_rows(self, channels, writers, *others, **options)

    monkeypatch.setattr(peer_link._PeerHandle, "send_rows", forgetful)
    with pytest.raises(WrongAnswerError, match="the update"):
        kernel_probe.measure(work.shaped("onehot16", 0.001), CPU)
    monkeypatch.setattr(kernel_probe, "measure", lambda *_: None)
    with pytest.raises(WrongAnswerError, match="the update"):
        invoke("routing", "--ranks", 2, "--scale", 0.001, "--device", "cpu")


def test_ranks_that_take_turns_keep_no_output_of_an_earlier_step():
    order, workload = rank_scheduler.RankScheduler(CPU), work.shaped("onehot16", batch=4)

    def body(communicator):
        order.join(communicator)
        tables, head = (
            work.Collection(workload, CPU, communicator),
            work.FixedGradient(workload, 0, CPU),
        )
        learner = work.Learner(tables, head, work.draw(workload, communicator.rank, CPU))
        with order.taken():
            first, *_ = [StorageWeakRef(learner.step(b).untyped_storage()) for b in range(3)]
        return first.expired()

    with order.installed():
        assert on_local_ranks(2, CPU, body) == [True, True]


def test_ranks_that_take_turns_never_run_together():
    order, running, concurrent = rank_scheduler.RankScheduler(CPU), set(), []

    def body(communicator):
        order.join(communicator)
        with order.taken():
            for _ in range(3):
                running.add(communicator.rank)
                rank_scheduler.time.sleep(0.005)
                concurrent.append(len(running))
                running.remove(communicator.rank)
                communicator.barrier()
        return order.held_us

    with order.installed():
        assert min(on_local_ranks(3, CPU, body)) >= 15_000
    assert concurrent == [1] * 9


def test_the_kernel_probe_tells_each_cost_from_the_others(monkeypatch):
    """Real steps are taken, under a clock that only known costs move."""
    clock, step, tables_of = threading.local(), work.Learner.step, work.Collection.__init__
    each_key = {None: 5, "bfloat16": 8, "int16": 6}

    def noting(self, workload, device, group, compression):
        tables_of(self, workload, device, group, compression)
        self.compression = compression

    def received(tables):
        return tables.comm.stats()["exchange"]["hops"][0]["keys_before_dedup"]

    def charged(self, batch):
        exchange, large = self.tables.comm.stats()["exchange"], len(self.keys[0]) > 26
        before = exchange and received(self.tables)
        pooled = step(self, batch)
        us = 100_000 if large else 100
        if exchange:
            between = exchange["hops"][0]["between_nodes"]
            key_us = each_key[self.tables.compression] if between else 2
            us += (700 if between else 300) + large * key_us * (received(self.tables) - before)
        clock.now = getattr(clock, "now", 0) + us / 1e6
        return pooled

    monkeypatch.setattr(work.Collection, "__init__", noting)
    monkeypatch.setattr(work.Learner, "step", charged)
    time = types.SimpleNamespace(perf_counter=lambda: getattr(clock, "now", 0))
    monkeypatch.setattr(rank_scheduler, "time", time)
    found = kernel_probe.measure(work.shaped("onehot16", batch=64), CPU)
    assert dataclasses.astuple(found.host) == pytest.approx((100, 300, 700, False))
    assert (found.alone_us, found.key_us) == pytest.approx((100_000, 2), rel=0.05)
    assert found.copy_us == pytest.approx({"none": 3, "bfloat16": 9, "int16": 5}, rel=0.05)


def test_the_job_probe_takes_the_wait_for_the_slowest_rank_out_of_a_call(monkeypatch):
    def times_us(run, count, device):
        """Each rank is in turn the slower by 400 µs, and the other waits for it in the call."""
        for part in range(count):
            run(part)
        call_us = next(own.calls_us)
        halves = [500, call_us], [100, 400 + call_us]
        return (halves[own.rank] + halves[1 - own.rank]) * (count // 4)

    def probed(communicator):
        own.rank, own.calls_us = communicator.rank, iter([30, 30 + 2**20 / 2e3, 70])
        world = worlds.World(None, communicator, communicator)
        numbers = work.draw(workload, own.rank, CPU)
        probe = job_probe.JobProbe(world, workload, ["two-level"], numbers)
        probe.take_turn()
        return probe.finish()

    own, workload = threading.local(), work.shaped("onehot16", batch=2)
    monkeypatch.setattr(job_probe, "times_us", times_us)
    monkeypatch.setattr(worlds.World, "gather", lambda self, own: job_of(self.real).gather(own))
    for links, step_us in on_local_ranks(2, CPU, probed, topology=heterps.Topology([[0], [1]])):
        assert dataclasses.astuple(links["two-level"]) == pytest.approx((None, 2, 30, 0, 70))
        assert step_us == 1000


# A key is 12 bytes beside 2 rows of 64, or of 32 if they are compressed.
@pytest.mark.parametrize(
    ("size", "on_gpu", "expected"),
    [
        (
            (8, 1, Variant("two-level", None), 16),
            False,
            (1200, 0, 0, 0, 1200 + 125 * 2, 2 * 50 + 2 * 70),
        ),
        (
            (32, 4, Variant("two-level", "bfloat16"), 16),
            False,
            (1200, 150 * 77.2 / 76, 3 * 26, 125, 1325 + 375, 2 * 9050 + 2 * 76),
        ),
        (
            (32, 4, Variant("flat", None), 16),
            True,
            (
                1250,
                150 * 141.2 / 140,
                3 * 82,
                50,
                1600,
                2 * 6050 + 2 * 132 - 3146 - 150 * 141.2 / 140,
            ),
        ),
        (
            (32, 4, Variant("two-level", None), 16, True),
            True,
            (1250, 150 * 1.1 + 60, 3 * 26, 50, 1600, 0),
        ),
    ],
)
def test_the_model_is_the_documented_sum(size, on_gpu, expected):
    inter_bytes = 1e6 if size[1] > 1 else 0
    traffic = Traffic(900, 300, [300, 200], 4e6, inter_bytes, balance=1.5)
    kernels = Kernels(1000, 0.5, not on_gpu, COPY_US, Host(50, 3000, 6000, on_gpu))
    shape = cost_model.Shape(*size)
    found = cost_model.estimate(kernels, Links(100, 10, 20, 2, 70), 2, shape, traffic)
    assert dataclasses.astuple(found) == pytest.approx(expected)


@pytest.mark.parametrize(("option", "name"), [("--out", "p.json"), ("--plot", "p.pdf")])
def test_an_output_replaces_only_an_earlier_one(routing_file, tmp_path, monkeypatch, option, name):
    def overtaken(*arguments):
        path.write_bytes(foreign)
        return project(*arguments)

    (path := tmp_path / name).write_text("mine")
    line = ["project", routing_file, *SPEEDS, "--ranks", 8, option]
    with pytest.raises(ValueError, match="no benchmark wrote"):
        invoke(*line, path)
    assert path.read_text() == "mine"
    path.unlink()
    invoke(*line, path), invoke(*line, path)

    foreign, project = path.read_bytes() + b" ", projection.project
    monkeypatch.setattr(projection, "project", overtaken)
    with pytest.raises(ValueError, match="another process has written"):
        invoke(*line, path)
    assert path.read_bytes() == foreign


@pytest.mark.parametrize("times_us", [(21e3, 45e3), (19e3, 347e3)])
def test_the_plot_of_checks_has_tick_labels_that_can_be_read(times_us):
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    runs = [reports.Comparison(2, 2, Variant("flat", None), t, t, error=0) for t in times_us]
    axes = plot._panels(figure, 4)[-1]
    plot._checks(axes, [reports.Check("CPU", "onehot16", runs, notes=[])])
    figure.draw_without_rendering()
    low, high = axes.get_xlim()
    boxes = [
        label.get_window_extent()
        for label in axes.get_xticklabels(which="both")
        if label.get_text() and low <= label.get_position()[0] <= high
    ]
    assert len(boxes) >= 2
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_projection_does_not_replace_its_measurements(routing_file):
    with pytest.raises(ValueError, match="holds measurements"):
        invoke("project", routing_file, *SPEEDS, "--out", routing_file)


def test_a_projection_reaches_1024_ranks_and_says_what_it_is(routing_file, tmp_path):
    outputs = ["--out", tmp_path / "p.json", "--plot", tmp_path / "p.svg"]
    printed = invoke("project", routing_file, *SPEEDS, *outputs)
    report = reports.load(tmp_path / "p.json")
    assert "PROJECTED" in printed
    assert "checked against no run" in printed
    assert "not a measurement" in report.note
    assert "not a measurement" in (tmp_path / "p.svg").read_text()
    jobs = {(job.ranks, str(job.variant)): job for job in report.jobs}
    assert sorted({ranks for ranks, _ in jobs}) == [8 << power for power in range(8)]
    exact, halved, flat = (jobs[1024, n] for n in ("two-level", "two-level bfloat16", "flat"))
    assert exact.traffic.inter_bytes < flat.traffic.inter_bytes
    assert halved.traffic.inter_bytes == pytest.approx(exact.traffic.inter_bytes * 76 / 140)
    assert exact.projected.kernels_us == pytest.approx(100 + sum(exact.traffic.hop_keys))
    assert exact.projected.host_us == 0  # So a replay gains nothing, and pads its rows.
    padding_us = exact.traffic.balance * exact.traffic.inter_bytes * 12.8 / 140 / 10e3
    assert exact.projected_replay_us == pytest.approx(exact.projected_step_us + padding_us)
    assert report.given_links.rendezvous_us == report.given_links.latency_us == 20
    assert exact.projected_samples_a_second == pytest.approx(1024 * 66e6 / exact.projected.step_us)


@pytest.mark.slow
@one_job
def test_the_check_predicts_each_run_without_any_of_its_times(saved, tmp_path):
    def checked(path, *options):
        sizes = ["--ranks-per-node", 2, "--ranks", 4]
        return invoke("project", path, *SPEEDS, *sizes, "--check", path, *options)

    path, fields = saved / "scaling.json", json.loads((saved / "scaling.json").read_text())
    for run in fields["runs"]:
        if (run["ranks"], run["nodes"], run["variant"]["routing"]) != (2, 1, "two-level"):
            run.update(step_us=1, samples_a_second=1, stages_us={}, phases_us={})
    (untimed := tmp_path / "untimed.json").write_text(json.dumps(fields))
    report, blind = (json.loads(checked(each, "--json")) for each in (path, untimed))
    assert report["jobs"] == blind["jobs"]
    assert {job["projected_replay_us"] for job in report["jobs"]} == {None}
    (check,), (blind_check,) = report["checks"], blind["checks"]
    assert "no real network" in check["notes"][0]
    assert report["kernel_notes"] == check["notes"]
    runs = reports.load(path).parts()[0]
    routed = [run.step_us for run in runs if run.ranks > 1 and run.variant.routing != "plain"]
    assert [comparison["measured_us"] for comparison in check["comparisons"]] == routed[1:]
    for comparison, other in zip(check["comparisons"], blind_check["comparisons"], strict=True):
        assert comparison["projected_us"] == other["projected_us"]
        assert comparison["error"] == pytest.approx(
            comparison["projected_us"] / comparison["measured_us"] - 1
        )
    printed = checked(path, "--check", path, "--plot", tmp_path / "checked.png")
    assert f"{comparison['error']:+.0%}" in printed
    assert "Over all checks" in printed
    assert "…" not in printed


@pytest.mark.parametrize(
    ("kind", "figure"), [("scaling", "44.1"), ("routing", "3,744"), ("projection", "-48%")]
)
def test_a_report_without_probes_is_shown_but_not_projected(kind, figure):
    assert figure in invoke("show", STORED / f"{kind}.json")
    if kind != "projection":
        with pytest.raises(ValueError, match=f"run `heterps bench {kind}` again"):
            invoke("project", STORED / f"{kind}.json", *SPEEDS)


@pytest.mark.slow
def test_the_example_runs_on_slowed_links_and_removes_its_namespaces(tmp_path):
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        (pytest.fail if os.environ.get("HETERPS_TEST_ALL") else pytest.skip)("needs iproute2, root")
    line = [SLOW_LINKS, 2, 1, "800mbit", *SMALL, "--ranks", 2, "--out", tmp_path / "slow.json"]
    line += ["--mode", "weak", "--model", "sparse", "--routing", "two-level"]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(list(map(str, line)), env=os.environ | {"PATH": path}) as script:
        try:
            assert script.wait(PATIENCE) == 0
        finally:
            script.terminate()
    assert f"heterps-{script.pid}" not in subprocess.check_output(["ip", "netns"], text=True)
    check = cost_model.check(reports.load(tmp_path / "slow.json"))
    assert [(each.nodes, str(each.variant)) for each in check.comparisons] == [
        (2, "two-level"),
        (2, "two-level bfloat16"),
    ]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--ranks", 12], "whole nodes"),
        (["--inter-gb-s", 0], "--inter-gb-s is 0"),
        (["--latency-us", "nan"], "--latency-us is nan"),
        (["--rendezvous-us", -1], "--rendezvous-us is -1"),
        (["--check", "routing.json"], "give the JSON of `heterps bench scaling`"),
    ],
)
def test_bad_options_of_a_projection_are_named(routing_file, monkeypatch, options, complaint):
    monkeypatch.chdir(routing_file.parent)
    with pytest.raises(ValueError, match=complaint):
        invoke("project", routing_file, *SPEEDS, *options)


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-9], lambda text: f"[{text}]", lambda text: text.replace("66", '"66"')],
)
def test_a_file_that_is_no_report_is_named(routing_file, damage):
    routing_file.write_text(damage(routing_file.read_text()))
    with pytest.raises(ValueError, match=r"routing\.json is not the JSON of"):
        invoke("show", routing_file)
