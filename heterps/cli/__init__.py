"""The `heterps` command."""

import sys

import torch
import typer

import heterps
from heterps.cli import bench, checkpoint
from heterps.cli.doctor import doctor
from heterps.cli.erase import erase
from heterps.cli.predict import predict
from heterps.cli.serve import serve
from heterps.cli.train import train

app = typer.Typer(
    help="Embedding tables for PyTorch recommenders, keyed by raw 64-bit ids.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(predict)
app.command()(erase)
app.command()(serve)
app.command()(checkpoint.inspect)
app.command()(checkpoint.verify)
app.command()(checkpoint.diff)
app.command()(checkpoint.export)
app.command("import")(checkpoint.import_)
app.command()(doctor)
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app(prog_name="heterps")
    except (ValueError, TypeError, OSError, heterps.Error, torch.OutOfMemoryError) as error:
        sys.exit(f"heterps: {error}")
