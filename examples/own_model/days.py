"""A click model on synthetic data, and a function for each day of week.sh."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torch.nn.parallel import DistributedDataParallel

import heterps

FIRST_USER, USERS, ITEMS = 7 * 10**18, 50_000, 200
ALICE, BOB, STRANGER = FIRST_USER + 42, FIRST_USER + 43, FIRST_USER - 1

Batch = dict[str, Tensor]


def clicks(day: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Batch, Tensor]]:
    """A rank's share of each of a day's batches. Items with higher ids get more clicks."""
    generator = torch.Generator().manual_seed(day)
    for _ in range(30):
        users = FIRST_USER + torch.randint(USERS, (2048,), generator=generator)
        users[:2] = torch.tensor([ALICE, BOB])
        items = torch.randint(ITEMS, (2048,), generator=generator)
        labels = torch.bernoulli(items / ITEMS, generator=generator)
        yield {"user": users[rank::ranks], "item": items[rank::ranks]}, labels[rank::ranks]


class Model(torch.nn.Module):
    def __init__(self, storage: heterps.Storage | None = None) -> None:
        super().__init__()
        tables = [heterps.TableConfig("user", dim=32), heterps.TableConfig("item", dim=32)]
        self.emb = heterps.EmbeddingBagCollection(tables, storage=storage)
        self.top = torch.nn.Linear(64, 1, device=self.emb.device)

    def forward(self, batch: Batch) -> Tensor:
        return self.top(self.emb(batch).values())[:, 0]


def build(*saves: str, storage: heterps.Storage | None = None) -> tuple[Model, heterps.Optimizer]:
    """The model and its optimizer, after loading a checkpoint and its deltas."""
    torch.manual_seed(0)
    model = Model(storage)
    optimizer = heterps.Optimizer(model, dense=torch.optim.Adam(model.parameters(), lr=0.01))
    for save in saves:
        heterps.load(f"saves/{save}", model, optimizer)
    return model, optimizer


def train(
    model: torch.nn.Module, optimizer: heterps.Optimizer, batches: Iterator[tuple[Batch, Tensor]]
) -> None:
    for batch, labels in batches:
        logits = model(batch)
        log_loss(logits, labels.to(logits.device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def ask(url: str, model: Model) -> None:
    """Waits until the server has the model's rows of two users, and says whom it knows."""
    client, users = heterps.Client(url), torch.tensor([ALICE, BOB])
    own = model.emb.comm.find("user", users)[0].cpu()
    for _ in range(600):
        vectors, found = client.find("user", users)
        if torch.equal(vectors, own):
            print(f"The server knows Alice: {found[0]}, and Bob: {found[1]}")
            return
        time.sleep(0.1)
    sys.exit(f"The server is still at version {client.version}")


def monday() -> None:
    model, optimizer = build()
    train(model, optimizer, clicks(day=1))
    heterps.save("saves/monday", model, optimizer)
    print(f"{model.emb.comm.size('user')} users")


def tuesday() -> None:
    with heterps.init() as job:
        storage = heterps.Storage(device_bytes=2**21, host_bytes=2**20, disk="scratch")
        model, optimizer = build("monday", storage=storage)
        train(DistributedDataParallel(model), optimizer, clicks(2, job.rank, job.world_size))
        heterps.save_delta("saves/tuesday", model, optimizer)
        users = model.emb.comm.size("user")  # It counts over the ranks, so all of them call it.
        if job.rank == 0:
            tiers = {name: tier["rows"] for name, tier in model.emb.comm.stats()["tiers"].items()}
            print(f"{users} users; rank 0's rows are on {tiers}")


def wednesday(url: str) -> None:
    ask(url, build("monday", "tuesday")[0])


def thursday(url: str) -> None:
    model, optimizer = build("monday", "tuesday")
    model.emb.comm.erase("user", torch.tensor([ALICE]))
    heterps.save_delta("saves/erased", model, optimizer)  # The server applies it in a moment.
    ask(url, model)
    heterps.save("saves/thursday", model, optimizer)  # It needs none of the earlier saves.


@torch.no_grad()
def friday() -> None:
    model = build("thursday")[0].eval()
    batch, labels = next(clicks(day=5))
    print(f"Log loss on new rows: {log_loss(model(batch).cpu(), labels):.3f}")
    for name, user in ("Alice", ALICE), ("a stranger", STRANGER), ("Bob", BOB):
        logit = model({"user": torch.tensor([user]), "item": torch.tensor([150])})
        print(f"Chance that {name} clicks item 150: {logit.sigmoid().item():.6f}")


if __name__ == "__main__":
    days = {day.__name__: day for day in (monday, tuesday, wednesday, thursday, friday)}
    days[sys.argv[1]](*sys.argv[2:])
