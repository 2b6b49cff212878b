"""Runs a test's body on every rank of a job of real processes.

`torchrun` and `mpirun` are the real launchers. `forked` gives torchrun's environment to processes
that start in a moment, for tests that use a job up.
"""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

import heterps
from jobs import worker

LAYOUTS = ("1x2", "1x3", "2x1", "2x2")
DEVICES = ("cpu", "cuda")
PATIENCE = 240

# For tests that lose a rank.
TIMEOUTS = {"cpu": 4, "cuda": 12}
# Of a deadline that was not kept, the sign is a wait many times as long.
SLACK = 15

ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        [
            str(Path(__file__).parents[1]),
            str(Path(heterps.__file__).parents[1]),
            *os.environ.get("PYTHONPATH", "").split(os.pathsep),
        ]
    ),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}

# NCCL lets ranks share a GPU only if it takes them for separate hosts. Nodes always pass for that.
NCCL_WITHIN_NODES = {"HETERPS_TEST_NCCL": "1"}


class Shape(NamedTuple):
    device: str
    launcher: str
    layout: str
    """Nodes x ranks on each."""
    route: str = "direct"
    """One of worker.ROUTES."""

    @property
    def processes(self):
        return "-".join(self[:3])

    @property
    def ranks(self):
        return int(self.layout[0]) * int(self.layout[2])

    def param(self):
        marks = [
            pytest.mark.skipif(
                self.device == "cuda" and not torch.cuda.is_available(), reason="needs a GPU"
            ),
            pytest.mark.skipif(
                self.launcher == "mpirun" and not has_mpi(), reason="needs Open MPI"
            ),
        ]
        return pytest.param(self, id="-".join(self), marks=marks)


def has_mpi():
    return bool(
        os.environ.get("HETERPS_TEST_ALL")
        or (shutil.which("mpirun") and importlib.util.find_spec("mpi4py"))
    )


def shapes(
    devices=DEVICES, layouts=LAYOUTS, routes=worker.ROUTES, launchers=("torchrun", "mpirun")
):
    """On a GPU the ranks take turns, which is slow, so mpirun starts only one layout there."""
    return [
        Shape(device, launcher, layout, route)
        for device in devices
        for launcher in launchers
        for layout in layouts
        for route in routes
        if layout in worker.ROUTES[route]
        and (launcher != "mpirun" or route in ("direct", "relayed"))
        and (launcher != "mpirun" or device == "cpu" or layout == "2x1")
    ]


def with_jobs(**choice):
    return pytest.mark.parametrize("job", [s.param() for s in shapes(**choice)], indirect=True)


def on_ranks(body=None, **choice):
    """The test's body runs on each rank, and its `job` there is a worker.Rank."""
    if body is None:
        return functools.partial(on_ranks, **choice)

    @functools.wraps(body)
    def test(job, **arguments):
        job.run(body, **arguments)

    return with_jobs(**choice)(test)


