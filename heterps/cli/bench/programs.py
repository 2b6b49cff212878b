"""`heterps bench serve`, `train` and `allreduce`: what takes several processes or ranks."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Option

import heterps
from heterps.backend import resolve_device
from heterps.backend.structs import MAX_DIM
from heterps.bench import allreduce as allreduce_bench
from heterps.bench.local_ranks import ask_for_queues, on_local_ranks
from heterps.bench.timing import device_name
from heterps.bench.workloads import DTYPES
from heterps.cli.bench.options import ScratchDisk, Threads, using
from heterps.cli.bench.printing import print_report, print_results
from heterps.cli.options import AsJson, RankDevice, require_serve_extra
from heterps.cli.sizes import parse_size
from heterps.comm.job.launch import launched
from heterps.scratch import scratch_folder
from heterps.table.checks import whole_number


def serve(
    *,
    rows: Annotated[int, Option(min=1)] = 10**7,
    dim: Annotated[int, Option(min=1, max=MAX_DIM)] = 16,
    keys: Annotated[int, Option(min=1, max=2**16, help="In each request.")] = 1024,
    connections: Annotated[
        list[int] | None,
        Option(help="Each has one request in progress. May be repeated: 1, 16 and 64."),
    ] = None,
    seconds: Annotated[float, Option(min=0.05, help="For each server, and each load.")] = 5,
    only: Annotated[str | None, Option(help="rows or scoring. The default is both.")] = None,
    device: RankDevice = None,
    as_json: AsJson = False,
) -> None:
    """Time the server from another process, beside a constant reply and Redis's MGET.

    It also times pushes from 16 writers, with and without the write-ahead log, on $TMPDIR's disk.
    Then it times a served DLRM on one user's 512 candidates, beside the same model in process.
    """
    if only not in (None, "rows", "scoring"):
        raise ValueError(f"--only is {only!r}; it must be rows or scoring")
    loads = [whole_number("--connections", count, 1, 512) for count in connections or (1, 16, 64)]
    require_serve_extra()
    from heterps.bench.serve import comparison, scoring

    reports: list[object] = []
    with using(device) as chosen:
        if only != "scoring":
            workload = comparison.Workload(rows, dim, keys)
            reports.append(comparison.measure(workload, loads, seconds, chosen))
        if only != "rows":
            reports.append(scoring.measure(rows, dim, loads, seconds, chosen))
    listed = "results", "pushes", "scoring"
    print_report(reports, listed, "Times are microseconds a request.", as_json)


def train(
    *,
    disk: ScratchDisk = Path(),
    rows: Annotated[int, Option(min=10_000, help="In the larger log.")] = 20_000_000,
    formats: Annotated[
        list[str] | None, Option("--format", help="parquet or text. The default is both.")
    ] = None,
    model: Annotated[str, Option(help="As for `heterps train`.")] = "dlrm",
    hidden: Annotated[str | None, Option(help="As for `heterps train`.")] = None,
    batch_size: Annotated[int | None, Option(help="The default is the trainer's.")] = None,
    precision: Annotated[str, Option(help="fp32 or bf16.")] = "fp32",
    device: RankDevice = None,
    as_json: AsJson = False,
) -> None:
    """Time one epoch from file to updated weights, on generated rows in Criteo's form."""
    from heterps.bench.train import epoch
    from heterps.bench.train.click_log import NAMES
    from heterps_trainers.config import TrainConfig

    for name in formats or ():
        if name not in NAMES:
            raise ValueError(f"--format is {name!r}; it must be {' or '.join(NAMES)}")
    config = TrainConfig(model, hidden=hidden, batch_size=batch_size, precision=precision)
    config, chosen = config.for_samples(rows), resolve_device(device)
    with scratch_folder(disk) as logs:
        results = epoch.measure(logs, rows, [*dict.fromkeys(formats or NAMES)], config, chosen)
    about = {"device": device_name(chosen), "model": model, "precision": precision}
    print_results(about | {"batch_size": config.batch_size}, results, "Sizes are in MB.", as_json)


def allreduce(
    *,
    ranks: Annotated[
        int | None,
        Option(min=2, max=8, help="With no launcher: the ranks, as threads. The default is 4."),
    ] = None,
    largest: Annotated[str, Option(metavar="SIZE", help="Of the messages.")] = "64MiB",
    dtype: Annotated[
        str | None,
        Option(help="float32, float16 or bfloat16. By default float32, and float16 for the norm."),
    ] = None,
    eager: Annotated[bool, Option("--eager", help="On a GPU, use no graphs.")] = False,
    device: RankDevice = None,
    threads: Threads = 1,
    as_json: AsJson = False,
) -> None:
    """Time CustomAllreduce beside NCCL or gloo, and its fused norm beside two kernels.

    Under torchrun, mpirun or srun it times that job. Alone, its ranks share one device.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"--dtype is {dtype!r}; use any of {', '.join(DTYPES)}")
    if not 2**10 <= (size := parse_size("--largest", largest)) <= 2**30:
        raise ValueError(f"--largest is {largest!r}; give a size from 1KiB to 1GiB")
    measure = functools.partial(allreduce_bench.measure, largest=size, dtype=dtype, eager=eager)
    if launched():
        if ranks is not None:
            raise ValueError("under a launcher, the job decides the ranks; leave out --ranks")
        with heterps.init(device=device, rings=0) as job, using(str(job.device), threads):
            report = measure(job, local=False)
        if job.rank != 0:
            return
    else:
        ask_for_queues()
        with using(device, threads) as chosen:
            report = on_local_ranks(ranks or 4, chosen, functools.partial(measure, local=True))[0]
    print_report([report], ["sums", "norms"], "Times are microseconds a call.", as_json)
