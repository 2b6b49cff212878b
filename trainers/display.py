"""Notes and progress, all on standard error, so that standard output holds only the result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bars

from .cells import quote_names
from .progress import Epoch, Progress
from .report import describe_scores
from .schema import Kind, Schema


class Display:
    """What the user sees while a run lasts. The bar appears only on a terminal."""

    def __init__(self, *, quiet: bool) -> None:
        # Names and paths come from the user: nothing in them may be taken for markup.
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False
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

    def show_schema(self, schema: Schema, unused: Sequence[str]) -> None:
        """Prints how each column is read, and which are not."""
        self.note(f"label: {quote_names([schema.label])}")
        for kind in Kind:
            if names := [repr(item.name) for item in schema.features if item.kind is kind]:
                self.note(f"{kind}s: {', '.join(names)}")
        if unused:
            self.note(f"not in the model: {quote_names(list(unused))}")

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
