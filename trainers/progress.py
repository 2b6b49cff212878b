"""How far a run has come, and when it is over."""

from dataclasses import dataclass, field

from .config import TrainConfig
from .metrics import Scores


@dataclass(frozen=True)
class CurvePoint:
    """A point of the learning curve.

    Attributes:
        steps: Steps made, in all epochs.
        samples: Those of its epoch that had been trained on.
        loss: The sum over those.
        keys: Rows in the tables.
    """

    steps: int
    samples: int
    loss: float
    keys: int


@dataclass(frozen=True)
class Epoch:
    """One pass over the training samples.

    Attributes:
        number: Counted from 1.
        seconds: Time spent on training steps and their batches, without validation and saving.
        valid: The scores after the pass, if there are validation samples.
        end: Where it ended.
    """

    number: int
    seconds: float
    valid: Scores | None
    end: CurvePoint

    @property
    def train_logloss(self) -> float:
        """The mean over the pass, each batch being scored before its update."""
        return self.end.loss / self.end.samples


@dataclass
class Progress:
    """All that a run needs to go on, besides its model and optimizer. All ranks hold the same.

    Attributes:
        epochs: Those that have ended.
        marks: Points within those and the present one.
        steps: Steps made, in all epochs.
        samples: The samples of the present epoch that have been trained on.
        seconds: The time that those took.
        losses: Each rank's sum of the loss on those. Kept apart, they round alike after a resume.
    """

    epochs: list[Epoch] = field(default_factory=list)
    marks: list[CurvePoint] = field(default_factory=list)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)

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

    def curve_point(self, keys: int) -> CurvePoint:
        """Returns the present point."""
        return CurvePoint(self.steps, self.samples, sum(self.losses), keys)

    def end_epoch(self, valid: Scores | None, keys: int) -> Epoch:
        """Returns the epoch whose steps have all been made, and starts the next."""
        self.epochs.append(Epoch(len(self.epochs) + 1, self.seconds, valid, self.curve_point(keys)))
        self.samples, self.seconds, self.losses = 0, 0.0, []
        return self.epochs[-1]

    def __str__(self) -> str:
        if not self.steps:
            return "step 0"
        done = len(self.epochs)
        where = f"in epoch {done + 1}" if self.samples else f"the end of epoch {done}"
        return f"step {self.steps:,} ({where})"
