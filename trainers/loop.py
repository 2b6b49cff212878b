"""Trains a click model, stops it early, and scores it.

All ranks call `fit` and `evaluate` together. They cut the whole log into the same batches, and each
takes the samples that it holds, so that the number of ranks changes only the rounding.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

import heterps

from .checkpoint_manager import CheckpointManager, MemoryCheckpointManager
from .columns.unknown import UnknownIds
from .config import TrainConfig
from .feeding.batches import Batch, load
from .feeding.dataset import Dataset
from .feeding.log import Log
from .feeding.parts import Part
from .feeding.windows import Order, cut
from .learner import DivergedError, Learner
from .lockstep import InputError, reading_together
from .metrics import ScoreHistogram, Scores
from .models.base import ClickModel
from .progress import Epoch, Progress
from .signal_handler import SignalHandler, StoppedError

# Without gradients a batch is cheap, and its size does not change what is learnt. It is per rank.
_EVAL_BATCH_SIZE = 4096
_EVAL_WINDOW_BATCHES = 8
# Each point of the learning curve waits for the device.
_MARKS_IN_EPOCH, _FEWEST_STEPS_PER_POINT = 20, 50
_TO_MEND = (
    ". A saved run can resume if cells are corrected where they are, but not with rows removed or "
    "other options for its columns"
)


def fit(
    model: ClickModel,
    dataset: Dataset,
    config: TrainConfig,
    *,
    checkpoints: CheckpointManager | None = None,
    signals: SignalHandler | None = None,
    on_start: Callable[[], None] = lambda: None,
    on_step: Callable[[Progress], None] = lambda progress: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Progress:
    """Trains `model`, and leaves it as it was after its best epoch on the validation samples.

    Without those, all of `config.epochs` run and the last counts as the best. If `signals` sees
    a signal, or a row cannot be read, `checkpoints` saves the run before the error is raised.
    `on_start` is called once the model has the weights that the run starts from. `fit` returns or
    raises only once its last save has ended.
    """
    config = config.for_samples(dataset.samples)
    checkpoints, signals = (
        checkpoints or MemoryCheckpointManager(config),
        signals or SignalHandler(model.communicator),
    )
    learner = Learner(model, config)
    checkpoints.begin(learner)
    on_start()
    progress, batch_size = learner.progress, config.batch_size or 0
    mark_every = max(dataset.samples // batch_size // _MARKS_IN_EPOCH, _FEWEST_STEPS_PER_POINT)

    def poll() -> None:
        if signals.poll():
            checkpoints.poll(learner)

    try:
        while not progress.is_finished(config):
            signals.check()
            model.train()
            if dataset.holdout is not None and progress.samples:
                # A resumed epoch skips the rows behind it, and some of those are held out.
                with signals.reading() as on_block:
                    dataset.holdout.catch_up(progress.samples, on_block)
            shuffle = config.seed, len(progress.epochs)
            order = Order(
                batch_size, config.shuffle_rows, shuffle, dataset.held_out, progress.samples
            )
            with closing(
                load(cut(dataset.train.parts, order), model.schema, model.device)
            ) as batches:
                for batch in learner.timed(_in_step(batches, order, model.communicator, _TO_MEND)):
                    learner.step(batch)
                    if progress.steps % mark_every == 0 and progress.samples < dataset.samples:
                        learner.synchronize()
                        progress.marks.append(progress.curve_point(model.count_keys()))
                    on_step(progress)
                    checkpoints.end_step(learner)
                    poll()
            learner.synchronize()

            valid = dataset.valid
            scores = None if valid is None else evaluate(model, valid, on_batch=poll)
            epoch = progress.end_epoch(scores, model.count_keys())
            checkpoints.end_epoch(learner)
            on_epoch(epoch)
    except (StoppedError, InputError):
        checkpoints.save(learner)
        raise
    finally:
        checkpoints.wait()

    if not progress.is_at_best:
        checkpoints.restore_best(model)
    return progress


def _in_step(
    batches: Iterator[Batch], order: Order, communicator: heterps.Communicator, advice: str = ""
) -> Iterator[Batch]:
    """A bad row shows when its window's first batch is due. There, the ranks stop together."""
    for done in count(order.start, order.batch_size):
        is_first = done == order.start or done % order.window_size == 0
        try:
            with reading_together(communicator) if is_first else nullcontext():
                batch = next(batches, None)
        except InputError as error:
            raise InputError(f"{error}{advice}") from None
        if batch is None:
            return
        yield batch


def evaluate(
    model: ClickModel,
    log: Log,
    *,
    on_batch: Callable[[], object] = lambda: None,
    unknown: UnknownIds | None = None,
) -> Scores:
    """Scores the model without changing its weights."""
    histogram = ScoreHistogram()
    with closing(apply(model, log.parts, unknown)) as batches:
        for labels, logits in batches:
            histogram.add(labels, logits)
            on_batch()
    return histogram.scores()


def apply(
    model: ClickModel, parts: Callable[[int], Generator[Part]], unknown: UnknownIds | None = None
) -> Generator[NDArray[np.float32]]:
    """Yields the labels and the logits of all ranks' samples, in order, as `[2, samples]`.

    Keys that the model never trained on read as zeros, and are counted in `unknown`.
    """
    model.eval()
    size = _EVAL_BATCH_SIZE * model.communicator.world_size
    order = Order(size, size * _EVAL_WINDOW_BATCHES)
    with closing(load(cut(parts, order), model.schema, model.device)) as batches:
        for batch in _in_step(batches, order, model.communicator):
            if unknown is not None:
                unknown.add(batch)
            with torch.no_grad():
                own = torch.stack([batch.labels, model(batch.features, batch.numbers)])
            # Each sample is filled in by one rank and is zero on the others, so the sum is exact.
            whole = np.zeros((2, batch.total), np.float32)
            whole[:, batch.is_own] = own.cpu().numpy()
            model.communicator.all_reduce(torch.from_numpy(whole))
            if not np.isfinite(whole).all():
                raise DivergedError
            yield whole
