"""The oracle with admission, expiry and eviction, and for the Ctr row, on any number of ranks."""

import math
from collections import Counter

import numpy as np
from oracle import MASK, OracleTable, mix, owner, row_words


class PolicyOracle(OracleTable):
    """`usage` and `waiting` hold each key's last step and count."""

    def __init__(self, config, seed=0, ranks=1):
        super().__init__(config, seed)
        self.ranks, self.steps, self.evicted = ranks, 0, 0
        self.usage, self.waiting = {}, {}

    def row(self, key):
        self.usage.setdefault(key, (self.steps, 0))
        return super().row(key)

    def pull(self, keys):
        creates = self.config.admit_after == 1
        zeros = np.zeros(self.config.dim)
        return np.array([self.row(k) if creates or k in self.rows else zeros for k in keys])

    def push(self, keys, grads, pinned=()):
        self.pull(keys)
        present = [at for at, key in enumerate(keys) if key in self.rows]
        super().push([keys[at] for at in present], np.asarray(grads)[present])
        self.steps += 1
        for key, occurrences in Counter(keys).items():
            count = (self.usage.get(key) or self.waiting.pop(key, (0, 0)))[1] + occurrences
            if key in self.rows or count >= self.config.admit_after:
                self.row(key)
                self.usage[key] = self.steps, count
            else:
                self.waiting[key] = self.steps, count
        self.evict(self.steps % max((self.config.ttl_steps or 0) // 8, 1) == 0, pinned)

    def evict(self, expiring=True, pinned=()):
        for usage, kept in ((self.usage, pinned), (self.waiting, ())):
            for rank in range(self.ranks):
                own = [key for key in usage if owner(key, self.ranks) == rank]
                gone = self._victims(usage, own, set(kept), rank, expiring)
                self.evicted += len(gone) * (usage is self.usage)
                self.erase(gone)

    def _victims(self, usage, own, pinned, rank, expiring):
        config = self.config
        ttl = config.ttl_steps if expiring and config.ttl_steps else math.inf
        free = set(own) - pinned
        expired = {key for key in free if self.steps - usage[key][0] > ttl}
        if config.max_rows is None:
            return expired
        most, left = len(range(rank, config.max_rows, self.ranks)), len(own) - len(expired)

        def order(key):
            step, count = usage[key]
            return count * (config.eviction == "lfu" and usage is self.usage), step, mix(key & MASK)

        surplus = left - (most - most // 16) if left > most else 0
        return expired | set(sorted(free - expired, key=order)[:surplus])

    def assign(self, keys, values):
        self.erase(keys)
        super().assign(keys, values)
        self.usage |= dict.fromkeys(keys, (self.steps, 0))

    def erase(self, keys):
        for key in keys:
            for each in (self.rows, self.usage, self.waiting):
                each.pop(key, None)

    def assert_state(self, state, rank=0):
        """`state` is one rank's tensors of the table, as `state_dict()` names them."""
        own = sorted(key for key in self.rows if owner(key, self.ranks) == rank)
        assert state["keys"].tolist() == own
        expected = np.array([self.rows[key] for key in own]).reshape(-1, self.config.dim)
        np.testing.assert_allclose(state["vector"].numpy(), expected, rtol=1e-4, atol=2e-5)
        assert state["stamp"][4] == self.steps
        if self.config.ttl_steps or self.config.max_rows:
            assert state["usage"].tolist() == [list(self.usage[key]) for key in own]
        if self.config.admit_after > 1:
            waiting = sorted(key for key in self.waiting if owner(key, self.ranks) == rank)
            assert state["waiting_keys"].tolist() == waiting
            assert state["waiting_usage"].tolist() == [list(self.waiting[key]) for key in waiting]


class CtrPart:
    def __init__(self, rule, prefix, dim):
        def setting(name):
            return getattr(rule, prefix + name) or getattr(rule, name)

        self.kind, self.lr = rule.optimizer, rule.lr * (rule.embedx_lr_scale if prefix else 1)
        self.g2sum, self.betas = setting("initial_g2sum"), setting("betas")
        self.eps, self.bounds = setting("eps"), setting("bounds")
        self.w, self.q, self.m, self.v, self.t = np.zeros(dim), 0, 0, 0, 0

    def update(self, g):
        if self.kind == "adagrad":
            step = self.lr * math.sqrt(self.g2sum / (self.g2sum + self.q)) * g
            self.q += np.mean(g * g)
        else:
            (b1, b2), self.t = self.betas, self.t + 1
            m, v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * g * g
            rate = self.lr * math.sqrt(1 - b2**self.t) / (1 - b1**self.t)
            step = rate * m / (np.sqrt(v) + self.eps)
            self.m, self.v = (m, v) if self.kind == "adam" else (np.mean(m), np.mean(v))
        self.w = np.clip(self.w - step, *self.bounds)


class CtrRow:
    def __init__(self, config):
        self.show = self.click = self.delta_score = self.unseen_days = 0
        self.weight = CtrPart(config.rule, "", 1)
        self.embedx, self.has_embedx = CtrPart(config.rule, "embedx_", config.dim), False

    def vector(self):
        return np.concatenate([self.weight.w, self.embedx.w])


class CtrOracle:
    def __init__(self, config, seed=0):
        self.config, self.rule, self.seed, self.rows = config, config.rule, seed, {}

    def score(self, show, click):
        return self.rule.skip_weight * (show - click) + self.rule.click_weight * click

    def row(self, key):
        return self.rows.setdefault(key, CtrRow(self.config))

    def pool(self, bags):
        def pooled(bag):
            rows = [self.row(key) for key in bag if key != self.config.padding_key]
            total = sum((row.vector() for row in rows), np.zeros(1 + self.config.dim))
            if self.config.pooling != "cvm":
                return total
            show, click = (math.log1p(sum(getattr(r, n) for r in rows)) for n in ("show", "click"))
            return np.concatenate([[show, click - show], total])

        return np.array(list(map(pooled, bags)))

    def push(self, occurrences):
        """Each is a key, its sample's own gradient, its show and its click."""
        sums = {}
        for key, grad, show, click in occurrences:
            if key != self.config.padding_key:
                sums[key] = sums.get(key, 0) + np.array([show, click, *grad], "f8")
        for key, (show, click, *grad) in sums.items():
            row = self.row(key)
            if show:
                self._update(key, row, show, click, np.array(grad) / show)

    def _update(self, key, row, show, click, g):
        row.show, row.click, row.unseen_days = row.show + show, row.click + click, 0
        row.delta_score += self.score(show, click)
        row.weight.update(g[:1])
        if row.has_embedx:
            row.embedx.update(g[1:])
        elif self.score(row.show, row.click) >= self.rule.embedx_threshold - 1e-9:
            words = row_words(self.config, self.seed, key, 1 + self.config.dim)[1:]
            row.embedx.w = self.rule.embedx_range * (1 - (words >> 40) / 2**24)
            row.has_embedx = True

    def end_day(self):
        for row in self.rows.values():
            row.unseen_days += 1

    def shrink(self):
        for key, row in list(self.rows.items()):
            row.show, row.click = row.show * self.rule.decay, row.click * self.rule.decay
            faded = self.score(row.show, row.click) < self.rule.delete_threshold
            if faded or row.unseen_days > self.rule.delete_after_days:
                del self.rows[key]

    def assert_state(self, state, rank=0, ranks=1, tolerance=1e-4):
        own = sorted(key for key in self.rows if owner(key, ranks) == rank)
        assert state["keys"].tolist() == own
        rows = [self.rows[key] for key in own]
        assert state["clicks"].tolist() == [[row.show, row.click] for row in rows]
        statistics = [[row.delta_score, row.unseen_days, row.has_embedx] for row in rows]
        np.testing.assert_allclose(state["row_state"][:, :3], np.reshape(statistics, (-1, 3)), 1e-5)
        vectors = np.reshape([row.vector() for row in rows], state["vector"].shape)
        np.testing.assert_allclose(state["vector"], vectors, tolerance, tolerance / 100)
