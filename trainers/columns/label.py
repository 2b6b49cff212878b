"""Finds the label by its name or by the format. Having two values makes no column the label."""

from contextlib import closing

from ..reading.blocks import FileSequence
from ..reading.encode import keys_of, positive_keys
from ..reading.errors import DataError, quote, quote_names
from ..reading.formats import LABEL_NAMES, POSSIBLE_LABEL_NAMES, RATING_NAMES, Format
from ..reading.hints import Hints
from .sample import Sample

_PADDLES_LABEL_SLOT = "1"
# Work on MovieLens counts 4 of 5 stars as liking a film.
_LIKED_STARS = 4.0
_STARS = [str(half / 2) for half in range(1, 11)]
_MOST_LABELS = 1000


def find_label(format: Format, names: list[str], sample: Sample, hints: Hints) -> str:
    """Returns one of `names`, or raises and lists those that could be it."""
    is_described = hints.positive_from is not None or bool(hints.positives)
    doubtful = [name for name in (*RATING_NAMES, *POSSIBLE_LABEL_NAMES) if name in names]
    two_valued = [name for name in names if sample.is_two_valued(name, 0.5)]
    choices = [
        *(name for name in LABEL_NAMES if name in names),
        *(
            name
            for name in (*POSSIBLE_LABEL_NAMES, *RATING_NAMES)
            if name in names and not is_described and sample.is_two_valued(name, 0.9)
        ),
        *(name for name in names if format is Format.KEY_SLOT and name == _PADDLES_LABEL_SLOT),
        *(name for name in names[:1] if format is Format.MULTISLOT and sample.is_two_valued(name)),
    ]
    # Unless an option says how to read it, its first row that is not 0 or 1 is then refused.
    if len(doubtful) == 1 and (is_described or {*two_valued} <= {*doubtful}):
        choices += doubtful
    if choices:
        return choices[0]
    found = f"none of {quote_names(names)} looks like a label"
    if candidates := [*dict.fromkeys([*doubtful, *two_valued])]:
        found = (
            f"no column is named as a label, though {quote_names(candidates)} could be the label"
        )
    remedy = "name its column with --label"
    if doubtful and not is_described:
        remedy += ", and for ratings give --positive-from N too"
    raise DataError(sample.head.path, None, f"{found}; training needs one, so {remedy}")


def label_threshold(series: FileSequence, label: str, sample: Sample, hints: Hints) -> float | None:
    """Returns the least rating that is a click: the user's, or that of MovieLens's five stars."""
    is_movielens = series.first()[1].format is Format.MOVIELENS and label in RATING_NAMES
    if hints.positive_from is not None or hints.positives or not is_movielens:
        return hints.positive_from
    found = {*keys_of(_values_of(series, label, sample)).values()}
    stars = {*keys_of(_STARS).values()}
    return _LIKED_STARS if found <= stars and found != {1} else None


def check_positives(series: FileSequence, label: str, sample: Sample, hints: Hints) -> None:
    """Raises if a value of `--positive` is on no row of a log that the sample covers."""
    if not hints.positives or sample.is_partial:
        return
    values = _values_of(series, label, sample)
    found = {*keys_of(values).values()}
    for value in hints.positives:
        if found.isdisjoint(positive_keys((value,))) and len(values) < _MOST_LABELS:
            problem = (
                f"column {quote(label)} is {quote(value)} on no row; give --positive one of its "
                f"values, which are {quote_names(values)}"
            )
            raise DataError(sample.head.path, None, problem)


def _values_of(series: FileSequence, label: str, sample: Sample) -> list[str]:
    values: dict[str, int] = {}
    with closing(series.first_rows(sample.rows, (), {label})) as blocks:
        for cells in blocks:
            values |= cells.examples(label, _MOST_LABELS) if label in cells.columns else {}
    return [*values]
