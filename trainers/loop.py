"""Trains a click model, stops it early, and scores it.

All ranks call `fit` and `evaluate` together. They cut the whole log into the same batches, and each
takes the samples that it holds, so that the number of ranks changes only the rounding.
"""

from collections.abc import Callable

import numpy as np
import torch

from .batches import cut, load_batch
from .config import TrainConfig
from .keeper import Keeper, MemoryKeeper
from .learner import DivergedError, Learner
from .lookout import Lookout, StoppedError
from .metrics import Scores, auc, log_loss
from .models import ClickModel
from .progress import Epoch, Progress
from .share import Share

# Without gradients a batch is cheap, and its size does not change what is learnt. It is per rank.
_EVAL_BATCH_SIZE = 4096


def fit(
    model: ClickModel,
    train: Share,
    valid: Share | None,
    config: TrainConfig,
    *,
    keeper: Keeper | None = None,
    lookout: Lookout | None = None,
    on_step: Callable[[Progress], None] = lambda progress: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Progress:
    """Trains `model`, and leaves it as it was after its best epoch on `valid`.

    Without `valid`, all of `config.epochs` run and the last counts as the best. If `lookout` sees
    a signal, `keeper` saves the run, and `StoppedError` is raised.
    """
    keeper, lookout = keeper or MemoryKeeper(), lookout or Lookout(model.communicator)
    learner = Learner(model, train, config)
    keeper.begin(learner)
    progress = learner.progress

    try:
        while not progress.is_finished(config):
            lookout.check()
            model.train()
            order, next_shuffle = progress.order(train.total)
            for batch in learner.batches(order[progress.samples :]):
                learner.step(batch)
                on_step(progress)
                keeper.end_step(learner)
                lookout.glance()
            learner.settle()

            scores = None if valid is None else evaluate(model, valid, on_batch=lookout.glance)
            epoch = progress.end_epoch(scores, next_shuffle)
            keeper.end_epoch(learner)
            on_epoch(epoch)
    except StoppedError:
        keeper.save(learner)
        raise

    if not progress.is_at_best:
        keeper.restore_best(model)
    return progress


def evaluate(
    model: ClickModel, log: Share, *, on_batch: Callable[[], None] = lambda: None
) -> Scores:
    """Scores the model without changing its weights. Keys it never trained on read as zeros."""
    model.eval()
    own = []
    with torch.no_grad():
        for samples in cut(np.arange(log.total), _EVAL_BATCH_SIZE * model.communicator.world_size):
            own.append(model(load_batch(log, samples, model.device).features))
            on_batch()
    # Each sample is filled in by one rank and is zero on the others, so the sum is exact.
    whole = np.zeros((2, log.total), np.float32)
    whole[:, log.numbers] = log.own.labels, torch.cat(own).cpu().numpy()
    labels, logits = model.communicator.all_reduce(torch.from_numpy(whole)).numpy()
    if not np.isfinite(logits).all():
        raise DivergedError
    return Scores(auc(labels, logits), log_loss(labels, logits))
