"""Reads libsvm, libfm, libffm and Paddle's three formats, whose lines are tokens between spaces."""

import re
from collections import Counter
from collections.abc import Container, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from . import _reader
from .cells import Block, Cells, Column
from .errors import DataError, quote
from .files import File
from .formats import Format, Options
from .text import RecordFormat, TextBlock, read_rows

# Each format's tokenizer, and what a token looks like.
TOKEN_FORMATS = {
    Format.LIBSVM: (_reader.Tokens.LIBSVM, "id:number"),
    Format.LIBFM: (_reader.Tokens.LIBSVM, "id:number"),
    Format.LIBFFM: (_reader.Tokens.LIBFFM, "field:id:number"),
    Format.SLOT_VALUE: (_reader.Tokens.SLOT_VALUE, "slot:value"),
    Format.KEY_SLOT: (_reader.Tokens.KEY_SLOT, "key:slot"),
    Format.MULTISLOT: (_reader.Tokens.MULTISLOT, ""),
}
_PAIR_FORMATS = (Format.LIBSVM, Format.LIBFM, Format.SLOT_VALUE, Format.KEY_SLOT)
_PROBLEMS = {
    "bad token": "found {text}, where {format} has {token}",
    "many slots": f"slot {{text}} is one more than the {_reader.MOST_SLOTS:,} that a file may have",
    "bad count": "found {text}, where MultiSlot has the count of a slot's values",
    "few slots": "the line ends before slot {text} does",
    "more slots": "found {text} after the last of {slots} slots",
}
_NUMBER = re.compile(r"[+-]?([0-9]++\.?[0-9]*+|\.[0-9]++)([eE][+-]?[0-9]+)?")
_PAIR = re.compile(r"[^:,;]+:[^:;]*")
_TRIPLE = re.compile(r"[^:,;]+:[^:,;]+:[^:;]+")


def recognise(head: dict[int, str], options: Options) -> Format | None:
    """Returns the format that most of the first lines have, so that a bad one is reported."""
    lines = _tokens_of(head)
    shapes = Counter(_shape(tokens) for tokens in lines if not _is_bare_label(tokens))
    shape, count = shapes.most_common(1)[0] if shapes else (None, 0)
    if 2 * count <= shapes.total():
        return None
    if shape is not Format.SLOT_VALUE:
        return shape
    if options.earlier_format in _PAIR_FORMATS:
        return options.earlier_format
    # Slots repeat from line to line, and keys far less.
    pairs = [token.partition(":") for tokens in lines for token in tokens]
    lefts, rights = ({pair[side] for pair in pairs} for side in (0, 2))
    are_keys = all(left.lstrip("-").isdigit() for left in lefts)
    are_slots = all(right.isalnum() or right.isidentifier() for right in rights)
    is_first_fixed = len({tokens[0].partition(":")[0] for tokens in lines}) == 1
    # With few lines the counts may be close, but keys have many digits.
    longest = [max(map(len, side)) for side in (lefts, rights)]
    is_key_slot = longest[0] > longest[1] + 3 or (len(lefts) > len(rights) and not is_first_fixed)
    return Format.KEY_SLOT if are_keys and are_slots and is_key_slot else Format.SLOT_VALUE


def _tokens_of(head: dict[int, str]) -> list[list[str]]:
    return [tokens for line in head.values() if (tokens := line.partition("#")[0].split())]


def _is_bare_label(tokens: list[str]) -> bool:
    return len(tokens) == 1 and _NUMBER.fullmatch(tokens[0]) is not None


def _shape(tokens: list[str]) -> Format | None:
    has_label = ":" not in tokens[0]
    rest = [token for token in tokens[has_label:] if not token.startswith("qid:")]
    if has_label and not _NUMBER.fullmatch(tokens[0]) and not tokens[0].isalpha():
        return None
    if rest and all(map(_TRIPLE.fullmatch, rest)):
        return Format.LIBFFM
    if len(tokens) > has_label and all(map(_PAIR.fullmatch, rest)):
        return Format.LIBSVM if has_label else Format.SLOT_VALUE
    return Format.MULTISLOT if _count_slots(tokens) > 1 else None


