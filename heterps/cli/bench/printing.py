"""Prints a benchmark's results, as JSON or as tables."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table


def print_results(about: dict[str, Any], results: Sequence[Any], units: str, as_json: bool) -> None:
    """The table has a column for each result, so that it fits a narrow terminal."""
    rows = [dataclasses.asdict(result) for result in results]
    if as_json:
        print(json.dumps({**about, "results": rows}))
        return
    table = Table(show_header=False)
    for field in rows[0]:
        table.add_row(field.replace("_", " "), *(_cell(row[field]) for row in rows))
    _print(about, table, units)


def print_report(reports: Sequence[Any], listed: Sequence[str], units: str, as_json: bool) -> None:
    """Prints them as one. Each `listed` field is a table, with a row for each of its results."""
    about: dict[str, Any] = {}
    for report in reports:
        about |= dataclasses.asdict(report)
    if as_json:
        print(json.dumps(about))
        return
    tables, note = (
        [_listing(about.pop(name)) for name in listed if name in about],
        about.pop("note", None),
    )
    _print(about, *tables, f"{units} {note or ''}")


def _print(about: dict[str, Any], *parts: Table | str) -> None:
    console = Console(markup=False, highlight=False)
    console.print("; ".join(f"{name}: {_cell(value)}" for name, value in about.items()))
    for part in parts:
        console.print(part)


def _listing(rows: Sequence[dict[str, Any]]) -> Table:
    table = Table(*(field.removesuffix("_us").replace("_", " ") for field in rows[0]))
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    return table


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    if isinstance(value, dict):
        return "\n".join(f"{name} {_cell(item)}" for name, item in value.items()) or "-"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
