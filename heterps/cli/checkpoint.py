"""`heterps inspect`, `verify`, `diff`, `export` and `import`."""

import json
from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Argument, Option

from heterps.backend.structs import MAX_DIM
from heterps.checkpoint.reader import Checkpoint
from heterps.checkpoint.tools import summary
from heterps.checkpoint.tools.chain import Chain, choose_tables, open_all
from heterps.checkpoint.tools.diff import compare, diff_text
from heterps.checkpoint.tools.formatting import counted, grid, parse_key
from heterps.checkpoint.tools.verify import problems_of
from heterps.cli.options import (
    AsJson,
    Checkpoints,
    PathOrUrl,
    RowDtypeName,
    path_or_url,
    row_dtype_of,
)

Tables = Annotated[
    list[str] | None, Option("--table", metavar="NAME", help="Only this table; may be repeated.")
]
Force = Annotated[bool, Option("--force", help="Replace what heterps has written at OUT.")]
_FOR_TEXT = ", or pass an id of a click log to --id"


def _print(lines: Iterable[str]) -> None:
    typer.echo("\n".join(lines))


def inspect(
    path: Annotated[
        PathOrUrl, Argument(parser=path_or_url, metavar="CKPT", help="A checkpoint or a delta.")
    ],
    *,
    key: Annotated[
        str | None, Option(metavar="K", help="Show this key's row: decimal, or hex after 0x.")
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="Show this id's row, as a click log has it.")
    ] = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint's tables and sizes, or the row of one key or id."""
    if key is not None and id is not None:
        raise ValueError("give either --key or --id, and not both")
    with open_all([path]) as (checkpoint,):
        names = choose_tables([checkpoint], tables or ())
        text = summary.key_text
        if id is not None:
            report = _look_up_id(path, checkpoint, names, id)
        elif key is not None:
            report = summary.look_up(checkpoint, names, parse_key("--key", key, _FOR_TEXT))
        else:
            report, text = summary.summarize(checkpoint.manifest, names), summary.summary_text
    _print([json.dumps(report)] if as_json else text(report))


def _look_up_id(
    path: PathOrUrl, checkpoint: Checkpoint, names: list[str], id: str
) -> summary.Report:
    """Returns the report of the id's first spelling that the checkpoint mentions, or of its own."""
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers.inspection import keys_to_inspect

    keys, notes = keys_to_inspect(path, names, id)
    reports = []
    for key in keys:
        reports.append(report := summary.look_up(checkpoint, names, key))
        if any(table["status"] not in ("absent", "unchanged") for table in report["tables"]):
            return report
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    return reports[0]


def verify(paths: Checkpoints, *, as_json: AsJson = False) -> None:
    """Check every file of a checkpoint and its deltas. The exit code is 1 if any is bad."""
    problems = problems_of(paths)
    verdict = counted(len(problems), "problem") if problems else "ok"
    report = {"ok": not problems, "problems": problems}
    _print([json.dumps(report)] if as_json else [*problems, verdict])
    raise typer.Exit(1 if problems else 0)


