"""Runs the `heterps` command in this process, and makes checkpoints for it to read."""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from oracle import owner

import heterps
from heterps import HeterComm, TableConfig, rules
from heterps.checkpoint.folder import drafting
from heterps.checkpoint.manifest import Manifest, SavedTable, Shard
from heterps.checkpoint.parts import PartWriter
from heterps.cli import main

KEYS = torch.tensor([7, -1, 2**63 - 1, 0, -(2**63), 12, 2**40, 3])


class Done(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["heterps", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    if isinstance(code := ending.value.code, str):
        return Done(1, out.getvalue(), code)
    return Done(code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    done = run(*arguments)
    assert done.code == 0, done
    return done


def refusal(*arguments):
    done = run(*arguments)
    assert done.code, done
    assert done.err.startswith("heterps: "), done
    return done.err


def report(*arguments, code=0):
    done = run(*arguments, "--json")
    assert done.code == code, done
    return json.loads(done.out, parse_constant=pytest.fail)


def row(path, key, table="t"):
    return report("inspect", path, "--key", key, "--table", table)["tables"][0]


def tables(*configs, seed=0):
    return HeterComm(configs, device="cpu", seed=seed)


def train(comm, config, keys=KEYS, show=1.0, click=0.0):
    keys, counts = torch.as_tensor(keys), {}
    if is_ctr := isinstance(config.rule, rules.Ctr):
        counts = {"show": torch.ones(len(keys)) * show, "click": torch.ones(len(keys)) * click}
    comm.push_sparse(config.name, keys, torch.randn(len(keys), config.dim + is_ctr), **counts)


def trained(path, *configs):
    configs = configs or [TableConfig("t", 3)]
    comm = tables(*configs)
    for config in configs:
        train(comm, config)
    heterps.save(path, comm)
    return comm


def loaded(path, *configs):
    succeed("verify", path)
    heterps.load(path, comm := tables(*configs, seed=5))
    return comm


def vectors(comm, keys=KEYS, table="t"):
    values, found = comm.find(table, torch.as_tensor(keys))
    assert found.all()
    return values


def write_by_hand(path, *shards, rows=None, **fields):
    """A table "t" of dim 2, as no save would write it. A shard is a list of its parts' columns."""
    with drafting(path) as draft:
        written = []
        for rank, parts in enumerate(shards):
            with PartWriter(draft.parts, rank) as writer:
                for columns in parts:
                    writer.write(0, "rows", columns)
                count = sum(len(columns["keys"]) for columns in parts)
                written.append(Shard(rows or count, parts=writer.parts(0)))
        table = SavedTable("t", 2, "float32", written, **fields)
        draft.commit(Manifest(draft.id, draft.id, [table], world_size=len(shards)))
    return path


def part(*keys):
    keys = torch.tensor(keys, dtype=torch.int64)
    return {"keys": keys, "vector": torch.stack([keys % 100, keys % 7], 1).float()}


def sharded(keys, world_size):
    return [
        [part(*(k for k in keys if owner(k, world_size) == rank))] for rank in range(world_size)
    ]
