import pytest

from heterps_trainers.reading import parquet, text


@pytest.fixture(params=["one block", "tiny blocks"])
def any_block_size(request, monkeypatch):
    if request.param == "tiny blocks":
        monkeypatch.setattr(text, "BLOCK_BYTES", 3)
        monkeypatch.setattr(parquet, "_MOST_BLOCK_ROWS", 2)