_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
# Each worker has its own, below the range from which the kernel gives ports to anyone who asks.
_PORTS = itertools.cycle(random.Random().sample(range(10_000 + _WORKER % 64, 32_000, 64), 300))


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch_command(launcher, ranks):
    """What comes before Python's own arguments."""
    if launcher == "torchrun":
        where = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        return [sys.executable, "-m", "torch.distributed.run", *where, f"--nproc-per-node={ranks}"]
    options = ["--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    return ["mpirun", *options, "-n", str(ranks), sys.executable]


def piped(line, **environment):
    """Starts a command in a job's environment, with its output captured."""
    return subprocess.Popen(
        line,
        env=os.environ | ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def launch(launcher, ranks, *arguments, **environment):
    """Runs Python with these arguments on each rank, to the end."""
    line = [*launch_command(launcher, ranks), *map(str, arguments)]
    with piped(line, **environment) as job:
        try:
            output = job.communicate(timeout=PATIENCE)
        finally:
            job.terminate()  # Unlike a kill, this lets the launcher end its ranks.
    return subprocess.CompletedProcess(line, job.returncode, *output)


class Job:
    def __init__(self, shape, emulate=False, environment=None, commands=None, init=True):
        """`commands` stands in for the launcher's. Without `init`, the tests join the job."""
        self.shape, self._folder = shape, tempfile.TemporaryDirectory()
        address, self._log = f"{self._folder.name}/socket", Path(self._folder.name, "log")
        settings = ENVIRONMENT | {"HETERPS_RANKS_PER_NODE": shape.layout[2]} | (environment or {})
        arguments = [address, shape.device, shape.layout, str(int(emulate)), str(int(init))]
        self._started, self._links, self.pids = [], {}, {}
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(address)
            listener.listen()
            if shape.launcher == "forked":
                self._fork(settings, arguments)
            else:
                for command in commands or [launch_command(shape.launcher, shape.ranks)]:
                    self._started.append(
                        subprocess.Popen(
                            [*command, "-m", "jobs", *arguments],
                            env=os.environ | settings,
                            stdin=subprocess.DEVNULL,
                            stdout=log,
                            stderr=log,
                        )
                    )
            self._accept(listener)

    def _fork(self, settings, arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["heterps", "pytest"])
        settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(self.shape.ranks):
            own = settings | {"RANK": str(rank), "WORLD_SIZE": str(self.shape.ranks)}
            self._started.append(context.Process(target=worker.forked, args=(own, arguments)))
            self._started[-1].start()

    def _accept(self, listener):
        listener.settimeout(0.5)
        deadline = time.monotonic() + PATIENCE
        while len(self._links) < self.shape.ranks:
            if time.monotonic() > deadline or any(map(_has_ended, self._started)):
                self._give_up("the job did not start")
            with contextlib.suppress(TimeoutError):
                link = Connection(listener.accept()[0].detach())
                rank, self.pids[rank] = link.recv()
                self._links[rank] = link

    def _give_up(self, reason):
        log = self._log.read_text()
        self.kill()
        pytest.fail(f"{reason}\n{log[-6000:]}", pytrace=False)

    @property
    def alive(self):
        return bool(self._links)

    def start(self, body, **arguments):
        for link in self._links.values():
            link.send((inspect.getfile(body), body.__name__, self.shape.route, arguments))

    def results(self, ranks=None):
        """What the body returned on each rank. If it raised on one, the job is of no more use."""
        waiting = {self._links[rank]: rank for rank in ranks or sorted(self._links)}
        results, failures, deadline = {}, [], time.monotonic() + PATIENCE
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                failures.append(f"ranks {sorted(waiting.values())} did not finish")
                for rank in waiting.values():  # Each writes its stack to the log.
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(self.pids[rank], signal.SIGUSR1)
                    time.sleep(0.1)
                break
            for link in ready:
                rank = waiting.pop(link)
                try:
                    results[rank], failure = link.recv()
                except (EOFError, OSError):
                    failure = "the process died"
                if failure:
                    failures.append(f"rank {rank}: {failure}")
                    deadline = min(deadline, time.monotonic() + 2)
        if failures:
            self._give_up("\n".join(failures))
        return [results[rank] for rank in sorted(results)]

    def run(self, body, **arguments):
        self.start(body, **arguments)
        return self.results()

    def stop(self, without=None):
        """Lets the ranks leave, and returns the exit codes of what was started, but for one."""
        leaving = [process for at, process in enumerate(self._started) if at != without]
        for link in self._links.values():
            link.close()
        deadline = time.monotonic() + 60
        while not all(map(_has_ended, leaving)):
            if time.monotonic() > deadline:
                self._give_up("the job did not end")
            time.sleep(0.05)
        codes = list(map(_exit_code, leaving))
        self.log = self._log.read_text()
        self.kill()
        return codes

    def kill(self):
        for process in self._started:
            with contextlib.suppress(psutil.Error):
                if not _has_ended(process):
                    parent = psutil.Process(process.pid)
                    for each in (*parent.children(recursive=True), parent):
                        with contextlib.suppress(psutil.Error):
                            each.send_signal(signal.SIGKILL)
        for link in self._links.values():
            link.close()
        self._links = {}
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _exit_code(process):
    return process.poll() if isinstance(process, subprocess.Popen) else process.exitcode


def _has_ended(process):
    return _exit_code(process) is not None


class Cache:
    """Keeps the latest job for the next test."""

    def __init__(self, emulate):
        self._emulate, self._job = emulate, None

    def get(self, shape):
        if not (self._job and self._job.alive and self._job.shape.processes == shape.processes):
            self.stop()
            self._job = Job(shape, self._emulate)
        self._job.shape = shape
        return self._job

    def stop(self):
        job, self._job = self._job, None
        if job and job.alive:
            assert job.stop() == [0], job.log[-6000:]
