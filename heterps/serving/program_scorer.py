"""Scores requests with the program that a checkpoint holds."""

import contextlib
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from heterps.errors import ServerError
from heterps.nn.flat_batch import FlatBatch
from heterps.program.graph import TORCH_NAMES, Graph, Named, TableRead
from heterps.program.index_checks import TooLargeError
from heterps.program.runner import Lookups, Runner, SizeError
from heterps.program.sizes import evaluate, symbols_of
from heterps.serving.protocol import DATATYPES, Array, TensorSpec
from heterps.serving.requests import bad, listed, require_few
from heterps.serving.scorer import Prepared
from heterps.serving.settings import Limits

_Form = tuple[tuple[np.dtype[Any], tuple[int, ...]], ...]
"""The dtype and the shape of each of a request's inputs."""

_MOST_PLANS = 256
_KINDS_TAKEN = {"f": "fiub", "i": "iu", "u": "iu", "b": "b"}


class _Plan(NamedTuple):
    """What follows from a request's form."""

    sizes: dict[str, int]
    """Once the inputs of one row have been repeated."""
    counts: list[int]
    """Each input's elements, likewise."""
    narrowed: list[int]
    """The inputs whose integers may not fit the model's."""
    prepared: Prepared


def _numpy_dtype(named: Named) -> np.dtype[Any]:
    return np.dtype(named.dtype)


def _spec(named: Named) -> TensorSpec:
    shape = tuple(size if type(size) is int else -1 for size in named.shape)
    return TensorSpec(named.name, DATATYPES[_numpy_dtype(named)], shape)


def _zero_rows(device: torch.device, read: TableRead) -> Callable[[Any], Tensor]:
    """A lookup that needs no table."""
    dims = {feature.name: feature.dim for feature in read.features}

    def look_up(batch: Any) -> Tensor:
        flat = FlatBatch.of(batch, dims)
        return torch.zeros(flat.output_shape(dims.values(), read.pooled), device=device)

    return look_up


def _too_large(size: int, limits: Limits) -> ServerError:
    return ServerError(
        413,
        f"scoring would make a tensor of {size:,} bytes, and the limit is {limits.reply_bytes:,}; "
        "split the request, or raise --max-reply",
    )


