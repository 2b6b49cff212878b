"""The calls on one table, by keys with no bags. On several ranks, all make each call together."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from heterps.backend import batch_ops, pull_ops
from heterps.backend.launcher import ConstantCache
from heterps.backend.operands import Feature, FeatureList, KeyList, Unique, ceil_div
from heterps.backend.structs import SUM
from heterps.engine import pipeline
from heterps.engine.pipeline import Batch, GroupInput, Mode
from heterps.engine.router import Router
from heterps.table import checks
from heterps.table.group import TableGroup, prepare_updates

# Long lists come to the device in chunks, so that they need little memory there.
CHUNK_BYTES, _PASS_KEYS = 2**26, 2**20
# While the device inserts one chunk, the next two are on their way, each on a stream of its own.
_STREAMS = 2

_Chunk = tuple[Tensor, Tensor]
"""int64 keys and their float32 values, on the device."""


class TableShard:
    """The table that is at `number` in a table group, as this rank sees it."""

    def __init__(self, router: Router, group: TableGroup, number: int) -> None:
        self._router, self.group, self.number = router, group, number
        self.table, self.width = group.tables[number], group.format.dim
        self._backend = group.backend
        self._constants = ConstantCache[FeatureList](group.backend.runtime)
        self._reads_by_key = router.is_alone and group.reads_by_key

    def _operation(self, method: str) -> str:
        return f"{method}({self.table.config.name!r})"

    def input(self, keys: Tensor) -> GroupInput:
        def describe() -> FeatureList:
            only = [Feature(self.number, 0, SUM, source=0)]
            return batch_ops.describe_features(self._backend, only, pooled=False)

        return GroupInput(self.group, self._constants.get(None, describe), keys.numel())

    def _checked(self, keys: Tensor) -> Tensor:
        self.group.context.check()
        checks.refuse_fake(keys)
        keys = checks.key_vector("keys", keys, self._backend.device)
        self._router.announce(keys.numel())
        return keys

    def _start_read(self, operation: str, keys: Tensor) -> tuple[Batch, GroupInput, Tensor]:
        """Also gives the output, since one rank alone may have no memory for that."""
        with self._router.together(operation):
            keys = self._checked(keys)
            given, out = self.input(keys), self._backend.floats(keys.numel(), self.width)
        self._router.count_given(keys.numel())
        return Batch.unbagged(keys), given, out

    def _listed(self, keys: Tensor) -> KeyList:
        """A padding key gets no table."""
        bags, features = Batch.unbagged(keys).bags, self.input(keys).features
        placed = batch_ops.place(self._backend, self.group.address, keys, bags, features, False)
        return KeyList(keys, placed.tables, keys.numel())

    def _unique(self, keys: Tensor) -> Unique:
        tables = self._listed(keys).tables
        unique = batch_ops.dedup(self._backend, keys, tables, keys.numel(), inverse=False)
        self._router.count_unique(unique)
        return unique

    def _owned(self, operation: str, keys: Tensor) -> KeyList:
        """Of the keys that any rank gives, this rank's. On a lone rank they may repeat."""
        router = self._router
        with router.together(operation):
            keys = self._checked(keys)
        router.count_given(keys.numel())
        if router.is_alone:
            return self._listed(keys)
        with router.moving(operation):
            route = router.route([self.group], [self._unique(keys).list], None, router.most_keys)
            route.release()
        return route.targets[0].keys

    def pull(self, keys: Tensor) -> Tensor:
        backend, group, operation = self._backend, self.group, self._operation("pull_sparse")
        if self._reads_by_key and not group.redirects.in_training:
            keys = self._checked(keys)
            out, new = pull_ops.preview(backend, group.address, group.format, keys, self.number)
            unique = batch_ops.dedup(backend, keys, new.tables, new.bound, new.exact, inverse=False)
            group.locate_noted(backend, unique, None)
            return out
        batch, given, out = self._start_read(operation, keys)
        pipeline.pull(backend, self._router, operation, [given], batch, Mode.CREATE, out)
        return out

    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        backend, group, operation = self._backend, self.group, self._operation("find")
        if self._reads_by_key:
            keys = self._checked(keys)
            return pull_ops.look_up(backend, group.address, group.format, keys, self.number)
        batch, given, out = self._start_read(operation, keys)
        return out, pipeline.find(self._router, operation, given, batch, out)

    def push(self, keys: Tensor, grads: Tensor, show: Tensor | None, click: Tensor | None) -> None:
        backend, router, group = self._backend, self._router, self.group
        with router.together(operation := self._operation("push_sparse")):
            keys, show_click = self._checked(keys), None
            grads = checks.row_matrix("grads", grads, keys, self.width)
            if group.layout.counts_clicks:
                show_click = checks.show_and_click(show, click, len(keys), backend.device)
            else:
                checks.refuse_clicks(show, click)
            given, batch, waiting = self.input(keys), Batch.unbagged(keys), None
        if group.counted_apart:
            batch, waiting = pipeline.redirect(backend, router, operation, given, batch, Mode.TRAIN)
        with router.moving(operation):
            router.count_given(keys.numel())
            with contextlib.ExitStack() as segmenting:
                (part,), route, _ = pipeline.route(backend, router, [given], batch, segmenting)
            if show_click is not None:
                part.count_clicks(backend, show_click)
        assert route is not None
        with router.together(operation):  # A table may fail to grow.
            prepare_updates(route.targets + (waiting.route.targets if waiting else []))
        with router.moving(operation):
            if waiting:
                pipeline.update(backend, waiting.route, [waiting.payload], 1.0, 1)
            pipeline.update(backend, route, [part.payload(grads)], 1.0, 1)
            group.end_step(backend, range(self.number, self.number + 1))
        group.warn()

    def assign(self, keys: Tensor, values: Tensor) -> None:
        backend, router, context = self._backend, self._router, self.group.context
        operation, rows = self._operation("build_ps"), max(CHUNK_BYTES // (8 + 4 * self.width), 1)
        with router.together(operation) as call:
            context.check()
            shape = checks.flat("keys", checks.integer_tensor("keys", keys)).numel(), self.width
            values = checks.float_tensor("values", values, shape).detach()
            if router.is_alone and values.device == backend.device:
                return self._assign_alone(keys, values)
            self._require_finite(values)
            context.fault.check(wait=True)
            router.announce(min(shape[0], rows))
            call.values = (ceil_div(shape[0], rows),)
        nothing = itertools.repeat((backend.longs(0), backend.floats(0, self.width)))
        chunks = itertools.chain(_staged(keys, values, backend.device, rows), nothing)
        for _ in range(max(call.answers)[0]):
            with router.moving(operation):
                unique, sources, given = self._last_values(*next(chunks))
                with contextlib.ExitStack() as segmenting:
                    route = router.route([self.group], [unique], segmenting, router.most_keys)
                arrived = route.send_values(unique, sources, given)
            with router.together(operation):
                self.group.assign(self.number, route.targets[0].keys, *arrived)

    def _assign_alone(self, keys: Tensor, values: Tensor) -> None:
        group, converted = self.group, _converted(keys, values, self._backend.device)
        if self._reads_by_key and group.assign_by_key(self.number, *converted):
            return
        self._require_finite(values)  # It names a value that the device has refused.
        group.context.check()  # Its wait has shown any fault, which would stop the load.
        group.assign(self.number, *self._last_values(*converted))

    def _require_finite(self, values: Tensor) -> None:
        dtype = self.table.config.dtype
        for extreme in torch.stack(values.aminmax()).tolist() if len(values) else ():
            if not abs(extreme) <= torch.finfo(dtype).max:
                raise ValueError(f"values holds {extreme}; pass numbers that are finite in {dtype}")

    def _last_values(self, keys: Tensor, values: Tensor) -> tuple[KeyList, Tensor, Tensor]:
        """The unique keys, which of the values is each one's last, and the values."""
        self._router.count_given(keys.numel())
        unique = self._unique(keys.flip(0))
        return unique.list, keys.numel() - 1 - unique.first_positions, values

    def erase(self, keys: Tensor) -> None:
        group, history, operation = self.group, self.table.history, self._operation("erase")
        owned = self._owned(operation, keys)
        with self._router.together(operation):
            # With no checkpoint to differ from, the stamps would only be waits.
            before = history.link and group.stamps()
            group.erase(owned)
            history.edits += bool(before and group.stamps() != before)

    def owned_keys(self, keys: Tensor) -> Iterator[KeyList]:
        """Of the keys that any rank gives, this rank's, some at a time."""
        operation = f"a pass over {self.table.config.name!r}"
        with self._router.together(operation) as call:
            call.values = (ceil_div(len(keys), _PASS_KEYS),)
        for start in range(0, max(call.answers)[0] * _PASS_KEYS, _PASS_KEYS):
            yield self._owned(operation, keys[start : start + _PASS_KEYS])

    def size(self) -> int:
        with self._router.together(self._operation("size")) as call:
            call.values = (self.group.index.counts()[self.number].rows,)
        return sum(rows for (rows,) in call.answers)


def _converted(keys: Tensor, values: Tensor, device: torch.device) -> _Chunk:
    return checks.as_int64(keys, device), values.to(device, torch.float32).contiguous()


def _staged(keys: Tensor, values: Tensor, device: torch.device, rows: int) -> Iterator[_Chunk]:
    """In order, `rows` at a time."""
    chunks = ((keys[at : at + rows], values[at : at + rows]) for at in range(0, len(keys), rows))
    if device.type == "cpu" or keys.is_cuda or values.is_cuda:
        yield from (_converted(*chunk, device) for chunk in chunks)
        return

    def upload(tensor: Tensor) -> Tensor:
        # Copied even if it is pinned already, since the caller may refill it.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)

    def arrived(keys: Tensor, values: Tensor, event: torch.cuda.Event) -> _Chunk:
        current = torch.cuda.current_stream(device)
        current.wait_event(event)
        keys.record_stream(current)
        values.record_stream(current)
        return _converted(keys, values, device)

    streams = itertools.cycle([torch.cuda.Stream(device) for _ in range(_STREAMS)])
    coming: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()
    for stream, (some_keys, some_values) in zip(streams, chunks, strict=False):
        with torch.cuda.stream(stream):
            coming.append((upload(some_keys), upload(some_values), stream.record_event()))
        if len(coming) > _STREAMS:
            yield arrived(*coming.popleft())
    yield from itertools.starmap(arrived, coming)
