"""Decides whether a run is new, resumed or built on another's model, and with which settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .config import FIXED_IN_MODEL, FIXED_IN_RUN, Request, TrainConfig, describe_setting
from .feeding.dataset import CHECKED_ROWS, Dataset
from .folder import Folder
from .progress import Progress
from .reading.schema import Hints, conform_schema
from .record import Record


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        run: The run, as of then.
        source: The checkpoint that holds its weights, unless they are new.
        notes: What the user should know of it.
    """

    run: Record
    source: Path | None
    notes: list[str]


class Origin:
    """What the checkpoints say of a run. Whatever can be refused before reading the rows, is.

    Attributes:
        folder: That of `--out`, if any.
        config: The settings that were given, and the checkpoint's for the rest.
        schema: The checkpoint's, if there is one.
    """

    def __init__(self, request: Request, hints: Hints) -> None:
        self._request, out, init = request, request.out, request.init
        self.folder = None if out is None else Folder(out)
        self._earlier = earlier = self.folder.newest if self.folder else None
        in_place = bool(earlier and out and init and init.exists() and init.samefile(out))
        # A folder that is both --init and --out takes one run after another.
        self._may_be_new = earlier is None or (in_place and earlier.is_finished)
        self._init = None if init is None or (earlier and in_place) else Folder(init)
        if not request.resume and not self._may_be_new:
            what = "a finished" if earlier and earlier.is_finished else "an unfinished"
            raise ValueError(
                f"{out} holds {what} run; pass --resume to go on with it, or give another --out"
            )

        self._base = earlier or (self._init.model("--init") if self._init else None)
        self.config, self.schema = request.config, None
        if self._base is not None:
            given = {name: getattr(request.config, name) for name in request.given}
            self.config = replace(self._base.config, **given)
            fixed = FIXED_IN_MODEL if self._may_be_new else FIXED_IN_RUN
            self._check_settings(self._base.config, fixed)
            self.schema = conform_schema(self._base.schema, hints)
        if self.folder and earlier:
            self._check_earlier(self.folder, earlier)

    def start(self, dataset: Dataset, checksums: dict[str, int]) -> Start:
        """Returns where the run starts, given its rows."""
        self.config = self.config.for_samples(dataset.samples)
        schema, fingerprint = dataset.schema, dataset.fingerprint
        request, earlier, base = self._request, self._earlier, self._base
        if base is not None and schema.names != base.schema.names:
            raise ValueError(
                f"the model in {self._base_path} reads other columns; give it files that have them"
            )
        is_same = earlier and (earlier.checksums, earlier.fingerprint) == (checksums, fingerprint)
        is_new = self._may_be_new and not (request.resume and is_same)
        if self.folder and earlier and not is_new:
            self._check_settings(earlier.config, FIXED_IN_RUN)
            self._check_rows(earlier, checksums)
            run = replace(earlier, config=self.config, schema=schema, fingerprint=fingerprint)
            doubt = (
                "The training files are not those that the run last had. Their labels and first "
                f"{CHECKED_ROWS:,} rows are the same; other changes go unchecked."
            )
            notes = [doubt] * (not is_same) + [self._describe_resume(run)]
            return Start(run, self.folder.newest_path, notes)

        notes = []
        if request.resume and earlier is None:
            notes.append(f"Nothing is saved in {request.out} yet: starting from the beginning.")
        if base is not None:
            notes.append(f"Going on from the model in {request.init}{self._describe_inherited()}.")
        if self._init and self._init.newest and not self._init.newest.is_finished:
            notes.append(f"The run in {request.init} is unfinished; --resume would finish it.")
        run = Record(self.config, schema, checksums, base.identity if base else None, Progress())
        return Start(replace(run, fingerprint=fingerprint), request.init, notes)

    @property
    def _base_path(self) -> Path | None:
        return self._request.out if self._earlier else self._request.init

    def _check_settings(self, saved: TrainConfig, names: Sequence[str]) -> None:
        for name in names:
            if getattr(self.config, name) != getattr(saved, name):
                remedy = (
                    "train a new model, in another --out and without --init"
                    if name in FIXED_IN_MODEL
                    else f"start a new run from its model, with {self._new_run()}"
                )
                raise ValueError(
                    f"{self._base_path} was trained with {describe_setting(saved, name)}, and "
                    f"cannot go on with {describe_setting(self.config, name)}; leave the option "
                    f"out, or {remedy}"
                )

    def _check_rows(self, earlier: Record, checksums: dict[str, int]) -> None:
        for name in ("training", "validation"):
            if checksums.get(name) != earlier.checksums.get(name):
                raise ValueError(
                    f"the run in {self._request.out} had other {name} rows; to resume it, give it "
                    f"the same files in the same order. To train its model on new files, use "
                    f"{self._new_run()}"
                )

    def _check_earlier(self, folder: Folder, earlier: Record) -> None:
        # The model of --init is not needed again, so it may have been removed.
        if self._init and self._init.best and self._init.best.identity != earlier.parent:
            raise ValueError(
                f"the run in {folder.path} did not start from the model in {self._init.path}; "
                "leave --init out to resume it, or give another --out"
            )
        if earlier.progress.epochs and not (
            folder.best
            and folder.best.identity == earlier.identity
            and folder.best.progress.best.number == earlier.progress.best.number
        ):
            raise ValueError(
                f"{folder.path} no longer holds its run's best epoch; put that back, or go on from "
                f"what is left, with --init {folder.newest_path} and another --out"
            )

    def _new_run(self) -> str:
        folder = self.folder
        path = folder and (folder.path if folder.best else folder.newest_path)
        return f"--init {path} and another --out"

    def _describe_resume(self, run: Record) -> str:
        if not run.is_finished:
            return f"Resuming the run in {self._request.out} at {run.progress}."
        limit = "--epochs" if len(run.progress.epochs) >= run.config.epochs else "--patience"
        return f"The run in {self._request.out} is finished; a higher {limit} would go on with it."

    def _describe_inherited(self) -> str:
        inherited = [
            describe_setting(self.config, name)
            for name, value in vars(self.config).items()
            if name not in self._request.given and value != getattr(TrainConfig, name)
        ]
        return f", with its {', '.join(inherited)}" if inherited else ""
