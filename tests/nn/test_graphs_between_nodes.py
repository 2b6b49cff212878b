"""Steps whose all-to-all calls have a fixed capacity. On a CPU, `Rehearsal` stands for a graph."""

import functools
import itertools
import signal

import jobs
import pytest
import torch
from helpers import POLICY, WITH_UNKNOWN, ClickModel, assert_same_bits, copied_state
from jobs import on_ranks
from oracle import owner
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps.backend.host import HostRuntime
from heterps.comm.exchange import local_storage
from heterps.comm.exchange.capacities import Capacities
from heterps.nn.optimizer import engines_of
from heterps.nn.replay_check import ReplayCheck

SAMPLES = 300

between_nodes = on_ranks(layouts=["2x2"], routes=["direct", "relayed"], launchers=["torchrun"])
on_two_nodes = on_ranks(layouts=["2x1"], launchers=["torchrun"])
through_nccl = on_ranks(devices=["cuda"], layouts=["2x1"], launchers=["torchrun"])


class Rehearsal:
    """Takes the step each time as a capture would, with the capacities of the first time."""

    is_running = False

    def __init__(self, loop):
        self.step, self.capacities, for_graph = loop.step, [], Capacities.for_graph
        for name in loop.model.emb.comm.stats()["tables"]:
            loop.model.emb.comm.reserve(name, 10**5)
        for engine in engines_of(loop.optimizer):
            engine.router._uncapturable = None  # Its gloo can do it.

        def recording(*arguments):
            self.capacities.append(for_graph(*arguments))
            return self.capacities[-1]

        self.run(recording, ReplayCheck.note)

    def replay(self):
        capacities = iter(self.capacities)
        self.run(lambda *_: next(capacities), lambda *_: None)

    def run(self, for_graph, note):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Capacities, "for_graph", for_graph)
            patch.setattr(ReplayCheck, "note", note)
            patch.setattr(Rehearsal, "is_running", True)
            self.step()


def keys_for(job, number):
    """Later batches bring new keys, so the tables grow."""
    generator = torch.Generator().manual_seed(10 * number + job.rank)
    return (40 * number + torch.randint(2000, (5, SAMPLES), generator=generator)).to(job.device)


def skewed_keys(job):
    """All of one rank's belong to one owner in the other node."""
    own = (key for key in itertools.count() if owner(key, job.size) == job.size - 1)
    keys = torch.tensor(list(itertools.islice(own, 5 * SAMPLES)), device=job.device)
    return keys.view(5, -1) if job.rank == 0 else keys_for(job, 0)


def batch_of(keys):
    return {"user": keys[0], "item": keys[1], "history": keys[2:].T}


