import pytest
import torch
from dense_oracle import DTYPES, assert_rounded_once, drawn, misaligned, normed, terms_of
from helpers import assert_same_bits
from jobs import on_ranks

import heterps

EPS = 1e-5
# A row of one element may cancel to nearly 0, and a small eps would then magnify its rounding.
LARGE_EPS = 0.5
TORCHRUN = {"launchers": ["torchrun"]}


def check_norm(allreduce, dtype, shape, place=lambda name, tensor: tensor, eps=EPS):
    """Each rank has a residual of its own. `place` may move an argument."""
    terms, weight = terms_of(allreduce.world_size, dtype, *shape), drawn(50, dtype, shape[-1])
    given = {"x": terms[allreduce.rank], "residual": drawn(60 + allreduce.rank, dtype, *shape)}
    added, expected = normed(terms, given["residual"], weight, eps)
    x, residual, weight = (
        place(name, tensor.to(allreduce.device, copy=True))
        for name, tensor in (given | {"weight": weight}).items()
    )
    out = allreduce.all_reduce_rms_norm(x, residual, weight, eps)
    assert_rounded_once(residual, added)
    assert_rounded_once(out, expected)
    assert (out.dtype, out.device) == (dtype, allreduce.device)
    assert_same_bits(x, given["x"])
    return out


@on_ranks(**TORCHRUN)
def test_80_rows_of_7168_in_float16_are_rounded_once_on_every_path(job):
    paths = set()
    for limits in ({"one_shot_bytes": 2**21}, {"one_shot_bytes": 0}, {"max_bytes": 2**20}):
        allreduce = heterps.CustomAllreduce(job.group, device=job.device, **limits)
        check_norm(allreduce, torch.float16, (80, 7168))
        buffer = allreduce.buffer((80, 7168), torch.float16)

        def registered(name, tensor, buffer=buffer):
            return buffer.copy_(tensor) if name == "x" else tensor

        check_norm(allreduce, torch.float16, (80, 7168), registered)
        paths |= allreduce.stats()["calls"].keys()
    if allreduce.stats()["fallback"]:
        assert paths == {"library"}
    elif len(job.communicator.topology.nodes) == 1:
        assert paths == {"one_shot", "two_shot", "two_shot_registered", "library"}
    else:
        assert paths == {"between_nodes", "between_nodes_registered", "library"}


SHAPES = [
    (torch.float32, (300, 1)),
    (torch.bfloat16, (2, 50, 64)),
    (torch.float16, (9, 1027)),
    (torch.float16, (0, 1027)),
    (torch.float16, (1027,)),
    (torch.float32, (3, 16384)),
    (torch.bfloat16, (3, 16383)),
]


@on_ranks(layouts=["1x3", "2x2"], routes=["direct"], **TORCHRUN)
def test_any_hidden_size_and_layout_gives_the_same_bits(job):
    allreduces = [heterps.CustomAllreduce(device=job.device, one_shot_bytes=n) for n in (0, 2**20)]
    for dtype, shape in SHAPES:
        outs = [
            check_norm(allreduce, dtype, shape, place, LARGE_EPS)
            for allreduce in allreduces
            for place in (
                lambda name, tensor: tensor,
                lambda name, tensor: misaligned(tensor, job.rank + len(name)),
                lambda name, tensor: torch.stack([tensor, tensor], -1)[..., 0],
            )
        ]
        assert_same_bits(outs[1:], outs[:1] * 5)


@on_ranks(layouts=["1x2"], routes=["direct"], **TORCHRUN)
def test_rows_that_fit_only_without_their_padding_go_to_the_library(job):
    allreduce = heterps.CustomAllreduce(device=job.device, max_bytes=2**16)
    for rows in (2**12, 2**12 + 1):
        check_norm(allreduce, torch.float32, (rows, 1), eps=LARGE_EPS)
    assert allreduce.stats()["calls"] == {"one_shot": 1, "library": 1}


@pytest.mark.parametrize(("dtype", "shape"), SHAPES)
def test_alone_it_adds_and_norms(device, dtype, shape):
    check_norm(heterps.CustomAllreduce(device=device), dtype, shape, eps=LARGE_EPS)


def test_arguments_may_overlap_the_residual(device):
    whole = drawn(0, torch.float32, 301, 64).to(device)
    x, residual, weight = whole[:-1], whole[1:], whole[1]
    added, expected = normed([x.cpu()], residual.cpu(), weight.cpu(), EPS)
    out = heterps.CustomAllreduce(device=device).all_reduce_rms_norm(x, residual, weight, EPS)
    assert_rounded_once(residual, added)
    assert_rounded_once(out, expected)


def test_statistics_do_not_overflow_where_float16_would(device):
    x, weight = torch.full((2, 1027), 3e4, device=device).half(), torch.ones(1027, device=device)
    residual = x * torch.tensor([[1], [-1]], device=device)
    out = heterps.CustomAllreduce(device=device).all_reduce_rms_norm(x, residual, weight.half())
    assert [row.unique().tolist() for row in (*residual, *out)] == [[60000], [0], [1], [0]]


@pytest.mark.parametrize(
    ("kind", "text", "change"),
    [
        (ValueError, r"residual has shape \[3, 8\]; pass \[2, 8\]", {"residual": torch.ones(3, 8)}),
        (ValueError, r"weight has shape \[1, 8\]; pass \[8\]", {"weight": torch.ones(1, 8)}),
        (TypeError, "weight has dtype torch.float16", {"weight": torch.ones(8).half()}),
        (TypeError, "weight is a NoneType", {"weight": None}),
        (ValueError, "1 to 16384", {"x": torch.ones(2, 16385)}),
        (ValueError, "1 to 16384", {"x": torch.ones(2, 0)}),
        (ValueError, "1 to 16384", {"x": torch.ones(())}),
        (ValueError, "expanded", {"residual": torch.ones(8).expand(2, 8)}),
        (ValueError, "eps=-1", {"eps": -1}),
        (ValueError, "eps=nan", {"eps": float("nan")}),
        (ValueError, "no backward", {"weight": torch.nn.Parameter(torch.ones(8))}),
    ],
)
def test_bad_input_leaves_the_residual(kind, text, change):
    arguments = {"x": torch.ones(2, 8), "residual": torch.ones(2, 8), "weight": torch.ones(8)}
    with pytest.raises(kind, match=text):
        heterps.CustomAllreduce(device="cpu").all_reduce_rms_norm(**arguments | change)
    assert (arguments["residual"] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_takes_the_weight_of_torchs_rms_norm_and_agrees_with_it(device, dtype):
    layer, x = torch.nn.RMSNorm(64, EPS, device=device, dtype=dtype), drawn(0, dtype, 5, 64)
    allreduce, x = heterps.CustomAllreduce(device=device), x.to(device)
    with torch.no_grad():
        expected = layer(2 * x)
        torch.testing.assert_close(allreduce.all_reduce_rms_norm(x, x, layer.weight, EPS), expected)
