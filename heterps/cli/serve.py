"""`heterps serve`."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import heterps
from heterps.cli.options import (
    Checkpoints,
    DeviceMemory,
    Disk,
    HostMemory,
    PathOrUrl,
    RankDevice,
    RowDtypeName,
    allow_many_files,
    budgets_of,
    local_path,
    path_or_url,
    require_serve_extra,
    row_dtype_of,
)
from heterps.cli.sizes import parse_size
from heterps.cli.trained_scorer import trained_scorer
from heterps.comm.job.launch import launched
from heterps.serving.settings import Limits, Settings


def _size(option: str, text: str) -> int:
    if (size := parse_size(option, text)) < 1:
        raise ValueError(f"{option} is {text!r}; give a size above 0, such as 64MiB")
    return size


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # Whoever read the first line may have gone.
        print(line, flush=True)


def serve(
    paths: Checkpoints,
    *,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = Settings.host,
    port: Annotated[
        int, Option(min=0, max=65535, help="For HTTP. With 0, a free one is printed.")
    ] = Settings.port,
    grpc_port: Annotated[
        int | None, Option(min=0, max=65535, help="Also speak gRPC, on this port.")
    ] = None,
    all_tables_model: Annotated[
        str, Option(metavar="NAME", help="The model over all tables, with HugeCTR's signature.")
    ] = Settings.all_tables_model,
    predict_model: Annotated[
        str, Option(metavar="NAME", help="The model that scores, if the checkpoint has one.")
    ] = Settings.predict_model,
    watch: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="DIR",
            help="Take the checkpoints and deltas that come in DIR. CKPT may be DIR itself.",
        ),
    ] = None,
    writable: Annotated[
        bool, Option("--writable", help="Take pull, push, assign, erase and save.")
    ] = False,
    out: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="DIR",
            help="Save in DIR and not over CKPT, and resume from it.",
        ),
    ] = None,
    save_seconds: Annotated[
        float | None,
        Option(min=0.001, metavar="SECONDS", help="Also save this often, if written to."),
    ] = None,
    wal: Annotated[
        bool, Option(help="Sync each write to a write-ahead log before it is answered.")
    ] = True,
    token_file: Annotated[
        Path | None,
        Option(
            parser=local_path, metavar="FILE", help="The bearer token; else $HETERPS_TOKEN, if set."
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(parser=local_path, metavar="FILE", help="A certificate, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option(parser=local_path, metavar="FILE", help="Its private key.")
    ] = None,
    max_body: Annotated[str, Option(metavar="SIZE", help="Of a request.")] = "64MiB",
    max_keys: Annotated[
        int, Option(min=1, max=2**26, metavar="N", help="Of a request; and of bags.")
    ] = Limits.keys,
    max_reply: Annotated[str, Option(metavar="SIZE", help="Of a reply.")] = "128MiB",
    max_search: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Queries x rows x dim of top_k; 2^36, or 2^40 on a GPU."),
    ] = Limits.search,
    max_queue: Annotated[
        int, Option(min=1, metavar="N", help="Requests in progress.")
    ] = Limits.queue,
    max_pending: Annotated[
        str, Option(metavar="SIZE", help="Of all their bodies and replies.")
    ] = "1GiB",
    timeout: Annotated[
        float,
        Option(min=0.001, max=1e8, metavar="SECONDS", help="For a slow client, or a silent rank."),
    ] = Limits.seconds,
    dtype: RowDtypeName = None,
    device: RankDevice = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    disk: Disk = None,
) -> None:
    """Serve a checkpoint's tables and model by the Open Inference Protocol, as Triton does.

    Under torchrun, mpirun or srun the ranks share the tables, and rank 0 takes requests. SIGTERM,
    SIGHUP and Ctrl-C finish the requests in progress, and with --writable save.
    """
    limits = Limits(
        _size("--max-body", max_body),
        max_keys,
        _size("--max-reply", max_reply),
        max_queue,
        _size("--max-pending", max_pending),
        timeout,
        max_search,
    )
    settings = Settings(
        [path.absolute() for path in paths],
        host=host,
        port=port,
        grpc_port=grpc_port,
        all_tables_model=all_tables_model,
        predict_model=predict_model,
        trained_scorer=trained_scorer,
        watch=watch and watch.absolute(),
        writable=writable,
        out=out and out.absolute(),
        save_seconds=save_seconds,
        wal=wal,
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        storage=budgets_of(device_memory, host_memory, disk).storage(),
        dtype=row_dtype_of(dtype),
        limits=limits,
    )
    require_serve_extra()
    from heterps.serving.server import serve as run

    allow_many_files()
    logging.basicConfig(stream=sys.stderr, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("heterps").setLevel(logging.INFO)
    join = heterps.init if launched() else heterps.Communicator
    with join(device=device, timeout=timeout, rings=0) as communicator:
        run(settings, communicator, _say)
