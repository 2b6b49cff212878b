"""The settings of a training run."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

import heterps

from .budgets import NO_BUDGETS, Budgets
from .paths import AnyPath

# A row has at most 4096 columns, and one of them is the linear weight.
_MAX_DIM = 4095
# torch's Adam fails where its step would overflow float32.
_MAX_DENSE_LR = 1e30

_MAX_ROWS_AT_ONCE = 2**30
# A log that is large enough gets larger batches, which keep a GPU busy.
_SMALLEST_BATCH, _LARGEST_BATCH, _FEWEST_STEPS = 512, 8192, 512

MODEL_NAMES = ("lr", "fm", "deepfm", "dcn", "dlrm", "slot-dnn")
_CHOICES = {
    "model": MODEL_NAMES,
    "precision": ("fp32", "bf16"),
    "allreduce": ("torch", "custom"),
}
_LIFECYCLE = ("admit_after", "ttl_steps", "max_rows", "eviction")
# The settings that --init cannot change, and those that --resume cannot.
FIXED_IN_MODEL = ("model", "dim", "hidden")
FIXED_IN_RUN = (
    *FIXED_IN_MODEL,
    "batch_size",
    "shuffle_rows",
    "lr",
    "dense_lr",
    "seed",
    *_LIFECYCLE,
)


@dataclass(frozen=True)
class TrainConfig:
    """What to train and how.

    Attributes:
        model: One of `MODEL_NAMES`.
        dim: The width of each feature's embedding.
        hidden: The widths of the hidden layers, such as "256,128". By default the model's own.
        epochs: The most passes over the training samples.
        patience: Training stops after this many epochs in a row without a better validation score.
        batch_size: Samples in a step, over all ranks. By default `for_samples` decides.
        shuffle_rows: The consecutive rows that are in memory together, and shuffled.
        lr: Adagrad's rate for the embedding rows.
        dense_lr: Adam's rate for the dense layers.
        seed: Decides the initial weights and the order of the samples.
        precision: Of the tables' outputs and the dense layers in training, "fp32" or "bf16".
        allreduce: What averages the dense gradients: "torch" is DDP's own, and "custom" heterps's.
        admit_after, ttl_steps, max_rows, eviction: Those of each table's `heterps.TableConfig`.
    """

    model: str = "deepfm"
    dim: int = 16
    hidden: str | None = None
    epochs: int = 20
    patience: int = 2
    batch_size: int | None = None
    shuffle_rows: int = 2**18
    lr: float = 0.025
    dense_lr: float = 1e-3
    seed: int = 0
    precision: str = "fp32"
    allreduce: str = "torch"
    admit_after: int = 1
    ttl_steps: int | None = None
    max_rows: int | None = None
    eviction: str = "lru"

    def __post_init__(self) -> None:
        for name in ("dim", "epochs", "patience", "batch_size", "shuffle_rows", "lr", "dense_lr"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} is {value}; it must be a finite number above 0")
        for name, most in (
            ("dim", _MAX_DIM),
            ("dense_lr", _MAX_DENSE_LR),
            ("batch_size", _MAX_ROWS_AT_ONCE),
            ("shuffle_rows", _MAX_ROWS_AT_ONCE),
        ):
            if (value := getattr(self, name) or 0) > most:
                raise ValueError(f"{name} is {value}; it must be at most {most}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed is {self.seed}; it must be from 0 to 2^63-1")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
                raise ValueError(f"{name} is {value!r}; it must be {listed}")
        if self.hidden is not None and not re.fullmatch(r"([1-9][0-9]{0,3},)+", self.hidden + ","):
            raise ValueError(f"hidden is {self.hidden!r}; give widths below 10000, as in 256,128")
        if self.hidden is not None and self.model in ("lr", "fm"):
            raise ValueError(f"hidden is {self.hidden!r}, but {self.model} has no hidden layers")
        heterps.TableConfig("any", 1, **self.lifecycle)  # It raises now, and not after the reading.

    def for_samples(self, samples: int) -> Self:
        """Returns these settings with a batch size, for an epoch of that many samples."""
        largest = 1 << max(samples // _FEWEST_STEPS, _SMALLEST_BATCH).bit_length() - 1
        return replace(self, batch_size=self.batch_size or min(largest, _LARGEST_BATCH))

    @property
    def lifecycle(self) -> dict[str, Any]:
        """The arguments of `heterps.TableConfig` that bound a table."""
        return {name: getattr(self, name) for name in _LIFECYCLE}


@dataclass(frozen=True)
class Request:
    """What the user asks for, apart from the data.

    Attributes:
        config: The settings.
        given: Those that the user chose. A checkpoint overrules the others.
        out: The folder to save in.
        save_every: Steps between saves. By default the clock decides.
        resume: Whether to go on with the run in `out`, if there is one.
        init: A checkpoint whose model a new run starts from.
        budgets: What each rank's tables may take. They are no setting of the run.
        publish: The folder that gets each best epoch as a delta.
    """

    config: TrainConfig = field(default_factory=TrainConfig)
    given: frozenset[str] = frozenset()
    out: AnyPath | None = None
    save_every: int | None = None
    resume: bool = False
    init: AnyPath | None = None
    budgets: Budgets = NO_BUDGETS
    publish: AnyPath | None = None

    def __post_init__(self) -> None:
        if self.save_every is not None and self.save_every < 1:
            raise ValueError(f"save_every is {self.save_every}; it must be at least 1")
        given = {
            "--resume": self.resume,
            "--save-every": self.save_every,
            "--publish": self.publish,
        }
        if self.out is None and (option := next(filter(given.get, given), None)):
            raise ValueError(f"{option} needs the run's folder; give --out DIR")


def describe_setting(config: TrainConfig, name: str) -> str:
    """Returns a setting as the command line has it, such as "--dense-lr 0.001"."""
    option, value = "--" + name.replace("_", "-"), getattr(config, name)
    return f"no {option}" if value is None else f"{option} {value}"
