"""Small runs that launch every CUDA kernel between them, and return what they computed.

`make sanitize` runs them under compute-sanitizer, on three ranks.
"""

import contextlib
import tempfile
from unittest import mock

import torch
from helpers import LocalTable
from small_rows import fill

import heterps
from heterps import TableConfig, rules
from heterps.backend.pull_ops import look_up_from_host
from heterps.table.config import ReadOnlyConfig


@contextlib.contextmanager
def as_if_large():
    """Small batches take the kernels of large ones."""
    with (
        mock.patch("heterps.backend.batch_ops._FEW_TILES", 2),
        mock.patch("heterps.engine.pipeline._MOST_POOLED_BY_KEY", 0),
    ):
        yield


def run(device):
    generator = torch.Generator().manual_seed(0)
    results = []

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def skewed_keys(count):
        return (torch.rand(count, generator=generator) ** 12 * 5000).long().to(device) - 3

    tables = [
        TableConfig("a", 16, features=["a", "b"], pooling="mean", padding_key=-2),
        TableConfig("c", 3, rule=rules.Adam(), dtype=torch.float16),
    ]
    module = heterps.EmbeddingBagCollection(tables, device=device)
    optimizer = heterps.Optimizer(module)
    for longest, lookups in ((1, 1), (7, 1), (2, 2)):
        for _ in range(lookups):
            lengths = torch.randint(longest + 1, (3 * 700,), generator=generator).to(device)
            keys = skewed_keys(int(lengths.sum()))
            weights = draw(len(keys)).requires_grad_()
            batch = heterps.SparseBatch(["c", "a", "b"], keys, lengths, weights)
            with torch.no_grad():
                results.append(module(batch).values())
            out = module(batch).values()
            out.backward(draw(*out.shape))
            results += [out.detach(), weights.grad]
        if lookups > 1:
            results.append(optimizer.clip_grad_norm_(1.0))
        optimizer.step()
    with as_if_large():  # A module of its own, since the first has a plan for this batch.
        twin = heterps.EmbeddingBagCollection(tables, share=module)
        results.append(twin(batch).values().detach())
    results += module.state_dict().values()
    for group in module.comm._engine.groups:
        keys = [skewed_keys(101).cpu().numpy()]
        results += map(
            torch.tensor, look_up_from_host(group.backend, group.address, group.format, keys, [0])
        )

    table = heterps.HashTable(TableConfig("t", 132, rule=rules.SGD(0.5)), device=device)
    table.assign(skewed_keys(100), draw(100, 132))
    table.push(skewed_keys(1500), draw(1500, 132))
    with as_if_large():
        results += heterps.merge_grad(skewed_keys(11_000), draw(11_000, 3))
    table.erase(skewed_keys(50))
    results += [table.pull(skewed_keys(70)), *table.find(skewed_keys(70)), *table.export()]
    results.append(torch.tensor(table.stats()["mean_probe"] >= 1))
    results += run_long_bags(device) + run_retrieval(device=device)
    results += run_lifecycle(device=device) + run_tiers(device) + run_quantized(device=device)
    return [result.cpu() for result in results]


def run_long_bags(device):
    """Bags that a block shares out, and then bags of one key, with outputs of 16 bits."""
    generator, results = torch.Generator().manual_seed(0), []
    table = TableConfig("a", 64, pooling="mean", rule=rules.SGD(0.5), padding_key=3)
    module = heterps.EmbeddingBagCollection([table], device=device, output_dtype=torch.bfloat16)
    optimizer = heterps.Optimizer(module)
    for lengths in (torch.tensor([700, 0, 257]), torch.ones(300, dtype=torch.int32)):
        keys = torch.randint(200, (int(lengths.sum()),), generator=generator)
        out = module(heterps.SparseBatch(["a"], keys, lengths)).values()
        out.backward(torch.randn(out.shape, generator=generator).to(out))
        optimizer.step()
        results.append(out.detach())
    return [*results, *module.state_dict().values()]


def run_retrieval(**place):
    """Searches of several rounds and of wide rows, and draws from a large table and a small one."""
    generator, results = torch.Generator().manual_seed(0), []
    tables = [TableConfig(name, 16, max_rows=10**6) for name in "ab"]
    comm = heterps.HeterComm([*tables, TableConfig("c", 132, rule=rules.SGD())], **place)
    for name, rows, dim, count in (("a", 9000, 16, 3), ("b", 40, 16, 70), ("c", 50, 132, 2)):
        keys = torch.randint(rows, (2 * rows,), generator=generator)
        comm.build_ps(name, keys, torch.randn(2 * rows, dim, generator=generator))
        comm.push_sparse(name, keys[:79] % 30, torch.zeros(79, dim))
        queries = torch.randn(count, dim, generator=generator)
        results += comm.top_k(name, queries, 25, exclude=keys[:count, None])
        results += comm.sample(name, 37, seed=1, power=0.75 * (name != "c"))
        results += comm.sample(name, 37, seed=torch.tensor(2))
    return results


def run_quantized(**place):
    """int8 rows in whole chunks, and int4 rows that end within a byte."""
    generator = torch.Generator().manual_seed(0)
    tables = [
        ReadOnlyConfig("a", 16, row_dtype=torch.int8),
        ReadOnlyConfig("b", 3, row_dtype="int4"),
    ]
    module, results = heterps.EmbeddingBagCollection(tables, **place).eval(), []
    keys = torch.randint(120, (40, 5), generator=generator)
    for table in tables:
        values = torch.randn(100, table.dim, generator=generator)
        fill(module.comm, table.name, torch.arange(100), values)
        results += module.comm.find(table.name, keys.flatten())
        results += module.comm.top_k(table.name, values[:3], 5)
    return [*results, module({"a": keys, "b": keys[:, 0]}).values()]


