"""A whole run, from files or generated data to a report. All ranks make it together."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import heterps

from .checksum import checksum
from .config import Request
from .dataset import Dataset, read_dataset
from .demo import generate_demo
from .display import Display
from .folder import Folder, check_writable, claim
from .keeper import FolderKeeper, Keeper, MemoryKeeper, ScratchKeeper
from .lockstep import fitting_together, opening_together, reading_together
from .lookout import Lookout, StoppedError
from .loop import evaluate, fit
from .models import ClickModel, build_model
from .origin import Origin
from .report import Report, describe_hardware
from .schema import Hints
from .scratch import reserve, temporary_folder
from .share import Place
from .tiers import measure_tiers


@dataclass(frozen=True)
class _Job:
    """What a run has before it has its rows.

    Attributes:
        reservation: Holds the disk, until it is closed to make way for the model.
        scratch: A temporary folder for the best epoch, if there are budgets and no `--out`.
    """

    request: Request
    communicator: heterps.Communicator
    display: Display
    lookout: Lookout
    origin: Origin
    reservation: ExitStack
    scratch: Path | None

    @property
    def place(self) -> Place:
        return Place(self.communicator.rank, self.communicator.world_size)


def run_files(
    train: Sequence[Path],
    valid: Path | None,
    test: Path | None,
    hints: Hints,
    request: Request,
    communicator: heterps.Communicator,
) -> Report:
    """Trains on click logs."""
    with _open(request, hints, communicator) as job:
        with (
            job.display.bar("reading"),
            job.lookout.nothing_to_lose(),
            reading_together(communicator) as meet,
        ):

            def on_block(its_checksum: int) -> None:
                meet(its_checksum)
                job.lookout.check()

            dataset = read_dataset(
                train, valid, test, job.origin.schema or hints, place=job.place, on_block=on_block
            )
        return _run(dataset, job)


def run_demo(request: Request, communicator: heterps.Communicator) -> Report:
    """Trains on a generated log."""
    with _open(request, Hints(), communicator) as job:
        job.display.note("The data is synthetic: its scores say nothing about real click logs.")
        demo = generate_demo(job.origin.config.seed, job.place)
        report = _run(demo.dataset, job)
    return replace(report, synthetic=True, best_possible_auc=demo.best_possible_auc)


@contextmanager
def _open(request: Request, hints: Hints, communicator: heterps.Communicator) -> Iterator[_Job]:
    with Lookout(communicator) as lookout, ExitStack() as claims:
        with reading_together(communicator) as meet:
            if request.out is not None:
                if communicator.rank == 0:
                    claims.enter_context(claim(request.out))
                meet(0)
                check_writable(request.out)
            origin = Origin(request, hints)
        reservation, scratch = claims.enter_context(ExitStack()), None
        if request.budgets:
            reservation.enter_context(reserve(request.budgets, communicator))
            if request.out is None:
                scratch = claims.enter_context(temporary_folder(request.budgets.disk, communicator))
        display = Display(quiet=communicator.rank != 0)
        try:
            yield _Job(request, communicator, display, lookout, origin, reservation, scratch)
            lookout.check()  # Else a script that runs day after day would go on to the next.
        except StoppedError as stop:
            raise StoppedError(stop.signal, _describe_saves(origin.folder)) from None


def _describe_saves(folder: Folder | None) -> str:
    if folder is None:
        return "Nothing is saved without --out."
    if folder.newest and folder.is_changed:
        saves = f"The run is saved in {folder.path}, at {folder.newest.progress}."
    else:
        saves = f"There was nothing new to save in {folder.path}."
    return f"{saves} To go on, run the same command with --resume."


def _choose_keeper(dataset: Dataset, job: _Job) -> Keeper:
    folder, checksums = job.origin.folder, {}
    if folder is not None:
        logs = {"training": dataset.train, "validation": dataset.valid}
        checksums = {name: checksum(log, job.communicator) for name, log in logs.items() if log}
    with reading_together(job.communicator):
        start = job.origin.start(dataset.schema, checksums)
    for note in start.notes:
        job.display.note(note)
    if job.scratch is not None:
        return ScratchKeeper(job.scratch, job.origin.config, start.source)
    if folder is None:
        return MemoryKeeper(start.source)
    return FolderKeeper(folder, start.run, start.source, job.request.save_every, job.lookout)


def _run(dataset: Dataset, job: _Job) -> Report:
    communicator, budgets = job.communicator, job.request.budgets
    keeper = _choose_keeper(dataset, job)
    features, config = dataset.train.own.features, job.origin.config
    if not budgets:
        return _train(build_model(features, config, communicator), dataset, keeper, job)
    job.reservation.close()
    with opening_together(budgets, communicator):
        model = build_model(features, config, communicator, budgets)
    # The disk's files go now: after an error, a launcher may kill this rank as it exits.
    with closing(model.embeddings.comm), fitting_together(budgets, communicator):
        return _train(model, dataset, keeper, job)


def _train(model: ClickModel, dataset: Dataset, keeper: Keeper, job: _Job) -> Report:
    communicator, display, config = job.communicator, job.display, job.origin.config
    rows = dataset.train.total
    positives = int(communicator.all_reduce(torch.tensor([dataset.train.own.positives])))
    dataset = dataset.with_validation(config.seed)
    train, valid = dataset.train, dataset.valid

    display.show_schema(dataset.schema, dataset.unused)
    if train.total < rows:
        display.note(f"No --valid file: holding out {rows - train.total:,} of {rows:,} rows.")
    elif valid is None:
        display.note("No --valid file, and too few rows to hold out: there is no early stopping.")
    if positives in (0, rows):
        display.note("All training labels are the same, so the model cannot learn to rank.")
    hardware = describe_hardware(str(model.device), communicator.world_size)
    display.note(f"Training {config.model} on {hardware}.")

    with display.bar("training", total=train.total):
        history = fit(
            model,
            train,
            valid,
            config,
            keeper=keeper,
            lookout=job.lookout,
            on_step=display.show_progress,
            on_epoch=display.end_epoch,
        )
    best, test = history.best, None
    if job.request.out is not None:
        display.note(f"The model of epoch {best.number} is saved in {job.request.out}.")
    if dataset.test is not None:
        test = evaluate(model, dataset.test, on_batch=job.lookout.glance)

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
        tiers=measure_tiers(model) if model.budgets else None,
    )
