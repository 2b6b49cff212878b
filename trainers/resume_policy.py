"""Decides whether a run is new, resumed or built on another's model, and with which settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .config import FIXED_IN_MODEL, FIXED_IN_RUN, Request, TrainConfig, describe_setting
from .feeding.dataset import Dataset
from .folder import Folder
from .paths import AnyPath
from .progress import Progress
from .reading.hints import Hints, conform_schema
from .record import Record
from .row_check import Match, RowCheck


@dataclass(frozen=True)
class Start:
    """Where a run starts.

    Attributes:
        run: The run, as of then.
        source: The checkpoint that holds its weights, unless they are new.
        notes: What the user should know of it.
    """

    run: Record
    source: AnyPath | None
    notes: list[str]


class ResumePolicy:
    """What the checkpoints say of a run. Whatever can be refused before reading the rows, is.

    Attributes:
        folder: That of `--out`, if any.
        config: The settings that were given, and the checkpoint's for the rest.
        schema: The checkpoint's, if there is one.
    """

    def __init__(self, request: Request, hints: Hints) -> None:
        self._request, out, init = request, request.out, request.init
        self.folder = None if out is None else Folder(out)
        if self.folder:
            self.folder.check_latest()
        self._earlier = earlier = self.folder.newest if self.folder else None
        in_place = bool(earlier and out and init and _is_same_folder(init, out))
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

    def compare_rows(self, rows: RowCheck) -> Match | None:
        """Compares them with those of the run that may be resumed, if any. All ranks call it."""
        return rows.compare(self._earlier) if self._earlier and self._request.resume else None

    def start(self, dataset: Dataset, checksums: dict[str, int], match: Match | None) -> Start:
        """Returns where the run starts, given its rows and what `compare_rows` has found."""
        self.config = self.config.for_samples(dataset.samples)
        schema = dataset.schema
        earlier, base = self._earlier, self._base
        if base is not None and schema.names != base.schema.names:
            raise ValueError(
                f"the model in {self._base_path} reads other columns; give it files that have them"
            )
        is_new = self._may_be_new and match is not Match.SAME
        if self.folder and earlier and not is_new:
            self._check_settings(earlier.config, FIXED_IN_RUN)
            self._check_rows(earlier, match)
            run = replace(earlier, config=self.config, schema=schema, server_save=None)
            start = self._resume(self.folder, run)
        else:
            parent = base.identity if base else None
            start = self._begin(Record(self.config, schema, checksums, parent, Progress()))
        return self._keep_server_writes(self.folder, start) if self.folder else start

    def _resume(self, folder: Folder, run: Record) -> Start:
        """If a server has written to the best epoch, the steps after that are made again."""
        source, notes = folder.newest_path, []
        is_loaded = folder.server_save(folder.path) in (None, run.server_save_loaded)
        if folder.best and source == folder.latest and not is_loaded and not run.is_finished:
            # Until a run with --init has ended an epoch, the best is the model that it began from.
            progress = folder.best.progress if run.progress.epochs else Progress()
            run, source = replace(run, progress=progress), folder.path
            notes.append(
                f"A writable server has saved over {folder.path}. To keep its writes, the run goes "
                f"on from there, and not from {folder.latest}."
            )
        if run.fingerprint is not None:
            notes.append(
                "The run was saved by an earlier heterps, which recorded only the labels of a long "
                "log's later rows, and samples of its files. Those are the same."
            )
        return Start(replace(run, fingerprint=None), source, [*notes, self._describe_resume(run)])

    def _keep_server_writes(self, folder: Folder, start: Start) -> Start:
        """The run will replace both checkpoints, so it must go on from what a server has saved."""
        if start.source != folder.latest and folder.server_save(folder.latest):
            raise ValueError(
                f"a writable server has saved to {folder.latest}, and this run would replace that "
                f"without its writes; move it away, or use --init {folder.latest} and another --out"
            )
        if start.source == folder.latest:
            return start
        run = replace(start.run, server_save_loaded=folder.server_save(folder.path))
        return replace(start, run=run)

    def _begin(self, run: Record) -> Start:
        request, earlier, base = self._request, self._earlier, self._base
        notes = []
        if request.resume and earlier is None:
            notes.append(f"Nothing is saved in {request.out} yet: starting from the beginning.")
        if base is not None:
            notes.append(f"Going on from the model in {request.init}{self._describe_inherited()}.")
        if self._init and self._init.newest and not self._init.newest.is_finished:
            notes.append(f"The run in {request.init} is unfinished; --resume would finish it.")
        return Start(run, request.init, notes)

    @property
    def _base_path(self) -> AnyPath | None:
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

    def _check_rows(self, earlier: Record, match: Match | None) -> None:
        if match is Match.SAME:
            return
        if match is Match.UNKNOWN:
            why = (
                "by an earlier heterps"
                if earlier.tail is None
                else "before it had read all its rows"
            )
            problem = (
                f"had other training files, and was saved {why}, so it cannot tell whether these "
                "hold the same rows; to resume it, give it those files, unchanged"
            )
        else:
            name = "validation" if match is Match.OTHER_VALIDATION else "training"
            problem = (
                f"had other {name} rows; to resume it, give it the same files in the same order"
            )
        raise ValueError(
            f"the run in {self._request.out} {problem}. To train its model on new files, use "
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


def _is_same_folder(one: AnyPath, other: AnyPath) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return one.exists() and one.samefile(other)
    return one == other
