"""How many short texts `hash_keys` takes in a second, in each form. It uses one core."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from heterps.backend.text_keys import hash_keys
from heterps.bench.timing import median_us, require_same

TEXTS = 10**6
_REPEATS = 7


def _fnv1a(texts: list[str]) -> torch.Tensor:
    """By NumPy, a byte of all texts at a time."""
    padded = np.array([text.encode() for text in texts])
    keys = np.full(len(texts), 0xCBF29CE484222325, np.uint64)
    for column in padded.view(np.uint8).reshape(len(texts), -1).T:
        keys = np.where(column, (keys ^ column) * np.uint64(0x100000001B3), keys)
    return torch.from_numpy(keys.view(np.int64))


def _forms(texts: list[str]) -> dict[str, Any]:
    arrow = pa.array(texts)
    forms = {
        "list of str": texts,
        "NumPy U": np.array(texts),
        "NumPy S": np.array(texts, "S"),
        "NumPy object": np.array(texts, object),
        "Arrow string": arrow,
        "Arrow large_string": arrow.cast(pa.large_string()),
        "Arrow string_view": pa.array(texts, pa.string_view()),
        "Arrow binary": arrow.cast(pa.binary()),
        "Arrow dictionary": arrow.dictionary_encode(),
        "Arrow chunked": pa.chunked_array(
            [texts[at : at + 2**14] for at in range(0, len(texts), 2**14)]
        ),
        "Arrow sliced": pa.array(["before", *texts, "after"])[1:-1],
    }
    if hasattr(np.dtypes, "StringDType"):
        forms["NumPy StringDType"] = np.array(texts, np.dtypes.StringDType())
    with contextlib.suppress(ImportError):
        import pandas as pd  # type: ignore[import-untyped]

        for dtype in ("str", "object", "category"):
            forms[f"pandas {dtype}"] = pd.Series(texts, dtype=dtype)
    return forms


def measure(count: int = TEXTS) -> dict[str, float]:
    """Texts a second by form, as the median of several calls. A text has 6 to 13 bytes."""
    generator = np.random.default_rng(0)
    numbers = generator.integers(10 ** generator.integers(1, 9, count))
    texts = [f"user_{number}" for number in numbers.tolist()]
    expected = _fnv1a(texts)

    def rate(name: str, form: Any) -> float:
        require_same(f"hash_keys of {name}", hash_keys(form), expected)
        return 1e6 * count / median_us(lambda _: hash_keys(form), _REPEATS, expected.device)

    return {name: rate(name, form) for name, form in _forms(texts).items()}


def describe(rates: dict[str, float]) -> str:
    lines = (f"  {name:<20}{rate / 1e6:8.1f}" for name, rate in rates.items())
    return "\n".join(["hash_keys on one core, in millions of texts a second:", *lines])