def run_tiers(device):
    """Rows of whole and ragged chunks that go through all tiers, some of them in a pass."""
    generator = torch.Generator().manual_seed(0)
    tables = [TableConfig("a", 32), TableConfig("b", 35, dtype=torch.float16, rule=rules.SGD())]
    with tempfile.TemporaryDirectory() as folder:
        storage = heterps.Storage(200_000, 100_000, folder)
        module = heterps.EmbeddingBagCollection(tables, device=device, storage=storage)
        optimizer, results = heterps.Optimizer(module), []
        keys = torch.randint(2000, (6, 2, 300), generator=generator)
        for step, (a, b) in enumerate(keys):
            if step == 4:
                module.comm.begin_pass({"a": keys[0, 0, :100]})
                module.comm.erase("b", keys[0, 1])
            module.prefetch(batch := {"a": a, "b": b})
            results.append(module(batch).values())
            results[-1].square().sum().backward()
            optimizer.step()
        assert all(tier["rows"] for tier in module.comm.stats()["tiers"].values())
        results += module.state_dict().values()
        results += module.comm.top_k("a", torch.randn(3, 32, generator=generator), 20)
        heterps.save(f"{folder}/saved", module)
        module.comm.close()
    return [result.detach() for result in results]


def run_lifecycle(**place):
    """Admission, an unknown key, expiry, eviction beside a pending lookup, Ctr, and a reload."""
    generator, results = torch.Generator().manual_seed(0), []
    tables = [
        TableConfig("a", 4, admit_after=2, max_rows=2500, ttl_steps=2),
        TableConfig("b", 4, admit_after=3, max_rows=20, eviction="lfu"),
        TableConfig("c", 3, pooling="cvm", rule=rules.Ctr(optimizer="adam", embedx_threshold=1)),
        TableConfig("d", 4, admit_after=2, max_rows=200, unknown_key=-1, padding_key=0),
    ]
    module = heterps.EmbeddingBagCollection(tables, **place)
    optimizer = heterps.Optimizer(module)

    def lookup(samples, length):
        keys = torch.randint(4000, (3, samples, length), generator=generator)
        batch = {"a": keys[0], "b": keys[1] % 300, "c": keys[2, :, 0] % 50}
        batch["d"] = keys[2, :, 0]
        return module(batch, click=keys[0, :, 0] % 2).values()

    pending = lookup(5, 1)
    for samples in (2000, 20, 20, 20):
        results.append(lookup(samples, 6))
        results[-1].mean().backward()
        optimizer.step()
    results += module.comm.find("d", torch.arange(50))
    module.load_state_dict(module.state_dict())
    return [result.detach() for result in (pending, *results, *module.state_dict().values())]


def run_allreduce(communicator):
    """One shot, two, and the library, each from ordinary and registered memory, and with a norm."""
    generator, results = torch.Generator().manual_seed(communicator.rank), []
    with heterps.CustomAllreduce(communicator, one_shot_bytes=2**13, max_bytes=2**16) as allreduce:
        for rows, hidden in ((3, 1027), (24, 1027), (33, 1027), (70, 64)):
            x, residual = torch.randn(2, rows, hidden, generator=generator).half()
            for own in (
                x.to(allreduce.device, copy=True),
                allreduce.buffer(x.shape, x.dtype).copy_(x),
            ):
                added, weight = residual.to(own, copy=True), residual[0].to(own, copy=True)
                results += [allreduce.all_reduce_rms_norm(own, added, weight), added]
                results.append(allreduce.all_reduce(own, "mean").clone())
    return results


def run_exchange(communicator):
    """Both kinds of compression, and then the policies."""
    generator, results = torch.Generator().manual_seed(communicator.rank), []
    tables = [TableConfig("a", 16, padding_key=2), TableConfig("b", 3, dtype=torch.float16)]
    for compression in ("bfloat16", "int16"):
        module = heterps.EmbeddingBagCollection(tables, group=communicator, compression=compression)
        optimizer = heterps.Optimizer(module)
        keys = torch.randint(900, (2, 700), generator=generator)
        module.comm.build_ps("b", keys[0, :50] * 3 + communicator.rank, torch.ones(50, 3))
        results += module.comm.find("b", keys[1])
        for clips in (False, True):
            with torch.no_grad():
                results.append(module({"a": keys[0] - 99, "b": keys[1]}).values())
            out = module({"a": keys[0], "b": keys[1]}).values()
            out.backward(torch.randn(out.shape, generator=generator).to(out.device))
            results += [optimizer.clip_grad_norm_(1.0)] if clips else []
            optimizer.step()
        results += LocalTable(module.comm, "a").export()
    results += run_quantized(group=communicator) + run_retrieval(group=communicator)
    return results + run_lifecycle(group=communicator, compression="int16")


def run_on_ranks(device):
    """Two of the three ranks share a node, and at the end all do."""
    topology = heterps.Topology([[0, 2], [1]])
    with heterps.Communicator(device=device, rings=0, topology=topology) as communicator:
        results = run_exchange(communicator) + run_allreduce(communicator)
    with heterps.Communicator(device=device, rings=0) as communicator:
        results += run_allreduce(communicator)
    return [result.cpu() for result in results]


def assert_matches(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        # A float16 row may round the other way after a difference in float32's last bit.
        torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=1e-4)


if __name__ == "__main__":
    with heterps.init(backend="gloo") as job:
        assert_matches(run_on_ranks("cuda"), run_on_ranks("cpu"))
    if job.rank == 0:
        assert_matches(run("cuda"), run("cpu"))
    print("The GPU's results match the CPU's.")
