"""Reports as text. Each table fits 100 columns."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from heterps.bench.scaling.reports import (
    SPARSE,
    WEAK,
    Check,
    Comparison,
    Projected,
    Projection,
    Report,
    Routing,
    Run,
    Scaling,
)
from heterps.bench.scaling.traffic import Traffic

Part = Table | str
Row = dict[str, str]


def _figure(value: float | None, unit: float = 1.0) -> str:
    if value is None:
        return "-"
    value /= unit
    return f"{value:,.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f}"


def _table(title: str, rows: Sequence[Row]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)
    names = list(dict.fromkeys(name for row in rows for name in row))
    for name in names:
        table.add_column(name.replace(" ", "\n"), justify="left" if name == "routing" else "right")
    for row in rows:
        table.add_row(*(row.get(name, "-") for name in names))
    return table


def _job(run: Run | Projected | Comparison) -> Row:
    return {"ranks": f"{run.ranks:,}", "nodes": str(run.nodes), "routing": str(run.variant)}


def _moved(traffic: Traffic) -> Row:
    return {
        "inner MB": _figure(traffic.inner_bytes, 1e6),
        "inter MB": _figure(traffic.inter_bytes, 1e6),
        "dedup rank": _figure(traffic.keys / traffic.distinct),
        "dedup node": _figure(traffic.distinct / traffic.hop_keys[-1]),
    }


def _speed(run: Run) -> Row:
    return _job(run) | {
        "batch": f"{run.batch:,}",
        "step ms": _figure(run.step_us, 1e3),
        "samples /s": f"{run.samples_a_second:,.0f}",
        "efficiency": "-" if run.efficiency is None else f"{run.efficiency:.0%}",
        "over plain": _figure(run.over_plain),
    }


def _phases(run: Run) -> Row:
    times = (run.stages_us | run.phases_us).items()
    names = {"all_to_all": "all-to all"}
    return _job(run) | {names.get(n, n.replace("_", " ")): _figure(us, 1e3) for n, us in times}


def _traffic(run: Run, traffic: Traffic) -> Row:
    return (_job(run) | _moved(traffic)) | {
        "dedup owner": _figure(traffic.hop_keys[-1] / run.owned if run.owned else None),
        "balance keys": _figure(traffic.balance),
        "balance rows": _figure(run.row_balance),
    }


def _one_rank(runs: Sequence[Run]) -> Iterator[str]:
    if alone := next((run.over_plain for run in runs if run.ranks == 1 and run.over_plain), None):
        yield f"One rank, which exchanges nothing, is already {alone:.2f} times as fast as plain."


def _scaling(report: Scaling) -> Iterator[Part]:
    yield (
        f"device: {report.device}, library: {report.library}, workload: {report.workload}, "
        f"timed steps: {report.steps}\n"
    )
    for runs in report.parts():
        title = f"{runs[0].mode} scaling, {runs[0].model}"
        yield _table(title, [_speed(run) for run in runs])
        if (runs[0].mode, runs[0].model) == (WEAK, SPARSE):
            yield from _one_rank(runs)
        yield _table(f"{title}: mean milliseconds a step", [_phases(run) for run in runs])
        if moved := [_traffic(run, run.traffic) for run in runs if run.traffic]:
            yield _table(f"{title}: one rank's traffic in a step", moved)
    yield from report.notes


def _routing(report: Routing) -> Iterator[Part]:
    yield (
        f"device: {report.device}, workload: {report.workload}, scale: {report.scale:g}, "
        f"ranks: {report.ranks}, replayed: {'yes' if report.replayed else 'no'}\n"
    )
    row = {
        name: _figure(getattr(report, name)) for name in ("keys", "distinct", "received", "owned")
    }
    times = {"alone µs": report.alone_us, "routed µs": report.routed_us, "ratio": report.ratio}
    yield _table("one rank's step", [row | {name: _figure(us) for name, us in times.items()}])
    yield report.note


def _errors(checks: Sequence[Check]) -> str:
    errors = [comparison.error for check in checks for comparison in check.comparisons]
    return (
        f"off by {min(errors):+.0%} to {max(errors):+.0%}, and by "
        f"{statistics.median(map(abs, errors)):.0%} at the median"
    )


def _check(check: Check) -> Iterator[Part]:
    rows = [
        _job(comparison)
        | {
            "measured ms": _figure(comparison.measured_us, 1e3),
            "projected ms": _figure(comparison.projected_us, 1e3),
            "error": f"{comparison.error:+.0%}",
        }
        for comparison in check.comparisons
    ]
    yield _table(f"the model beside runs of {check.workload} on {check.device}", rows)
    yield f"The projected times are {_errors([check])}."
    yield from check.notes


def _projected(job: Projected) -> Row:
    parts = dataclasses.asdict(job.projected).items()
    return _job(job) | {
        **{name.replace("_us", " ms"): _figure(time, 1e3) for name, time in parts},
        "step ms": _figure(job.projected_step_us, 1e3),
    }


def _projected_speed(job: Projected) -> Row:
    replay_us = job.projected_replay_us
    return _job(job) | {
        "step ms": _figure(job.projected_step_us, 1e3),
        "million samples/s": _figure(job.projected_samples_a_second, 1e6),
        "efficiency": f"{job.projected_efficiency:.0%}",
        **({"replayed ms": _figure(replay_us, 1e3)} if replay_us else {}),
    }


def _projection(report: Projection) -> Iterator[Part]:
    links, kernels = report.given_links, report.kernels
    yield report.note
    yield (
        f"Measured on {report.kernels_measured_on}: {report.workload} with a batch of "
        f"{report.batch:,} takes {kernels.alone_us:,.0f} µs alone, and {1e3 * kernels.key_us:.3g} "
        "ns more for each key received."
    )
    if kernels.host and kernels.copy_us:
        host = kernels.host
        copies = ", ".join(f"{1e3 * us:.3g} ({name})" for name, us in kernels.copy_us.items())
        yield (
            f"An all-to-all's copies add, in ns a key and by compression: {copies}. The host takes "
            f"{host.step_us:,.0f} µs a step, {host.inner_hop_us:,.0f} more for a hop within a "
            f"node and {host.inter_hop_us:,.0f} for one between nodes. The slowest rank takes "
            f"{report.slowdown:.2f} times as long as one alone."
        )
    yield from report.kernel_notes
    yield f"Given: {links}.\n"
    speeds = [_projected_speed(job) for job in report.jobs]
    yield _table("PROJECTED weak scaling of the sparse step", speeds)
    yield _table("PROJECTED parts of the step", [_projected(job) for job in report.jobs])
    moved = [
        _job(job) | _moved(job.traffic) | {"balance keys": _figure(job.traffic.balance)}
        for job in report.jobs
    ]
    yield _table("counted for the projection: one rank's traffic in a step", moved)
    for check in report.checks:
        yield from _check(check)
    if len(report.checks) > 1:
        yield f"\nOver all checks, they are {_errors(report.checks)}."
    if not report.checks:
        yield "This projection was checked against no run; give --check a scaling report."


def parts(report: Report) -> Iterator[Part]:
    if isinstance(report, Scaling):
        return _scaling(report)
    return _routing(report) if isinstance(report, Routing) else _projection(report)
