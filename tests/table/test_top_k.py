"""`keys` and `top_k` on one rank."""

import pytest
import torch
from helpers import assert_same_bits, table_state
from retrieval_oracle import MOST, assert_best, best_rows, scrambled
from small_rows import as_read, awkward_rows, fill
from tier_helpers import DIM, ROWS, each_lower, storage_over, tiers

import heterps
from heterps import HashTable, HeterComm, TableConfig, rules
from heterps.table.config import ReadOnlyConfig


def table_of(keys, values, device, **options):
    table = HashTable(TableConfig("t", values.shape[1], rule=rules.SGD(), **options), device=device)
    table.assign(keys, values)
    return table


@pytest.mark.parametrize(
    ("dim", "dtype", "rows", "queries", "k"),
    [
        (64, torch.float32, 60_000, 3, 100),
        (16, torch.float32, 5000, 1100, 1),
        (16, torch.float32, 9000, 2, 6000),
        (128, torch.bfloat16, 3000, 70, 10),
        (3, torch.float16, 3000, 9, 7),
        (256, torch.float32, 9000, 130, 5),
        (1000, torch.float32, 300, 65, 300),
    ],
)
def test_top_k_is_the_start_of_all_rows_sorted(device, dim, dtype, rows, queries, k):
    keys, values = scrambled(rows), torch.randn(rows, dim).to(dtype)
    table, queries = table_of(keys, values, device, dtype=dtype), torch.randn(queries, dim)
    found = table.top_k(queries, k)
    assert [(part.dtype, part.device.type) for part in found] == [
        (torch.float32, device),
        (torch.int64, device),
    ]
    assert_best(found, best_rows(keys, values, queries, k))
    assert_same_bits(found, table_of(keys, values, "cpu", dtype=dtype).top_k(queries, k))


@pytest.mark.parametrize(("dim", "dtype"), [(16, torch.int8), (3, "int4")])
def test_small_rows_are_scored_as_they_read(device, dim, dtype):
    comm = HeterComm([ReadOnlyConfig("t", dim, row_dtype=dtype)], device=device)
    keys, values, queries = scrambled(2000), torch.randn(2000, dim), torch.randn(9, dim)
    fill(comm, "t", keys, values)
    assert_best(comm.top_k("t", queries, 20), best_rows(keys, as_read(values, dtype), queries, 20))


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_rows_that_differ_in_their_last_bits_are_told_apart(device, precision):
    """No product of 16 bits could order them, whatever torch and autocast are set to."""
    keys, values = scrambled(30_000), torch.randn(64) * (1 + 1e-3 * torch.randn(30_000, 64))
    table, queries = table_of(keys, values, device), torch.randn(40, 64) + values[0]
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device):
            found = table.top_k(queries, 30)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_best(found, best_rows(keys, values, queries, 30))


def test_ties_go_to_the_lower_key(device):
    keys = torch.cat((scrambled(40_000), torch.tensor([-(2**63), 2**63 - 1, -1, 1])))
    values = torch.randint(-1, 2, (len(keys), 3)).float()
    table = table_of(keys, values, device)
    queries = torch.tensor([[1.0, 0, 0], [0, 0, 0], [-1, 2, -0.0], [1e-45, 0, 0]])
    found = table.top_k(queries, 50)
    assert_best(found, best_rows(keys, values, queries, 50))
    assert_same_bits(found[1][1], table.keys()[:50])


@pytest.mark.parametrize("dim", [16, 132])
def test_the_largest_and_smallest_numbers_are_ordered_and_scores_stay_finite(device, dim):
    """Some rows also span all magnitudes, from their first column to their last or back."""
    rising = torch.randn(200, dim) * torch.logspace(-30, 30, dim)
    values = torch.cat((awkward_rows(dim), rising, rising.flip(1), torch.randn(9000, dim) * 1e-25))
    keys, scales = scrambled(len(values)), torch.tensor([1, 1e-42, 1e-20, 1e20, MOST / 8])
    queries = torch.randn(5, dim) * scales[:, None]
    table = table_of(keys, values, device)
    for k in (3, 60, len(keys)):
        found = table.top_k(queries, k)
        assert found[0].isfinite().all()
        assert_best(found, best_rows(keys, values, queries, k))


