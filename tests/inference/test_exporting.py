"""A copy from `for_inference` is exported, and runs where heterps cannot be imported."""

import re

import pytest
import torch
from every_form import EveryForm, dynamic_sizes, inputs, other_sizes
from helpers import run_python
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import heterps

QUICK_BUILD = {
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.vec_isa_ok": False,
}
WITHOUT_HETERPS = """
sys.modules["heterps"] = None
import torch
program = {}
good, bad = torch.load("cases.pt")
for given, expected in good:
    torch.testing.assert_close(program(*given), expected)
for given in bad:
    try:
        program(*given)
    except RuntimeError as error:
        print(error)
print(len(good), "agree")
"""


def with_a_key_too_few():
    columns, keys, lengths, weights = inputs(5)
    return columns, keys[1:], lengths, weights[1:]


@pytest.mark.slow
def test_every_form_runs_at_other_sizes_as_a_saved_program_and_in_onnxruntime(
    tmp_path, monkeypatch
):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    copied, example = heterps.for_inference(EveryForm("cpu"), dtype="int4"), inputs(6)
    program = torch.export.export(copied, example, dynamic_shapes=dynamic_sizes(example))
    cases = [(given, copied(*given)) for given in other_sizes()]

    torch.export.save(program, "model.pt2")
    torch.save((cases, [with_a_key_too_few()]), "cases.pt")
    printed = run_python(WITHOUT_HETERPS.format("torch.export.load('model.pt2').module()"))
    assert re.search("did not add up.*4 agree", printed, re.S)

    exported = torch.onnx.export(program, f="model.onnx", verbose=False)
    codes = [name for name in exported.model.graph.initializers if name.endswith(".codes")]
    assert len(codes) == 3  # One for each width, though all three modules read the first.
    session = onnxruntime.InferenceSession("model.onnx")

    def run(given):
        pairs = zip(session.get_inputs(), tree_leaves(given), strict=True)
        return list(map(torch.tensor, session.run(None, {i.name: t.numpy() for i, t in pairs})))

    for given, expected in cases:
        assert_close(run(given), expected)
    with pytest.raises(Exception, match="out of data bounds"):
        run(with_a_key_too_few())


@pytest.mark.slow
def test_dynamo_takes_every_form_as_one_graph(device):
    copied = heterps.for_inference(EveryForm(device))
    compiled = torch.compile(copied, fullgraph=True, backend="eager")
    assert_close(compiled(*inputs(6, device)), copied(*inputs(6, device)))


@pytest.mark.slow
def test_aotinductor_compiles_a_package_that_runs_by_itself(device, tmp_path, monkeypatch):
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = heterps.TableConfig("item", 4, pooling="mean")
            self.bags = heterps.EmbeddingBagCollection([config], device=device)

        def forward(self, keys, lengths):
            return self.bags({"item": (keys, lengths)}).values()

    def batch(*lengths):
        keys = torch.arange(sum(lengths), device=device) * -(2**59)
        return keys, torch.tensor(lengths, device=device)

    monkeypatch.chdir(tmp_path)
    (model := Bag())(*batch(5))
    copied = heterps.for_inference(model, dtype=torch.int8)
    sizes = {0: Dim("keys")}, {0: Dim("samples")}
    program = torch.export.export(copied, batch(1, 2), dynamic_shapes=sizes)
    torch._inductor.aoti_compile_and_package(
        program, package_path="model.pt2", inductor_configs=dict(QUICK_BUILD)
    )
    cases = [(given, copied(*given)) for given in (batch(2, 0, 6), batch(1))]
    bad = [(batch(2)[0], batch(3)[1])]
    if device == "cuda":
        assert torch._inductor.aoti_load_package("model.pt2")(*bad.pop()).isnan().all()
    torch.save((cases, bad), "cases.pt")
    printed = run_python(WITHOUT_HETERPS.format("torch._inductor.aoti_load_package('model.pt2')"))
    assert printed.endswith("2 agree\n")
    assert len(printed.splitlines()) > len(bad)
