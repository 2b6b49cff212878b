"""The int8 and int4 formats, and the kernels that read them."""

import pytest
import torch
from helpers import assert_same_bits
from small_rows import as_read, awkward_rows, fill

import heterps
from heterps import TableConfig
from heterps.backend.pull_ops import look_up_from_host
from heterps.table.config import ReadOnlyConfig
from heterps.table.layout import RowLayout
from heterps.table.quantize import dequantize, quantize, row_dtype

DIMS = [1, 3, 16, 17, 64, 132]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_value_is_within_half_a_step_and_finite(bits):
    for dim in DIMS:
        values = awkward_rows(dim)
        read = dequantize(*quantize(values, bits), dim, bits).double()
        values = values.double()
        step = (values.amax(1) - values.amin(1)) / (2**bits - 1)
        allowed = step / 2 + values.abs().amax(1) * 2e-6 + 1.5e-45
        assert ((read - values).abs() <= allowed[:, None]).all()
        assert torch.equal(read[:4], values[:4])  # Constant rows are exact.


def test_the_codes_are_laid_out_as_documented():
    codes, scale, offset = quantize(torch.tensor([[-1.0, 6.5, 0.1, 2.4, 0.6]]), 4)
    assert (codes.tolist(), scale.item(), offset.item()) == ([[0xF0, 0x72, 0x03]], 0.5, -1.0)
    layouts = (ReadOnlyConfig("t", 64, row_dtype=row_dtype(name)) for name in ("int8", "int4"))
    assert [RowLayout.of(config).row_bytes for config in layouts] == [72, 40]


def test_a_dtype_that_does_not_fit_is_refused_with_the_remedy():
    for dtype in (torch.int8, "int4"):
        with pytest.raises(ValueError, match=r"cannot be trained.*serve --dtype"):
            TableConfig("t", 4, dtype=dtype)
    for dtype in (torch.uint8, torch.float64, "int2", 8, []):
        with pytest.raises(ValueError, match=r"torch\.int8 or 'int4'"):
            row_dtype(dtype)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("dtype", [torch.int8, "int4"])
def test_kernels_read_what_torch_computes(device, dim, dtype):
    values = awkward_rows(dim)
    comm = heterps.HeterComm([ReadOnlyConfig("t", dim, row_dtype=dtype)], device=device)
    fill(comm, "t", torch.arange(len(values)), values)
    keys, (group,) = torch.randperm(len(values) + 1), comm._engine.groups
    expected = torch.cat([as_read(values, dtype), torch.zeros(1, dim)])[keys], keys < len(values)
    assert_same_bits([each.cpu() for each in comm.find("t", keys)], expected)
    found = look_up_from_host(group.backend, group.address, group.format, [keys.numpy()], [0])
    assert_same_bits(list(map(torch.tensor, found)), expected)


@pytest.mark.parametrize("dtype", [torch.int8, "int4"])
def test_planned_lookups_give_the_bits_of_float32_rows_of_the_same_values(device, dtype):
    keys, values = torch.arange(300), torch.randn(300, 17)
    for kind, options in (
        (heterps.EmbeddingBagCollection, {"pooling": "mean", "padding_key": -1}),
        (heterps.EmbeddingCollection, {}),
    ):
        small = kind([ReadOnlyConfig("t", 17, row_dtype=dtype, **options)], device=device).eval()
        plain = kind([TableConfig("t", 17, **options)], device=device).eval()
        fill(small.comm, "t", keys, values)
        plain.comm.build_ps("t", keys, as_read(values, dtype))
        for longest in (1, 1, 9, 9):
            lengths = torch.randint(longest + 1, (50,))
            bags = [torch.randint(-1, 330, (int(lengths.sum()),)), lengths]
            bags += [torch.randn(len(bags[0]))] * bool(options)
            outs = [module({"t": tuple(bags)})["t"] for module in (small, plain)]
            assert_same_bits(*(out if options else out.values() for out in outs))
