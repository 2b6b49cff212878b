"""The CPU's exchange kernels work on runs of items, which threads and parts both cut."""

import pytest
import torch

from heterps.backend import Backend
from heterps.backend.exchange_ops import PACKET_FLOATS, Codec, ExchangeKernels, Parts, Wire
from heterps.backend.host import HostRuntime, owners
from heterps.backend.operands import KeyList
from heterps.table.context import Fault

COUNT = 30_001  # Enough for five threads.


@pytest.fixture
def kernels(threads):
    threads(5)
    backend = Backend(HostRuntime())
    return ExchangeKernels(backend, 0, Fault(backend), clock=None)


def parts_in(buffers, starts):
    return Parts(starts, torch.tensor([buffer.data_ptr() for buffer in buffers]))


def test_keys_arrive_in_order_of_their_parts_though_some_parts_are_empty(kernels):
    keys, tables = torch.randint(-(2**62), 2**62, (COUNT,)), torch.randint(9, (COUNT,)).int()
    part_by_owner = torch.tensor([4, 1, 5, 1, 4], dtype=torch.int32)
    starts, packets = torch.empty(8, dtype=torch.int32), torch.empty(COUNT, PACKET_FLOATS)
    slots = kernels.partition(
        KeyList(keys, tables, COUNT), part_by_owner, 7, starts.data_ptr(), packets.data_ptr()
    )
    order = part_by_owner[owners(keys, 5)].argsort(stable=True)
    assert slots[order].tolist() == list(range(COUNT))
    buffers = [part.clone() for part in packets.split(starts.diff().tolist())]
    received = kernels.receive_keys(parts_in(buffers, starts), COUNT + 3)
    assert torch.equal(received.keys, keys[order])
    assert torch.equal(received.tables, tables[order])


@pytest.mark.parametrize("codec", list(Codec))
@pytest.mark.parametrize("dim", [16, 45])
def test_rows_cross_by_their_codec_and_the_own_part_exactly(kernels, codec, dim):
    rows, starts = torch.randn(COUNT, dim), torch.tensor([0, 0, 7, 20_000, 20_000, COUNT]).int()
    buffers = [torch.empty(count, dim) for count in starts.diff().tolist()]
    wire = Wire(parts_in(buffers, starts), COUNT, codec, own=2)
    kernels.send_matrix(rows, wire)
    peaks = rows.abs().amax(1, keepdim=True)
    expected = {
        Codec.EXACT: rows,
        Codec.BFLOAT16: rows.bfloat16().float(),
        Codec.INT16: (rows / peaks * 32767).round() / 32767 * peaks,
    }[codec].clone()
    expected[7:20_000] = rows[7:20_000]
    assert torch.equal(kernels.receive_rows(wire, dim), expected)


def test_extreme_values_saturate_and_those_that_are_not_finite_cross_as_nan(kernels):
    most, nan = torch.finfo(torch.float32).max, float("nan")
    rows = torch.tensor([[most, -most, -0.0, 1], [1, 1, -torch.inf, 1], [nan, 1, 1, 1], [0] * 4])
    buffer, top = torch.empty_like(rows), torch.finfo(torch.bfloat16).max
    for codec, expected in {
        Codec.BFLOAT16: [[top, -top, 0, 1], [1, 1, nan, 1], [nan, 1, 1, 1], [0] * 4],
        Codec.INT16: [[most, -most, 0, 0], [nan] * 4, [nan] * 4, [0] * 4],
    }.items():
        wire = Wire(parts_in([buffer], torch.tensor([0, 4]).int()), 4, codec, own=-1)
        kernels.send_matrix(rows, wire)
        received = kernels.receive_rows(wire, 4)
        torch.testing.assert_close(received, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)
