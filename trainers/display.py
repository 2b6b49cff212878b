"""Notes and progress, all on standard error, so that standard output holds only the result."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from .cells import quote_names
from .loop import Epoch
from .report import describe_scores
from .schema import Kind, Schema


class Display:
    """What the user sees while a run lasts. The bar appears only on a terminal."""

    def __init__(self, *, quiet: bool) -> None:
        # Names and paths come from the user: nothing in them may be taken for markup.
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False
        )
        self._progress = Progress(
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._progress.add_task("")

    def note(self, text: str) -> None:
        """Prints one line."""
        self._console.print(text, soft_wrap=True)

    def show_schema(self, schema: Schema) -> None:
        """Prints how each column is read."""
        self.note(f"label: {quote_names([schema.label])}")
        for kind in Kind:
            if names := [repr(item.name) for item in schema.features if item.kind is kind]:
                self.note(f"{kind}s: {', '.join(names)}")

    @contextmanager
    def bar(self, description: str, total: int | None = None) -> Iterator[None]:
        """Shows a bar, which pulses if `total` is not known."""
        self._progress.remove_task(self._task)
        self._task = self._progress.add_task(description, total=total)
        if self._progress.disable:
            yield
            return
        with self._progress:
            yield

    def advance(self, samples: int) -> None:
        """Moves the bar on."""
        self._progress.advance(self._task, samples)

    def end_epoch(self, epoch: Epoch) -> None:
        """Prints the epoch's scores, and starts the bar again."""
        text = f"epoch {epoch.number}: training log loss {epoch.train_logloss:.4f}"
        if epoch.valid is not None:
            text += f"; validation {describe_scores(epoch.valid.auc, epoch.valid.logloss)}"
        self.note(text)
        self._progress.reset(self._task, description=f"epoch {epoch.number + 1}")
