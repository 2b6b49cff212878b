"""`heterps erase`: takes ids out of a trained click model."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

import heterps
from heterps.cli.options import (
    AsJson,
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


def erase(
    checkpoint: TrainedModel,
    ids: Annotated[
        list[str], Argument(metavar="COL=ID", help="A column, and an id as the logs have it.")
    ],
    *,
    publish: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="DIR",
            help="Also replace all the versions that were published in DIR.",
        ),
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Succeed even if a row remains for a similar spelling.")
    ] = False,
    device: RankDevice = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    disk: Disk = None,
    as_json: AsJson = False,
) -> None:
    """Remove the rows of ids from a trained model, in both checkpoints of its folder."""
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers.erase import erase as erase_ids

    require_one_process("erase")
    pairs, budgets = [*map(_pair, ids)], budgets_of(device_memory, host_memory, disk)
    with unwinding_on_signals(), heterps.Communicator(device=device) as communicator:
        done = erase_ids(checkpoint, pairs, communicator, budgets, publish, exact)
    lines = (
        f"{entry.column}={entry.id}, key {entry.key}: {'erased' if entry.had_row else 'had no row'}"
        for entry in done
    )
    typer.echo(json.dumps({"ids": [*map(asdict, done)]}) if as_json else "\n".join(lines))


def _pair(text: str) -> tuple[str, str]:
    column, sign, id = text.partition("=")
    if not sign:
        raise ValueError(f"{text!r} has no column; give COL=ID, as in user=1234")
    return column, id
