"""`heterps bench`."""

import typer

from heterps.cli.bench import programs, scaling, show, steps, tables

app = typer.Typer(help="Measure heterps on this machine.", no_args_is_help=True)
for command in (
    *(steps.step, steps.dlrm),
    *(tables.table, tables.retrieval, tables.footprint, tables.tiers),
    *(tables.checkpoint, tables.background_save),
    *(programs.serve, programs.train, programs.allreduce),
    *(scaling.scaling, scaling.routing, scaling.project, show.show),
):
    app.command()(command)
