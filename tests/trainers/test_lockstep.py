import jobs
import pytest

import heterps
from heterps_trainers.lockstep import InputError, reading_together

on_three_ranks = jobs.on_ranks(
    devices=["cpu"], layouts=["1x3"], routes=["direct"], launchers=["torchrun"]
)


def read(communicator: heterps.Communicator, blocks: list[int | Exception]) -> None:
    with reading_together(communicator) as compare_block:
        for block in blocks:
            if isinstance(block, Exception):
                raise block
            compare_block(block)


@on_three_ranks
def test_one_ranks_fault_is_raised_on_all(job) -> None:
    communicator = heterps.Communicator(device="cpu")
    blocks = [[1, 2, 3], [1, OSError("é is gone")], [1, ValueError("a longer message")]]
    with communicator, pytest.raises(InputError, match=r"^é is gone$"):
        read(communicator, blocks[communicator.rank])


@on_three_ranks
def test_ranks_that_read_different_files_are_stopped(job) -> None:
    with heterps.Communicator(device="cpu") as communicator:
        for odd in ([1, 5], [1], [1, 2, 3]):
            with pytest.raises(InputError, match="rank 0 and rank 2 have read different rows"):
                read(communicator, odd if communicator.rank == 2 else [1, 2])
