"""Notes and progress, all on standard error, so that standard output holds only the result."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import Progress as Bars

from .feeding.dataset import Dataset
from .progress import Epoch, Progress
from .reading.errors import quote, quote_names
from .reading.schema import USUAL_SEPARATORS, Kind, LeftOut
from .report import describe_scores

_SHOWN_FEATURES = 100


class ErrorStream:
    """Standard error, which discards its text once its terminal has hung up or its reader left."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> None:
        """Writes the text and flushes it."""
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:  # Python flushes the stream again at exit, and that must not fail.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Display:
    """What the user sees while a run lasts. The bar appears only on a terminal."""

    def __init__(self, *, quiet: bool) -> None:
        # Names and paths come from the user: nothing in them may be taken for markup.
        stream = cast(IO[str], ErrorStream())
        self._console = Console(
            file=stream, quiet=quiet, markup=False, emoji=False, highlight=False
        )
        self._bars = Bars(
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bars.add_task("")

    def note(self, text: str) -> None:
        """Prints one line."""
        self._console.print(text, soft_wrap=True)

    def show_schema(self, dataset: Dataset) -> None:
        """Prints how each column is read, and which are not."""
        schema = dataset.schema
        for note in dataset.notes:
            self.note(note)
        self.note(f"format: {dataset.format}")
        least = "" if schema.positive_from is None else f", from {schema.positive_from:g} up"
        positives = f", where it is {quote_names(schema.positives)}" * bool(schema.positives)
        self.note(f"label: {quote(schema.label)}{least}{positives}")
        groups: dict[str, list[str]] = {f"{kind}s": [] for kind in Kind}
        for feature in schema.features:
            is_usual = feature.separators in ("", USUAL_SEPARATORS)
            parted = "" if is_usual else f", parted by {feature.separators!r}"
            groups.setdefault(f"{feature.kind}s{parted}", []).append(feature.name)
        for title, names in groups.items():
            if names:
                self.note(f"{title}: {quote_names(names, _SHOWN_FEATURES)}")
        unused = {name: schema.left_out.get(name, LeftOut.IGNORED) for name in dataset.unused}
        for reason in LeftOut:
            names = [name for name, why in unused.items() if why is reason]
            if names and reason is LeftOut.IGNORED:
                self.note(f"not in the model: {quote_names(names, _SHOWN_FEATURES)}")
            elif names:
                self.note(f"{reason}, so left out: {quote_names(names)} (--id keeps one)")

    @contextmanager
    def bar(self, description: str, total: int | None = None) -> Iterator[None]:
        """Shows a bar, which pulses if `total` is not known."""
        self._bars.remove_task(self._task)
        self._task = self._bars.add_task(description, total=total)
        if self._bars.disable:
            yield
            return
        with self._bars:
            yield

    def show_progress(self, progress: Progress) -> None:
        """Moves the bar on."""
        description = f"epoch {len(progress.epochs) + 1}"
        self._bars.update(self._task, completed=progress.samples, description=description)

    def end_epoch(self, epoch: Epoch) -> None:
        """Prints the epoch's scores, and starts the bar again."""
        text = f"epoch {epoch.number}: training log loss {epoch.train_logloss:.4f}"
        if epoch.valid is not None:
            text += f"; validation {describe_scores(epoch.valid.auc, epoch.valid.logloss)}"
        self.note(text)
        self._bars.reset(self._task, description=f"epoch {epoch.number + 1}")
