"""The model that one version scores with, and whether it may follow the served one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heterps.checkpoint import tree
from heterps.checkpoint.files import map_file
from heterps.checkpoint.reader import Checkpoint
from heterps.errors import CheckpointError, ServerError
from heterps.program.graph import Graph, ReadFeature, TableRead
from heterps.serving.catalog import Catalog
from heterps.serving.model_lookups import described
from heterps.serving.program_scorer import ProgramScorer
from heterps.serving.scorer import Scorer
from heterps.serving.settings import Settings
from heterps.table.config import CVM_COLUMNS, TableConfig

LookUp = Callable[[str, Any], Tensor]
"""From a described read and a batch to the rows that are being served."""

_NO_PROGRAM = "it holds no program; save it with example="
_STALE = (
    "it is an earlier checkpoint's, and holds state that this delta cannot bring up to date; save "
    "the delta with example="
)


def _lookup(catalog: Catalog, look_up: LookUp, read: TableRead) -> Callable[[Any], Tensor]:
    return functools.partial(look_up, described(read, catalog))


def _bags(
    catalog: Catalog, look_up: LookUp, configs: Sequence[TableConfig]
) -> Callable[[Any], Tensor]:
    features = [
        ReadFeature(feature, config.name, config.pooling, width)  # type: ignore[arg-type]
        for config in configs
        for width in [catalog.width(config.name) + CVM_COLUMNS * (config.pooling == "cvm")]
        for feature in config.features or ()
    ]
    return _lookup(catalog, look_up, TableRead(features, pooled=True))


class ServedModel:
    """A version's scorer, or why it has none. Its rows can be served either way.

    Attributes:
        program: The stored file, which a delta that has none goes on with.
        problem: Why there is no scorer.
        is_relied_on: Whether later versions must score as this one does. A model of the trainer
            scores without having been asked to, so that holds only once a request has used it.
    """

    scorer: Scorer | None = None
    problem, joins_requests = _NO_PROGRAM, True

    def __init__(
        self,
        checkpoint: Checkpoint,
        earlier_program: memoryview | None,
        catalog: Catalog,
        settings: Settings,
        device: torch.device,
        look_up: LookUp,
    ) -> None:
        """Raises CheckpointError only for a damaged file."""
        self._name, manifest = settings.predict_model, checkpoint.manifest
        mapped = functools.partial(map_file, checkpoint.folder)
        self.program = mapped(manifest.program) if manifest.program else earlier_program
        self.is_relied_on = self.program is not None
        is_trainers = self.program is None and settings.trained_scorer and checkpoint.is_trainers()
        self.is_expected = bool(self.program is not None or is_trainers)
        if not self.is_expected:
            return
        dense_file = mapped(manifest.dense) if manifest.dense else None
        try:
            if self._name in catalog.tables:
                raise ValueError("a table has that name; give another with --predict-model")
            dense = {} if dense_file is None else tree.unpack(dense_file, lambda tensor: tensor)
            if self.program is not None:
                graph = Graph.from_stored(tree.unpack(self.program, torch.clone))
                if manifest.program is None and not graph.takes_other_weights:
                    raise ValueError(_STALE)
                self.joins_requests = graph.rows is not None
                lookups = functools.partial(_lookup, catalog, look_up)
                self.scorer = ProgramScorer(graph, dense, device, lookups, settings.limits)
            elif settings.trained_scorer is not None:
                bags = functools.partial(_bags, catalog, look_up)
                self.scorer = settings.trained_scorer(checkpoint.extra(), dense, device, bags)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # It may be from a later heterps, or from an earlier torch.
            self.problem = f"its program cannot run: {str(error) or repr(error):.400}"
        if self.scorer is not None:
            self.datatypes = {output.name: output.datatype for output in self.scorer.outputs}

    def required_scorer(self) -> Scorer:
        if self.scorer is None:
            raise ServerError(404, f"this version does not score, since {self.problem}")
        return self.scorer

    def require_signature_of(self, served: "ServedModel") -> None:
        """Raises unless each request that `served` can score is scored here too."""
        if served.scorer is None or not served.is_relied_on:
            return
        self.is_relied_on = True
        if self.scorer is None:
            raise CheckpointError(f"the clients of {self._name!r} would fail, since {self.problem}")
        changed = {*served.scorer.inputs} ^ {*self.scorer.inputs}
        if changed := changed | {*served.scorer.outputs} - {*self.scorer.outputs}:
            raise CheckpointError(
                f"its model differs in {min(changed).name!r}, so the clients of {self._name!r} "
                "would fail; to serve it, restart the server with it as CKPT"
            )
