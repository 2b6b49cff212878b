"""What a GPU's plan cannot do is refused on a CPU too, so that no test needs a GPU to find it."""

import pytest
import torch

from heterps.backend import backend_for
from heterps.backend.operands import Bags, Placement
from heterps.table.plan import describe_features


def test_keys_are_grouped_once_and_only_if_that_was_announced(device):
    backend, keys = backend_for(device), torch.tensor([5, 7, 5], device=device)
    features = describe_features(backend, [], pooled=False)
    placement = Placement(Bags(3, 3), features, backend.ints(3).zero_(), None)
    grouped = backend.dedup(keys, None, 3)
    with backend.grouping(grouped, placement, None) as segments:
        pass
    assert segments.starts[:3].tolist() == [0, 2, 3]
    for distinct in (grouped, backend.dedup(keys, None, 3, groups=False)):
        with pytest.raises(AssertionError, match="not deduplicated for grouping"):
            backend.grouping(distinct, placement, None)
