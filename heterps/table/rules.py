"""The sparse optimizers. Their formulas have the same names in csrc/common/rules.h.

g is a row's summed gradient. `weight_decay` is decoupled: w is first multiplied by
1 - lr * weight_decay. Rows that a step does not touch do not move.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from heterps.table.checks import real_number

__all__ = ["SGD", "Adagrad", "Adam", "Ftrl", "RowWiseAdagrad"]

# A smaller eps is 0 in float32, and would make 0/0 of a zero gradient.
_LEAST = {"eps": 1e-37}


@dataclass(frozen=True)
class Rule:
    lr: float

    _state_per_element: ClassVar[int] = 0
    _state_per_row: ClassVar[int] = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._check(name, value)

    def _check(self, name: str, value: object) -> None:
        real_number(name, value, _LEAST.get(name, 0))

    def _settings(self) -> tuple[float, ...]:
        """The kernel's Settings: by default, the fields in order."""
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@dataclass(frozen=True)
class SGD(Rule):
    """w -= lr * g."""

    lr: float = 0.01
    weight_decay: float = 0.0


@dataclass(frozen=True)
class _AdagradSettings(Rule):
    lr: float = 0.05
    eps: float = 1e-8
    initial_accumulator: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Adagrad(_AdagradSettings):
    """s += g**2, then w -= lr * g / (sqrt(s) + eps)."""

    _state_per_element = 1


@dataclass(frozen=True)
class RowWiseAdagrad(_AdagradSettings):
    """Adagrad with one s for the row: s += mean(g**2)."""

    _state_per_row = 1


@dataclass(frozen=True)
class Adam(Rule):
    """As torch.optim.Adam, with the step count kept for each row."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    _state_per_element = 2
    _state_per_row = 1

    def _check(self, name: str, value: object) -> None:
        if name != "betas":
            return super()._check(name, value)
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise TypeError(f"betas={value!r} must be a pair of numbers")
        if any(real_number("betas", beta, 0, 1) == 1 for beta in value):
            raise ValueError(f"betas={value!r} must both be below 1")

    def _settings(self) -> tuple[float, ...]:
        return self.lr, self.weight_decay, self.eps, 1 - self.betas[0], 1 - self.betas[1]


@dataclass(frozen=True)
class Ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013), starting from the initial or assigned value."""

    lr: float = 0.05
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    _state_per_element = 2