def diff(
    a: Annotated[
        PathOrUrl, Argument(parser=path_or_url, metavar="A", help="The checkpoint before.")
    ],
    b: Annotated[
        PathOrUrl,
        Argument(parser=path_or_url, metavar="B", help="The one after, or a delta to apply to A."),
    ],
    *,
    a_deltas: Annotated[
        list[PathOrUrl] | None,
        Option(
            "--a-delta",
            parser=path_or_url,
            metavar="DELTA",
            help="Apply this to A first; may be repeated.",
        ),
    ] = None,
    b_deltas: Annotated[
        list[PathOrUrl] | None,
        Option(
            "--b-delta",
            parser=path_or_url,
            metavar="DELTA",
            help="Apply this to B first; may be repeated.",
        ),
    ] = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Compare two checkpoints. The exit code is 0 if equal, 1 if not, and 2 for an error."""
    try:
        with open_all([a, *(a_deltas or ())]) as first, open_all([b, *(b_deltas or ())]) as second:
            report = compare(first, second, tables or ())
    except (ValueError, OSError) as error:
        typer.echo(f"heterps: {error}", err=True)
        raise typer.Exit(2) from None
    _print([json.dumps(report)] if as_json else diff_text(report))
    raise typer.Exit(0 if report["equal"] else 1)


def export(
    paths: Checkpoints,
    out: Annotated[
        PathOrUrl,
        Argument(
            parser=path_or_url,
            metavar="OUT",
            help="A folder, or for one table a file named *.parquet.",
        ),
    ],
    *,
    tables: Tables = None,
    serving: Annotated[
        bool, Option("--serving", help="Only keys and vectors; of Ctr rows, those that are served.")
    ] = False,
    delta: Annotated[
        bool, Option("--delta", help="With --serving, apply Ctr's delta threshold too.")
    ] = False,
    dtype: RowDtypeName = None,
    force: Force = False,
) -> None:
    """Write a checkpoint's tables as Parquet, a file for each."""
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps.checkpoint.tools.export import Exported, export

    with open_all(paths) as checkpoints:
        chain = Chain(checkpoints)
        done = export(
            chain,
            out,
            tables or (),
            serving=serving,
            delta=delta,
            force=force,
            dtype=row_dtype_of(dtype),
        )
    _print(grid([[name.replace("_", " ") for name in Exported._fields], *done]))


def import_(
    sources: Annotated[
        list[PathOrUrl],
        Argument(
            parser=path_or_url,
            metavar="SOURCE",
            help="Parquet, a weight matrix, or Paddle's text model.",
        ),
    ],
    out: Annotated[
        PathOrUrl, Argument(parser=path_or_url, metavar="OUT", help="The checkpoint's folder.")
    ],
    *,
    kind: Annotated[
        str | None, Option("--format", help="parquet, matrix or paddle; else told by content.")
    ] = None,
    name: Annotated[str | None, Option(help="The table's name.")] = None,
    padding_key: Annotated[str | None, Option(metavar="K", help="Leave this key out.")] = None,
    force: Force = False,
    key_column: Annotated[str | None, Option(metavar="COL", help="Parquet: the keys.")] = None,
    id_column: Annotated[
        str | None,
        Option(metavar="COL", help="Parquet: ids, which get the keys that `heterps train` gives."),
    ] = None,
    vector_column: Annotated[
        str | None, Option(metavar="COL", help="Parquet: the vectors, taken with no state.")
    ] = None,
    tensors: Annotated[
        list[str] | None,
        Option("--tensor", metavar="NAME", help="Matrix: a tensor to take; may be repeated."),
    ] = None,
    keys: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="FILE",
            help="Matrix: each row's key; else row i gets key i.",
        ),
    ] = None,
    optimizer: Annotated[
        str | None, Option(help="Paddle: adagrad, adam or shared_adam; else told by the lines.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Paddle: a setting of Ctr; may be repeated."),
    ] = None,
    merges: Annotated[
        list[str] | None,
        Option("--merge", metavar="NAME=SLOT,...", help="Paddle: one table for these slots."),
    ] = None,
    skipped_slots: Annotated[
        list[int] | None, Option("--skip-slot", metavar="SLOT", help="Paddle: leave a slot out.")
    ] = None,
    unset_dim: Annotated[
        int | None, Option(min=1, max=MAX_DIM, help="Paddle: the dim of rows that have -1.")
    ] = None,
) -> None:
    """Make a checkpoint from Parquet, a matrix or a Paddle model."""
    from heterps.checkpoint.tools.from_parquet import IdColumn
    from heterps.checkpoint.tools.sources import import_files
    from heterps_trainers.reading.arrow_cells import column_of
    from heterps_trainers.reading.encode import keys_of_column
    from heterps_trainers.reading.other_formats import refuse_versioned_tables

    refuse_versioned_tables(source if source.is_dir() else source.parent for source in sources)
    ids = id_column and IdColumn(id_column, lambda array: keys_of_column(column_of(array)))
    options = {
        "--key-column": key_column,
        "--id-column": ids,
        "--vector-column": vector_column,
        "--tensor": tensors,
        "--keys": keys,
        "--optimizer": optimizer,
        "--set": settings,
        "--merge": merges,
        "--skip-slot": skipped_slots,
        "--unset-dim": unset_dim,
    }
    padding = None if padding_key is None else parse_key("--padding-key", padding_key)
    notes: list[str] = []
    manifest = import_files(
        sources, out, notes.append, options, kind=kind, name=name, padding_key=padding, force=force
    )
    for note in dict.fromkeys(notes):
        typer.echo(f"note: {note}", err=True)
    _print(summary.tables_text(summary.summarize(manifest)))
