"""10,000 rounds of exactly summable input, with random delays, and overwritten at once."""

import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dense_oracle import DTYPES
from helpers import in_own_process
from jobs import NCCL_WITHIN_NODES, Job, Shape

import heterps
from heterps.backend import backend_for
from heterps.backend.allreduce_ops import Message
from heterps.bench.local_ranks import on_local_ranks
from heterps.comm.job.communicator import job_of

ROUNDS, ONE_SHOT_BYTES, MAX_BYTES, HIDDEN = 10_000, 2**15, 2**16, 1032
BURST, CYCLE = 4, 40


class Round:
    """One call. Its values are small whole numbers, and differ from those of the call before."""

    def __init__(self, allreduce, length, dtype, kind, seed):
        rank, ranks, device = allreduce.rank, allreduce.world_size, allreduce.device
        terms = torch.randint(-4, 5, (ranks, length), generator=torch.Generator().manual_seed(seed))
        self.own, self.total = terms[rank].to(device, dtype), terms.sum(0).to(device, dtype)
        self.error, self.ranks = torch.zeros_like(self.own), ranks
        self.wrong = torch.zeros(length, device=device)
        offset = (rank + seed) % 8 if "misaligned" in kind else 0
        make = allreduce.buffer if "registered" in kind else self.own.new_empty
        self.tensor = self.result = make(offset + length, dtype=dtype)[offset:]
        self.norm = None
        if "norm" in kind:
            self.result, weight = torch.zeros_like(self.own), self.own.new_ones(HIDDEN)
            self.norm = self.tensor.view(-1, HIDDEN), self.result.view(-1, HIDDEN), weight

    def fill(self, number):
        torch.add(self.own, number, out=self.tensor)
        if self.norm:
            self.result.zero_()

    def call(self, allreduce):
        if self.norm:
            allreduce.all_reduce_rms_norm(*self.norm)
        else:
            allreduce.all_reduce(self.tensor)
        self.error.copy_(self.result)
        self.tensor.fill_(math.nan)

    def count_errors(self, number):
        self.wrong += self.error.sub_(self.total).sub_(number, alpha=self.ranks).abs_()


