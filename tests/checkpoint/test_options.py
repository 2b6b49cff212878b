"""Which of a table's saved settings a load takes, leaves, or holds against the model."""

import numpy as np
import pytest
import torch
from checkpoint_helpers import plain_tables, refused

import heterps
from heterps import Constant, TableConfig, rules
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tools.sources import import_files
from heterps.serving.catalog import Catalog

BAG = {"t": torch.tensor([[1, 2, 3, 4]])}


def bags(lr=0.1, start=1.0, share=None, **options):
    table = TableConfig("t", 1, rule=rules.SGD(lr=lr), init=Constant(start), **options)
    return heterps.EmbeddingBagCollection([table], device="cpu", share=share)


def unpooled():
    return heterps.Embedding(1, name="t", rule=rules.SGD(lr=0.1), init=Constant(1), device="cpu")


def sharing(owner, pooling):
    return torch.nn.ModuleList([owner, bags(share=owner, pooling=pooling)])


def filled(module):
    module.comm.pull_sparse("t", BAG["t"][0])
    return module


def rate_of_a_step(module, optimizer):
    before = module(BAG).values()
    before.sum().backward()
    optimizer.step()
    return pytest.approx((before - module(BAG).values()).item() / 4, abs=1e-6)


@pytest.mark.parametrize(
    ("saved", "loaded", "rate"),
    [
        ("heterps", None, 0.001),
        (None, "heterps", 0.001),
        ("torch", "heterps", 0.001),
        ("heterps", "torch", 0.001),
        ("heterps", "heterps", 1),
    ],
)
def test_a_modules_rates_load_only_with_its_optimizer(saved, loaded, rate, tmp_path):
    def build(lr):
        module, dense = bags(lr), torch.optim.SGD([torch.ones(1, requires_grad=True)])
        return module, {None: None, "torch": dense, "heterps": heterps.Optimizer(module, dense)}

    module, optimizers = build(1)
    heterps.save(tmp_path, filled(module), optimizers[saved])
    module, optimizers = build(0.001)
    heterps.load(tmp_path, module, optimizers[loaded], strict=saved is not None)
    (group,) = (group for group in optimizers["heterps"].param_groups if "name" in group)
    assert group["lr"] == rate == rate_of_a_step(module, optimizers["heterps"])


@pytest.mark.parametrize(
    ("saved", "built", "problem"),
    [
        ({"pooling": "mean"}, {}, "pooling='mean', and the model has 'sum'"),
        ({"padding_key": 9}, {}, "padding_key=9, and the model has None"),
        ({"padding_key": 9}, {"padding_key": 8}, "padding_key=9, and the model has 8"),
    ],
)
def test_an_option_that_changes_outputs_loads_only_if_not_strict(saved, built, problem, tmp_path):
    heterps.save(tmp_path, filled(bags(**saved)))
    module = filled(bags(start=2, **built))
    with refused(f"table 't' with {problem}.*strict=False"):
        heterps.load(tmp_path, module)
    assert module(BAG).values().item() == 8
    heterps.load(tmp_path, module, strict=False)
    assert module(BAG).values().item() == 4


def test_a_heter_comm_is_held_to_the_padding_key_but_not_to_the_pooling(tmp_path):
    heterps.save(tmp_path, filled(bags(pooling="mean", padding_key=9)))
    with refused("padding_key=9"):
        heterps.load(tmp_path, plain_tables("cpu", dim=1, rule=rules.SGD()))
    heterps.load(tmp_path, comm := plain_tables("cpu", dim=1, rule=rules.SGD(), padding_key=9))
    assert comm.size("t") == 4


def test_pooling_binds_only_where_both_sides_pool(tmp_path):
    np.save(tmp_path / "t.npy", np.ones((5, 1), np.float32))
    options = {"kind": None, "name": "t", "padding_key": None, "force": False}
    import_files([tmp_path / "t.npy"], tmp_path / "imported", print, {}, **options)
    heterps.save(tmp_path / "unpooled", filled(unpooled()))
    for source in ("imported", "unpooled"):
        heterps.load(tmp_path / source, means := bags(start=2, pooling="mean", padding_key=9))
        assert means(BAG).values().item() == 1
    heterps.save(tmp_path / "means", filled(bags(start=3, pooling="mean")))
    heterps.load(tmp_path / "means", single := unpooled())
    assert single(torch.tensor(1)).item() == 3


def test_a_shared_table_is_saved_and_served_with_the_pooling_of_the_module_that_pools(tmp_path):
    heterps.save(tmp_path, sharing(filled(unpooled()), "mean"))
    with open_checkpoint(tmp_path) as checkpoint:
        assert Catalog(checkpoint, "all", writable=False).tables["t"].pooling == "mean"
    with refused("pooling='mean', and the model has 'sum'"):
        heterps.load(tmp_path, sharing(unpooled(), "sum"))
    for model in (sharing(unpooled(), "mean"), sharing(bags(), "mean")):
        heterps.load(tmp_path, model)
        assert model[1].eval()(BAG).values().item() == 1


def test_a_model_loads_what_was_saved_from_its_heter_comm(tmp_path):
    heterps.save(tmp_path, sharing(filled(unpooled()), "mean")[0].comm)
    heterps.load(tmp_path, model := sharing(unpooled(), "mean"))
    assert model[1].eval()(BAG).values().item() == 1
