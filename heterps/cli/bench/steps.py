"""`heterps bench step` and `dlrm`: a training step on one device."""

from typing import Annotated

import torch
from typer import Argument, Option

from heterps.bench.step import dlrm as dlrm_bench
from heterps.bench.step import fbgemm, report, sparse
from heterps.bench.timing import copy_bandwidth_gb_s, device_name
from heterps.bench.workloads import CPU_WORKLOADS, DLRM, DTYPES, GPU_WORKLOADS, WORKLOADS
from heterps.cli.bench.options import AllThreads, Threads, using
from heterps.cli.bench.printing import print_results
from heterps.cli.options import AsJson, RankDevice

_UNITS = "Times are microseconds a step."

Scale = Annotated[
    float, Option(min=1e-4, max=1, help="Shrink the tables and batches by this factor.")
]
WithFbgemm = Annotated[
    bool, Option("--fbgemm/--no-fbgemm", help="Also time FBGEMM, if it is installed.")
]


def step(
    workloads: Annotated[
        list[str] | None,
        Argument(help=f"Any of {', '.join(WORKLOADS)}. The default suits the device."),
    ] = None,
    *,
    output_dtypes: Annotated[
        list[str] | None,
        Option("--output-dtype", help="float32 (default), bfloat16 or float16; may be repeated."),
    ] = None,
    device: RankDevice = None,
    threads: Threads = 1,
    scale: Scale = 1.0,
    with_fbgemm: WithFbgemm = True,
    new_keys: Annotated[bool, Option(help="Also time steps that create rows.")] = True,
    policies: Annotated[bool, Option(help="Also time admission and eviction.")] = True,
    as_json: AsJson = False,
) -> None:
    """Time forward, backward and step, beside the memory floor and other libraries."""
    for name in workloads or ():
        if name not in WORKLOADS:
            raise ValueError(f"there is no workload {name!r}; use any of {', '.join(WORKLOADS)}")
    for name in output_dtypes or ():
        if name not in DTYPES:
            raise ValueError(f"--output-dtype is {name!r}; use any of {', '.join(DTYPES)}")
    dtypes = [DTYPES[name] for name in dict.fromkeys(output_dtypes or ["float32"])]
    with using(device, threads) as chosen:
        usual = GPU_WORKLOADS if chosen.type == "cuda" else CPU_WORKLOADS
        selected = [WORKLOADS[name] for name in workloads] if workloads else usual
        version = fbgemm.version(chosen) if with_fbgemm else None
        extras = sparse.Extras(version is not None, new_keys, policies)
        bandwidth, results = copy_bandwidth_gb_s(chosen), []
        for workload in selected:
            for dtype in dtypes:
                torch.cuda.empty_cache()  # The tables take their memory from the driver.
                results += [
                    sparse.measure(workload.scaled(scale), dtype, chosen, bandwidth, extras)
                ]
    found = report.StepReport(device_name(chosen), bandwidth, scale, version, results)
    if as_json:
        print(report.to_json(found))
    else:
        print_steps(found)


def print_steps(found: report.StepReport) -> None:
    about = {name: value for name, value in vars(found).items() if name != "results"}
    for dtype in dict.fromkeys(result.output_dtype for result in found.results):
        results = [result for result in found.results if result.output_dtype == dtype]
        print_results(about, results, _UNITS, as_json=False)


def dlrm(
    *,
    device: RankDevice = None,
    threads: AllThreads = None,
    scale: Scale = 1.0,
    with_fbgemm: WithFbgemm = True,
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="Give the dense half to torch.compile.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Time a whole step of MLPerf's DLRM-DCNv2, beside its dense half alone and FBGEMM."""
    with using(device, threads) as chosen:
        version = fbgemm.version(chosen) if with_fbgemm else None
        result = dlrm_bench.measure(DLRM.scaled(scale), chosen, version is not None, compiled)
    about = {"device": device_name(chosen), "scale": scale, "compiled": compiled}
    print_results({**about, "fbgemm": version}, [result], _UNITS, as_json)
