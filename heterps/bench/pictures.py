"""The files that plots are drawn in. They need the `plot` extra, and no screen."""

import importlib.util
from pathlib import Path
from typing import Any

from heterps.errors import BackendError

_SUFFIXES = (".png", ".svg", ".pdf")
_CREATOR = "heterps bench --plot"


def problem(path: Path) -> Exception | None:
    """What would keep a picture from being drawn."""
    if path.suffix.lower() not in _SUFFIXES:
        return ValueError(f"--plot is {str(path)!r}; end it in {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        return BackendError(
            '--plot needs matplotlib; run `pip install ".[plot]"` in a clone of heterps, or use '
            "--out here and `heterps bench show FILE --plot` on another machine"
        )
    return None


def is_plot(path: Path) -> bool:
    """Whether `save` wrote the file."""
    return _CREATOR.encode() in path.read_bytes()


def new_figure() -> Any:
    from matplotlib.figure import Figure

    return Figure(layout="constrained")


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, metadata={"Creator": _CREATOR})
