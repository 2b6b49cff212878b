"""Collectives over some ranks, each under a deadline."""

import contextlib
import datetime
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from heterps.backend.operands import torch_name
from heterps.comm.job.deadlines import within
from heterps.comm.job.process_groups import ProcessGroups, coalesces, has_failed
from heterps.comm.job.watchdog import Watchdog
from heterps.errors import StateError
from heterps.table.checks import dense_tensor, whole_number

_REDUCTIONS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

# What both gloo and NCCL carry. To either, any other is a failure of the process group.
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)

_SHARE_TAG = 2**10  # Apart from the tags of all other sends and receives.

# Takes a process group and contiguous tensors, and gives the works that it started.
_Issue = Callable[[Any, list[Tensor]], list[Any]]


class _Message(NamedTuple):
    tensor: Tensor
    peer: int
    outgoing: bool


def _carried(value: object) -> Tensor:
    tensor = dense_tensor("tensor", value)
    if tensor.dtype not in _DTYPES:
        names = ", ".join(torch_name(dtype) for dtype in _DTYPES)
        raise TypeError(f"tensor has dtype {tensor.dtype}; convert or view it as one of {names}")
    return tensor


def _abort_gloo(group: Any) -> None:
    """gloo has no abort, but a receive that times out closes all of a group's connections.

    A group may have several networks, and the receive's tag chooses one.
    """
    nothing, peers = torch.empty(1, device="cpu"), set(range(group.size())) - {group.rank()}
    for tag in range(1, len(group.options._devices) + 1):  # noqa: SLF001
        for peer in peers:  # A receive from a dead one fails at once, and closes nothing.
            with contextlib.suppress(RuntimeError):
                group.recv([nothing], peer, tag).wait(datetime.timedelta(milliseconds=1))


def _end_begun(works: list[Any], process_groups: ProcessGroups, watchdog: Watchdog) -> None:
    """Releasing a gloo group waits for its calls, which a lost rank would hold up."""
    with watchdog.waiting("close()", lambda: process_groups.ranks):
        while not all(work.is_completed() for work in works):
            if watchdog.failure is not None or watchdog.is_past_grace():
                _abort_gloo(process_groups.gloo)
            time.sleep(0.001)
    works.clear()


def _overwrite(target: Tensor, source: Tensor) -> None:
    """As a backend's own writes do, it takes a tensor that was made in inference mode."""
    with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
        target.copy_(source)


def _swap_shares(gloo: Any, sent: Sequence[Tensor], received: Sequence[Tensor]) -> list[Any]:
    """An all-to-all that asks for every share before it sends any.

    gloo's own sends first. Its request for a peer's share then queues behind that data, so the two
    directions of a link take turns.
    """
    own, size = gloo.rank(), gloo.size()
    peers = [(own + step) % size for step in range(1, size)]
    works = [gloo.recv([received[p]], p, _SHARE_TAG) for p in peers if received[p].numel()]
    works += [gloo.send([sent[p]], p, _SHARE_TAG) for p in peers if sent[p].numel()]
    _overwrite(received[own], sent[own])
    return works


