"""torch.distributed.checkpoint, through heterps.Stateful and without it."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_helpers import on_host
from helpers import POLICY, ClickModel, assert_same_bits, click_batch, copied_state, train
from jobs import on_ranks
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint import ranges

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def build(device, seed=0, **place):
    model = ClickModel(device, rules.Adam(), seed, torch.bfloat16, POLICY, **place)
    return model, model.optimizer(torch.optim.Adam)


def step(model, optimizer, number, device):
    (model(click_batch(number, device, 64, 300)) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def everything(model, optimizer):
    state = optimizer.state_dict()
    rates = [group["lr"] for group in state["param_groups"]]
    return on_host({"model": dict(model.state_dict()), "state": state["state"], "rates": rates})


def items(model, optimizer=None):
    return {"model": heterps.Stateful(model, optimizer)}


def wrapped(job, wrapper, seed):
    """The model, what trains it, and its optimizer."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, optimizer = build(job.device, seed)
    if wrapper == "ddp":
        outer = DistributedDataParallel(model)  # Its first pass adds in another order.
        outer(click_batch(0, job.device)).sum().backward()
        optimizer.zero_grad()
        return model, outer, optimizer
    fully_shard(model.top, mesh=init_device_mesh(job.device, (job.size,)))
    return model, model, model.optimizer(torch.optim.Adam)


def resume_at_other_world_sizes(job, wrapper, folder):
    model, outer, optimizer = wrapped(job, wrapper, seed=0)
    for number in range(4):
        step(outer, optimizer, 10 * number + job.rank, job.device)
    for group in optimizer.param_groups:
        group["lr"] /= 2
    expected = everything(model, optimizer)
    own = heterps.Stateful(outer, optimizer).state_dict()["rows"]
    assert len(own) <= ranges.RANGES / job.size + 2
    saving = dcp.async_save(items(outer, optimizer), checkpoint_id=folder / "all")
    saving.result()

    alone = build(job.device, seed=5, group=job.alone)
    dcp.load(items(*alone), checkpoint_id=folder / "all", no_dist=True)
    assert_same_bits(everything(*alone), expected)
    dcp.save(items(*alone), checkpoint_id=folder / f"one{job.rank}", no_dist=True)
    job.communicator.barrier()
    for source in ("one0", "all"):
        twin, twin_outer, twin_optimizer = wrapped(job, wrapper, seed=5)
        dcp.load(items(twin_outer, twin_optimizer), checkpoint_id=folder / source)
        assert_same_bits(everything(twin, twin_optimizer), expected)
    step(outer, optimizer, 90 + job.rank, job.device)
    step(twin_outer, twin_optimizer, 90 + job.rank, job.device)
    assert_same_bits(everything(twin, twin_optimizer), everything(model, optimizer))


@on_ranks(layouts=["1x3"], routes=["direct"], launchers=["torchrun"])
def test_three_ranks_under_ddp_share_ranges_and_resume_at_any_world_size(job, tmp_path):
    resume_at_other_world_sizes(job, "ddp", tmp_path)


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_two_ranks_under_fsdp2_resume_at_any_world_size(job, tmp_path):
    resume_at_other_world_sizes(job, "fsdp2", tmp_path)


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_torchs_model_state_functions_work_or_name_what_does(job):
    model, outer, optimizer = wrapped(job, "ddp", seed=0)
    step(outer, optimizer, job.rank, job.device)
    step(outer, optimizer, job.rank, job.device)
    state, expected = get_model_state_dict(outer), on_host(dict(model.state_dict()))
    assert_same_bits(dict(state), expected)
    with pytest.raises(heterps.StateError, match=r"without its wrapper, or use heterps.Stateful"):
        set_model_state_dict(outer, state, options=StateDictOptions(strict=False))

    sharded, _, _ = wrapped(job, "fsdp2", seed=5)
    full = StateDictOptions(full_state_dict=True)
    set_model_state_dict(sharded, dict(expected), options=full)
    state = get_model_state_dict(sharded, options=dataclasses.replace(full, cpu_offload=True))
    assert_same_bits(dict(state), {} if job.rank else expected)
    job.communicator.barrier()


def test_a_plain_state_dict_is_refused_even_where_its_shapes_fit(device, tmp_path):
    model, optimizer = build(device)
    train(model, optimizer, range(2))
    with pytest.raises(dcp.CheckpointException, match=r"heterps.Stateful"):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "refused")
    dcp.save({"model": copy.deepcopy(model.state_dict())}, checkpoint_id=tmp_path / "plain")
    for target in (model, build(device)[0]):
        with pytest.raises(dcp.CheckpointException, match=r"heterps.Stateful"):
            dcp.load({"model": target.state_dict()}, checkpoint_id=tmp_path / "plain")


def test_an_asynchronous_save_holds_the_step_at_which_it_began(device, tmp_path):
    model, optimizer = build(device)
    train(model, optimizer, range(3))
    expected = everything(model, optimizer)
    saving = dcp.async_save(items(model, optimizer), checkpoint_id=tmp_path)
    train(model, optimizer, range(3, 6))
    saving.result()
    dcp.load(items(model, optimizer), checkpoint_id=tmp_path)
    assert_same_bits(everything(model, optimizer), expected)


def test_tables_load_in_any_order_and_are_left_alone_if_they_do_not_fit(tmp_path):
    def bags(*tables):
        module = heterps.EmbeddingBagCollection(tables, device="cpu")
        module({table.name: torch.arange(len(tables) * 9) for table in tables})
        return module

    a, b = TableConfig("a", 3, rule=rules.SGD()), TableConfig("b", 5, admit_after=2)
    dcp.save(items(saved := bags(a, b)), checkpoint_id=tmp_path)
    (reordered := bags(b, a)).comm.clear("a")
    dcp.load(items(reordered), checkpoint_id=tmp_path)
    assert_same_bits(dict(reordered.state_dict()), dict(saved.state_dict()))
    for other in (
        [b],
        [dataclasses.replace(a, dim=4), b],
        [dataclasses.replace(a, pooling="mean"), b],
    ):
        before = copied_state(model := bags(*other))
        with pytest.raises(heterps.CheckpointError, match=r"table 'a'.* as it was when saved"):
            dcp.load(items(model), checkpoint_id=tmp_path)
        assert_same_bits(copied_state(model), before)
    state = (stateful := heterps.Stateful(saved)).state_dict()
    state["rows"]["7"] = (state["rows"]["7"][0].repeat(2),)
    with pytest.raises(heterps.CheckpointError, match="damaged"):
        stateful.load_state_dict(state)
