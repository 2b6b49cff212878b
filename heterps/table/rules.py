"""The sparse optimizers. Their formulas are in csrc/common/rules.h and ctr.h.

g is a row's summed gradient. `weight_decay` is decoupled: w is first multiplied by
1 - lr * weight_decay. Rows that a step does not touch do not move.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from heterps.table.checks import real_number

__all__ = ["SGD", "Adagrad", "Adam", "Ctr", "Ftrl", "RowWiseAdagrad"]

# A smaller eps is 0 in float32, and would make 0/0 of a zero gradient.
_LEAST = {"eps": 1e-37, "initial_g2sum": 1e-37}


class RuleKernel(NamedTuple):
    """A rule's structure in csrc/common, the names of its floats of state, and its Settings."""

    name: str
    element_state: tuple[str, ...]
    row_state: tuple[str, ...]
    settings: tuple[float, ...]


def _pair(name: str, value: object) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name}={value!r} must be a pair of numbers")
    return real_number(name, value[0]), real_number(name, value[1])


@dataclass(frozen=True)
class Rule:
    lr: float

    _element_state: ClassVar[tuple[str, ...]] = ()
    _row_state: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._check(name, value)

    def _check(self, name: str, value: object) -> None:
        if not name.endswith("betas"):
            real_number(name, value, _LEAST.get(name.removeprefix("embedx_"), 0))
        elif any(real_number(name, beta, 0, 1) == 1 for beta in _pair(name, value)):
            raise ValueError(f"{name}={value!r} must both be below 1")

    def _kernel(self) -> RuleKernel:
        state = self._element_state, self._row_state
        return RuleKernel(type(self).__name__, *state, self._settings())

    def _settings(self) -> tuple[float, ...]:
        """The kernel's Settings: by default, the fields in order, with a pair as two."""
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return tuple(x for v in values for x in (v if isinstance(v, tuple | list) else [v]))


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

    _element_state = ("s",)


@dataclass(frozen=True)
class RowWiseAdagrad(_AdagradSettings):
    """Adagrad with one s for the row: s += mean(g**2)."""

    _row_state = ("s",)


@dataclass(frozen=True)
class Adam(Rule):
    """As torch.optim.Adam, with the step count kept for each row."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    _element_state = ("m", "v")
    _row_state = ("step",)

    def _settings(self) -> tuple[float, ...]:
        return self.lr, self.weight_decay, self.eps, 1 - self.betas[0], 1 - self.betas[1]


@dataclass(frozen=True)
class Ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013), starting from the initial or assigned value."""

    lr: float = 0.05
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    _element_state = ("z", "n")


class _CtrOptimizer(NamedTuple):
    kernel: str
    lr: float
    element_state: tuple[str, ...]
    part_state: tuple[str, ...]


_CTR_OPTIMIZERS = {
    "adagrad": _CtrOptimizer("CtrAdagrad", 0.05, (), ("q",)),
    "adam": _CtrOptimizer("CtrAdam", 1e-3, ("m", "v"), ("p1", "p2")),
    "shared_adam": _CtrOptimizer("CtrSharedAdam", 1e-3, (), ("m", "v", "p1", "p2")),
}
_PART_FIELDS = ("initial_g2sum", "betas", "eps", "bounds")

# A Ctr row's state starts with these. That of embed_w follows, and then that of embedx.
_CTR_STATISTICS = ("delta_score", "unseen_days", "has_embedx")
DELTA_SCORE, UNSEEN_DAYS, HAS_EMBEDX = range(len(_CTR_STATISTICS))


@dataclass(frozen=True)
class Ctr(Rule):
    """The click-through row of Paddle's GPU parameter server. docs/ctr.md has its formulas.

    A row's vector is `embed_w`, and then the table's `dim` elements of `embedx`.
    """

    lr: float = None  # type: ignore[assignment]
    """The default is 0.05 for "adagrad", and else 0.001."""
    _: dataclasses.KW_ONLY
    optimizer: str = "adagrad"
    """Or "adam", or "shared_adam"."""
    initial_g2sum: float = 3.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    bounds: tuple[float, float] = (-10.0, 10.0)
    embedx_lr_scale: float = 1.0
    """embedx's rate as a multiple of `lr`, so that a schedule moves both."""
    embedx_initial_g2sum: float | None = None
    """This and the next three are embed_w's settings unless they are given."""
    embedx_betas: tuple[float, float] | None = None
    embedx_eps: float | None = None
    embedx_bounds: tuple[float, float] | None = None
    skip_weight: float = 0.1
    """score = skip_weight * (show - click) + click_weight * click."""
    click_weight: float = 1.0
    embedx_threshold: float = 10.0
    """The score at which a row gets its embedx, uniform in (0, embedx_range]."""
    embedx_range: float = 1e-4
    decay: float = 0.98
    """What `shrink` multiplies show and click by."""
    delete_threshold: float = 0.8
    delete_after_days: float = 30
    base_threshold: float = 1.5
    """The least score of a row that is served."""
    delta_threshold: float = 0.25
    serve_days: float = 16

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, str) or self.optimizer not in _CTR_OPTIMIZERS:
            raise ValueError(f"optimizer={self.optimizer!r} must be one of {list(_CTR_OPTIMIZERS)}")
        if self.lr is None:
            object.__setattr__(self, "lr", _CTR_OPTIMIZERS[self.optimizer].lr)
        super().__post_init__()

    def _check(self, name: str, value: object) -> None:
        if name == "optimizer" or (value is None and name[len("embedx_") :] in _PART_FIELDS):
            return
        if name.endswith("bounds"):
            low, high = _pair(name, value)
            if low > high:
                raise ValueError(f"{name}={value!r} must be the lower bound, and then the upper")
        elif name == "decay":
            real_number(name, value, 0, 1)
        else:
            super()._check(name, value)

    def _kernel(self) -> RuleKernel:
        kernel, _, element_state, part_state = _CTR_OPTIMIZERS[self.optimizer]
        parts = (f"{part}_{name}" for part in ("embed_w", "embedx") for name in part_state)
        return RuleKernel(kernel, element_state, (*_CTR_STATISTICS, *parts), self._settings())

    def _settings(self) -> tuple[float, ...]:
        def part(prefix: str, lr: float) -> tuple[float, ...]:
            g2sum, betas, eps, bounds = (
                getattr(self, prefix + name) or getattr(self, name) for name in _PART_FIELDS
            )
            return real_number(f"{prefix}lr", lr), g2sum, *betas, eps, *bounds

        both = *part("", self.lr), *part("embedx_", self.lr * self.embedx_lr_scale)
        return *both, self.skip_weight, self.click_weight, self.embedx_threshold, self.embedx_range


def kernel_of(rule: Rule) -> RuleKernel:
    return rule._kernel()  # noqa: SLF001  A member with no underscore would be public.


def describe(rule: Rule) -> dict[str, Any]:
    """The rule as JSON holds it."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return list(map(float, value))
        return value if isinstance(value, str | None) else float(value)

    return {"name": type(rule).__name__, **{name: plain(v) for name, v in vars(rule).items()}}


def described(description: dict[str, Any]) -> Rule:
    """Raises ValueError or TypeError unless `describe` could have given it."""
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in description.items()}
    if (name := fields.pop("name", None)) not in __all__:
        raise ValueError(f"there is no rule named {name!r}")
    rule: Rule = globals()[name](**fields)
    return rule
