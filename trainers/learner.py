"""A model with its optimizer and its progress: what a step changes, and a checkpoint holds."""

import contextlib
import math
import time
from collections.abc import Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

import heterps

from .config import TrainConfig
from .feeding.batches import Batch, empty_batch
from .models.base import ClickModel
from .paths import AnyPath
from .progress import Progress
from .replay import Replay


class DivergedError(heterps.Error):
    """The model's output is no longer finite. All ranks raise it together."""

    def __init__(self) -> None:
        super().__init__("the model's output is no longer finite; lower --lr or --dense-lr")


class Learner:
    """Trains `model`, a step at a time. All ranks make the same calls.

    Attributes:
        progress: Its `seconds` and `losses` are up to date only after `synchronize`.
        replay: What makes the steps, where a CUDA graph can hold them.
    """

    def __init__(self, model: ClickModel, config: TrainConfig) -> None:
        self.model, self._config, self._communicator = model, config, model.communicator
        self._replica, self._allreduce = _replicate(model, config)
        dense = torch.optim.Adam(model.parameters(), lr=config.dense_lr, fused=True)
        self.optimizer = heterps.Optimizer(model, dense=dense)
        self.progress = Progress()
        self._loss = torch.zeros(1, dtype=torch.float64, device=model.device)
        self._started: float | None = None
        self.replay: Replay | None = None
        if model.device.type == "cuda" and self._replica is model and not model.budgets:
            self.replay = Replay(self.optimizer)
        if self._replica is not model:
            # DDP lays out its buckets anew after its first backward, and sums them in another order
            # from then on. With that one spent on no samples, a resumed step rounds as any other.
            self._backward(empty_batch(model.schema, model.device))
            self.optimizer.zero_grad()

    def load(self, path: AnyPath) -> None:
        """Takes a checkpoint's weights and optimizer state, but keeps its own learning rates."""
        heterps.load(path, self.model, self.optimizer)
        for group in self.optimizer.param_groups:
            group["lr"] = self._config.lr if "name" in group else self._config.dense_lr

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yields them for `step`. Rows below the device are fetched a batch ahead."""
        if self.model.budgets.has_tiers_below(self.model.device):
            batches = self.model.embeddings.prefetching(batches, lambda batch: batch.features)
        self._start_clock()  # The wait for a batch counts as training time.
        for batch in batches:
            yield batch
            self._start_clock()

    def step(self, batch: Batch) -> None:
        """Learns from one batch, without waiting for the device."""
        self._start_clock()
        if self.replay is not None and batch.total == self._config.batch_size:
            self.replay.run(self._learn, batch)
        else:
            self._learn(batch)
        self.progress.steps += 1
        self.progress.samples += batch.total

    def synchronize(self) -> None:
        """Waits for the steps made so far, and raises if they have ruined the model."""
        if self._started is None:
            return
        if self._allreduce is not None:
            self._allreduce.synchronize()  # On a GPU, only a later call tells of one's failure.
        self.progress.losses = self._communicator.all_gather(self._loss.cpu()).flatten().tolist()
        self.progress.seconds += time.perf_counter() - self._started
        self._started = None
        # The loss does not yet show what the last update did.
        sound = all(weights.isfinite().all() for weights in self.model.parameters())
        if not sound or not math.isfinite(sum(self.progress.losses)):
            raise DivergedError

    def _start_clock(self) -> None:
        """Starts the clock, unless it runs."""
        if self._started is None:
            self._started = time.perf_counter()
            # The sums may be those of another number of ranks. Each goes to one of these.
            own = self.progress.losses[self._communicator.rank :: self._communicator.world_size]
            self._loss.fill_(sum(own))

    def _learn(self, batch: Batch) -> None:
        self._loss.add_(self._backward(batch))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _backward(self, batch: Batch) -> torch.Tensor:
        is_mixed = self._config.precision == "bf16"
        with _in_bfloat16(self.model) if is_mixed else contextlib.nullcontext():
            logits = self._replica(batch.features, batch.numbers, batch.labels)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, batch.labels, reduction="sum"
        )
        # Gradients are averaged over the ranks, and the batch's loss is their sum.
        scale = self._communicator.world_size / (
            max(batch.total, 1) if self.model.takes_mean else 1
        )
        torch.autograd.backward(loss * scale)
        return loss.detach()


@contextlib.contextmanager
def _in_bfloat16(model: ClickModel) -> Iterator[None]:
    """For a training step's forward alone, so that validation scores what a server would."""
    model.embeddings.output_dtype = torch.bfloat16
    try:
        # A graph cannot hold a cast that autocast has cached from an earlier step.
        with torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False):
            yield
    finally:
        model.embeddings.output_dtype = torch.float32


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
