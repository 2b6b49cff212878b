"""A rank is killed or paused in an allreduce. The others must raise in time, and name it."""

import os
import re
import signal
import time

import pytest
import torch
from helpers import in_own_process, rank_7_was_late
from jobs import NCCL_WITHIN_NODES, TIMEOUTS, Job, Shape, time_to_find, timeout_for
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps.backend import backend_for
from heterps.backend.allreduce_ops import Message
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.dense import reducer
from heterps.comm.dense.workspace import LibraryAllreduce, Workspace
from heterps.comm.exchange.peer_link import BarrierKind
from heterps.comm.job.watchdog import Heartbeat, Watchdog

MAX_BYTES = 2**16
# What the error must say, and the call at whose start the victim stops.
MOMENTS = {
    "before set-up": ("set-up of CustomAllreduce", reducer.Reducer, "__init__"),
    "in set-up": ("CustomAllreduce|all_reduce", Workspace, "run"),
    "before a call": ("all_reduce", heterps.CustomAllreduce, "all_reduce"),
    "in a call": ("all_reduce", Workspace, "run"),
    "in a norm": ("all_reduce", Workspace, "run"),
    "in the library": ("all_reduce", LibraryAllreduce, "all_reduce"),
    "in the hook": ("all_reduce", Workspace, "run"),
    "before a replay": ("all_reduce", torch.cuda.CUDAGraph, "replay"),
}


def rehearsed(job, communicator, moment, ones):
    """A function that makes the moment's call, and that has worked once."""
    if "set-up" in moment:
        heterps.CustomAllreduce(job.communicator)  # Compiling must not count as a delay.
        return lambda: heterps.CustomAllreduce(communicator)
    allreduce = heterps.CustomAllreduce(communicator, max_bytes=MAX_BYTES)
    # Between nodes, every call has a part for the library.
    tensor = ones if moment == "in the library" and job.layout[0] == "1" else ones[:1024]
    graph, model = None, None
    if moment == "before a replay":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            allreduce.all_reduce(tensor, "mean")
    elif moment == "in the hook":
        model = DistributedDataParallel(torch.nn.Linear(1024, 1, device=job.device))
        model.register_comm_hook(allreduce, heterps.allreduce_hook)

    def call():
        if graph:
            graph.replay()
        elif model:
            model(tensor).backward()
        elif moment == "in a norm":
            allreduce.all_reduce_rms_norm(torch.zeros_like(tensor), tensor, tensor.clone())
        else:
            allreduce.all_reduce(tensor, "mean")
        backend_for(job.device).runtime.synchronize()  # It returns only if nothing spins on.
        allreduce.check()

    call(), call()
    return call


def outlive(job, victim, moment, fate):
    """The error, and how long it took to come."""
    ones = torch.ones(MAX_BYTES, device=job.device)
    if moment == "in a norm":
        rehearsed(job, job.communicator, moment, ones)  # As above.
    communicator = job.new_communicator(timeout_for(fate, job.device))
    call = rehearsed(job, communicator, moment, ones)
    communicator.barrier()
    if job.rank == victim:
        job.patch.setattr(*MOMENTS[moment][1:], lambda *_: job.strike(fate))

    def call_for_ever():
        while True:
            call()

    with pytest.raises(heterps.PeerError) as caught:
        call_for_ever()
    seconds = job.since_strike()
    assert moment == "in the library" or (ones == 1).all()
    with pytest.raises(heterps.PeerError, match="Restart the job"):
        communicator.barrier() if moment == "in the hook" else call()  # DDP cannot go on at all.
    return str(caught.value).split(". Rank")[0], seconds


KILL, PAUSE = signal.SIGKILL, signal.SIGSTOP
CASES = [
    *(("cpu", "1x3", moment, KILL) for moment in list(MOMENTS)[:-1]),
    *(("cpu", "2x2", moment, KILL) for moment in ("in set-up", "in a call", "in the library")),
    ("cpu", "1x2", "in a call", KILL),
    ("cpu", "2x1", "in a call", KILL),
    *(("cpu", "1x2", moment, PAUSE) for moment in ("in set-up", "before a call", "in a call")),
    *(("cpu", "2x2", moment, PAUSE) for moment in ("in a call", "in the library")),
    ("cpu", "2x1", "in the library", PAUSE),
    ("cuda", "1x2", "in set-up", KILL),
    ("cuda", "1x2", "before a call", PAUSE),
    ("cuda", "1x2", "in the hook", KILL),
    ("cuda", "1x2", "in the library", PAUSE),
    ("cuda", "1x4", "before a call", KILL),
    ("cuda", "1x4", "before a replay", PAUSE),
    ("cuda", "1x4", "in a norm", KILL),
    ("cuda", "2x1", "before a replay", PAUSE),
    ("cuda", "2x2", "in the library", KILL),
    ("cuda", "2x2", "before a replay", KILL),
]


