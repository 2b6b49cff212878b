"""`heterps train`: trains a click model on CSV or raw Criteo files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import heterps
from heterps.cli.options import DeviceMemory, Disk, HostMemory, RankDevice, budgets_of
from heterps.comm.job.launch import launched
from heterps_trainers.config import Request, TrainConfig


def train(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="FILE", help="CSV with a header, or raw Criteo; plain or gzipped."),
    ] = None,
    *,
    valid: Annotated[
        Path | None, Option(help="Rows for early stopping; else a tenth of the training rows.")
    ] = None,
    test: Annotated[Path | None, Option(help="Rows on which the best epoch is scored.")] = None,
    demo: Annotated[bool, Option("--demo", help="Train on a generated log, not files.")] = False,
    label: Annotated[str, Option(metavar="COL", help="The column that holds 0 or 1.")] = "label",
    ids: Annotated[
        list[str] | None, Option("--id", metavar="COL", help="Read each cell of COL as one id.")
    ] = None,
    numbers: Annotated[
        list[str] | None, Option("--number", metavar="COL", help="Read COL as a quantity.")
    ] = None,
    ignored: Annotated[
        list[str] | None, Option("--ignore", metavar="COL", help="Leave COL out of the model.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save the run, and its best epoch, in DIR.")
    ] = None,
    save_every: Annotated[
        int | None,
        Option(metavar="N", help="Save every N steps, not every 5 minutes; and after each epoch."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    init: Annotated[
        Path | None,
        Option(
            metavar="CKPT", help="Start from the model, columns and settings of an earlier run."
        ),
    ] = None,
    model: Annotated[str, Option(help="The model to train.")] = TrainConfig.model,
    dim: Annotated[int, Option(help="Width of each embedding.")] = TrainConfig.dim,
    epochs: Annotated[int, Option(help="Most passes over the data.")] = TrainConfig.epochs,
    patience: Annotated[
        int, Option(help="Stop after this many epochs without a better validation AUC.")
    ] = TrainConfig.patience,
    batch_size: Annotated[
        int, Option(help="Samples in a step, over all ranks.")
    ] = TrainConfig.batch_size,
    lr: Annotated[float, Option(help="Adagrad's rate, for the embeddings.")] = TrainConfig.lr,
    dense_lr: Annotated[float, Option(help="Adam's rate, for the rest.")] = TrainConfig.dense_lr,
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = TrainConfig.seed,
    admit_after: Annotated[
        int, Option(metavar="N", help="An id gets a row once it has been seen N times.")
    ] = TrainConfig.admit_after,
    ttl_steps: Annotated[
        int | None, Option(metavar="N", help="Drop a row after more than N steps without it.")
    ] = TrainConfig.ttl_steps,
    max_rows: Annotated[
        int | None, Option(metavar="N", help="Most rows in each column's table, over all ranks.")
    ] = TrainConfig.max_rows,
    eviction: Annotated[
        str, Option(help="Which rows a full table drops: lru (the stalest) or lfu (the rarest).")
    ] = TrainConfig.eviction,
    allreduce: Annotated[
        str, Option(help="On several ranks, what averages dense gradients: torch or custom.")
    ] = TrainConfig.allreduce,
    device: RankDevice = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    disk: Disk = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a click model, and report its AUC and log loss.

    Under torchrun or mpirun, the ranks share the rows and the tables. With --out, SIGTERM and
    Ctrl-C save before leaving.
    """
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers.learner import DivergedError
    from heterps_trainers.lockstep import InputError
    from heterps_trainers.lookout import StoppedError
    from heterps_trainers.run import run_demo, run_files
    from heterps_trainers.schema import Hints

    config = TrainConfig(
        model=model,
        dim=dim,
        epochs=epochs,
        patience=patience,
        batch_size=batch_size,
        lr=lr,
        dense_lr=dense_lr,
        seed=seed,
        allreduce=allreduce,
        admit_after=admit_after,
        ttl_steps=ttl_steps,
        max_rows=max_rows,
        eviction=eviction,
    )
    given = frozenset(name for name in ("label", *vars(config)) if _is_given(context, name))
    budgets = budgets_of(device_memory, host_memory, disk)
    request = Request(config, given, out, save_every, resume, init, budgets)
    hints = Hints(label, tuple(ids or ()), tuple(numbers or ()), tuple(ignored or ()))
    if demo and (files or valid or test or hints != Hints()):
        raise ValueError("--demo generates its own data; give it no files or columns")
    if not demo and not files:
        raise ValueError("there is nothing to train on; give a FILE, or try --demo")

    join = heterps.init if launched() else heterps.Communicator
    with join(device=device) as communicator:
        try:
            if files:
                report = run_files(files, valid, test, hints, request, communicator)
            else:
                report = run_demo(request, communicator)
            text, status = report.to_json() if as_json else report.to_text(), 0
        except (InputError, DivergedError) as error:  # All ranks raise these, so one can speak.
            text, status = f"heterps: {error}", 1
        except StoppedError as stop:
            text, status = f"heterps: {stop}", 128 + stop.signal
        if communicator.rank == 0:
            typer.echo(text, err=status != 0)
        # A launcher ends all ranks once one fails, which must not be before rank 0 has printed.
        communicator.barrier()
    if status:
        raise typer.Exit(status)


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