def _count_slots(tokens: list[str]) -> int:
    """Returns 0 unless the tokens are counts, each with that many numbers after it."""
    place = slots = 0
    while place < len(tokens) and re.fullmatch(r"[0-9]{1,7}", tokens[place]):
        place, slots = place + 1 + int(tokens[place]), slots + 1
    return slots if place == len(tokens) and all(map(_NUMBER.fullmatch, tokens)) else 0


def weighted_ids(cells: Cells, name: str) -> Column:
    """Returns the ids and weights of a column whose text is like a line of libsvm with no label."""
    column = cells.columns[name]
    starts = np.arange(len(cells) + 1) if column.bounds is None else column.bounds

    def error(token: bytes | str, item: int) -> DataError:
        problem = (
            f"column {quote(name)} holds {quote(token)}, and its ids have weights; write each as "
            "id:number, with spaces between them"
        )
        return cells.error(int(starts.searchsorted(item, "right")) - 1, problem)

    if column.text is None:  # Numbers alone may be the ids, or a dense row of the weights.
        for number, row in cells.examples(name, 1).items():
            raise error(number, starts[row])
        return column
    try:
        found = _reader.tokenize(column.text, column.items, _reader.Tokens.LIBSVM, ())
    except _reader.Fault as fault:
        raise error(*fault.args[1:3]) from None
    slots, spans, weights = dict(zip(*found[:2], strict=True)), *found[2:]
    # A first token without a colon has passed for a label. That of a blank cell is empty.
    if (labels := slots.get("label")) is not None:
        for place in labels[0] + np.diff(spans[labels[0] : labels[-1]]).nonzero()[0][:1]:
            token = column.text[slice(*spans[place])].tobytes()
            raise error(token, labels.searchsorted(place, "right") - 1)
    bounds = slots["features"][starts] if "features" in slots else np.zeros_like(starts, np.int32)
    return Column(spans, column.text, bounds, weights, decimal=".")


class TokenReader:
    """A `Reader` of one of `TOKEN_FORMATS`."""

    def __init__(self, file: File, format: Format, head: dict[int, str], options: Options) -> None:
        self._file, self._options = file, options
        self.format = format
        self.names: tuple[str, ...] | None = None
        self.notes: list[str] = []
        self.types: dict[str, str] = {}
        if format is Format.MULTISLOT:
            counts = Counter(filter(None, map(_count_slots, _tokens_of(head))))
            slots = counts.most_common(1)[0][0] if counts else 1
            self.names = options.names_for(slots) or tuple(f"slot{n}" for n in range(1, slots + 1))
            if len(self.names) > _reader.MOST_SLOTS:
                problem = f"a file may have at most {_reader.MOST_SLOTS:,} slots"
                raise DataError(file.path, None, problem)

    def blocks(self, wanted: Container[str] | None) -> Generator[Block]:
        rows = read_rows(self._file, self._options, RecordFormat(has_comments=True), self.notes)
        with closing(rows):
            for records in rows:
                yield _Block(self._file.path, records, self.format, self.names or ())


@dataclass(frozen=True)
class _Block(TextBlock):
    format: Format
    names: tuple[str, ...]

    def parse(self, rows: slice) -> Cells:
        records, (tokenizer, token) = self.records[rows], TOKEN_FORMATS[self.format]
        try:
            found = _reader.tokenize(records.data, records.spans, tokenizer, self.names)
        except _reader.Fault as fault:
            name, text, row, _ = fault.args
            words = {"format": self.format, "token": token, "slots": len(self.names)}
            problem = _PROBLEMS[name].format(text=quote(text), **words)
            remedy = "correct the line, or give another --format" + " or --columns" * (not token)
            raise DataError(self.path, int(records.lines[row]), f"{problem}; {remedy}") from None
        names, bounds, spans, weights = found
        has_weights = token.endswith(":number")
        column = Column(
            spans,
            records.data,
            weights=weights if has_weights else None,
            decimal=".",
            zero_is_empty=self.format is Format.MULTISLOT,
        )
        columns = {
            name: column._replace(bounds=starts) for name, starts in zip(names, bounds, strict=True)
        }
        return Cells(self.path, records.lines, columns)
