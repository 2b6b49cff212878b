"""The end of a save, once its last row has been read. It touches neither tables nor device."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from heterps.checkpoint.files import File, disk_errors
from heterps.checkpoint.folder import Draft
from heterps.checkpoint.manifest import Manifest, Shard, extra_name
from heterps.checkpoint.parts import PartWriter
from heterps.checkpoint.target import described_error, peers_error
from heterps.comm.job.tree import Tree
from heterps.errors import PeerError
from heterps.records import from_json

Report = dict[str, Any]
"""One rank's shards and other files, as JSON."""


@dataclass
class Commit:
    outline: Manifest
    """It lists no file, and each of its tables has only this rank's shard, with no parts."""
    writer: PartWriter
    draft: Draft | None
    """Rank 0 has it."""

    def report(self, on_progress: Callable[[], object] = tuple) -> Report:
        """Waits until this rank's files are written."""
        self.writer.finish(on_progress)
        shards = [
            dataclasses.asdict(
                dataclasses.replace(table.shards[0], parts=self.writer.parts(number))
            )
            for number, table in enumerate(self.outline.tables)
        ]
        files = {name: dataclasses.asdict(file) for name, file in self.writer.values.items()}
        return {"shards": shards, "files": files}

    def conclude(self, reports: list[Report]) -> Manifest:
        files = {name: File(**file) for report in reports for name, file in report["files"].items()}
        tables = [
            dataclasses.replace(table, shards=[from_json(Shard, r["shards"][at]) for r in reports])
            for at, table in enumerate(self.outline.tables)
        ]
        manifest = dataclasses.replace(
            self.outline,
            tables=tables,
            dense=files.get("dense"),
            optimizer=files.get("optimizer"),
            extras=[files[name] for name in map(extra_name, range(len(files))) if name in files],
            receipts=files.get("receipts"),
            program=files.get("program"),
        )
        if self.draft:
            self.draft.commit(manifest)
        return manifest

    def in_background(
        self, operation: str, tree: Tree | None, held: contextlib.ExitStack
    ) -> Manifest:
        """It raises on all ranks or on none. `held` has the writer and the draft, which it closes.

        Only rank 0 gets the whole manifest, and the others get their outline.
        """
        if tree is None:
            with disk_errors(operation), held:
                return self.conclude([self.report()])
        manifest, errors = self.outline, list[Exception]()

        def attempt(work: Callable[[], Report]) -> Report:
            try:
                with disk_errors(operation):
                    return work()
            except Exception as error:
                errors.append(error)
                self.writer.stop()  # Nothing is still being written once rank 0 discards the draft.
                return {"error": described_error(error)}

        def conclude(reports: list[Report]) -> Report:
            nonlocal manifest
            with held:  # The folder is free by the time that any rank hears.
                for rank, report in enumerate(reports):
                    if "error" in report:
                        return report | {"rank": rank}
                manifest = self.conclude(reports)
            return {}

        with held, contextlib.closing(tree):
            try:
                own = attempt(lambda: self.report(tree.beat))
                outcome = tree.decide(own, lambda reports: attempt(lambda: conclude(reports)))
            except PeerError as error:
                raise PeerError(f"{error} during {operation} in the background") from None
        if "error" in outcome:
            raise errors[0] if errors else peers_error(outcome.get("rank", 0), outcome["error"])
        return manifest
