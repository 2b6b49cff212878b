import sys
import weakref

import torch

from heterps.backend.runtime import view_bytes


def test_a_view_shares_the_memory_and_keeps_its_owner(device):
    owner = torch.zeros(1000, dtype=torch.uint8, device=device)
    view, held = view_bytes(owner, owner.device, owner.data_ptr() + 8, 992), weakref.ref(owner)
    assert (view.device, view.dtype, view.shape) == (owner.device, torch.uint8, (992,))
    view[-2:] = 7
    assert owner.nonzero().tolist() == [[998], [999]]
    part = view[1:]
    del owner, view
    assert held() is not None
    del part
    assert held() is None


def test_views_leave_no_objects_behind(device):
    owner, blocks = torch.zeros(5000, dtype=torch.uint8, device=device), []
    for _ in range(2):
        for size in range(1000, 5000):
            view_bytes(owner, owner.device, owner.data_ptr(), size)
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 400
