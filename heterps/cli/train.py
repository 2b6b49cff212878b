"""`heterps train`: trains a click model on CSV or raw Criteo files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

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
    batch_size: Annotated[int, Option(help="Samples in a step.")] = TrainConfig.batch_size,
    lr: Annotated[float, Option(help="Adagrad's rate, for the embeddings.")] = TrainConfig.lr,
    dense_lr: Annotated[float, Option(help="Adam's rate, for the rest.")] = TrainConfig.dense_lr,
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = TrainConfig.seed,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N; else the GPU if there is one.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a click model, and report its AUC and log loss."""
    # Imported here, so that the other commands do not wait for pyarrow to load.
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
        device=device,
    )
    hints = Hints(label, tuple(ids or ()), tuple(numbers or ()), tuple(ignored or ()))
    if demo:
        if files or valid or test or hints != Hints():
            raise ValueError("--demo generates its own data; give it no files or columns")
        report = run_demo(config)
    elif files:
        report = run_files(files, valid, test, hints, config)
    else:
        raise ValueError("there is nothing to train on; give a FILE, or try --demo")
    typer.echo(report.to_json() if as_json else report.to_text())
