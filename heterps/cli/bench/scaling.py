"""`heterps bench scaling`, `routing` and `project`."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

import heterps
from heterps.backend import resolve_device
from heterps.bench.scaling import cost_model, projection, reports, sweep
from heterps.bench.scaling import routing as routing_bench
from heterps.bench.scaling.reports import MODELS, MODES, Links, Projection, Scaling
from heterps.bench.scaling.traffic import ROUTINGS
from heterps.bench.scaling.work import POOLED, shaped
from heterps.bench.scaling.worlds import doublings, gather
from heterps.bench.timing import BATCHES
from heterps.cli.bench.options import Threads
from heterps.cli.bench.outputs import OutOption, Outputs, PlotOption
from heterps.cli.options import AsJson, RankDevice, local_path
from heterps.comm.job.launch import launched
from heterps.table.checks import whole_number

_WORKLOADS = {"cpu": "onehot16", "cuda": "onehot128"}
_CPU_BATCH, _CPU_SCALE = 4096, 1 / 32
_TURNS = {"cpu": 2, "cuda": 5}
_LARGEST_PROJECTED = 1024

WorkloadArgument = Annotated[
    str | None,
    Argument(help=f"One of {', '.join(POOLED)}. By default onehot128, or onehot16 on a CPU."),
]
CompressionOption = Annotated[
    list[str] | None,
    Option("--compression", help="Beside exact rows: bfloat16 (the default), int16 or none."),
]


def _chosen(option: str, given: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    for name in given or ():
        if name not in known:
            raise ValueError(f"{option} is {name!r}; use any of {', '.join(known)}")
    return [name for name in known if not given or name in given]


def _compressions(given: Sequence[str] | None) -> list[str]:
    chosen = _chosen("--compression", given or ["bfloat16"], list(reports.CODECS))
    return [name for name in chosen if name != reports.EXACT]


def _sizes(given: Sequence[int] | None) -> list[int]:
    return sorted({whole_number("--ranks", count, 1) for count in given or ()})


def _widths(hidden: str) -> list[int]:
    if not all(width.strip().isdecimal() and int(width) for width in hidden.split(",")):
        raise ValueError(f"--hidden is {hidden!r}; give widths above 0, as in 256,128")
    return [int(width) for width in hidden.split(",")]


def scaling(
    workload: WorkloadArgument = None,
    *,
    ranks: Annotated[
        list[int] | None, Option(help="A size of job. By default 1, 2, 4 and so on, and all.")
    ] = None,
    modes: Annotated[list[str] | None, Option("--mode", help="weak or strong.")] = None,
    models: Annotated[list[str] | None, Option("--model", help="sparse or dlrm.")] = None,
    routings: Annotated[
        list[str] | None, Option("--routing", help="two-level, flat or plain.")
    ] = None,
    compressions: CompressionOption = None,
    rank_batch_size: Annotated[
        int | None,
        Option(min=1, help="A rank's, in weak scaling: the workload's, up to 4,096 on a CPU."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Over all ranks, in strong scaling: twice the above.")
    ] = None,
    hidden: Annotated[str, Option(help="The widths of DLRM's top layers.")] = "256,128",
    steps: Annotated[
        int | None, Option(min=BATCHES, help="To time, in eights: 40, or 16 on a CPU.")
    ] = None,
    device: RankDevice = None,
    threads: Threads = 1,
    as_json: AsJson = False,
    out: OutOption = None,
    picture: PlotOption = None,
) -> None:
    """Time weak and strong scaling under torchrun, mpirun or srun, beside a plain all-to-all.

    --ranks, --mode, --model, --routing and --compression may be repeated. By default it runs all
    modes, models and routings.
    """
    kind, outputs = resolve_device(device).type, Outputs(as_json, out, picture)
    name, sizes = workload or _WORKLOADS[kind], _sizes(ranks)
    usual = shaped(name).batch
    batch = rank_batch_size or (usual if kind == "cuda" else min(usual, _CPU_BATCH))
    asked = sweep.Sweep(
        workload=name,
        batch=batch,
        total_batch=batch_size or 2 * batch,
        ranks=sizes,
        modes=_chosen("--mode", modes, MODES),
        models=_chosen("--model", models, MODELS),
        routings=_chosen("--routing", routings, ROUTINGS),
        compressions=_compressions(compressions),
        hidden=_widths(hidden),
        turns=math.ceil(steps / BATCHES) if steps else _TURNS[kind],
    )
    if not launched():
        raise ValueError(
            "scaling needs a job, as in `torchrun --nproc-per-node 4 -m heterps bench scaling` or "
            "`mpirun -n 4 heterps bench scaling`"
        )
    torch.set_num_threads(threads)
    with heterps.init(device=device, rings=0) as job:

        def tell(message: str) -> None:
            if job.rank == 0:
                print(message, file=sys.stderr, flush=True)

        asked = asked.for_job(job.world_size)
        if problem := gather(outputs.problem() if job.rank == 0 else None)[0]:
            raise problem
        report = sweep.measure(job, asked, tell)
    if job.rank == 0:
        outputs.give(report)


def routing(
    workload: WorkloadArgument = None,
    *,
    ranks: Annotated[int, Option(min=2, max=16, help="As threads on one device.")] = 8,
    scale: Annotated[
        float | None,
        Option(min=1e-4, max=1, help="Shrinks tables and batches. By default 1, or 1/32 on a CPU."),
    ] = None,
    device: RankDevice = None,
    as_json: AsJson = False,
    out: OutOption = None,
) -> None:
    """Time one rank's share of a node's step, alone on its device, beside a world of one."""
    if launched():
        raise ValueError("routing makes its own ranks; run it with no launcher")
    chosen, outputs = resolve_device(device), Outputs(as_json, out, None).checked()
    torch.set_num_threads(1)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    scale = scale or (1.0 if chosen.type == "cuda" else _CPU_SCALE)
    outputs.give(routing_bench.measure(workload or _WORKLOADS[chosen.type], scale, ranks, chosen))


def _checked(links: Links) -> Links:
    for name, value in dataclasses.asdict(links).items():
        given = f"--{name.replace('_', '-')} is {value}"
        if name.endswith("gb_s") and not 0 < value < math.inf:
            raise ValueError(f"{given}; give gigabytes a second, above 0")
        if not 0 <= value < math.inf:
            raise ValueError(f"{given}; give microseconds, 0 or more")
    return links


def _scaling_report(path: Path) -> Scaling:
    if not isinstance(report := reports.load(path), Scaling):
        raise ValueError(f"--check is {str(path)!r}; give the JSON of `heterps bench scaling`")
    return report


def project(
    file: Annotated[
        Path,
        Argument(
            parser=local_path,
            metavar="FILE",
            help="The JSON of routing or scaling, for its kernel times.",
        ),
    ],
    *,
    inner_gb_s: Annotated[float, Option(help="What each rank can send within its node.")],
    inter_gb_s: Annotated[float, Option(help="What each rank can send to other nodes.")],
    latency_us: Annotated[float, Option(help="Of an all-to-all between nodes with no data.")],
    message_us: Annotated[float, Option(help="More latency, for each peer in it.")] = 0.0,
    rendezvous_us: Annotated[
        float | None, Option(help="Of a rendezvous between nodes. By default the latency.")
    ] = None,
    ranks_per_node: Annotated[int, Option(min=1, max=256)] = 8,
    ranks: Annotated[
        list[int] | None, Option(help="A size of job. By default one node, doubled up to 1,024.")
    ] = None,
    compressions: CompressionOption = None,
    check: Annotated[
        list[Path] | None,
        Option(
            parser=local_path, metavar="FILE", help="The JSON of scaling, to test the model on."
        ),
    ] = None,
    as_json: AsJson = False,
    out: OutOption = None,
    picture: PlotOption = None,
) -> None:
    """Project the sparse step to more ranks, from counted bytes and the link speeds that you give.

    It measures nothing. --ranks, --compression and --check may be repeated.
    """
    outputs = Outputs(as_json, out, picture).checked()
    if out is not None and out.resolve() in [path.resolve() for path in (file, *(check or ()))]:
        raise ValueError(f"--out is {str(out)!r}, which holds measurements; use another name")
    rendezvous_us = latency_us if rendezvous_us is None else rendezvous_us
    links = _checked(Links(inner_gb_s, inter_gb_s, latency_us, message_us, rendezvous_us))
    if isinstance(measured := reports.load(file), Projection):
        raise ValueError(f"{file} is itself a projection; give the JSON of routing or scaling")
    checks = [cost_model.check(_scaling_report(path)) for path in check or ()]
    largest = _LARGEST_PROJECTED // ranks_per_node * ranks_per_node
    sizes = _sizes(ranks) or doublings(max(ranks_per_node, 2), largest)
    chosen = _compressions(compressions)
    outputs.give(projection.project(measured, links, sizes, ranks_per_node, chosen, checks))
