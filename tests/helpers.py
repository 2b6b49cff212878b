import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import jobs
import torch

import heterps
from heterps import rules
from heterps.backend.structs import LATE, constant
from heterps.engine.router import Router
from heterps.engine.shard import TableShard
from heterps.table import snapshot

TESTS = Path(__file__).parent


def every_rule(**ctr):
    """By name, with Ctr once for each of its optimizers."""
    return {name: getattr(rules, name)() for name in rules.__all__ if name != "Ctr"} | {
        f"Ctr with {name}": rules.Ctr(optimizer=name, **ctr)
        for name in ("adagrad", "adam", "shared_adam")
    }


def rows_of(module, table):
    """This rank's keys and vectors of a table."""
    state = heterps.local_state_dict(module)
    return state[f"tables.{table}.keys"], state[f"tables.{table}.vector"].float()


class LocalTable(heterps.HashTable):
    """This rank's rows of one table of a module or a HeterComm."""

    _shard = None

    def __init__(self, holder, table):
        self._engine = getattr(holder, "comm", holder)._engine
        shard = self._engine.shard(table)
        self._shard = TableShard(Router(self._engine.context, None), shard.group, shard.number)


def table_state(holder, table=None):
    """This rank's tensors of one table, as `state_dict()` names them. It takes any holder of it."""
    shard = (holder if table is None else LocalTable(holder, table))._shard
    return snapshot.take([shard])[0]


def copied_state(model):
    return {name: tensor.clone() for name, tensor in heterps.local_state_dict(model).items()}


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def jagged(samples, longest, vocabulary, device, generator=None):
    lengths = torch.randint(longest + 1, (samples,), generator=generator)
    keys = torch.randint(vocabulary, (int(lengths.sum()),), generator=generator) * 2**40 - 5
    return keys.to(device), lengths.to(device)


def python_command(code):
    """Arguments for subprocess that run code which may import heterps and these tests' modules."""
    path = os.pathsep.join((str(TESTS), str(Path(heterps.__file__).parents[1])))
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:0] = {path!r}.split({os.pathsep!r})\n{code}",
    ]


def run_python(code, **environment):
    """What a fresh interpreter prints. `jobs.python` starts sooner, with heterps imported."""
    done = subprocess.run(
        python_command(code), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_own_process(function, *arguments):
    """Calls a test module's function where CUDA has not started, so that it gets enough queues."""
    path = Path(inspect.getfile(function))
    code = (
        "from heterps.bench.local_ranks import ask_for_queues; ask_for_queues()\n"
        f"from heterps import *; sys.path.append({str(path.parent)!r}); import {path.stem}\n"
        f"print(repr({path.stem}.{function.__name__}(*{arguments!r})))"
    )
    done = jobs.python(*python_command(code)[1:])
    assert done.returncode == 0, done.stdout + done.stderr
    return ast.literal_eval(done.stdout)


def rank_7_was_late(operation):
    """The error word that a device would leave."""
    return LATE | (7 + 1) << constant("kFaultRankShift") | operation << 24


POLICY = {"admit_after": 2, "max_rows": 700, "ttl_steps": 9}
WITH_UNKNOWN = POLICY | {"unknown_key": -1}


class ClickModel(torch.nn.Module):
    """Two table groups, a table that two features share, mean pooling, and a dense layer."""

    def __init__(self, device, rule=None, seed=0, dtype=torch.float32, policy=None, **place):
        super().__init__()
        options = {"rule": rule or heterps.rules.Adagrad(initial_accumulator=0.1), "dtype": dtype}
        options |= policy or {}
        tables = [
            heterps.TableConfig("user", 4, **options),
            heterps.TableConfig("item", 8, features=["item", "history"], pooling="mean", **options),
        ]
        self.emb = heterps.EmbeddingBagCollection(tables, device=device, seed=seed, **place)
        self.top = torch.nn.Linear(20, 1, device=device)
        with torch.no_grad():
            self.top.weight.copy_(torch.linspace(-1, 1, 20))
            self.top.bias.zero_()

    def forward(self, batch):
        return self.top(self.emb(batch).values())

    def loss(self, batch):
        return (self(batch).float() - 1).square().mean()

    def optimizer(self, kind=torch.optim.SGD, **options):
        return heterps.Optimizer(self, dense=kind(self.parameters(), lr=0.05, **options))


def click_batch(number, device, samples=16, vocabulary=40):
    generator = torch.Generator().manual_seed(number)
    user, item = torch.randint(vocabulary, (2, samples), generator=generator).to(device) * 2**40 - 5
    return {
        "user": user,
        "item": item,
        "history": jagged(samples, 4, vocabulary, device, generator),
    }


def train(model, optimizer, numbers, **sizes):
    for number in numbers:
        model.loss(click_batch(number, model.emb.device, **sizes)).backward()
        optimizer.step()
        optimizer.zero_grad()