def cases(beyond):
    """With `beyond`, some are past `max_bytes`."""
    found = []
    for dtype, kind in zip(DTYPES, ("plain", "misaligned", "misaligned"), strict=True):
        edges = [limit // dtype.itemsize for limit in (ONE_SHOT_BYTES, MAX_BYTES)]
        lengths = [0, 1, 7, *(edge + more for edge in edges for more in (-1, 0, 1))]
        lengths[-1] -= 0 if beyond else 9
        found += [(length, dtype, kind) for length in lengths]
        found += [(edges[1] - less, dtype, "registered") for less in (0, 3)]
        found += [(edges[0] - 5, dtype, "misaligned")]
    for rows, kind in ((3, "norm"), (9, "misaligned norm"), (20, "norm"), (30, "registered norm")):
        found.append((rows * HIDDEN, torch.float16, kind))
    assert len(found) == CYCLE
    return random.Random(0).sample(found, CYCLE)


class Racer:
    def __init__(self, communicator, beyond=False):
        self.allreduce = heterps.CustomAllreduce(
            communicator, one_shot_bytes=ONE_SHOT_BYTES, max_bytes=MAX_BYTES
        )
        self.rounds = [Round(self.allreduce, *case, n) for n, case in enumerate(cases(beyond))]
        self.device, self.random = communicator.device, random.Random(communicator.rank)
        self.number, self.calls = (torch.zeros((), device=self.device) for _ in range(2))
        self.reducer, self.graph = self.allreduce._reducer, None
        self.stream = torch.cuda.current_stream() if self.device.type == "cuda" else None
        # The count that travels wraps every 256 meetings. The one that stays passes 2^32 early on.
        self.reducer._workspace.rounds.fill_(2**32 - 100)
        self.reducer.uses_rendezvous = False  # A rendezvous would keep the ranks in step.

    def dawdle(self):
        if self.stream and self.random.random() < 0.3:
            torch.cuda._sleep(self.random.randrange(60_000))
        elif not self.stream and self.random.random() < 0.05:
            time.sleep(self.random.random() / 1000)

    def cycle(self, allreduce=None):
        self.number.add_(1).remainder_(13)
        for start in range(0, CYCLE, BURST):
            burst = self.rounds[start : start + BURST]
            for each in burst:
                each.fill(self.number)
            for each in burst:
                self.dawdle()
                each.call(allreduce or self.allreduce)
            for each in burst:
                each.count_errors(self.number)
        self.calls += CYCLE

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        side = None if self.stream == torch.cuda.default_stream() else self.stream
        with torch.cuda.graph(self.graph, stream=side):
            self.cycle()

    def replay_or_cycle(self, eager):
        with torch.cuda.stream(self.stream):
            self.cycle() if eager else self.graph.replay()

    def outcome(self):
        assert not self.reducer._fault._memory
        return int(self.calls), sum(int(each.wrong.count_nonzero()) for each in self.rounds)


def race_streams(count, meets=True):
    """Each rank's calls and wrong values. While one makes eager calls, others replay."""
    device = torch.device("cuda", 0)
    racers, alone = on_local_ranks(count, device, Racer, 30), heterps.CustomAllreduce()
    message = Message(0, torch.float16, HIDDEN)
    backend_for(device).runtime.kernel(message.kernel, message.format(count))
    for racer in racers:  # This loads torch's kernels, and fills its cache of memory.
        with torch.cuda.stream(racer.stream):
            torch.cuda._sleep(1), racer.cycle(alone)
            for zeroed in (racer.calls, *(each.wrong for each in racer.rounds)):
                zeroed.zero_()
        if not meets:
            racer.reducer._workspace._membership.meeting["count"] = 0
    for racer in racers:
        racer.capture()
    for racer in racers:  # A capture empties that cache.
        with torch.cuda.stream(racer.stream):
            [torch.empty(MAX_BYTES, device=device) for _ in range(2)]
    for number in range(ROUNDS // CYCLE):
        for rank, racer in enumerate(racers):
            racer.replay_or_cycle(eager=(number + rank) % 5 == 0)
    torch.cuda.synchronize()
    paths = racers[0].allreduce.stats()["calls"].keys()
    assert paths == {"one_shot", "two_shot", "two_shot_registered"}
    return {racer.outcome() for racer in racers}


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_concurrent_streams_are_exact_in_every_round(gpu, count):
    assert in_own_process(race_streams, count) == {(ROUNDS, 0)}


def test_the_race_finds_errors_where_blocks_do_not_meet(gpu):
    assert all(wrong for _, wrong in in_own_process(race_streams, 4, False))


def race_threads(count, prepare=lambda racer: None, until=lambda racers: False):
    racers = on_local_ranks(count, torch.device("cpu"), Racer, 120)
    for racer in racers:
        prepare(racer)
    with ThreadPoolExecutor(count) as pool:
        for _ in itertools.takewhile(lambda _: not until(racers), range(ROUNDS // CYCLE // 5)):
            list(pool.map(lambda racer: [racer.cycle() for _ in range(5)], racers))
    return {racer.outcome() for racer in racers}


@pytest.mark.parametrize("count", [2, 3, pytest.param(8, marks=pytest.mark.slow)])
def test_concurrent_threads_are_exact_in_every_round(count, threads):
    threads(1)
    assert race_threads(count) == {(ROUNDS, 0)}


def test_the_race_finds_errors_if_one_shots_share_an_area(threads):
    def keep_the_turn(racer):
        racer.reducer._follow_last_call = racer.reducer._workspace._membership.turns.zero_

    def found(racers):
        return any(racer.outcome()[1] for racer in racers)

    threads(1)
    assert any(wrong for _, wrong in race_threads(4, keep_the_turn, found))


def race_processes(job, rounds):
    racer = Racer(job.communicator, beyond=True)
    racer.cycle()
    if job.device == "cuda":
        racer.capture()
    for number in range(1, rounds // CYCLE):
        # Calls past max_bytes have a rendezvous, so all ranks replay or none does.
        racer.replay_or_cycle(number % 5 == 0) if racer.graph else racer.cycle()
    racer.allreduce.synchronize()
    job.racer = racer  # A graph that holds NCCL's calls must not keep the job from ending.
    job.communicator.close()
    return racer.outcome(), set(racer.allreduce.stats()["calls"]), job_of(job.communicator).backends


def case(device, layout, rounds, slow=False):
    shape = Shape(device, "forked", layout)
    return pytest.param(
        shape, rounds, id=f"{'-'.join(shape)}-{rounds}", marks=shape.param(slow).marks
    )


# On one GPU, processes take turns at each meeting, and between nodes a call has three.
@pytest.mark.parametrize(
    ("shape", "rounds"),
    [
        *(case(device, "1x2", ROUNDS) for device in ("cpu", "cuda")),
        *(case(device, "2x2", ROUNDS // 10) for device in ("cpu", "cuda")),
        *(case("cpu", layout, ROUNDS, slow=True) for layout in ("1x3", "1x4", "2x2")),
        case("cuda", "1x4", ROUNDS, slow=True),
    ],
)
def test_processes_are_exact_in_every_round(shape, rounds):
    with Job(shape, environment=NCCL_WITHIN_NODES) as job:
        for outcome, paths, libraries in job.run(race_processes, rounds=rounds):
            assert outcome == (rounds, 0)
            assert libraries == ({"cuda": "nccl"} if shape.device == "cuda" else {})
            assert "library" in paths
            assert len(paths) == (4 if shape.layout[0] == "1" else 3)
        assert job.stop() == [0] * shape.ranks