@pytest.mark.parametrize(
    ("shape", "moment", "fate", "victim"),
    [
        pytest.param(
            shape := Shape(device, "forked", layout),
            moment,
            fate,
            number % shape.ranks,
            id="-".join((device, layout, moment, fate.name)),
            marks=shape.param(
                slow=layout == "1x3" or (device, layout, fate) == ("cpu", "2x1", KILL)
            ).marks,
        )
        for number, (device, layout, moment, fate) in enumerate(CASES)
    ],
)
def test_survivors_raise_by_the_deadline_and_leave_nothing_behind(shape, moment, fate, victim):
    with Job(shape, environment=NCCL_WITHIN_NODES) as job:
        job.start(outlive, victim=victim, moment=moment, fate=fate)
        messages, seconds = zip(*job.results(set(range(shape.ranks)) - {victim}), strict=True)
        assert max(seconds) < time_to_find(fate, shape.device)
        assert all(re.search(MOMENTS[moment][0], message) for message in messages), messages
        # Between nodes, a rank may time out on another survivor, and names that one.
        named = [f"rank {victim}" in message for message in messages]
        assert (all if shape.layout[0] == "1" or fate == KILL else any)(named), messages
        assert job.stop(without=victim) == [0] * (shape.ranks - 1)
    assert not [name for name in os.listdir("/dev/shm") if "heterps" in name]


def lose_a_stream(count):
    """The last rank comes only after the others have given up. Returns what each raised."""
    device, message = torch.device("cuda", 0), Message(0, torch.float32, 1024)
    backend_for(device).runtime.kernel(message.kernel, message.format(count))

    def prepare(communicator):
        communicator.timeout = 2  # For the kernels alone.
        allreduce = heterps.CustomAllreduce(communicator, one_shot_bytes=0)
        torch.empty(2, 100, 1024, device=device)  # Now torch has the memory for the result.
        return allreduce, torch.cuda.current_stream(), torch.ones(2, 100, 1024, device=device)

    ranks, errors = on_local_ranks(count, device, prepare, 120), []
    for some in (ranks[:-1], ranks[-1:]):
        outs = []
        for allreduce, stream, (x, residual) in some:
            with torch.cuda.stream(stream):
                outs.append(allreduce.all_reduce_rms_norm(x, residual, x[0]))
        for (allreduce, _, tensors), out in zip(some, outs, strict=True):
            with pytest.raises(heterps.PeerError) as caught:
                allreduce.close()
            errors.append(str(caught.value).split(". Rank")[0])
            assert (tensors == 1).all()
            assert out.isnan().all()
    return errors


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_streams_give_up_on_a_rank_and_tell_it_when_it_comes(gpu, count):
    late = f"rank {count - 1} did not reach a barrier of all_reduce_rms_norm() within the timeout"
    errors = in_own_process(lose_a_stream, count)
    assert [message.startswith(late) for message in errors] == [True] * count, errors


def test_a_cpu_rank_that_comes_too_late_is_told_so():
    def prepare(communicator):
        allreduce = heterps.CustomAllreduce(communicator)
        allreduce._reducer.uses_rendezvous = False
        return allreduce

    for allreduce in on_local_ranks(2, torch.device("cpu"), prepare, TIMEOUTS["cpu"]):
        with pytest.raises(heterps.PeerError, match="rank 1 did not reach a barrier of all_reduce"):
            allreduce.all_reduce(ones := torch.ones(9))
        assert (ones == 1).all()


def add_after_a_missed_meeting(job):
    allreduce = heterps.CustomAllreduce(job.new_communicator(TIMEOUTS[job.device]))
    ones, run = torch.ones(5000, device=job.device), Workspace.run

    def miss(workspace, *arguments):  # A GPU's host is ahead, and does not know yet.
        workspace.fault._memory.fill_(rank_7_was_late(BarrierKind.ALL_REDUCE))
        run(workspace, *arguments)

    def call():
        allreduce.all_reduce(ones)
        allreduce.synchronize()

    if job.rank == 0:
        job.patch.setattr(Workspace, "run", miss)
        call()
    else:
        with pytest.raises(heterps.PeerError, match="rank 7 did not reach a barrier of all_reduce"):
            call()
    assert (ones == 1).all()
    job.communicator.barrier()


def test_another_node_does_not_take_sums_that_lack_a_rank(device):
    with Job(Shape(device, "forked", "2x1")) as job:
        job.run(add_after_a_missed_meeting)


def test_a_replay_is_aborted_only_if_it_stays_in_one_collective(monkeypatch):
    watchdog = Watchdog(0, 10, torch.device("cpu"))
    words, clock = torch.zeros(2, dtype=int).numpy(), [0]
    watchdog.watch_replays(Heartbeat(words, "rank 1 did not finish"))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def after(seconds, written=None):
        clock[0] += seconds
        words[:] = words if written is None else written
        watchdog.inspect()
        return watchdog.failure

    assert not any([after(99), after(99, (1, 1)), after(9), after(9, (1, 1)), after(9, (1, 0))])
    assert not any([after(99), after(1, (1, 1)), after(9)])
    assert after(2).startswith("rank 1 did not finish within the timeout of 10 s")