def test_scores_that_rise_along_the_index_overflow_no_buffer(device):
    """A GPU's last round has most of the rows, and for the first query each beats all before it."""
    table = table_of(scrambled(50_000), torch.zeros(50_000, 3), device)
    slots = table._shard.group.index.arena.index.view().view(torch.int64).view(-1, 2).cpu()
    keys, values = slots[slots[:, 1] != 0, 0], torch.arange(150_000.0).view(-1, 3)
    table.assign(keys, values)
    queries = torch.tensor([[1.0, 1, 1], [-1, 0, 0]])
    assert_best(table.top_k(queries, 5), best_rows(keys, values, queries, 5))


def test_each_query_has_its_own_exclusions_in_either_form(device):
    keys, values, queries = scrambled(3000), torch.randn(3000, 16), torch.randn(1100, 16)
    table = table_of(keys, values, device)
    padded = table.top_k(queries, 8)[1][:, torch.tensor([5, 0, 0, 2, 7])]
    assert_best(
        table.top_k(queries, 6, exclude=padded), best_rows(keys, values, queries, 6, padded)
    )
    lengths = torch.randint(6, (1100,), dtype=torch.int32)
    each = [row[:length] for row, length in zip(padded.cpu(), lengths, strict=True)]
    found = table.top_k(queries, 6, exclude=(torch.cat(each).view(torch.uint64), lengths))
    assert_best(found, best_rows(keys, values, queries, 6, each))
    assert_same_bits(table.top_k(queries, 6, exclude=padded[:, :0]), table.top_k(queries, 6))


@pytest.mark.parametrize("padding_key", [None, 2**63 - 1])
def test_places_that_no_row_takes_have_minus_infinity(device, padding_key):
    table = HashTable(TableConfig("t", 3, padding_key=padding_key), device=device)
    filler, queries, keys = padding_key or -1, torch.randn(2, 3), torch.tensor([-1, 5, 9])
    nothing = torch.full((2, 4), -torch.inf), torch.full((2, 4), filler)
    assert_same_bits(table.top_k(queries, 4), nothing)
    assert table.keys().tolist() == []
    values, exclude = table.pull(keys), torch.tensor([[5, 5, 7], [-1, 9, 5]])
    for k in (3, 4, 100_000):
        found = table.top_k(queries, k, exclude=exclude)
        assert_best(found, best_rows(keys, values, queries, k, exclude, filler))
    assert table.top_k(queries, 0)[1].shape == (2, 0)
    assert table.top_k(queries[:0], 5)[0].shape == (0, 5)


def test_only_the_rows_that_a_table_has_now_are_seen_and_nothing_changes(device):
    tables = [TableConfig(name, 16, max_rows=500, admit_after=2) for name in "ab"]
    comm, queries = HeterComm(tables, device=device), torch.randn(4, 16)
    for step in range(8):
        for name in "ab":
            keys = scrambled(1500)[torch.randint(1500, (600,))]
            comm.push_sparse(name, keys, torch.randn(600, 16))
        comm.erase("b", keys[: 10 * step])
    before, stats = table_state(comm, "b"), comm.stats()
    assert stats["tables"]["b"]["evicted"]
    assert len(before["waiting_keys"])
    assert_same_bits(comm.keys("b"), before["keys"])
    expected = best_rows(before["keys"], before["vector"], queries, 600)
    assert_best(comm.top_k("b", queries, 600), expected)
    assert_same_bits(table_state(comm, "b"), before)
    assert comm.stats() == stats


