import pytest

from heterps.checkpoint.tools import columns, importing, lines


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_pieces(monkeypatch):
    """A few rows fill a part, a batch or a block of lines."""
    for module in (importing, columns):
        monkeypatch.setattr(module, "PIECE_BYTES", 200)
    monkeypatch.setattr(importing, "_MOST_WAITING_BYTES", 300)
    monkeypatch.setattr(lines, "BLOCK_CHARACTERS", 100)
