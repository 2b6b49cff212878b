import emulator
import every_kernel
import pytest
import torch
from helpers import ClickModel, assert_same_bits, copied_state, train
from jobs import Job, Shape, on_ranks

import heterps
from heterps.backend import jit
from heterps.backend.pull_ops import look_up_from_host


def emulated_kernels(run, patch):
    """Checks the results of a run's kernels against the CPU's, and returns their names."""
    expected, launched = run("cpu"), set()
    emulator.install(patch)
    patch.setattr(emulator, "LAUNCHED", launched)
    every_kernel.assert_matches(run("cpu"), expected)
    return launched


def emulate_on_ranks(job):
    return emulated_kernels(every_kernel.run_on_ranks, job.patch)


@pytest.mark.slow
def test_every_cuda_kernel_gives_the_cpus_results_when_emulated(monkeypatch):
    launched = emulated_kernels(every_kernel.run, monkeypatch)
    with Job(Shape("cpu", "forked", "1x3")) as job:
        assert launched.union(*job.run(emulate_on_ranks)) == set(jit.kernel_sources())


def test_every_cuda_kernel_gives_the_cpus_results(gpu):
    every_kernel.assert_matches(every_kernel.run(gpu), every_kernel.run("cpu"))


@on_ranks(devices=["cuda"], layouts=["1x3"], routes=["direct"])
def test_every_exchange_kernel_gives_the_cpus_results(job):
    every_kernel.assert_matches(*map(every_kernel.run_on_ranks, ("cuda", "cpu")))


@pytest.mark.parametrize("count", [300_000, 5_000_000])
def test_large_sums_have_the_same_bits_on_both_backends(gpu, count):
    keys = (torch.rand(count) ** 8 * 10**7).long()
    grads = torch.randn(count, 4)
    assert_same_bits(
        heterps.merge_grad(keys.to(gpu), grads.to(gpu)), heterps.merge_grad(keys, grads)
    )


def test_the_number_of_cpu_threads_changes_no_bit(threads):
    states = []
    for count in (1, 2, 7):
        threads(count)
        module = ClickModel("cpu").emb
        optimizer, generator = heterps.Optimizer(module), torch.Generator().manual_seed(0)
        for clip in (False, True):
            keys = (torch.rand(3, 20_000, generator=generator) ** 3 * 50_000).long()
            out = module({"user": keys[0], "item": keys[1], "history": keys[2]}).values()
            out.backward(torch.randn(out.shape, generator=generator))
            if clip:
                optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        states.append(copied_state(module))
    assert_same_bits(states[1], states[0])
    assert_same_bits(states[2], states[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_row_numbers_change_no_bit(device, dtype, permute_rows):
    def run():
        model = ClickModel(device, dtype=dtype)
        optimizer = model.optimizer()
        train(model, optimizer, range(3), samples=2000, vocabulary=30)
        model.loss({"user": keys, "item": keys, "history": keys}).backward()
        norm = optimizer.clip_grad_norm_(0.01)
        optimizer.step()
        (listed,) = model.emb.comm._engine.groups[0].index.entries([0])
        return copied_state(model) | {"norm": norm}, listed.rows

    keys = torch.arange(5000, device=device)
    expected, rows = run()
    permute_rows()
    found, permuted = run()
    assert (rows != permuted).float().mean() > 0.9
    assert_same_bits(found, expected)


@pytest.mark.parametrize("dim", [1, 3, 16, 17, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_look_up_gives_what_find_gives_for_as_long_as_it_is_kept(device, dim, dtype):
    tables = [heterps.TableConfig(name, dim, dtype=dtype, padding_key=4) for name in "ab"]
    comm, kept = heterps.HeterComm(tables, device=device), []
    for at, name in enumerate("ab"):
        comm.pull_sparse(name, torch.arange(at, 3000, 2))
    (group,) = comm._engine.groups
    for count in (0, 1, 23, 25, 25, 25, 5000):
        keys = torch.randint(3000, (2, count))
        found = look_up_from_host(
            group.backend, group.address, group.format, list(keys.numpy()), [0, 1]
        )
        expected = zip(comm.find("a", keys[0]), comm.find("b", keys[1]), strict=True)
        kept.append(
            ([array[::-1] for array in found], [torch.cat(tensors).flip(0) for tensors in expected])
        )
        del found
    for found, expected in kept:
        assert_same_bits([torch.from_numpy(array.copy()) for array in found], expected)