@each_lower
def test_tiers_change_no_bit_and_no_row_moves(device, lower, tmp_path):
    config, queries = (
        TableConfig("t", DIM, dtype=torch.bfloat16, admit_after=2),
        torch.randn(5, DIM),
    )
    storage = storage_over(lower, tmp_path, 2**18 + 2**17)
    tiered, plain = (HeterComm([config], device=device, storage=s) for s in (storage, None))
    keys, values = scrambled(ROWS), 0.006 * torch.randn(ROWS, DIM)
    for comm in (tiered, plain):
        comm.build_ps("t", keys, values)
        for some in scrambled(300, ROWS).split(50):  # They are admitted, and not yet stored.
            comm.push_sparse("t", some.repeat(2), torch.zeros(100, DIM))
    where = tiers(tiered, "rows"), tiers(tiered, "hits")
    assert all(where[0][tier] for tier in lower.split("+"))
    for k in (100, ROWS + 300):
        assert_same_bits(tiered.top_k("t", queries, k), plain.top_k("t", queries, k))
    assert_same_bits(tiered.keys("t"), scrambled(ROWS + 300).sort().values)
    assert (tiers(tiered, "rows"), tiers(tiered, "hits")) == where


def test_a_models_output_may_be_the_query_between_backward_and_step(device):
    items = heterps.Embedding(16, name="item", rule=rules.SGD(1), device=device)
    optimizer, keys = heterps.Optimizer(items), scrambled(50)
    vectors = items(keys)
    vectors.sum().backward()
    for queries in (vectors, vectors.half(), vectors.double().T.contiguous().T):
        found = items.comm.top_k("item", queries, 3)
        assert not found[0].requires_grad
        assert_best(found, best_rows(keys, vectors.detach(), queries.detach(), 3))
    unaligned = vectors.detach().flatten()[1:33].view(2, 16)
    assert_best(items.comm.top_k("item", unaligned, 3), best_rows(keys, vectors, unaligned, 3))
    optimizer.step()
    assert_same_bits(items.comm.find("item", keys)[0], vectors.detach() - 1)


GOOD, KEYS = torch.ones(2, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("queries", "k", "exclude", "error", "message"),
    [
        (torch.tensor([[0, 0, 0], [1, torch.nan, 1]]), 2, None, ValueError, r"\[1\] holds nan"),
        (-GOOD / 0, 2, None, ValueError, r"queries\[0\] holds -inf"),
        (GOOD.double() * 1e39, 2, None, ValueError, "finite in float32"),
        (GOOD[0], 2, None, ValueError, r"pass \[queries, 3\]"),
        (GOOD.long(), 2, None, TypeError, "floating-point"),
        (GOOD.tolist(), 2, None, TypeError, "queries is a list"),
        (GOOD, -1, None, ValueError, "k=-1"),
        (GOOD, 2.0, None, TypeError, "k=2.0"),
        (GOOD, 2**30, None, ValueError, "use a smaller k"),
        (GOOD, 2, KEYS, ValueError, r"pass \[2, length\]"),
        (GOOD, 2, GOOD, TypeError, "exclude has dtype"),
        (GOOD, 2, [KEYS[:2], 2 * KEYS[:2]], TypeError, "exclude is a list"),
        (GOOD, 2, (KEYS, torch.tensor([1, 2])), ValueError, "add up to its 4 keys"),
        (GOOD, 2, (KEYS, torch.tensor([5, -1])), ValueError, "add up to its 4 keys"),
        (GOOD, 2, (KEYS, torch.tensor([4])), ValueError, "must be 2 counts"),
    ],
)
def test_bad_arguments_are_refused(device, queries, k, exclude, error, message):
    table = table_of(KEYS, torch.eye(4, 3), device)
    with pytest.raises(error, match=message):
        table.top_k(queries, k, exclude=exclude)
    assert table.top_k(GOOD, 2)[1].tolist() == [[0, 1]] * 2


def test_calls_that_wait_are_refused_in_a_graph(gpu):
    table, queries = table_of(KEYS, torch.eye(4, 3), gpu), GOOD.to(gpu)
    for call in (table.keys, lambda: table.top_k(queries, 2)):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            queries.mul_(1)
            with pytest.raises(heterps.StateError, match="outside the CUDA graph"):
                call()
