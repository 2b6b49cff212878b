"""Pictures of scaling and of its projection."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from heterps.bench import pictures
from heterps.bench.scaling.reports import SPARSE, WEAK, Check, Projected, Projection, Run, Scaling
from heterps.bench.scaling.traffic import ROUTINGS

Point = TypeVar("Point", Run, Projected)

_LINES = {None: "-", "bfloat16": "--", "int16": "-."}
_MODELS = {SPARSE: "sparse step"}


def _curves(axes: Any, points: Sequence[Point], value: Callable[[Point], float]) -> None:
    for variant in dict.fromkeys(point.variant for point in points):
        own = [point for point in points if point.variant == variant]
        axes.plot(
            [point.ranks for point in own],
            [value(point) for point in own],
            label=str(variant),
            color=f"C{ROUTINGS.index(variant.routing)}",
            linestyle=_LINES[variant.compression],
            marker="o",
            markersize=4,
        )
    nodes = {point.ranks: point.nodes for point in points}
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(nodes), [f"{ranks:,}\n({count})" for ranks, count in nodes.items()])
    axes.set_xlabel("ranks (nodes)")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _panels(figure: Any, count: int) -> list[Any]:
    rows = 1 if count <= 3 else 2
    columns = -(-count // rows)
    figure.set_size_inches(max(4.8 * columns, 8), 4 * rows + 0.6)
    return [figure.add_subplot(rows, columns, at + 1) for at in range(count)]


def _inter_mb(point: Run | Projected) -> float:
    return point.traffic.inter_bytes / 1e6 if point.traffic else 0.0


def _stages(axes: Any, runs: Sequence[Run]) -> None:
    names, left = [str(run.variant).replace(" ", "\n") for run in runs], [0.0] * len(runs)
    for shade, stage in enumerate(runs[0].stages_us):
        times = [run.stages_us[stage] / 1e3 for run in runs]
        axes.barh(names, times, left=left, label=stage, color=f"C{4 + shade}")
        left = [a + b for a, b in zip(left, times, strict=True)]
    axes.invert_yaxis()
    axes.set(title=f"{_title(runs[0])}, on {runs[0].ranks}", xlabel="milliseconds a step")
    axes.legend(fontsize="small")


def _title(run: Run) -> str:
    kind = "Weak" if run.mode == WEAK else "Strong"
    return f"{kind} scaling, {_MODELS.get(run.model, 'whole DLRM')}"


def _scaling(figure: Any, report: Scaling) -> None:
    parts = report.parts()
    *panels, moved, stages = _panels(figure, len(parts) + 2)
    for axes, runs in zip(panels, parts, strict=True):
        _curves(axes, runs, lambda run: run.samples_a_second / 1e6)
        axes.set(title=_title(runs[0]), ylabel="million samples a second", ylim=(0, None))
    _curves(moved, parts[0], _inter_mb)
    moved.set(title=f"Between nodes, {parts[0][0].mode} scaling", ylabel="MB a rank and step")
    _stages(stages, [run for run in parts[0] if run.ranks == parts[0][-1].ranks])
    figure.suptitle("\n".join([f"Measured: {report.workload} on {report.device}", *report.notes]))


def _checks(axes: Any, checks: Sequence[Check]) -> None:
    from matplotlib.ticker import LogFormatter

    points: dict[str, list[tuple[float, float]]] = {}
    for check in checks:
        for run in check.comparisons:
            label = f"{check.workload}, {run.variant.routing}, {check.device}"
            points.setdefault(label, []).append((run.measured_us / 1e3, run.projected_us / 1e3))
    for label, times in points.items():
        axes.scatter(*zip(*times, strict=True), label=label)
    measured = sorted(time for times in points.values() for time, _ in times)
    axes.plot(measured, measured, color="grey", linestyle=":")
    notes = " ".join(dict.fromkeys(note for check in checks for note in check.notes))
    axes.set(title="The model beside measured runs", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):  # Labels in powers of ten would run into each other.
        axis.set_major_formatter(LogFormatter())
        axis.set_minor_formatter(LogFormatter())
    axes.set_xlabel("\n".join(["measured, milliseconds", *textwrap.wrap(notes, 50)]))
    axes.set_ylabel("projected, milliseconds")
    axes.legend(fontsize="small")


def _projection(figure: Any, report: Projection) -> None:
    rate, step, moved, *last = _panels(figure, 4 if report.checks else 3)
    _curves(rate, report.jobs, lambda job: job.projected_samples_a_second / 1e6)
    rate.set(title="Projected throughput", ylabel="million samples a second", yscale="log")
    _curves(step, report.jobs, lambda job: job.projected_step_us / 1e3)
    step.set(title="Projected sparse step", ylabel="milliseconds", ylim=(0, None))
    _curves(moved, report.jobs, _inter_mb)
    moved.set(title="Between nodes, counted for the projection", ylabel="MB a rank and step")
    for axes in last:
        _checks(axes, report.checks)
    figure.suptitle(
        f"A projection, not a measurement: {report.workload}, with kernel times from "
        f"{report.kernels_measured_on}\nGiven: {report.given_links}"
        + "".join(f"\n{note}" for note in report.kernel_notes),
        fontsize="medium",
    )


def draw(report: Scaling | Projection, path: Path) -> None:
    figure = pictures.new_figure()
    if isinstance(report, Scaling):
        _scaling(figure, report)
    else:
        _projection(figure, report)
    pictures.save(figure, path)
