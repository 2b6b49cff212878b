"""Whether requests may share a batch: a proof that no row's outputs depend on other rows.

A softmax over the candidates does, and so does a filter of items by `isin`. A server that joined
two users' requests would give both wrong scores. So the rows are followed from step to step, and
whatever no rule here covers counts as mixing them.
"""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch

from heterps.program.graph import Step, references
from heterps.program.operators import FACTORIES, POINTWISE, allowed_operator, family
from heterps.program.runner import LOOK_UP

_RESHAPES = ("flatten", "reshape", "unflatten", "view")
_MOVES = ("movedim", "permute", "squeeze", "stack", "t", "transpose", "unsqueeze")
_COPIES = ("_to_copy", "alias", "clone", "contiguous", "expand", "repeat", "to")
# A sum over the rows' axis leaves a result without that axis, which shows by itself.
_PRODUCTS = (
    "addmm",
    "addmv",
    "baddbmm",
    "bilinear",
    "bmm",
    "cdist",
    "linear",
    "matmul",
    "mm",
    "mv",
)
_OF_EACH_ELEMENT = ("embedding", "layer_norm", "one_hot", "rms_norm")
_ALONG_DIM = """
    all amax amin aminmax any argmax argmin argsort cat chunk cosine_similarity count_nonzero cummax
    cummin cumprod cumsum diagonal flip glu kthvalue linalg_vector_norm log_softmax logcumsumexp
    logsumexp max mean median min nansum narrow norm prod repeat_interleave roll select softmax sort
    split split_with_sizes std std_mean sum topk unbind unfold var var_mean
""".split()  # noqa: SIM905
_DIM_NAMES = ("dim", "dims", "dim1", "dim2", "dimension")
_AT_INDEX = ("gather", "scatter", "scatter_add", "scatter_reduce")
_AT_LINES = ("index_add", "index_copy", "index_fill", "index_select")


class _State(enum.Enum):
    """A value has one of these, or none if it is the same in all requests.

    Or it has a number n, and one axis that holds n runs of all rows, one run after another. A
    ragged feature's keys count as its rows.
    """

    MIXED = enum.auto()
    ROW_NUMBERS = enum.auto()
    """`arange(rows)`, which may index the rows."""


def _is_whole(quotient: Any) -> bool:
    return bool(sympy.denom(sympy.cancel(quotient)) == 1)


