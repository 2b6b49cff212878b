"""A rank that leaves serves its shard for as long as a peer may read it, and no longer."""

import os
import socket
import threading
import time

import jobs
import pytest
import torch

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job import wire
from heterps.comm.job.communicator import job_of

CPU = torch.device("cpu")

# With this timeout, a wait that should not be outlasts the test's patience.
START = """
import gc, os, sys, time, torch, torch.distributed as dist, heterps
from contextlib import closing
job = heterps.init(device="cpu", timeout=3000)
model = heterps.Embedding(2, name="t")
model(torch.arange(100))
"""

READS_LATE = """
if job.rank:
    {}
else:
    time.sleep(1)
    print(len(model.state_dict()["tables.t.keys"]), "rows")
"""

LEAVING = {
    "forked": "del model; gc.collect(); dist.destroy_process_group(); sys.exit(0)",
    "torchrun": "job.close()",
    "mpirun": "pass",
}


@pytest.mark.parametrize("launcher", LEAVING)
def test_rank_0_reads_a_peer_that_has_come_to_its_end(launcher):
    if launcher == "mpirun" and not jobs.has_mpi():
        pytest.skip("needs Open MPI")
    done = jobs.launch(launcher, 2, "-c", START + READS_LATE.format(LEAVING[launcher]))
    assert (done.returncode, done.stdout) == (0, "100 rows\n"), done.stderr


# Rank 1 must go while rank 0 is still there. Its forked child must not keep its socket open.
FAILS = """
process = job.all_reduce(torch.tensor(os.getpid() * job.rank)).item()
if job.rank:
    if not os.fork():
        os.close(1), os.close(2), time.sleep(20), os._exit(0)
    {}
while os.path.exists(f"/proc/{{process}}/exe"):
    time.sleep(0.01)
try:
    model.state_dict()
except heterps.PeerError as error:
    print(error, len(heterps.local_state_dict(model)["tables.t.keys"]))
"""


@pytest.mark.parametrize(
    "failure", ["sys.exit(1)", "1 / 0", "with closing(job): 1 / 0", "os.kill(os.getpid(), 9)"]
)
def test_a_rank_that_fails_leaves_at_once_and_its_peer_keeps_its_own_rows(failure):
    done = jobs.launch("forked", 2, "-c", START + FAILS.format(failure))
    message, _, rows = done.stdout.rpartition(" ")
    assert "rank 1, which has exited" in message, done.stderr
    assert "heterps.save" in message
    assert "heterps.local_state_dict" in message
    assert 30 < int(rows) < 70


@pytest.mark.parametrize("call", ["model(torch.arange(9))", "dist.all_reduce(torch.ones(1))"])
def test_a_peer_that_waits_for_a_rank_at_its_end_raises_without_the_timeout(call):
    code = f"""
heterps.comm.job.shard_server._STRANDED_SECONDS = 0.2
try:
    job.rank or {call}
except (heterps.PeerError, RuntimeError):
    print("raised")
"""
    done = jobs.launch("forked", 2, "-c", START + code)
    assert (done.returncode, done.stdout) == (0, "raised\n"), done.stderr


def build(job):
    return job, heterps.Embedding(2, name="t", group=job)


def test_close_waits_no_longer_than_the_timeout_and_then_ends_the_thread():
    (first, module), (_, other) = on_local_ranks(2, CPU, build, 60)
    thread = job_of(first).shard_server._thread
    job_of(first).watchdog.seconds = 0.1
    first.close()
    assert not thread.is_alive()
    with pytest.raises(heterps.StateError, match=r"is closed.*heterps.local_state_dict"):
        module.state_dict()
    with pytest.raises(heterps.PeerError, match="rank 0, which has exited, has called close"):
        other.state_dict()


def test_a_reader_gives_up_on_a_rank_that_stays_in_a_call():
    (first, module), (_, other) = on_local_ranks(2, CPU, build, 60)
    job_of(first).watchdog.seconds, entered, done = 0.2, threading.Event(), threading.Event()

    def hold():
        with other.comm._engine.guard:
            entered.set()
            done.wait(60)

    (holder := threading.Thread(target=hold)).start()
    assert entered.wait(60)
    with pytest.raises(heterps.PeerError, match=r"rank 1, which did not finish its call"):
        module.state_dict()
    done.set(), holder.join()
    job_of(first).watchdog.seconds = 60
    assert len(module.state_dict()["tables.t.keys"]) == 0


def test_on_one_machine_it_listens_on_loopback_and_answers_only_with_the_token():
    (first, _), _ = on_local_ranks(2, CPU, build, 60)
    host, port, token = job_of(first).shard_server._peers[1]
    assert host == "127.0.0.1"

    def ask(token):
        with socket.create_connection((host, port), 60) as link:
            wire.send(link, ({}, ()), deadline := time.monotonic() + 60, token.encode())
            return wire.receive(link, deadline)[0]

    with pytest.raises(ConnectionError):
        ask(os.urandom(32).hex())
    assert ask(token)["is_done"] is False


def test_between_machines_it_listens_on_the_interface_that_gloo_uses(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,other")
    monkeypatch.delattr(socket, "gethostname")
    with wire.listen(loopback=False, peers=2) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"
