"""Each rank's input to an allreduce, and what must come of them."""

import functools

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def drawn(seed, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def terms_of(ranks, dtype, *shape):
    return [drawn(rank, dtype, *shape) for rank in range(ranks)]


def ordered_sum(terms, nodes):
    """In float32, by rank within each node. Two nodes' sums have one sum, in either order."""
    assert len(nodes) <= 2
    within = [functools.reduce(torch.add, [terms[rank].float() for rank in node]) for node in nodes]
    return functools.reduce(torch.add, within)


def normed(terms, residual, weight, eps):
    """The new residual and the result, in float64."""
    added = residual.double() + sum(term.double() for term in terms)
    return added, weight.double() * added / (added.square().mean(-1, keepdim=True) + eps).sqrt()


def assert_rounded_once(found, exact):
    """Within half a step of the dtype, beside float32's own error on numbers of about 1 to 10."""
    info = torch.finfo(found.dtype)
    torch.testing.assert_close(found.cpu().double(), exact, rtol=info.eps / 2 + 1e-6, atol=4e-6)


def misaligned(tensor, offset):
    """The same values, that many elements into their storage."""
    return tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape).copy_(tensor)
