import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heterps_trainers.keys import bucket_keys, fnv1a, id_keys


def unsigned(keys: np.ndarray) -> list[int]:
    assert keys.dtype == np.int64
    return keys.view(np.uint64).tolist()


def reference_hash(text: str) -> int:
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state


def reference_key(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]+(\.0*)?", text):
        number = int(text.partition(".")[0])
        if -(2**63) <= number < 2**64:
            return number % 2**64
    return reference_hash(text)


def test_hash_gives_the_published_fnv1a_answers() -> None:
    hashes = unsigned(fnv1a(pa.array(["foobar", "", "a"])))
    assert hashes == [0x85944171F73967E8, 0xCBF29CE484222325, 0xAF63DC4C8601EC8C]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("123", 123),
        ("0123", 123),
        ("123.0", 123),
        ("+123", 123),
        ("0" * 40 + "123.000", 123),
        ("00000000", 0),
        ("-0", 0),
        ("-1", 2**64 - 1),
        ("9007199254740993", 2**53 + 1),
        ("9007199254740993.0", 2**53 + 1),
        ("18446744073709551615", 2**64 - 1),
        ("-9223372036854775808", 2**63),
    ],
)
def test_a_whole_number_is_its_own_key(text: str, key: int) -> None:
    assert unsigned(id_keys(pa.array([text]))) == [key]


@pytest.mark.parametrize(
    "text",
    ["1234e567", "12e3", "1.5", "0x10", "18446744073709551616", "-9223372036854775809", "-", "١٢"],
)
def test_other_text_is_hashed(text: str) -> None:
    assert unsigned(id_keys(pa.array([text]))) == [reference_hash(text)]


@settings(deadline=None)
@given(
    st.lists(st.text() | st.text("0123456789.-+e") | st.integers(-(2**65), 2**65).map(str)),
    st.integers(0, 3),
)
def test_keys_of_any_slice_match_the_reference(texts: list[str], start: int) -> None:
    keys = id_keys(pa.array(texts, pa.string())[start:])
    assert unsigned(keys) == [reference_key(text) for text in texts[start:]]


def test_numbers_fall_in_two_buckets_for_each_doubling() -> None:
    buckets = [[-3], [-2], [-1], [0.0, -0.0], [0.001], [1, 1.4], [1.5], [2], [3], [4, 5], [6, 7]]
    keys = [set(bucket_keys(np.array(bucket, np.float64)).tolist()) for bucket in buckets]
    assert all(len(bucket) == 1 for bucket in keys)
    assert len(set.union(*keys)) == len(buckets)


def test_bucket_keys_never_change() -> None:
    assert bucket_keys(np.array([0.0, 1.0, 3.0, -1.0])).tolist() == [0, 2046, 2049, -2050]
