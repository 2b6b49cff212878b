"""The embedding modules, and how torch's module machinery treats their tables."""

import functools
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import is_initialized

from heterps.backend import Device, resolve_device
from heterps.backend.operands import ELEMENTS
from heterps.comm.heter_comm import HeterComm
from heterps.comm.job.communicator import communicator_for
from heterps.engine.front import (
    engine_of,
    joined_engine,
    move,
    recording_threads,
    refuse_if_recording,
)
from heterps.engine.pipeline import Packed
from heterps.errors import StateError
from heterps.nn.flat_batch import FlatBatch
from heterps.nn.guarded import unguarded
from heterps.nn.lookup import Looked, ModuleLookup
from heterps.nn.operators import (
    CompiledLookup,
    count_keys,
    handle_for,
    may_break_graph,
    outside_graph,
)
from heterps.nn.outputs import PooledOutput, UnpooledOutput
from heterps.nn.prefetch import Pack, Prefetcher, one_ahead
from heterps.nn.proxy import ProxyParameter
from heterps.nn.shared_tables import SharedTables
from heterps.nn.state import TableState
from heterps.table.checks import (
    as_int64,
    dense_tensor,
    integer_tensor,
    refuse_tracing,
    whole_number,
)
from heterps.table.config import POLICIES, SPECIAL_KEYS, TableConfig, counts_clicks, table_list
from heterps.table.storage import Storage

T = TypeVar("T")

# What the kernels write for each dtype of output.
_WRITTEN_DTYPES = {dtype: dtype for dtype in ELEMENTS} | {torch.float64: torch.float32}
_ROW_FIELDS = ("rule", "init", "dtype", *SPECIAL_KEYS, *POLICIES)


