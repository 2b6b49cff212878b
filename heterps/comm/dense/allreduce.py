"""CustomAllreduce and its DDP hook: the public calls, and the checks of their arguments."""

import contextlib
import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.autograd.graph import increment_version

from heterps.backend import Device, backend_for
from heterps.backend.allreduce_ops import MOST_HIDDEN, Message, Norm, add_norm
from heterps.backend.operands import ELEMENTS
from heterps.comm.dense.reducer import Reducer
from heterps.comm.job.communicator import Communicator, communicator_for, job_of, job_size
from heterps.errors import StateError
from heterps.table.checks import dense_tensor, real_number, whole_number
from heterps.table.context import in_turn

MAX_BYTES = 8 * 2**20
_MOST_BYTES = 2**30
_DTYPES = "float32, float16 or bfloat16"


class _HookState:
    """What `allreduce_hook` needs of a CustomAllreduce, beside its public calls."""

    def __init__(self, communicator: Communicator | None, device: torch.device) -> None:
        self.communicator, self._device = communicator, device

    @functools.cached_property
    def side_stream(self) -> torch.cuda.Stream:
        # Peers spin until its kernel starts, so that should go ahead of backward's.
        return torch.cuda.Stream(self._device, priority=-1)


_hook_states: "weakref.WeakKeyDictionary[CustomAllreduce, _HookState]" = weakref.WeakKeyDictionary()


class CustomAllreduce:
    """Adds up dense tensors over the ranks of `group`, through peer memory within each node.

    All ranks construct it, and then make the same calls in the same order. On a GPU, calls run on
    the current stream, in the order that they were made, and can be captured in a CUDA graph. They
    do not wait, so a later call raises the PeerError of one that has failed.

    Args:
        group: A process group or a Communicator. None is the default process group if there is one.
        device: Where the tensors are. By default it is that of a Communicator given as `group`,
            else the current GPU, else the CPU.
        max_bytes: A larger message goes to the process group's library, NCCL or gloo. All ranks
            give the same value.
        one_shot_bytes: Up to this size, each rank reads all of the others' values. Past it, each
            adds up a share, and all gather the sums. By default it depends on the number of ranks.
            All ranks give the same value.

    Example:
        >>> with heterps.init() as job, heterps.CustomAllreduce() as allreduce:
        ...     total = allreduce.all_reduce(torch.ones(1024, device=job.device))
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
        _hook_states[self] = _HookState(self._communicator, self.device)
        self._reducer: Reducer | None = None
        self._closed, self._may_be_early = False, group is None and not job_size()
        self.rank, self.world_size = 0, 1
        if (communicator := self._communicator) is not None:
            self.rank, self.world_size = communicator.rank, communicator.world_size
            options = self._backend, max_bytes, one_shot_bytes
            self._reducer = in_turn(
                job_of(communicator).rendezvous.threads.guard, Reducer, communicator, *options
            )

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Replaces `tensor` by the "sum" or "mean" over all ranks, and returns it.

        The sum is made in float32 and rounded once, and all ranks get the same bits. Autograd does
        not record it.

        Args:
            tensor: float32, float16 or bfloat16 on `device`, of any shape and strides. All ranks
                pass the same dtype and equally many elements.
            op: "sum" or "mean", the same on all ranks.
        """
        self._require_open()
        try:
            _check_writable("tensor", tensor, self.device)
            if not isinstance(op, str) or op not in ("sum", "mean"):
                raise ValueError(f"op={op!r} must be 'sum' or 'mean'")
        except (TypeError, ValueError) as error:
            self._refuse("all_reduce()", error)
        if self._reducer is not None:
            divisor, dense = self.world_size if op == "mean" else 1, _contiguous(tensor)
            self._reducer.reduce(Message(dense.numel(), dense.dtype, 0, divisor), dense)
            _write_back(dense, tensor)
        return tensor

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
    ) -> Tensor:
        """Adds all ranks' `x` to `residual`, and returns weight·residual/√(mean(residual²) + eps).

        Both results are rounded once from float32. It has no backward, so call it under
        `torch.no_grad()`. All ranks pass the same shapes and dtype.

        Args:
            x: This rank's `[..., hidden]` term, in float32, float16 or bfloat16 on `device`. It is
                not written. `hidden` is at most 16,384.
            residual: Of the shape and dtype of `x`. It is updated in place.
            weight: `[hidden]`, of the dtype of `x`.
            eps: Added to each row's mean square.

        Returns:
            A new tensor of the shape and dtype of `x`.

        Example:
            >>> hidden = allreduce.all_reduce_rms_norm(partial, residual, norm.weight.detach())
        """
        self._require_open()
        try:
            _check_norm_arguments(x, residual, weight, self.device)
            eps = real_number("eps", eps, 0)
        except (TypeError, ValueError) as error:
            self._refuse("all_reduce_rms_norm()", error)
        added = _contiguous(residual)
        x = _apart(_contiguous(x), added)
        norm = Norm(added, _apart(_contiguous(weight), added), x.new_empty(x.shape), eps)
        if self._reducer is None:
            add_norm(self._backend, x, norm)
        else:
            self._reducer.reduce(Message(x.numel(), x.dtype, x.shape[-1]), x, norm)
        _write_back(norm.residual, residual)
        return norm.out

    @torch.inference_mode(False)
    def buffer(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros in registered memory, which peers read where it lies. All ranks call it.

        When one rank passes such a tensor to a call, or a view of it, all must pass the same view.
        The memory stays registered until `close`.

        Args:
            shape: A length or a shape, of equally many bytes on all ranks.
            dtype: float32, float16 or bfloat16.

        Example:
            >>> gradients = allreduce.buffer(2**20)
            >>> allreduce.all_reduce(gradients.copy_(own), "mean")
        """
        self._require_open()
        try:
            size = _check_buffer_shape(shape, dtype)
        except (TypeError, ValueError) as error:
            self._refuse("buffer()", error, rendezvous=True)
        memory = self._reducer.register(size.numel() * dtype.itemsize) if self._reducer else None
        if memory is None:
            return torch.zeros(size, dtype=dtype, device=self.device)
        return memory.view(dtype).view(size)

    def check(self) -> None:
        """Raises PeerError if a call or a replay is known to have failed. It does not wait."""
        self._require_open()
        if self._reducer is not None:
            self._reducer.check()

    def synchronize(self) -> None:
        """Waits for the calls so far, and for replays on the current stream. Then as `check`."""
        if self._reducer is not None:
            self._reducer.wait()
        self.check()

    def stats(self) -> dict[str, Any]:
        """The `calls` that took each path, the `buffer_bytes`, and the reason for a `fallback`."""
        reducer = self._reducer
        return {
            "calls": dict(reducer.calls) if reducer else {},
            "buffer_bytes": reducer.size if reducer else 0,
            "fallback": reducer and reducer.fallback,
        }

    def close(self) -> None:
        """Waits for this rank's calls, and raises a failure that none has raised yet.

        Peers may still be reading the memory, so it is freed with the Communicator, or when another
        CustomAllreduce is built after all ranks have closed this one.
        """
        reducer, self._reducer, self._closed = self._reducer, None, True
        if reducer is not None:
            reducer.close()

    def _require_open(self) -> None:
        if self._closed:
            raise StateError("the CustomAllreduce is closed; make another")
        if self._may_be_early and job_size() > 1:
            raise StateError(
                "the CustomAllreduce was built before the process group, so it holds this rank "
                "alone; build it after heterps.init() or init_process_group()"
            )

    def _refuse(self, operation: str, error: Exception, rendezvous: bool = False) -> NoReturn:
        if self._communicator and self._reducer and (rendezvous or self._reducer.uses_rendezvous):
            job_of(self._communicator).rendezvous.refuse(operation, error)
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


def allreduce_hook(state: CustomAllreduce, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Averages DistributedDataParallel's gradients over the ranks. All ranks register it.

    Args:
        state: A CustomAllreduce with DDP's process group and device.
        bucket: DDP passes it. Sparse gradients are refused.

    Example:
        >>> model = DistributedDataParallel(model)
        >>> model.register_comm_hook(heterps.CustomAllreduce(), heterps.allreduce_hook)
    """
    if not isinstance(state, CustomAllreduce):
        raise TypeError(f"the hook's state is {state!r}; register it with a CustomAllreduce")
    hook, gradients = _hook_states[state], bucket.buffer()
    if gradients.is_sparse:
        raise TypeError(
            "allreduce_hook cannot average a sparse gradient; in place of the layer that has "
            "sparse=True, use heterps.Embedding, or sparse=False"
        )
    future: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[gradients.device] if gradients.is_cuda else None
    )
    # Backward goes on beside a bucket's sum. After the last, nothing is left to go on.
    beside = gradients.is_cuda and not bucket.is_last()
    if beside:
        hook.side_stream.wait_stream(torch.cuda.current_stream(state.device))
    with torch.cuda.stream(hook.side_stream) if beside else contextlib.nullcontext():
        if gradients.dtype in ELEMENTS:
            state.all_reduce(gradients, "mean")
        else:
            state.check()
            if (communicator := hook.communicator) is not None:
                communicator.all_reduce(gradients.div_(communicator.world_size))
        future.set_result(gradients)
    return future


