"""heterps.hash_keys, against FNV-1a in plain Python."""

import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from heterps import hash_keys
from heterps.bench import text_keys
from heterps.bench.timing import WrongAnswerError
from heterps_trainers import key_of

# Python keeps a text in 1, 2 or 4 bytes a character. These have each end of each length of UTF-8.
EDGES = "\x7f\x80\xff\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff"
TEXTS = ["", "7", "07", " 7", "true", "a\0b", "\0a", "a" + "\0" * 20 + "b", "x" * 99, "7", *EDGES]
TEXTS += [f"a{EDGES[:end]}" for end in (3, 8, 10)]
STRINGS = getattr(np.dtypes, "StringDType", lambda **_: object)


def fnv1a(text):
    key = 0xCBF29CE484222325
    for byte in text.encode() if isinstance(text, str) else text:
        key = (key ^ byte) * 0x100000001B3 % 2**64
    return key - (key >> 63 << 64)


def arrow_forms(texts):
    arrow = pa.array(texts, pa.string())
    padded = pa.array([None, "before", *texts, None], pa.string())
    codes = padded.dictionary_encode(null_encoding="encode")
    return [
        *(pa.array(texts, kind) for kind in (pa.string_view(), pa.binary_view())),
        *(arrow.cast(kind) for kind in (pa.string(), pa.large_string(), pa.binary())),
        padded[2:-1],
        padded.cast(pa.large_binary())[2:-1],
        codes[2:-1],
        arrow.dictionary_encode(),
        pa.chunked_array([arrow[:1], arrow[:0], arrow[1:]]),
        pa.chunked_array([arrow[:1].dictionary_encode(), arrow[1:].dictionary_encode()]),
    ]


def object_forms(texts):
    return [texts, tuple(texts), np.array(texts, object), pd.Series(texts, dtype=object)]


def nullable_forms(texts):
    dtypes = "str", "string[python]", "string[pyarrow]", "category", pd.ArrowDtype(pa.string())
    return [
        *object_forms(texts),
        *arrow_forms(texts),
        *(pd.Series(texts, range(len(texts), 0, -1), dtype) for dtype in dtypes),
        pd.Index(texts),
        np.array(texts, STRINGS(na_object=None)),
    ]


def test_the_keys_are_the_published_ones_and_the_trainers_for_words():
    keys = hash_keys(["", "a", "foobar"]).numpy().view(np.uint64)
    assert keys.tolist() == [0xCBF29CE484222325, 0xAF63DC4C8601EC8C, 0x85944171F73967E8]
    words = ["alice", "68fd1e64", "é€"]
    assert hash_keys(words).tolist() == list(map(key_of, words))
    assert hash_keys(["7"]).item() != key_of("7") == 7


@pytest.mark.parametrize("texts", [TEXTS, [""], []], ids=len)
def test_every_form_gives_the_hash_of_the_utf8(texts):
    encoded, fixed = [text.encode() for text in texts], np.array(texts, "U")
    unaligned = np.frombuffer(b"." + fixed.tobytes(), fixed.dtype, offset=1)
    swapped = fixed.astype(fixed.dtype.newbyteorder())
    more = encoded, np.array(encoded, "S"), fixed, list(fixed), unaligned, swapped
    for form in (*nullable_forms(texts), *more):
        keys = hash_keys(form)
        assert (keys.dtype, keys.tolist()) == (torch.int64, list(map(fnv1a, texts))), form


def test_a_trailing_nul_counts_wherever_it_can_be_held():
    for form in (*object_forms(texts := ["a\0", "a"]), *arrow_forms(texts)):
        assert hash_keys(form).tolist() == list(map(fnv1a, texts)), form
    assert hash_keys(np.array(texts, STRINGS())).tolist() == list(map(fnv1a, texts))
    assert hash_keys(np.array(texts)).tolist() == [fnv1a("a")] * 2
    assert hash_keys(pa.array([b"a", b"\xff\0"])[1:].cast(pa.binary(2))).item() == fnv1a(b"\xff\0")


@pytest.mark.parametrize("dtype", ["U", "S", object, STRINGS()], ids=str)
def test_a_numpy_array_keeps_its_shape(dtype):
    texts = np.arange(24).reshape(2, 3, 4).astype("U").astype(dtype)
    keys = np.array([fnv1a(str(number)) for number in range(24)]).reshape(texts.shape)
    for view in (np.s_[:], np.s_[::-1, 1, ::2], np.s_[1, 2, 3, ...], np.s_[:, :0]):
        assert torch.equal(hash_keys(texts[view].T), torch.tensor(keys[view].T.copy()))


def test_a_missing_value_is_refused_by_its_position():
    masked = np.ma.array(["a", "b", "c", "d"], mask=[0, 0, 1, 0])
    others = [["a", "b", missing] for missing in (float("nan"), np.float32("nan"), pd.NA)]
    for form in (*nullable_forms(["a", "a", None, "a"]), masked, *others):
        with pytest.raises(ValueError, match=r"texts\[2\] is missing"):
            hash_keys(form)
    for dtype in (object, STRINGS(na_object=None)):
        with pytest.raises(ValueError, match=r"texts\[0, 1\] is missing"):
            hash_keys(np.array([["a", "b"], [None, "c"]], dtype).T)


def test_a_lone_surrogate_is_refused_by_its_position():
    for texts in (["a", "b\ud800"], ["a", "\U00010000\udfff"]):
        kept = pd.Series(texts, dtype="string[python]")
        for form in (*object_forms(texts), np.array(texts), kept):
            with pytest.raises(ValueError, match=r"texts\[1\] has a lone surrogate"):
                hash_keys(form)


def test_what_is_no_text_is_refused():
    for item in (7, 1.5, True, np.int64(7), {"a"}):
        for form in object_forms(["a", item]):
            with pytest.raises(TypeError, match=rf"texts\[1\] is .* {type(item).__name__};"):
                hash_keys(form)
    numbers = np.arange(2), pa.array([1]), pd.Series([1], dtype="Int64"), pd.Categorical([1])
    for form in (*numbers, pa.array([["a"]])):
        with pytest.raises(TypeError, match="which is no text"):
            hash_keys(form)
    for whole in ("abc", b"abc", np.str_("abc")):
        with pytest.raises(TypeError, match="put it in a list"):
            hash_keys(whole)
    for whole in (None, {"a"}, iter("a"), torch.ones(1), pd.DataFrame({"a": ["a"]})):
        with pytest.raises(TypeError, match="pass a list"):
            hash_keys(whole)


def test_no_text_is_left_larger():
    before = sys.getsizeof(text := "é" * int("100"))
    hash_keys([text])
    assert sys.getsizeof(text) == before


def test_the_benchmark_checks_its_answer(monkeypatch):
    assert "NumPy U" in text_keys.describe(text_keys.measure(100))
    monkeypatch.setattr(text_keys, "hash_keys", lambda texts: hash_keys(texts) + 1)
    with pytest.raises(WrongAnswerError):
        text_keys.measure(100)
