"""A server whose tables are spread over ranks."""

import os
import signal
import time

import jobs
import pytest
from servers import Readers, Server, Trained, Versions, refusal_at_start, until, version_of

import heterps
from heterps.comm.exchange.peer_link import Barrier

needs_mpi = pytest.mark.skipif(not jobs.has_mpi(), reason="needs Open MPI")


@pytest.mark.parametrize(
    ("launcher", "ranks", "each_node"),
    [
        ("torchrun", 2, 2),
        pytest.param("mpirun", 2, 2, marks=needs_mpi),
        ("forked", 3, 3),
        ("forked", 4, 2),
    ],
)
def test_the_ranks_serve_the_trained_rows_and_save(tmp_path, device, launcher, ranks, each_node):
    model = Trained(tmp_path / "model", device)
    job = {"launcher": launcher, "ranks": ranks, "HETERPS_RANKS_PER_NODE": str(each_node)}
    with Server(model.path, "--writable", device=device, **job) as server:
        model.check(client := server.client())
        client.erase("user", [7])
        assert client.save() == version_of(model.path)
        assert len(list(model.path.glob("parts-*/table0-*-rows*"))) == ranks
        assert server.log.count("Listening") == 1
        client.erase("user", [0])
        server.signal()
        server.ended()
        assert server.log.count("saved version") == 2
        server.forget_log()  # A launcher tells of the signal in its own way.


def test_the_ranks_take_deltas_and_reloads_under_load(tmp_path, device):
    (watched := tmp_path / "watched").mkdir()
    versions = Versions(tmp_path, rows=100_000 if device == "cpu" else 1000)
    with Server(versions.save("base"), "--watch", watched, ranks=2, device=device) as server:
        with Readers(server, versions, 4) as readers:
            for number in range(6):
                path = versions.save(f"{number}{'n' * 240}", delta=number % 3 < 2)
                (part := max(path.glob("parts-*/table1*"))).rename(tmp_path / "held")
                path = path.rename(watched / path.name)
                until(lambda: server.metric("heterps_versions_refused_total") > number)  # noqa: B023
                (tmp_path / "held").rename(path / part.parent.name / part.name)
                server.wait_to_serve(path)
                readers.wait_for_more(20)
        assert len(readers.seen) == 7
        server.stop()


def test_idle_ranks_outlast_their_deadline(model):
    with Server(model.path, "--timeout", 3, ranks=2) as server:
        time.sleep(4)
        model.check(server.client())


@pytest.mark.parametrize("each_node", [1, 3])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "paused"])
def test_a_lost_rank_makes_the_server_unready_and_its_calls_fail(model, device, each_node, fate):
    if (device, fate) == ("cuda", signal.SIGSTOP):
        pytest.skip("a paused process may hold the GPU that the others share")
    # A dead rank must be found at once, and not by this deadline.
    timeout = 600 if fate == signal.SIGKILL else jobs.TIMEOUTS[device]
    job = {"ranks": 3, "device": device, "HETERPS_RANKS_PER_NODE": str(each_node)}
    with Server(model.path, "--writable", "--timeout", timeout, **job) as server:
        (client := server.client()).erase("user", [7])
        server.signal(fate, rank=2)
        until(lambda: not client.ready())
        for call in (client.find, client.erase):
            with pytest.raises(heterps.ServerError, match=r"rank 2.*restart the server") as caught:
                call("user", [0])
            assert caught.value.status == 503
        assert server.ask("/v2/health/live")[0] == 200
        server.signal()
        until(lambda: server.codes[:2] == [1, 1])
        assert "1 writes were not saved, and a restart replays" in server.log
    with Server(model.path, "--writable", device=device) as server:
        assert server.client().find("user", [7, 0])[1].tolist() == [False, True]


def test_the_requests_in_progress_fail_when_a_rank_dies(tmp_path):
    versions = Versions(tmp_path)

    def kill_under_load(server):
        with Readers(server, versions, 8) as readers:
            server.signal(signal.SIGKILL, rank=1)
            readers.wait_for_more(10**6)

    server = Server(versions.save("base"), "--timeout", 600, ranks=2)
    with server, pytest.raises(heterps.ServerError, match="rank 1"):
        kill_under_load(server)


def die_at_a_barrier(cue, passed):
    meet, calls = Barrier.__call__, []

    def meeting(*arguments):
        if os.environ["RANK"] == "1" and cue.exists():
            if len(calls) == passed:
                os.kill(os.getpid(), signal.SIGKILL)
            calls.append(arguments)
        meet(*arguments)

    Barrier.__call__ = meeting


@pytest.mark.parametrize("passed", [0, 1], ids=["keys", "rows"])
def test_a_rank_that_dies_within_a_lookup_is_found_at_once(model, tmp_path, device, passed):
    job = {"ranks": 2, "device": device, "prepare": (die_at_a_barrier, tmp_path / "cue", passed)}
    with Server(model.path, "--timeout", 600, **job) as server:
        (tmp_path / "cue").touch()
        with pytest.raises(heterps.ServerError, match=r"rank 1.*restart the server") as caught:
            server.client().find("user", model.KEYS)
        assert (caught.value.status, server.client().ready()) == (503, False)
        server.signal()
        assert server.ended() == [1, -signal.SIGKILL]


def test_the_others_end_when_rank_0_dies_or_cannot_start(model, tmp_path):
    with Server(model.path, "--timeout", 600, ranks=2) as server:
        server.signal(signal.SIGKILL)
        assert server.ended() == [-signal.SIGKILL, 1]
    assert "there is no checkpoint" in refusal_at_start(tmp_path / "none", ranks=2)
    assert "--token-file" in refusal_at_start(model.path, "--token-file", __file__, ranks=2)
