"""Keeps ranks in step when they have different numbers of batches."""

import contextlib
import copy
import dataclasses
import io
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from heterps.comm.job.communicator import Communicator, communicator_for, job_of
from heterps.nn.inputs import as_sparse_batch, map_tensors
from heterps.table.context import in_turn

T = TypeVar("T")

_ENDED: Any = object()
_ADVICE = "pass join(batches, empty=a_batch_with_no_samples)"


def join(batches: Iterable[T], *, group: Any = None, empty: T | None = None) -> Iterator[T]:
    """Yields this rank's batches, and then empty ones until every rank has run out.

    The loop's whole body thus runs on all ranks, and DDP, schedulers and clipping stay in step.
    By default an empty batch is a real one with each tensor cut to no rows.
    """
    communicator = communicator_for(group)
    if communicator is None:
        yield from batches
        return
    own, unknown = iter(batches), empty is None
    latest = empty
    while True:
        batch = next(own, _ENDED)
        if batch is not _ENDED and empty is None:
            latest, unknown = batch, False
        answers = job_of(communicator).rendezvous.call(
            "join()", values=(batch is not _ENDED, unknown)
        )
        busy = [rank for rank, (has_batch, _) in enumerate(answers) if has_batch]
        if not busy:
            return
        if any(needs for _, needs in answers):
            guard = job_of(communicator).rendezvous.threads.guard
            borrowed = in_turn(guard, _borrow, communicator, busy[0], batch)
            latest, unknown = borrowed if unknown else latest, False
        yield batch if batch is not _ENDED else _empty_like(latest) if empty is None else empty


def _empty_like(batch: Any) -> Any:
    return _each_emptied(batch, [batch])[0]


def _each_emptied(whole: object, parts: list[Any]) -> list[Any]:
    """Plain values stay beside tensors. By themselves, they may be samples or stand for some."""
    emptied = list(map(_emptied, parts))
    if parts and all(map(operator.is_, emptied, parts)):
        raise TypeError(f"{reprlib.repr(whole)} in a batch has no tensor to empty; {_ADVICE}")
    return emptied


def _emptied(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch.detach()[:0].clone() if batch.dim() else batch
    if isinstance(batch, Mapping):
        return dict(zip(batch, _each_emptied(batch, list(batch.values())), strict=True))
    if isinstance(batch, tuple | list):
        parts = _each_emptied(batch, list(batch))
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if (sparse := as_sparse_batch(batch)) is not None:
        return map_tensors(sparse, _emptied)
    if dataclasses.is_dataclass(batch):
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        batch = copy.copy(batch)
        for name, part in _emptied(fields).items():
            object.__setattr__(batch, name, part)
        return batch
    if isinstance(batch, str | int | float | None):
        return batch
    raise TypeError(f"a batch holds a {type(batch).__name__}, which cannot be emptied; {_ADVICE}")


def _borrow(communicator: Communicator, lender: int, batch: Any) -> Any:
    """An empty batch for the ranks that have had none. Only tensors and plain containers travel."""
    job_of(communicator).rendezvous.call("join(), for a rank that has had no batch")
    file = io.BytesIO()
    if communicator.rank == lender:
        with contextlib.suppress(Exception):  # All ranks then fail to load it, and raise together.
            torch.save(_empty_like(batch), file)
    data = bytes.fromhex(job_of(communicator).gather(file.getvalue().hex())[lender])
    gpu = communicator.device if communicator.device.type == "cuda" else torch.device("cuda")

    def placed(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=gpu)

    try:
        return torch.load(io.BytesIO(data), map_location=placed, weights_only=True)
    except Exception as error:
        raise TypeError(
            f"a rank has no batch, and cannot be sent an empty one; {_ADVICE}"
        ) from error
