"""Turns ids and numbers into 64-bit keys, with no vocabulary.

Trained tables are indexed by these keys, so none of the mappings here may ever change.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)

_WHOLE_NUMBER = r"^(?P<sign>[+-]?)0*(?P<digits>[0-9]{1,20})(?:\.0*)?$"
_LARGEST_POSITIVE = str(2**64 - 1)
_LARGEST_NEGATIVE = str(2**63).zfill(20)

# Of a float64's 52 bits of fraction, one is kept: two buckets for each doubling.
_DROPPED_FRACTION_BITS = 51


def id_keys(texts: pa.Array) -> NDArray[np.int64]:
    """Returns the key of each id in a string array without nulls.

    A whole decimal number from -2^63 to 2^64-1 (`123`, `0123`, `123.0`) is its own key, by its
    64 bits. Any other text has the key `fnv1a(text)`.
    """
    keys = fnv1a(texts)
    parts = pc.extract_regex(texts, _WHOLE_NUMBER)
    whole = np.flatnonzero(parts.is_valid().to_numpy(zero_copy_only=False))
    signs, digits = parts.take(whole).flatten()
    negative = pc.equal(signs, "-")

    # At equal width, digits compare as text the way they do as numbers, and cannot overflow.
    largest = pc.if_else(negative, _LARGEST_NEGATIVE, _LARGEST_POSITIVE)
    fits = pc.less_equal(pc.ascii_lpad(digits, 20, "0"), largest)
    magnitudes = digits.filter(fits).cast(pa.uint64())
    numbers = pc.if_else(negative.filter(fits), pc.negate(magnitudes), magnitudes)
    keys[whole[fits.to_numpy(zero_copy_only=False)]] = numbers.to_numpy().view(np.int64)
    return keys


def fnv1a(texts: pa.Array) -> NDArray[np.int64]:
    """Returns the 64-bit FNV-1a hash of each text's UTF-8 bytes."""
    texts = texts.cast(pa.large_binary())
    _, offset_buffer, byte_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[texts.offset :][: len(texts) + 1]
    data = np.frombuffer(byte_buffer or b"", np.uint8)

    # Shortest first, so that the texts which still have a byte at a position are one slice.
    lengths = np.diff(offsets)
    order = np.argsort(lengths)
    starts = offsets[order]
    finished = np.searchsorted(lengths[order], np.arange(lengths.max(initial=0)), side="right")
    state = np.full(len(texts), _FNV_OFFSET_BASIS)
    for position, first in enumerate(finished):
        state[first:] ^= data[starts[first:] + position]
        state[first:] *= _FNV_PRIME

    hashes = np.empty(len(texts), np.int64)
    hashes[order] = state.view(np.int64)
    return hashes


def bucket_keys(numbers: NDArray[np.float64]) -> NDArray[np.int64]:
    """Returns the key of each finite number's bucket: 0, ... 1, 1.5, 2, 3, 4, 6, 8, 12, ...

    The key is the float's sign, exponent and first bit of fraction, so it needs neither
    statistics of the column nor a logarithm that platforms might round differently.
    """
    without_negative_zero = numbers + 0.0
    return without_negative_zero.view(np.int64) >> _DROPPED_FRACTION_BITS
