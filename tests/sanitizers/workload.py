"""Reaches every operation of the CPU backend. run.py runs it, and its last test shows that."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import every_kernel
import numpy as np
import pytest
import torch
from helpers import LocalTable, assert_same_bits, every_rule
from oracle import owner
from servers import Server

import heterps
from heterps import TableConfig, rules
from heterps.backend import host
from heterps.backend.pull_ops import look_up_from_host
from heterps.bench.local_ranks import on_local_ranks
from heterps.table.rules import kernel_of

CPU = torch.device("cpu")
REACHED = set()


@pytest.fixture(autouse=True)
def _note_operations(monkeypatch):
    operation = host._kernel
    monkeypatch.setattr(host, "_kernel", lambda *given: REACHED.add(given[0]) or operation(*given))


def on_one_thread_too(run, threads):
    found = run()
    threads(1)
    assert_same_bits(found, run())


def test_modules_policies_and_tiers(threads):
    on_one_thread_too(lambda: every_kernel.run("cpu"), threads)


@pytest.mark.parametrize(
    "rule", every_rule(embedx_threshold=1).values(), ids=lambda rule: kernel_of(rule).name
)
def test_each_rule_at_each_kind_of_width(rule, threads):
    is_ctr = isinstance(rule, rules.Ctr)
    dtypes = [torch.float32] + [torch.float16, torch.bfloat16] * (not is_ctr)
    formats = [*itertools.product([1, 45], dtypes), *itertools.product([8, 32, 4095], dtypes[:1])]

    def run():
        generator, results = torch.Generator().manual_seed(0), []
        for dim, dtype in formats:
            table = heterps.HashTable(TableConfig("t", dim, rule=rule, dtype=dtype), device="cpu")
            for _ in range(2):
                count = 40 if dim > 1000 else 1000  # Most are one key, whose sum has two levels.
                keys = (torch.rand(count, generator=generator) ** 12 * 300).long()
                grads = torch.randn(table.pull(keys).shape, generator=generator)
                table.push(keys, grads, **{"click": keys % 2} if is_ctr else {})
            results += table.export()
        return results

    on_one_thread_too(run, threads)


def test_the_worker_looks_keys_up_beside_its_caller():
    comm = heterps.HeterComm([TableConfig("t", 17, dtype=torch.bfloat16)], device="cpu")
    comm.pull_sparse("t", torch.arange(0, 3000, 2))
    (group,), batches = (
        comm._engine.groups,
        [np.arange(count) * 3 for count in (0, 1, 25, 5000) * 3],
    )
    tasks, answers, done = host.TaskQueue(), [], 0
    for keys in batches:
        answers.append(
            look_up_from_host(group.backend, group.address, group.format, [keys], [0], tasks)
        )
        tasks.end_round()
    for number, (keys, answer) in enumerate(zip(batches, answers, strict=True)):
        while done <= number:
            done += tasks.collect()
        assert_same_bits(list(map(torch.tensor, answer)), list(comm.find("t", torch.tensor(keys))))
    tasks.close()


@pytest.mark.parametrize("nodes", [[[0, 1, 2]], [[0, 2], [1]]], ids=["one node", "two nodes"])
def test_ranks(nodes):
    def run(communicator):
        with communicator:
            exchanged = every_kernel.run_exchange(communicator)
            return exchanged, every_kernel.run_allreduce(communicator)

    (own, sums), *others = on_local_ranks(3, CPU, run, 600, heterps.Topology(nodes))
    assert all(result.isfinite().all() for result in own)
    for _, theirs in others:
        assert_same_bits(theirs[2::3], sums[2::3])


def test_a_checkpoint_and_its_delta(tmp_path):
    tables = [TableConfig("t", 5, rule=rules.Adam(), max_rows=900)]
    saved, loaded = (heterps.HeterComm(tables, device="cpu") for _ in range(2))
    for name, save, start in (("full", heterps.save, 0), ("delta", heterps.save_delta, 500)):
        saved.push_sparse("t", torch.arange(start, start + 800), torch.ones(800, 5))
        save(tmp_path / name, saved)
        heterps.load(tmp_path / name, loaded)
    assert_same_bits(LocalTable(loaded, "t").export(), LocalTable(saved, "t").export())


def test_owners():
    assert host.owners(torch.arange(500), 3).tolist() == [owner(key, 3) for key in range(500)]


def test_a_server_takes_large_lookups_beside_writes(tmp_path):
    """Lookups of this size go to the worker, and the pushes make the table grow."""
    comm, keys = heterps.HeterComm([TableConfig("t", 64)], device="cpu"), torch.arange(3000)
    expected = comm.pull_sparse("t", keys)
    heterps.save(tmp_path / "saved", comm)

    def use(number):
        client = server.client()
        for turn in range(3):
            client.push("t", keys[:1000] - 1000 * (1 + 3 * number + turn), expected[:1000])
            assert_same_bits(torch.as_tensor(client.find("t", keys)[0]), expected)

    with Server(tmp_path / "saved", "--writable", launcher="command") as server:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(use, range(3)))
        server.stop()


def test_every_operation_was_reached():
    sources = "".join(map(Path.read_text, Path(__file__).parents[2].glob("csrc/cpu/*.cpp")))
    assert set(re.findall(r"HPS_OFFER\w*\((\w+)", sources)) == REACHED
