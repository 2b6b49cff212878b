import json
import os
import signal
import sys
import time
from types import SimpleNamespace

import jobs
import psutil
import pytest
from test_bench_and_doctor import invoke

from heterps.bench.serve import comparison, load, scoring, servers
from heterps.bench.timing import WrongAnswerError

pytestmark = pytest.mark.usefixtures("threads")

WHOLE = "bench serve --rows 2000 --keys 64 --connections 1 --connections 3 --seconds 0.1"
LINE = f"{WHOLE} --only rows"


@pytest.fixture
def forked_servers(monkeypatch):
    monkeypatch.setattr(servers, "sys", SimpleNamespace(executable=jobs.forked.executable()))


@pytest.mark.skipif(
    not (servers.has_redis() or os.environ.get("HETERPS_TEST_ALL")), reason="needs redis-server"
)
@pytest.mark.usefixtures("forked_servers")
def test_the_server_is_set_beside_a_constant_reply_and_redis(device):
    report = json.loads(invoke(f"{LINE} --device {device} --json"))
    results = {(result["server"], result["connections"]): result for result in report["results"]}
    assert len(results) == 6
    assert all(0 < result["p50_us"] <= result["p99_us"] for result in results.values())
    ours, constant, redis = (
        max(results[name, count]["requests_a_second"] for count in (1, 3))
        for name in (comparison.HETERPS, comparison.CONSTANT, comparison.REDIS)
    )
    assert report["share_of_constant"] == pytest.approx(ours / constant)
    assert report["times_redis"] == pytest.approx(ours / redis)
    logged, unlogged = (result["requests_a_second"] for result in report["pushes"])
    assert report["share_of_no_wal"] == pytest.approx(logged / unlogged)


@pytest.mark.usefixtures("forked_servers")
def test_with_no_redis_the_benchmark_says_what_to_install(monkeypatch):
    monkeypatch.setattr(servers, "has_redis", lambda: False)
    assert "install redis-server" in " ".join(invoke(f"{LINE} --device cpu").split())


@pytest.mark.usefixtures("forked_servers")
def test_scoring_is_set_beside_the_same_model_in_process(device):
    report = json.loads(invoke(f"{WHOLE} --device {device} --json"))
    results = {(result["server"], result["connections"]): result for result in report["scoring"]}
    best = max(results[scoring.SERVED, count]["requests_a_second"] for count in (1, 3))
    share = best / results[scoring.IN_PROCESS, 1]["requests_a_second"]
    assert report["share_of_in_process"] == pytest.approx(share)
    assert report["scoring_p99_us"] == results[scoring.SERVED, 1]["p99_us"]
    assert report["share_of_constant"] > 0


@pytest.mark.slow
def test_sigterm_leaves_no_server_and_no_file(tmp_path):
    line = [sys.executable, "-m", "heterps", *LINE.split(), "--device", "cpu", "--seconds", "120"]
    with psutil.Popen(line, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while len(started := process.children()) < 2:
            assert process.poll() is None
            time.sleep(0.05)
        assert list(tmp_path.glob("heterps-bench-*"))
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not any(child.is_running() for child in started)
    assert not list(tmp_path.glob("heterps-bench-*"))


@pytest.mark.usefixtures("forked_servers")
def test_a_wrong_reply_is_not_timed(monkeypatch):
    ask = load.ask
    monkeypatch.setattr(load, "ask", lambda connection, keys: ask(connection, keys[::-1]))
    with pytest.raises(WrongAnswerError, match="reply of heterps"):
        invoke(f"{LINE} --device cpu")


@pytest.mark.usefixtures("forked_servers")
def test_scores_of_another_user_are_not_timed(monkeypatch):
    whole = scoring._whole
    monkeypatch.setattr(
        scoring, "_whole", lambda given: whole((given[0] | {"user0": given[0]["user1"]}, given[1]))
    )
    with pytest.raises(WrongAnswerError, match="reply of heterps predict"):
        invoke(f"{WHOLE} --only scoring --device cpu")
