"""torch's own handling of gradients, on several ranks, against one process with the whole batch."""

import pytest
import torch
import torch.distributed as dist
from helpers import ClickModel, click_batch
from jobs import on_ranks
from test_habits import Net
from torch.nn import utils
from torch.nn.parallel import DistributedDataParallel

import heterps

on_two_ranks = on_ranks(layouts=["1x2", "2x1"], routes=["direct"], launchers=["torchrun"])


@on_two_ranks
def test_ddp_with_unused_frozen_and_clipped_tables_matches_its_twin(job):
    nets = Net(job.device, ours=True), Net(job.device, ours=False)
    for net in nets:
        wrapped = DistributedDataParallel(
            net, find_unused_parameters=True, gradient_as_bucket_view=True
        )
        optimizer, scaler = net.optimizer(), torch.amp.GradScaler(job.device)
        for number in range(3):
            net.apart.requires_grad_(number != 1)
            net.zero_grad()
            scaler.scale(wrapped(net.keys(2 * number + job.rank)).square().mean()).backward()
            scaler.unscale_(optimizer)
            utils.clip_grad_value_(net.parameters(), 0.02)
            utils.clip_grad_norm_(net.tied.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(*(net.values() for net in nets))


@on_two_ranks
def test_what_only_some_ranks_do_to_the_gradients_is_refused_on_all(job):
    model = ClickModel(job.device)
    optimizer, batch = model.optimizer(), click_batch(0, job.device)
    model.loss(batch).backward()
    if job.rank == 0:
        assert all(parameter.grad is not None for parameter in model.parameters())
    job.communicator.barrier()
    with pytest.raises(heterps.StateError, match="averages their gradients over the ranks"):
        dist.all_reduce(next(model.parameters()).grad)
    if job.rank == 0:
        utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(heterps.PeerError, match="only some of them have clipped"):
        optimizer.step()
    optimizer.zero_grad()

    scaler = torch.amp.GradScaler(job.device, init_scale=2.0 ** (8 + job.rank))
    scaler.scale(model.loss(batch)).backward()
    with pytest.raises(heterps.PeerError, match="different scales"):
        scaler.step(optimizer)
    assert model.emb.comm.stats()["tables"]["user"]["steps"] == 0


@on_ranks(layouts=["2x1"], routes=["direct"], launchers=["torchrun"])
def test_fsdp2_shards_a_whole_model_once_it_ignores_the_tables(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, norms = init_device_mesh(job.device, (job.size,)), []
    with pytest.raises(heterps.StateError, match="ignored_params"):
        fully_shard(ClickModel(job.device), mesh=mesh)
    net, twin = Net(job.device, ours=True), Net(job.device, ours=False)
    tables = set(net.parameters()) - set(heterps.dense_parameters(net))
    fully_shard(net, mesh=mesh, ignored_params=tables)
    for model, wrapped in ((net, net), (twin, DistributedDataParallel(twin))):
        optimizer = model.optimizer()
        for number in range(2):
            wrapped(model.keys(2 * number + job.rank)).square().mean().backward()
            norms.append(utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(norms[:2], norms[2:])
    *rows, top = net.values()
    torch.testing.assert_close([*rows, top.full_tensor()], twin.values())
