"""Times forward, backward and step through the public modules."""

import itertools
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import heterps
from heterps.bench import baselines
from heterps.bench.targets import above
from heterps.bench.timing import (
    BATCHES,
    WrongAnswerError,
    median_us,
    medians_us,
    require_close,
    times_us,
)
from heterps.bench.workloads import CPU_WORKLOADS, REFERENCE_GB_S, TINY, Workload, scramble
from heterps.engine.engine import collective_guard
from heterps.nn.modules import shared_tables_of
from heterps.table.context import in_turn

_STEPS = 100
_BASELINE_STEPS = 16
# Runs of _STEPS. The GPU workloads' large tables evict only once in a hundred steps or more.
_POLICY_ROUNDS = {"cpu": 1, "cuda": 10}
_NEW_SHARE = 10  # One distinct key in this many is new.
_EAGER_RATIO, _NEW_KEYS_RATIO, _POLICIES_RATIO = 1.1, 1.25, 1.3
_EAGER_EXTRA_US, _DICTIONARY_EXTRA_US, _TINY_RATIO = 150.0, 250.0, 2.0  # Over torch's empty step.
_TIMES_FBGEMM = 1.5
_THREADS, _TIMES_ONE_THREAD = 16, 8
_TINY_SUM = 0.01


@dataclass
class StepResult:
    """Times are microseconds a step. The two after `replay_us` are replayed where it is."""

    workload: str
    keys: int
    distinct: int
    floor_us: float
    eager_us: float
    dictionary_us: float | None
    """The eager step from a dictionary of tensors, where each bag has one key."""
    one_thread_us: float | None
    """The eager step again, for a run on several CPU threads."""
    empty_step_us: float
    lock_us: float
    replay_us: float | None
    new_keys_us: float
    policies_us: float | None
    admitted_a_step: float | None
    evicted_a_step: float | None
    torch_us: float
    fbgemm_us: float | None
    targets_us: dict[str, float]
    missed: list[str]


