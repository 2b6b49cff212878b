"""The `heterps` command."""

import sys
from functools import partial

import torch
import typer

import heterps
from heterps.cli import bench, checkpoint
from heterps.cli.doctor import doctor
from heterps.cli.erase import erase
from heterps.cli.predict import predict
from heterps.cli.serve import serve
from heterps.cli.train import train
from heterps.cli.usage import Command, Group

app = typer.Typer(
    cls=Group,
    help="Embedding tables for PyTorch recommenders, keyed by raw 64-bit ids.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_add = partial(app.command, cls=Command)
_add()(train)
_add()(predict)
_add()(erase)
_add()(serve)
_add()(checkpoint.inspect)
_add()(checkpoint.verify)
_add()(checkpoint.diff)
_add()(checkpoint.export)
_add("import")(checkpoint.import_)
_add()(doctor)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="heterps")
    except (ValueError, TypeError, OSError, heterps.Error, torch.OutOfMemoryError) as error:
        sys.exit(f"heterps: {error}")
