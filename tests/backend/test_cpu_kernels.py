"""The CPU's kernels take different paths by thread count, instruction set and width of row."""

import functools
import hashlib
from pathlib import Path

import pytest
import torch
from helpers import run_python

import heterps
from heterps import TableConfig, rules
from heterps.backend import Backend, batch_ops
from heterps.backend.host import HostRuntime

SAMPLES = 1500  # With the features below, enough keys for every thread count that is tried.
PADDING = 3
RULES = (rules.SGD, rules.Adagrad, rules.RowWiseAdagrad, rules.Adam, rules.Ftrl)
DIMS = (3, 8, 16, 24, 32, 45, 64, 100)


def skewed(count, generator):
    """The hottest key has enough occurrences for two levels of the tree of sums."""
    return (20_000 ** torch.rand(count, generator=generator) ** 2).long()


def ragged(generator, weighted):
    lengths = torch.randint(0, 12, (SAMPLES,), generator=generator)
    keys = skewed(int(lengths.sum()), generator)
    weights = torch.rand(len(keys), generator=generator)
    return (keys, lengths, weights) if weighted else (keys, lengths)


def trained(kind, dim, rule, dtype, output_dtype=torch.float32):
    """Yields the outputs and rows of a module with two table groups, over a few steps."""
    generator = torch.Generator().manual_seed(dim)
    tables = [
        TableConfig("a", dim, features=["a", "b"], rule=rule(), dtype=dtype, padding_key=PADDING),
        TableConfig("c", dim, pooling="mean", rule=rule(lr=0.25), dtype=dtype),
        TableConfig("d", dim, rule=rules.SGD(), dtype=torch.bfloat16, admit_after=2),
    ]
    module = kind(tables, device="cpu", output_dtype=output_dtype)
    optimizer = heterps.Optimizer(module)
    for step in range(3):
        batch = {name: ragged(generator, step == 1) for name in "abc"}
        batch["d"] = skewed(SAMPLES, generator)
        with torch.no_grad():
            yield module(batch).values()
        out = module(batch).values()
        out.backward((torch.randint(-999, 999, out.shape, generator=generator) / 777).to(out))
        if step == 2:  # The sums are then written out, and applied afterwards.
            optimizer.clip_grad_norm_(float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        yield out.detach()
    yield from module.state_dict().values()


def digest():
    pooled = heterps.EmbeddingBagCollection
    cases = [(pooled, dim, rule, torch.float32) for dim in DIMS for rule in RULES]
    for dtype in (torch.float16, torch.bfloat16):
        cases += [(pooled, 45, rules.Adam, dtype)]
        cases += [(pooled, dim, rules.SGD, torch.float32, dtype) for dim in (16, 45)]
    cases += [(heterps.EmbeddingCollection, dim, rules.SGD, torch.float32) for dim in (8, 45)]
    hashed = hashlib.sha256()
    for case in cases:
        for tensor in trained(*case):
            hashed.update(tensor.contiguous().view(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()


def digest_in_a_process(threads, **variables):
    """Libraries read these variables as they load."""
    here = f"sys.path.append({str(Path(__file__).parent)!r}); import torch, {Path(__file__).stem}"
    code = f"{here}; torch.set_num_threads({threads}); print({Path(__file__).stem}.digest())"
    return run_python(code, **variables).strip()


@functools.cache
def digest_on(threads):
    torch.set_num_threads(threads)
    return digest()


@pytest.mark.xdist_group("digests")
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("count", [2, 7])
def test_training_gives_the_same_bits_on_any_threads(count):
    assert digest_on(count) == digest_on(1)


@pytest.mark.slow
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("count", "variables"),
    [(7, {"OMP_THREAD_LIMIT": "2"}), (13, {}), (1, {"ATEN_CPU_CAPABILITY": "default"})],
    ids=["fewer threads than asked for", "no share for the caller", "baseline instructions"],
)
def test_so_it_does_under_other_settings(count, variables):
    assert digest_in_a_process(count, **variables) == digest_on(1)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("spread", [1, 50, 2**62])
def test_keys_are_numbered_by_first_occurrence(threads, count, spread):
    threads(count)
    keys, tables = torch.randint(spread, (70_001,)), torch.randint(-2, 3, (70_001,)).int()
    keys[::3] = keys[0]
    numbers = {}
    expected = [
        table if table < 0 else numbers.setdefault((table, key), len(numbers))
        for table, key in zip(tables.tolist(), keys.tolist(), strict=True)
    ]
    unique = batch_ops.dedup(Backend(HostRuntime()), keys, tables, len(keys))
    size = unique.list.size()
    found = zip(unique.list.tables.tolist(), unique.list.keys.tolist(), strict=True)
    assert unique.inverse.tolist() == expected
    assert list(found)[:size] == list(numbers)
    assert unique.inverse[unique.first_positions[:size]].tolist() == list(range(size))


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("flaw", [None, "negative", "total", "end of a feature"])
def test_many_lengths_are_summed_and_checked(threads, count, flaw):
    threads(count)
    lengths = torch.randint(1, 9, (3, 30_001))
    offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
    ends, word = lengths.sum(1).cumsum(0), torch.zeros(1, dtype=torch.int64)
    if flaw == "negative":
        lengths[2, :2] += torch.tensor([-9, 9])
    elif flaw == "total":
        lengths[2, 0] += 1
    elif flaw == "end of a feature":
        lengths[1:, 0] += torch.tensor([-1, 1])
    fault = {"word": word, "mirror": word}
    bags = batch_ops.bags(
        Backend(HostRuntime()), lengths.view(-1), lengths.shape[1], int(ends[-1]), ends, fault
    )
    assert bool(word) == bool(bags.offsets[bags.count + 1]) == bool(flaw)
    assert torch.equal(bags.offsets[:-1].long(), offsets * (flaw is None))


def test_adam_keeps_each_rows_own_count_of_steps(one_thread):
    """Its bias corrections are remembered by count, and these are more than there is room for."""
    rows = 600
    config = TableConfig("t", 8, rule=rules.Adam(lr=0.01), init=heterps.Constant(0))
    table, keys = heterps.HashTable(config, device="cpu"), torch.arange(rows)
    for first in range(rows):  # Row k takes k + 1 steps, all of which end together.
        table.push(keys[rows - 1 - first :], torch.ones(first + 1, 8))
    expected = -0.01 * (keys + 1.0)[:, None].expand(-1, 8)  # A steady gradient moves it by lr.
    torch.testing.assert_close(table.pull(keys), expected, rtol=1e-4, atol=0)


def test_an_output_in_huge_pages_holds_its_rows():
    embedding = heterps.Embedding(1024, name="t", device="cpu")
    keys = torch.arange(8200) % 7
    assert torch.equal(embedding(keys), embedding(keys[:7])[keys])
