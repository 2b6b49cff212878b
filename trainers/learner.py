"""A model with its optimizer and its progress: what a step changes, and a checkpoint holds."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

import heterps

from .batches import Batch, cut, load_batch
from .config import TrainConfig
from .models import ClickModel
from .progress import Progress
from .share import Share


class DivergedError(heterps.Error):
    """The model's output is no longer finite. All ranks raise it together."""

    def __init__(self) -> None:
        super().__init__("the model's output is no longer finite; lower --lr or --dense-lr")


class Learner:
    """Trains `model` on `train`, a step at a time. All ranks make the same calls.

    Attributes:
        progress: Its `seconds` and `losses` are up to date only after `settle`.
    """

    def __init__(self, model: ClickModel, train: Share, config: TrainConfig) -> None:
        self.model, self._train, self._config = model, train, config
        self._communicator = model.communicator
        self._replica, self._allreduce = _replicate(model, config)
        dense = torch.optim.Adam(model.parameters(), lr=config.dense_lr)
        self.optimizer = heterps.Optimizer(model, dense=dense)
        self.progress = Progress.at_start(config.seed)
        self._loss: torch.Tensor | None = None
        self._started = 0.0
        if self._replica is not model:
            # DDP lays out its buckets anew after its first backward, and sums them in another order
            # from then on. With that one spent on no samples, a resumed step rounds as any other.
            self._backward(load_batch(train, np.empty(0, np.int64), model.device))
            self.optimizer.zero_grad()

    def load(self, path: Path) -> None:
        """Takes a checkpoint's weights and optimizer state, but keeps its own learning rates."""
        heterps.load(path, self.model, self.optimizer)
        for group in self.optimizer.param_groups:
            group["lr"] = self._config.lr if "name" in group else self._config.dense_lr

    def batches(self, order: NDArray[np.int64]) -> Iterator[Batch]:
        """Cuts these samples up for `step`. Rows below the device are fetched a batch ahead."""
        batches = map(self._load, cut(order, self._config.batch_size))
        if not self.model.budgets.has_tiers_below(self.model.device):
            return batches
        return self.model.embeddings.prefetching(batches, lambda batch: batch.features)

    def step(self, batch: Batch) -> None:
        """Learns from one batch, without waiting for the device."""
        self._unsettle().add_(self._backward(batch))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.progress.steps += 1
        self.progress.samples += batch.total

    def settle(self) -> None:
        """Waits for the steps made so far, and raises if they have ruined the model."""
        if self._loss is None:
            return
        if self._allreduce is not None:
            self._allreduce.synchronize()  # On a GPU, only a later call tells of one's failure.
        self.progress.losses = self._communicator.all_gather(self._loss.cpu()).flatten().tolist()
        self.progress.seconds += time.perf_counter() - self._started
        self._loss = None
        # The loss does not yet show what the last update did.
        sound = all(weights.isfinite().all() for weights in self.model.parameters())
        if not sound or not math.isfinite(sum(self.progress.losses)):
            raise DivergedError

    def _load(self, samples: NDArray[np.int64]) -> Batch:
        self._unsettle()  # Batching counts as training time.
        return load_batch(self._train, samples, self.model.device)

    def _unsettle(self) -> torch.Tensor:
        """Starts the clock, unless it runs. Returns this rank's sum of the loss."""
        if self._loss is None:
            self._started, self._loss = time.perf_counter(), self._own_loss()
        return self._loss

    def _own_loss(self) -> torch.Tensor:
        """The sums may be those of another number of ranks. Each goes to one of these."""
        own = self.progress.losses[self._communicator.rank :: self._communicator.world_size]
        return torch.full((1,), sum(own), dtype=torch.float64, device=self.model.device)

    def _backward(self, batch: Batch) -> torch.Tensor:
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            self._replica(batch.features), batch.labels, reduction="sum"
        )
        # Gradients are averaged over the ranks, and the batch's loss is their sum.
        torch.autograd.backward(loss * self._communicator.world_size)
        return loss.detach()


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
