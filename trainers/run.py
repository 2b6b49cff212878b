"""A whole run, from files or generated data to a report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .config import TrainConfig
from .dataset import Dataset, read_dataset
from .demo import generate_demo
from .display import Display
from .loop import evaluate, fit
from .models import build_model
from .report import Report
from .schema import Hints


def run_files(
    train: Sequence[Path], valid: Path | None, test: Path | None, hints: Hints, config: TrainConfig
) -> Report:
    """Trains on click logs."""
    display = Display()
    with display.bar("reading"):
        dataset = read_dataset(train, valid, test, hints)
    return _run(dataset, config, display)


def run_demo(config: TrainConfig) -> Report:
    """Trains on a generated log."""
    display = Display()
    display.note("The data is synthetic: its scores say nothing about real click logs.")
    demo = generate_demo(config.seed)
    report = _run(demo.dataset, config, display)
    return replace(report, synthetic=True, best_possible_auc=demo.best_possible_auc)


def _run(dataset: Dataset, config: TrainConfig, display: Display) -> Report:
    rows, positives = len(dataset.train), dataset.train.positives
    model = build_model(dataset.train.features, config)
    dataset = dataset.with_validation(config.seed)
    train, valid = dataset.train, dataset.valid

    display.show_schema(dataset.schema)
    if len(train) < rows:
        display.note(f"No --valid file: holding out {rows - len(train):,} of {rows:,} rows.")
    elif valid is None:
        display.note("No --valid file, and too few rows to hold out: there is no early stopping.")
    if positives in (0, rows):
        display.note("All training labels are the same, so the model cannot learn to rank.")
    display.note(f"Training {config.model} on {model.device}.")

    with display.bar("epoch 1", total=len(train)):
        history = fit(
            model, train, valid, config, on_step=display.advance, on_epoch=display.end_epoch
        )
    best = history.best
    test = None if dataset.test is None else evaluate(model, dataset.test)

    return Report(
        model=config.model,
        device=str(model.device),
        seed=config.seed,
        synthetic=False,
        features={feature.name: feature.kind.value for feature in dataset.schema.features},
        rows=rows,
        positives=positives,
        held_out_rows=rows - len(train),
        keys=model.count_keys(),
        epochs=len(history.epochs),
        best_epoch=best.number,
        samples_per_s=len(train) * len(history.epochs) / sum(e.seconds for e in history.epochs),
        valid_auc=best.valid.auc if best.valid else None,
        valid_logloss=best.valid.logloss if best.valid else None,
        test_auc=test.auc if test else None,
        test_logloss=test.logloss if test else None,
    )
