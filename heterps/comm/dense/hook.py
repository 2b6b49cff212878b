"""The allreduce as DistributedDataParallel's communication hook."""

import contextlib

import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket

from heterps.backend.operands import ELEMENTS
from heterps.comm.dense.allreduce import CustomAllreduce


def allreduce_hook(state: CustomAllreduce, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Averages gradients: `ddp.register_comm_hook(CustomAllreduce(), heterps.allreduce_hook)`.

    The CustomAllreduce must have DDP's group and device.
    """
    if not isinstance(state, CustomAllreduce):
        raise TypeError(f"the hook's state is {state!r}; register it with a CustomAllreduce")
    gradients = bucket.buffer()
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
        state._side_stream.wait_stream(torch.cuda.current_stream(state.device))
    with torch.cuda.stream(state._side_stream) if beside else contextlib.nullcontext():
        if gradients.dtype in ELEMENTS:
            state.all_reduce(gradients, "mean")
        else:
            state.check()
            if (communicator := state._communicator) is not None:
                communicator.all_reduce(gradients.div_(communicator.world_size))
        future.set_result(gradients)
    return future
