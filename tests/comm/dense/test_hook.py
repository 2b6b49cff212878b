import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state
from jobs import on_ranks
from torch.nn.parallel import DistributedDataParallel

import heterps

DIRECT = {"routes": ["direct"], "launchers": ["torchrun"]}


def layers(job, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = [(7, 33), (33, 301), (301, 101), (101, 1)]
    parts = [part for size in sizes for part in (torch.nn.Linear(*size), torch.nn.Tanh())]
    return torch.nn.Sequential(*parts).to(job.device, dtype)


def trained(job, allreduce, dtype=torch.float32, **options):
    model = DistributedDataParallel(layers(job, dtype), bucket_cap_mb=0.001, **options)
    if allreduce:
        model.register_comm_hook(allreduce, heterps.allreduce_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x in torch.randn(12, 2, 16, 7, generator=torch.manual_seed(job.rank)).to(job.device, dtype):
        with model.no_sync():
            (model(x[0]) - x[0, :, :1]).square().mean().backward()
        (model(x[1]) - x[1, :, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


@on_ranks(routes=["direct", "uneven"])
def test_ddp_trains_to_the_same_weights_with_the_hook(job):
    allreduce = heterps.CustomAllreduce(
        job.group, device=job.device, one_shot_bytes=2**12, max_bytes=2**16
    )
    expected = trained(job, None)
    start = torch.nn.utils.parameters_to_vector(layers(job).parameters()).cpu()
    assert (expected - start).abs().max() > 0.05
    for as_view in (False, True):
        found = trained(job, allreduce, gradient_as_bucket_view=as_view)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
        assert_same_bits(job.communicator.all_gather(found), found.expand(job.size, -1))
    spread = len(job.communicator.topology.nodes) > 1
    paths = {"between_nodes"} if spread else {"one_shot", "two_shot"}
    assert allreduce.stats()["calls"].keys() == {*paths, "library"}


@on_ranks(layouts=["1x2"], **DIRECT)
def test_the_hook_takes_buckets_of_other_dtypes(job):
    allreduce = heterps.CustomAllreduce(device=job.device)
    for dtype in (torch.float64, torch.bfloat16):  # On two ranks, halving first changes no bit.
        assert_same_bits(trained(job, allreduce, dtype), trained(job, None, dtype))
        assert bool(allreduce.stats()["calls"]) == (dtype == torch.bfloat16)


@on_ranks(layouts=["1x3", "2x2"], **DIRECT)
def test_the_hook_works_beside_tables_with_uneven_batches_and_an_overflow(job):
    def train(allreduce):
        model = ClickModel(job.device)
        optimizer, replica = model.optimizer(), DistributedDataParallel(model)
        scaler = torch.amp.GradScaler(job.device)
        if allreduce:
            replica.register_comm_hook(allreduce, heterps.allreduce_hook)
        batches = [click_batch(10 * job.rank + n, job.device) for n in range(3 + job.rank)]
        for number, batch in enumerate(heterps.join(batches)):
            loss = (replica(batch) - 1).square().sum() / 16
            if (number, job.rank) == (1, 1):
                loss = loss + model.top.bias.sum() * 1e38
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
        return copied_state(model)

    torch.testing.assert_close(train(heterps.CustomAllreduce(device=job.device)), train(None))


@pytest.mark.usefixtures("process_group")
def test_the_hook_needs_its_state():
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    model.register_comm_hook(None, heterps.allreduce_hook)
    with pytest.raises(TypeError, match="register it with a CustomAllreduce"):
        model(torch.ones(2)).backward()


@pytest.mark.usefixtures("process_group")
def test_the_hook_names_the_remedy_for_a_sparse_gradient():
    model = DistributedDataParallel(torch.nn.Embedding(2, 1, sparse=True))
    model.register_comm_hook(heterps.CustomAllreduce(device="cpu"), heterps.allreduce_hook)
    with pytest.raises(TypeError, match=r"sparse=True, use heterps\.Embedding"):
        model(torch.tensor(1)).backward()