class _TimedModel:
    """The workload's module, filled from `weights`, with a fixed output gradient."""

    def __init__(
        self,
        workload: Workload,
        weights: Tensor,
        generator: torch.Generator,
        with_policy: bool = False,
    ) -> None:
        self.workload, device = workload, weights.device
        configs = workload.table_configs(with_policy)
        kind = heterps.EmbeddingBagCollection if workload.pooled else heterps.EmbeddingCollection
        self.module = kind(configs, device=device)
        self.optimizer = heterps.Optimizer(self.module)
        for table, config in enumerate(configs):
            rows = workload.table_rows(table)
            keys = scramble(torch.arange(rows.start, rows.stop, device=device))
            self.module.comm.build_ps(config.name, keys, weights[rows.start : rows.stop])
        self.lengths = workload.lengths(device)
        shape = (workload.batch, -1) if workload.pooled else (-1, workload.dim)
        grad = weights.new_empty(len(self.lengths) * workload.dim).normal_(generator=generator)
        self.grad = grad.view(shape)

    def batch(self, keys: Tensor) -> heterps.SparseBatch:
        return heterps.SparseBatch(self.workload.features, keys, self.lengths)

    def dictionary(self, keys: Tensor) -> dict[str, Tensor]:
        columns = keys.view(-1, self.workload.batch)
        return dict(zip(self.workload.features, map(Tensor.clone, columns), strict=True))

    def step(self, batch: object) -> Tensor:
        out: Tensor = self.module(batch).values()
        out.backward(self.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return out

    def lock_us(self) -> float:
        """The host's time for the locks that `step` takes, with nothing done under them."""
        accumulator = shared_tables_of(self.module).accumulator
        step = collective_guard([accumulator.engine], [accumulator.lock])
        names: dict[str, object] = {"in_turn": in_turn, "recording": accumulator.recording}
        names |= {"forward": accumulator.guard, "step": step}
        code = "in_turn(forward, int)\nwith recording: ...\nin_turn(step, int)\nwith recording: ..."
        seconds = timeit.repeat(code, number=_STEPS, repeat=25, globals=names)
        return statistics.median(seconds) / _STEPS * 1e6

    def by_bag(self, out: Tensor) -> Tensor:
        """The output or its gradient as [bags, dim], feature-major."""
        if not self.workload.pooled:
            return out
        cells = out.view(self.workload.batch, -1, self.workload.dim)
        return cells.transpose(0, 1).reshape(-1, self.workload.dim)

    def check(self, weights: Tensor, numbers: Tensor) -> None:
        """Compares the first step's output and updated rows with plain float64 arithmetic."""
        rule, batch = self.workload.rule, self.batch(scramble(numbers))
        bag = torch.repeat_interleave(self.lengths.long())
        pooled = weights.new_zeros(len(self.lengths), self.workload.dim, dtype=torch.float64)
        pooled.index_add_(0, bag, weights[numbers].double())
        require_close("the output", self.by_bag(self.step(batch).detach()), pooled, 1e-5)

        touched, inverse = numbers.unique(return_inverse=True)
        sums = pooled.new_zeros(len(touched), self.workload.dim)
        sums.index_add_(0, inverse, self.by_bag(self.grad)[bag].double())
        if isinstance(rule, heterps.rules.RowWiseAdagrad):
            sums /= sums.square().mean(1, keepdim=True).sqrt() + rule.eps
        if isinstance(rule, heterps.rules.Adam):
            # Its first step is the gradient's sign, which rounding decides where the sum is tiny.
            clear = (sums.abs() > _TINY_SUM).all(1)
            touched, sums = touched[clear], sums[clear].sign()
        for table in range(len(self.workload.rows)):
            rows = self.workload.table_rows(table)
            own = (touched >= rows.start) & (touched < rows.stop)
            if not own.any():
                continue
            found, _ = self.module.comm.find(f"t{table}", scramble(touched[own]))
            require_close("an update", found, weights[touched[own]] - rule.lr * sums[own], 1e-4)

    def replayer(self, example: Tensor) -> Callable[[Tensor], None]:
        """Captures a step. The function that it returns copies keys in, and replays it."""
        static, graph = self.batch(example.clone()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step(static)

        def replay(keys: Tensor) -> None:
            static.values().copy_(keys)
            self.optimizer.prepare_replay()
            graph.replay()

        return replay

    def runner(self, example: Tensor) -> Callable[[Tensor], object]:
        """A step on some keys: replayed on a GPU, and else eager."""
        return self.replayer(example) if example.is_cuda else lambda k: self.step(self.batch(k))

    def counts(self, name: str) -> list[int]:
        return [int(table[name]) for table in self.module.comm.stats()["tables"].values()]


def _with_new_keys(workload: Workload, step: int, generator: torch.Generator) -> tuple[Tensor, int]:
    """A fresh batch in which a share of the distinct keys has never been seen, and their count."""
    touched, inverse = workload.draw(generator).unique(return_inverse=True)
    new = touched[::_NEW_SHARE]
    new += (step + 1) * sum(workload.rows)
    return scramble(touched[inverse]), len(new)


def _new_keys_us(
    model: _TimedModel, run: Callable[[Tensor], object], generator: torch.Generator
) -> float:
    """The mean, so that growth counts."""
    batches = [_with_new_keys(model.workload, step, generator) for step in range(_STEPS)]
    before = sum(model.counts("rows"))
    times = times_us(lambda step: run(batches[step][0]), _STEPS, generator.device)
    added, new = sum(model.counts("rows")) - before, sum(count for _, count in batches)
    require_close("the count of new rows", torch.tensor(added), torch.tensor(new), 0)
    return statistics.fmean(times)


def _with_returning_keys(workload: Workload, step: int, generator: torch.Generator) -> Tensor:
    """As `_with_new_keys`, but each new key comes in two batches running, and so is admitted."""
    touched, inverse = workload.draw(generator).unique(return_inverse=True)
    new = touched[::_NEW_SHARE].clone()
    rows = new.new_tensor(workload.rows)
    starts = (rows.cumsum(0) - rows)[torch.searchsorted(rows.cumsum(0), new, right=True)]
    place = torch.arange(len(new), device=new.device) - torch.searchsorted(new, starts)
    touched[::_NEW_SHARE] = starts + place + (1 + (step + place % 2) // 2) * sum(workload.rows)
    return scramble(touched[inverse])


def _policies(
    workload: Workload, weights: Tensor, generator: torch.Generator
) -> tuple[float, float, float]:
    """The mean step while full tables admit and evict, and how many rows come and go in one."""
    model = _TimedModel(workload, weights, generator, with_policy=True)
    batches = (_with_returning_keys(workload, step, generator) for step in itertools.count())
    model.step(model.batch(first := next(batches)))
    run = model.runner(first)

    def timed(steps: int) -> list[float]:
        keys = list(itertools.islice(batches, steps))
        return times_us(lambda step: run(keys[step]), steps, generator.device)

    timed(BATCHES)
    before = [sum(model.counts(name)) for name in ("rows", "evicted")]
    times = [each for _ in range(_POLICY_ROUNDS[generator.device.type]) for each in timed(_STEPS)]
    rows, evicted = model.counts("rows"), sum(model.counts("evicted")) - before[1]
    model.module.comm.close()
    if not evicted or any(count > workload.most_rows(t) for t, count in enumerate(rows)):
        raise WrongAnswerError(f"{evicted} rows were evicted, and the tables have {rows}")
    admitted = sum(rows) - before[0] + evicted
    return statistics.fmean(times), admitted / len(times), evicted / len(times)


def _one_thread_us(step: baselines.Step, device: torch.device) -> float | None:
    if device.type != "cpu" or (threads := torch.get_num_threads()) == 1:
        return None
    torch.set_num_threads(1)
    try:
        return median_us(step, _STEPS, device)
    finally:
        torch.set_num_threads(threads)


def _targets_us(
    workload: Workload,
    bandwidth_gb_s: float,
    empty_step_us: float,
    replay_us: float | None,
    fbgemm_us: float | None,
) -> dict[str, float]:
    if fbgemm_us is not None:
        return {"eager": fbgemm_us / _TIMES_FBGEMM}
    if workload == TINY and replay_us is None:
        return {"eager": _TINY_RATIO * empty_step_us}
    if workload.target_us is None or replay_us is None:
        return {}
    return {
        "replay": workload.target_us * REFERENCE_GB_S / bandwidth_gb_s,
        "eager": max(_EAGER_RATIO * replay_us, empty_step_us + _EAGER_EXTRA_US),
        "new_keys": _NEW_KEYS_RATIO * replay_us,
        "policies": _POLICIES_RATIO * replay_us,
    }


def measure(
    workload: Workload, device: torch.device, bandwidth_gb_s: float, policies: bool
) -> StepResult:
    generator = torch.Generator(device).manual_seed(0)
    weights = torch.empty(sum(workload.rows), workload.dim, device=device)
    model = _TimedModel(workload, weights.uniform_(-0.1, 0.1, generator=generator), generator)
    numbers = [workload.draw(generator) for _ in range(BATCHES)]
    batches = [model.batch(scramble(batch)) for batch in numbers]
    model.check(weights, numbers[0])

    fbgemm = baselines.fbgemm_step(workload, numbers, model.grad)
    runs = {"eager": lambda i: model.step(batches[i]), "empty": baselines.empty_step(model.grad)}
    if fbgemm is not None:
        runs["fbgemm"] = fbgemm
    if set(workload.bag_lengths) == {1} and not workload.ragged:
        dictionaries = [model.dictionary(batch.values()) for batch in batches]
        runs["dictionary"] = lambda i: model.step(dictionaries[i])
    times = dict(zip(runs, medians_us(list(runs.values()), _STEPS, device), strict=True))
    eager_us, empty_step_us, dictionary_us = times["eager"], times["empty"], times.get("dictionary")
    lock_us, replay_us, fbgemm_us = model.lock_us(), None, times.get("fbgemm")
    one_thread_us = _one_thread_us(runs["eager"], device)
    run = model.runner(batches[0].values())
    if device.type == "cuda":
        replay_us = median_us(lambda i: run(batches[i].values()), _STEPS, device)
    new_keys_us = _new_keys_us(model, run, generator)
    model.module.comm.close()
    policies_us, admitted, evicted = (
        _policies(workload, weights, generator) if policies else (None, None, None)
    )
    torch_step = baselines.torch_step(workload, weights, numbers, model.grad)

    distinct = statistics.fmean(len(batch.unique()) for batch in numbers)
    targets = _targets_us(workload, bandwidth_gb_s, empty_step_us, replay_us, fbgemm_us)
    if workload.name == "small" and replay_us is not None:
        targets["dictionary"] = empty_step_us + _DICTIONARY_EXTRA_US
    if one_thread_us and workload in CPU_WORKLOADS and torch.get_num_threads() == _THREADS:
        targets["threads"] = one_thread_us / _TIMES_ONE_THREAD
    measured = {
        "replay": replay_us,
        "eager": eager_us,
        "dictionary": dictionary_us,
        "threads": eager_us,
        "new_keys": new_keys_us,
        "policies": policies_us,
    }
    return StepResult(
        workload=workload.name,
        keys=len(numbers[0]),
        distinct=round(distinct),
        floor_us=workload.floor_bytes(distinct) / bandwidth_gb_s / 1e3,
        eager_us=eager_us,
        dictionary_us=dictionary_us,
        one_thread_us=one_thread_us,
        empty_step_us=empty_step_us,
        lock_us=lock_us,
        replay_us=replay_us,
        new_keys_us=new_keys_us,
        policies_us=policies_us,
        admitted_a_step=admitted,
        evicted_a_step=evicted,
        torch_us=median_us(torch_step, _BASELINE_STEPS, device),
        fbgemm_us=fbgemm_us,
        targets_us=targets,
        missed=above(targets, measured),
    )
