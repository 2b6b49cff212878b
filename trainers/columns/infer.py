"""Guesses a schema from a log's first rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ..reading.blocks import FileSequence
from ..reading.errors import DataError, quote, quote_names
from ..reading.formats import CRITEO_COUNTS, CRITEO_IDS, Format, column_name, is_criteo
from ..reading.hints import Hints
from ..reading.partitions import partition_values
from ..reading.schema import USUAL_SEPARATORS, Feature, Kind, LeftOut, Schema, features_of
from .forms import with_forms
from .label import check_positives, find_label, label_threshold
from .leaks import refuse_leaks
from .lists import count_numbers, find_separators
from .sample import Sample
from .times import holds_times

# Fewer whole numbers than these may be a quantity's, by chance.
_FEWEST_IDS = 100
_KINDS_OF_TYPES = {
    "token": Kind.ID,
    "token_seq": Kind.LIST,
    "float": Kind.NUMBER,
    "float_seq": Kind.NUMBER,
}


@dataclass(frozen=True)
class _AllBut:
    names: Collection[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


def infer_schema(series: FileSequence, hints: Hints, given_columns: tuple[str, ...] = ()) -> Schema:
    """Returns the same schema for the same rows, whatever their format and order of columns.

    If the hints have a schema, nothing is guessed.
    """
    file, reader = series.first()
    if declared := hints.schema:
        # Version 1 takes the meaning of binary cells from the format that it names.
        format = reader.format if declared.version > 1 else declared.format
        given_columns = given_columns or declared.given_columns
        return with_forms(
            replace(declared, format=format, given_columns=given_columns), series, hints.accepted
        )
    for name, flag in hints.flags.items():
        if reader.names is not None and name not in reader.names:
            problem = (
                f"there is no column {quote(name)}; the file has {quote_names(reader.names)}. "
                f"Pass one of them to {flag}"
            )
            raise DataError(file.path, None, problem)
    ignored = set(map(column_name, hints.ignored))
    names = [name for name in reader.names or () if name not in ignored]
    sample = Sample.read(series, names, names or _AllBut(ignored))
    # A slot that the user names may be too rare to be among the first rows.
    names = names or [name for name in {**sample.columns, **hints.flags} if name not in ignored]

    unnamed = [name for name in names if name not in hints.flags]
    label = column_name(hints.label or "") or find_label(reader.format, unnamed, sample, hints)
    check_positives(series, label, sample, hints)
    guess = _Guess(sample, {*names}, hints.flags, reader.types)
    features, left_out = guess.features([name for name in names if name != label])
    if reader.format is Format.MULTISLOT:
        folders = partition_values(file.path)
        given_columns = tuple(name for name in reader.names or () if name not in folders)
    try:
        schema = Schema.of(
            label,
            features,
            positive_from=label_threshold(series, label, sample, hints),
            positives=tuple(hints.positives),
            format=reader.format,
            given_columns=given_columns,
            left_out=left_out | dict.fromkeys(sorted(ignored), LeftOut.IGNORED),
        )
    except ValueError as error:
        raise DataError(file.path, None, str(error)) from None
    refuse_leaks(series, sample, schema, hints.flags)
    return with_forms(schema, series, hints.accepted, sample.head)


@dataclass(frozen=True)
class _Guess:
    """The kind of each column.

    Attributes:
        names: All columns, by which a public log is known.
        flags: The option that names a column, which overrules all else.
        types: Those that the header gives.
    """

    sample: Sample
    names: set[str]
    flags: dict[str, str]
    types: dict[str, str]

    def features(self, columns: list[str]) -> tuple[list[Feature], dict[str, LeftOut]]:
        """Returns those of the columns, and why any column has none."""
        times = [name for name in columns if self._is_time(name)]
        features = [each for name in columns if name not in times for each in self._of(name)]
        unique = [feature.column for feature in features if self._is_row_id(feature)]
        # With nothing else to learn from, it is the user's choice.
        if len(unique) == len(features):
            unique = []
        left_out = dict.fromkeys(times, LeftOut.TIME) | dict.fromkeys(unique, LeftOut.UNIQUE)
        return [feature for feature in features if feature.column not in unique], left_out

    @property
    def _is_avazu(self) -> bool:
        return self.names >= {"hour", "banner_pos", "site_id", "app_id", "device_ip"}

    def _is_criteos(self, name: str) -> bool:
        return is_criteo(self.names) and name in (*CRITEO_COUNTS, *CRITEO_IDS)

    def _is_time(self, name: str) -> bool:
        column = self.sample.columns[name]
        is_known = name in self.flags or self._is_criteos(name) or column.is_weighted
        return not is_known and holds_times(name, column)

    def _is_row_id(self, feature: Feature) -> bool:
        name = feature.column
        if feature.kind is not Kind.ID or name in self.flags or self._is_criteos(name):
            return False
        return (self._is_avazu and name == "id") or self.sample.is_unique(name)

    def _of(self, name: str) -> list[Feature]:
        column, flag = self.sample.columns[name], self.flags.get(name)
        counts, width = column.counts, max(column.counts["width"], 1)
        if column.is_weighted or (not counts["values"] and self.sample.is_weighted):
            return features_of(name, Kind.WEIGHTED, as_written=flag == "--id", width=width)
        if flag == "--id":
            return features_of(name, Kind.ID, as_written=True)
        if flag is None and self._is_criteos(name) and name in CRITEO_COUNTS:
            return features_of(name, Kind.COUNT)
        if (
            flag is None
            and self._is_avazu
            and name == "hour"
            and counts["numbers"] > counts["zeros"]
        ):
            return features_of(name, Kind.HOUR)

        kind = {"--number": Kind.NUMBER, "--list": Kind.LIST}.get(flag or "")
        kind = kind or _KINDS_OF_TYPES.get(self.types.get(name, ""))
        if kind is Kind.ID:
            return features_of(name, kind)
        is_sequence = self.types.get(name, "").endswith("_seq")
        separators = " " if is_sequence else find_separators(name, self.sample, kind is Kind.LIST)
        if separators and kind is not Kind.LIST:
            longest, is_vector = count_numbers(column, separators)
            if is_vector or kind is Kind.NUMBER:
                return features_of(name, Kind.NUMBER, separators, width=longest)
        if kind is Kind.NUMBER or (kind is None and not separators and self._is_quantity(name)):
            return features_of(name, Kind.NUMBER, width=width)
        if kind is Kind.LIST or separators or width > 1:
            return features_of(name, Kind.LIST, separators or USUAL_SEPARATORS)
        # A column with no list among its first rows may have one later, unless its ids hold bars.
        holds_bars = any(map(counts.get, USUAL_SEPARATORS))
        return features_of(name, Kind.ID, "" if holds_bars else USUAL_SEPARATORS)

    def _is_quantity(self, name: str) -> bool:
        """Whole numbers are ids, however they are written: only a fraction marks a quantity."""
        counts, first = self.sample.columns[name].counts, self.sample.columns[name].first_file
        # Half is enough, so that a slip among numbers is reported instead of turning all into ids.
        numbers = counts["numbers"] + counts["formatted"]
        if not (counts["fractions"] or counts["formatted"]) or 2 * numbers <= counts["values"]:
            return False
        if name in partition_values(self.sample.head.path):
            return True
        is_whole_at_first = first and first["values"] >= _FEWEST_IDS and not first["fractions"]
        if first and is_whole_at_first and 2 * counts["fractions"] > numbers - first["numbers"] > 0:
            problem = (
                f"column {quote(name)} has fractions from this file on, and only whole numbers, "
                f"which are ids, in {self.sample.head.path}; pass it to --number if it is a "
                "quantity, or else write its ids as that file does"
            )
            raise DataError(self.sample.second_file or self.sample.head.path, None, problem)
        return True
