"""A model of the sparse step's time: kernels, then bytes on the wire, then latency.

Nothing overlaps in it. docs/scaling.md gives its limits.
"""

from typing import NamedTuple

from heterps.bench.scaling.reports import (
    SPARSE,
    WEAK,
    Check,
    Comparison,
    Estimate,
    Kernels,
    Links,
    Routing,
    Run,
    Scaling,
)
from heterps.bench.scaling.traffic import FLAT, PLAIN, TWO_LEVEL, Traffic

# Between nodes, a step has four all-to-all calls (counts, keys, values and gradients), and three
# rendezvous.
_COLLECTIVES = 7


class Shape(NamedTuple):
    ranks: int
    nodes: int
    routing: str


def _wire_us(size: float, gb_s: float | None) -> float:
    return 0.0 if gb_s is None else size / gb_s / 1e3


def estimate(kernels: Kernels, links: Links, shape: Shape, traffic: Traffic) -> Estimate:
    inner_us = _wire_us(traffic.inner_bytes, links.inner_gb_s)
    inter_us = _wire_us(traffic.inter_bytes, links.inter_gb_s)
    if shape.routing == FLAT:  # One all-to-all uses both kinds of link at once.
        wire_us, peers = max(inner_us, inter_us), shape.ranks - 1
    else:
        wire_us, peers = inter_us + (0 if kernels.has_inner_link else inner_us), shape.nodes - 1
    return Estimate(
        kernels_us=kernels.alone_us + kernels.key_us * sum(traffic.hop_keys),
        wire_us=wire_us * traffic.balance,
        latency_us=_COLLECTIVES * (links.latency_us + links.message_us * peers) if peers else 0.0,
    )


def _modelled(report: Scaling) -> list[Run]:
    return [
        run
        for run in report.runs
        if (run.mode, run.model) == (WEAK, SPARSE) and run.variant.routing != PLAIN
    ]


def calibrating(report: Scaling) -> tuple[Run, Run]:
    """The runs of one rank, and of the most ranks on one node."""
    runs = [run for run in _modelled(report) if (run.nodes, run.variant.routing) == (1, TWO_LEVEL)]
    if len(runs) < 2 or runs[0].ranks != 1:
        raise ValueError(
            "the scaling report lacks the weak, sparse, two-level runs of one rank and of several "
            "on one node; measure those too"
        )
    return runs[0], runs[-1]


def kernels_of(report: Routing | Scaling) -> Kernels:
    if isinstance(report, Routing):
        alone_us, routed_us, keys = report.alone_us, report.routed_us, report.received
    else:
        one, node = calibrating(report)
        alone_us, routed_us = one.step_us, node.step_us
        keys = sum(node.traffic.hop_keys) if node.traffic else 0
    if keys <= 0:
        raise ValueError("the report's ranks received no keys; measure again with a larger batch")
    if routed_us <= alone_us:
        raise ValueError(
            f"the report's routed step ({routed_us:,.0f} µs) is no slower than that of one rank "
            f"({alone_us:,.0f} µs), so its times are noise; measure again on an idle machine"
        )
    return Kernels(alone_us, (routed_us - alone_us) / keys, isinstance(report, Scaling))


def check(report: Scaling) -> Check:
    """The model beside each run that did not go into it, with that run's own links."""
    kernels, used, comparisons = kernels_of(report), calibrating(report), []
    for run in _modelled(report):
        if run not in used and run.links and run.traffic:
            shape = Shape(run.ranks, run.nodes, run.variant.routing)
            step_us = estimate(kernels, run.links, shape, run.traffic).step_us
            error = step_us / run.step_us - 1
            comparisons.append(
                Comparison(run.ranks, run.nodes, run.variant, run.step_us, step_us, error)
            )
    if not comparisons:
        raise ValueError(
            "the scaling report has no run beyond the two that set the model's kernel times; "
            "measure on several nodes of one size, or with flat routing too"
        )
    return Check(report.device, report.workload, comparisons, report.notes)
