"""What several commands take, or need."""

import contextlib
import importlib.util
import resource
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from heterps.cli.sizes import parse_size
from heterps.comm.job.launch import launched
from heterps.errors import BackendError
from heterps.paths import AnyPath, as_path
from heterps.table.quantize import ROW_DTYPES, RowDtype
from heterps_trainers.budgets import Budgets

# It goes with `parser=path_or_url`. Typer takes no union, and its Path would change a URL.
if TYPE_CHECKING:
    PathOrUrl = AnyPath
else:
    PathOrUrl = type("PathOrUrl", (), {})


def path_or_url(text: str) -> AnyPath:
    try:
        return as_path(text)
    except ValueError as error:  # Typer would quote the text, with any secret in it.
        raise BadParameter(str(error)) from None


def local_path(text: str) -> Path:
    if not isinstance(path := path_or_url(text), Path):
        raise BadParameter(f"{path} is in an object store; give a local path")
    return path


AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Checkpoints = Annotated[
    list[PathOrUrl],
    Argument(parser=path_or_url, metavar="CKPT", help="A checkpoint, then its deltas in order."),
]
TrainedModel = Annotated[
    PathOrUrl, Argument(parser=path_or_url, metavar="CKPT", help="The --out of `heterps train`.")
]
RankDevice = Annotated[
    str | None, Option(help="cpu, cuda (this rank's GPU) or cuda:N; else a GPU if there is one.")
]
DeviceMemory = Annotated[
    str | None,
    Option(metavar="SIZE", help="Most of the device's memory for a rank's tables, as in 8GB."),
]
HostMemory = Annotated[
    str | None,
    Option(metavar="SIZE", help="Most host memory for a rank's rows that do not fit there."),
]
Disk = Annotated[
    Path | None,
    Option(parser=local_path, metavar="DIR", help="Keep the rows that fit in neither under DIR."),
]
RowDtypeName = Annotated[
    str | None,
    Option(metavar="TYPE", help=f"Convert the vectors to one of {', '.join(ROW_DTYPES)}."),
]


def row_dtype_of(name: str | None) -> RowDtype | None:
    if name is not None and name not in ROW_DTYPES:
        raise ValueError(f"--dtype {name!r} must be one of {', '.join(ROW_DTYPES)}")
    return None if name is None else ROW_DTYPES[name]


def budgets_of(device_memory: str | None, host_memory: str | None, disk: Path | None) -> Budgets:
    return Budgets(
        None if device_memory is None else parse_size("--device-memory", device_memory),
        None if host_memory is None else parse_size("--host-memory", host_memory),
        disk and disk.expanduser(),
    )


def allow_many_files() -> None:
    """Each connection keeps a descriptor, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def require_one_process(command: str) -> None:
    if launched():
        raise ValueError(
            f"`heterps {command}` runs as one process; start it without a launcher, or with "
            "`srun -n 1`. For a large model, give --host-memory or --disk"
        )


def require_serve_extra() -> None:
    for module in ("aiohttp", "grpc", "msgspec", "prometheus_client", "uvloop"):
        if importlib.util.find_spec(module) is None:
            raise BackendError(
                f'the server needs {module}; run `pip install ".[serve]"` in a clone of heterps'
            )
