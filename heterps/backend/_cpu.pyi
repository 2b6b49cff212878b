from collections.abc import Callable

class Courier:
    def ring(self, descriptor: int) -> None: ...

def operation(
    name: str, dim: int, element: str, rule: str
) -> Callable[[int, tuple[int, ...], Courier | None], None]: ...
