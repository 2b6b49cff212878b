"""A rank is killed or paused. The others must raise in time, and name it."""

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
from jobs import SLACK, TIMEOUTS, Job, Shape, shapes, time_to_find, timeout_for, with_jobs

import heterps
from heterps.backend import backend_for
from heterps.backend.structs import FaultWord
from heterps.checkpoint.target import CheckpointTarget
from heterps.comm.exchange.peer_link import BarrierKind, lose_peer
from heterps.comm.job import process_groups
from heterps.comm.job.process_groups import ProcessGroupFactory
from heterps.comm.job.rendezvous import Rendezvous
from heterps.comm.job.watchdog import Watchdog
from heterps.engine.node_plan import NodePlan
from heterps.engine.route_handle import RouteHandle
from heterps.engine.router import Router

MOMENTS = {
    "before set-up": ("set-up", heterps, "init"),
    "in set-up": ("set-up", ProcessGroupFactory, "split"),
    "before pull": ("forward", heterps.Embedding, "forward"),
    "in pull": ("forward|pull", RouteHandle, "return_rows"),
    "before push": ("step", heterps.Optimizer, "step"),
    "in push": ("step|push", RouteHandle, "send_gradients"),
    "between leaders": ("forward", Rendezvous, "_between_leaders"),
    "in a save": ("save", CheckpointTarget, "gather"),
}
# On one node, a steady step runs a plan in place of those calls.
IN_A_PLAN = {"in pull": "run", "in push": "update"}
KILL, PAUSE = signal.SIGKILL, signal.SIGSTOP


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
    # Nothing tells a rank that has died before it came from one that is still starting.
    timeout = timeout_for(PAUSE if moment == "before set-up" else fate, job.device)

    def strike_at(owner, name):
        def strike(*arguments, **options):
            job.patch.undo()
            job.strike(fate)
            return getattr(owner, name)(*arguments, **options)

        if job.rank == victim:
            job.patch.setattr(owner, name, strike)

    if "set-up" in moment:
        strike_at(*MOMENTS[moment][1:])
        with pytest.raises(heterps.PeerError) as caught:
            heterps.init(device=job.device, timeout=timeout)
        return str(caught.value), job.since_strike()

    communicator = job.new_communicator(timeout)
    table = heterps.Embedding(4, name="t", group=communicator)
    table(torch.arange(100)).sum().backward()
    (optimizer := heterps.Optimizer(table)).step()
    before = heterps.local_state_dict(table)["tables.t.vector"]
    communicator.barrier()
    strike_at(*MOMENTS[moment][1:])
    if moment in IN_A_PLAN:
        strike_at(NodePlan, IN_A_PLAN[moment])
    with pytest.raises(heterps.PeerError) as caught:  # noqa: PT012
        if moment == "in a save":
            heterps.save(job.folder / "saved", table)
        train_for_ever(table, optimizer)
    seconds = job.since_strike()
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
    is_seen_dying = fate == KILL and moment != "before set-up"
    most = time_to_find(KILL if is_seen_dying else PAUSE, job.shape.device)
    assert max(seconds for _, seconds in results) < most
    assert all(re.search(MOMENTS[moment][0], message) for message in messages), messages
    if is_seen_dying:
        assert all(text.startswith(f"rank {victim} has died") for text in messages), messages
    # In the middle of a call, a rank may time out on another survivor, and names that one.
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


def pause_and_go_on(job):
    table = heterps.Embedding(4, name="t", rule=heterps.rules.SGD(1), group=job.group)
    optimizer, keys = heterps.Optimizer(table), torch.arange(100)
    (before := table(keys)).sum().backward()
    if job.rank == 0:
        wake = f"import os, time; time.sleep(2.5); os.kill({os.getpid()}, {signal.SIGCONT.value})"
        with subprocess.Popen([sys.executable, "-S", "-c", wake]):
            job.strike(PAUSE)
    optimizer.step()
    torch.testing.assert_close(table(keys), before - 1)


@with_jobs(devices=["cpu"], routes=["direct"], launchers=["torchrun"])
def test_a_rank_that_is_paused_for_less_than_the_timeout_is_only_late(job):
    job.run(pause_and_go_on)


def on_cpu(layout, route="direct"):
    return Shape("cpu", "forked", layout, route)


