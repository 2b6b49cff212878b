"""Sizes past 32 bits, running out of memory, leaks and forks."""

import ctypes
import gc
import resource
import weakref

import psutil
import pytest
import torch
from helpers import ClickModel, assert_same_bits, copied_state, train

import heterps
from heterps import HashTable, TableConfig, rules
from heterps.backend import backend_for

pytestmark = pytest.mark.usefixtures("row_order")
MIB = 2**20


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def live_regions(device, monkeypatch):
    """The regions that exist, of those made during the test."""
    regions, kind = weakref.WeakSet(), type(backend_for(device).runtime)
    make = kind.region

    def tracked(runtime):
        regions.add(region := make(runtime))
        return region

    monkeypatch.setattr(kind, "region", tracked)
    return regions


def usage(device):
    process = psutil.Process()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed blocks that glibc keeps would count.
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return process.memory_info().rss, on_gpu, process.num_fds()


def assert_level(now, before):
    assert now[0] < before[0] + 16 * MIB
    assert now[1] < before[1] + MIB
    assert now[2] <= before[2]


def test_rows_past_four_gib_and_two_billion_elements(device):
    config = TableConfig("t", 4096, rule=rules.SGD(lr=1), dtype=torch.float16)
    comm, rows = heterps.HeterComm([config], device=device), 2**19 + 64
    comm.reserve("t", rows)
    free_rows = comm._engine.groups[0].index.arena.free_rows
    free_rows.copy_(torch.arange(len(free_rows)).flip(0))  # Untouched pages then cost nothing.
    keys, values = torch.arange(64), torch.randint(100, (64, 4096)).float()
    comm.build_ps("t", keys, values)
    comm.push_sparse("t", keys, torch.ones(64, 4096))
    assert next(comm._engine.groups[0].index.entries([0])).rows.long().min() * 4096 >= 2**31
    assert_same_bits(comm.pull_sparse("t", keys), values - 1)


def test_output_past_two_billion_elements(gpu):
    config = TableConfig("t", 4096, rule=rules.SGD(lr=1), init=heterps.Constant(2))
    module = heterps.EmbeddingBagCollection([config], device=gpu)
    keys = torch.arange(2**19 + 8, device=gpu) // 2**19
    out = module({"t": keys}).values()
    assert [float(x) for x in out.detach().aminmax()] == [2, 2]
    grad = out.detach().zero_()
    grad[-8:] = 1
    out.backward(grad)
    heterps.Optimizer(module).step()
    assert module.comm.find("t", torch.tensor([0, 1]))[0].unique(dim=1).tolist() == [[2], [-6]]


@pytest.mark.parametrize(("rows", "words"), [(2**31, "cannot hold"), (2**31 - 1, "cannot grow")])
def test_an_impossible_size_is_refused(device, rows, words):
    comm = heterps.HeterComm([TableConfig("t", 4096, rule=rules.Adam())], device=device)
    keys = torch.arange(10)
    before, size = comm.pull_sparse("t", keys), comm.stats()["tables"]["t"]["bytes"]
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (2**42, hard))  # For systems that promise any size.
    try:
        with pytest.raises(heterps.CapacityError, match=f"table 't' {words}"):
            comm.reserve("t", rows)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    assert comm.stats()["tables"]["t"]["bytes"] == size
    assert_same_bits(comm.pull_sparse("t", torch.arange(20))[:10], before)


@pytest.mark.parametrize("limit", [100_000, 700_000], ids=["arena", "index"])
def test_after_growth_fails_the_table_can_be_read_saved_and_trained(device, monkeypatch, limit):
    model, twin = ClickModel(device), ClickModel(device)
    optimizer = model.optimizer()
    train(model, optimizer, range(2))
    before, kind = copied_state(model), type(backend_for(device).runtime.region())
    resize = kind.resize

    def limited(region, size):
        if size > limit:
            raise MemoryError("no memory")
        resize(region, size)

    monkeypatch.setattr(kind, "resize", limited)
    keys = torch.arange(20_000, device=device)
    with pytest.raises(heterps.CapacityError, match=r"'user' cannot grow .* rows are intact"):
        model({"user": keys, "item": keys, "history": keys})
    assert_same_bits(model.state_dict(), before)
    train(model, optimizer, range(2, 4))
    train(twin, twin.optimizer(), range(4))
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.fixture
def memory_budget(device, live_regions, monkeypatch):
    """A function that lets the test's regions take this many more bytes in all."""
    kind = type(backend_for(device).runtime.region())
    resize = kind.resize

    def allow(more):
        most = sum(region.size for region in live_regions) + more

        def limited(region, size):
            if sum(each.size for each in live_regions) - region.size + size > most:
                raise MemoryError("no memory")
            resize(region, size)

        monkeypatch.setattr(kind, "resize", limited)

    return allow


