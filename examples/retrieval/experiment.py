"""What both examples share: flags, the loss, scoring over all items, and choosing the best epoch.

A model maps `history`, which is `[users, length]` keys padded on the left, to the users' vectors.
Its `items` is the `heterps.Embedding` named "item" that those are multiplied with.
"""

import argparse
import contextlib
import copy
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from sequences import Sequences
from torch import Tensor

import heterps


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def flags(description: str, **defaults: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, help="on each line, a user and then their items in time order")
    add("--out", default="model", help="the checkpoint's folder")
    add("--device", choices=["cpu", "cuda"], help="if not given, a GPU if there is one")
    add("--seed", type=int, default=0, help="of the weights, the order, negatives and dropout")
    add("--dim", type=positive, default=64, help="the width of a vector")
    add("--length", type=positive, help="how many of a user's latest items the model reads")
    add("--dropout", type=float, help="the share of activations to drop")
    add("--lr", type=float, help="Adam's rate for the dense layers")
    add("--table-lr", type=float, help="Adam's rate for the rows")
    add("--batch-size", type=positive, help="items to predict in a step, over all ranks")
    add("--negatives", type=positive, help="drawn for each step")
    add("--epochs", type=positive, default=200, help="the most to train for")
    add("--patience", type=positive, default=10, help="stop this many epochs after the best")
    parser.set_defaults(**defaults)
    return parser


def sampled_softmax(
    queries: Tensor, targets: Tensor, table: heterps.Embedding, draw: Callable[[], tuple]
) -> Tensor:
    """Each query's loss, as an estimate of the softmax over all items.

    Args:
        queries: `[n, dim]`.
        targets: The `[n]` keys that they should find.
        table: The items.
        draw: Gives the negatives and their log-probabilities, which all queries share.
    """
    right = (queries * table(targets)).sum(1, keepdim=True)  # The targets now have rows to draw.
    negatives, log_probabilities = draw()
    # Each negative stands for 1 / (count * probability) items.
    correction = -log_probabilities - math.log(len(negatives))
    wrong = torch.addmm(correction, queries, table(negatives).T)
    # A target is not its own negative.
    wrong.masked_fill_(targets[:, None] == negatives, -math.inf)
    return -torch.cat([right, wrong], 1).log_softmax(1)[:, 0]


class Questions(NamedTuple):
    history: Tensor
    seen: tuple[Tensor, Tensor]
    targets: Tensor


def questions(
    data: Sequences, places: Tensor, length: int, job: heterps.Communicator
) -> Iterator[Questions]:
    """This rank's share of each batch. A batch has histories of like length, and little padding."""
    lengths, order = (places - data.starts[data.users[places]]).sort(stable=True)
    for batch, counts in zip(places[order].split(2048), lengths.split(2048), strict=True):
        width = min(length, int(counts.max()))
        batch, counts = batch[job.rank :: job.world_size], counts[job.rank :: job.world_size]
        seen = torch.repeat_interleave(batch - counts.cumsum(0), counts)
        seen = data.items[seen + torch.arange(len(seen))]
        yield Questions(
            data.before(batch, width).to(job.device),
            (seen.to(job.device), counts.to(job.device)),
            data.items[batch].to(job.device),
        )


@torch.no_grad()
def evaluate(
    model: torch.nn.Module, batches: list[Questions], job: heterps.Communicator
) -> dict[str, float]:
    """Ranks every row of the table for each user, but for the items that they have seen."""
    model.eval()
    hits = torch.zeros(10, dtype=torch.int64, device=job.device)  # By their place among the ten.
    users = torch.tensor([sum(len(batch.targets) for batch in batches)], device=job.device)
    for history, seen, targets in batches:
        _, best = model.items.comm.top_k("item", model(history), 10, exclude=seen)
        hits += (best == targets[:, None]).sum(0)
    job.all_reduce(hits)
    job.all_reduce(users)
    model.train()
    shares = hits.cpu().double() / users.item()
    gains = 1 / torch.arange(2, 12).double().log2()
    return {"HR@10": shares.sum().item(), "NDCG@10": (shares @ gains).item()}


def add_untrained_items(comm: heterps.HeterComm, items: Tensor) -> Tensor:
    """Gives new rows to those of `items` that have none, and returns their keys."""
    untrained = items[~torch.isin(items, comm.keys("item"))]
    comm.pull_sparse("item", untrained)
    return untrained


def fit(
    model: torch.nn.Module,
    losses: Callable[[torch.nn.Module, torch.Generator], Iterator[Tensor]],
    data: Sequences,
    options: argparse.Namespace,
    job: heterps.Communicator,
) -> None:
    """Trains until the validation NDCG stops rising, then tests and saves the best epoch's weights.

    `losses(model, generator)` yields the loss of each step of an epoch. The generator is the same
    on all ranks.
    """

    def log(text: str) -> None:
        if job.rank == 0:
            print(text, file=sys.stderr)

    dense = torch.optim.Adam(heterps.dense_parameters(model), options.lr, fused=True)
    optimizer = heterps.Optimizer(model, dense=dense)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if job.world_size > 1 else model
    generator = torch.Generator().manual_seed(options.seed)
    comm, items = model.items.comm, data.items.to(job.device)
    validation = list(questions(data, data.validation, options.length, job))
    log(f"{len(data.test)} of {len(data.starts)} users have three items or more, and are scored")

    best, began = None, time.monotonic()
    with heterps.lock_folder(options.out) if job.rank == 0 else contextlib.nullcontext():
        for epoch in range(1, options.epochs + 1):
            for loss in losses(wrapped, generator):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            # All of the file's items are ranked. Those that training has not met have rows only
            # meanwhile, or they would be drawn as negatives, and held-out items would shape it.
            untrained = add_untrained_items(comm, items)
            scores = evaluate(model, validation, job)
            if best is None or scores["NDCG@10"] > best["validation"]["NDCG@10"]:
                best = {"validation": scores, "best_epoch": epoch}
                weights = copy.deepcopy(heterps.local_state_dict(model))
            comm.erase("item", untrained)
            shown = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
            log(f"Epoch {epoch}, {time.monotonic() - began:.0f} s: validation {shown}")
            if epoch - best["best_epoch"] == options.patience:
                break

        model.load_state_dict(weights)
        test = evaluate(model, list(questions(data, data.test, options.length, job)), job)
        heterps.save(options.out, model, example=(data.before(data.test[:1], 2).to(job.device),))
    report = {"test": test, **best, "users": len(data.test), "items": comm.size("item")}
    if job.rank == 0:
        settings = vars(options) | {"device": job.device.type, "ranks": job.world_size}
        print(json.dumps(report | {"settings": settings}, default=str))
