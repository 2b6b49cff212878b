"""How far a run has come, and when it is over."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .config import TrainConfig
from .metrics import Scores


@dataclass(frozen=True)
class Epoch:
    """One pass over the training samples.

    Attributes:
        number: Counted from 1.
        seconds: Time spent on training steps and their batches, without validation and saving.
        train_logloss: The mean over the pass, each batch being scored before its update.
        valid: The scores after the pass, if there are validation samples.
    """

    number: int
    seconds: float
    train_logloss: float
    valid: Scores | None


@dataclass
class Progress:
    """All that a run needs to go on, besides its model and optimizer. All ranks hold the same.

    Attributes:
        shuffle: The state of the generator that draws the present epoch's order.
        epochs: Those that have ended.
        steps: Steps made, in all epochs.
        samples: The samples of the present epoch that have been trained on.
        seconds: The time that those took.
        losses: Each rank's sum of the loss on those. Kept apart, they round alike after a resume.
    """

    shuffle: dict[str, Any]
    epochs: list[Epoch] = field(default_factory=list)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)

    @classmethod
    def at_start(cls, seed: int) -> Self:
        """Returns the progress of a run that has made no step."""
        return cls(dict(np.random.default_rng(seed).bit_generator.state))

    @property
    def best(self) -> Epoch:
        """The first epoch with the best validation scores or, if there are none, the last."""
        best = self.epochs[0]
        for epoch in self.epochs:
            if epoch.valid is None or best.valid is None or epoch.valid.beats(best.valid):
                best = epoch
        return best

    @property
    def is_at_best(self) -> bool:
        """Whether the best epoch has ended, and no step has followed it."""
        return bool(self.epochs) and not self.samples and self.best is self.epochs[-1]

    def is_finished(self, config: TrainConfig) -> bool:
        """Tells whether the run has used up its epochs or its patience."""
        done = len(self.epochs)
        return done > 0 and (done >= config.epochs or done - self.best.number >= config.patience)

    def order(self, samples: int) -> tuple[NDArray[np.int64], dict[str, Any]]:
        """Returns the present epoch's order, and the next epoch's `shuffle`."""
        random = np.random.default_rng()
        random.bit_generator.state = self.shuffle
        return random.permutation(samples), dict(random.bit_generator.state)

    def end_epoch(self, valid: Scores | None, next_shuffle: dict[str, Any]) -> Epoch:
        """Returns the epoch whose steps have all been made, and starts the next."""
        epoch = Epoch(len(self.epochs) + 1, self.seconds, sum(self.losses) / self.samples, valid)
        self.epochs.append(epoch)
        self.shuffle, self.samples, self.seconds, self.losses = next_shuffle, 0, 0.0, []
        return epoch

    def __str__(self) -> str:
        done = len(self.epochs)
        where = f"in epoch {done + 1}" if self.samples else f"the end of epoch {done}"
        return f"step {self.steps:,} ({where})"