@pytest.mark.parametrize("spare", [0, 30_000, 50_000, 100_000])
def test_a_load_that_runs_out_of_memory_keeps_the_old_rows(device, memory_budget, spare):
    tables = [TableConfig("t", 4), TableConfig("neighbour", 4)]
    source, module = (heterps.EmbeddingCollection(tables, device=device) for _ in range(2))
    for each in (source, module):  # With nothing else in it, the index would be emptied in place.
        each.comm.build_ps("neighbour", torch.arange(1), torch.ones(1, 4))
    source.comm.build_ps("t", torch.arange(1000), torch.ones(1000, 4))
    module.comm.build_ps("t", torch.arange(1000) + 5000, torch.zeros(1000, 4))
    saved, before = source.state_dict(), copied_state(module)
    without_neighbour = {name: tensor for name, tensor in saved.items() if ".t." in name}
    memory_budget(spare)
    if spare < 50_000:
        with pytest.raises(heterps.CapacityError):
            module.load_state_dict(without_neighbour, strict=False)
    else:
        module.load_state_dict(without_neighbour, strict=False)
    assert_same_bits(module.state_dict(), before if spare < 50_000 else saved)


def test_growth_gives_up_its_headroom_when_memory_is_short(device, memory_budget):
    comm = heterps.HeterComm([TableConfig("t", 64, rule=rules.SGD())], device=device)
    memory_budget(1000 * (260 * 9 // 8 + 20))  # Rows with headroom leave no room for an index.
    comm._engine.groups[0].capacity.reserve(1000, spare=125)
    assert comm.stats()["tables"]["t"]["capacity"] == 1000


def test_ten_thousand_steps_leak_nothing(device, collector_off):
    module = heterps.Embedding(16, name="t", device=device)
    optimizer, keys = heterps.Optimizer(module), torch.arange(256, device=device)
    for step in range(10_000):
        out = module(keys)
        if step % 3:
            out.sum().backward()
            if step % 3 == 1:
                optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        if step == 500:
            before = usage(device)
    assert_level(usage(device), before)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_a_hundred_tables_come_and_go(device, collector_off, live_regions, closed):
    keys, kept = torch.arange(5000, device=device), []
    for number in range(100):
        module = heterps.Embedding(128, name="t", device=device)
        optimizer = heterps.Optimizer(module)
        module(keys).sum().backward()
        optimizer.step()
        assert live_regions
        if closed:
            module.comm.close()
            kept.append(module)
        del module, optimizer
        assert not live_regions
        if number == 10:
            before = usage(device)
    assert_level(usage(device), before)


def test_gpu_memory_is_returned(gpu):
    # Other processes may share the card, so this asks for more in all than it has.
    rows = torch.cuda.get_device_properties(gpu).total_memory // 32 // 4096
    for _ in range(40):
        comm = heterps.HeterComm([TableConfig("t", 1024, rule=rules.SGD())], device=gpu)
        comm.reserve("t", rows)
        assert comm.stats()["tables"]["t"]["capacity"] == rows
        comm.close()


class _Dropping(torch.utils.data.Dataset):
    """Each worker lets go of its copy of the table."""

    def __init__(self, table):
        self.table = table

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.table.close()
        return index


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_fork_and_exit_leave_the_table_alone(device):
    table, keys = HashTable(TableConfig("t", 4), device=device), torch.arange(50_000)
    before = table.pull(keys)
    loader = torch.utils.data.DataLoader(
        _Dropping(table), num_workers=2, multiprocessing_context="fork"
    )
    assert [int(item) for item in loader] == [0, 1, 2, 3]
    table.pull(keys + 50_000)
    assert_same_bits(table.pull(keys), before)


def test_a_refusal_of_room_stands_until_the_headroom_has_been_seen_to(monkeypatch):
    table = heterps.HashTable(heterps.TableConfig("t", 4), device="cpu")
    capacity = table._shard.group.capacity
    capacity.reserve(150)
    with monkeypatch.context() as patch:  # The device lags.
        patch.setattr("heterps.backend.host._Done.query", lambda _: False)
        assert [capacity.takes(100), capacity.takes(100)] == [True, False]
    assert not capacity.takes(100)
    table.pull(torch.arange(10))
    assert capacity.takes(100)
