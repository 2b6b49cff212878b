"""Keeps the ranks together while they read, so that a fault which one finds stops them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

import heterps

_FINISHED = -1


class InputError(heterps.Error):
    """Some rank could not read its input. All ranks raise it together, with the same message."""


@contextmanager
def reading_together(communicator: heterps.Communicator) -> Iterator[Callable[[int], None]]:
    """Gives a function for all ranks to call with the checksum of each block that they have read.

    A ValueError or OSError on any rank becomes an `InputError` on all. They meet after each block,
    and not just at the end, so that no wait grows with the files and runs into the timeout.
    """
    try:
        yield lambda checksum: _meet(communicator, checksum)
    except (ValueError, OSError) as error:
        _meet(communicator, _FINISHED, str(error) or repr(error))
    else:
        _meet(communicator, _FINISHED)


def _meet(communicator: heterps.Communicator, checksum: int, problem: str = "") -> None:
    own = problem.encode(errors="backslashreplace")
    checksums, sizes = communicator.all_gather(torch.tensor([checksum, len(own)])).T.tolist()
    for rank, size in enumerate(sizes):
        if size:
            text = torch.tensor(list(own.ljust(size)[:size]), dtype=torch.uint8)
            raise InputError(bytes(communicator.broadcast(text, rank).tolist()).decode())
    for rank, theirs in enumerate(checksums):
        if theirs != checksums[0]:
            raise InputError(
                f"rank 0 and rank {rank} have read different rows; give all ranks the same "
                "files, and each will take its share"
            )
