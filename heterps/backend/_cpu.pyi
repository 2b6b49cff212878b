from collections.abc import Callable

def operation(
    name: str, dim: int, element: str, rule: str
) -> Callable[[int, tuple[int, ...]], None]: ...
