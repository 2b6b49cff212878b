"""What a rendezvous carries, and what its errors say of a rank that is alone in a call."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import heterps
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job.communicator import job_of
from heterps.comm.job.leader_links import LeaderLinks
from heterps.comm.job.rendezvous import Rendezvous
from heterps.comm.job.watchdog import Watchdog

CPU, KEYS = torch.device("cpu"), torch.arange(50)
TWO_NODES = heterps.Topology([[0, 1], [2, 3]])


def test_nine_values_arrive_in_the_order_of_ranks_from_nodes_that_interleave():
    def values_of(rank):
        return (*range(rank, rank + 7), -(2**63), 2**63 - 1 - rank)

    def call(communicator):
        rendezvous = job_of(communicator).rendezvous
        return rendezvous.call("a call", values=values_of(communicator.rank)), rendezvous.call("")

    answers = on_local_ranks(5, CPU, call, 60, heterps.Topology([[0, 3], [1, 4], [2]]))
    assert answers == [([values_of(rank) for rank in range(5)], [()] * 5)] * 5


def test_leaders_swap_messages_that_are_larger_than_their_sockets_buffers():
    size, links = 2**24, [{}, {}, {}]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for a, b in ((0, 1), (0, 2), (1, 2)):
            links[a][b] = socket.create_connection(listener.getsockname())
            links[b][a] = listener.accept()[0]

    def swap(rank):
        own = LeaderLinks(links[rank], Watchdog(rank, 60, CPU))
        parts = {peer: memoryview(bytearray(size)) for peer in links[rank]}
        assert own.swap(bytes([rank + 1]) * size, parts, time.monotonic() + 60) == {}
        return [bytes(part) == bytes([peer + 1]) * size for peer, part in parts.items()]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(swap, range(3))) == [[True, True]] * 3


def evaluate(table, _):
    table.eval()(KEYS)


def preview(table, _):
    with torch.no_grad():
        table(KEYS)


def save(table, folder):
    heterps.save(folder / "saved", table)


LONE_CALLS = [
    (evaluate, r"Rank 0 was alone in evaluating, .* heterps\.for_inference"),
    (preview, r"Rank 0 was alone in evaluating, .* heterps\.for_inference"),
    (save, r"Rank 0 was alone in saving, .* model\.state_dict\(\)"),
]


@pytest.mark.parametrize(("call", "words"), LONE_CALLS)
def test_ranks_that_are_out_of_step_all_say_who_was_alone(call, words, tmp_path, one_thread):
    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        with pytest.raises(heterps.PeerError, match=f"out of step.*{words}"):
            table(KEYS) if communicator.rank else call(table, tmp_path)

    on_local_ranks(4, CPU, run, 60, TWO_NODES)


@pytest.mark.parametrize(
    ("call", "words", "callers"),
    [(*LONE_CALLS[0], [0]), (*LONE_CALLS[2], [0]), (evaluate, r"rank 3 did(?!.*alone)", [0, 1, 2])],
)
def test_a_timeout_says_whether_the_rank_was_alone(call, words, callers, tmp_path, one_thread):
    done = threading.Barrier(4)

    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        done.wait()
        job_of(communicator).watchdog.seconds = 0.5
        try:
            if communicator.rank in callers:
                with pytest.raises(heterps.PeerError, match=words):
                    call(table, tmp_path)
        finally:
            done.wait()

    on_local_ranks(4, CPU, run, 60, TWO_NODES)


@pytest.mark.parametrize("nodes", [[[0, 1]], [[0], [1]]], ids=["one node", "two nodes"])
@pytest.mark.parametrize("has_timed_out", [False, True])
def test_a_peer_that_gives_up_leaves_a_rank_alone_only_by_a_timeout(nodes, has_timed_out):
    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        communicator.barrier()
        if communicator.rank == 0:
            with pytest.raises(heterps.PeerError, match=r"^rank 1 has given up") as raised:
                evaluate(table, None)
            return str(raised.value)
        time.sleep(0.3)
        watchdog = job_of(communicator).watchdog
        return watchdog.fail(f"rank 0 did not come {watchdog.overdue()}" if has_timed_out else "no")

    message = on_local_ranks(2, CPU, run, 60, heterps.Topology(nodes))[0]
    assert ("alone in evaluating" in message, "heterps.join" in message) == (has_timed_out,) * 2


def test_a_rank_whose_leader_fails_in_the_same_call_was_not_alone(monkeypatch, one_thread):
    def give_up(rendezvous, *_):
        raise rendezvous._watchdog.fail(f"rank 2 did not come {rendezvous._watchdog.overdue()}")

    def run(communicator):
        table = heterps.Embedding(4, name="t", group=communicator)
        if not ready.wait():
            monkeypatch.setattr(Rendezvous, "_between_leaders", give_up)
        ready.wait()
        with pytest.raises(heterps.PeerError) as raised:
            evaluate(table, None)
        return str(raised.value)

    ready = threading.Barrier(4)
    assert [text for text in on_local_ranks(4, CPU, run, 60, TWO_NODES) if "alone" in text] == []


def test_a_closed_leader_is_reported_while_another_is_late():
    raised = threading.Event()

    def run(communicator):
        if communicator.rank == 1:
            communicator.close()
        elif communicator.rank == 2:
            assert raised.wait(20)
        else:
            with pytest.raises(heterps.PeerError, match=r"^rank 1 has exited or called close"):
                communicator.barrier()
            raised.set()

    on_local_ranks(3, CPU, run, 60, heterps.Topology([[0], [1], [2]]))
