"""What a GPU's deduplication cannot do is refused on a CPU too, so that any test finds it."""

import pytest
import torch

from heterps.backend import backend_for, batch_ops
from heterps.backend.operands import Bags, Placement


def test_segments_are_made_once_and_only_if_that_was_announced(device):
    backend, keys = backend_for(device), torch.tensor([5, 7, 5], device=device)
    placement = Placement(Bags(3, 3), backend.ints(3).zero_())
    announced = batch_ops.dedup(backend, keys, None, 3, for_segments=True)
    assert batch_ops.segment_now(backend, announced, placement).starts[:3].tolist() == [0, 2, 3]
    for unique in (announced, batch_ops.dedup(backend, keys, None, 3)):
        with pytest.raises(AssertionError, match="not deduplicated for segments"):
            batch_ops.segment(backend, unique, placement)
