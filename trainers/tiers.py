"""Where a model's rows are, and where its lookups found them."""

from dataclasses import dataclass

import torch

from .models.base import ClickModel

_COUNTS = ("rows", "bytes", "hits", "fetched")


@dataclass(frozen=True)
class Tier:
    """The device, the host or the disk, summed over all ranks.

    Attributes:
        rows: Those that it holds.
        bytes: What it has taken, the index included.
        hit_rate: Its share of the rows that lookups found. A prefetched row is on the device.
        fetched: The rows that have gone up from it, prefetched ones included.
    """

    rows: int
    bytes: int
    hit_rate: float
    fetched: int

    def __str__(self) -> str:
        text = f"{self.rows:,} rows, {self.bytes:,} bytes, hit rate {self.hit_rate:.1%}"
        return f"{text}, {self.fetched:,} rows fetched" if self.fetched else text


def measure_tiers(model: ClickModel) -> dict[str, Tier]:
    """Returns each tier by name, from the top. All ranks call it together."""
    own = model.embeddings.comm.stats()["tiers"]
    counts = torch.tensor([[tier[count] for count in _COUNTS] for tier in own.values()])
    sums = model.communicator.all_reduce(counts).tolist()
    found = sum(hits for _, _, hits, _ in sums)  # With one tier, none are counted.
    return {
        name: Tier(rows, size, hits / found if found else float(name == "device"), fetched)
        for name, (rows, size, hits, fetched) in zip(own, sums, strict=True)
    }
