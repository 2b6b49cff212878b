"""A seeded life of a model, in which any features can meet. A plain run must have the same bits."""

import dataclasses
import gc
import random

import torch
from helpers import assert_same_bits, table_state
from oracle import AWKWARD_KEYS, owner
from tier_helpers import assert_within_budgets, storage_over, tiers, vectors

import heterps
from heterps import TableConfig, rules
from heterps.table.config import vector_width

NAMES = ("user", "item")
IDS, NEW_IDS, SAMPLES = 1200, 25, 48
"""The first is for each rank. Then come the ids that each batch adds."""

# The dims of the two tables, and their options. Each kind's rows take 400 to 700 bytes in "item".
KINDS = {
    "float16": ((17, 64), {"rule": rules.Adam(lr=0.01), "dtype": torch.float16}),
    "bfloat16": ((200, 200), {"rule": rules.RowWiseAdagrad(), "dtype": torch.bfloat16}),
    "ctr": ((48, 128), {"rule": rules.Ctr(embedx_threshold=1, delete_threshold=0.0)}),
}


@dataclasses.dataclass(frozen=True)
class Case:
    # These decide the result.
    kind: str = "float16"
    policy: str = ""
    """Any of "admit", "ttl", and "lru" or "lfu", joined by "+"."""
    shared: bool = False
    """A second module looks "item" up as a sequence."""
    lookups: int = 1
    clips: bool = False
    seed: int = 0

    # These must change no bit.
    lower: str | None = None
    follower: str | None = None
    """The follower's lower tiers."""
    prefetches: bool = False
    scales: bool = False
    replays: bool = False

    def __str__(self):
        flags = [name for name, value in vars(self).items() if value is True]
        return "-".join(filter(None, [self.kind, self.policy, self.lower, *flags]))

    def plain(self):
        return Case(self.kind, self.policy, self.shared, self.lookups, self.clips, self.seed)

    def tables(self, ranks):
        dims, options = KINDS[self.kind]
        policies = {
            "admit": {"admit_after": 2},
            "ttl": {"ttl_steps": 12},
            "lru": {"max_rows": IDS * ranks * 3 // 4},
            "lfu": {"max_rows": IDS * ranks * 3 // 4, "eviction": "lfu"},
        }
        for name in filter(None, self.policy.split("+")):
            options = options | policies[name]
        pooling = "cvm" if self.kind == "ctr" else "sum"
        return [
            TableConfig(name, dim, pooling=pooling, **options)
            for name, dim in zip(NAMES, dims, strict=True)
        ]


def captured(step):
    """Takes one real step on a side stream, as torch asks, and returns a function that replays."""
    gc.collect()  # Freeing an earlier graph would spoil the capture.
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


class Model(torch.nn.Module):
    def __init__(self, case, ranks, **place):
        super().__init__()
        self.case, self.tables = case, case.tables(ranks)
        self.emb = heterps.EmbeddingBagCollection(self.tables, **place)
        self.comm = self.emb.comm
        if case.shared:
            item = TableConfig("item", self.tables[1].dim, features=["user"])
            self.sequence = heterps.EmbeddingCollection([item], share=self.emb)

    def forward(self, batch):
        given = {"click": batch["click"]} if self.case.kind == "ctr" else {}
        modules = [self.emb, self.sequence] if self.case.shared else [self.emb]
        return torch.cat([module(batch, **given).values() for module in modules], 1)

    def state(self):
        return {name: table_state(self, name) for name in NAMES}


def share_of(table, rank, ranks):
    """What a rank owns of a table's state in a world of one."""
    own = {"stamp": table["stamp"]}
    for prefix in ("", "waiting_") if "waiting_keys" in table else ("",):
        mask = torch.tensor([owner(k, ranks) == rank for k in table[f"{prefix}keys"].tolist()])
        for name in table.keys() - {"stamp"}:
            if name.startswith("waiting_") == bool(prefix):
                own[name] = table[name][mask.bool()]
    return own


class Life:
    """`seen` has all that was read, and `journal` all that this rank asked of the tables.

    With a `folder` it also saves, resumes and pins passes, and a second model follows its deltas.
    On several ranks, each has a follower of its own, in a world of one.
    """

    def __init__(self, case, device, job=None, folder=None):
        self.case, self.device, self.job, self.folder = case, device, job, folder
        self.rank, self.ranks = (job.rank, job.size) if job else (0, 1)
        self.seen, self.journal, self.chain, self.batches = [], [], [], {}
        self.number = self.replayed = 0
        self.fetched = dict.fromkeys(("host", "disk"), 0)
        self.generator = torch.Generator().manual_seed(1000 * case.seed + self.rank)
        self._build(seed=0)

    def _storage(self, lower, name):
        return lower and storage_over(lower, self.folder / name, 7 * 2**16)

    def _build(self, seed):
        storage, group = self._storage(self.case.lower, "scratch"), self.job and self.job.group
        self.model = Model(
            self.case, self.ranks, device=self.device, seed=seed, storage=storage, group=group
        )
        self.optimizer, self.replay = heterps.Optimizer(self.model), None
        self.scaler = torch.amp.GradScaler(self.device, enabled=self.case.scales)

    def _keys(self, count):
        """Young ids are the popular ones."""
        ages = torch.rand(count, generator=self.generator) ** 2 * IDS * self.ranks
        return (NEW_IDS * self.number - ages.long()) * 2**40 + 11

    def _new_batch(self, samples=SAMPLES):
        """Its shapes depend on `samples` alone."""
        lengths = torch.arange(samples).roll(self.number) % 4
        user, item = self._keys(samples), self._keys(int(lengths.sum()))
        user[:5] = item[:5] = torch.tensor(AWKWARD_KEYS[self.number % 2 :: 2])
        click = torch.randint(2, (samples,), generator=self.generator).float()
        user, item, lengths, click = (
            tensor.to(self.device) for tensor in (user, item, lengths, click)
        )
        return {"user": user, "item": (item, lengths), "click": click}

    def _step_batches(self, number):
        if number not in self.batches:
            self.batches[number] = [self._new_batch() for _ in range(self.case.lookups)]
        return self.batches[number]

    def _loss(self, batch):
        """Each element's gradient is its sample's click + 1, over the samples."""
        out = self.model(batch)
        return out.detach(), (out.sum(1) * (batch["click"] + 1)).sum() / SAMPLES

    def _train(self, batches, meanwhile=lambda: None):
        """Returns what it has read, and the norm if it clips."""
        read = []
        for batch in batches:
            out, loss = self._loss(batch)
            read.append(out)
            meanwhile()
            self.scaler.scale(loss).backward()
        if self.case.clips:
            self.scaler.unscale_(self.optimizer)
            read.append(self.optimizer.clip_grad_norm_(1.0))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return read

    def _replayed(self, batches):
        def tensors(some):
            return [t for batch in some for t in (batch["user"], *batch["item"], batch["click"])]

        if self.replay is None:
            self.static, reads = batches, []
            self.replay = captured(lambda: reads.append(self._train(self.static)))
            self.reads = reads
            return reads[0]
        for target, source in zip(tensors(self.static), tensors(batches), strict=True):
            target.copy_(source)
        self.optimizer.prepare_replay()
        self.replay()
        self.replayed += 1
        return [tensor.clone() for tensor in self.reads[-1]]

    def step(self, meanwhile=None):
        """`meanwhile` comes between each forward and its backward, so that step is not replayed."""
        batches, coming = (self._step_batches(self.number + ahead) for ahead in (0, 1))
        for batch in coming if self.case.prefetches else ():
            self.model.emb.prefetch(batch)
        if self.case.replays and meanwhile is None:
            read = self._replayed(batches)
        else:
            read = self._train(batches, meanwhile or (lambda: None))
        self.seen += read
        self.journal.append(("step", batches, float(read[-1]) if self.case.clips else 0))
        self.number += 1

    # What happens between steps, in every run.

    def fill(self, count=IDS):
        for config in self.model.tables:
            ids = NEW_IDS * self.number - torch.arange(count) * self.ranks - self.rank
            keys = ids * 2**40 + 11
            self.model.comm.build_ps(
                config.name, keys, values := vectors(keys, vector_width(config))
            )
            self.journal.append(("assign", config.name, keys, values))

    def assign(self):
        self.fill(IDS // 2)

    def erase(self):
        for name in NAMES:
            self.model.comm.erase(name, keys := self._keys(40))
            self.journal.append(("erase", name, keys))

    def evaluate(self):
        """It reads more than a device with tiers holds."""
        self.seen.append(self.model.eval()(self._new_batch(IDS)).detach())
        self.model.train()

    def preview(self):
        with torch.no_grad():
            self.seen.append(self.model(self._new_batch()))

    def overflow(self):
        """One rank's gradient is not finite. A run with no scaler discards it."""
        batch = self._new_batch()
        loss = self._loss(batch)[1] * (torch.inf if self.rank == self.ranks - 1 else 1)
        self.scaler.scale(loss).backward()
        if self.case.scales:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()
        self.journal.append(("pull", batch))

    def end_day(self):
        self.model.comm.end_day()
        self.model.comm.shrink()
        self.journal.append(("shrink",))

    # What happens only in a run with a folder.

    def save(self, delta=False):
        path = self.folder / "saved" / str(len(self.chain))
        save = heterps.save_delta if delta else heterps.save
        save(path, self.model, self.optimizer, extra=self.scaler.state_dict())
        self.chain.append((path, delta))
        if delta or len(self.chain) == 1:
            heterps.load(path, self.follower)
            followed = self.follower.state()
            if self.job:
                followed = {
                    n: share_of(state, self.rank, self.ranks) for n, state in followed.items()
                }
            assert_same_bits(followed, self.model.state())

    def save_delta(self):
        self.save(delta=True)

    def _count_fetches(self):
        if self.case.lower:
            assert_within_budgets(self.model)
        for tier in self.fetched:
            self.fetched[tier] += tiers(self.model, "fetched")[tier]

    def resume(self):
        """In a new model, from the last full checkpoint and the deltas since."""
        self.save_delta()
        self._count_fetches()
        self.replay = None
        self.model.comm.close()
        self._build(seed=1)
        start = max(at for at, (_, delta) in enumerate(self.chain) if not delta)
        for path, _ in self.chain[start:]:
            extra = heterps.load(path, self.model, self.optimizer)
        self.scaler.load_state_dict(extra)

    def step_in_a_pass(self):
        keys = {"item": self._step_batches(self.number)[0]["item"][0]}
        if self.folder:
            self.model.comm.begin_pass(keys)
        self.step()
        if self.folder:
            self.model.comm.end_pass()

    def events(self):
        always = [self.erase, self.erase, self.evaluate, self.preview, self.overflow, self.assign]
        always += [self.end_day, self.step_in_a_pass]
        always += [lambda: self.step(self.evaluate), lambda: self.step(self.erase)]
        saving = [self.save, self.save_delta, self.resume]
        events = always + [save if self.folder else lambda: None for save in saving]
        return random.Random(self.case.seed).sample(events, len(events))

    def live(self):
        self.fill()
        self.step()
        if self.folder:
            place = {"storage": self._storage(self.case.follower, f"follower{self.rank}")}
            place |= {"device": self.device, "group": self.job and self.job.alone}
            self.follower = Model(self.case, self.ranks, seed=2, **place)
            self.save()
        for event in self.events():
            self.step()
            event()
        self.step()
        self.evaluate()
        if self.folder:
            self.save_delta()
            self._count_fetches()
        self.replay = None
        return self
