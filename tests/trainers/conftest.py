import pytest

from heterps_trainers.reading import arrow_cells, text


@pytest.fixture(params=["one block", "tiny blocks"])
def any_block_size(request, monkeypatch):
    if request.param == "tiny blocks":
        monkeypatch.setattr(text, "BLOCK_BYTES", 3)
        monkeypatch.setattr(arrow_cells, "MOST_BLOCK_ROWS", 2)
