"""`heterps doctor`: what is installed, and whether each backend works."""

import importlib.metadata
import json
import platform
import shutil
from typing import Annotated, Any

import torch
import typer

import heterps
from heterps.backend import backend_for, jit
from heterps.backend.jit import require_cuda
from heterps.cli.cluster import examine_cluster
from heterps.cli.options import AsJson
from heterps.comm.job.launch import launched

_PACKAGES = ("torch", "numpy", "pyarrow", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings")


def _versions() -> dict[str, str]:
    versions = {"heterps": heterps.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def _try_update(device: str) -> None:
    config = heterps.TableConfig("doctor", 4, rule=heterps.rules.SGD(lr=1.0))
    table, keys = heterps.HashTable(config, device=device), torch.tensor([7, -1, 7])
    before = table.pull(keys).cpu()
    table.push(keys, torch.ones(3, 4))
    if not torch.equal(table.pull(keys).cpu(), before - torch.tensor([[2.0], [1.0], [2.0]])):
        raise heterps.BackendError(f"a trial update on {device} gave a wrong result")


def _try_host_tier(device: str) -> None:
    """Makes more rows than the device may hold, and reads them back."""
    config = heterps.TableConfig("doctor", 64, rule=heterps.rules.SGD(lr=1.0))
    storage = heterps.Storage(device_bytes=2**21, host_bytes=2**25)
    batches = torch.arange(2**14).split(2**10)
    try:
        table = heterps.HashTable(config, device=device, storage=storage)
        before = [table.pull(keys).cpu() for keys in batches]
        for keys in batches:
            table.push(keys, torch.ones(len(keys), 64))
        after = [table.pull(keys).cpu() for keys in batches]
    except heterps.Error as error:
        raise heterps.BackendError(
            f"a trial of the host tier on {device} failed: {error}"
        ) from error
    if not torch.equal(torch.cat(after), torch.cat(before) - 1):
        raise heterps.BackendError(f"a trial of the host tier on {device} gave a wrong result")


def _gpus() -> list[str]:
    names = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        names.append(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")
    return names


def examine() -> dict[str, Any]:
    """`backend` is the one that `device=None` chooses, and `problem` what keeps it from working."""
    backend = "cuda" if torch.cuda.is_available() else "cpu"
    versions, problem, note = _versions(), None, None
    try:
        _try_update("cpu")
        if backend == "cuda":
            require_cuda()
            versions["nvrtc"] = jit.compiler_version()
            _try_update("cuda")
        if refusal := backend_for(backend).runtime.numa_refusal():
            note = (
                f"the driver takes no memory from the GPU's NUMA node ({refusal}), so a host tier "
                "pins ordinary pages, and grows more slowly; in Docker, add --cap-add SYS_NICE"
            )
        _try_host_tier(backend)
    except heterps.Error as error:
        problem = str(error)
    if backend == "cpu" and shutil.which("nvidia-smi"):
        note = (
            "an NVIDIA driver is installed, but torch sees no GPU; install a CUDA build of torch "
            "that suits the driver, and check CUDA_VISIBLE_DEVICES"
        )
    return {
        "backend": backend,
        "gpus": _gpus(),
        "cpu_threads": torch.get_num_threads(),
        "versions": versions,
        "kernel_cache": str(jit.cache_folder()),
        "note": note,
        "problem": problem,
    }


def _check_machine() -> tuple[dict[str, Any], dict[str, Any]]:
    """The report, and its lines for a person to read."""
    report = examine()
    return report, {
        "backend": report["backend"],
        "GPU": "; ".join(report["gpus"]) or "none found",
        "CPU threads": report["cpu_threads"],
        **report["versions"],
        "kernel cache": report["kernel_cache"],
        "note": report["note"],
        "result": report["problem"] or "a trial update and a host tier gave the right results",
    }


def _check_cluster(device: str | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """As `_check_machine`, with lines on rank 0 alone."""
    if not launched():
        raise ValueError(
            "--cluster checks a job; start it with torchrun or mpirun, or as several tasks of srun"
        )
    with heterps.init(device=device) as communicator:
        report = examine_cluster(communicator)
    lines = {name.replace("_", " "): value for name, value in report.items() if name != "problem"}
    lines["result"] = report["problem"] or "every rank pulled exactly what all had pushed"
    return report, lines if communicator.rank == 0 else None


def doctor(
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Under a launcher, try the whole job instead.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="With --cluster: cpu or cuda; else GPUs if there are any.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say which backend, versions and GPUs were found, try them, and say what is missing."""
    if device is not None and not cluster:
        raise ValueError("--device goes with --cluster; alone, doctor tries every backend")
    report, lines = _check_cluster(device) if cluster else _check_machine()
    if lines is not None:
        text = "\n".join(f"{name:<15}{value}" for name, value in lines.items() if value)
        print(json.dumps(report) if as_json else text)
    if report["problem"]:
        raise typer.Exit(1)
