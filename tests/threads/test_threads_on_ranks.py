"""On several ranks, a second thread's collective calls are put in one order, or refused."""

import itertools
import random
import threading
import time

import pytest
import torch
from jobs import on_ranks
from stepping import CLOCK, Counting

import heterps
from heterps.comm.job import thread_order


def started(name, work, outcomes):
    def run():
        try:
            outcomes[name] = work()
        except BaseException as error:
            outcomes[name] = error

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread


@on_ranks(layouts=["1x2", "2x2"], routes=["direct"], launchers=["torchrun"])
def test_threads_that_save_and_read_at_their_own_pace_see_whole_steps(job, tmp_path):
    model, pace, outcomes = Counting(job.device, group=job.group), random.Random(job.rank), {}
    steps, rounds = (30, 5) if job.device == "cpu" else (8, 2)
    model.step(torch.arange(50))

    def save():
        for number in range(rounds):
            time.sleep(pace.random() / 30)
            heterps.save(tmp_path / str(number), model, model.optimizer)

    def read():
        keys = torch.tensor([CLOCK, 0])
        return [model.comm("b").find("b", keys)[0].unique().tolist() for _ in range(2 * rounds)]

    threads = [started("saver", save, outcomes), started("reader", read, outcomes)]
    for step in heterps.join(range(steps), group=job.group, empty=0):
        time.sleep(pace.random() / 300)
        model.step(torch.tensor([0]))
        assert job.communicator.all_reduce(torch.tensor([step])) == step * job.size
    for thread in threads:
        thread.join()
    assert outcomes["saver"] is None
    assert all(len(values) == 1 for values in outcomes["reader"]), outcomes
    assert model.clocks() == {1 + steps}
    for number in range(rounds):
        heterps.load(tmp_path / str(number), model)
        assert len(model.clocks()) == 1


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_call_in_a_thread_of_one_rank_alone_is_refused_and_training_goes_on(job, tmp_path):
    job.patch.setattr(thread_order, "_CONFLICT_SECONDS", 0.3)
    with job.new_communicator(120) as communicator:
        model, outcomes = Counting("cpu", group=communicator), {}
        if job.rank == 0:
            started("saver", lambda: heterps.save(tmp_path / "saved", model), outcomes)
        for steps in itertools.count(1):
            model.step(torch.arange(5))
            time.sleep(0.01 * (job.rank == 0))  # The saver then waits for its peer.
            assert model.comm("a").stats()["tables"]["a"]["steps"] == steps
            if communicator.all_reduce(torch.tensor([len(outcomes)])):
                break
        assert model.clocks() == {steps}
    if job.rank == 0:
        with pytest.raises(heterps.PeerError, match=r"'saver' called save.* on all ranks"):
            raise outcomes["saver"]
    assert not (tmp_path / "saved").exists()


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_a_threads_bad_input_is_raised_in_that_thread(job):
    model, outcomes = Counting("cpu", group=job.group), {}

    def misread():
        time.sleep(0.15 * job.rank)
        model.comm("a").find("a", torch.ones(3))

    thread = started("reader", misread, outcomes)
    for _ in range(30):
        model.step(torch.arange(5))
        time.sleep(0.01)
    thread.join()
    assert isinstance(outcomes["reader"], TypeError)
    assert model.clocks() == {30}


@on_ranks(devices=["cpu"], layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
def test_two_threads_saves_that_come_in_opposite_orders_both_succeed(job, tmp_path):
    model, outcomes = Counting("cpu", group=job.group), {}

    def save(name, is_late):
        time.sleep(0.2 * is_late)
        heterps.save(tmp_path / name, model, extra=name)

    thread = started("saver", lambda: save("periodic", job.rank == 0), outcomes)
    save("best", job.rank == 1)
    thread.join()
    assert outcomes == {"saver": None}
    assert [heterps.load(tmp_path / it, model) for it in ("best", "periodic")] == [
        "best",
        "periodic",
    ]
