"""Trains a click model, stops it early, and scores it.

All ranks call `fit` and `evaluate` together. They cut the whole log into the same batches, and each
takes the samples that it holds, so that the number of ranks changes only the rounding.
"""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

import heterps

from .config import TrainConfig
from .metrics import Scores, auc, log_loss
from .models import ClickModel
from .share import Share

# Without gradients a batch is cheap, and its size does not change what is learnt. It is per rank.
_EVAL_BATCH_SIZE = 4096


class DivergedError(heterps.Error):
    """The model's output is no longer finite. All ranks raise it together."""

    def __init__(self) -> None:
        super().__init__("the model's output is no longer finite; lower --lr or --dense-lr")


@dataclass(frozen=True)
class Epoch:
    """One pass over the training samples.

    Attributes:
        number: Counted from 1.
        seconds: Time spent on training steps and their batches, without validation.
        train_logloss: The mean over the pass, each batch being scored before its update.
        valid: The scores after the pass, if there are validation samples.
    """

    number: int
    seconds: float
    train_logloss: float
    valid: Scores | None


@dataclass(frozen=True)
class History:
    """The epochs that ran, and the one whose weights the model was left with."""

    epochs: list[Epoch]
    best: Epoch


@dataclass(frozen=True)
class _Batch:
    """This rank's part, which may be empty, of a batch of `total` samples."""

    features: heterps.SparseBatch
    labels: torch.Tensor
    total: int


def fit(
    model: ClickModel,
    train: Share,
    valid: Share | None,
    config: TrainConfig,
    *,
    on_step: Callable[[int], None] = lambda samples: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> History:
    """Trains `model`, and leaves it as it was after its best epoch on `valid`.

    Without `valid`, all of `config.epochs` run and the last counts as the best.
    """
    replica, allreduce = _replicate(model, config)
    dense = torch.optim.Adam(model.parameters(), lr=config.dense_lr)
    optimizer = heterps.Optimizer(model, dense=dense)
    random = np.random.default_rng(config.seed)
    epochs: list[Epoch] = []
    best, best_state = None, None

    for number in range(1, config.epochs + 1):
        started = time.perf_counter()
        batches = _batches(train, random.permutation(train.total), config.batch_size, model.device)
        loss = _train_epoch(replica, optimizer, batches, model.communicator, on_step) / train.total
        if allreduce is not None:
            allreduce.synchronize()  # On a GPU, no later call would tell of the last one's failure.
        seconds = time.perf_counter() - started
        epoch = Epoch(number, seconds, loss, None if valid is None else evaluate(model, valid))
        epochs.append(epoch)
        on_epoch(epoch)

        if epoch.valid is None:
            best = epoch
        elif best is None or best.valid is None or epoch.valid.beats(best.valid):
            best, best_state = epoch, _copy_state(model)
        elif number - best.number >= config.patience:
            break

    if best_state is not None and best is not epochs[-1]:
        model.load_state_dict(best_state)
    return History(epochs, best or epochs[-1])


def evaluate(model: ClickModel, log: Share) -> Scores:
    """Scores the model without changing its weights. Keys it never trained on read as zeros."""
    model.eval()
    batch_size = _EVAL_BATCH_SIZE * model.communicator.world_size
    batches = _batches(log, np.arange(log.total), batch_size, model.device)
    with torch.no_grad():
        own = torch.cat([model(batch.features) for batch in batches]).cpu().numpy()
    # Each sample is filled in by one rank and is zero on the others, so the sum is exact.
    whole = np.zeros((2, log.total), np.float32)
    whole[:, log.numbers] = log.own.labels, own
    labels, logits = model.communicator.all_reduce(torch.from_numpy(whole)).numpy()
    if not np.isfinite(logits).all():
        raise DivergedError
    return Scores(auc(labels, logits), log_loss(labels, logits))


def _replicate(
    model: ClickModel, config: TrainConfig
) -> tuple[torch.nn.Module, heterps.CustomAllreduce | None]:
    if model.communicator.world_size == 1:
        return model, None
    replica, allreduce = DistributedDataParallel(model), None
    if config.allreduce == "custom":
        allreduce = heterps.CustomAllreduce(model.communicator)
        replica.register_comm_hook(allreduce, heterps.allreduce_hook)
    return replica, allreduce


def _train_epoch(
    model: torch.nn.Module,
    optimizer: heterps.Optimizer,
    batches: Iterator[_Batch],
    communicator: heterps.Communicator,
    on_step: Callable[[int], None],
) -> float:
    """Returns the loss, summed over all ranks. Only reading it makes the loop wait for a device."""
    model.train()
    total = torch.zeros(1, dtype=torch.float64, device=communicator.device)
    for batch in batches:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            model(batch.features), batch.labels, reduction="sum"
        )
        # Gradients are averaged over the ranks, and the batch's loss is their sum.
        torch.autograd.backward(loss * communicator.world_size)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
        on_step(batch.total)
    if not math.isfinite(summed := communicator.all_reduce(total.cpu()).item()):
        raise DivergedError
    return summed


def _copy_state(model: ClickModel) -> dict[str, Any]:
    with warnings.catch_warnings():
        # Each rank restores its own copy, so its own rows are all that it needs.
        warnings.filterwarnings("ignore", r"state_dict\(\) holds only", RuntimeWarning)
        return copy.deepcopy(model.state_dict())


def _batches(
    log: Share, order: NDArray[np.int64], batch_size: int, device: torch.device
) -> Iterator[_Batch]:
    for start in range(0, len(order), batch_size):
        samples = order[start : start + batch_size]
        held = log.find(samples)
        bags = log.own.batch(held)
        keys, lengths = _upload(bags.keys, device), _upload(bags.lengths.ravel(), device)
        features = heterps.SparseBatch(log.own.features, keys, lengths)
        yield _Batch(features, _upload(log.own.labels[held], device), len(samples))


def _upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # From pinned memory, the copy does not make the host wait for the steps before it.
    return tensor.pin_memory().to(device, non_blocking=True)