class RowFlow:
    """Follows rows through steps whose sizes are SymPy's expressions."""

    def __init__(
        self,
        shapes: Mapping[int, Sequence[Any]],
        dtypes: Mapping[int, torch.dtype],
        rows: Any,
        bags: Collection[tuple[Any, int]],
        of_columns: Mapping[int, Any],
    ) -> None:
        """
        Args:
            shapes: Those of the values that are tensors.
            dtypes: Likewise.
            rows: The symbol that counts them.
            bags: Each ragged feature's symbol, with a value that is its checked lengths.
            of_columns: The values that heterps's outputs have made, bag by bag, each of a column.
        """
        self._shapes, self._rows, self._bags, self._of_columns = shapes, rows, bags, of_columns
        self._growing = {rows, *(keys for keys, _ in bags)}
        self._masks = {v for v, dtype in dtypes.items() if dtype in (torch.bool, torch.uint8)}
        self._states: dict[int, Any] = {}

    def keeps_apart(self, inputs: list[int], steps: list[Step], outputs: list[int]) -> bool:
        if not all(self._axis(v) == 0 and self._shapes[v][0] in self._growing for v in inputs):
            return False
        self._states = dict.fromkeys(inputs, 1)
        for step in steps:
            state = self._follow(step)
            for value in step.results:
                if value in self._of_columns:
                    state = 1 if self._of_column(self._of_columns[value]) == 1 else _State.MIXED
                if state is not None:
                    self._states[value] = _State.MIXED if self._axis(value) is None else state
            if step.writes and _State.MIXED in map(self._states.get, step.results):
                return False  # Other values may be views of the same memory.
        return all(self._states.get(v) == 1 and self._shapes[v][0] == self._rows for v in outputs)

    def _axis(self, value: int) -> int | None:
        """The one axis that grows, if that is in proportion to one symbol."""
        shape = self._shapes.get(value, ())
        found = [
            (at, s) for at, size in enumerate(shape) for s in size.free_symbols & self._growing
        ]
        if len(found) != 1:
            return None
        axis, symbol = found[0]
        return None if sympy.cancel(shape[axis] / symbol).has(symbol) else axis

    def _grows(self, argument: Any) -> bool:
        return any(size.free_symbols & self._growing for size in references(argument, "size"))

    def _of_column(self, column: Any) -> Any:
        """The state of one feature's bags, in a lookup's batch."""
        values = list(references(column, "value"))
        states = set(map(self._states.get, values))
        if len(states) > 1 or any(self._axis(value) != 0 for value in values):
            return _State.MIXED
        if len(values) > 1 and (self._shapes[values[0]][0], values[1]) not in self._bags:
            return _State.MIXED
        return _State.MIXED if states == {_State.ROW_NUMBERS} else states.pop()

    def _follow(self, step: Step) -> Any:
        """The state of its results, provided that each has one axis that grows."""
        name, arguments = family(step.operator), [*step.arguments, *step.options.values()]
        given = [value for value in references(arguments, "value") if value in self._states]
        if name.startswith("new_"):  # Those take only their argument's dtype.
            given = [value for value in given if value != arguments[0]["value"]]
        states = set(map(self._states.get, given))
        if not given and not self._grows(arguments):
            return None
        if _State.MIXED in states:
            return _State.MIXED
        if step.operator == LOOK_UP:
            columns = arguments[1]["mapping"].values() if type(arguments[1]) is dict else ()
            states = set(map(self._of_column, columns))
            return states.pop() if len(states) == 1 else _State.MIXED
        if step.operator == "arange.default" and arguments[0] == {"size": self._rows}:
            return _State.ROW_NUMBERS
        takes_shape = name in (*_RESHAPES, *FACTORIES, "expand", "repeat")
        if any(
            self._grows(each) and not (takes_shape and type(each) is list) for each in arguments
        ):
            return _State.MIXED
        if not given:  # All rows are filled alike.
            return _State.MIXED if name in _RESHAPES else 1
        if _State.ROW_NUMBERS in states:
            if name == "index" and self._takes_own_rows(step):
                return 1
            is_moved = name in ("to", "unsqueeze", "slice") and len(given) == 1
            return _State.ROW_NUMBERS if is_moved else _State.MIXED
        if len(states) > 1 or not step.results or self._axis(step.results[0]) is None:
            return _State.MIXED
        if name in _RESHAPES:
            return self._reshaped(given[0], step.results[0])
        sizes = {self._shapes[v][self._axis(v) or 0] for v in (*given, step.results[0])}
        return states.pop() if len(sizes) == 1 and self._is_by_row(step, given) else _State.MIXED

    def _reshaped(self, source: int, result: int) -> Any:
        """As many runs of rows come before a row's own as did before."""
        old, axis = self._shapes[source], self._axis(result) or 0
        runs = math.prod(old[: self._axis(source)]) * self._states[source]
        runs = sympy.cancel(sympy.sympify(runs) / math.prod(self._shapes[result][:axis]))
        fits = _is_whole(runs) and _is_whole(self._shapes[result][axis] / runs)
        return runs if fits else _State.MIXED

    def _takes_own_rows(self, step: Step) -> bool:
        """As in `x[torch.arange(len(x)), last]`."""
        source, indices = step.arguments[0]["value"], step.arguments[1]
        first, *others = (self._states.get(index["value"] if index else -1) for index in indices)
        is_rows = self._states.get(source) == 1 and self._shapes[source][0] == self._rows
        return is_rows and first is _State.ROW_NUMBERS and set(others) <= {None, 1}

    def _is_by_row(self, step: Step, given: list[int]) -> bool:
        """Whether the operator treats each place on the rows' axis by itself, and all alike."""
        name, operator = family(step.operator), allowed_operator(step.operator)
        assert operator is not None
        parameters = operator._schema.arguments  # noqa: SLF001
        named: dict[str, Any] = {each.name: each.default_value for each in parameters}
        named |= step.options
        named |= {each.name: value for each, value in zip(parameters, step.arguments, strict=False)}
        axis, axes = self._axis(given[0]) or 0, len(self._shapes[given[0]])
        is_first = step.arguments[0] == {"value": given[0]}
        is_only_first = is_first and not {*references(step.arguments[1:], "value")} & {*given}
        dims = [named[each] for each in _DIM_NAMES if each in named]
        dims = [dim for each in dims for dim in (each if type(each) is list else [each])]

        def is_beside(value: int) -> bool:
            count = len(self._shapes[value])
            return bool(dims) and all(
                type(d) is int and d % count != self._axis(value) for d in dims
            )

        if name in ("isin", "bucketize", "prelu"):
            return is_only_first
        if name in _ALONG_DIM:
            return step.operator in ("max.other", "min.other") or all(map(is_beside, given))
        if name in (
            *POINTWISE,
            *_MOVES,
            *_COPIES,
            *_PRODUCTS,
            *_OF_EACH_ELEMENT,
            *FACTORIES,
            "slice",
        ):
            return True  # A slice that keeps the axis's size is all of it.
        if name in _AT_INDEX:
            is_whole = len(given) == len(list(references(step.arguments, "value")))
            return (
                is_whole and all(self._axis(each) == axis for each in given) and is_beside(given[0])
            )
        if name in _AT_LINES:
            if named["index"]["value"] in given:
                return name == "index_select" and not is_first
            return is_first and all(map(is_beside, given))
        if name in ("index", "index_put"):
            return self._is_indexed_by_row(step, given, is_first)
        if name in ("pad", "constant_pad_nd"):
            return not any(named["pad"][2 * (axes - 1 - axis) :][:2])
        if name in ("scaled_dot_product_attention", "tril", "triu"):
            return all((self._axis(each) or 0) < len(self._shapes[each]) - 2 for each in given)
        if name == "einsum":
            return self._has_one_subscript(named["equation"], step.arguments[1])
        if name == "batch_norm":
            return is_only_first and axis == 0 and not named["training"]
        if name == "group_norm" or name.endswith(("1d", "2d")):
            return is_only_first and axis == 0 and axes >= (4 if name.endswith("2d") else 3)
        if name.endswith("_cell"):
            return all(self._axis(each) == 0 and len(self._shapes[each]) == 2 for each in given)
        return "batch_first" in named and is_first and axis == 1 - named["batch_first"]

    def _is_indexed_by_row(self, step: Step, given: list[int], is_first: bool) -> bool:
        indices = [(index or {}).get("value") for index in step.arguments[1]]
        if not is_first:
            return family(step.operator) == "index"
        axis = self._axis(given[0]) or 0
        if step.operator.startswith("index_put") and indices == given[1:] and len(indices) == 1:
            # The same number wherever a mask is set. Integers would be places on the rows' axis.
            mask, number = indices[0], step.arguments[2]["value"]
            return mask in self._masks and self._axis(mask) == axis and not self._shapes[number]
        is_plain = not {*indices} & {*given, *self._masks}
        return is_plain and indices[axis : axis + 1] in ([], [None])

    def _has_one_subscript(self, equation: str, operands: list[Any]) -> bool:
        found = set()
        for labels, operand in zip(equation.partition("->")[0].split(","), operands, strict=True):
            if (value := operand["value"]) in self._states:
                before, dots, after = labels.replace(" ", "").partition("...")
                count = len(self._shapes[value]) - len(before + after) if dots else 0
                found.add([*before, *range(-count, 0), *after][self._axis(value) or 0])
        return len(found) == 1
