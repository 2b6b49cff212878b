"""A whole run, from files or generated data to a report. All ranks make it together."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import heterps

from .checkpoint_manager import (
    CheckpointManager,
    FolderCheckpointManager,
    MemoryCheckpointManager,
    TemporaryCheckpointManager,
)
from .columns.unknown import UnknownIds
from .config import Request
from .demo import generate_demo
from .disk_reservation import reserve, temporary_folder
from .display import Display
from .feeding.dataset import Dataset, Inputs, read_dataset
from .feeding.parts import Place
from .folder import Folder, check_publishable, check_writable, claim, claim_run
from .input_checks import check_forms, check_labels
from .lockstep import InputError, fitting_together, opening_together, reading_together
from .loop import evaluate, fit
from .metrics_file import check_metrics, write_metrics
from .models import build_model
from .models.base import ClickModel
from .plot import draw
from .publishing import Publisher
from .reading.hints import Hints
from .report import Report, describe_hardware
from .resume_policy import ResumePolicy, Start
from .row_check import RowCheck
from .schema_copy import check_schema_copy, write_schema_copy
from .signal_handler import SignalHandler, StoppedError
from .tiers import measure_tiers


@dataclass(frozen=True)
class _Job:
    """What a run has before it has its rows.

    Attributes:
        reservation: Holds the disk, until it is closed to make way for the model.
        scratch: A temporary folder for the best epoch, if there are budgets and no `--out`.
    """

    request: Request
    hints: Hints
    communicator: heterps.Communicator
    display: Display
    signals: SignalHandler
    resume_policy: ResumePolicy
    reservation: ExitStack
    scratch: Path | None

    @property
    def place(self) -> Place:
        communicator = self.communicator
        return Place(communicator.rank, communicator.world_size, communicator.inner.world_size)


def run_files(inputs: Inputs, request: Request, communicator: heterps.Communicator) -> Report:
    """Trains on click logs."""
    with _open(request, inputs.hints, communicator) as job, ExitStack() as files:
        with (
            job.display.bar("reading"),
            job.signals.interruptible(),
            job.signals.reading() as on_block,
        ):
            dataset = read_dataset(
                inputs,
                files,
                schema=job.resume_policy.schema,
                seed=job.resume_policy.config.seed,
                most_kept=job.resume_policy.config.shuffle_rows,
                place=job.place,
                on_block=on_block,
                sums_tail=request.out is not None,
            )
        check_labels(dataset, communicator)
        return _run(dataset, job)


def run_demo(request: Request, communicator: heterps.Communicator) -> Report:
    """Trains on a generated log."""
    with _open(request, Hints(), communicator) as job:
        job.display.note("The data is synthetic: its scores say nothing about real click logs.")
        demo = generate_demo(job.resume_policy.config.seed, job.place)
        report = _run(demo.dataset, job)
    return replace(report, synthetic=True, best_possible_auc=demo.best_possible_auc)


@contextmanager
def _open(request: Request, hints: Hints, communicator: heterps.Communicator) -> Iterator[_Job]:
    with SignalHandler(communicator) as signals, ExitStack() as claims:
        with reading_together(communicator) as compare_block:
            if request.out and request.publish:
                check_publishable(request.publish, request.out)
            for option, path, take in (
                ("--out", request.out, claim_run),
                ("--publish", request.publish, claim),
            ):
                if path is not None:
                    if communicator.rank == 0:
                        claims.enter_context(take(path, option))
                    compare_block(0)
                    check_writable(path, option)
            if request.out:
                check_metrics(request.out)
            resume_policy = ResumePolicy(request, hints)
        reservation, scratch = claims.enter_context(ExitStack()), None
        if request.budgets:
            reservation.enter_context(reserve(request.budgets, communicator))
            if request.out is None:
                scratch = claims.enter_context(temporary_folder(request.budgets.disk, communicator))
        display = Display(quiet=communicator.rank != 0)
        try:
            yield _Job(
                request, hints, communicator, display, signals, resume_policy, reservation, scratch
            )
            signals.check()  # Else a script that runs day after day would go on to the next.
        except StoppedError as stop:
            raise StoppedError(stop.signal, _describe_saves(resume_policy.folder)) from None
        except InputError as error:
            if not (resume_policy.folder and resume_policy.folder.is_changed):
                raise
            raise InputError(f"{error}. {_describe_saves(resume_policy.folder)}") from None


def _describe_saves(folder: Folder | None) -> str:
    if folder is None:
        return "Nothing is saved without --out."
    if folder.newest and folder.is_changed:
        saves = f"The run is saved in {folder.path}, at {folder.newest.progress}."
    else:
        saves = f"There was nothing new to save in {folder.path}."
    return f"{saves} To go on, run the same command with --resume."


def _start(dataset: Dataset, job: _Job) -> tuple[Start, CheckpointManager]:
    folder, rows, match = job.resume_policy.folder, None, None
    if folder is not None:
        with job.display.bar("reading"), job.signals.interruptible():
            rows = RowCheck(dataset, job.communicator, job.place, job.signals)
            match = job.resume_policy.compare_rows(rows)
            rows.read_ahead()
    with reading_together(job.communicator):
        start = job.resume_policy.start(dataset, rows.checksums if rows else {}, match)
        if folder is not None:
            check_schema_copy(folder.path, dataset.schema)
        publisher = Publisher(job.request.publish) if job.request.publish else None
    for note in start.notes:
        job.display.note(note)
    config = job.resume_policy.config
    if job.scratch is not None:
        return start, TemporaryCheckpointManager(job.scratch, config, start.source)
    if folder is None or rows is None:
        return start, MemoryCheckpointManager(config, start.source)
    return start, FolderCheckpointManager(
        folder, start.run, rows, start.source, job.request.save_every, job.signals, publisher
    )


def _run(dataset: Dataset, job: _Job) -> Report:
    communicator, budgets = job.communicator, job.request.budgets
    start, checkpoints = _start(dataset, job)
    schema, config = dataset.schema, job.resume_policy.config
    if not budgets:
        return _train(build_model(schema, config, communicator), dataset, start, checkpoints, job)
    job.reservation.close()
    with opening_together(budgets, communicator):
        model = build_model(schema, config, communicator, budgets)
    # The disk's files go now: after an error, a launcher may kill this rank as it exits.
    with closing(model.embeddings.comm), fitting_together(budgets, communicator):
        return _train(model, dataset, start, checkpoints, job)


def _train(
    model: ClickModel, dataset: Dataset, start: Start, checkpoints: CheckpointManager, job: _Job
) -> Report:
    communicator, display, config = job.communicator, job.display, job.resume_policy.config
    rows, held_out = dataset.train.total, len(dataset.held_out)
    positives = int(communicator.all_reduce(torch.tensor([dataset.train.positives])))

    display.show_schema(dataset)
    if held_out:
        share = f"{held_out:,} of {rows:,} rows ({held_out / rows:.2%})"
        display.note(f"No --valid file: holding out {share}, chosen by --seed {config.seed}.")
    elif dataset.valid is None:
        display.note("No --valid file, and too few rows to hold out: there is no early stopping.")
    if positives in (0, rows):
        display.note("All training labels are the same, so the model cannot learn to rank.")
    hardware = describe_hardware(str(model.device), communicator.world_size)
    display.note(f"Training {config.model} on {hardware}, in batches of {config.batch_size:,}.")

    saved = job.resume_policy.schema
    with display.bar("training", total=dataset.samples):
        history = fit(
            model,
            dataset,
            config,
            checkpoints=checkpoints,
            signals=job.signals,
            on_start=partial(
                check_forms, model, dataset, start, saved, job.hints.accepted, job.signals
            ),
            on_step=display.show_progress,
            on_epoch=display.end_epoch,
        )
    best, test, unknown = history.best, None, UnknownIds(model)
    if (out := job.request.out) is not None:
        display.note(f"The model of epoch {best.number} is saved in {out}.")
        if communicator.rank == 0:
            write_metrics(out, history)  # A kill may have come between a save and its metrics.
            write_schema_copy(out, dataset.schema)
            if not draw(out, history):
                display.note('For a picture of the run, install heterps with ".[plot]".')
    if dataset.test is not None:
        test = evaluate(model, dataset.test, on_batch=job.signals.poll, unknown=unknown)

    return Report(
        model=config.model,
        device=str(model.device),
        ranks=communicator.world_size,
        seed=config.seed,
        synthetic=False,
        format=dataset.format,
        label=dataset.schema.label,
        features={feature.name: feature.kind.value for feature in dataset.schema.features},
        unused=list(dataset.unused),
        rows=rows,
        positives=positives,
        held_out_rows=held_out,
        keys=model.count_keys(),
        batch_size=config.batch_size or 0,
        epochs=len(history.epochs),
        best_epoch=best.number,
        samples_per_s=dataset.samples
        * len(history.epochs)
        / sum(e.seconds for e in history.epochs),
        valid_auc=best.valid.auc if best.valid else None,
        valid_logloss=best.valid.logloss if best.valid else None,
        test_auc=test.auc if test else None,
        test_logloss=test.logloss if test else None,
        test_unknown_ids=unknown.shares() if test else None,
        tiers=measure_tiers(model) if model.budgets else None,
        table_bytes=sum(tier["bytes"] for tier in model.embeddings.comm.stats()["tiers"].values()),
    )
