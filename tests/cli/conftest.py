from pathlib import Path

import pytest
from train_runs import write_log

from heterps_trainers import run


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch) -> None:
    """Drawing one takes longer than these runs. Its own tests turn it on."""
    monkeypatch.setattr(run, "draw", lambda *_: True)


@pytest.fixture
def log(tmp_path: Path) -> Path:
    return write_log(tmp_path / "log.csv")
