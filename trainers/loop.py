"""Trains a click model, stops it early, and scores it."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import heterps

from .clicklog import ClickLog
from .config import TrainConfig
from .metrics import Scores, auc, log_loss
from .models import ClickModel

# Without gradients a batch is cheap, and its size does not change what is learnt.
_EVAL_BATCH_SIZE = 4096


class DivergedError(heterps.Error):
    """The model's output is no longer finite."""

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


def fit(
    model: ClickModel,
    train: ClickLog,
    valid: ClickLog | None,
    config: TrainConfig,
    *,
    on_step: Callable[[int], None] = lambda samples: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> History:
    """Trains `model`, and leaves it as it was after its best epoch on `valid`.

    Without `valid`, all of `config.epochs` run and the last counts as the best.
    """
    dense = torch.optim.Adam(model.parameters(), lr=config.dense_lr)
    optimizer = heterps.Optimizer(model, dense=dense)
    random = np.random.default_rng(config.seed)
    epochs: list[Epoch] = []
    best, best_state = None, None

    for number in range(1, config.epochs + 1):
        started = time.perf_counter()
        batches = _batches(train, random.permutation(len(train)), config.batch_size, model.device)
        loss = _train_epoch(model, optimizer, batches, on_step) / len(train)
        seconds = time.perf_counter() - started
        epoch = Epoch(number, seconds, loss, None if valid is None else evaluate(model, valid))
        epochs.append(epoch)
        on_epoch(epoch)

        if epoch.valid is None:
            best = epoch
        elif best is None or best.valid is None or epoch.valid.beats(best.valid):
            best, best_state = epoch, copy.deepcopy(model.state_dict())
        elif number - best.number >= config.patience:
            break

    if best_state is not None and best is not epochs[-1]:
        model.load_state_dict(best_state)
    return History(epochs, best or epochs[-1])


def evaluate(model: ClickModel, log: ClickLog) -> Scores:
    """Scores the model without changing its weights. Keys it never trained on read as zeros."""
    model.eval()
    batches = _batches(log, np.arange(len(log)), _EVAL_BATCH_SIZE, model.device)
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch, _ in batches]).cpu().numpy()
    if not np.isfinite(logits).all():
        raise DivergedError
    return Scores(auc(log.labels, logits), log_loss(log.labels, logits))


def _train_epoch(
    model: ClickModel,
    optimizer: heterps.Optimizer,
    batches: Iterator[tuple[heterps.SparseBatch, torch.Tensor]],
    on_step: Callable[[int], None],
) -> float:
    """Returns the summed loss. Reading it is the epoch's only wait for the device."""
    model.train()
    total = torch.zeros((), dtype=torch.float64, device=model.device)
    for batch, labels in batches:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            model(batch), labels, reduction="sum"
        )
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
        on_step(len(labels))
    if not math.isfinite(summed := total.item()):
        raise DivergedError
    return summed


def _batches(
    log: ClickLog, order: NDArray[np.int64], batch_size: int, device: torch.device
) -> Iterator[tuple[heterps.SparseBatch, torch.Tensor]]:
    for start in range(0, len(order), batch_size):
        samples = order[start : start + batch_size]
        bags = log.batch(samples)
        keys, lengths = _upload(bags.keys, device), _upload(bags.lengths.ravel(), device)
        yield heterps.SparseBatch(log.features, keys, lengths), _upload(log.labels[samples], device)


def _upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # From pinned memory, the copy does not make the host wait for the steps before it.
    return tensor.pin_memory().to(device, non_blocking=True)