def _checked_output_dtype(dtype: torch.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or dtype not in _WRITTEN_DTYPES:
        raise ValueError(
            f"output_dtype={dtype!r} must be torch.float32, float16, bfloat16 or float64"
        )
    return dtype


def _check_features(configs: Iterable[TableConfig]) -> None:
    seen: set[str] = set()
    for feature in (feature for config in configs for feature in config.features or ()):
        if feature in seen:
            raise ValueError(
                f"tables: the feature {feature!r} is in two tables; "
                "put them in separate modules, or pass the keys under two features"
            )
        seen.add(feature)


def _check_shared(mine: TableConfig, shared: TableConfig) -> None:
    """A field of a shared table is either left at its default, or the same as the owner's."""
    default = TableConfig(shared.name, shared.dim)
    for field in ("dim", *_ROW_FIELDS):
        value, owners = getattr(mine, field), getattr(shared, field)
        if value not in (owners, getattr(default, field)):
            raise ValueError(
                f"{field}={value!r} differs from {owners!r} in the shared table {mine.name!r}; "
                "give the same"
            )


def _check_same_place(
    share: object, device: Device, storage: object, group: Any, compression: str | None
) -> None:
    if not isinstance(share, TableModule):
        raise TypeError(f"share is a {type(share).__name__}; pass a heterps embedding module")
    engine = joined_engine(share.comm)
    if device is not None and resolve_device(device) != engine.device:
        raise ValueError(f"device={device!r} differs from share's, {engine.device}; leave it out")
    if storage not in (None, engine.storage):
        raise ValueError(f"storage={storage!r} differs from share's; leave it out")
    if group is not None and communicator_for(group, engine.device) is not engine.communicator:
        raise ValueError(f"group={group!r} differs from share's; leave it out")
    if compression not in (None, engine.compression):
        raise ValueError(f"compression={compression!r} differs from share's; leave it out")


class TableModule(TableState):
    _pooled: bool

    def __init__(
        self,
        tables: Iterable[TableConfig],
        *,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
        share: "TableModule | None" = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._output_dtype = _checked_output_dtype(output_dtype)
        self._configs = table_list(tables)
        _check_features(self._configs)
        if share is None:
            comm = HeterComm(
                self._configs,
                device=device,
                seed=seed,
                storage=storage,
                group=group,
                compression=compression,
            )
            self._tables = SharedTables(comm)
        else:
            _check_same_place(share, device, storage, group, compression)
            self._tables = shared_tables_of(share)
            self._add_tables(whole_number("seed", seed))
        self._tables.divide([config.name for config in self._configs])
        self._tables.followers.add(self._follow_tables)
        self._follow_tables()

    def _add_tables(self, seed: int) -> None:
        engine = engine_of(self.comm)
        for config in self._configs:
            if config.name in engine.shards:
                _check_shared(config, engine.shards[config.name].table.config)
        engine.add_tables([c for c in self._configs if c.name not in engine.shards], seed)

    def _follow_tables(self) -> None:
        """Takes up a new engine, and the parameters that another module has split off."""
        proxies = self._tables.proxies({config.name for config in self._configs})
        by_name = {f"_{at}_weight" if at else "_weight": proxy for at, proxy in enumerate(proxies)}
        self._parameters.update(by_name)
        self._non_persistent_buffers_set.update(by_name)  # set_model_state_dict passes them over.
        lookup = vars(self).get("_lookup")
        if is_new := lookup is None or lookup.engine is not engine_of(self.comm):
            accumulator, checks = self._tables.accumulator, self._tables.replay_checks
            self._lookup = ModuleLookup(accumulator, self._configs, self._pooled, checks)
        self._lookup.take_parameters(by_name)
        if is_new:
            self._graph_handle = handle_for(self)
            self._engine_changed()

    def _joined(self) -> tuple[ModuleLookup, Pack, dict[str, Any]]:
        """What a compiled graph needs for a lookup, each time that it runs."""
        self._tables.join()
        return self._lookup, self._pack, self._parameters

    def _trace(self, flat: FlatBatch, show: Any = None, click: Any = None) -> Tensor:
        """What Dynamo traces in place of `_look_up`."""
        lookup, grad_enabled = self._lookup, torch.is_grad_enabled()
        lookup.refuse_torch_func(self._parameters)
        if torch._dynamo.config.compiled_autograd and grad_enabled:  # noqa: SLF001
            raise StateError(
                "compiled_autograd cannot run a lookup under fullgraph=True; turn either off"
            )
        weights = flat.learned_weights(lookup.device) if self._pooled and grad_enabled else None
        shape = flat.output_shape(list(lookup.dims.values()), self._pooled)
        for name, given in (("show", show), ("click", click)):
            if given is not None:
                dense_tensor(name, given)
        modes = self.training, grad_enabled, weights is not None
        output = shape, _WRITTEN_DTYPES[self._output_dtype], lookup.device
        arguments = self._graph_handle, *flat, show, click, *modes, *output, None
        proxies = lookup.trainable_parameters()
        with unguarded():
            out: Tensor = CompiledLookup.apply(arguments, weights, *proxies)  # type: ignore[no-untyped-call]
        return out.to(self._output_dtype)

    @torch.compiler.disable
    def _look_up(self, batch: Any, pack: Any = None, *clicks: Tensor | None) -> Looked:
        if recording_threads:  # It saves a step one call.
            refuse_if_recording()
        engine = self._lookup.engine
        if engine.awaits_ranks and (engine.communicator or is_initialized()):
            self._tables.join()
        lookup, dtype = self._lookup, self._output_dtype
        written = _WRITTEN_DTYPES[dtype]
        out, packed, done = lookup(
            batch, pack or lookup.pack, self.training, self._parameters, written, *clicks
        )
        return out if written is dtype else out.to(dtype), packed, done

    @property
    def comm(self) -> HeterComm:
        return self._tables.comm

    @property
    def output_dtype(self) -> torch.dtype:
        """The dtype of outputs. It may be set between lookups."""
        return self._output_dtype

    @output_dtype.setter
    def output_dtype(self, dtype: torch.dtype) -> None:
        self._output_dtype = _checked_output_dtype(dtype)

    @property
    def device(self) -> torch.device:
        return self.comm.device

    def _pack(self, batch: Any) -> Packed:
        return self._lookup.pack(batch)

    @torch.compiler.disable
    def prefetch(self, batch: Any) -> None:
        """Copies, plans and routes a batch, and fetches its rows, behind the dense work before it.

        Give forward the same tensors, unchanged. No result depends on it, and no row is created.
        On several ranks, all call it together.
        """
        refuse_if_recording()
        self._tables.join()
        self._lookup.prefetch(batch, self._pack, self.training)

    def prefetching(
        self, batches: Iterable[T], select: Callable[[T], Any] | None = None
    ) -> Iterator[T]:
        """Yields a loader's batches, and prefetches each next one, or `select(batch)` of it."""

        def tell(batch: T) -> Prefetcher:
            self.prefetch(select(batch) if select else batch)
            return self._lookup.prefetcher

        return one_ahead(batches, tell)

    def extra_repr(self) -> str:
        tables = ", ".join(f"{config.name!r}: dim {config.dim}" for config in self._configs)
        return f"{tables}, device='{self.device}'"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast sets the outputs' dtype, and leaves the rows alone. A move takes them along."""
        probe = fn(torch.empty(1, dtype=self._output_dtype, device=self.device))
        if probe.device.type not in ("cpu", "cuda"):
            raise ValueError(f"tables cannot move to {probe.device}; use 'cpu' or 'cuda'")
        if probe.dtype not in _WRITTEN_DTYPES:
            raise ValueError(f"tables cannot give {probe.dtype}; cast the dense submodules alone")
        if probe.is_cpu and probe.is_shared():
            raise StateError(
                "tables cannot be put in shared memory, so each process would train its own; "
                "start the processes with torchrun, and call heterps.init()"
            )
        if probe.device != self.device:
            move(self.comm, probe.device)
        self._output_dtype = probe.dtype
        for proxy in self._tables.proxies({config.name for config in self._configs}):
            proxy.table_set.dtype = fn(torch.empty(1, dtype=proxy.dtype, device=self.device)).dtype
            proxy.follow_tables()
        rest = torch.nn.Module()  # Whatever a subclass has added, for torch to handle.
        others = {n: p for n, p in self._parameters.items() if not isinstance(p, ProxyParameter)}
        vars(rest).update(_parameters=others, _buffers=self._buffers, _modules=self._modules)
        torch.nn.Module._apply(rest, fn, recurse)  # noqa: SLF001
        self._parameters.update(others)
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise StateError("DataParallel cannot copy tables to each GPU; use DistributedDataParallel")

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_tracing()

    def reset_parameters(self) -> None:
        """Removes all rows of the module's tables, so that each key starts from its initial value.

        On several ranks, all call it together.

        Example:
            >>> bags.reset_parameters()  # Before the next fold of a cross-validation.
        """
        for config in self._configs:
            self.comm.clear(config.name)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters and name not in self._buffers:
            raise AttributeError(
                f"{type(self).__name__} has no weight; read and set rows with comm.find and "
                "comm.build_ps, and freeze them with the module's requires_grad_(False)"
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and type(self).__module__ == __name__:
            raise StateError(
                "a table has no weight to replace or tie; set rows with comm.build_ps, and tie "
                "modules with share="
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = torch.nn.Module.__getstate__(self)
        return {
            name: value for name, value in state.items() if name not in ("_lookup", "_graph_handle")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)
        self._tables.followers.add(self._follow_tables)
        self._follow_tables()


def shared_tables_of(module: TableModule) -> SharedTables:
    return module._tables  # noqa: SLF001  A member with no underscore would be public.


def poolings_of(model: torch.nn.Module) -> dict[str, list[str]]:
    """For each table that a module of `model` pools, the pooling in each such module."""
    poolings: dict[str, list[str]] = {}
    for module in model.modules():
        if isinstance(module, TableModule) and isinstance(module, EmbeddingBagCollection):
            for config in module._configs:  # noqa: SLF001
                poolings.setdefault(config.name, []).append(config.pooling)
    return poolings


# The three are ABCs so that their stand-ins, which are no TableModules, can register with them.
class EmbeddingBagCollection(TableModule, metaclass=ABCMeta):
    """Looks up each feature's bags of keys, and pools each bag into one vector.

    A batch is a SparseBatch, anything shaped like TorchRec's KeyedJaggedTensor, or a mapping from
    each feature to [samples] keys, [samples, length] keys, (keys, lengths) or
    (keys, lengths, weights). Features that no table lists are passed over.

    `device=None` is the current GPU if there is one. With `share=other`, tables that have the
    names of `other`'s are the same tables. `heterps.Optimizer` updates the rows.
    `storage`, `group` and `compression` are as for HeterComm. On several ranks, all call forward
    together. Outputs have `output_dtype`, which a cast of the module sets too.

    `.to(device)` moves the rows, and `requires_grad_(False)` freezes them.

    To train tables with rules.Ctr, pass each sample's `click`, and its `show` unless that is 1.

    Example:
        >>> bags = heterps.EmbeddingBagCollection([heterps.TableConfig("item", 16)])
        >>> vectors = bags({"item": torch.tensor([[11, 13], [17, 11]])})["item"]
    """

    _pooled = True

    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> PooledOutput:
        if is_dynamo_compiling():
            if may_break_graph():
                return outside_graph(  # type: ignore[no-any-return]
                    EmbeddingBagCollection.forward, self, batch, show=show, click=click
                )
            values = self._trace(FlatBatch.of(batch, self._lookup.dims), show, click)
        else:
            values, _, _ = self._look_up(batch, None, show, click)
        return PooledOutput(values, self._lookup.dims)


class EmbeddingCollection(TableModule, metaclass=ABCMeta):
    """As EmbeddingBagCollection, but with one vector for each key. Weights are not used."""

    _pooled = False

    def forward(
        self, batch: Any, *, show: Tensor | None = None, click: Tensor | None = None
    ) -> UnpooledOutput:
        if is_dynamo_compiling():
            if may_break_graph():
                return outside_graph(  # type: ignore[no-any-return]
                    EmbeddingCollection.forward, self, batch, show=show, click=click
                )
            dims = self._lookup.dims
            flat = FlatBatch.of(batch, dims)
            rows, lengths = self._trace(flat, show, click), flat.lengths(self._lookup.device)
            features, counts = flat.packed_features(dims), flat.counts() if flat.parts else None
            count = functools.partial(count_keys, self._graph_handle)
            return UnpooledOutput(rows, dims, features, counts, lengths, count_keys=count)
        rows, packed, done = self._look_up(batch, None, show, click)
        lookup, bags = self._lookup, done.lazy_bags()
        return UnpooledOutput(
            rows, lookup.dims, packed.features, packed.counts, bags, lookup.check_fault
        )


class Embedding(TableModule, metaclass=ABCMeta):
    """Replaces one torch.nn.Embedding: keys of any shape in, [..., dim] out.

    `table` takes TableConfig's other arguments, such as `rule`, `init` and `padding_key`.
    """

    _pooled = False

    def __init__(
        self,
        dim: int,
        *,
        name: str,
        device: Device = None,
        seed: int = 0,
        storage: Storage | None = None,
        group: Any = None,
        compression: str | None = None,
        share: TableModule | None = None,
        output_dtype: torch.dtype = torch.float32,
        **table: Any,
    ) -> None:
        config = TableConfig(name, dim, features=[name], **table)
        shared = engine_of(share.comm).shards.get(name) if isinstance(share, TableModule) else None
        if counts_clicks(config if shared is None else shared.table.config):
            raise ValueError("rule=Ctr() needs each sample's click; use EmbeddingCollection")
        super().__init__(
            [config],
            device=device,
            seed=seed,
            storage=storage,
            group=group,
            compression=compression,
            share=share,
            output_dtype=output_dtype,
        )
        self.name, self.dim = name, config.dim

    def _pack(self, batch: Any) -> Packed:
        flat = as_int64(integer_tensor("keys", batch), self._lookup.device).view(-1)
        return Packed((self.name,), flat.numel(), flat)

    def forward(self, keys: Tensor) -> Tensor:
        if is_dynamo_compiling():
            if may_break_graph():
                return outside_graph(Embedding.forward, self, keys)  # type: ignore[no-any-return]
            rows = self._trace(FlatBatch([], [], [dense_tensor("keys", keys)]))
        else:
            rows, _, _ = self._look_up(keys, self._pack)
        return rows.view(*keys.shape, self.dim)
