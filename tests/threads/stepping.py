"""A model whose state shows how many steps it has had, and threads that end with the first."""

import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import heterps
from heterps import Constant, TableConfig, rules

DIMS = {"a": 2, "b": 5, "c": 3}
CLOCK = -1


class Counting(torch.nn.Module):
    """Three groups in two modules. A step adds 1 to the dense weight and to each row it uses."""

    def __init__(self, device, **place):
        super().__init__()
        a, b, c = (
            TableConfig(name, dim, rule=rules.SGD(lr=1), init=Constant(0))
            for name, dim in DIMS.items()
        )
        self.first = heterps.EmbeddingBagCollection([a, b], device=device, **place)
        self.second = heterps.EmbeddingBagCollection([c], device=device, **place)
        self.weight = torch.nn.Parameter(torch.zeros((), device=device))
        self.optimizer = heterps.Optimizer(self, dense=torch.optim.SGD([self.weight], lr=1))

    def step(self, keys):
        keys = torch.cat([keys, keys.new_full((1,), CLOCK)]).to(self.weight.device)
        self.learn(keys)

    def learn(self, keys):
        outputs = (
            module(dict.fromkeys(DIMS, keys)).values() for module in (self.first, self.second)
        )
        (-sum(output.sum() for output in outputs) - self.weight).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def comm(self, table):
        return (self.second if table == "c" else self.first).comm

    def clocks(self):
        """The steps that the weight and each table show."""
        rows = (self.comm(table).find(table, torch.tensor([CLOCK]))[0] for table in DIMS)
        return {self.weight.item(), *(value for row in rows for value in row[0].tolist())}


def beside(main, *others):
    """Calls each of `others` with 0, 1, ... in a thread of its own, for as long as `main` runs.

    If `main` is a generator function, it waits at each `yield` until each of the others has ended
    another call, so that it cannot outrun them on a busy machine. Returns their numbers of calls.
    """
    ended, counts = threading.Event(), [0] * len(others)

    def repeat(at):
        while not (ended.is_set() and counts[at]):
            others[at](counts[at])
            counts[at] += 1

    with ThreadPoolExecutor(len(others)) as pool:
        running = [pool.submit(repeat, at) for at in range(len(others))]
        try:
            for _ in steps if inspect.isgenerator(steps := main()) else ():
                for at, count in enumerate(counts.copy()):
                    while counts[at] == count and not running[at].done():
                        time.sleep(0.001)
        finally:
            ended.set()
        for thread in running:
            thread.result()
    return counts
