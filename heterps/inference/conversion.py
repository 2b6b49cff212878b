"""`for_inference`: reads a model's tables whole, and builds the copy that holds them."""

from typing import NamedTuple

import torch
from torch import Tensor

from heterps.engine.engine import Engine, job_guard, local_guard
from heterps.engine.front import engine_of
from heterps.engine.whole import take_whole
from heterps.errors import CapacityError, StateError
from heterps.inference.copying import with_stand_ins
from heterps.inference.description import describe
from heterps.inference.sorted_tables import SortedTables
from heterps.inference.stand_ins import (
    InferenceEmbedding,
    InferenceEmbeddingBagCollection,
    InferenceEmbeddingCollection,
    InferenceModule,
)
from heterps.nn.modules import Embedding, TableModule
from heterps.table import snapshot
from heterps.table.config import counts_clicks, vector_width
from heterps.table.quantize import RowDtype, row_dtype
from heterps.table.snapshot import Snapshot


@torch.inference_mode(False)
def for_inference(model: torch.nn.Module, *, dtype: RowDtype | None = None) -> torch.nn.Module:
    """A copy of the model in `eval()`, whose tables are plain torch modules that hold all rows.

    It gives what the model gives in `eval()`, and can be exported with `torch.export`, AOTInductor
    or ONNX. It shares no tensor with the model. One rank may call it alone, as for `state_dict()`.

    Args:
        model: Any module, which may be wrapped by DDP or `torch.compile`.
        dtype: How rows are stored: `torch.float32`, `torch.float16` or `torch.bfloat16`; or
            `torch.int8` or `"int4"`, with a scale and an offset for each row. By default, each
            table keeps its own. It does not change the dtype of any output.

    Returns:
        A module that takes the model's inputs, on the model's devices.

    Example:
        >>> small = heterps.for_inference(model, dtype=torch.int8)
        >>> torch.onnx.export(small, (keys,), "model.onnx", dynamic_shapes=[{0: "samples"}])
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch module")
    tables = _Tables(None if dtype is None else row_dtype(dtype))
    engines = [engine_of(each.comm) for each in model.modules() if isinstance(each, TableModule)]
    sharded = [engine for engine in engines if not engine.router.is_alone]
    # No step can come between two tables, or between the tables and the dense weights.
    with job_guard(sharded), local_guard([engine for engine in engines if engine not in sharded]):
        copied = with_stand_ins(model, tables.stand_in, _own_copy)
        taken = tables.take()
    tables.fill(taken)
    copied.eval()
    return copied


def _own_copy(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "full_tensor"):
        raise StateError(
            "for_inference() cannot gather the parameters that FSDP2 has sharded, since one rank "
            "may call it alone; first call unshard() on every sharded module on all ranks, or "
            "heterps.save the model and load it into one that is not sharded"
        )
    return tensor.detach().clone()


class _Kind(NamedTuple):
    """Tables of one kind are stored, and searched, together."""

    engine: Engine
    width: int
    dtype: RowDtype
    counts_clicks: bool


class _Tables:
    """The tables that a model's modules look up, each once."""

    def __init__(self, dtype: RowDtype | None) -> None:
        self._dtype = dtype
        self._groups: dict[_Kind, SortedTables] = {}
        self._with_cvm: set[SortedTables] = set()

    def stand_in(self, module: TableModule) -> InferenceModule:
        """Its groups of tables are empty until `fill`."""
        engine, description, groups = engine_of(module.comm), describe(module), {}
        for config in description.configs:
            dtype = self._dtype or config.dtype
            kind = _Kind(engine, vector_width(config), dtype, counts_clicks(config))
            group = self._groups.setdefault(kind, SortedTables(kind.width, dtype))
            groups[config.name] = group
            if config.name not in group.names:
                group.names.append(config.name)
            if description.pooled and config.pooling == "cvm":
                self._with_cvm.add(group)
        if isinstance(module, Embedding):
            return InferenceEmbedding(description, groups)
        if description.pooled:
            return InferenceEmbeddingBagCollection(description, groups)
        return InferenceEmbeddingCollection(description, groups)

    def take(self) -> dict[Engine, dict[str, Snapshot]]:
        """Each table's rows, from all ranks and tiers."""
        wanted: dict[Engine, list[str]] = {}
        for kind, group in self._groups.items():
            wanted.setdefault(kind.engine, []).extend(group.names)
        return {engine: _take(engine, names) for engine, names in wanted.items()}

    def fill(self, taken: dict[Engine, dict[str, Snapshot]]) -> None:
        for kind, group in self._groups.items():
            snapshots = [taken[kind.engine][name] for name in group.names]
            group.fill(snapshots, group in self._with_cvm)
            try:
                group.to(kind.engine.device)
            except torch.OutOfMemoryError as error:
                raise CapacityError(
                    f"{kind.engine.device} has no room for a whole copy of {group.names}; pass a "
                    "smaller dtype, or heterps.save the model and load it into one on the CPU"
                ) from error


def _take(engine: Engine, names: list[str]) -> dict[str, Snapshot]:
    if engine.router.is_alone:
        with engine.context.lock.exclusive:
            taken = snapshot.take([engine.shard(name) for name in names])
    else:
        with job_guard([engine]):
            taken = take_whole(engine, names)
    return dict(zip(names, taken, strict=True))
