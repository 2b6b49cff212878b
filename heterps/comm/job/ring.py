"""Collectives over some ranks, each under a deadline."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from heterps.comm.job.groups import Groups, coalesces, has_failed
from heterps.comm.job.watch import Watch, name_ranks, within
from heterps.errors import StateError
from heterps.table.checks import dense_tensor, whole_number

_REDUCTIONS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}

# What both gloo and NCCL carry. To either, any other is a failure of the group.
_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)

# Takes a group and contiguous tensors, and gives the works that it started.
_Issue = Callable[[Any, list[Tensor]], list[Any]]


class _Message(NamedTuple):
    tensor: Tensor
    peer: int
    outgoing: bool


def _carried(value: object) -> Tensor:
    tensor = dense_tensor("tensor", value)
    if tensor.dtype not in _DTYPES:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in _DTYPES)
        raise TypeError(f"tensor has dtype {tensor.dtype}; convert or view it as one of {names}")
    return tensor


class Ring:
    """Collectives over `ranks`, which all make the same calls in the same order.

    `rank`, `source` and `peer` count within the ring. On a CPU a call returns when it is done. On a
    GPU it is queued on the ring's `stream`, or on the current one if that is None.
    """

    def __init__(self) -> None:
        raise TypeError("a Ring comes from a Communicator; use its inner, inter or rings")

    @staticmethod
    def _of(groups: Groups, watch: Watch, stream: torch.cuda.Stream | None = None) -> "Ring":
        ring = Ring.__new__(Ring)
        ring._bind(groups, watch, stream)
        return ring

    def _bind(self, groups: Groups, watch: Watch, stream: torch.cuda.Stream | None = None) -> None:
        self.ranks, self.rank = groups.ranks, groups.ranks.index(watch.rank)
        self.world_size, self.stream = len(groups.ranks), stream
        self._groups, self._watch = groups, watch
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
        """In place. `op` is "sum", "max" or "min"."""
        if op not in _REDUCTIONS:
            raise ValueError(f"op={op!r} must be one of {list(_REDUCTIONS)}")
        options = dist.AllreduceOptions()
        options.reduceOp = _REDUCTIONS[op]
        tensors = [_carried(tensor)]
        self._call("all_reduce", tensors, [0], lambda group, t: [group.allreduce(t, options)])
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """In place."""
        options = dist.BroadcastOptions()
        options.rootRank = whole_number("source", source, 0, self.world_size - 1)
        tensors = [_carried(tensor)]
        self._call("broadcast", tensors, [0], lambda group, t: [group.broadcast(t, options)])
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[world_size, *shape]. Every rank gives the same shape."""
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

        With no counts, every rank has an equal share.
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
            return [group.alltoall_base(used[1], used[0], received, sent, dist.AllToAllOptions())]

        self._call("all_to_all", [tensor, out], [1], issue)
        return out

    def send(self, tensor: Tensor, peer: int) -> None:
        """Only the two ranks take part. If both send first, they must do so in `grouped()`."""
        self._message(tensor, peer, outgoing=True)

    def receive(self, tensor: Tensor, peer: int) -> Tensor:
        """In place."""
        self._message(tensor, peer, outgoing=False)
        return tensor

    @contextlib.contextmanager
    def grouped(self) -> Iterator[None]:
        """Starts the block's sends and receives together at its end. All ranks enter it."""
        if self._grouped is not None:
            raise StateError("grouped() blocks cannot be nested")
        messages = self._grouped = []
        try:
            yield
        finally:
            self._grouped = None
        for kind in {*(self._groups.others or ())} - {"cpu"}:
            if ("all_reduce", kind) not in self._connected:  # NCCL sets a group up on all ranks.
                own = self._watch.device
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
        def issue(group: Any, used: list[Tensor]) -> list[Any]:
            device = used[0].device
            joined = name == "grouped" and group is not self._groups.gloo
            if joined := joined and coalesces(group, device):
                group._start_coalescing(device)
            works = [
                (group.send if message.outgoing else group.recv)([tensor], message.peer, 0)
                for message, tensor in zip(messages, used, strict=True)
            ]
            return [group._end_coalescing(device)] if joined else works

        written = [at for at, message in enumerate(messages) if not message.outgoing]
        peers = sorted({self.ranks[message.peer] for message in messages})
        self._call(name, [message.tensor for message in messages], written, issue, peers)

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
    ) -> None:
        self._watch.check()
        device = tensors[0].device
        group = (self._groups.others or {}).get(device.type, self._groups.gloo)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.stream is not None and device.type == "cuda":
                stack.enter_context(torch.cuda.stream(self.stream))
                for tensor in tensors:
                    tensor.record_stream(self.stream)
            if group is None:
                tensors[-1].copy_(tensors[0])
                return
            used = [(t.cpu() if group is self._groups.gloo else t).contiguous() for t in tensors]
            self._run(name, group, functools.partial(issue, group, used), used[0].device, peers)
            for at in written:
                if used[at] is not tensors[at]:
                    tensors[at].copy_(used[at])

    def _suspects(self, peers: Sequence[int] = ()) -> str:
        return name_ranks(peers or [rank for rank in self.ranks if rank != self._watch.rank], "or")

    def _run(
        self,
        name: str,
        group: Any,
        start: Callable[[], list[Any]],
        device: torch.device,
        peers: Sequence[int],
    ) -> None:
        watch, use = self._watch, (name, device.type, *peers)
        during = f" during {watch.operation}" if watch.operation else ""
        what = f"{self._suspects(peers)} did not finish {name}(){during}"
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def finish() -> None:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                for work in start():
                    work.wait()

        try:
            if group is self._groups.gloo:
                finish()
            else:
                # NCCL connects on the host, with no deadline. At first, no abort can reach it.
                with watch.blocking(what):
                    finish() if use in self._connected else within(watch.seconds, finish, device)
        except (TimeoutError, RuntimeError) as error:
            raise watch.fail(f"{what} {watch.reason(error)}") from error
        watch.check()
        self._connected.add(use)
        if stream is not None and torch.cuda.is_current_stream_capturing():
            watch.captured = True
        elif stream is not None:
            watch.expect(stream, functools.partial(has_failed, group, device), what)
