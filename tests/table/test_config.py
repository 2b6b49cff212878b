import pytest
import torch

import heterps
from heterps import TableConfig, rules


def test_defaults():
    config = TableConfig("user", 16)
    assert config.features == ["user"]
    assert config.rule == rules.RowWiseAdagrad(lr=0.05, eps=1e-8, initial_accumulator=0)
    assert config.init == heterps.Uniform(-0.01, 0.01)
    assert (config.pooling, config.dtype, config.padding_key) == ("sum", torch.float32, None)


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("name", "", ValueError),
        ("name", 3, TypeError),
        ("dim", 0, ValueError),
        ("dim", 4097, ValueError),
        ("dim", 2.5, TypeError),
        ("dim", True, TypeError),
        ("features", "abc", TypeError),
        ("features", [], ValueError),
        ("features", ["a", "a"], ValueError),
        ("pooling", "max", ValueError),
        ("rule", rules.SGD, TypeError),
        ("init", 0.1, TypeError),
        ("init", heterps.Normal(0, 1e38), ValueError),
        ("dtype", torch.float64, ValueError),
        ("padding_key", 2**64, ValueError),
        ("pooling", "cvm", ValueError),
        ("admit_after", 0, ValueError),
        ("admit_after", 1.5, TypeError),
        ("ttl_steps", 0, ValueError),
        ("ttl_steps", 2**31, ValueError),
        ("max_rows", -1, ValueError),
        ("max_rows", 1e6, TypeError),
        ("eviction", "fifo", ValueError),
    ],
)
def test_a_bad_field_is_named(field, value, error):
    with pytest.raises(error, match=field):
        TableConfig(**{"name": "t", "dim": 4, field: value})


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (rules.SGD, "lr", -1),
        (rules.SGD, "lr", float("nan")),
        (rules.SGD, "weight_decay", "0"),
        (rules.Adagrad, "eps", -1e-8),
        (rules.Adam, "betas", (0.9, 1.0)),
        (rules.Adam, "betas", 0.9),
        (rules.Ftrl, "l1", -1),
        (heterps.Uniform, "high", -1),
        (heterps.Normal, "std", -1),
        (heterps.Constant, "value", float("inf")),
    ],
)
def test_a_bad_setting_is_named(kind, field, value):
    with pytest.raises((ValueError, TypeError), match=field):
        kind(**{field: value})


def test_a_subclass_of_an_initializer_is_refused():
    """A checkpoint names the class, and a server would not know it."""

    class Wide(heterps.Uniform):
        pass

    with pytest.raises(TypeError, match="Uniform, Normal or Constant"):
        TableConfig("t", 4, init=Wide(-1, 1))
