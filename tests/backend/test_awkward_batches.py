"""Batches that reach each path of the GPU's plan, pool and sums, against the CPU's bits."""

import emulator
import pytest
import torch
from every_kernel import as_if_large
from helpers import assert_same_bits, copied_state

import heterps
from heterps import TableConfig, rules
from heterps.backend import Backend, backend_for, batch_ops, push_ops
from heterps.backend.operands import Bags, Placement


def lengths_of(kind, features, samples, generator):
    lengths = torch.randint(2, (features, samples), generator=generator)
    if kind == "one long feature":  # The mean length stays below 1.5.
        lengths[-1] = torch.randint(features // 2 + 2, (samples,), generator=generator)
    if kind == "long":
        lengths *= torch.randint(40, (features, 1), generator=generator)
        lengths[0], lengths[-1, -1] = 0, 3000
    return lengths.flatten()


def trained(device, dim, kind, features, samples):
    """With the long bags, a table of dim 3 leaves the gradient's rows unaligned."""
    generator = torch.Generator().manual_seed(0)
    names = [f"f{number}" for number in range(features)]
    tables = [
        TableConfig("a", dim, features=names[0::3], rule=rules.SGD(0.5), padding_key=1),
        TableConfig("b", dim, features=names[1::3], rule=rules.SGD(0.5), pooling="mean"),
        TableConfig("c", 3 if kind == "long" else 12, features=names[2::3], rule=rules.SGD(0.5)),
    ]
    module = heterps.EmbeddingBagCollection(tables, device=device)
    optimizer, outputs = heterps.Optimizer(module), []
    for step in range(2):  # The second has old keys among its new ones.
        lengths = lengths_of(kind, features, samples, generator)
        keys = (torch.rand(int(lengths.sum()), generator=generator) ** 6 * 10**5).long()
        weights = torch.randn(len(keys), generator=generator) if step else None
        batch = heterps.SparseBatch(names, keys, lengths, weights)
        outputs.append(module.eval()(batch).values().detach())
        out = module.train()(batch).values()
        out.backward(torch.randn(out.shape, generator=generator).to(device))
        optimizer.step()
        outputs.append(out.detach())
    return [*outputs, *copied_state(module).values()]


@pytest.mark.parametrize("dim", [1, 8, 24, 33, 100, 260])
@pytest.mark.parametrize(
    "shape", [("short", 5, 30_000), ("one long feature", 40, 999), ("long", 1100, 19)], ids=str
)
def test_bags_of_any_shape_give_the_cpus_bits(gpu, dim, shape):
    expected = trained("cpu", dim, *shape)
    assert_same_bits(trained(gpu, dim, *shape), expected)
    with as_if_large():
        assert_same_bits(trained(gpu, dim, *shape), expected)


@pytest.mark.parametrize("shape", [("one long feature", 9, 70), ("long", 34, 3)], ids=str)
@pytest.mark.slow
def test_bags_of_any_shape_give_the_cpus_bits_when_emulated(monkeypatch, shape):
    expected = trained("cpu", 16, *shape)
    emulator.install(monkeypatch)
    assert_same_bits(trained("cpu", 16, *shape), expected)


def test_a_store_with_no_keys_leaves_the_others_rows_alone(device):
    tables = [TableConfig("a", 4), TableConfig("b", 8)]
    module, keys = heterps.EmbeddingCollection(tables, device=device), torch.arange(50)
    batch = {"a": keys, "b": (keys[:0], torch.zeros_like(keys))}
    with as_if_large():
        out = module(batch)
    assert torch.equal(out["a"].values(), module.comm.find("a", keys)[0])
    assert len(out["b"].values()) == module.comm.size("b") == 0


def check_counted_dedup(make_backend, count, spacing):
    """Every `spacing`th position has a key, and a hot key is in every tile."""
    keys = (torch.rand(count + 5000) ** 8 * 10**6).long()
    tables = torch.where(torch.arange(len(keys)) % spacing == 0, 0, -1).int()
    grads, real = torch.randn(len(keys), 2), (tables[:count] == 0).nonzero()[:, 0]
    expected = heterps.merge_grad(keys[real], grads[real])
    backend = make_backend()
    keys, tables, grads = (tensor.to(backend.device) for tensor in (keys, tables, grads))
    exact = tables.new_tensor([count])
    unique = batch_ops.dedup(backend, keys, tables, len(keys), exact, for_segments=True)
    placement = Placement(Bags(len(keys), len(keys)), tables)
    segments, finishing = batch_ops.segment(backend, unique, placement)
    with finishing:
        size = unique.list.size()
    sums = push_ops.reduce(backend, unique.list, segments, grads, 2)
    assert_same_bits((unique.list.keys[:size], sums[:size]), expected)
    assert torch.equal(unique.list.keys[unique.inverse[real]], keys[real])


@pytest.mark.parametrize(("count", "spacing"), [(0, 1), (1024, 1), (6_000_000, 1), (10**7, 997)])
def test_a_deduplication_stops_at_a_count_that_only_the_device_knows(gpu, count, spacing):
    check_counted_dedup(lambda: backend_for(gpu), count, spacing)


def test_a_deduplication_has_more_tiles_than_blocks_when_emulated():
    check_counted_dedup(lambda: Backend(emulator.Emulator()), 66_000, 97)


def pooled_by_lengths(device, lengths):
    module = heterps.EmbeddingBagCollection([TableConfig("t", 4, rule=rules.SGD())], device=device)
    optimizer = heterps.Optimizer(module)
    out = module(heterps.SparseBatch(["t"], torch.arange(len(lengths)) % 999, lengths)).values()
    out.backward(torch.linspace(-1, 1, out.numel()).view_as(out).to(device))
    optimizer.step()
    return [out.detach(), *copied_state(module).values()]


@pytest.fixture(params=["cuda", pytest.param("emulated", marks=pytest.mark.slow)])
def use_cuda(request, monkeypatch):
    """A function that gives a device with the CUDA kernels."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return lambda: "cuda" if request.param == "cuda" else emulator.install(monkeypatch) or "cpu"


@pytest.mark.parametrize("moved", [(), (5, 6), (4099, 0), (4098, 4099)], ids=str)
def test_as_many_keys_as_bags_need_not_be_one_for_each(use_cuda, moved):
    """The tiles in the middle, and at times the first, have one key a bag all the same."""
    lengths = torch.ones(4100, dtype=torch.int32)
    for at, length in zip(moved, (0, 2), strict=False):
        lengths[at] = length
    expected = pooled_by_lengths("cpu", lengths)
    assert_same_bits(pooled_by_lengths(use_cuda(), lengths), expected)


def test_as_many_keys_as_bags_do_not_excuse_bad_lengths(use_cuda):
    lengths = torch.ones(4100, dtype=torch.int32)
    lengths[-2:] = torch.tensor([-1, 3])
    with pytest.raises(heterps.BatchError, match="lengths"):
        pooled_by_lengths(use_cuda(), lengths)
