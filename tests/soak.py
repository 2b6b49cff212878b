"""Trains for a long time on keys that come and go, and fails if anything keeps growing.

    python tests/soak.py plain
    python tests/soak.py tiers --steps 20000
    python tests/soak.py graph --device cuda
    torchrun --nproc-per-node 2 tests/soak.py tiers

A day of steps has admission, expiry, eviction, erases, evaluation and forwards with no backward. It
ends with a delta, which a second model follows, and with a reading of each measure.

A measure keeps growing if its median over the last quarter of the days exceeds its median over the
second quarter by more than its allowance. The first quarter fills the tables and the caches.
"""

import argparse
import ctypes
import gc
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import torch

import heterps
from heterps import TableConfig, rules
from heterps.comm.job.communicator import job_of

DAY, LEAST_DAYS = 1000, 16
SAMPLES, NEW_IDS, YOUNG_IDS, LIVE_IDS = 32, 4, 400, 6000
UNUSUAL = 20
MIB = 2**20

# By how much a measure may rise: an amount, and a share of what it was. Half of 100,000 steps lie
# between the two medians, so a leak shows from 42 bytes a step, or one Python object in 50 steps.
ALLOWANCES = {
    "resident bytes": (2 * MIB, 0),
    "Python's blocks": (1000, 0),
    "memory maps": (8, 0),
    "file descriptors": (0, 0),
    "threads": (0, 0),
    "tables' bytes": (0, 0.05),
    "exchange's bytes": (0, 0),
    "scratch files' bytes": (0, 0.15),
    "rows and waiting keys": (0, 0.05),
    "mean probe": (0, 0.2),
    "longest probe": (0, 0.5),
    "torch's GPU bytes": (MIB // 4, 0),
    "torch's reserved GPU bytes": (4 * MIB, 0),
    "the whole GPU's bytes": None,  # Other processes count too, so it is only shown.
}


class Model(torch.nn.Module):
    """Each table is kept bounded in another way. `rare` is used in the unusual steps alone."""

    def __init__(self, device, storage):
        super().__init__()
        half = {"rule": rules.Adam(), "dtype": torch.float16, "admit_after": 2}
        usual = [
            TableConfig("user", 64, ttl_steps=800, **half),
            TableConfig("item", 64, max_rows=4000, pooling="mean", **half),
        ]
        rare = [
            TableConfig("shop", 48, max_rows=2000, ttl_steps=100, eviction="lfu"),
            TableConfig("tag", 48, rule=rules.Ctr(embedx_threshold=1, delete_after_days=1)),
        ]
        self.usual = heterps.EmbeddingBagCollection(usual, device=device, storage=storage)
        self.rare = heterps.EmbeddingBagCollection(rare, device=device, storage=storage)

    def stats(self):
        return [self.usual.comm.stats(), self.rare.comm.stats()]


def batch_of(keys):
    return {"user": keys[0], "item": keys[1:].T}


class Soak:
    def __init__(self, variant, job, folder):
        self.variant, self.job, self.folder = variant, job, folder
        self.model, self.follower = (
            Model(job.device, self._storage(name)) for name in ("model", "follower")
        )
        self.optimizer, self.graph = heterps.Optimizer(self.model), None
        self.generator = torch.Generator().manual_seed(job.rank)
        self.static = self._keys(0)[0].clone()
        if variant == "graph":
            self._capture()
        heterps.save(folder / "base", self.model, self.optimizer)
        heterps.load(folder / "base", self.follower)

    def _storage(self, name):
        if self.variant != "tiers":
            return None
        ranks = self.job.world_size
        return heterps.Storage(
            4 * MIB // ranks, 3 * MIB // 2 // ranks, self.folder / "scratch" / name
        )

    def _keys(self, day):
        """[steps, 3, samples]. Old ids come back in unusual steps, and some come only once."""
        newest = NEW_IDS * (day * DAY + torch.arange(DAY))[:, None, None]
        ages = torch.rand(DAY, 3, SAMPLES, generator=self.generator) ** 2 * YOUNG_IDS
        ages[::UNUSUAL] *= LIVE_IDS / YOUNG_IDS
        keys = (newest - ages.long()) << 24
        keys[:, :, :2] = torch.randint(2**62, (DAY, 3, 2), generator=self.generator)
        return keys.to(self.job.device)

    def _capture(self):
        side, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._eager_step(batch_of(self.static))
        with torch.cuda.graph(self.graph, stream=side):
            self._eager_step(batch_of(self.static))

    def _eager_step(self, batch, clips=False):
        out = self.model.usual(batch).values()
        out.backward(out.detach() - 1)
        if clips:
            self.optimizer.clip_grad_norm_(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _unusual_step(self, at, keys, batch):
        usual, every = self.model.usual, keys.flatten()
        if at % 100 == 0:
            usual.comm.erase("item", every[::3])
        elif at % 100 == 20:
            usual(batch_of(keys + 1))
        elif at % 100 == 40:
            usual.eval()(batch_of(keys + 2))
            usual.train()
        elif at % 100 == 60:
            usual(batch_of(keys + 3)).values().sum().backward()
            self.optimizer.zero_grad()
        out = self.model.rare({"shop": every, "tag": every}, click=(every >> 24) % 2).values()
        out.backward(out.detach() - 1)
        self._eager_step(batch, clips=at % 40 == 0)

    def live(self, day):
        keys = self._keys(day)
        batches = map(batch_of, keys)
        if day % 5 == 1 and not self.graph:
            batches = self.model.usual.prefetching(batches)
        for at, batch in enumerate(batches):
            if at % UNUSUAL == 0:
                self._unusual_step(at, keys[at], batch)
            elif self.graph:
                self.static.copy_(keys[at])
                self.optimizer.prepare_replay()
                self.graph.replay()
            else:
                self._eager_step(batch)
        self.model.rare.comm.end_day()
        self.model.rare.comm.shrink()
        self._save(day)

    def _save(self, day):
        heterps.save_delta(delta := self.folder / f"delta{day}", self.model, self.optimizer)
        heterps.load(delta, self.follower)
        if day % 5 == 2:
            heterps.save(self.folder / "base", self.model, self.optimizer)
        if day % 10 == 2:
            heterps.load(self.folder / "base", self.follower)
        self.job.barrier()
        if self.job.rank == 0:
            shutil.rmtree(delta)

    def measures(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed blocks that glibc keeps would count.
        process, stats = psutil.Process(), [*self.model.stats(), *self.follower.stats()]
        tables = [table for found in stats for table in found["tables"].values()]
        scratch = self.folder.glob(f"scratch/*/rank{self.job.rank}/*")
        found = {
            "resident bytes": process.memory_info().rss,
            "Python's blocks": sys.getallocatedblocks(),
            "memory maps": Path("/proc/self/maps").read_bytes().count(b"\n"),
            "file descriptors": process.num_fds(),
            "threads": process.num_threads(),
            "tables' bytes": sum(s["tiers"][t]["bytes"] for s in stats for t in ("device", "host")),
            "exchange's bytes": sum(s["exchange"]["buffer_bytes"] for s in stats if s["exchange"]),
            "scratch files' bytes": sum(file.stat().st_size for file in scratch),
            "rows and waiting keys": sum(table["rows"] + table["waiting"] for table in tables),
            "mean probe": statistics.mean(table["mean_probe"] for table in tables),
            "longest probe": statistics.mean(table["longest_probe"] for table in tables),
        }
        if self.job.device.type == "cuda":
            free, total = torch.cuda.mem_get_info()
            found["torch's GPU bytes"] = torch.cuda.memory_allocated()
            found["torch's reserved GPU bytes"] = torch.cuda.memory_reserved()
            found["the whole GPU's bytes"] = total - free
        return found

    def counts(self):
        """A run in which one of these is 0 has missed a part of the churn."""
        usual, rare = self.model.stats()
        tables = usual["tables"] | rare["tables"]
        counts = {f"rows removed from {name}": table["evicted"] for name, table in tables.items()}
        counts["rebuilds of the index"] = tables["item"]["rehashes"]
        counts["waiting keys"] = tables["item"]["waiting"]
        for tier in ("host", "disk") if self.variant == "tiers" else ():
            counts[f"rows fetched from the {tier}"] = usual["tiers"][tier]["fetched"]
        return counts

    def is_followed(self):
        with warnings.catch_warnings(action="ignore"):
            ours, theirs = self.model.state_dict(), self.follower.state_dict()
        return all(torch.equal(tensor, theirs[name]) for name, tensor in ours.items())


def judge(readings):
    """From each measure's readings: the lines of a table, and the measures that keep growing."""
    lines, growing = [f"{'median of':28}{'2nd quarter':>18}{'3rd':>18}{'4th':>18}"], []
    for name, values in readings.items():
        quarters = values.tensor_split(4)[1:]
        early, _, late = medians = [float(quarter.median()) for quarter in quarters]
        if (allowed := ALLOWANCES[name]) and late > early + allowed[0] + allowed[1] * early:
            growing.append(name)
        lines.append(f"{name:28}" + "".join(f"{median:18,.2f}" for median in medians))
    return lines, growing


def run(soak, days, seconds):
    """Prints this rank's report, and returns whether it has passed."""
    job, names, start = soak.job, list(soak.measures()), time.monotonic()
    readings = torch.zeros(days, len(names), dtype=torch.float64)  # A list would be a leak.
    gc.freeze()  # Else each collection would walk all of torch.
    for day in range(days):
        soak.live(day)
        readings[day] = torch.tensor(list(soak.measures().values()), dtype=torch.float64)
        if any(job_of(job).gather(time.monotonic() - start > seconds)) and day + 1 >= LEAST_DAYS:
            break
    lines, growing = judge(dict(zip(names, readings[: day + 1].T, strict=True)))
    counts = soak.counts()
    faults = [f"{name}: keeps growing" for name in growing]
    faults += [f"{name}: none" for name, count in counts.items() if not count]
    faults += [] if soak.is_followed() else ["the follower differs from the model"]
    title = (
        f"{soak.variant} on {job.device}, rank {job.rank} of {job.world_size}: "
        f"{(day + 1) * DAY:,} of {days * DAY:,} steps in {time.monotonic() - start:.0f} s"
    )
    counted = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    verdict = [f"FAILED {fault}" for fault in faults] or ["level"]
    print("\n".join([title, *lines, counted, *verdict]), flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("variant", choices=["plain", "tiers", "graph"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop then, and judge the days so far"
    )
    options = parser.parse_args()
    if options.steps < LEAST_DAYS * DAY:
        parser.error(f"--steps must be at least {LEAST_DAYS * DAY}, for the tables to fill")
    if options.variant == "graph" and options.device != "cuda":
        parser.error("graph needs --device cuda")
    torch.set_num_threads(1)
    with heterps.init(device=options.device) as job, tempfile.TemporaryDirectory() as own:
        soak = Soak(options.variant, job, Path(job_of(job).gather(own)[0]))
        passed = run(soak, options.steps // DAY, options.seconds)
        return int(not all(job_of(job).gather(passed)))


if __name__ == "__main__":
    sys.exit(main())
