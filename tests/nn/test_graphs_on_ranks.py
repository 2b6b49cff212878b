import pytest
import torch
from helpers import POLICY, WITH_UNKNOWN, ClickModel, assert_same_bits, copied_state
from jobs import on_ranks

import heterps

on_one_node = on_ranks(devices=["cuda"], layouts=["1x2", "1x3"], routes=["direct", "relayed"])


def keys_for(job, number, samples=300):
    generator = torch.Generator().manual_seed(10 * number + job.rank)
    return torch.randint(400 * (number + 1), (5, samples), generator=generator).cuda()


def batch_of(keys):
    return {"user": keys[0], "item": keys[1], "history": keys[2:].T}


class Loop:
    def __init__(self, job, clips=False, lookups=1, policy=None):
        self.model = ClickModel("cuda", policy=policy, group=job.group)
        self.optimizer = self.model.optimizer(fused=True)
        self.keys, self.clips, self.lookups = keys_for(job, 0), clips, lookups

    def step(self):
        for _ in range(self.lookups):
            self.model.loss(batch_of(self.keys)).backward()
        if self.clips:
            self.optimizer.clip_grad_norm_(0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def captured(self):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.step()
        with torch.cuda.graph(graph, stream=side):
            self.step()
        return graph


@on_one_node
def test_replays_have_the_bits_of_eager_steps_through_growth(job):
    for options in (
        {},
        {"clips": True, "lookups": 2},
        {"policy": POLICY},
        {"policy": WITH_UNKNOWN},
    ):
        eager, replayed = Loop(job, **options), Loop(job, **options)
        eager.step()
        graph = replayed.captured()
        for number in range(1, 7):
            for loop in (eager, replayed):
                loop.keys.copy_(keys_for(job, number))
                if number == 3:  # The tables and the buffers outgrow what the graph has seen.
                    loop.model.emb.comm.pull_sparse("item", -torch.arange(200_000))
            eager.step()
            replayed.optimizer.prepare_replay()
            graph.replay()
        assert_same_bits(copied_state(replayed.model), copied_state(eager.model))
        counts = [loop.model.emb.comm.stats()["exchange"] for loop in (eager, replayed)]
        assert counts[1]["buffer_growths"] > 0
        assert counts[1]["hops"] == counts[0]["hops"]


@on_one_node
def test_a_steady_step_does_not_wait_for_the_gpu(job):
    loop = Loop(job, clips=True)
    for _ in range(4):
        loop.step()
    loop.model.emb.comm.reserve("user", 10**5), loop.model.emb.comm.reserve("item", 10**5)
    torch.cuda._sleep(4 * 10**9)
    asleep = torch.cuda.current_stream().record_event()
    loop.step()
    assert not asleep.query()


@on_one_node
def test_a_replay_with_no_room_on_one_rank_stops_all(job):
    loop = Loop(job)
    graph = loop.captured()
    for number in range(100, 140):
        loop.keys.copy_(keys_for(job, number))
        graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(heterps.CapacityError, match="no room"):
        loop.optimizer.prepare_replay()
    steps = loop.model.emb.comm.stats()["tables"]["user"]["steps"]
    assert steps < 40
    assert job.communicator.all_gather(torch.tensor(steps)).unique().tolist() == [steps]
    loop.optimizer.prepare_replay()
    graph.replay()
    assert loop.model.emb.comm.stats()["tables"]["user"]["steps"] == steps + 1


@on_ranks(devices=["cuda"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_prefetched_batches_may_be_replayed(job):
    eager, replayed = Loop(job), Loop(job)
    eager.step()
    graph, batches = replayed.captured(), [keys_for(job, number) for number in range(7)]
    for keys in replayed.model.emb.prefetching(batches, batch_of):
        for loop in (eager, replayed):
            loop.keys.copy_(keys)
        eager.step()
        replayed.optimizer.prepare_replay()
        graph.replay()
    assert_same_bits(copied_state(replayed.model), copied_state(eager.model))


@on_ranks(devices=["cuda"], layouts=["1x3"], routes=["uneven"], launchers=["torchrun"])
def test_an_exchange_through_gloo_refuses_to_be_captured(job):
    loop = Loop(job)
    with pytest.raises(heterps.StateError, match=r"cannot be captured.*gloo"):
        loop.captured()
    loop.step()
    assert loop.model.emb.comm.stats()["tables"]["user"]["steps"] == 2
