"""Projects weak scaling of the sparse step to jobs that were not run."""

import dataclasses
from collections.abc import Sequence

import torch

from heterps.backend.exchange_ops import MOST_PARTS
from heterps.bench.scaling import cost_model
from heterps.bench.scaling.reports import (
    Check,
    Links,
    Projected,
    Projection,
    Routing,
    Scaling,
    Variant,
)
from heterps.bench.scaling.traffic import FLAT, TWO_LEVEL
from heterps.bench.scaling.traffic_simulator import TrafficSimulator
from heterps.bench.scaling.work import draw, shaped

NOTE = (
    "This is a projection, and not a measurement. It rests on bytes counted from one node's "
    "batches, times of kernels and of the host measured on fewer ranks, and the link speeds that "
    "were given."
)


def _check_sizes(ranks: Sequence[int], ranks_per_node: int) -> None:
    for count in ranks:
        if count < 2 or count % ranks_per_node or count // ranks_per_node > MOST_PARTS:
            raise ValueError(
                f"--ranks is {count}; give two or more, on up to {MOST_PARTS} whole nodes of "
                f"--ranks-per-node {ranks_per_node}"
            )


def _variants(ranks: int, nodes: int, compressions: Sequence[str]) -> list[Variant]:
    """Flat routing is left out where it is the same, or has more ranks than one hop may join."""
    flat = [None, *compressions] if nodes < ranks <= MOST_PARTS else []
    two_level = [None, *compressions] if nodes > 1 else [None]
    return [
        *(Variant(TWO_LEVEL, codec) for codec in two_level),
        *(Variant(FLAT, codec) for codec in flat),
    ]


def project(
    measured: Routing | Scaling,
    links: Links,
    ranks: Sequence[int],
    ranks_per_node: int,
    compressions: Sequence[str],
    checks: Sequence[Check],
) -> Projection:
    _check_sizes(ranks, ranks_per_node)
    kernels = cost_model.kernels_of(measured)
    if isinstance(measured, Routing):
        workload, slowdown = shaped(measured.workload, measured.scale, measured.batch), 1.0
    else:
        *_, largest = (run for run in measured.runs if run.side_by_side_us)
        workload = shaped(measured.workload, batch=largest.batch)
        slowdown = cost_model.slowdown(kernels, largest.side_by_side_us or 0)
    simulator = TrafficSimulator(
        draw(workload, rank, torch.device("cpu")) for rank in range(ranks_per_node)
    )
    jobs = []
    for count in ranks:
        nodes = count // ranks_per_node
        variants = _variants(count, nodes, compressions)
        # One node's ranks meet in shared memory.
        given = links if nodes > 1 else dataclasses.replace(links, rendezvous_us=0.0)
        hops = {
            routing: simulator.hops(count, routing) for routing in {v.routing for v in variants}
        }
        for variant in variants:
            traffic = simulator.traffic(hops[variant.routing], workload.dim, variant.compression)
            shape = cost_model.Shape(count, nodes, variant, workload.dim)
            estimate, replay = (
                cost_model.estimate(kernels, given, slowdown, each, traffic)
                for each in (shape, shape._replace(replayed=True))
            )
            replay_us = replay.step_us if kernels.host and kernels.host.overlaps else None
            step_us = estimate.step_us
            rate, efficiency = 1e6 * count * workload.batch / step_us, kernels.alone_us / step_us
            jobs.append(
                Projected(
                    count, nodes, variant, traffic, estimate, step_us, rate, efficiency, replay_us
                )
            )
    return Projection(
        note=NOTE,
        kernels_measured_on=measured.device,
        kernel_notes=measured.notes if isinstance(measured, Scaling) else [measured.note],
        workload=measured.workload,
        batch=workload.batch,
        ranks_per_node=ranks_per_node,
        kernels=kernels,
        given_links=links,
        jobs=jobs,
        checks=list(checks),
        slowdown=slowdown,
    )
