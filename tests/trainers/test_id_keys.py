import re

import numpy as np
import pyarrow as pa
import pytest
from click_logs import hashed
from hypothesis import given, settings
from hypothesis import strategies as st

from heterps_trainers.reading.arrow_cells import column_of
from heterps_trainers.reading.cells import Cells
from heterps_trainers.reading.encode import encode
from heterps_trainers.reading.schema import Feature, Kind, Schema


def encoded(values, kind=Kind.ID, in_lists=False, start=0):
    """Lists take the general path, and single cells first the quick one."""
    array = pa.array([[value] for value in values] if in_lists else values)[start:]
    cells = Cells("file", np.arange(len(array)), {"a": column_of(array)})
    schema = Schema("label", (Feature("a", kind, "a", as_written=True),))
    return encode(cells, schema, labelled=False).samples


def test_hash_gives_the_published_fnv1a_answers():
    keys = encoded(["foobar", "a"]).keys.view(np.uint64)
    assert keys.tolist() == [0x85944171F73967E8, 0xAF63DC4C8601EC8C]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("123", 123),
        ("0123", 123),
        ("123.0", 123),
        ("+123", 123),
        ("0" * 40 + "123.000", 123),
        ("1.230000e+02", 123),
        ("1e+05", 100_000),
        ("00000000", 0),
        ("-0", 0),
        ("-1", 2**64 - 1),
        ("9007199254740993", 2**53 + 1),
        ("9007199254740993.0", 2**53 + 1),
        ("18446744073709551615", 2**64 - 1),
        ("-9223372036854775808", 2**63),
        ("TRUE", 1),
        ("false", 0),
    ],
)
def test_a_whole_number_is_its_own_key(text, key):
    assert encoded([text]).keys.view(np.uint64).tolist() == [key]


@pytest.mark.parametrize(
    "text",
    [
        *("1234e567", "12e3", "1.5", "0x10", "18446744073709551616", "-9223372036854775809"),
        *("-", "١٢", "192.168.100.200", "2017-05-06", "1.23E+18", "1,234"),
    ],
)
def test_text_that_is_no_whole_number_is_hashed(text):
    assert encoded([text]).keys.tolist() == [hashed(text)]


def reference_key(text):
    if re.fullmatch(r"[+-]?[0-9]+(\.0*)?|[+-]?\.0+", text):
        number = int(text.partition(".")[0].rstrip("+-") or 0)
        if -(2**63) <= number < 2**64:
            return (number + 2**63) % 2**64 - 2**63
    return hashed(text)


ids = (
    st.text(min_size=1).map("x{}x".format)
    | st.text("0123456789abef", min_size=1)
    | st.from_regex(r"[+-]?[0-9]{0,22}\.?[0-9]{1,2}", fullmatch=True)
    | st.integers(-(2**65), 2**65).map(str)
)


@settings(deadline=None)
@given(st.lists(ids, min_size=4), st.integers(0, 3), st.booleans())
def test_keys_of_any_slice_match_the_reference(texts, start, in_lists):
    keys = encoded(texts, in_lists=in_lists, start=start).keys
    assert keys.tolist() == [reference_key(text) for text in texts[start:]]


@settings(deadline=None)
@given(
    st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:,}"])
)
def test_a_number_has_one_value_however_it_is_written(number, form):
    text = form.format(number)
    expected = encoded([number], Kind.NUMBER)
    assert expected.numbers[0, 0] == np.float32(
        np.clip(number, *[sign * 3.4028234663852886e38 for sign in (-1, 1)])
    )
    for in_lists in (False, True):
        found = encoded([text], Kind.NUMBER, in_lists)
        assert (found.keys, found.numbers) == (expected.keys, expected.numbers)


def test_numbers_fall_in_two_buckets_for_each_doubling():
    buckets = [[-3], [-2], [-1], [0.0, -0.0], [0.001], [1, 1.4], [1.5], [2], [3], [4, 5], [6, 7]]
    keys = [set(encoded(bucket, Kind.NUMBER).keys.tolist()) for bucket in buckets]
    assert all(len(bucket) == 1 for bucket in keys)
    assert len(set.union(*keys)) == len(buckets)


def test_bucket_keys_never_change():
    assert encoded([0.0, 1.0, 3.0, -1.0], Kind.NUMBER).keys.tolist() == [0, 2046, 2049, -2050]
