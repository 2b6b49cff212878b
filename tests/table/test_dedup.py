import pytest
import torch
from helpers import assert_same_bits
from oracle import AWKWARD_KEYS

import heterps


@pytest.mark.parametrize(
    ("count", "vocabulary"), [(0, 1), (1, 1), (1024, 10**9), (1025, 3), (70_000, 20_000)]
)
def test_dedup_keeps_first_occurrences_in_order(device, count, vocabulary):
    keys = torch.randint(vocabulary, (count,), device=device) * 2**32
    unique, restore = heterps.dedup(keys)
    assert unique.tolist() == list(dict.fromkeys(keys.tolist()))
    assert_same_bits(unique[restore], keys)


def test_dedup_tells_awkward_keys_apart_and_keeps_uint64(device):
    keys = torch.tensor(AWKWARD_KEYS * 2, device=device)
    assert heterps.dedup(keys)[0].tolist() == AWKWARD_KEYS
    unsigned = heterps.dedup(keys.view(torch.uint64))[0]
    assert unsigned.tolist() == [key % 2**64 for key in AWKWARD_KEYS]


@pytest.mark.parametrize("dim", [1, 24, 128])
def test_merge_grad_sums_segments_of_every_awkward_length(device, dim):
    lengths = torch.tensor([1, 2, 31, 32, 33, 64, 65, 511, 512, 513, 545, 8192, 8193, 8737])
    keys = torch.arange(len(lengths)).repeat_interleave(lengths)[torch.randperm(lengths.sum())]
    grads = torch.randint(-8, 9, (len(keys), dim)).float()
    unique, sums = heterps.merge_grad(keys.to(device), grads.to(device))
    assert_same_bits(sums, torch.zeros(len(lengths), dim).index_add(0, keys, grads)[unique.cpu()])


def test_a_keys_sum_does_not_depend_on_other_keys(device):
    keys, grads = torch.randint(3, (5000,), device=device), torch.randn(5000, 24, device=device)
    unique, sums = heterps.merge_grad(keys, grads)
    assert_same_bits(heterps.merge_grad(keys[keys == 1], grads[keys == 1])[1], sums[unique == 1])


def test_merge_grad_of_nothing(device):
    unique, sums = heterps.merge_grad(torch.arange(0, device=device), torch.ones(0, 24))
    assert (unique.shape, sums.shape) == ((0,), (0, 24))


@pytest.mark.parametrize("shape", [(3,), (2, 4), (3, 0), (3, 5000)])
def test_merge_grad_refuses_a_wrong_shape(shape):
    with pytest.raises(ValueError, match="grads has"):
        heterps.merge_grad(torch.arange(3), torch.ones(shape))
