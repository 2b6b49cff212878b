"""A whole run, from files or generated data to a report. All ranks make it together."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import heterps

from .config import TrainConfig
from .dataset import Dataset, read_dataset
from .demo import generate_demo
from .display import Display
from .lockstep import reading_together
from .loop import evaluate, fit
from .models import build_model
from .report import Report, describe_hardware
from .schema import Hints
from .share import Place


def run_files(
    train: Sequence[Path],
    valid: Path | None,
    test: Path | None,
    hints: Hints,
    config: TrainConfig,
    communicator: heterps.Communicator,
) -> Report:
    """Trains on click logs."""
    display = Display(quiet=communicator.rank != 0)
    place = Place(communicator.rank, communicator.world_size)
    with display.bar("reading"), reading_together(communicator) as meet:
        dataset = read_dataset(train, valid, test, hints, place=place, on_block=meet)
    return _run(dataset, config, communicator, display)


def run_demo(config: TrainConfig, communicator: heterps.Communicator) -> Report:
    """Trains on a generated log."""
    display = Display(quiet=communicator.rank != 0)
    display.note("The data is synthetic: its scores say nothing about real click logs.")
    demo = generate_demo(config.seed, Place(communicator.rank, communicator.world_size))
    report = _run(demo.dataset, config, communicator, display)
    return replace(report, synthetic=True, best_possible_auc=demo.best_possible_auc)


def _run(
    dataset: Dataset, config: TrainConfig, communicator: heterps.Communicator, display: Display
) -> Report:
    rows = dataset.train.total
    positives = int(communicator.all_reduce(torch.tensor([dataset.train.own.positives])))
    model = build_model(dataset.train.own.features, config, communicator)
    dataset = dataset.with_validation(config.seed)
    train, valid = dataset.train, dataset.valid

    display.show_schema(dataset.schema)
    if train.total < rows:
        display.note(f"No --valid file: holding out {rows - train.total:,} of {rows:,} rows.")
    elif valid is None:
        display.note("No --valid file, and too few rows to hold out: there is no early stopping.")
    if positives in (0, rows):
        display.note("All training labels are the same, so the model cannot learn to rank.")
    hardware = describe_hardware(str(model.device), communicator.world_size)
    display.note(f"Training {config.model} on {hardware}.")

    with display.bar("epoch 1", total=train.total):
        history = fit(
            model, train, valid, config, on_step=display.advance, on_epoch=display.end_epoch
        )
    best = history.best
    test = None if dataset.test is None else evaluate(model, dataset.test)

    return Report(
        model=config.model,
        device=str(model.device),
        ranks=communicator.world_size,
        seed=config.seed,
        synthetic=False,
        features={feature.name: feature.kind.value for feature in dataset.schema.features},
        rows=rows,
        positives=positives,
        held_out_rows=rows - train.total,
        keys=model.count_keys(),
        epochs=len(history.epochs),
        best_epoch=best.number,
        samples_per_s=train.total * len(history.epochs) / sum(e.seconds for e in history.epochs),
        valid_auc=best.valid.auc if best.valid else None,
        valid_logloss=best.valid.logloss if best.valid else None,
        test_auc=test.auc if test else None,
        test_logloss=test.logloss if test else None,
    )
