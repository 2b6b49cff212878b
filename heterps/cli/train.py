"""`heterps train`: trains a click model on click logs."""

from dataclasses import fields
from typing import Annotated

import typer
from typer import Argument, Option

import heterps
from heterps.cli.log_options import Accepted, Columns, Decimal, Encoding, FormatName
from heterps.cli.options import (
    AsJson,
    DeviceMemory,
    Disk,
    HostMemory,
    PathOrUrl,
    RankDevice,
    budgets_of,
    path_or_url,
)
from heterps.comm.job.launch import launched
from heterps_trainers.config import MODEL_NAMES, Request, TrainConfig


def train(
    context: typer.Context,
    files: Annotated[
        list[PathOrUrl] | None,
        Argument(
            parser=path_or_url, metavar="FILE", help="Click logs: files, folders or patterns."
        ),
    ] = None,
    *,
    valid: Annotated[
        list[PathOrUrl] | None,
        Option(
            parser=path_or_url,
            metavar="FILE",
            help="Rows for early stopping; else some training rows.",
        ),
    ] = None,
    test: Annotated[
        list[PathOrUrl] | None,
        Option(parser=path_or_url, metavar="FILE", help="Rows on which the best epoch is scored."),
    ] = None,
    demo: Annotated[bool, Option("--demo", help="Train on a generated log, not files.")] = False,
    format: FormatName = None,
    columns: Columns = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    schema: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="FILE",
            help="Read the columns as this schema.toml says, with no guess.",
        ),
    ] = None,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="COL", help="The column to predict; else its name must tell."),
    ] = None,
    positives: Annotated[
        list[str] | None,
        Option("--positive", metavar="VALUE", help="This label is a click; may be repeated."),
    ] = None,
    positive_from: Annotated[
        float | None, Option(metavar="N", help="A label of N or more is a click, as for ratings.")
    ] = None,
    ids: Annotated[
        list[str] | None, Option("--id", metavar="COL", help="Read each cell of COL as one id.")
    ] = None,
    numbers: Annotated[
        list[str] | None, Option("--number", metavar="COL", help="Read COL as a quantity.")
    ] = None,
    lists: Annotated[
        list[str] | None,
        Option("--list", metavar="COL", help="Read each cell of COL as several ids."),
    ] = None,
    ignored: Annotated[
        list[str] | None, Option("--ignore", metavar="COL", help="Leave COL out of the model.")
    ] = None,
    accepted: Accepted = None,
    out: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="DIR",
            help="Save the run, its best epoch and its metrics in DIR.",
        ),
    ] = None,
    save_every: Annotated[
        int | None,
        Option(metavar="N", help="Save every N steps, not every 5 minutes; and after each epoch."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    init: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="CKPT",
            help="Start from the model, columns and settings of an earlier run.",
        ),
    ] = None,
    publish: Annotated[
        PathOrUrl | None,
        Option(
            parser=path_or_url,
            metavar="DIR",
            help="Also write each best epoch in DIR, as a delta for servers.",
        ),
    ] = None,
    model: Annotated[str, Option(help=f"One of {', '.join(MODEL_NAMES)}.")] = TrainConfig.model,
    dim: Annotated[int, Option(help="Width of each embedding.")] = TrainConfig.dim,
    hidden: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Widths of the hidden layers; else the model's own."),
    ] = TrainConfig.hidden,
    epochs: Annotated[int, Option(help="Most passes over the data.")] = TrainConfig.epochs,
    patience: Annotated[
        int, Option(help="Stop after this many epochs without a better validation AUC.")
    ] = TrainConfig.patience,
    batch_size: Annotated[
        int | None,
        Option(help="Samples in a step, over all ranks; else 512, or more for a large log."),
    ] = TrainConfig.batch_size,
    shuffle_rows: Annotated[
        int, Option(metavar="N", help="Consecutive rows that are held in memory and shuffled.")
    ] = TrainConfig.shuffle_rows,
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
    precision: Annotated[
        str, Option(help="fp32, or bf16 to train the dense layers in mixed precision.")
    ] = TrainConfig.precision,
    allreduce: Annotated[
        str, Option(help="On several ranks, what averages dense gradients: torch or custom.")
    ] = TrainConfig.allreduce,
    device: RankDevice = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    disk: Disk = None,
    as_json: AsJson = False,
) -> None:
    """Train a click model, and report its AUC and log loss.

    Under torchrun, mpirun or srun, the ranks share the rows and the tables. With --out, SIGTERM,
    SIGHUP and Ctrl-C save before leaving.
    """
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers.columns.schema_file import read_schema
    from heterps_trainers.display import ErrorStream
    from heterps_trainers.feeding.dataset import Inputs
    from heterps_trainers.learner import DivergedError
    from heterps_trainers.lockstep import InputError
    from heterps_trainers.reading.formats import Options, column_name
    from heterps_trainers.reading.hints import Hints
    from heterps_trainers.run import run_demo, run_files
    from heterps_trainers.signal_handler import StoppedError

    settings = {field.name: context.params[field.name] for field in fields(TrainConfig)}
    config = TrainConfig(**settings)
    given = frozenset(name for name in settings if _is_given(context, name))
    budgets = budgets_of(device_memory, host_memory, disk)
    request = Request(config, given, out, save_every, resume, init, budgets, publish)
    if len({*map(column_name, labels or ())}) > 1:
        raise ValueError(
            "--label is given for several columns, and a model has one label; give one, and pass "
            "the others to --ignore, so that they do not become features"
        )
    hints = Hints(
        labels[0] if labels else None,
        ids or (),
        numbers or (),
        lists or (),
        ignored or (),
        positive_from,
        positives or (),
        read_schema(schema) if schema else None,
        frozenset(map(column_name, accepted or ())),
    )
    options = Options.parse(format, columns, decimal, encoding)
    inputs = Inputs(files or (), valid or (), test or (), hints, options)
    if demo and inputs != Inputs(()):
        raise ValueError("--demo generates its own data; give it no files or columns")
    if not demo and not files:
        raise ValueError("there is nothing to train on; give a FILE, or try --demo")

    join = heterps.init if launched() else heterps.Communicator
    with join(device=device) as communicator:
        try:
            if files:
                report = run_files(inputs, request, communicator)
            else:
                report = run_demo(request, communicator)
            text, status = report.to_json() if as_json else report.to_text(), 0
        except (InputError, DivergedError) as error:  # All ranks raise these, so one can speak.
            text, status = f"heterps: {error}", 1
        except StoppedError as stop:
            text, status = f"heterps: {stop}", 128 + stop.signal
        if communicator.rank == 0 and status:
            ErrorStream().write(f"{text}\n")
        elif communicator.rank == 0:
            typer.echo(text)
        # A launcher ends all ranks once one fails, which must not be before rank 0 has printed.
        communicator.barrier()
    if status:
        raise typer.Exit(status)


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
