"""`heterps bench show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from heterps.bench.scaling import reports
from heterps.bench.step import plot as step_plot
from heterps.bench.step import report as step_report
from heterps.cli.bench.outputs import Outputs, PlotOption
from heterps.cli.bench.steps import print_steps
from heterps.cli.options import local_path


def show(
    file: Annotated[
        Path,
        Argument(
            parser=local_path, metavar="FILE", help="The JSON of step, scaling, routing or project."
        ),
    ],
    picture: PlotOption = None,
) -> None:
    """Print the tables of a saved report, and draw its plot."""
    outputs = Outputs(False, None, picture).checked()
    if step_report.is_report(file):
        print_steps(steps := step_report.load(file))
        if picture is not None:
            step_plot.draw(steps, picture)
        return
    report = reports.load(file)
    if picture is not None and isinstance(report, reports.Routing):
        raise ValueError(f"{file} is from routing, which has no curve to draw; leave out --plot")
    outputs.give(report)
