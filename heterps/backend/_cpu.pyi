from collections.abc import Callable

class Worker:
    def signal(self, descriptor: int) -> None: ...

class KernelLauncher:
    def __init__(
        self, launch: int, current: int, push: int, pop: int, context: int, block: int, /
    ) -> None: ...
    def launch(
        self, kernel: int, blocks: int, stream: int, early: bool, words: tuple[int, ...], /
    ) -> int: ...

def operation(
    name: str, dim: int, element: str, rule: str
) -> Callable[[int, tuple[int, ...], Worker | None], None]: ...
