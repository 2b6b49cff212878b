import copy
import pickle

import pytest
import torch
from helpers import assert_same_bits, table_state
from tier_helpers import (
    DIM,
    KEYS,
    ROWS,
    Run,
    assert_same_rows,
    assert_within_budgets,
    below,
    each_lower,
    storage_over,
    table,
    tiers,
    twins,
    update,
    vectors,
)

import heterps
from heterps import CapacityError, Storage, TableConfig, rules


@each_lower
def test_budgets_hold_after_every_step_of_growth(device, tmp_path, lower):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path), keys=KEYS[:0])
    taken = []
    for keys in KEYS.split(100):
        update(pair, keys)
        assert_within_budgets(comm)
        taken.append(tiers(comm, "bytes")["device"])
        assert sum(tiers(comm, "rows").values()) == keys[-1] + 1
    assert taken[0] < 2**18 < taken[-1]
    assert tiers(comm, "budget")["device"] == 2**19
    assert below(comm, "rows") > ROWS * 3 / 4
    assert_same_rows(comm, twin)


@each_lower
def test_two_models_share_one_storage(device, tmp_path, lower):
    storage, twin = storage_over(lower, tmp_path, 2**21), Run(device).train(range(6))
    first, second = Run(device, storage), Run(device, storage)
    for number in range(6):
        assert_within_budgets(first.train([number]), second.train([number]))
    assert below(first, "fetched") > 0 < below(second, "fetched")
    first.assert_like(twin)
    first.comm.close()
    second.train(range(6, 9)).assert_like(twin.train(range(6, 9)))


@pytest.mark.parametrize("lower", ["host", "host+disk"])
def test_a_later_model_gets_its_share_of_the_device(device, tmp_path, lower):
    storage = storage_over(lower, tmp_path, 2**21)
    first, second = (tiers(each, "rows") for each in [table(device, storage) for _ in range(2)])
    assert first["device"] < 1.5 * second["device"]


def test_the_index_leaves_a_device_that_is_too_small_for_it(device, tmp_path):
    host_bytes, refuge = (2**15, "disk") if device == "cpu" else (2**22, "host")
    config, keys = TableConfig("t", 2, rule=rules.SGD()), torch.arange(12_000)
    storage = Storage(2**18, host_bytes, tmp_path)
    hashed, twin = (heterps.HashTable(config, device=device, storage=s) for s in (storage, None))
    moved = []
    for some in (*keys.split(500), keys[::30]):
        assert_same_bits(hashed.pull(some), twin.pull(some))
        for each in (hashed, twin):
            each.push(some, vectors(some, 2).to(device))
        assert_within_budgets(hashed)
        moved.append(tiers(hashed, "index_bytes"))
    assert moved[0][refuge] == moved[-1]["device"] == 0
    assert moved[-1][refuge] > 2**18
    assert_same_bits(table_state(hashed), table_state(twin))


@pytest.mark.parametrize("host_bytes", [None, 2**19], ids=["a limit", "full tiers"])
def test_a_full_storage_makes_no_rows_and_loses_none(device, tmp_path, host_bytes):
    comm, twin = pair = twins(device, Storage(2**19, host_bytes), keys=KEYS[:0])
    with pytest.raises(CapacityError, match="rows are intact"):
        update(pair, KEYS, batch=50)
    rows = comm.size("t")
    assert rows * DIM * 4 > 0.6 * (2**19 + (host_bytes or 0))
    assert bool(below(comm, "rows")) == bool(host_bytes)
    assert_within_budgets(comm)
    heterps.save(tmp_path / "saved", comm)
    heterps.load(tmp_path / "saved", loaded := table(device))
    assert_same_rows(loaded, twin)
    update(pair, KEYS[:rows], batch=50)
    for each in pair:
        each.erase("t", KEYS[:300])
    update(pair, KEYS[-100:], batch=50)
    assert_same_rows(comm, twin)


@each_lower
@pytest.mark.parametrize("first", [0, ROWS - 1000, ROWS], ids=["old", "mixed", "new"])
def test_a_batch_that_is_larger_than_the_device_is_refused(device, tmp_path, lower, first):
    comm, twin = pair = twins(device, storage_over(lower, tmp_path))
    with pytest.raises(CapacityError, match=r"2,000 rows.*smaller batch"):
        comm.pull_sparse("t", KEYS[:2000] + first)
    assert_same_rows(comm, twin)
    update(pair, (KEYS[:100] + first).repeat(20), batch=2000)  # Only distinct keys count.
    assert_same_rows(comm, twin)
    assert_within_budgets(comm)


def test_a_graph_can_capture_a_limit_and_not_tiers(gpu):
    limited, twin = Run(gpu, Storage(2**26)), Run(gpu)
    tiered = Run(gpu, storage_over("host", None, 2**20))
    batch = dict.fromkeys(("user", "item"), KEYS[:64].to(gpu))

    def step(run):
        run.backward(run.forward(batch))
        run.step()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(limited), step(tiered)
    with torch.cuda.graph(graph, stream=stream):
        step(limited)
    for _ in range(3):
        limited.optimizer.prepare_replay()
        graph.replay()
    with (
        pytest.raises(heterps.StateError, match="cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
    ):
        step(tiered)
    for run in (tiered,) * 3 + (twin,) * 4:
        step(run)
    assert_same_bits([limited.state(), tiered.state()], [twin.state()] * 2)


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("device_bytes", 0, ValueError),
        ("device_bytes", "1GB", TypeError),
        ("host_bytes", -1, ValueError),
        ("host_bytes", 1.5, TypeError),
        ("disk", 3, TypeError),
        ("disk", "", ValueError),
    ],
)
def test_a_bad_argument_is_named(argument, value, error):
    with pytest.raises(error, match=argument):
        Storage(**{argument: value})


def test_storage_that_cannot_be_used_is_refused(device, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"file.*cannot be used"):
        table(device, Storage(2**20, disk=tmp_path / "file"))
    with pytest.raises(TypeError, match=r"must be a heterps\.Storage"):
        table(device, {"device_bytes": 2**20})
    with pytest.raises(ValueError, match="give device_bytes"):
        table("cpu", Storage(disk=tmp_path))
    owner = heterps.Embedding(4, name="t", device=device, storage=Storage(16e6))
    with pytest.raises(ValueError, match="differs from share's"):
        heterps.Embedding(4, name="t", share=owner, storage=Storage(2**20))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_tables_with_a_storage_are_not_copied(device, duplicate):
    place = {"device": device, "storage": Storage(2**20, 2**20)}
    for holder in (
        heterps.HashTable(TableConfig("t", 4), **place),
        heterps.HeterComm([TableConfig("t", 4)], **place),
        heterps.Embedding(4, name="t", **place),
    ):
        with pytest.raises(TypeError, match=r"use heterps\.save"):
            duplicate(holder)
    assert pickle.loads(pickle.dumps(place["storage"])) == place["storage"]
