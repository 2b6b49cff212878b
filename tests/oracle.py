"""A table as a dictionary, with the rules in float64. It shares no code with heterps."""

import hashlib

import numpy as np
import torch

from heterps import Constant, rules

MASK = 2**64 - 1
AWKWARD_KEYS = [0, -1, -2, -3, 2**63 - 1, -(2**63), 2**53, 2**53 + 1, 7, 2**32 + 7]
RULES = [
    rules.SGD(lr=0.1, weight_decay=0.1),
    rules.Adagrad(weight_decay=0.01, initial_accumulator=0.1),
    rules.RowWiseAdagrad(weight_decay=0.01, initial_accumulator=0.2),
    rules.Adam(lr=0.01, betas=(0.8, 0.99), weight_decay=0.1),
    rules.Ftrl(l1=0.3, l2=0.2),
]


def rule_name(rule):
    return type(rule).__name__


def mix(x):
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & MASK
    return x ^ x >> 31


def owner(key, world_size):
    """The formula that docs/architecture.md gives."""
    return mix(mix(key & MASK)) * world_size >> 64


def row_words(config, seed, key, columns):
    """The random words that docs/architecture.md gives."""
    digest = hashlib.blake2b(f"{seed}:{config.name}".encode(), digest_size=8).digest()
    table_seed = int.from_bytes(digest, "little")
    stream = np.uint64(mix(mix((key + table_seed) & MASK) ^ table_seed))
    return mix(stream + np.uint64(0x9E3779B97F4A7C15) * np.arange(1, columns + 1, dtype="u8"))


def initial_row(config, seed, key):
    if isinstance(config.init, Constant):
        return np.full(config.dim, config.init.value)
    words = row_words(config, seed, key, config.dim)
    share = (words >> 40).astype("f4") / np.float32(2**24)
    low, high = config.init.low, config.init.high
    return (np.float32(low) + np.float32(high - low) * share).astype("f8")


def updated(rule, w, state, g):
    if isinstance(rule, rules.Ftrl):
        z = state.get("z", -w * (rule.beta / rule.lr + rule.l2) - np.sign(w) * rule.l1)
        old_slowness = state.get("1/eta", rule.beta / rule.lr)
        state["n"] = state.get("n", 0) + g * g
        state["1/eta"] = slowness = (rule.beta + np.sqrt(state["n"])) / rule.lr
        state["z"] = z = z + g - (slowness - old_slowness) * w
        curvature = slowness + rule.l2
        return np.where(abs(z) <= rule.l1, 0, -(z - np.sign(z) * rule.l1) / curvature)
    w = w * (1 - rule.lr * rule.weight_decay)
    if isinstance(rule, rules.SGD):
        return w - rule.lr * g
    if isinstance(rule, rules.Adam):
        b1, b2 = rule.betas
        state["t"] = t = state.get("t", 0) + 1
        state["m"] = m = b1 * state.get("m", 0) + (1 - b1) * g
        state["v"] = v = b2 * state.get("v", 0) + (1 - b2) * g * g
        return w - rule.lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + rule.eps)
    squares = np.mean(g * g) if isinstance(rule, rules.RowWiseAdagrad) else g * g
    state["s"] = state.get("s", rule.initial_accumulator) + squares
    return w - rule.lr * g / (np.sqrt(state["s"]) + rule.eps)


class OracleTable:
    def __init__(self, config, seed=0):
        self.config, self.seed, self.rule = config, seed, config.rule
        self.rows, self.states, self.leaves = {}, {}, {}

    def row(self, key):
        if key not in self.rows:
            self.rows[key], self.states[key] = initial_row(self.config, self.seed, key), {}
        return self.rows[key]

    def push(self, keys, grads):
        sums = {}
        for key, grad in zip(keys, np.asarray(grads, "f8"), strict=True):
            if key != self.config.padding_key:
                sums[key] = sums.get(key, 0) + grad
        for key, grad in sums.items():
            self.rows[key] = updated(self.rule, self.row(key), self.states[key], grad)

    def assign(self, keys, values):
        for key, value in zip(keys, np.asarray(values, "f8"), strict=True):
            self.rows[key], self.states[key] = value, {}

    def erase(self, keys):
        for key in keys:
            self.rows.pop(key, None)

    def leaf(self, key):
        """The key's row as a tensor that collects its gradient for `step`."""
        if key == self.config.padding_key:
            return torch.zeros(self.config.dim, dtype=torch.float64)
        if key not in self.leaves:
            self.leaves[key] = torch.tensor(self.row(key), requires_grad=True)
        return self.leaves[key]

    def pool(self, keys, lengths, weights=None):
        bags, start = [], 0
        for length in lengths:
            total, count = torch.zeros(self.config.dim, dtype=torch.float64), 0
            for at in range(start, start + length):
                total = total + self.leaf(keys[at]) * (1 if weights is None else weights[at])
                count += keys[at] != self.config.padding_key
            bags.append(total / max(count, 1) if self.config.pooling == "mean" else total)
            start += length
        return torch.stack(bags)

    def step(self):
        touched = {key: leaf.grad for key, leaf in self.leaves.items() if leaf.grad is not None}
        self.push(list(touched), [grad.numpy() for grad in touched.values()])
        self.leaves = {}

    def assert_matches(self, keys, values, tolerance=2e-5):
        assert keys.tolist() == sorted(self.rows)
        expected = np.array([self.rows[key] for key in keys.tolist()]).reshape(values.shape)
        np.testing.assert_allclose(values.cpu().numpy(), expected, rtol=tolerance, atol=tolerance)
