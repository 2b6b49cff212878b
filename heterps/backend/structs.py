"""The structures and constants of csrc/common and csrc/cuda, read from their sources.

They are declared there alone. Python names each field that it passes, and a wrong name raises.
"""

import functools
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

try:
    from heterps.backend._cpu import Layout
except ModuleNotFoundError as error:
    raise ImportError(
        "heterps was imported from a source tree in which it has not been built; "
        "run `pip install -e .` there, or start Python in another folder"
    ) from error

_PACKAGE = Path(__file__).resolve().parents[1]
# An installed package holds the sources; in a checkout they lie beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_FILES = [*SOURCES.glob("common/*.h"), *SOURCES.glob("cuda/*.cu*")]
_CODE = re.sub("//.*", "", "\n".join(path.read_text(encoding="utf-8") for path in _FILES))
_ENUMS = re.findall(r"^enum (\w+)(?: : (\w+))? {([^}]*)}", _CODE, re.M)
_SIZES = {"i32": 4, "u32": 4, "float": 4, "i64": 8, "u64": 8, "double": 8}
_SIZES |= {name: _SIZES[base or "i32"] for name, base, _ in _ENUMS}


def _definitions() -> dict[str, set[str]]:
    found = defaultdict(set)
    for statement in re.findall(r"constexpr \w+ (k[^;(]*(?:\([^;{]*)?);", _CODE):
        for name, value in re.findall(r"(k\w+) = ([^,]+)", statement):
            found[name].add(value)
    for _, _, members in _ENUMS:
        for number, name in enumerate(re.findall(r"\w+", members)):
            found[name].add(str(number))
    return found


_DEFINITIONS = _definitions()


def constant(name: str) -> int:
    """An integer `constexpr` or an enumerator, which must have one value in all of the sources."""
    (expression,) = _DEFINITIONS[name]
    expression = re.sub(r"\bk\w+", lambda other: f"({constant(other[0])})", expression)
    return int(eval(expression.replace("/", "//"), {"__builtins__": {}}))


class Field(NamedTuple):
    name: str
    offset: int
    item_size: int
    length: int
    """Of an array, or else 0."""
    is_float: bool
    nested: Layout | None


def _lay_out(declarations: Iterable[str], alignment: int = 1) -> tuple[list[Field], int]:
    """The fields as a compiler places them, and the size of them all."""
    fields, end = [], 0
    for declaration in declarations:
        plain = re.sub(r"\b(const|volatile|__grid_constant__)\b|<.*>", "", declaration)
        kind, rest = re.findall(r"(\w+)(.*)", plain, re.S)[0]
        for star, name, bound in re.findall(r"(\*?)\s*(\w+)(?:\[(\w+)\])?", rest):
            nested = None if star or kind in _SIZES else layout(kind)
            size = 8 if star else nested.size if nested else _SIZES[kind]
            length = int(bound or 0) if not bound.startswith("k") else constant(bound)
            unit = 4 if size % 8 else 8
            alignment, end = max(alignment, unit), end + -end % unit
            is_float = not star and kind == "float"
            fields.append(Field(sys.intern(name), end, size, length, is_float, nested))
            end += size * (length or 1)
    return fields, end + -end % alignment


def fields_of(name: str) -> tuple[list[Field], int]:
    """A base class counts as a first field, with its name in lower case and without "Op"."""
    pattern = (
        rf"^struct (?:alignas\((\d+)\) )?{name}(?: : (\w+))? {{\n(.*?)^(?:}};|  HPS_FN|  temp)"
    )
    ((alignment, base, body),) = re.findall(pattern, _CODE, re.M | re.S)
    members = [line for line in body.split(";")[:-1] if "static" not in line]
    inherited = [f"{base} {base.removesuffix('Op').lower()}"] if base else []
    return _lay_out([*inherited, *members], int(alignment or 1))


@functools.cache
def layout(name: str) -> Layout:
    fields, size = fields_of(name)
    return Layout(name, size, list(fields))


def parameters(kernel: str, declarations: str | None = None) -> Layout:
    """A kernel's parameters as one structure. By default, they are those of the CUDA source."""
    if declarations is None:
        (declarations,) = re.findall(rf"^HPS_KERNEL\S* {kernel}\((.*?)\) {{", _CODE, re.M | re.S)
    fields, size = _lay_out(declarations.split(","))
    return Layout(kernel, size, list(fields))


def pack_words(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}q", *words)


PADDING, FOREIGN, MISSING = map(constant, ("kPadding", "kForeign", "kMissing"))
BAD_LENGTHS, NO_ROOM, OVERFLOW = map(constant, ("kBadLengths", "kNoRoom", "kOverflow"))
NOTHING_TO_DRAW, LATE, OUT_OF_STEP = map(constant, ("kNothingToDraw", "kLate", "kOutOfStep"))
SUM, MEAN, CVM = map(constant, ("kSum", "kMean", "kCvm"))
POOLINGS = {"sum": SUM, "mean": MEAN, "cvm": CVM}
MAX_DIM, UNSOUND = constant("kMaxDim"), constant("kUnsound")

# The enumerators of Column in snake case. Those before `usage` move between tiers.
COLUMNS = tuple(
    re.sub(r"\B([A-Z])", r"_\1", member).lower()
    for name, _, members in _ENUMS
    if name == "Column"
    for member in re.findall(r"\bk(\w+)", members)[:-1]
)
MOVING_COLUMNS = COLUMNS[: constant("kUsage")]
SAVED_COLUMNS = COLUMNS[: constant("kMarks")]

# Positions, bags and rows are 32-bit numbers, and the set that finds duplicates has 2 slots a key.
MAX_KEYS = 2**30 - 2**13
MAX_ROWS = 2**31 - 1
_OPERATION_SHIFT, _RANK_SHIFT = constant("kFaultOperationShift"), constant("kFaultRankShift")


class FaultWord(NamedTuple):
    code: int
    rank: int | None
    """The peer at fault."""
    operation: int

    @staticmethod
    def unpack(word: int) -> "FaultWord":
        operation, rest = divmod(word, 1 << _OPERATION_SHIFT)
        rank, code = divmod(rest, 1 << _RANK_SHIFT)
        return FaultWord(code, rank - 1 if rank else None, operation)
