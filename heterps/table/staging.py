"""Brings keys and values to a device in chunks, so that a load needs little memory there."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from heterps.table.checks import as_int64

CHUNK_BYTES = 2**26

# While the device inserts one chunk, the next two are on their way, each on a stream of its own.
_STREAMS = 2


class Chunk(NamedTuple):
    keys: Tensor
    values: Tensor


def chunk_rows(dim: int) -> int:
    return max(CHUNK_BYTES // (8 + 4 * dim), 1)


def converted(keys: Tensor, values: Tensor, device: torch.device) -> Chunk:
    return Chunk(as_int64(keys, device), values.detach().to(device, torch.float32).contiguous())


def _upload(tensor: Tensor, stream: torch.cuda.Stream) -> Tensor:
    with torch.cuda.stream(stream):
        # Copied even if it is pinned already, since the caller may refill it.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(stream.device, non_blocking=True)


def _arrived(keys: Tensor, values: Tensor, event: torch.cuda.Event) -> Chunk:
    current = torch.cuda.current_stream(keys.device)
    current.wait_event(event)
    keys.record_stream(current)
    values.record_stream(current)
    return converted(keys, values, keys.device)


def staged(keys: Tensor, values: Tensor, device: torch.device, rows: int) -> Iterator[Chunk]:
    """int64 keys and float32 values on the device, in order, `rows` at a time."""
    chunks = ((keys[at : at + rows], values[at : at + rows]) for at in range(0, len(keys), rows))
    if device.type == "cpu" or keys.is_cuda or values.is_cuda:
        yield from (converted(*chunk, device) for chunk in chunks)
        return
    streams = [torch.cuda.Stream(device) for _ in range(_STREAMS)]
    coming: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()
    for number, (its_keys, its_values) in enumerate(chunks):
        stream = streams[number % _STREAMS]
        uploads = _upload(its_keys, stream), _upload(its_values.detach(), stream)
        coming.append((*uploads, stream.record_event()))
        if len(coming) > _STREAMS:
            yield _arrived(*coming.popleft())
    yield from (_arrived(*chunk) for chunk in coming)
