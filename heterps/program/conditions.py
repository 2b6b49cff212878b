"""Notes what a forward assumes of its sizes, and tells that from what torch asks for itself."""

import contextlib
import enum
import itertools
from collections.abc import Iterator
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max


class Asker(enum.Enum):
    """Whose code is running."""

    MODEL = enum.auto()
    """Its answers choose the steps, so all must hold. That goes for sizes of 0 and 1 too, which
    torch takes for impossible, and never guards against."""
    SHAPE = enum.auto()
    """torch's, where its answers choose the steps or a result's shape. Its guards must hold."""
    KERNEL = enum.auto()
    """torch's elsewhere. An equality tells which sizes go together. Anything else only chooses
    strides, or is checked again by the real call."""


class NotingShapeEnv(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self._asker, self._conditions = Asker.MODEL, list[Any]()

    @contextlib.contextmanager
    def asked_by(self, asker: Asker) -> Iterator[None]:
        before, self._asker = self._asker, asker
        try:
            yield
        finally:
            self._asker = before

    def evaluate_sym_node(self, sym_node: Any, *arguments: Any, **named: Any) -> Any:
        question, count = sym_node.expr, len(self.guards)
        answer = super().evaluate_sym_node(sym_node, *arguments, **named)
        if self._asker is Asker.MODEL:
            is_test = isinstance(question, sympy.logic.boolalg.Boolean) and not question.is_Symbol
            holds = (question if answer else ~question) if is_test else sympy.Eq(question, answer)
            self._conditions.append(holds)
        elif self._asker is Asker.SHAPE:
            self._conditions += [guard.expr for guard in self.guards[count:]]
        return answer

    def conditions(self) -> list[Any]:
        asserted = itertools.chain.from_iterable(self.deferred_runtime_asserts.values())
        equalities = [guard.expr for guard in self.guards if _is_equality(guard.expr)]
        return [*self._conditions, *equalities, *(each.expr for each in asserted)]


def _is_equality(guard: Any) -> bool:
    """Strides count a size of 0 as 1, so `max(1, n) == n` is none."""
    at_least_one = {each: each.args[1] for each in guard.atoms(Max) if each.args[:-1] == (1,)}
    return bool(guard.xreplace(at_least_one).is_Equality)
