"""Where a report goes: to the terminal, to `--out` and to `--plot`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from heterps.bench import pictures
from heterps.bench.scaling import plot, reports, text_report
from heterps.bench.scaling.reports import Report, Routing
from heterps.cli.options import local_path

_LEAST_WIDTH = 100

OutOption = Annotated[
    Path | None, Option(parser=local_path, metavar="FILE", help="Also write the JSON here.")
]
PlotOption = Annotated[
    Path | None,
    Option("--plot", parser=local_path, metavar="FILE", help="Draw a .png, .svg or .pdf here."),
]


class Outputs:
    """It replaces only a report or a plot, and only one that was there at the start."""

    def __init__(self, as_json: bool, out: Path | None, picture: Path | None) -> None:
        self.as_json, self.out, self.picture = as_json, out, picture
        self._found = {path: _modified_ns(path) for path in (out, picture) if path}

    def problem(self) -> Exception | None:
        """It is looked for before any work, and again before the files are written."""
        for option, path, is_own in (
            ("--out", self.out, reports.is_report),
            ("--plot", self.picture, pictures.is_plot),
        ):
            if path is None:
                continue
            given = f"{option} is {str(path)!r}"
            if not _writable(path):
                return ValueError(f"{given}; name a file that can be written")
            if (modified := _modified_ns(path)) not in (None, self._found[path]):
                return ValueError(f"{given}, which another process has written; use another name")
            if modified is not None and not is_own(path):
                return ValueError(
                    f"{given}, which no benchmark wrote; remove it, or use another name"
                )
        if self.picture is not None and self.picture == self.out:
            return ValueError("--out and --plot name one file; give two")
        return None if self.picture is None else pictures.problem(self.picture)

    def checked(self) -> "Outputs":
        if problem := self.problem():
            raise problem
        return self

    def give(self, report: Report) -> None:
        if self.as_json:
            print(reports.to_json(report))
        else:
            console = Console(markup=False, highlight=False)
            console.width = max(console.width, _LEAST_WIDTH)  # Or rich would cut figures short.
            for part in text_report.parts(report):
                console.print(part)
        self.checked()
        if self.out is not None:
            self.out.write_text(reports.to_json(report) + "\n")
        if self.picture is not None and not isinstance(report, Routing):
            plot.draw(report, self.picture)


def _modified_ns(path: Path) -> int | None:
    """None if there is nothing to lose, as with an empty file or /dev/stdout."""
    with contextlib.suppress(OSError):
        if path.is_file() and path != Path("/dev/stdout") and (found := path.stat()).st_size:
            return found.st_mtime_ns
    return None


def _writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)
