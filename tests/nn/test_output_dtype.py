"""Kernels that write 16 bits, and read such gradients, give the bits that casts would."""

import pytest
import torch
from helpers import ClickModel, assert_same_bits, click_batch, copied_state, jagged
from jobs import on_ranks

import heterps
from heterps import EmbeddingBagCollection, EmbeddingCollection, TableConfig, rules

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)

ALIGNED = [TableConfig("a", 128), TableConfig("b", 16, pooling="mean", padding_key=-5)]
UNALIGNED = [TableConfig("c", 3, rule=rules.Adam()), *ALIGNED, TableConfig("d", 1)]


def trained(kind, tables, dtype, casts, seed=0, **place):
    """Planned, clipped and accumulated steps, with short and long bags, and hot keys."""
    module = kind(tables, output_dtype=torch.float32 if casts else dtype, **place)
    optimizer, generator = heterps.Optimizer(module), torch.Generator().manual_seed(seed)
    results = []
    for longest, lookups, clips in ((1, 1, False), (300, 1, False), (9, 1, True), (2, 2, False)):
        for _ in range(lookups):
            batch = {t.name: jagged(21, longest, 30, module.device, generator) for t in tables}
            weights = torch.randn(len(batch["a"][0]), generator=generator).requires_grad_()
            output = module(batch | {"a": (*batch["a"], weights)})
            outs = [output.values()] if kind is EmbeddingBagCollection else []
            outs = outs or [rows.values() for rows in output.to_dict().values()]
            outs = [out.to(dtype) if casts else out for out in outs]
            grads = [torch.randn(out.shape, generator=generator).to(out) for out in outs]
            torch.autograd.backward(outs, grads)
            results += [*outs, weights.grad]
        results += [optimizer.clip_grad_norm_(0.5)] if clips else []
        optimizer.step()
        optimizer.zero_grad()
    state = copied_state(module)
    module.comm.close()
    return results, state


@DTYPES
@pytest.mark.parametrize(
    ("kind", "tables"),
    [
        pytest.param(EmbeddingBagCollection, ALIGNED, id="aligned"),
        pytest.param(EmbeddingBagCollection, UNALIGNED, id="unaligned"),
        pytest.param(EmbeddingCollection, ALIGNED, id="unpooled"),
    ],
)
def test_training_in_16_bits_gives_the_bits_of_casts(device, kind, tables, dtype):
    assert_same_bits(*(trained(kind, tables, dtype, casts, device=device) for casts in (0, 1)))


def test_tiers_in_16_bits_give_the_bits_of_casts(device, tmp_path):
    storage, run = heterps.Storage(2**20, 2**20, tmp_path), (EmbeddingBagCollection, ALIGNED)
    tiered = trained(*run, torch.bfloat16, casts=False, device=device, storage=storage)
    assert_same_bits(tiered, trained(*run, torch.bfloat16, casts=True, device=device))


@on_ranks(layouts=["1x2", "2x1"], routes=["direct"])
def test_ranks_in_16_bits_give_the_bits_of_casts(job):
    place = {"seed": job.rank, "device": job.device}
    runs = (trained(EmbeddingBagCollection, ALIGNED, torch.bfloat16, c, **place) for c in (0, 1))
    assert_same_bits(*runs)


@DTYPES
def test_ties_overflows_and_subnormals_round_as_in_a_cast(device, dtype):
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.0, 65520.0, 3.4e38, 1e-40]
    edges += [2**-25, 3 * 2**-25, 2**-14 - 2**-26, 0.0]
    values = torch.tensor([edges, [-each for each in edges]])
    module = EmbeddingBagCollection([TableConfig("t", len(edges))], device=device)
    module.comm.build_ps("t", torch.arange(2), values)
    batch = {"t": (torch.tensor([0, 1, 0]), torch.ones(3).int(), torch.tensor([1, 1, torch.nan]))}
    expected = module(batch).values().to(dtype)
    module.output_dtype = dtype
    torch.testing.assert_close(module(batch).values(), expected, rtol=0, atol=0, equal_nan=True)
    assert expected[:2].isinf().any()


@DTYPES
@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_gradient_that_is_not_finite_poisons_no_row(device, dtype):
    table = heterps.Embedding(8, name="t", device=device, output_dtype=dtype)
    optimizer, keys = heterps.Optimizer(table), torch.arange(3)
    out = table(keys)
    before = table.comm.find("t", keys)[0]
    out.backward(torch.tensor([[torch.inf], [torch.nan], [1]]).expand(3, 8).to(out))
    optimizer.step()
    assert (table.comm.find("t", keys)[0] != before).any(1).tolist() == [False, False, True]
    assert table.comm.stats()["tables"]["t"]["dropped_updates"] == 2


def test_a_gradient_may_start_anywhere_in_a_wider_matrix(device):
    states = []
    for skipped in (0, 1, 2, 4):
        table = heterps.Embedding(8, name="t", device=device, output_dtype=torch.bfloat16)
        optimizer, out = heterps.Optimizer(table), table(torch.arange(50) % 7)
        grad = out.new_zeros(50, 12)[:, skipped : skipped + 8]
        out.backward(grad.copy_(torch.linspace(-1, 2, 400).view(50, 8)))
        optimizer.step()
        states.append(copied_state(table))
    assert_same_bits(states[1:], states[:1] * 3)


def test_the_cvm_columns_round_as_in_a_cast(device):
    config = TableConfig("t", 4, pooling="cvm", rule=rules.Ctr())
    module, batch = EmbeddingBagCollection([config], device=device), {"t": torch.arange(9) % 2}
    optimizer = heterps.Optimizer(module)
    module(batch, click=torch.arange(9) % 3 == 0).values().sum().backward()
    optimizer.step()
    expected = module.eval()(batch).values()
    assert expected[:, :2].all()
    assert_same_bits(module.bfloat16()(batch).values(), expected.bfloat16())


def test_the_dtype_may_change_between_a_forward_and_its_step(device):
    states = []
    for changes in (False, True):
        module = ClickModel(device, output_dtype=torch.bfloat16).emb
        optimizer = heterps.Optimizer(module)
        for number in range(2):
            module.output_dtype = torch.bfloat16
            out = module(click_batch(number, device)).values()
            if changes:
                module.output_dtype = torch.float32
                assert module(click_batch(number, device)).values().dtype == torch.float32
            out.square().sum().backward()
            optimizer.step()
        states.append(copied_state(module))
    assert_same_bits(*states)
    with pytest.raises(ValueError, match=r"output_dtype=torch\.int8"):
        module.output_dtype = torch.int8


def test_the_dtype_that_a_cast_has_set_can_be_set_again(device):
    table = heterps.Embedding(4, name="t", device=device).double()
    before, table.output_dtype = table.output_dtype, torch.float16
    table.output_dtype = before
    assert table(torch.arange(2)).dtype == torch.float64
