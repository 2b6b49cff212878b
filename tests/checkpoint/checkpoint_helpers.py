import copy
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import LocalTable, assert_same_bits
from jobs import DEVICES, Shape, on_ranks

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint import files, table_writer, tensors
from heterps.checkpoint.disk_folder import PROBE
from heterps.checkpoint.manifest import read_manifest
from heterps.checkpoint.reader import open_checkpoint
from heterps.table import index

AWKWARD = [0, -1, -2, -3, -(2**63), 2**63 - 1, 2**53, 2**53 + 1, 7, 2**32 + 7]
POLICIES = {"admit_after": 2, "ttl_steps": 4, "max_rows": 40}

ONE_WAY = {"routes": ["direct"], "launchers": ["torchrun"]}
on_two_ranks = on_ranks(layouts=["1x2"], **ONE_WAY)
on_two_cpu_ranks = on_ranks(devices=["cpu"], layouts=["1x2"], **ONE_WAY)


def with_another_process(devices=DEVICES):
    shapes = [Shape(device, "forked", "1x1").param() for device in devices]
    return pytest.mark.parametrize("job", shapes, indirect=True)


class Net(torch.nn.Module):
    """Two tables in one group and one in another, a table that two modules share, and buffers."""

    def __init__(self, device, group, seed, dim, hidden, options):
        super().__init__()
        tables = [
            TableConfig("user", dim, **options),
            TableConfig("item", dim, **options),
            TableConfig("tag", 3, **options),
        ]
        self.emb = heterps.EmbeddingBagCollection(tables, device=device, seed=seed, group=group)
        self.sequence = heterps.EmbeddingCollection([tables[1]], share=self.emb)
        self.clicks = isinstance(options["rule"], rules.Ctr)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.top = torch.nn.Sequential(
                torch.nn.Linear(3 * dim + 3 + 4 * self.clicks, hidden),
                torch.nn.BatchNorm1d(hidden),
                torch.nn.Linear(hidden, 1),
            ).to(device)

    def forward(self, batch, labels):
        given = {"click": labels} if self.clicks else {}
        items = self.sequence({"item": batch["tag"]}, **given).values()
        logits = self.top(torch.cat([self.emb(batch, **given).values(), items], 1))[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)


class Training:
    """A model, its optimizer and a stream of batches whose keys drift."""

    def __init__(self, device, group=None, seed=0, dim=4, hidden=5, **options):
        self.device, options = device, {"rule": rules.Adam(lr=0.01), **options}
        self.model = Net(device, group, seed, dim, hidden, options)
        self.comm = self.model.emb.comm
        self.optimize()

    def optimize(self, kind=torch.optim.Adam, lr=0.01, **options):
        dense = kind(self.model.parameters(), lr=lr, **options)
        self.optimizer = heterps.Optimizer(self.model, dense=dense)

    def loss(self, number):
        generator = torch.Generator().manual_seed(number)
        keys = (torch.randint(60, (3, 32), generator=generator) + 5 * number) * 2**40 - 5
        keys[:, : len(AWKWARD)] = torch.tensor(AWKWARD)
        labels = torch.randint(2, (32,), generator=generator).float().to(self.device)
        batch = dict(zip(("user", "item", "tag"), keys.to(self.device), strict=True))
        return self.model(batch, labels)

    def train(self, numbers):
        for number in numbers:
            self.loss(number).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, path, extra=None):
        heterps.save(path, self.model, self.optimizer, extra=extra)

    def save_delta(self, path, extra=None):
        heterps.save_delta(path, self.model, self.optimizer, extra=extra)

    def load(self, *paths):
        for path in paths:
            self.extra = heterps.load(path, self.model, self.optimizer)
        return self

    def state(self):
        """All that a checkpoint is to restore on this rank."""
        optimizer = self.optimizer.state_dict()
        rates = [(float(group["lr"]), group["betas"]) for group in optimizer["param_groups"]]
        model = heterps.local_state_dict(self.model)
        model = {name.replace("_orig_mod.", ""): tensor for name, tensor in model.items()}
        whole = {"model": model, "optimizer": optimizer["state"], "rates": rates}
        return on_host({**whole, "tables": table_counts(self.comm)})


