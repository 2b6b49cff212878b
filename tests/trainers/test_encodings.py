"""Text in each encoding that is found without help."""

import pytest
from click_logs import contents, hashed, read

from heterps_trainers.reading import text
from heterps_trainers.reading.errors import DataError

WESTERN = ["é", "€5", "Zürich", "ÿþ", "™", "São Paulo", "“x”", "Ã"]
ALL = [*WESTERN, "Пупи", "梁链", "😊😀", "61 ℃"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.mark.parametrize("encoding", ["cp1252", *UNICODE])
def test_any_one_accent_is_read_however_late_it_comes(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1001)
    for id in WESTERN if encoding == "cp1252" else ALL:
        for before in 0, 3000:
            content = "label,id\n" + "0,x\n" * before + f"1,{id}\n"
            assert contents(read(tmp_path, content.encode(encoding)))["id"][-1] == [hashed(id)]


@pytest.mark.parametrize("encoding", UNICODE)
def test_no_character_is_cut_where_a_block_or_a_sample_ends(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1001)
    for id in "😊" * 1500, "x" + "😊" * 1500:
        content = f"label,id\n1,{id}\n".encode(encoding)
        assert contents(read(tmp_path, content))["id"] == [[hashed(id)]]


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_two_encodings_are_refused_however_far_apart(tmp_path, monkeypatch, encodings):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1001)
    first, last = ("1,é\n".encode(encoding) for encoding in encodings)
    with pytest.raises(DataError, match=f"line 3003: .* not all {encodings[0]}"):
        read(tmp_path, b"label,id\n" + first + b"0,x\n" * 3000 + last)