class Loop:
    def __init__(self, job, clips=False, lookups=1, policy=None, select=batch_of, **place):
        job.patch.setattr(HostRuntime, "capturing", staticmethod(lambda: Rehearsal.is_running))
        job.patch.setattr(HostRuntime, "spare_bytes", 2**24)  # Its bounds are then a GPU's.
        self.model = self.wrapped = ClickModel(job.device, policy=policy, group=job.group, **place)
        self.optimizer = self.model.optimizer(fused=not clips)
        self.keys, self.clips, self.lookups, self.select = keys_for(job, 0), clips, lookups, select

    def step(self):
        for shift in range(self.lookups):
            keys = self.keys[:, shift * SAMPLES // 3 :]
            (self.wrapped(self.select(keys)) - 1).square().mean().backward()
        if self.clips:
            self.optimizer.clip_grad_norm_(0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def captured(self, twin=None, steps=1, side=None):
        """The twin takes as many steps as this loop does meanwhile."""
        for _ in range(steps + self.keys.is_cpu if twin else 0):
            twin.step()
        if self.keys.is_cpu:
            self.step()
            return Rehearsal(self)
        side, graph = side or torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(steps):
                self.step()
        with torch.cuda.graph(graph, stream=side):
            self.step()
        return graph

    def train(self, graph, batches, prefetches=False):
        """Returns the places of the batches that did not fit."""
        eager, module = [], self.model.emb
        batches = module.prefetching(batches, self.select) if prefetches else batches
        for number, keys in enumerate(batches):
            self.keys.copy_(keys)
            if graph and self.optimizer.prepare_replay(strict=False):
                graph.replay()
            else:
                self.step()
                eager.append(number)
        return eager

    def assert_like(self, twin):
        assert_same_bits(copied_state(self.model), copied_state(twin.model))


def batches_with_an_overflow(job, count):
    return [skewed_keys(job) if n == count // 2 else keys_for(job, n) for n in range(count)]


@through_nccl
def test_a_thousand_replays_have_the_eager_bits_through_growth_and_an_overflow(job):
    twin, loop, batches = Loop(job), Loop(job), batches_with_an_overflow(job, 1001)
    graph = loop.captured(twin)
    growths = loop.model.emb.comm.stats()["tables"]["item"]["growths"]
    twin.train(None, batches)
    assert loop.train(graph, batches, prefetches=True) == [500]
    loop.assert_like(twin)
    stats = loop.model.emb.comm.stats()
    assert stats["tables"]["item"]["growths"] > growths
    assert [hop["transport"] for hop in stats["exchange"]["hops"]] == ["nccl"]


def check_that_only_an_overflow_runs_eagerly(job, *cases):
    """A case is whether to prefetch, and the options of a Loop."""
    batches = batches_with_an_overflow(job, 5)
    job.patch.setattr(local_storage, "_LEAST_BYTES", 0)  # No window has room by chance.
    for prefetches, options in cases:
        twin, loop = Loop(job, **options), Loop(job, **options)
        graph = loop.captured(twin)
        twin.train(None, batches)
        assert loop.train(graph, batches, prefetches) == [2], options
        loop.assert_like(twin)


@between_nodes
def test_only_the_batch_that_does_not_fit_runs_eagerly(job):
    check_that_only_an_overflow_runs_eagerly(
        job,
        (False, {"policy": POLICY}),
        (True, {"compression": "int16"}),
        (True, {"clips": True, "lookups": 2}),
    )


@between_nodes
def test_replays_with_an_unknown_key_fit_both_of_their_routes(job):
    check_that_only_an_overflow_runs_eagerly(
        job,
        (False, {"policy": WITH_UNKNOWN}),
        (True, {"policy": WITH_UNKNOWN, "clips": True, "lookups": 2}),
    )


@on_two_nodes
def test_a_table_with_an_unknown_key_must_be_captured_again_once_it_is_frozen(job):
    twin, loop = (Loop(job, policy={"unknown_key": 5}) for _ in range(2))
    loop.captured(twin)
    for each in (twin, loop):
        each.model.emb.comm.freeze("item")
    with pytest.raises(heterps.StateError, match="capture the graph again"):
        loop.optimizer.prepare_replay()
    graph, batches = loop.captured(twin), [keys_for(job, 1)]
    twin.train(None, batches)
    assert loop.train(graph, batches) == []
    loop.assert_like(twin)


@on_two_nodes
def test_a_batch_that_does_not_fit_is_refused_until_the_step_is_captured_again(job):
    twin, loop = Loop(job), Loop(job)
    loop.captured(twin)
    for each in (twin, loop):
        each.keys.copy_(skewed_keys(job))
    with pytest.raises(heterps.CapacityError, match=r"rank 0 would send more keys.*strict=False"):
        loop.optimizer.prepare_replay()
    loop.assert_like(twin)
    graph, batches = loop.captured(twin), batches_with_an_overflow(job, 3)
    twin.train(None, batches)
    assert loop.train(graph, batches) == []
    loop.assert_like(twin)


@on_two_nodes
def test_a_capture_within_a_prefetching_loop_checks_each_replays_own_batch(job):
    loop, graph, fitted = Loop(job), None, []
    for keys in loop.model.emb.prefetching(batches_with_an_overflow(job, 7), batch_of):
        loop.keys.copy_(keys)
        if graph is None:
            graph = loop.captured()
        else:
            fitted.append(loop.optimizer.prepare_replay(strict=False))
    assert fitted == [True, True, False, True, True, True]


@on_two_nodes
def test_the_check_stays_on_the_replays_batch_through_validation_repeats_and_a_break(job):
    loop, fitted = Loop(job), []
    module, _ = loop.model.emb, loop.captured()
    for number, keys in enumerate(module.prefetching(batches_with_an_overflow(job, 8), batch_of)):
        if number == 6:
            break
        loop.keys.copy_(keys)
        fitted.append(loop.optimizer.prepare_replay(strict=False))
        if number == 0:
            with torch.no_grad():
                for batch in module.prefetching([batch_of(keys)] * 2):
                    module(batch)
        if number == 2:
            loop.optimizer.prepare_replay()
    loop.keys.copy_(skewed_keys(job))
    fitted.append(loop.optimizer.prepare_replay(strict=False))
    assert fitted == [True] * 4 + [False, True, False]
    counts = module.comm.stats()["exchange"]
    assert counts["keys_after_dedup"] < counts["keys_before_dedup"]


@on_two_nodes
def test_every_lookup_of_a_graph_is_checked_and_has_room_for_its_gradients(job):
    twin, loop = Loop(job), Loop(job)
    negatives = keys_for(job, 9)[:, 20:]

    def step(own):
        losses = [own.model.loss(batch_of(keys)) for keys in (own.keys, negatives, own.keys)]
        for some in (losses[:1], losses[1:]):  # The second step merges two.
            sum(some).backward()
            own.optimizer.step()
            own.optimizer.zero_grad()

    for each in (twin, loop):
        each.step = functools.partial(step, each)
        each.model.top.requires_grad_(False)
    graph = loop.captured(twin)
    for fits in (True, False):
        twin.train(None, [keys_for(job, 1)])
        assert loop.train(graph, [keys_for(job, 1)], prefetches=True) == ([] if fits else [0])
        negatives.copy_(skewed_keys(job)[:, 20:])
    loop.assert_like(twin)


@between_nodes
def test_an_unchecked_replay_that_overflows_changes_nothing_and_is_reported(job):
    twin, loop = Loop(job), Loop(job)
    for each in (twin, loop):  # A module that has room, and whose gradients are wrong too.
        each.model.other = other = heterps.Embedding(
            1, name="o", device=job.device, group=job.group
        )
        other.comm.reserve("o", 10**4)
        each.optimizer, keys = each.model.optimizer(fused=True), each.keys[0] % 7
        each.wrapped = lambda batch, own=each.model, keys=keys: own(batch) + own.other(keys)
    graph = loop.captured(twin)
    loop.optimizer.prepare_replay()
    loop.keys.copy_(skewed_keys(job))
    graph.replay()
    loop.model.top.weight.cpu()  # It waits for a GPU.
    with pytest.raises(heterps.CapacityError, match="a replayed graph had more keys"):
        loop.optimizer.prepare_replay()
    keys = torch.arange(2000)
    for each in (twin, loop):
        each.train(each is loop and graph, [keys_for(job, 1)])
        each.result = each.model.emb.comm.pull_sparse("item", keys), each.model.top.weight
        each.result += (copied_state(each.model.other),)
    assert_same_bits(loop.result, twin.result)


@on_two_nodes
def test_a_lookup_that_nothing_would_check_is_not_captured(job):
    loop = Loop(job)
    graph, step = loop.captured(), loop.step
    for call in (
        functools.partial(loop.model.emb.comm.pull_sparse, "item", loop.keys[0]),
        functools.partial(torch.no_grad()(loop.model), batch_of(loop.keys)),
    ):
        loop.step = call
        with pytest.raises(heterps.StateError, match="capture only training steps"):
            loop.captured()
    loop.step = step
    assert loop.train(graph, [keys_for(job, 1)]) == []


@through_nccl
def test_keys_that_the_graph_makes_must_be_prefetched(job):
    twin, loop = (Loop(job, select=lambda keys: batch_of(3 * keys)) for _ in range(2))
    graph, batches = loop.captured(twin), [keys_for(job, number) for number in range(4)]
    with pytest.raises(heterps.StateError, match="makes the keys"):
        loop.optimizer.prepare_replay()
    twin.train(None, batches)
    assert loop.train(graph, batches, prefetches=True) == []
    loop.assert_like(twin)


@through_nccl
def test_a_graph_holds_ddps_collectives_too(job):
    twin, loop, side = Loop(job), Loop(job), torch.cuda.Stream()
    twin.wrapped = DistributedDataParallel(twin.model)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loop.wrapped = DistributedDataParallel(loop.model)
    graph, batches = loop.captured(twin, 11, side), batches_with_an_overflow(job, 9)
    twin.train(None, batches)
    assert loop.train(graph, batches, prefetches=True) == [4]
    loop.assert_like(twin)


def replay_beside_a_lost_rank(job, fate):
    Loop(job).captured()  # Compiling must not count as a delay.
    communicator = job.new_communicator(jobs.timeout_for(fate, job.device))
    job.patch.setattr(type(job), "group", communicator)
    graph = (loop := Loop(job)).captured()
    loop.train(graph, [keys_for(job, 1)])
    before = copied_state(loop.model)
    loop.optimizer.prepare_replay()
    if job.rank == 1:
        torch.cuda.synchronize()
        job.strike(fate)
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(heterps.PeerError, match=r"rank 1 .*in a replayed graph"):
        loop.optimizer.prepare_replay()
    seconds = job.since_strike()
    assert_same_bits(copied_state(loop.model), before)
    return seconds


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_a_replay_ends_if_a_peer_is_lost_and_changes_nothing(gpu, fate):
    with jobs.Job(jobs.Shape(gpu, "forked", "2x1")) as job:
        job.start(replay_beside_a_lost_rank, fate=fate)
        assert job.results([0])[0] < jobs.time_to_find(fate, gpu)
