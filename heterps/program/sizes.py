"""Formulas in the sizes of a program's inputs, as JSON.

A formula is a number, a symbol's name, or a list of a function's name and its arguments.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Formula = Any
Sizes = Mapping[str, Any]
"""The value of each symbol."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,  # A power of integers could take any time.
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
}
_SYMPY_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "FloatPow Pow",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "and": "And",
    "or": "Or",
    "not": "Not",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "float": "ToFloat",
    "trunc": "TruncToInt",
    "floor": "FloorToInt floor",
    "ceil": "CeilToInt ceiling",
    "sqrt": "OpaqueUnaryFn_sqrt",
}
_NAMES = {kind: name for name, kinds in _SYMPY_CLASSES.items() for kind in kinds.split()}


def from_sympy(expression: Any, names: Mapping[Any, str]) -> Formula:
    """`names` has those of the symbols. Raises ValueError for what no formula can say."""
    kind, arguments = type(expression).__name__, expression.args
    if expression in names:
        return names[expression]
    if kind in ("BooleanTrue", "BooleanFalse"):
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if kind in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
        kind, arguments = "Mul", arguments[:1] * int(arguments[1])
    if kind == "Piecewise":
        chosen: Formula = 0
        for pair in reversed(arguments):
            value, holds = (from_sympy(part, names) for part in pair.args)
            chosen = ["+", ["*", holds, value], ["*", ["not", holds], chosen]]
        return chosen
    if kind not in _NAMES:
        raise ValueError(f"it computes {expression} from sizes, which a program cannot hold")
    return [_NAMES[kind], *(from_sympy(argument, names) for argument in arguments)]


def symbols_of(formula: Formula) -> set[str]:
    """Raises ValueError unless it is a formula."""
    match formula:
        case int() | float():
            return set()
        case str():
            return {formula}
        case [str(name), *arguments] if name in _FUNCTIONS:
            return set().union(*map(symbols_of, arguments))
    raise ValueError(f"{formula!r:.60} is no formula")


def evaluate(formula: Formula, sizes: Sizes) -> Any:
    if type(formula) is list:
        return _FUNCTIONS[formula[0]](*[evaluate(argument, sizes) for argument in formula[1:]])
    return sizes[formula] if type(formula) is str else formula


def shown(formula: Formula) -> str:
    if type(formula) is not list:
        return str(formula)
    name, arguments = formula[0], list(map(shown, formula[1:]))
    if name.isalpha() and name not in ("and", "or"):
        return f"{name}({', '.join(arguments)})"
    return f"({f' {name} '.join(arguments)})"
