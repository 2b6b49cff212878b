"""Tables that are several times too large for their device, and twins that have no budget."""

import errno
import os

import pytest
import torch
from helpers import assert_same_bits, table_state
from jobs import on_ranks

import heterps
from heterps import Storage, TableConfig, rules
from heterps.table.config import vector_width

ROWS, DIM = 4000, 128
KEYS = torch.arange(ROWS)
LOWER = ("host", "host+disk", "disk")

each_lower = pytest.mark.parametrize("lower", LOWER)
on_two_ranks = on_ranks(layouts=["1x2"], routes=["direct"], launchers=["torchrun"])
on_two_ranks_by_each_route = on_ranks(layouts=["1x2", "2x1"], launchers=["torchrun"])


def storage_over(lower, folder, device_bytes=2**19):
    """By default the device has room for 500 to 950 rows of DIM floats, and so has a small host."""
    host_bytes = {"host": 2**26, "host+disk": device_bytes, "disk": None}[lower]
    return Storage(device_bytes, host_bytes, folder if "disk" in lower else None)


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def tiers(holder, key=None):
    found = getattr(holder, "comm", holder).stats()["tiers"]
    return found if key is None else {tier: counts[key] for tier, counts in found.items()}


def below(holder, key):
    return sum(count for tier, count in tiers(holder, key).items() if tier != "device")


def assert_within_budgets(*holders):
    for tier, budget in tiers(holders[0], "budget").items():
        assert budget is None or sum(tiers(holder, "bytes")[tier] for holder in holders) <= budget


def vectors(keys, dim=DIM):
    """Each key's own."""
    return (keys[:, None] % 9973 + torch.arange(dim) / dim) / 9973


def table(device, storage=None, keys=KEYS, group=None, **options):
    """A HeterComm of the table "t"."""
    config = TableConfig("t", DIM, **{"rule": rules.SGD(lr=0.5), **options})
    comm = heterps.HeterComm([config], device=device, storage=storage, group=group)
    comm.build_ps("t", keys, vectors(keys, vector_width(config)))
    return comm


def twins(device, storage, **options):
    return table(device, storage, **options), table(device, **options)


def update(comms, keys, batch=200):
    """A step for each batch of the keys, in which all must read the same."""
    for some in keys.split(batch):
        pulled = [comm.pull_sparse("t", some) for comm in comms]
        for comm, values in zip(comms, pulled, strict=True):
            assert_same_bits(values, pulled[0])
            comm.push_sparse("t", some, vectors(some + 1).to(comm.device))


def assert_same_rows(comm, twin):
    assert_same_bits(table_state(comm, "t"), table_state(twin, "t"))


class Run:
    """Training of two groups that begin with ROWS rows each. It keeps all that it has read."""

    def __init__(self, device, storage=None, dims=(48, DIM), rows=ROWS, job=None, **options):
        options = {"rule": rules.RowWiseAdagrad(), **options}
        tables = [
            TableConfig("user", dims[0], **options),
            TableConfig("item", dims[1], pooling="mean", **options),
        ]
        self.rank, group = (job.rank, job.group) if job else (0, None)
        self.emb = heterps.EmbeddingBagCollection(
            tables, device=device, storage=storage, group=group
        )
        self.comm, self.optimizer, self.seen = self.emb.comm, heterps.Optimizer(self.emb), []
        self.clicks = isinstance(options["rule"], rules.Ctr)
        for each in tables:
            self.comm.build_ps(each.name, KEYS[:rows], vectors(KEYS[:rows], vector_width(each)))

    def batch(self, number, samples=32):
        """On the host. Low keys recur, and about a tenth are new."""
        generator = torch.Generator().manual_seed(2 * number + self.rank)
        lengths = torch.randint(4, (samples,), generator=generator)
        keys = torch.rand(samples + int(lengths.sum()), generator=generator) ** 2 * 1.25 * ROWS
        return {"user": keys[:samples].long(), "item": (keys[samples:].long(), lengths)}

    def forward(self, batch):
        out = self.emb(batch, **{"click": batch["user"] % 2} if self.clicks else {}).values()
        self.seen.append(out.detach())
        return out

    def backward(self, out):
        out.backward(out.detach() + 0.25)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, numbers, prefetch=False, lookups=1, clip=None):
        batches = map(self.batch, numbers)
        for at, batch in enumerate(self.emb.prefetching(batches) if prefetch else batches, 1):
            self.backward(self.forward(batch))
            if at % lookups == 0:
                self.seen += [self.optimizer.clip_grad_norm_(clip)] if clip else []
                self.step()
        return self

    def state(self):
        return heterps.local_state_dict(self.emb)

    def assert_like(self, twin):
        assert_same_bits(self.seen, twin.seen)
        assert_same_bits(self.state(), twin.state())