def _check_summable(name: str, value: object, device: torch.device) -> Tensor:
    tensor = dense_tensor(name, value)
    if tensor.dtype not in ELEMENTS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass {_DTYPES}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; move it to {device}")
    if tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, or is nested; pass a plain tensor")
    return tensor


def _check_writable(name: str, value: object, device: torch.device) -> Tensor:
    tensor = _check_summable(name, value, device)
    if not tensor.is_contiguous() and any(
        size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so it cannot hold the result; pass a clone() of it")
    return tensor


def _check_norm_arguments(
    x: Tensor, residual: Tensor, weight: Tensor, device: torch.device
) -> None:
    _check_summable("x", x, device), _check_writable("residual", residual, device)
    _check_summable("weight", weight, device)
    if not x.dim() or not 1 <= x.shape[-1] <= MOST_HIDDEN:
        raise ValueError(f"x has shape {list(x.shape)}; its last size must be 1 to {MOST_HIDDEN}")
    for name, tensor, shape in (("residual", residual, x.shape), ("weight", weight, x.shape[-1:])):
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; pass that of x, {x.dtype}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; pass {list(shape)}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, residual, weight)):
        raise ValueError(
            "x, residual or weight requires a gradient, and all_reduce_rms_norm has no backward; "
            "call it under torch.no_grad()"
        )


def _check_buffer_shape(shape: int | Sequence[int], dtype: object) -> torch.Size:
    if not isinstance(dtype, torch.dtype) or dtype not in ELEMENTS:
        raise TypeError(f"dtype={dtype!r} must be {_DTYPES}")
    given = shape if isinstance(shape, Sequence) else [shape]
    sizes = [whole_number("shape", size, 0) for size in given]
    if math.prod(size or 1 for size in sizes) * dtype.itemsize > 2**40:
        raise ValueError(f"shape={shape!r} is over a terabyte; ask for a smaller buffer")
    return torch.Size(sizes)
