"""What `top_k` and `sample` must give, from plain tensors."""

import math

import torch
from helpers import assert_same_bits

from heterps.bench.workloads import scramble

MOST = torch.finfo(torch.float32).max


def scrambled(count, start=0):
    return scramble(torch.arange(start, start + count))


def best_rows(keys, values, queries, k, exclude=None, filler=-1):
    """`exclude` has a collection of keys for each query."""
    keys, order = keys.cpu().sort()
    scores = queries.cpu().double() @ values.cpu().double()[order].T
    scores = scores.clamp(-MOST, MOST).float()
    for row, excluded in zip(scores, () if exclude is None else exclude, strict=False):
        row[torch.isin(keys, torch.as_tensor(excluded, dtype=torch.int64).cpu())] = -torch.inf
    scores = torch.nn.functional.pad(scores, (0, k), value=-torch.inf)
    scores, places = (part[:, :k] for part in scores.sort(descending=True, stable=True))
    keys = torch.nn.functional.pad(keys, (0, k))[places]
    return scores, keys.where(scores > -torch.inf, filler)


def assert_best(found, expected):
    """torch adds in another order, so one score in millions may round the other way."""
    assert_same_bits(found[1], expected[1])
    torch.testing.assert_close(found[0].cpu(), expected[0], rtol=2e-7, atol=0)


def assert_drawn_from(drawn, keys, weights):
    """By Pearson's test, at six standard deviations either way, and by each one's probability."""
    keys, order = keys.sort()
    found, logs = (part.cpu() for part in drawn)
    probabilities = (weights.double() / weights.sum())[order]
    places = torch.searchsorted(keys, found).clamp(max=len(keys) - 1)
    assert_same_bits(keys[places], found)
    torch.testing.assert_close(logs, probabilities[places].log().float(), rtol=1e-6, atol=1e-6)
    expected, seen = len(found) * probabilities, places.bincount(minlength=len(keys))
    statistic = ((seen - expected).square() / expected)[expected > 0].sum()
    freedom = int((expected > 0).sum()) - 1
    assert abs(statistic - freedom) <= 6 * math.sqrt(2 * freedom), (statistic, freedom)
