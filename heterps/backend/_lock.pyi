from collections.abc import Callable

class Lock:
    """Reentrant, and first come first served. A call takes it through a Guard."""

    on_leave: Callable[[], None] | None
    """It is called before a writer's outermost Guard releases it."""

    def __init__(self, on_turn: Callable[[], None] | None = None) -> None:
        """`on_turn` is called whenever a writer has taken it that did not hold it already."""
    def try_acquire(self) -> bool:
        """As a writer, if that needs no wait. Neither this nor `release` calls a hook."""
    def release(self) -> None: ...
    def writer(self) -> int:
        """The thread that holds it, or 0."""
    def turns(self) -> int:
        """How many writers have had it."""
    def is_mine(self) -> bool:
        """Whether this thread is the writer."""

def is_waiting(thread: int, /) -> bool:
    """Whether the thread is waiting for any Lock."""

class Guard:
    """A `with` block that holds the locks, taken in order, and defers Python's signal handlers."""

    def __init__(
        self, locks: tuple[Lock, ...], *, shared: bool = False, brief: bool = False
    ) -> None:
        """A `brief` one saves time by not looking for handlers that were set since the last."""
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...

class Interruptible:
    """A `with` block within a Guard that Ctrl-C may end. Each object serves one block."""

    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
