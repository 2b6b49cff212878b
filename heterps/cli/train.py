"""`heterps train`: trains a click model on CSV or raw Criteo files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import heterps
from heterps.comm.job.launch import launched
from heterps_trainers.config import TrainConfig


def train(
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
    allreduce: Annotated[
        str, Option(help="On several ranks, what averages dense gradients: torch or custom.")
    ] = TrainConfig.allreduce,
    device: Annotated[
        str | None,
        Option(help="cpu, cuda (this rank's GPU) or cuda:N; else a GPU if there is one."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a click model, and report its AUC and log loss.

    Under torchrun or mpirun, the ranks share the rows and the tables.
    """
    # Imported here, so that the other commands do not wait for pyarrow to load.
    from heterps_trainers.lockstep import InputError
    from heterps_trainers.loop import DivergedError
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
    )
    hints = Hints(label, tuple(ids or ()), tuple(numbers or ()), tuple(ignored or ()))
    if demo and (files or valid or test or hints != Hints()):
        raise ValueError("--demo generates its own data; give it no files or columns")
    if not demo and not files:
        raise ValueError("there is nothing to train on; give a FILE, or try --demo")

    join = heterps.init if launched() else heterps.Communicator
    with join(device=device) as communicator:
        try:
            if files:
                report = run_files(files, valid, test, hints, config, communicator)
            else:
                report = run_demo(config, communicator)
            text, failed = report.to_json() if as_json else report.to_text(), False
        except (InputError, DivergedError) as error:  # All ranks raise these, so one can speak.
            text, failed = f"heterps: {error}", True
        if communicator.rank == 0:
            typer.echo(text, err=failed)
        # A launcher ends all ranks once one fails, which must not be before rank 0 has printed.
        communicator.barrier()
    if failed:
        raise typer.Exit(1)
