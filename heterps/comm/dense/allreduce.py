"""CustomAllreduce: the public calls, and their arguments."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from heterps.backend import Device, backend_for
from heterps.backend.dense import Message, Norm, add_norm
from heterps.comm.dense import checks
from heterps.comm.dense.team import Team
from heterps.comm.job.communicator import Communicator, communicator_for, job_size
from heterps.comm.job.thread_order import in_turn
from heterps.errors import StateError
from heterps.table.checks import real_number, whole_number

MAX_BYTES = 8 * 2**20
_MOST_BYTES = 2**30


class CustomAllreduce:
    """Adds up dense tensors over the ranks of `group`, through peer memory within each node.

    All ranks construct it, and then make the same calls in the same order. `group` is a process
    group or a Communicator; None is the default process group if there is one.

    A message of up to `one_shot_bytes` takes one shot, and a larger one two. By default that limit
    depends on the number of ranks. Past `max_bytes`, the group's library (NCCL or gloo) takes over.

    On a GPU, calls run on the current stream, in the order that they were made, and can be captured
    in a CUDA graph. They do not wait, so a later call raises the PeerError of one that has failed.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        device: Device = None,
        max_bytes: int = MAX_BYTES,
        one_shot_bytes: int | None = None,
    ) -> None:
        max_bytes = whole_number("max_bytes", max_bytes, 0, _MOST_BYTES)
        if one_shot_bytes is not None:
            one_shot_bytes = whole_number("one_shot_bytes", one_shot_bytes, 0)
        if device is None and isinstance(group, Communicator):
            device = group.device
        self._backend = backend_for(device)
        self.device = self._backend.device
        self._communicator = communicator_for(group, self.device)
        self._team: Team | None = None
        self._closed, self._may_be_early = False, group is None and not job_size()
        self.rank, self.world_size = 0, 1
        if (communicator := self._communicator) is not None:
            self.rank, self.world_size = communicator.rank, communicator.world_size
            options = self._backend, max_bytes, one_shot_bytes
            self._team = in_turn(
                communicator._roll_call.threads.guard, Team, communicator, *options
            )

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Replaces `tensor` by the "sum" or "mean" over all ranks, and returns it.

        It is float32, float16 or bfloat16, with equally many elements on all ranks. The sum is made
        in float32 and rounded once, and all ranks get the same bits. Autograd does not record it.
        """
        self._require_open()
        try:
            checks.writable("tensor", tensor, self.device)
            if not isinstance(op, str) or op not in ("sum", "mean"):
                raise ValueError(f"op={op!r} must be 'sum' or 'mean'")
        except (TypeError, ValueError) as error:
            self._refuse("all_reduce()", error)
        if self._team is not None:
            divisor, dense = self.world_size if op == "mean" else 1, _contiguous(tensor)
            self._team.reduce(Message(dense.numel(), dense.dtype, 0, divisor), dense)
            _write_back(dense, tensor)
        return tensor

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
    ) -> Tensor:
        """Adds all ranks' `x` to `residual`, and returns weight·residual/√(mean(residual²) + eps).

        `x` and `residual` are [..., hidden], and `weight` is [hidden], all of one dtype. `hidden`
        is at most 16,384. Both results are rounded once from float32, and `x` is not written.
        """
        self._require_open()
        try:
            checks.norm_arguments(x, residual, weight, self.device)
            eps = real_number("eps", eps, 0)
        except (TypeError, ValueError) as error:
            self._refuse("all_reduce_rms_norm()", error)
        added = _contiguous(residual)
        x = _apart(_contiguous(x), added)
        norm = Norm(added, _apart(_contiguous(weight), added), x.new_empty(x.shape), eps)
        if self._team is None:
            add_norm(self._backend, x, norm)
        else:
            self._team.reduce(Message(x.numel(), x.dtype, x.shape[-1]), x, norm)
        _write_back(norm.residual, residual)
        return norm.out

    @torch.inference_mode(False)
    def buffer(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros in registered memory, which peers read where it lies. All ranks call it.

        When one rank passes such a tensor to a call, or a view of it, all must pass the same view.
        The memory stays registered until `close`.
        """
        self._require_open()
        try:
            size = checks.buffer_shape(shape, dtype)
        except (TypeError, ValueError) as error:
            self._refuse("buffer()", error, roll_call=True)
        memory = self._team.register(size.numel() * dtype.itemsize) if self._team else None
        if memory is None:
            return torch.zeros(size, dtype=dtype, device=self.device)
        return memory.view(dtype).view(size)

    def check(self) -> None:
        """Raises PeerError if a call or a replay is known to have failed. It does not wait."""
        self._require_open()
        if self._team is not None:
            self._team.check()

    def synchronize(self) -> None:
        """Waits for the calls so far, and for replays on the current stream. Then as `check`."""
        if self._team is not None:
            self._team.wait()
        self.check()

    def stats(self) -> dict[str, Any]:
        """The `calls` that took each path, the `buffer_bytes`, and the reason for a `fallback`."""
        team = self._team
        return {
            "calls": dict(team.calls) if team else {},
            "buffer_bytes": team.size if team else 0,
            "fallback": team and team.fallback,
        }

    def close(self) -> None:
        """Waits for this rank's calls, and raises a failure that none has raised yet.

        Peers may still be reading the memory, so it is freed with the Communicator, or when another
        CustomAllreduce is built after all ranks have closed this one.
        """
        team, self._team, self._closed = self._team, None, True
        if team is not None:
            team.close()

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        # Peers spin until its kernel starts, so that should go ahead of backward's.
        return torch.cuda.Stream(self.device, priority=-1)

    def _require_open(self) -> None:
        if self._closed:
            raise StateError("the CustomAllreduce is closed; make another")
        if self._may_be_early and job_size() > 1:
            raise StateError(
                "the CustomAllreduce was built before the process group, so it holds this rank "
                "alone; build it after heterps.init() or init_process_group()"
            )

    def _refuse(self, operation: str, error: Exception, roll_call: bool = False) -> NoReturn:
        if self._communicator and self._team and (roll_call or self._team.hosts_meet):
            self._communicator._roll_call.refuse(operation, error)
        raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.nullcontext() if error is None else contextlib.suppress(Exception):
            self.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a heterps.CustomAllreduce cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"CustomAllreduce(rank {self.rank} of {self.world_size}, device='{self.device}')"


def _contiguous(tensor: Tensor) -> Tensor:
    """With its values in its memory as they are, and in order."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_neg().contiguous()


def _apart(read: Tensor, written: Tensor) -> Tensor:
    offset = read.data_ptr() - written.data_ptr()
    return read.detach().clone() if -read.nbytes < offset < written.nbytes else read


def _write_back(written: Tensor, tensor: Tensor) -> None:
    if written is tensor:
        increment_version(tensor)  # Autograd must learn of a kernel's write, if it kept the tensor.
    else:
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(written)
