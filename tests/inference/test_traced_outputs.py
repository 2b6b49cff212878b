"""Batches and outputs pass through torch's tracers, with sizes that are not fixed."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

import heterps
from heterps.nn.outputs import PooledOutput, UnpooledOutput


class Unpooled(torch.nn.Module):
    def forward(self, given):
        batch = heterps.SparseBatch(given.keys(), given.values(), given.lengths())
        rows = batch.values()[:, None] * torch.ones(2)
        out = UnpooledOutput(rows, {"b": 2, "a": 2}, batch.keys(), None, batch.lengths())
        padded = out["b"].to_padded(2)
        pooled = PooledOutput(padded.sum(1), {"b": 2})
        return out.values(), out["a"].values(), out["b"].lengths(), padded, pooled, out


def batch_of(*lengths):
    return heterps.SparseBatch(
        ["a", "other", "b"], torch.arange(sum(lengths)), torch.tensor(lengths)
    )


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_an_unpooled_output_is_built_and_read_in_one_graph(tracer):
    model, example = Unpooled(), batch_of(1, 2, 1, 0, 3, 1)
    assert model(example)[3][..., 0].tolist() == [[4, 5], [7, 0]]
    if tracer == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    else:
        sizes = [{0: torch.export.Dim("keys")}, {0: 3 * torch.export.Dim("samples")}]
        program = torch.export.export(model, (example,), dynamic_shapes=(sizes,))
        torch.export.save(program, file := io.BytesIO())
        traced = torch.export.load(file).module(check_guards=False)
    for batch in batch_of(0, 2, 1, 1, 1, 1, 0, 4, 1), batch_of(0, 0, 0):
        torch.testing.assert_close(tree_leaves(traced(batch)), tree_leaves(model(batch)))
