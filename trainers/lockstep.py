"""Keeps the ranks together, so that a fault which one finds in its input stops them all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

import heterps

from .budgets import Budgets

_FINISHED = -1


class InputError(heterps.Error):
    """Some rank could not read or hold its input. All ranks raise it, with the same message."""


@contextmanager
def reading_together(communicator: heterps.Communicator) -> Iterator[Callable[[int], None]]:
    """Gives a function for all ranks to call with the checksum of each block that they have read.

    A ValueError or OSError on any rank becomes an `InputError` on all. They sync after each block,
    and not just at the end, so that no wait grows with the files and runs into the timeout.
    """
    try:
        yield lambda checksum: _compare_ranks(communicator, checksum)
    except (ValueError, OSError) as error:
        _compare_ranks(communicator, _FINISHED, str(error) or repr(error))
    else:
        _compare_ranks(communicator, _FINISHED)


@contextmanager
def fitting_together(budgets: Budgets, communicator: heterps.Communicator) -> Iterator[None]:
    """For a block of calls on tables. A rank's lack of room becomes an `InputError` on all.

    They sync only after an error: that rank's call has raised `PeerError` on the others.
    """
    try:
        yield
    except (heterps.CapacityError, heterps.PeerError) as error:
        problem = budgets.explain(error) if isinstance(error, heterps.CapacityError) else ""
        _share(communicator, problem)
        raise


@contextmanager
def opening_together(budgets: Budgets, communicator: heterps.Communicator) -> Iterator[None]:
    """As `fitting_together`, for a block that makes tables, and may find the disk unusable."""
    try:
        with budgets.opening():
            yield
    except heterps.CapacityError as error:
        _share(communicator, budgets.explain(error))
    except (ValueError, OSError, heterps.PeerError) as error:
        _share(communicator, "" if isinstance(error, heterps.PeerError) else str(error))
        raise


def broadcast_path(communicator: heterps.Communicator, path: str) -> str:
    """Returns rank 0's path."""
    own = os.fsencode(path)
    size = int(communicator.broadcast(torch.tensor([len(own)]), 0))
    return os.fsdecode(_broadcast(communicator, own, size, 0))


def _broadcast(communicator: heterps.Communicator, own: bytes, size: int, rank: int) -> bytes:
    text = torch.tensor(list(own.ljust(size)[:size]), dtype=torch.uint8)
    return bytes(communicator.broadcast(text, rank).tolist())


def _share(communicator: heterps.Communicator, problem: str) -> None:
    """Raises the first rank's problem, if any has one."""
    with suppress(heterps.PeerError):
        _compare_ranks(communicator, _FINISHED, problem)
    if problem:  # The job has broken, so this rank must speak for itself.
        raise ValueError(problem)


def _compare_ranks(communicator: heterps.Communicator, checksum: int, problem: str = "") -> None:
    own = problem.encode(errors="backslashreplace")
    checksums, sizes = communicator.all_gather(torch.tensor([checksum, len(own)])).T.tolist()
    for rank, size in enumerate(sizes):
        if size:
            raise InputError(_broadcast(communicator, own, size, rank).decode())
    for rank, of_rank in enumerate(checksums):
        if of_rank != checksums[0]:
            raise InputError(
                f"rank 0 and rank {rank} have read different rows; give all ranks the same "
                "files, and each will take its share"
            )
