"""The settings of a training run."""

import math
from dataclasses import dataclass

# A row has at most 4096 columns, and one of them is the linear weight.
_MAX_DIM = 4095
# torch's Adam fails where its step would overflow float32.
_MAX_DENSE_LR = 1e30


@dataclass(frozen=True)
class TrainConfig:
    """What to train and how.

    Attributes:
        model: A name in `models.MODELS`.
        dim: The width of each feature's embedding.
        epochs: The most passes over the training samples.
        patience: Training stops after this many epochs in a row without a better validation score.
        batch_size: Samples in a step, over all ranks.
        lr: Adagrad's rate for the embedding rows.
        dense_lr: Adam's rate for the dense layers.
        seed: Decides the initial weights and the order of the samples.
        allreduce: What averages the dense gradients: "torch" is DDP's own, and "custom" heterps's.
    """

    model: str = "deepfm"
    dim: int = 16
    epochs: int = 20
    patience: int = 2
    batch_size: int = 512
    lr: float = 0.025
    dense_lr: float = 1e-3
    seed: int = 0
    allreduce: str = "torch"

    def __post_init__(self) -> None:
        for name in ("dim", "epochs", "patience", "batch_size", "lr", "dense_lr"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {value}; it must be a finite number above 0")
        for name, most in (("dim", _MAX_DIM), ("dense_lr", _MAX_DENSE_LR)):
            if (value := getattr(self, name)) > most:
                raise ValueError(f"{name} is {value}; it must be at most {most}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"seed is {self.seed}; it must be from 0 to 2^63-1")
        if self.allreduce not in ("torch", "custom"):
            raise ValueError(f"allreduce is {self.allreduce!r}; it must be 'torch' or 'custom'")
