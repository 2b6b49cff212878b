"""Random sequences of calls, saves and loads, against the oracle."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_bits, table_state
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from oracle import AWKWARD_KEYS
from row_oracle import PolicyOracle

import heterps
from heterps import TableConfig, rules
from heterps.table import table as history

KEYS = st.lists(st.sampled_from([*AWKWARD_KEYS, *range(10, 24)]), max_size=12)
NAMES = st.sampled_from(["a", "b"])
POLICY = st.fixed_dictionaries(
    {
        "admit_after": st.sampled_from([1, 2]),
        "ttl_steps": st.sampled_from([None, 3]),
        "max_rows": st.sampled_from([None, 6]),
        "eviction": st.sampled_from(["lru", "lfu"]),
    }
)


class Saved:
    def __init__(self, path, oracles, base=None):
        """`base` is the checkpoint before, if this is a delta."""
        self.path, self.oracles, self.base = path, copy.deepcopy(oracles), base

    def load(self, comm):
        if self.base:
            self.base.load(comm)
        heterps.load(self.path, comm)


class Machine(RuleBasedStateMachine):
    """Two tables of one group. A follower takes the deltas, and skips the full saves between."""

    def __init__(self, device, seen):
        super().__init__()
        self.device, self.seen, self.folder = device, seen, tempfile.TemporaryDirectory()
        self.saves, self.latest, self.follower, self.followed = [], None, None, False

    def teardown(self):
        self.folder.cleanup()

    @initialize(policy=POLICY)
    def build(self, policy):
        self.configs = [TableConfig(name, 2, rule=rules.Adam(0.1), **policy) for name in "ab"]
        self.comm, self.oracles = self.new(), {c.name: PolicyOracle(c) for c in self.configs}

    def new(self):
        return heterps.HeterComm(self.configs, device=self.device)

    @rule(name=NAMES, keys=KEYS)
    def pull(self, name, keys):
        found = self.comm.pull_sparse(name, torch.tensor(keys, dtype=torch.int64)).cpu()
        np.testing.assert_allclose(found, self.oracles[name].pull(keys).reshape(-1, 2), 1e-4, 2e-5)

    @rule(name=NAMES, pushes=st.lists(KEYS, min_size=1, max_size=3))
    def push(self, name, pushes):
        for keys in pushes:
            grads = 1 + torch.arange(2.0 * len(keys)).view(-1, 2)
            self.comm.push_sparse(name, torch.tensor(keys, dtype=torch.int64), grads)
            self.oracles[name].push(keys, grads)
        self.seen["eviction"] += bool(self.oracles[name].evicted)

    @rule(name=NAMES, keys=KEYS)
    def assign(self, name, keys):
        values = torch.arange(2.0 * len(keys)).view(-1, 2)
        self.comm.build_ps(name, torch.tensor(keys, dtype=torch.int64), values)
        self.oracles[name].assign(keys, values)

    @rule(name=NAMES, keys=KEYS, everything=st.sampled_from([False] * 5 + [True]))
    def erase(self, name, keys, everything):
        oracle = self.oracles[name]
        if everything:
            self.comm.clear(name)
        self.comm.erase(name, torch.tensor(keys, dtype=torch.int64))
        oracle.erase([*oracle.rows, *oracle.waiting] if everything else keys)

    @rule()
    def shrink(self):
        self.comm.shrink()
        for oracle in self.oracles.values():
            oracle.evict()

    def write(self, save, base):
        self.latest = Saved(Path(self.folder.name, str(len(self.saves))), self.oracles, base)
        save(self.latest.path, self.comm)
        self.saves.append(self.latest)

    def follow(self):
        self.follower, self.followed = self.new(), False
        self.latest.load(self.follower)

    @rule()
    def save(self):
        self.write(heterps.save, None)
        if self.follower is None:
            self.follow()

    @precondition(lambda self: self.latest)
    @rule()
    def save_delta(self):
        self.seen["delta over a full save"] += self.followed and not self.latest.base
        self.write(heterps.save_delta, self.latest)
        heterps.load(self.latest.path, self.follower)
        self.followed = True
        for name in self.oracles:
            assert_same_bits(table_state(self.follower, name), table_state(self.comm, name))

    @precondition(lambda self: self.latest)
    @rule(back=st.integers(0, 2), afresh=st.booleans())
    def load(self, back, afresh):
        saved = self.saves[-1 - back % len(self.saves)]
        self.comm = self.new() if afresh else self.comm
        saved.load(self.comm)
        self.oracles, same_branch = copy.deepcopy(saved.oracles), saved is self.latest
        self.latest = saved
        self.seen["resumed from a delta"] += bool(saved.base)
        if not (same_branch and self.followed):
            self.follow()

    @invariant()
    def matches_the_oracle(self):
        for name, oracle in self.oracles.items():
            oracle.assert_state(table_state(self.comm, name))


@pytest.mark.parametrize("least_removals", [2, 2**16])
def test_any_sequence_of_calls_saves_and_loads(device, monkeypatch, least_removals):
    monkeypatch.setattr(history, "_LEAST_REMOVALS", least_removals)
    seen = dict.fromkeys(["eviction", "delta over a full save", "resumed from a delta"], 0)
    run_state_machine_as_test(
        lambda: Machine(device, seen),
        settings=settings(
            max_examples=40, stateful_step_count=40, deadline=None, derandomize=True, database=None
        ),
    )
    assert all(seen.values()), seen