def on_host(value):
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if hasattr(value, "full_tensor"):
        value = value.full_tensor()
    return value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)


def table_counts(comm):
    counts = ("rows", "steps", "dropped_updates", "evicted", "waiting")
    return {
        name: {
            "lr": comm._engine.shard(name).table.rule.lr,
            **{count: stats[count] for count in counts},
        }
        for name, stats in comm.stats()["tables"].items()
    }


def assert_alike(found, expected):
    assert_same_bits(found.state(), expected.state())


def plain_tables(device, names="t", dim=2, group=None, **options):
    tables = [TableConfig(name, dim, **options) for name in names]
    return heterps.HeterComm(tables, device=device, group=group)


def keys_of(keys, device):
    return torch.tensor(list(keys), dtype=torch.int64, device=device)


def pull(comm, keys, table="t"):
    return comm.pull_sparse(table, keys_of(keys, comm.device))


def push(comm, keys, table="t"):
    keys = keys_of(keys, comm.device)
    grads = torch.ones(len(keys), LocalTable(comm, table).config.dim, device=comm.device)
    comm.push_sparse(table, keys, grads)


def erase(comm, keys, table="t"):
    comm.erase(table, keys_of(keys, comm.device))


def exported(comm):
    return {name: LocalTable(comm, name).export() for name in comm._engine.shards}


def stored_keys(path, table="t", content="rows"):
    """Ascending, and as often as the parts hold them."""
    with open_checkpoint(path) as checkpoint:
        parts = checkpoint.stream(saved_table(path, table).parts(content))
        return sorted(key for _, columns in parts for key in columns["keys"].tolist())


def saved_table(path, table="t"):
    return next(saved for saved in read_manifest(path).tables if saved.name == table)


def files_in(path):
    return sorted(entry for entry in path.rglob("*") if entry.is_file())


def assert_tidy(path):
    manifest = read_manifest(path)
    assert sorted(os.listdir(path)) == ["manifest.json", manifest.folder]
    assert set(os.listdir(path / manifest.folder)) == {file.name for file in manifest.files()}


def flip_byte(file, at):
    """A second call undoes it."""
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def refused(problem, kind=heterps.CheckpointError):
    """`problem` is a pattern, or the path that the error must name."""
    pattern = re.escape(str(problem)) if isinstance(problem, Path) else problem
    return pytest.raises(kind, match=pattern)


def use_small_pieces(patch, size=512, slots=64, listed=24):
    for module in (files, tensors):
        patch.setattr(module, "PIECE_BYTES", size)
    patch.setattr(index, "_SCAN_SLOTS", slots)
    patch.setattr(table_writer, "_MOST_LISTED", listed)


def watch_disk(patch, folder, before):
    """Calls before(name, path) ahead of each call that changes or syncs something in the folder.

    The lock file and the trial of a rename hold no data, and so are not watched.
    """

    def path_of(file):
        return Path(
            os.readlink(f"/proc/self/fd/{file}") if type(file) is int else os.fsdecode(file)
        )

    def watch(name):
        original = getattr(os, name)

        def watched(first, *others, **options):
            path = path_of(first)
            if options.get("dir_fd") is not None:
                path = path_of(options["dir_fd"]) / path
            is_watched = path.is_relative_to(folder) and not {"writer.lock", PROBE} & {*path.parts}
            if is_watched and (name != "open" or others[0] & os.O_CREAT):
                before(name, path)
            return original(first, *others, **options)

        patch.setattr(os, name, watched)

    for name in ("mkdir", "open", "write", "fsync", "replace", "unlink", "rmdir"):
        watch(name)
