"""Writes for the tests of a writable server."""

import torch
from helpers import assert_same_bits, table_state
from servers import AWKWARD, Trained, assert_bits, tensor

import heterps
from heterps.table.config import vector_width


def count(client):
    client.push("t", [1], [[-1.0]])


def counted(client):
    return client.find("t", [1])[0].item()


def push(server, sequence, keys=(1,), writer="w"):
    """Adds 1 to each of these counters. Returns the status and the reply."""
    inputs = [tensor("KEYS", list(keys)), tensor("GRADS", [[-1.0]] * len(keys), "FP32")]
    body = {"inputs": inputs, "parameters": {"writer": writer, "sequence": sequence}}
    return server.ask("/v2/models/t/push", body)


def logs_in(folder):
    return list(folder.glob("parts-*/writes.log"))


def write_to_both(client, comm):
    """Every kind of write, to a server and to tables of this process."""
    generator = torch.Generator().manual_seed(1)
    keys = torch.tensor([*AWKWARD, 5, 100, 101, 100])
    for config in Trained.TABLES:
        name, (grads, values) = (
            config.name,
            torch.randn(2, 14, vector_width(config), generator=generator),
        )
        clicks = {"show": torch.arange(14.0), "click": torch.ones(14)} if "tag" in name else {}
        assert_bits(client.pull(name, keys + 1000), comm.pull_sparse(name, keys + 1000))
        for target, push, assign in ((client, "push", "assign"), (comm, "push_sparse", "build_ps")):
            getattr(target, push)(name, keys, grads, **clicks)
            getattr(target, assign)(name, keys[6:], values[6:])
            target.erase(name, keys[2:4])
            getattr(target, push)(
                name, keys[3:], grads[3:], **{k: v[3:] for k, v in clicks.items()}
            )
            getattr(target, push)(
                name, keys[:0], grads[:0], **{k: v[:0] for k, v in clicks.items()}
            )
        for ours, theirs in zip(client.find(name, keys), comm.find(name, keys), strict=True):
            assert_bits(ours, theirs)


def assert_holds(path, comm):
    saved = heterps.HeterComm(Trained.TABLES, device="cpu")
    heterps.load(path, saved)
    for config in Trained.TABLES:
        assert_same_bits(table_state(saved, config.name), table_state(comm, config.name))
