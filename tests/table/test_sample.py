"""`sample` on one rank."""

import pytest
import torch
from helpers import assert_same_bits, table_state
from retrieval_oracle import assert_drawn_from, scrambled
from tier_helpers import DIM, ROWS, storage_over, tiers

import heterps
from heterps import HashTable, HeterComm, TableConfig, rules

COUNTING = TableConfig("t", 3, rule=rules.SGD(), max_rows=10**7)


def table_of(keys, device, counts=None):
    table = HashTable(COUNTING, device=device)
    table.pull(keys)
    if counts is not None:
        uses = keys.repeat_interleave(counts)
        table.push(uses, torch.zeros(len(uses), 3))
    return table


def zipf(rows):
    """Counts from 0 to 5,000, in no order."""
    return (5000 // torch.arange(1, rows + 1) ** 1.2).long()[torch.randperm(rows)]


@pytest.mark.parametrize("rows", [1, 9, 41, 5000])
def test_every_row_is_equally_likely(device, rows):
    keys = torch.cat((torch.tensor([-(2**63)]), torch.arange(rows - 1)))
    drawn = table_of(keys, device, zipf(rows)).sample(200_003, seed=5)
    assert [(part.dtype, part.device.type, *part.shape) for part in drawn] == [
        (torch.int64, device, 200_003),
        (torch.float32, device, 200_003),
    ]
    assert_drawn_from(drawn, keys, torch.ones(rows))


@pytest.mark.parametrize("power", [0.75, 1])
def test_rows_are_drawn_in_proportion_to_a_power_of_their_counts(device, power):
    keys, counts = scrambled(2000), zipf(2000)
    assert not counts.all()
    drawn = table_of(keys, device, counts).sample(500_000, seed=5, power=power)
    assert_drawn_from(drawn, keys, counts.double() ** power)


def test_a_large_power_draws_the_most_used_row(device):
    keys, counts = scrambled(2000), zipf(2000)
    drawn, logs = table_of(keys, device, counts).sample(100, seed=5, power=1000)
    assert drawn.tolist() == [keys[counts.argmax()]] * 100
    assert logs.abs().max() < 1e-6


def test_before_any_use_has_been_counted_all_rows_are_equally_likely(device):
    drawn = table_of(scrambled(100), device).sample(20_000, seed=5, power=0.75)
    assert_drawn_from(drawn, scrambled(100), torch.ones(100))


@pytest.mark.parametrize("power", [0, 1])
def test_draws_are_independent_within_a_call_and_between_seeds(device, power):
    table, pairs = table_of(torch.arange(30), device), (torch.arange(900), torch.ones(900))
    first, second = (table.sample(100_000, seed=seed, power=power) for seed in (0, 1))
    for other in (second[0], first[0].roll(1), first[0].roll(16)):
        assert_drawn_from((30 * first[0] + other, 2 * first[1]), *pairs)


@pytest.mark.parametrize("power", [0, 0.75])
def test_draws_depend_only_on_the_seed_the_keys_and_the_counts(device, power, tmp_path):
    keys, counts = scrambled(ROWS), zipf(ROWS)
    config = TableConfig("t", DIM, rule=rules.SGD(), max_rows=10**7)

    def built(device, order, storage=None):
        comm = HeterComm([config], device=device, storage=storage)
        for some in order.split(100):
            uses = keys[some].repeat_interleave(counts[some])
            comm.pull_sparse("t", keys[some])
            comm.push_sparse("t", uses, torch.zeros(len(uses), DIM))
        return comm

    plain = built("cpu", torch.arange(ROWS))
    expected = plain.sample("t", 999, seed=2**64 - 1, power=power)
    tiered = built(device, torch.randperm(ROWS), storage_over("host+disk", tmp_path))
    emptied = built(device, torch.randperm(ROWS))
    emptied.pull_sparse("t", scrambled(100_000, ROWS))
    emptied.erase("t", scrambled(100_000, ROWS))
    heterps.save(tmp_path / "saved", plain)
    heterps.load(tmp_path / "saved", loaded := HeterComm([config], device=device))
    before = table_state(tiered, "t"), tiers(tiered)
    assert before[1]["disk"]["rows"]
    for comm in (tiered, emptied, loaded):
        found = comm.sample("t", 999, seed=torch.tensor(-1), power=power)
        assert_same_bits(found[0], expected[0])
        torch.testing.assert_close(found[1].cpu(), expected[1])
        assert_same_bits(comm.sample("t", 5, seed=-1, power=power)[0], expected[0][:5])
    assert tiers(tiered) == before[1]
    assert_same_bits(table_state(tiered, "t"), before[0])


@pytest.mark.parametrize("power", [0, 1])
def test_only_the_rows_that_a_table_has_now_are_drawn(device, power):
    """One table is a small part of the group's index, and the other most of it."""
    sizes = {"small": 100, "large": 20_000}
    tables = [TableConfig(n, 3, max_rows=rows, admit_after=2) for n, rows in sizes.items()]
    comm = HeterComm(tables, device=device)
    for name, rows in sizes.items():
        for _ in range(3):
            keys = torch.randint(2 * rows, (3 * rows,))
            comm.push_sparse(name, keys, torch.zeros(len(keys), 3))
        comm.erase(name, keys[: rows // 5])
    for name, rows in sizes.items():
        state = table_state(comm, name)
        assert len(state["waiting_keys"])
        assert comm.stats()["tables"][name]["evicted"]
        drawn = comm.sample(name, 20 * rows, seed=3, power=power)
        assert_drawn_from(drawn, state["keys"].cpu(), state["usage"][:, 1].cpu().double() ** power)


def test_tables_with_the_same_keys_have_draws_of_their_own(device):
    tables = [HashTable(TableConfig(name, 3), device=device) for name in "ab"]
    for table in tables:
        table.pull(torch.arange(1000))
    first, second = (table.sample(1000, seed=0)[0] for table in tables)
    assert (first == second).sum() < 10


@pytest.mark.parametrize("power", [0, 1])
def test_an_empty_table_is_refused_and_gets_no_row_from_it(device, power):
    table = HashTable(COUNTING, device=device)
    assert table.sample(0, seed=0, power=power)[0].shape == (0,)
    with pytest.raises(heterps.StateError, match="table 't' has no rows to sample"):
        table.sample(5, seed=0, power=power)
    table.pull(torch.tensor([7]))
    table.erase(torch.tensor([7]))

    def train_on_negatives():
        table.pull(table.sample(5, seed=0, power=power)[0])
        return len(table)

    with pytest.raises(heterps.StateError, match="found a table with no rows"):
        train_on_negatives()
    assert len(table) == 0
    table.pull(torch.tensor([8]))
    assert table.sample(2, seed=0, power=power)[0].tolist() == [8, 8]


@pytest.mark.parametrize(
    ("count", "options", "error", "message"),
    [
        (5, {"power": 0.5}, ValueError, "table 't' keeps none; give it max_rows or ttl_steps"),
        (5, {"power": -1}, ValueError, "power=-1"),
        (5, {"power": float("nan")}, ValueError, "power=nan"),
        (-1, {}, ValueError, "count=-1"),
        (2**40, {}, ValueError, "must be from 0 to"),
        (5, {"seed": None}, TypeError, "seed=None"),
        (5, {"seed": torch.arange(2)}, ValueError, "pass one whole number"),
        (5, {"seed": torch.tensor(1.0)}, TypeError, "seed has dtype"),
    ],
)
def test_bad_arguments_are_refused(count, options, error, message):
    table = HashTable(TableConfig("t", 3, admit_after=2, eviction="lfu"), device="cpu")
    with pytest.raises(error, match=message):
        table.sample(count, **{"seed": 0} | options)


@pytest.mark.parametrize("power", [0, 0.75])
def test_it_does_not_wait_for_the_gpu(gpu, power):
    table = table_of(scrambled(2000), gpu, zipf(2000))
    table.sample(100, seed=0, power=power)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    table.sample(100, seed=1, power=power)
    assert not busy.query()


@pytest.mark.parametrize("power", [0, 0.75])
def test_a_graph_follows_its_seed_and_the_tables_growth(gpu, power):
    table, seed = table_of(scrambled(50), gpu, zipf(50)), torch.tensor(0, device=gpu)
    table.sample(100, seed=seed, power=power)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = table.sample(100, seed=seed, power=power)
    for step in (1, 2):
        table.push(scrambled(20_000 * step), torch.zeros(20_000 * step, 3))
        seed += 1
        graph.replay()
        assert_same_bits(drawn, table.sample(100, seed=step, power=power))
