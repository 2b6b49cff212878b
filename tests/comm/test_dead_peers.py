"""A rank is killed or paused. The others must raise by the deadline, and name it."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid

import pytest
import torch
from helpers import assert_same_bits, copied_state, rank_7_was_late, run_python
from jobs import LAYOUTS, SLACK, TIMEOUTS, Job, Shape, with_jobs

import heterps
from heterps.backend import backend_for
from heterps.backend.structs import FaultWord
from heterps.comm.exchange.peer_link import BarrierKind, lose_peer
from heterps.comm.job.process_groups import ProcessGroupFactory
from heterps.comm.job.watchdog import Watchdog
from heterps.engine.route_handle import RouteHandle
from heterps.engine.router import Router

MOMENTS = {
    "before set-up": ("set-up", heterps, "init"),
    "in set-up": ("set-up", ProcessGroupFactory, "split"),
    "before pull": ("forward", heterps.Embedding, "forward"),
    "in pull": ("forward|pull", RouteHandle, "return_rows"),
    "before push": ("step", heterps.Optimizer, "step"),
    "in push": ("step|push", RouteHandle, "send_gradients"),
}


def train_for_ever(table, optimizer):
    # Each wait must come back. It also keeps the GPU in the call that the host is in.
    wait = backend_for(table.device).runtime.synchronize
    while True:
        table(torch.arange(100)).sum().backward()
        wait()
        optimizer.step()
        wait()


def outlive(job, victim, moment, fate):
    """The error, and how long it took to come."""
    _, owner, name = MOMENTS[moment]
    original, started = getattr(owner, name), time.monotonic()

    def strike(*arguments, **options):
        job.patch.undo()
        os.kill(os.getpid(), fate)
        return original(*arguments, **options)

    if "set-up" in moment:
        if job.rank == victim:
            job.patch.setattr(owner, name, strike)
        with pytest.raises(heterps.PeerError) as caught:
            heterps.init(device=job.device, timeout=TIMEOUTS[job.device])
        return str(caught.value), time.monotonic() - started

    communicator = job.new_communicator(TIMEOUTS[job.device])
    table = heterps.Embedding(4, name="t", group=communicator)
    table(torch.arange(100)).sum().backward()
    (optimizer := heterps.Optimizer(table)).step()
    before, started = heterps.local_state_dict(table)["tables.t.vector"], time.monotonic()
    communicator.barrier()
    if job.rank == victim:
        job.patch.setattr(owner, name, strike)
    with pytest.raises(heterps.PeerError) as caught:
        train_for_ever(table, optimizer)
    seconds = time.monotonic() - started
    # Each shard has had the whole of the last step, or none of it.
    moved = (before - heterps.local_state_dict(table)["tables.t.vector"]).unique()
    assert moved.max() - moved.min() < 1e-6
    assert moved.max() == 0 or moment == "in push"
    with pytest.raises(heterps.PeerError, match="Restart the job"):
        table.comm.size("t")
    return str(caught.value), seconds


def check_survivors(job, victim, moment, fate):
    job.start(outlive, victim=victim, moment=moment, fate=fate)
    results = job.results([rank for rank in range(job.shape.ranks) if rank != victim])
    messages = [message.split(". Rank")[0] for message, _ in results]
    assert max(seconds for _, seconds in results) < TIMEOUTS[job.shape.device] + SLACK
    assert all(re.search(MOMENTS[moment][0], message) for message in messages), messages
    # In the middle of a call, a rank may be waiting for another survivor, and names that one.
    named = [f"rank {victim}" in message for message in messages]
    assert (all if moment.startswith("before") else any)(named), messages


@with_jobs(devices=["cpu"], routes=["direct"])
@pytest.mark.parametrize("moment", ["before pull", "in push"])
def test_a_paused_rank(job, moment):
    victim = job.shape.ranks // 2
    try:
        check_survivors(job, victim, moment, signal.SIGSTOP)
    finally:
        if job.alive:
            os.kill(job.pids[victim], signal.SIGCONT)
    job.results([victim])


CASES = [
    *(
        (Shape("cpu", "forked", layout, route), moment, signal.SIGKILL)
        for layout, route in zip(LAYOUTS, ("direct", "relayed", "direct", "direct"), strict=True)
        for moment in MOMENTS
    ),
    *((Shape("cpu", "forked", "2x2"), moment, signal.SIGSTOP) for moment in list(MOMENTS)[:2]),
    (Shape("cpu", "forked", "2x2", "relayed"), "in pull", signal.SIGSTOP),
    (Shape("cpu", "torchrun", "2x2"), "before push", signal.SIGKILL),
    (Shape("cpu", "mpirun", "2x2"), "before push", signal.SIGKILL),
    (Shape("cuda", "forked", "1x2"), "in pull", signal.SIGKILL),
    (Shape("cuda", "forked", "1x2"), "in push", signal.SIGSTOP),
    (Shape("cuda", "forked", "2x1"), "in pull", signal.SIGSTOP),
    (Shape("cuda", "forked", "2x1"), "in push", signal.SIGKILL),
    (Shape("cuda", "forked", "2x2"), "in push", signal.SIGSTOP),
]


@pytest.mark.parametrize(
    ("shape", "moment", "fate", "victim"),
    [
        pytest.param(
            *case,
            number % case[0].ranks,
            id="-".join((*case[0], case[1], case[2].name)),
            marks=case[0].param(slow=case[0].layout != "2x2").marks,
        )
        for number, case in enumerate(CASES)
    ],
)
def test_a_lost_rank_leaves_nothing_behind(shape, moment, fate, victim):
    # Without these, mpirun ends the survivors before they can tell.
    patient = {"OMPI_MCA_orte_enable_recovery": "1", "OMPI_MCA_orte_max_restarts": "0"}
    with Job(shape, init="set-up" not in moment, environment=patient) as job:
        check_survivors(job, victim, moment, fate)
        if shape.launcher == "forked":
            codes = job.stop(without=victim)
            assert codes == [0] * (shape.ranks - 1)
    assert not [name for name in os.listdir("/dev/shm") if "heterps" in name]


def relay_after_a_missed_barrier(job, moment):
    table = heterps.Embedding(4, name="t", group=job.new_communicator(TIMEOUTS[job.device]))
    optimizer, original = heterps.Optimizer(table), getattr(*RELAYS[moment])
    table(torch.arange(100)).sum().backward()
    before = copied_state(table)

    def miss_barrier(*arguments):  # A GPU's host is ahead, and does not know yet.
        table.comm._engine.context.fault._memory.fill_(rank_7_was_late(BarrierKind.PUSH))
        return original(*arguments)

    def step():
        if moment == "norm":
            optimizer.clip_grad_norm_(0.1)
        optimizer.step()
        table.comm.stats()

    if job.rank == 0:
        job.patch.setattr(*RELAYS[moment], miss_barrier)
        with contextlib.suppress(heterps.PeerError):
            step()
    else:
        with pytest.raises(heterps.PeerError, match="rank 7 did not reach a barrier of a push"):
            step()
    assert_same_bits(heterps.local_state_dict(table), before)


RELAYS = {"gradients": (RouteHandle, "send_gradients"), "norm": (Router, "gather")}


@pytest.mark.parametrize("moment", RELAYS)
def test_another_node_does_not_apply_what_was_summed_after_a_missed_barrier(device, moment):
    with Job(Shape(device, "forked", "2x1")) as job:
        job.run(relay_after_a_missed_barrier, moment=moment)


def wait_in_synchronize(job):
    communicator = job.new_communicator(TIMEOUTS[job.device])
    ones = communicator.rings[0].all_reduce(torch.ones(1, device=job.device))
    communicator.synchronize()
    if job.rank == 1:
        return time.sleep(TIMEOUTS[job.device] + 3)

    def reduce_and_wait():
        communicator.rings[0].all_reduce(ones)
        communicator.synchronize()

    with pytest.raises(heterps.PeerError, match=r"rank 1 did not finish all_reduce\(\)"):
        reduce_and_wait()
    return ones.cpu()  # The aborted kernel has left the GPU.


def test_synchronize_aborts_a_collective_that_a_peer_never_joins(device):
    with Job(Shape(device, "forked", "2x1")) as job:
        job.run(wait_in_synchronize)


def test_a_host_that_is_stuck_in_a_backend_is_aborted_at_the_deadline():
    watchdog, aborted = Watchdog(0, 0.05, torch.device("cpu")), threading.Event()
    watchdog.on_failure.append(aborted.set)
    with watchdog.blocking("rank 1 did not connect"):
        assert aborted.wait(60)
    with pytest.raises(heterps.PeerError, match="rank 1 did not connect within the timeout"):
        watchdog.check()


def test_a_missed_barrier_names_the_users_call():
    watchdog = Watchdog(0, 6, torch.device("cpu"))
    with watchdog.moving("step()", backend_for("cpu").runtime):
        error = lose_peer(watchdog, FaultWord.unpack(rank_7_was_late(BarrierKind.PUSH)))
    assert re.match(r"rank 7 did not reach a barrier of a push .* during step\(\)\. ", str(error))


def test_the_watchdog_has_stopped_when_python_ends():
    code = (
        "import atexit, threading; atexit.register(lambda: print(threading.active_count()))\n"
        "import torch; from heterps.comm.job.watchdog import Watchdog\n"
        "with (watchdog := Watchdog(0, 60, torch.device('cpu'))).blocking(''):\n"
        "    print(threading.active_count())"
    )
    assert run_python(code).split() == ["2", "1"]


@pytest.fixture
def two_hosts():
    """Two network namespaces, each with an end of one cable, as commands that run inside them."""
    give_up = pytest.fail if os.environ.get("HETERPS_TEST_ALL") else pytest.skip
    if not shutil.which("ip"):
        give_up("needs iproute2")
    names = [f"heterps-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(text):
        return subprocess.run(["ip", *text.split()], capture_output=True, text=True)

    if (made := ip(f"netns add {names[0]}")).returncode:
        give_up(f"needs the right to make network namespaces: {made.stderr}")
    steps = [
        f"netns add {names[1]}",
        f"-n {names[0]} link add cable type veth peer cable netns {names[1]}",
    ]
    for number, name in enumerate(names):
        steps += [f"-n {name} address add 192.0.2.{number + 1}/24 dev cable"]
        steps += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    try:
        for step in steps:
            ip(step).check_returncode()
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}")


def train_across_the_cable(job):
    job.table = heterps.Embedding(
        4, name="t", rule=heterps.rules.SGD(1), group=job.new_communicator(6)
    )
    job.optimizer, keys = heterps.Optimizer(job.table), torch.arange(100)
    (before := job.table(keys)).sum().backward()
    job.optimizer.step()
    torch.testing.assert_close(job.table(keys), before - 1)
    torch.testing.assert_close(job.table.state_dict()["tables.t.vector"], before - 1)
    return job.communicator.topology.nodes, job.table.comm.stats()["exchange"]["bytes"]["inter"]


def train_until_the_cable_is_cut(job):
    with pytest.raises(heterps.PeerError) as caught:
        train_for_ever(job.table, job.optimizer)
    return str(caught.value)


def test_two_nodes_train_over_a_link_and_raise_when_it_is_cut(two_hosts):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=192.0.2.1", "--master-port=29500"]
    commands = [[*host, *torchrun, f"--node-rank={n}"] for n, host in enumerate(two_hosts)]
    settings = {"GLOO_SOCKET_IFNAME": "cable", "HETERPS_RANKS_PER_NODE": ""}
    with Job(Shape("cpu", "torchrun", "2x2"), environment=settings, commands=commands) as job:
        for nodes, crossed in job.run(train_across_the_cable):
            assert nodes == ((0, 1), (2, 3))
            assert min(crossed.values()) > 0
        job.start(train_until_the_cable_is_cut)
        time.sleep(0.5)
        subprocess.run([*two_hosts[1], "ip", "link", "set", "cable", "down"], check=True)
        cut = time.monotonic()
        messages = job.results()
        assert time.monotonic() - cut < 6 + SLACK
    assert all(re.match(r"rank \d .*during (forward|step)", text) for text in messages), messages
    for own, others in (((0, 1), "23"), ((2, 3), "01")):
        assert any(re.match(f"rank [{others}]", messages[rank]) for rank in own), messages
