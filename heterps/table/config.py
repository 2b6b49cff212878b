"""The description of one table, and of how its rows start."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch

from heterps.backend.operands import ELEMENTS
from heterps.backend.structs import MAX_DIM, constant
from heterps.table import rules
from heterps.table.checks import FLOAT32_MAX, real_number, whole_number
from heterps.table.quantize import RowDtype

# The most standard deviations that a draw from 24 random bits can reach.
_NORMAL_REACH = 5.8


@dataclass(frozen=True)
class Uniform:
    """New vectors are uniform between `low` and `high`, with the same bits on CPU and GPU."""

    low: float = -0.01
    high: float = 0.01

    def __post_init__(self) -> None:
        low = real_number("low", self.low, -FLOAT32_MAX / 2, FLOAT32_MAX / 2)
        real_number("high", self.high, low, FLOAT32_MAX / 2)


@dataclass(frozen=True)
class Normal:
    """New vectors are normally distributed."""

    mean: float = 0.0
    std: float = 0.01

    def __post_init__(self) -> None:
        real_number("mean", self.mean)
        real_number("std", self.std, 0)


@dataclass(frozen=True)
class Constant:
    """Every element of a new vector is equal to `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        real_number("value", self.value)


Initializer = Constant | Normal | Uniform
# A checkpoint names the class, so there can be no others.
INITIALIZERS = {kind.__name__: kind for kind in (Constant, Normal, Uniform)}


def distribution(init: Initializer) -> tuple[int, float, float]:
    """The standard one that csrc/common/row.h draws from, and its values' offset and scale."""
    if isinstance(init, Normal):
        return constant("kNormal"), init.mean, init.std
    low, high = (init.value, init.value) if isinstance(init, Constant) else (init.low, init.high)
    return constant("kUniform"), low, high - low


def _largest_magnitude(init: Initializer) -> float:
    _, offset, scale = distribution(init)
    if isinstance(init, Normal):
        return abs(offset) + _NORMAL_REACH * scale
    return max(abs(offset), abs(offset + scale))


_DEFAULT_RULE = rules.RowWiseAdagrad()
_DEFAULT_INIT = Uniform(-0.01, 0.01)
_RULES = tuple(getattr(rules, name) for name in rules.__all__)
SPECIAL_KEYS = ("padding_key", "unknown_key")
POLICIES = ("admit_after", "ttl_steps", "max_rows", "eviction")
CVM_COLUMNS = 2
_MOST_STEPS = 2**31 - 1


@dataclass(frozen=True)
class TableConfig:
    """One embedding table."""

    name: str
    """Unique in a model. It identifies the table when saved, and seeds its initial values."""
    dim: int
    """The length of a row's vector, from 1 to 4096."""
    _: KW_ONLY
    features: Sequence[str] | None = None
    """The input columns that look this table up. The default is `[name]`."""
    pooling: str = "sum"
    """"sum", or "mean", which divides by the count of keys, weighted or not. With rules.Ctr, "cvm"
    is a sum after two columns that come from show and click."""
    rule: rules.Rule = _DEFAULT_RULE
    init: Initializer = _DEFAULT_INIT
    dtype: torch.dtype = torch.float32
    """How vectors are stored: float32, float16 or bfloat16. Outputs are always float32."""
    padding_key: int | None = None
    """A key that has no row, reads as zeros and is not counted in a mean."""
    unknown_key: int | None = None
    """A key with no row reads this key's row, and not zeros. In training, so do keys that await
    admission, and they train it. It needs no admission itself, and no policy removes its row."""
    admit_after: int = 1
    """A key gets its row at the end of the step in which it has occurred this many times."""
    ttl_steps: int | None = None
    """A row expires once more than this many steps have been applied without it."""
    max_rows: int | None = None
    """The most rows at the end of a step, over all ranks."""
    eviction: str = "lru"
    """Which rows make way: "lru" the least recently used, or "lfu" the least often."""

    def __post_init__(self) -> None:
        _check_name("name", self.name)
        self._set("dim", whole_number("dim", self.dim, 1, MAX_DIM))
        self._set("features", self._checked_features())
        if self.pooling not in ("sum", "mean", "cvm"):
            raise ValueError(f"pooling={self.pooling!r} must be 'sum', 'mean' or 'cvm'")
        if type(self.rule) not in _RULES:
            raise TypeError(f"rule={self.rule!r} must be one of heterps.rules, such as rules.SGD()")
        if type(self.init) not in INITIALIZERS.values():
            raise TypeError(f"init={self.init!r} must be heterps.Uniform, Normal or Constant")
        if self.dtype not in ELEMENTS:
            raise ValueError(
                f"dtype={self.dtype!r} must be torch.float32, float16 or bfloat16. Rows of int8 "
                "or int4 cannot be trained; make those afterwards, with `heterps serve --dtype` "
                "or heterps.for_inference"
            )
        if _largest_magnitude(self.init) > torch.finfo(self.dtype).max:
            raise ValueError(f"init={self.init!r} overflows {self.dtype}; use smaller values")
        self._check_special_keys()
        self._check_policies()
        if counts_clicks(self):
            self._check_ctr()
        elif self.pooling == "cvm":
            raise ValueError("pooling='cvm' needs show and click; pass rule=rules.Ctr()")

    def _check_special_keys(self) -> None:
        for field in SPECIAL_KEYS:
            if (key := getattr(self, field)) is not None:
                self._set(field, signed(whole_number(field, key, -(2**63), 2**64 - 1)))
        if self.unknown_key is not None and self.unknown_key == self.padding_key:
            raise ValueError(
                f"unknown_key={self.unknown_key} is also the padding_key, which has no row; "
                "choose another key"
            )

    def _check_policies(self) -> None:
        self._set("admit_after", whole_number("admit_after", self.admit_after, 1, _MOST_STEPS))
        for field, most in (("ttl_steps", _MOST_STEPS), ("max_rows", 2**63 - 1)):
            if (value := getattr(self, field)) is not None:
                self._set(field, whole_number(field, value, 1, most))
        if self.eviction not in ("lru", "lfu"):
            raise ValueError(f"eviction={self.eviction!r} must be 'lru' or 'lfu'")

    def _check_ctr(self) -> None:
        whole_number("dim", self.dim, 1, MAX_DIM - 1)
        if self.dtype != torch.float32:
            raise ValueError(f"dtype={self.dtype} is too coarse for rules.Ctr; use torch.float32")
        if self.init != _DEFAULT_INIT:
            raise ValueError(f"init={self.init!r} does not apply to rules.Ctr; leave it out")

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)

    def _checked_features(self) -> list[str]:
        if self.features is None:
            return [self.name]
        return list(distinct_names("features", self.features))


@dataclass(frozen=True)
class ReadOnlyConfig(TableConfig):
    """A table that only a load writes. Its rows have no rule state, but keep show and click."""

    _: KW_ONLY
    row_dtype: RowDtype = torch.float32
    """How its vectors are stored, in place of `dtype`."""


def stored_dtype(config: TableConfig) -> RowDtype:
    return config.row_dtype if isinstance(config, ReadOnlyConfig) else config.dtype


def counts_clicks(config: TableConfig) -> bool:
    return isinstance(config.rule, rules.Ctr)


def vector_width(config: TableConfig) -> int:
    """With Ctr, a row's vector starts with embed_w."""
    return config.dim + counts_clicks(config)


def signed(bits: int) -> int:
    """The int64 that has these bits."""
    return bits - 2**64 if bits >= 2**63 else bits


def _check_name(argument: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument}: {name!r} must be a string")
    if not name:
        raise ValueError(f"{argument}: a name must not be empty")


def distinct_names(argument: str, names: Iterable[str]) -> tuple[str, ...]:
    """At least one name, and none twice."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{argument}={names!r} must be a list of names")
    listed = tuple(names)
    if not listed:
        raise ValueError(f"{argument} is empty; give at least one")
    for name in listed:
        _check_name(argument, name)
    if len(set(listed)) < len(listed):
        name = Counter(listed).most_common(1)[0][0]
        raise ValueError(f"{argument}: {name!r} appears twice; give each its own name")
    return listed


def table_list(tables: Iterable[TableConfig]) -> list[TableConfig]:
    if not isinstance(tables, Iterable):
        raise TypeError(f"tables={tables!r} must be a list of TableConfig")
    listed = list(tables)
    for table in listed:
        if not isinstance(table, TableConfig):
            raise TypeError(f"tables holds {table!r}; pass a list of TableConfig")
    distinct_names("tables", [table.name for table in listed])
    return listed
