"""A model of the sparse step's time, from probes and counted keys. docs/scaling.md explains it."""

import dataclasses
from typing import NamedTuple

from heterps.backend.exchange_ops import PACKET_BYTES
from heterps.bench.scaling.reports import (
    EXACT,
    Check,
    Comparison,
    Estimate,
    Kernels,
    Links,
    Routing,
    Run,
    Scaling,
    Variant,
)
from heterps.bench.scaling.traffic import FLAT, TWO_LEVEL, Traffic
from heterps.bench.scaling.work import shaped
from heterps.engine.router import codec_for

# Between nodes, a step has an all-to-all each for keys, rows and gradients.
_ALL_TO_ALLS, _RENDEZVOUS, _REPLAYED_RENDEZVOUS = 3, 2, 1
_PADDING = 1.1  # A share's capacity over the largest share: for keys, and in a replay for all.


class Shape(NamedTuple):
    ranks: int
    nodes: int
    variant: Variant
    dim: int
    replayed: bool = False

    @property
    def parties(self) -> int:
        """The ranks that meet in an all-to-all."""
        return self.ranks if self.variant.routing == FLAT else self.nodes


def _wire_us(kernels: Kernels, links: Links, shape: Shape, traffic: Traffic) -> float:
    def time_us(size: float, gb_s: float | None) -> float:
        return 0.0 if gb_s is None else size / gb_s / 1e3

    rows = 2 * codec_for(shape.variant.compression).row_bytes(shape.dim)
    padded = _PADDING * PACKET_BYTES + rows * (_PADDING if shape.replayed else 1)
    padding = padded / (PACKET_BYTES + rows)
    inner_us = time_us(traffic.inner_bytes, links.inner_gb_s)
    inter_us = time_us(traffic.inter_bytes, links.inter_gb_s)
    if shape.variant.routing == FLAT:  # One all-to-all uses both kinds of link at once.
        return padding * max(inner_us, inter_us)
    return padding * inter_us + (0 if kernels.has_inner_link else inner_us)


def estimate(
    kernels: Kernels, links: Links, slowdown: float, shape: Shape, traffic: Traffic
) -> Estimate:
    """`slowdown` is the slowest rank's time for some work, over that of a rank that is alone."""
    host, copy_us, peers = kernels.host, kernels.copy_us, shape.parties - 1
    assert host is not None
    assert copy_us is not None
    keys_us = kernels.key_us * sum(traffic.hop_keys)
    kernels_us = kernels.alone_us - (0 if host.overlaps else host.step_us) + keys_us
    copies_us = latency_us = 0.0
    host_us = host.step_us
    if peers:
        row_us = (copy_us[EXACT] + peers * copy_us[shape.variant.compression or EXACT]) / (
            peers + 1
        )
        copies_us = row_us * traffic.hop_keys[-1]
        latency_us = _ALL_TO_ALLS * (links.latency_us + links.message_us * peers)
        # In a job of one node, the step's plan holds its hop, which then needs no Python.
        host_us += host.inter_hop_us + (host.inner_hop_us if shape.parties < shape.ranks else 0)
    work_us = kernels_us + copies_us
    waits_us = slowdown * (work_us + (traffic.balance - 1) * (keys_us + copies_us)) - work_us
    wire_us = traffic.balance * _wire_us(kernels, links, shape, traffic)
    rendezvous_us = links.rendezvous_us + links.message_us * peers
    if shape.replayed:
        host_us = _REPLAYED_RENDEZVOUS * rendezvous_us
    else:
        host_us = slowdown * host_us + _RENDEZVOUS * rendezvous_us
    if host.overlaps:
        host_us = max(host_us - (work_us + waits_us + wire_us + latency_us), 0)
    return Estimate(kernels_us, wire_us, latency_us, copies_us, waits_us, host_us)


def kernels_of(report: Routing | Scaling) -> Kernels:
    if report.kernels is None:
        remedy = "" if isinstance(report, Routing) else ", with weak, sparse runs on several ranks"
        raise ValueError(
            "the report lacks the times of the host and of the copies, which the model needs; run "
            f"`heterps bench {type(report).__name__.lower()}` again{remedy}"
        )
    kernels = report.kernels
    if isinstance(report, Routing) or (run := calibrating(report)) is None:
        return kernels
    assert run.links and run.traffic and run.side_by_side_us  # noqa: PT018
    hop_us = run.step_us - run.side_by_side_us - _RENDEZVOUS * run.links.rendezvous_us
    keys = sum(run.traffic.hop_keys) * run.traffic.balance
    key_us = max(hop_us, 0) / keys / slowdown(kernels, run.side_by_side_us)
    return dataclasses.replace(kernels, key_us=key_us)


def calibrating(report: Scaling) -> Run | None:
    """The smallest job of CPU ranks on one node, which gives a key's cost if the report has one.

    The probe's figure for that is a difference of two noisy times, and holds some of Python's too.
    """
    if report.kernels is None or not report.kernels.has_inner_link:
        return None
    probed = (run for run in report.runs if run.links and run.traffic and run.side_by_side_us)
    return next((run for run in probed if (run.nodes, run.variant.routing) == (1, TWO_LEVEL)), None)


def slowdown(kernels: Kernels, side_by_side_us: float) -> float:
    """On a GPU, an eager step of a world of one takes the longer of its kernels and its host."""
    assert kernels.host is not None
    return side_by_side_us / max(kernels.alone_us, kernels.host.step_us)


def check(report: Scaling) -> Check:
    """The model beside each run whose ranks were probed, but for the one that calibrates it."""
    kernels, dim, comparisons = kernels_of(report), shaped(report.workload).dim, []
    for run in report.runs:
        if run.links and run.traffic and run.side_by_side_us and run is not calibrating(report):
            shape = Shape(run.ranks, run.nodes, run.variant, dim)
            slower = slowdown(kernels, run.side_by_side_us)
            step_us = estimate(kernels, run.links, slower, shape, run.traffic).step_us
            error = step_us / run.step_us - 1
            comparisons.append(
                Comparison(run.ranks, run.nodes, run.variant, run.step_us, step_us, error)
            )
    if not comparisons:
        raise ValueError(
            "the scaling report has no run that the model fits; measure two-level or flat routing "
            "on nodes of one size, with no relays"
        )
    return Check(report.device, report.workload, comparisons, report.notes)
