"""How a new row's vector starts. csrc/common/row.h draws it from (seed, table name, key)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from heterps.backend.structs import NORMAL, UNIFORM
from heterps.table.checks import FLOAT32_MAX, real_number

# The most standard deviations that a draw from 24 random bits can reach.
_NORMAL_REACH = 5.8


class Initializer(ABC):
    @abstractmethod
    def _draw(self) -> tuple[int, float, float]:
        """The standard distribution, and the offset and scale of its values."""

    def _reach(self) -> float:
        """The largest magnitude of a value."""
        kind, offset, scale = self._draw()
        if kind == NORMAL:
            return abs(offset) + _NORMAL_REACH * scale
        return max(abs(offset), abs(offset + scale))


@dataclass(frozen=True)
class Uniform(Initializer):
    """Uniform between `low` and `high`, with the same bits on CPU and GPU."""

    low: float = -0.01
    high: float = 0.01

    def __post_init__(self) -> None:
        low = real_number("low", self.low, -FLOAT32_MAX / 2, FLOAT32_MAX / 2)
        real_number("high", self.high, low, FLOAT32_MAX / 2)

    def _draw(self) -> tuple[int, float, float]:
        return UNIFORM, self.low, self.high - self.low


@dataclass(frozen=True)
class Normal(Initializer):
    """Normally distributed."""

    mean: float = 0.0
    std: float = 0.01

    def __post_init__(self) -> None:
        real_number("mean", self.mean)
        real_number("std", self.std, 0)

    def _draw(self) -> tuple[int, float, float]:
        return NORMAL, self.mean, self.std


@dataclass(frozen=True)
class Constant(Initializer):
    """Every element equal to `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        real_number("value", self.value)

    def _draw(self) -> tuple[int, float, float]:
        return UNIFORM, self.value, 0.0


# A checkpoint names the class, so there can be no others.
INITIALIZERS = {kind.__name__: kind for kind in (Constant, Normal, Uniform)}
