"""One rank of a test job. It runs the bodies that it is sent, until the test process hangs up."""

import faulthandler
import functools
import importlib
import inspect
import os
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Client
from pathlib import Path

import emulator
import pytest
import torch
import torch.distributed as dist

import heterps
from heterps.backend import backend_for

# Each way for keys to travel, and the layouts that can have it.
ROUTES = {
    "direct": ("1x2", "1x3", "2x1", "2x2"),
    "relayed": ("1x3", "2x2"),
    "uneven": ("1x3",),
    "collectives": ("1x2", "2x2"),
}
TOPOLOGIES = {
    ("relayed", "1x3"): heterps.Topology([[0, 1, 2]], links=[(0, 1), (1, 2)]),
    ("relayed", "2x2"): heterps.Topology([[0, 1], [2, 3]], near_card=[0, 3]),
    ("uneven", "1x3"): heterps.Topology([[0, 2], [1]]),
}


class Rank:
    """`group` is what a test passes to reach all ranks by its route, and `alone` to reach none."""

    def __init__(self, device, layout, folder):
        self.device, self.layout, self.folder = device, layout, folder
        self.rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
        self.size = int(layout[0]) * int(layout[2])
        self.route, self.patch = "direct", None

    def init(self, timeout=120):
        self._communicators = {None: heterps.init(device=self.device, timeout=timeout, rings=2)}

    @property
    def topology(self):
        return TOPOLOGIES.get((self.route, self.layout))

    @property
    def communicator(self):
        if self.topology not in self._communicators:
            self._communicators[self.topology] = self.new_communicator(120)
        return self._communicators[self.topology]

    def new_communicator(self, timeout):
        return heterps.Communicator(device=self.device, timeout=timeout, topology=self.topology)

    @property
    def group(self):
        return self.topology and self.communicator

    @functools.cached_property
    def alone(self):
        return [dist.new_group([rank], backend="gloo") for rank in range(self.size)][self.rank]

    def strike(self, fate):
        """Sends itself a signal, and notes when."""
        (self.folder / "struck").write_text(repr(time.monotonic()))
        os.kill(os.getpid(), fate)

    def since_strike(self):
        """The seconds since any rank's `strike`."""
        return time.monotonic() - float((self.folder / "struck").read_text())

    def forbid_peer_memory(self):
        def refuse(*_):
            raise heterps.BackendError("the test forbids it")

        self.patch.setattr(type(backend_for(self.device).runtime), "attach", refuse)

    def run(self, path, name, route, arguments):
        sys.path.append(str(Path(path).parent))
        body = inspect.unwrap(getattr(importlib.import_module(Path(path).stem), name))
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as self.patch, warnings.catch_warnings():
            self.route = route
            if route == "direct":  # Else a test might pass on a path that it is not meant for.
                warnings.filterwarnings("error", "peer memory does not work")
            if route == "collectives":
                self.forbid_peer_memory()
                warnings.filterwarnings("ignore", "peer memory does not work")
            return body(self, **arguments)


def serve(address, device, layout, emulate, init):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A launcher must not end the survivors early.
    faulthandler.register(signal.SIGUSR1, sys.__stderr__, all_threads=False)
    torch.set_num_threads(1)
    rank = Rank(device, layout, Path(address).parent)
    if layout[0] != "1" or os.environ.get("HETERPS_TEST_NCCL"):
        os.environ["NCCL_HOSTID"] = f"host{rank.rank}"
    if emulate == "1":
        emulator.install(pytest.MonkeyPatch())
    if init == "1":
        rank.init()
    with Client(address) as link:
        link.send((rank.rank, os.getpid()))
        while True:
            try:
                request = link.recv()
            except EOFError:
                return
            try:
                link.send((rank.run(*request), None))
            except BaseException:
                link.send((None, traceback.format_exc()))