class Ring:
    """Collectives over some of a job's ranks, which all make the same calls in the same order.

    A ring comes from a Communicator, as its `inner`, its `inter` or one of its `rings`. On a CPU a
    call returns when it is done. On a GPU it is queued on the ring's stream. Tensors may be bool,
    uint8, int8, int32, int64, or floats of 16 to 64 bits, with one dtype on all ranks. A peer that
    does not come within the Communicator's timeout causes a PeerError.

    Attributes:
        ranks: The members, as ranks of the Communicator.
        rank: This rank's place in `ranks`. The arguments `source` and `peer` count likewise.
        world_size: The number of members.
        stream: The CUDA stream of its calls, or None for the current one.

    Example:
        >>> ring = communicator.rings[0]
        >>> ring.wait_compute()
        >>> ring.all_reduce(gradients)
        >>> ring.wait_comm()
    """

    def __init__(self) -> None:
        raise TypeError("a Ring comes from a Communicator; use its inner, inter or rings")

    def _bind(
        self,
        process_groups: ProcessGroups,
        watchdog: Watchdog,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self.ranks, self.rank = process_groups.ranks, process_groups.ranks.index(watchdog.rank)
        self.world_size, self.stream = len(process_groups.ranks), stream
        self._process_groups, self._watchdog = process_groups, watchdog
        self._connected: set[tuple[object, ...]] = set()
        self._grouped: list[_Message] | None = None

    def wait_compute(self) -> None:
        """Puts the ring's later calls after the work that the current stream has now."""
        if self.stream is not None:
            self.stream.wait_event(torch.cuda.current_stream(self.stream.device).record_event())

    def wait_comm(self) -> None:
        """Puts the current stream's later work after the calls that the ring has now."""
        if self.stream is not None:
            torch.cuda.current_stream(self.stream.device).wait_event(self.stream.record_event())

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Replaces `tensor` by the "sum", "max" or "min" over the ring, and returns it.

        All ranks pass the same shape and `op`.
        """
        if op not in _REDUCTIONS:
            raise ValueError(f"op={op!r} must be one of {list(_REDUCTIONS)}")
        options = dist.AllreduceOptions()
        options.reduceOp = _REDUCTIONS[op]
        tensors = [_carried(tensor)]
        self._call("all_reduce", tensors, [0], lambda group, t: [group.allreduce(t, options)])
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Overwrites `tensor` with that of the rank `source`, and returns it.

        All ranks pass the same shape and `source`.
        """
        options = dist.BroadcastOptions()
        options.rootRank = whole_number("source", source, 0, self.world_size - 1)
        tensors = [_carried(tensor)]
        self._call("broadcast", tensors, [0], lambda group, t: [group.broadcast(t, options)])
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns all ranks' tensors as `[world_size, *shape]`. All pass the same shape."""
        out = self._empty(_carried(tensor), self.world_size, *tensor.shape)

        def issue(group: Any, used: list[Tensor]) -> list[Any]:
            return [group.allgather([list(used[1])], [used[0]])]

        self._call("all_gather", [tensor, out], [1], issue)
        return out

    def all_to_all(
        self,
        tensor: Tensor,
        send_counts: Sequence[int] | None = None,
        receive_counts: Sequence[int] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Sends each rank its count of rows, and returns the rows received, in order of rank.

        Args:
            tensor: `[rows, ...]`, with the rows for rank 0 first. All ranks pass the same `...`.
            send_counts: How many rows go to each rank. By default each gets an equal share.
            receive_counts: How many rows come from each rank, which must be what that rank sends
                here. Give both lists or neither.
            out: `[sum(receive_counts), ...]` for the result, of `tensor`'s dtype and device. It
                may be `tensor` itself.

        Example:
            >>> ring.all_to_all(torch.tensor([10, 11]) + 10 * ring.rank)  # On rank 0 of two.
            tensor([10, 20])
        """
        if (send_counts is None) != (receive_counts is None):
            raise ValueError("give both send_counts and receive_counts, or neither")
        rows = len(_carried(tensor))
        equal = [rows // self.world_size] * self.world_size
        sent = self._counts("send_counts", equal if send_counts is None else send_counts)
        received = self._counts(
            "receive_counts", sent if receive_counts is None else receive_counts
        )
        if sum(sent) != rows or sent[self.rank] != received[self.rank]:
            raise ValueError(
                f"tensor has {rows} rows, with send_counts={sent} and receive_counts={received}; "
                "the first must add up to the rows, and both must agree on this rank's own"
            )
        shape = (sum(received), *tensor.shape[1:])
        out = self._empty(tensor, *shape) if out is None else dense_tensor("out", out)
        if (out.shape, out.dtype, out.device) != (shape, tensor.dtype, tensor.device):
            raise ValueError(f"out must be {tensor.dtype} {list(shape)} on {tensor.device}")

        def issue(group: Any, used: list[Tensor]) -> list[Any]:
            source, into = used
            if -into.nbytes < into.data_ptr() - source.data_ptr() < source.nbytes:
                source = source.clone()  # A share that arrives would overwrite one yet to leave.
            if group is self._process_groups.gloo:
                return _swap_shares(group, source.split(sent), into.split(received))
            return [group.alltoall_base(into, source, received, sent, dist.AllToAllOptions())]

        self._call("all_to_all", [tensor, out], [1], issue)
        return out

    def send(self, tensor: Tensor, peer: int) -> None:
        """Sends `tensor` to `peer`, which calls `receive` with the same shape and dtype.

        Only the two ranks take part. If both send first, they must do so in `grouped()`.
        """
        self._message(tensor, peer, outgoing=True)

    def receive(self, tensor: Tensor, peer: int) -> Tensor:
        """Overwrites `tensor` with what `peer` sends, and returns it."""
        self._message(tensor, peer, outgoing=False)
        return tensor

    @contextlib.contextmanager
    def grouped(self) -> Iterator[None]:
        """Starts the block's sends and receives together at its end. All ranks enter it.

        Example:
            >>> with ring.grouped():
            ...     ring.send(outgoing, (ring.rank + 1) % ring.world_size)
            ...     ring.receive(incoming, (ring.rank - 1) % ring.world_size)
        """
        if self._grouped is not None:
            raise StateError("grouped() blocks cannot be nested")
        messages = self._grouped = []
        try:
            yield
        finally:
            self._grouped = None
        for kind in {*(self._process_groups.others or ())} - {"cpu"}:
            if ("all_reduce", kind) not in self._connected:  # NCCL sets a group up on all ranks.
                own = self._watchdog.device
                self.all_reduce(torch.zeros(1, device=own if own.type == kind else kind))
        for device in dict.fromkeys(message.tensor.device for message in messages):
            self._deliver("grouped", [m for m in messages if m.tensor.device == device])

    def _counts(self, name: str, counts: Sequence[int]) -> list[int]:
        if len(counts) != self.world_size or min(counts) < 0:
            raise ValueError(f"{name}={list(counts)} must hold {self.world_size} counts")
        return list(counts)

    def _message(self, tensor: Tensor, peer: int, outgoing: bool) -> None:
        if whole_number("peer", peer, 0, self.world_size - 1) == self.rank:
            raise ValueError(f"peer={peer} is this rank; name another")
        message = _Message(_carried(tensor), peer, outgoing)
        if self._grouped is None:
            self._deliver("send" if outgoing else "receive", [message])
        else:
            self._grouped.append(message)

    def _deliver(self, name: str, messages: list[_Message]) -> None:
        peers = sorted({self.ranks[message.peer] for message in messages})
        pair, group = self._process_groups.pair, None
        if pair is not None and name != "grouped" and messages[0].tensor.is_cuda:
            self._watchdog.check()
            members = tuple(sorted((self._watchdog.rank, *peers)))
            group, messages = pair(members), [messages[0]._replace(peer=members.index(peers[0]))]

        def issue(group: Any, used: list[Tensor]) -> list[Any]:
            device = used[0].device
            joined = name == "grouped" and group is not self._process_groups.gloo
            if joined := joined and coalesces(group, device):
                group._start_coalescing(device)
            works = [
                (group.send if message.outgoing else group.recv)([tensor], message.peer, 0)
                for message, tensor in zip(messages, used, strict=True)
            ]
            return [group._end_coalescing(device)] if joined else works

        written = [at for at, message in enumerate(messages) if not message.outgoing]
        self._call(name, [message.tensor for message in messages], written, issue, peers, group)

    @torch.inference_mode(False)  # gloo writes to it from a thread of its own.
    def _empty(self, like: Tensor, *shape: int) -> Tensor:
        if self.stream is None or not like.is_cuda:
            return like.new_empty(shape)
        with torch.cuda.stream(self.stream):
            out = like.new_empty(shape)
        out.record_stream(torch.cuda.current_stream(like.device))
        return out

    def _call(
        self,
        name: str,
        tensors: list[Tensor],
        written: list[int],
        issue: _Issue,
        peers: Sequence[int] = (),
        group: Any = None,
    ) -> None:
        self._watchdog.check()
        device = tensors[0].device
        if group is None:
            group = (self._process_groups.others or {}).get(device.type, self._process_groups.gloo)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.stream is not None and device.type == "cuda":
                stack.enter_context(torch.cuda.stream(self.stream))
                for tensor in tensors:
                    tensor.record_stream(self.stream)
            if group is None:
                _overwrite(tensors[-1], tensors[0])
                return
            used = [
                (t.cpu() if group is self._process_groups.gloo else t).contiguous() for t in tensors
            ]
            self._run(name, group, functools.partial(issue, group, used), used[0].device, peers)
            for at in written:
                if used[at] is not tensors[at]:
                    _overwrite(tensors[at], used[at])

    def _run(
        self,
        name: str,
        group: Any,
        start: Callable[[], list[Any]],
        device: torch.device,
        peers: Sequence[int],
    ) -> None:
        watchdog, use = self._watchdog, (name, device.type, *peers)
        during = f" during {watchdog.operation}" if watchdog.operation else ""
        ranks, call = peers or self.ranks, f"{name}(){during}"
        what = f"{watchdog.name_peers(ranks)} did not finish {call}"
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        captured = stream is not None and torch.cuda.is_current_stream_capturing()
        link = (device.type, *peers) if name in ("send", "receive") else (device.type,)
        if captured and link not in self._connected:
            raise StateError(
                f"{name}() would connect its ranks, which a CUDA graph cannot capture; make the "
                "call once before the capture"
            )

        def finish() -> None:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                for work in start():
                    work.wait()

        if is_gloo := group is self._process_groups.gloo:
            waiting: Any = watchdog.waiting(call, lambda: ranks, lambda: _abort_gloo(group))
        else:
            waiting = watchdog.blocking(what, ranks)
        with waiting:
            watchdog.check()  # A failure from here on aborts the call.
            try:
                if is_gloo or use in self._connected:
                    finish()
                else:  # NCCL connects on the host, with no deadline. At first, no abort reaches it.
                    within(watchdog.seconds, finish, device, watchdog.check)
            except (TimeoutError, RuntimeError) as error:
                symptom = f"{what} {(reason := watchdog.reason(error))}"
                is_late = reason == watchdog.overdue()
                raise watchdog.fail(
                    symptom if is_late else watchdog.cause(symptom, call)
                ) from error
        watchdog.check()
        self._connected |= {use, link}
        if captured:
            watchdog.captured = True
        elif stream is not None:
            watchdog.watch_stream(stream, functools.partial(has_failed, group, device), what, ranks)


class BoundRing(Ring):
    """A Ring as a Communicator makes it. The public class has no constructor."""

    def __init__(
        self,
        process_groups: ProcessGroups,
        watchdog: Watchdog,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._bind(process_groups, watchdog, stream)
        self._begun: list[Any] | None = None

    def begin_all_to_all(self, tensor: Tensor, out: Tensor) -> Callable[[], None]:
        """Has gloo's threads swap equal shares of host tensors. The result waits for that.

        It need not be called, and other calls may come before it.
        """
        self._watchdog.check()
        work = self._process_groups.gloo.alltoall_base(out, tensor, [], [], dist.AllToAllOptions())
        if self._begun is None:
            self._begun = []
            arguments = self._begun, self._process_groups, weakref.proxy(self._watchdog)
            self._watchdog.on_close.insert(0, functools.partial(_end_begun, *arguments))
        self._begun[:] = [*(other for other in self._begun if not other.is_completed()), work]
        return lambda: self._run(
            "all_to_all", self._process_groups.gloo, lambda: [work], tensor.device, ()
        )
