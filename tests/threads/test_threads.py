"""Any thread may call, and each call sees whole steps."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, run_python
from oracle import OracleTable, initial_row
from stepping import CLOCK, DIMS, Counting, beside

import heterps
from heterps import HashTable, TableConfig, rules

PATIENCE = 60


def train(model, steps, keys=500):
    """For `beside`. Half of each step's keys are new."""
    for step in range(steps):
        model.step(torch.arange(keys) + step * keys // 2)
        if step % 3 == 0:
            yield


def test_a_save_in_a_thread_loads_and_holds_one_whole_step(device, tmp_path):
    model, seen = Counting(device), set()
    (saves,) = beside(
        lambda: train(model, 20), lambda n: heterps.save(tmp_path / str(n), model, model.optimizer)
    )
    for number in range(saves):
        heterps.load(tmp_path / str(number), loaded := Counting(device))
        (step,) = loaded.clocks()
        rows = loaded.comm("b").find("b", torch.arange(6000))[0]
        assert rows.sum() == step * 500 * DIMS["b"]
        seen.add(step)
    assert len(seen) > 2


def test_deltas_from_a_thread_and_then_one_at_rest_give_the_models_rows(device, tmp_path):
    model, follower = Counting(device), Counting(device)
    heterps.save(tmp_path / "base", model)
    (deltas,) = beside(
        lambda: train(model, 20), lambda n: heterps.save_delta(tmp_path / str(n), model)
    )
    heterps.save_delta(tmp_path / str(deltas), model)
    for name in ("base", *range(deltas + 1)):
        heterps.load(tmp_path / str(name), follower)
    assert deltas > 1
    assert_same_bits(follower.state_dict(), model.state_dict())


def test_find_in_threads_gives_the_rows_while_the_table_grows(device):
    table, keys = HashTable(TableConfig("t", 16), device=device), torch.arange(20_000)
    rows = table.pull(keys)

    def grow():
        for start in range(1, 16):
            table.pull(keys + start * len(keys))

    def find(_):
        values, found = table.find(keys)
        assert found.all()
        assert torch.equal(values, rows)

    beside(grow, find, find)
    assert table.stats()["growths"] > 2


def test_state_dict_in_a_thread_has_all_modules_at_one_step(device):
    model, seen = Counting(device), set()
    model.step(torch.arange(50))

    def check(_):
        state = model.state_dict()
        names = [name.removesuffix("stamp") for name in state if name.endswith("stamp")]
        (step,) = {int(state[f"{name}stamp"][-1]) for name in names}
        assert {float(state[f"{name}vector"][0, 0]) for name in names} == {step}
        assert len(list(model.parameters())) == 3
        seen.add(step)

    beside(lambda: train(model, 40, keys=50), check, check)
    assert len(seen) > 2


def test_state_dict_beside_loads_has_all_modules_at_one_step(device, tmp_path):
    model = Counting(device)
    for name in "01":
        model.step(torch.arange(50))
        heterps.save(tmp_path / name, model)

    def check(_):
        stamps = [tensor for name, tensor in model.state_dict().items() if name.endswith("stamp")]
        assert len({int(stamp[-1]) for stamp in stamps}) == 1

    beside(lambda: [heterps.load(tmp_path / str(n % 2), model) for n in range(10)], check)


@pytest.mark.parametrize("part", ["first", "second"])
def test_a_thread_may_save_a_part_of_the_model_with_the_whole_optimizer(part, tmp_path):
    model = Counting("cpu")
    module = getattr(model, part)
    beside(lambda: train(model, 20), lambda _: heterps.save(tmp_path, module, model.optimizer))
    assert model.clocks() == {20}


def test_a_module_keeps_its_tables_while_another_thread_casts_it():
    module = heterps.Embedding(2, name="t", device="cpu")
    comm = module.comm

    def look(_):
        assert module.comm is comm

    beside(lambda: [module.float() for _ in range(2000)], look)


def test_one_threads_two_states_in_one_dictionary_keep_their_own_steps(device):
    model = Counting(device)
    state = model.state_dict(prefix="before.")
    model.step(torch.arange(50))
    model.state_dict(destination=state, prefix="after.")
    assert [int(state[f"{it}.first.tables.a.stamp"][-1]) for it in ("before", "after")] == [0, 1]


def test_loads_in_a_thread_are_seen_whole(device, tmp_path):
    comm, keys = heterps.HeterComm([TableConfig("t", 4)], device=device), torch.arange(3000)
    for value in (0, 1):
        comm.clear("t")
        comm.build_ps("t", keys[value::2], torch.full((1500, 4), value + 1.0))
        heterps.save(tmp_path / str(value), comm)

    def find(_):
        values, found = comm.find("t", keys)
        assert found.sum() == 1500
        assert len(values[found].unique()) == 1
        assert copy.deepcopy(comm).size("t") == 1500

    beside(lambda: [heterps.load(tmp_path / str(n % 2), comm) for n in range(10)], find)


class Script:
    """Seeded steps, and the oracle's rows after each. Block n of the keys is trained in the steps
    n - 2 to n, and half of it is erased at some time after that.
    """

    STEPS, BLOCK = 24, 120

    def __init__(self, seed):
        generator, blocks = torch.Generator().manual_seed(seed), self.STEPS + 2
        rule = rules.Adagrad(initial_accumulator=0.1)
        self.tables = [TableConfig("a", 3, rule=rule), TableConfig("b", 8, rule=rules.Adam())]
        self.keys = torch.randint(-(2**62), 2**62, (blocks, self.BLOCK), generator=generator)
        self.batches = [self.keys[step : step + 3].flatten() for step in range(self.STEPS)]
        self.grads = torch.randn(self.STEPS, 3 * self.BLOCK, 11, generator=generator)
        oracles = [OracleTable(config) for config in self.tables]
        self.rows = [self._rows(oracles)]
        for keys, grads in zip(self.batches, self.grads, strict=True):
            for oracle, columns in zip(oracles, grads.split([3, 8], 1), strict=True):
                oracle.push(keys.tolist(), columns)
            self.rows.append(self._rows(oracles))

    def _rows(self, oracles):
        keys = self.keys.flatten().tolist()
        if not oracles[0].rows:
            self._initial = [{k: initial_row(o.config, 0, k) for k in keys} for o in oracles]
        each = zip(oracles, self._initial, strict=True)
        return np.hstack([[o.rows.get(key, initial[key]) for key in keys] for o, initial in each])

    def moment_of(self, values):
        """The steps that both tables' rows are the oracle's after. An absent row is zeros."""
        values = values.cpu().numpy()
        present = np.repeat([values[:, :3].any(1), values[:, 3:].any(1)], [3, 8], 0).T
        errors = [abs(values - rows)[present].max(initial=0) for rows in self.rows]
        step = int(np.argmin(errors))
        assert errors[step] < 2e-5
        for column in (0, 3):
            kept, erasable = present[:, column].reshape(-1, self.BLOCK // 2, 2).transpose(2, 0, 1)
            made, gone = kept.all(1).sum(), (kept & ~erasable).all(1).sum()
            assert made in (step + 3, step + 2 if step else 0)  # After a forward, or a step.
            blocks = np.arange(len(kept))[:, None]
            assert (kept == (blocks < made)).all()
            assert (erasable == ((gone <= blocks) & (blocks < made))).all()
        return step


@pytest.mark.parametrize("tiers", [False, True], ids=["on the device", "over tiers"])
def test_four_threads_that_train_read_erase_and_save_agree_with_the_oracle(device, tiers, tmp_path):
    def build(storage=None):
        model = heterps.EmbeddingBagCollection(script.tables, device=device, storage=storage)
        model.steps = torch.nn.Parameter(torch.zeros((), device=device))
        return model

    def every_row(module):
        with torch.no_grad():
            return module(dict.fromkeys("ab", script.keys.flatten())).values()

    def on_own_stream(call):
        if device == "cpu":
            return call
        stream = torch.cuda.Stream()

        def diverted(*arguments):
            with torch.cuda.stream(stream):
                call(*arguments)

        return diverted

    def learn():
        for step, (keys, grads) in enumerate(zip(script.batches, script.grads, strict=True)):
            out = model(dict.fromkeys("ab", keys)).values()
            ((out * grads.to(device)).sum() - model.steps).backward()
            optimizer.step()
            optimizer.zero_grad()
            trained.append(step)
            if step % 3 == 0:
                yield

    def erase(_):
        if len(erased) == len(trained):
            return time.sleep(0.001)
        for table in "ab":
            model.comm.erase(table, script.keys[len(erased), 1::2])
        erased.append(len(erased))

    def save(number):
        (heterps.save_delta if number % 4 else heterps.save)(tmp_path / str(number), model)

    script, trained, erased, read = Script(seed=7), [], [], []
    model = build(heterps.Storage(2**18, 2**20) if tiers else None)
    optimizer = heterps.Optimizer(model, dense=torch.optim.SGD([model.steps], lr=1))
    reader = heterps.EmbeddingBagCollection(script.tables, share=model).eval()
    others = (lambda _: read.append(every_row(reader).cpu()), erase, save)
    *_, saves = beside(learn, *map(on_own_stream, others))
    save(saves)

    moments = [script.moment_of(values) for values in read]
    assert moments == sorted(moments)
    follower, saved = build().eval(), []
    for number in range(saves + 1):
        heterps.load(tmp_path / str(number), follower)
        saved.append(script.moment_of(every_row(follower)))
        assert saved[-1] == follower.steps
    assert_same_bits(follower.state_dict(), model.state_dict())
    assert saved[-1] == script.STEPS
    assert min(len(set(moments)), len(set(saved)), len(erased)) > 2
    assert bool(model.comm.stats()["tiers"]["host"]["rows"]) == tiers


class Pausing(dict):
    """A batch that calls `pause` from within the forward that reads it."""

    def __init__(self, pause, batch):
        super().__init__(batch)
        self._pause = pause

    def __getitem__(self, feature):
        self._pause()
        return super().__getitem__(feature)


def test_readers_run_side_by_side_and_each_gets_its_own_errors():
    module = heterps.EmbeddingBagCollection([TableConfig("t", 4)], device="cpu")
    keys, lengths = torch.arange(6), torch.ones(6, dtype=torch.int64)
    rows, both_inside = module.comm.pull_sparse("t", keys), threading.Barrier(2, timeout=PATIENCE)
    module.eval()

    def read(_=None):
        assert_same_bits(module({"t": (keys, lengths)}).values().detach(), rows)

    def meet():
        assert_same_bits(module.comm.find("t", keys)[0], rows)
        both_inside.wait()

    def misread():
        for _ in range(300):
            with pytest.raises(heterps.BatchError):
                module({"t": (keys, 2 * lengths)})

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(module, [Pausing(meet, {"t": keys})] * 2))
    beside(misread, read)


def test_backward_and_zero_grad_do_not_wait_for_a_save(device, tmp_path):
    module = heterps.Embedding(2, name="t", device=device)
    optimizer, out = heterps.Optimizer(module), module(torch.arange(3))
    with ThreadPoolExecutor(1) as pool:

        def from_within_the_save(*_):
            pool.submit(lambda: (out.sum().backward(), optimizer.zero_grad())).result(PATIENCE)
            done.append(True)

        done = []
        module.register_state_dict_pre_hook(from_within_the_save)
        heterps.save(tmp_path, module)
    assert done


def test_tables_that_share_a_budget_take_turns(device):
    storage = heterps.Storage(2**20, 2**23)
    first, second = (HashTable(TableConfig("t", 16), device=device, storage=storage) for _ in "ab")
    twin, batches = HashTable(TableConfig("t", 16), device=device), torch.arange(20_000).split(500)

    def fill(table):
        for keys in batches:
            table.push(keys, torch.ones(len(keys), 16))
        return table.export()

    with ThreadPoolExecutor(2) as pool:
        assert_same_bits(list(pool.map(fill, [first, second])), [fill(twin)] * 2)


def test_a_save_in_a_thread_holds_one_whole_replay_of_a_graph(gpu, tmp_path):
    model, keys = Counting(gpu), torch.tensor([CLOCK, *range(500)], device=gpu)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model.learn(keys)
    with torch.cuda.graph(graph, stream=side):
        model.learn(keys)

    def replay():
        for _ in range(20):
            keys[1:] += 250
            model.optimizer.prepare_replay()
            time.sleep(0.002)
            graph.replay()

    (saves,) = beside(replay, lambda number: heterps.save(tmp_path / str(number), model))
    for number in range(saves):
        heterps.load(tmp_path / str(number), loaded := Counting(gpu))
        (step,) = loaded.clocks()
        assert loaded.comm("c").size("c") == 1 + 250 * (step + 1)
    assert saves > 2

    def unannounced(*_):
        graph.replay()

    before = (tmp_path / "0/manifest.json").read_bytes()
    model.optimizer.prepare_replay()
    model.register_state_dict_pre_hook(unannounced)
    with pytest.raises(heterps.StateError, match=r"changed while .*prepare_replay"):
        heterps.save(tmp_path / "0", model)
    assert (tmp_path / "0/manifest.json").read_bytes() == before


@pytest.mark.slow
def test_a_thread_and_an_exit_handler_save_and_load_after_the_main_thread_has_returned(tmp_path):
    code = f"""
import atexit, threading, torch, heterps
def save_and_load(name):
    heterps.save({str(tmp_path)!r} + name, comm)
    comm.clear("t")
    heterps.load({str(tmp_path)!r} + name, comm)
    print(comm.size("t"))
comm = heterps.HeterComm([heterps.TableConfig("t", 4)], device="cpu")
comm.pull_sparse("t", torch.arange(9))
atexit.register(save_and_load, "/at_exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save_and_load("/late"))).start()
"""
    assert run_python(code).split() == ["9", "9"]
