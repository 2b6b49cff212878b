import errno
import os

import pytest
import torch

from heterps.table.tiers.disk import read_records
from heterps.table.tiers.folder import Buffers, Folder

SIZE, RECORD = 2**23, 528


@pytest.fixture
def file(tmp_path):
    folder, data = Folder(tmp_path, "rank0"), torch.randint(256, (SIZE,), dtype=torch.uint8)
    path, descriptor = folder.new_file()
    path.write_bytes(data.numpy().tobytes())
    yield descriptor, data
    os.close(descriptor)


def read(descriptor, offsets, queued):
    entries = torch.randperm(len(offsets))
    to = torch.zeros(len(offsets), RECORD, dtype=torch.uint8)
    with Buffers().lent(128, 2**13) as buffers:
        read_records(descriptor, offsets, entries, to, buffers, queued)
    return to[entries]


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize("count", [1, 7, 300, 5000])
def test_each_record_reaches_its_entry(file, queued, count):
    descriptor, data = file
    offsets = torch.randint(SIZE - RECORD, (count,)).sort().values
    offsets[-1] = SIZE - RECORD
    assert torch.equal(read(descriptor, offsets, queued), data.unfold(0, RECORD, 1)[offsets])


@pytest.mark.parametrize("queued", [True, False])
def test_a_read_that_fails_is_an_error(file, queued):
    offsets = torch.arange(0, SIZE + 1, 2**14)
    for descriptor, number in ((file[0], errno.ENODATA), (-1, errno.EBADF)):
        with pytest.raises(OSError, match=os.strerror(number)):
            read(descriptor, offsets, queued)
