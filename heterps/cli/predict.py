"""`heterps predict`: applies a trained click model to new files."""

import os
import sys
from typing import Annotated

import typer
from typer import Argument, Option

import heterps
from heterps.cli.log_options import Accepted, Columns, Decimal, Encoding, FormatName
from heterps.cli.options import (
    DeviceMemory,
    Disk,
    HostMemory,
    PathOrUrl,
    RankDevice,
    TrainedModel,
    budgets_of,
    path_or_url,
    require_one_process,
)
from heterps.signals import unwinding_on_signals


def predict(
    checkpoint: TrainedModel,
    files: Annotated[
        list[PathOrUrl],
        Argument(
            parser=path_or_url,
            metavar="FILE",
            help="Files, folders or patterns; labels may be absent.",
        ),
    ],
    *,
    out: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url, metavar="FILE", help="A .csv or .parquet file; else CSV is printed."
        ),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace --out even if it holds something else.")
    ] = False,
    format: FormatName = None,
    columns: Columns = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    accepted: Accepted = None,
    device: RankDevice = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    disk: Disk = None,
) -> None:
    """Write each row's probability of a click, in the order of the rows.

    Each column's share of ids that the model does not know goes to standard error.
    """
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers import predictions
    from heterps_trainers.predict import predict as apply_model
    from heterps_trainers.reading.formats import Options, column_name

    require_one_process("predict")
    options = Options.parse(format, columns, decimal, encoding)
    changed = {*map(column_name, accepted or ())}
    budgets = budgets_of(device_memory, host_memory, disk)
    if out is None or str(out) == "-":
        target = predictions.to_stream(sys.stdout.buffer)
    else:
        target = predictions.to_file(out, force=force)
    try:
        with (
            unwinding_on_signals(),
            heterps.Communicator(device=device) as communicator,
            target as write,
        ):
            notes = apply_model(checkpoint, files, options, write, communicator, budgets, changed)
    except BrokenPipeError:  # As after `| head`. Python would flush standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(141) from None
    for note in notes:
        typer.echo(note, err=True)
