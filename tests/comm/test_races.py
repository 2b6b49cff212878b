"""Ranks as threads or streams of one process. Unlike processes on one GPU, these run together."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import in_own_process

import heterps
from heterps.backend import backend_for, resolve_device
from heterps.backend.exchange_ops import ExchangeKernels
from heterps.backend.structs import LATE, OUT_OF_STEP, FaultWord
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.exchange.local_storage import Window
from heterps.comm.exchange.peer_link import Barrier, BarrierKind
from heterps.table.context import Fault

PATIENCE = 20
WORDS = 1024


class Racer:
    """Each round it writes the round's number, to its own memory and to the next rank's."""

    def __init__(self, backend, rank, signals, data):
        self.rank, self.fault, self.aborted = rank, Fault(backend), backend.runtime.mirror(2)
        self.clock = backend.longs(5).zero_()
        self.kernels = ExchangeKernels(backend, self.aborted.address, self.fault, self.clock)
        count = len(data)
        signals = Window(backend, signals[rank], signals)
        self.barrier = Barrier(backend, self.kernels, signals, range(count), rank)
        self.barrier.round.fill_(2**32 - 5001)  # The count that travels wraps sooner still.
        self.window = Window(backend, data[rank], data)
        self.places = [
            data[holder].view().view(torch.int64)[(2 * rank + at) * WORDS :][:WORDS]
            for at, holder in enumerate((rank, (rank + 1) % count))
        ]
        self.size = 2 * count * WORDS
        self.number, self.wrong = backend.longs(1).zero_(), backend.longs(self.size).zero_()
        self.stream = torch.cuda.Stream() if backend.device.type == "cuda" else None
        self.random = random.Random(rank)

    def dawdle(self):
        if self.stream and self.random.random() < 0.3:
            torch.cuda._sleep(self.random.randrange(40_000))

    def round(self, waits=True):
        self.number += 1
        self.dawdle()
        for place in self.places:
            place.copy_(self.number)
        if waits:
            self.barrier(7, BarrierKind.PULL, PATIENCE)
        self.dawdle()
        self.wrong += self.kernels.largest(self.window.addresses, self.size) != self.number
        if waits:
            self.barrier(7, BarrierKind.PUSH, PATIENCE)

    def fault_word(self):
        return FaultWord.unpack(int(self.fault._memory))


def racers(device, count):
    backend = backend_for(device)
    signals, data = ([backend.runtime.share(2**18) for _ in range(count)] for _ in range(2))
    return [Racer(backend, rank, signals, data) for rank in range(count)]


def race_streams(count, waits):
    """10,000 rounds, as replays mixed with eager calls. Returns the words that were wrong."""
    (alone,) = racers("cuda", 1)  # Loading a kernel waits for the others, so all load now.
    torch.cuda._sleep(1), alone.round()
    ranks, graphs = racers("cuda", count), []
    for racer in ranks:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=racer.stream):
            for _ in range(24):
                racer.round(waits)
        graphs.append(graph)
    for racer in ranks:
        with torch.cuda.stream(racer.stream):  # Allocating may wait too, so this fills the cache.
            racer.kernels.largest(racer.window.addresses, racer.size) != racer.number  # noqa: B015
    torch.cuda.synchronize()
    for _ in range(400):
        for racer, graph in zip(ranks, graphs, strict=True):
            with torch.cuda.stream(racer.stream):
                graph.replay()
                racer.round(waits)
    torch.cuda.synchronize()
    assert [(int(r.number), int(r.fault._memory)) for r in ranks] == [(10_000, 0)] * count
    return sum(int(racer.wrong.sum()) for racer in ranks)


def race_every_count():
    return [race_streams(count, waits=True) for count in (2, 3, 4, 8)], race_streams(4, waits=False)


def test_barriers_keep_concurrent_streams_exact_for_10000_rounds(gpu):
    with_barriers, without = in_own_process(race_every_count)
    assert with_barriers == [0, 0, 0, 0]
    assert without > 0


@pytest.mark.parametrize("count", [2, 3])
def test_barriers_keep_concurrent_threads_exact_for_10000_rounds(count, threads):
    threads(1)
    ranks = racers("cpu", count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda racer: [racer.round() for _ in range(10_000)], ranks))
    assert [(int(r.wrong.sum()), int(r.fault._memory)) for r in ranks] == [(0, 0)] * count


def test_a_barrier_gives_up_at_its_deadline_and_tells_the_late_rank(device):
    first, second, third = racers(device, 3)
    first.barrier(7, BarrierKind.PUSH, 0.01)
    assert first.fault_word() == (LATE, 1, BarrierKind.PUSH)
    first.barrier(7, BarrierKind.PULL, 10**6)  # It no longer waits, and passes the fault on.
    first.barrier(7, BarrierKind.PULL, 10**6)
    third.barrier(7, BarrierKind.PULL, 0.01)
    assert third.fault_word()[:2] == (LATE, 1)
    second.aborted.words[0] = 1
    second.barrier(8, BarrierKind.PULL, 10**6)
    assert second.fault_word().code >= LATE


def test_a_barrier_notices_a_peer_in_another_call(device):
    first, second = racers(device, 2)
    first.barrier(7, BarrierKind.PULL, 0.01)
    second.barrier(8, BarrierKind.PULL, PATIENCE)
    assert second.fault_word() == (OUT_OF_STEP, 0, BarrierKind.PULL)


def race_exchanges(device, count, topology=None, steps=150):
    """Whole pulls and pushes of exactly summable rows. Returns each rank's wrong values."""
    turns, real_barrier = threading.Barrier(count), Barrier.__call__
    racers(device, 1)[0].round()
    warm = threading.Event()

    def barrier(*arguments):
        if warm.is_set():
            return real_barrier(*arguments)
        backend_for(device).runtime.synchronize()
        return turns.wait(10 * PATIENCE)

    def run(communicator):
        rank = communicator.rank
        config = heterps.TableConfig("t", 32, rule=heterps.rules.SGD(1), init=heterps.Constant(0))
        comm, generator = heterps.HeterComm([config], group=communicator), torch.Generator()
        batches = torch.randint(5000, (steps, count, 2000), generator=generator.manual_seed(0)).to(
            device
        )
        expected, ones = (
            torch.zeros(5000, device=device),
            torch.ones(count * 2000, 32, device=device),
        )
        wrong, chance = torch.zeros((), dtype=int, device=device), random.Random(rank)
        for step, keys in enumerate(batches):
            if step == 10:  # Every kernel is loaded by now.
                turns.wait(), warm.set(), turns.wait()
            if device == "cuda":
                torch.cuda._sleep(chance.randrange(3 * 10**6))
            wrong += (comm.pull_sparse("t", keys[rank]) != expected[keys[rank], None]).sum()
            if device == "cuda":
                torch.cuda._sleep(chance.randrange(3 * 10**6))
            comm.push_sparse("t", keys[rank], ones[:2000])
            expected.index_add_(0, keys.flatten(), ones[:, 0], alpha=-1)
        assert comm.size("t") == len(batches.cpu().unique())
        return int(wrong), comm

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Barrier, "__call__", barrier)
        results = on_local_ranks(count, resolve_device(device), run, 3 * PATIENCE, topology)
    return [wrong for wrong, _ in results]


RING = heterps.Topology([range(4)], links=[(0, 1), (1, 2), (2, 3), (0, 3)])


@pytest.mark.parametrize("topology", [None, RING], ids=["direct", "ring"])
def test_exchanges_stay_exact_among_concurrent_ranks(device, topology):
    assert in_own_process(race_exchanges, device, 4, topology) == [0, 0, 0, 0]