class ProgramScorer:
    """Building it raises ValueError if the program cannot run."""

    def __init__(
        self,
        graph: Graph,
        dense: Mapping[str, Any],
        device: torch.device,
        lookups: Lookups,
        limits: Limits,
    ) -> None:
        self._graph, self._limits = graph, limits
        self._runner = Runner(graph, dense, device, lookups, limits.reply_bytes)
        self.inputs: Sequence[TensorSpec] = list(map(_spec, graph.inputs))
        self.outputs: Sequence[TensorSpec] = list(map(_spec, graph.outputs))
        self._places = {given.name: at for at, given in enumerate(graph.inputs)}
        self._dtypes = list(map(_numpy_dtype, graph.inputs))
        self._by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        self._by_rows: dict[object, list[int]] = defaultdict(list)
        """The inputs that have each first size."""
        for at, given in enumerate(graph.inputs):
            self._by_dtype[TORCH_NAMES[given.dtype]].append(at)
            self._by_rows[given.shape[0] if given.shape else None].append(at)
        self._ragged = [(self._by_rows[r.keys], self._places[r.lengths]) for r in graph.ragged]
        self._growing = {graph.rows, *(bags.keys for bags in graph.ragged)}
        self._plans: dict[_Form, _Plan] = {}
        self._try()

    def _try(self) -> None:
        """A run on two rows of ones, which also loads torch's kernels before any request comes."""
        ones = {
            spec.name: np.ones([2 if size < 0 else size for size in spec.shape], dtype)
            for spec, dtype in zip(self.inputs, self._dtypes, strict=True)
        }
        # Whatever is refused may only be the fault of these inputs.
        with (
            self._runner.reading(functools.partial(_zero_rows, self._runner.device)),
            contextlib.suppress(ServerError),
        ):
            self.score([self.prepare(ones, self._limits)])

    # Checking a request.

    def prepare(self, inputs: Mapping[str, Array], limits: Limits) -> Prepared:
        if inputs.keys() != self._places.keys():
            if missing := [name for name in self._places if name not in inputs]:
                raise bad(f"the input {missing[0]!r} is missing; give {listed(self._places)}")
            if unknown := inputs.keys() - {*self._places, *self._graph.ignored}:
                raise bad(
                    f"the model has no input {min(unknown)!r:.40}; give {listed(self._places)}"
                )
        arrays = list(map(inputs.__getitem__, self._places))
        form = tuple([(array.dtype, array.shape) for array in arrays])
        if (plan := self._plans.get(form)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[form] = self._new_plan(form)
        for at in plan.narrowed:
            bounds = np.iinfo(self._dtypes[at])
            if not bounds.min <= int(arrays[at].min()) <= int(arrays[at].max()) <= bounds.max:
                name, datatype = self.inputs[at][:2]
                raise bad(f"the input {name!r} has a number that is no {datatype}; give only those")
        for (keys, *_), at in self._ragged:
            lengths, count = arrays[at], arrays[keys].size
            in_range = not lengths.size or 0 <= lengths.min() <= lengths.max() <= count
            if not in_range or lengths.sum() != count:
                raise bad(
                    f"{self.inputs[at].name!r} must not be negative, and must add up to the "
                    f"{count:,} of {self.inputs[keys].name!r}"
                )
        return plan.prepared._replace(data=(arrays, plan))

    def _new_plan(self, form: _Form) -> _Plan:
        graph, limits = self._graph, self._limits
        shapes = [self._checked_shape(at, *given) for at, given in enumerate(form)]
        repeats = self._repeats(shapes)
        shapes = [(n * s[0], *s[1:]) if s else s for n, s in zip(repeats, shapes, strict=True)]
        sizes = self._sizes(shapes)
        counts = list(map(math.prod, shapes))
        lengths = {at for _, at in self._ragged}
        integers = [at for at, dtype in enumerate(self._dtypes) if dtype.kind in "iu"]
        for at in lengths:
            require_few(self.inputs[at].name, counts[at], limits)
        require_few(
            "all integer inputs", sum(counts[i] for i in integers if i not in lengths), limits
        )
        try:
            largest = self._runner.check(sizes)
        except TooLargeError as error:
            raise _too_large(error.args[0], limits) from None
        except (SizeError, ArithmeticError) as error:
            raise bad(f"the inputs do not fit the model: {error}; give other sizes") from None
        largest = max(largest, *(n * t.itemsize for n, t in zip(counts, self._dtypes, strict=True)))
        if largest > limits.reply_bytes:
            raise _too_large(largest, limits)
        outputs = {
            output.name: tuple(
                evaluate(size, sizes) if symbols_of(size) <= sizes.keys() else 0
                for size in output.shape
            )
            for output in graph.outputs
        }
        group = tuple(size for symbol, size in sizes.items() if symbol not in self._growing)
        narrowed = [
            at
            for at in integers  # Keys of 64 bits keep their bits.
            if counts[at] and self._dtypes[at].itemsize < 8 and form[at][0] != self._dtypes[at]
        ]
        prepared = Prepared(None, outputs, largest, None if graph.rows is None else group)
        return _Plan(sizes, counts, narrowed, prepared)

    def _checked_shape(
        self, at: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        name, datatype, wanted, _ = self.inputs[at]
        if dtype.kind not in _KINDS_TAKEN[self._dtypes[at].kind] and 0 not in shape:
            raise bad(f"the input {name!r} is {DATATYPES[dtype]}; give it as {datatype}")
        if not shape and len(wanted) == 1:
            shape = (1,)
        fits = (size in (-1, given) for size, given in zip(wanted, shape, strict=True))
        if len(shape) != len(wanted) or not all(fits):
            raise bad(
                f"the input {name!r} has shape {list(shape)}; give {list(wanted)}, with any size "
                "for -1"
            )
        return shape

    def _repeats(self, shapes: list[tuple[int, ...]]) -> list[int]:
        """An input of one row is repeated against those that must have as many rows as it has."""
        repeats, keys = [1] * len(shapes), {bags.keys for bags in self._graph.ragged}
        for symbol, places in self._by_rows.items():
            if type(symbol) is str and symbol not in keys:
                rows = next((shapes[at][0] for at in places if shapes[at][0] != 1), 1)
                for at in places:
                    repeats[at] = rows if shapes[at][0] == 1 else 1
        for places, lengths in self._ragged:
            for at in places:
                repeats[at] = repeats[lengths]
        for places, lengths in self._ragged:
            if repeats[places[0]] != repeats[lengths]:
                raise bad(
                    f"{self.inputs[lengths].name!r} has other rows than the other lengths of "
                    f"{self.inputs[places[0]].name!r}; give them the same number"
                )
        return repeats

    def _sizes(self, shapes: list[tuple[int, ...]]) -> dict[str, int]:
        found: dict[str, tuple[int, str]] = {}
        for given, shape in zip(self._graph.inputs, shapes, strict=True):
            for axis, (symbol, size) in enumerate(zip(given.shape, shape, strict=True)):
                if type(symbol) is str:
                    first, name = found.setdefault(symbol, (size, given.name))
                    if size != first:
                        raise bad(
                            f"the input {given.name!r} has {size:,} on axis {axis}, and {name!r} "
                            f"has {first:,}; give them the same size" + ", or one row" * (axis == 0)
                        )
        return {symbol: size for symbol, (size, _) in found.items()}

    # Scoring.

    def score(self, requests: Sequence[Prepared]) -> list[dict[str, Array]]:
        plans: list[_Plan] = [request.data[1] for request in requests]
        rows, sizes = self._graph.rows, plans[0].sizes
        if len(plans) > 1:
            totals = Counter[str]()
            for plan in plans:
                totals.update(plan.sizes)
            sizes = {s: totals[s] if s in self._growing else size for s, size in sizes.items()}
            self._runner.check(sizes)
        if rows is not None and not sizes[rows]:
            shapes = zip(self._graph.outputs, requests[0].shapes.values(), strict=True)
            return [{o.name: np.empty(shape, _numpy_dtype(o)) for o, shape in shapes}] * len(plans)
        try:
            results = self._runner.run(self._on_device(requests, sizes), sizes)
        except TooLargeError as error:
            raise _too_large(error.args[0], self._limits) from None
        except (NotImplementedError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (ValueError, IndexError, ArithmeticError, RuntimeError) as error:
            raise bad(f"the model refuses these inputs: {error!s:.300}; correct them") from error
        outputs = {s.name: t.cpu().numpy() for s, t in zip(self.outputs, results, strict=True)}
        if len(plans) == 1:
            return [outputs]
        assert rows is not None
        spans = itertools.pairwise(itertools.accumulate((p.sizes[rows] for p in plans), initial=0))
        return [{name: array[a:b] for name, array in outputs.items()} for a, b in spans]

    @np.errstate(over="ignore")
    def _on_device(self, requests: Sequence[Prepared], sizes: Mapping[str, int]) -> list[Tensor]:
        """The requests' inputs end to end, repeated and converted, by one copy for each dtype."""
        device, given = self._runner.device, [(r.data[0], r.data[1].counts) for r in requests]
        totals: list[Any] = list(map(sum, zip(*(counts for _, counts in given), strict=True)))
        tensors = totals.copy()
        for dtype, places in self._by_dtype.items():
            parts, is_gpu = [totals[at] for at in places], device.type == "cuda"
            staged = torch.empty(sum(parts), dtype=dtype, device="cpu", pin_memory=is_gpu)
            flat, end = staged.numpy(), 0
            for at in places:
                for arrays, counts in given:
                    array, own = arrays[at].ravel(), flat[end : (end := end + counts[at])]
                    (own if array.size in (1, own.size) else own.reshape(-1, array.size))[:] = array
            on_device = staged.to(device, non_blocking=True).split_with_sizes(parts)
            for at, tensor in zip(places, on_device, strict=True):
                shape = self._graph.inputs[at].shape
                tensors[at] = (
                    tensor if len(shape) == 1 else tensor.view([sizes.get(s, s) for s in shape])
                )
        return tensors