QUICK = [
    *((on_cpu("2x2"), moment, KILL) for moment in MOMENTS),
    *((on_cpu("2x2"), moment, PAUSE) for moment in list(MOMENTS)[:2]),
    (on_cpu("2x2", "relayed"), "in pull", PAUSE),
    (on_cpu("1x3", "relayed"), "in push", KILL),
    (on_cpu("2x2", "collectives"), "in pull", KILL),
    (Shape("cpu", "torchrun", "2x2"), "before push", KILL),
    (Shape("cpu", "mpirun", "2x2"), "before push", KILL),
    (Shape("cuda", "forked", "2x2"), "in push", PAUSE),
    (Shape("cuda", "forked", "2x2"), "in pull", KILL),
]
REPEATS = [
    *(
        (shape, moment, fate)
        for shape in shapes(devices=["cpu"], launchers=["forked"])
        for moment in MOMENTS
        for fate in (KILL, PAUSE)
        if fate == KILL or moment == "in pull"
        if shape.route == "direct" or moment in ("before pull", "in pull", "in push")
        if shape.layout[0] == "2" or moment != "between leaders"
        if (shape, moment, fate) not in QUICK
    ),
    (Shape("cuda", "forked", "1x2"), "in pull", KILL),
    (Shape("cuda", "forked", "1x2"), "in push", PAUSE),
    (Shape("cuda", "forked", "2x1"), "in pull", PAUSE),
    (Shape("cuda", "forked", "2x1"), "in push", KILL),
]


@pytest.mark.parametrize(
    ("shape", "moment", "fate", "victim"),
    [
        pytest.param(
            *(case := (shape, moment, fate)),
            int(shape.layout[2]) if moment == "between leaders" else number % shape.ranks,
            id="-".join((*shape, moment, fate.name)),
            marks=shape.param(slow=case not in QUICK).marks,
        )
        for number, (shape, moment, fate) in enumerate(QUICK + REPEATS)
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


def outlive_the_store(job):
    """Rank 0 holds it, and dies as soon as it has met the others. Rank 2 is slow to look there."""
    tries = process_groups._until
    if job.rank == 2:
        job.patch.setattr(process_groups, "_until", lambda *a: (time.sleep(0.3) for _ in tries(*a)))
    return outlive(job, 0, "in set-up", KILL)[0]


def test_a_rank_that_is_slow_in_set_up_learns_of_the_death_that_has_taken_the_store():
    with Job(on_cpu("1x3"), init=False) as job:
        job.start(outlive_the_store)
        messages = job.results([1, 2])
        job.stop(without=0)
    assert [text.split(". Rank")[0] for text in messages] == ["rank 0 has died, during set-up"] * 2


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
    job.optimizer = heterps.Optimizer(job.table)
    step_across_the_cable(job)
    return job.communicator.topology.nodes, job.table.comm.stats()["exchange"]["bytes"]["inter"]


def step_across_the_cable(job):
    keys = torch.arange(100)
    (before := job.table(keys)).sum().backward()
    job.optimizer.step()
    torch.testing.assert_close(job.table(keys), before - 1)
    torch.testing.assert_close(job.table.state_dict()["tables.t.vector"], before - 1)


def train_until_the_cable_is_cut(job):
    with pytest.raises(heterps.PeerError) as caught:
        train_for_ever(job.table, job.optimizer)
    return str(caught.value)


@pytest.mark.parametrize(
    "shape",
    [
        shape.param(slow=shape[2:] != ("2x2", "direct"))
        for shape in shapes(devices=["cpu"], layouts=["2x1", "2x2"], launchers=["torchrun"])
    ],
)
def test_two_nodes_outlast_a_short_cut_of_their_link_and_raise_at_a_long_one(two_hosts, shape):
    def set_cable(state):
        subprocess.run([*two_hosts[1], "ip", "link", "set", "cable", state], check=True)

    each = shape.ranks // 2
    nodes = tuple(range(each)), tuple(range(each, 2 * each))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += [f"--nproc-per-node={each}", "--master-addr=192.0.2.1", "--master-port=29500"]
    commands = [[*host, *torchrun, f"--node-rank={n}"] for n, host in enumerate(two_hosts)]
    settings = {"GLOO_SOCKET_IFNAME": "cable", "HETERPS_RANKS_PER_NODE": ""}
    with Job(shape, environment=settings, commands=commands) as job:
        found, crossed = zip(*job.run(train_across_the_cable), strict=True)
        assert set(found) == {nodes}
        carriers = [min(sizes.values()) > 0 for sizes in crossed]
        assert (any if shape.route == "relayed" else all)(carriers)
        set_cable("down")
        job.start(step_across_the_cable)
        time.sleep(1.5)
        set_cable("up")
        job.results()
        job.start(train_until_the_cable_is_cut)
        time.sleep(0.5)
        set_cable("down")
        cut = time.monotonic()
        messages = job.results()
        assert time.monotonic() - cut < 6 + SLACK
    assert all(re.match(r"rank \d .*during (forward|step)", text) for text in messages), messages
    assert not any("has died" in text for text in messages), messages
    for own, others in (nodes, nodes[::-1]):
        assert any(re.match(f"rank {list(others)}", messages[rank]) for rank in own), messages
