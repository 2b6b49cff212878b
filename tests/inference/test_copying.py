"""`with_stand_ins` copies what real models hold, and leaves the model alone."""

import gc
import io
import types
import weakref

import pytest
import torch
from torch import nn

import heterps
from heterps.inference.copying import with_stand_ins
from heterps.inference.description import describe
from heterps.nn.modules import TableModule

KEYS = torch.tensor([3, 5])


class Ones(nn.Module):
    def __init__(self, module):
        super().__init__()
        (self.width,) = describe(module).dims.values()

    def forward(self, keys):
        return torch.ones(*keys.shape, self.width)


class Scaled(heterps.Embedding):
    def __init__(self):
        super().__init__(2, name="item", device="cpu")
        self.scale, self._shift = nn.Parameter(torch.tensor(3.0)), 1

    def forward(self, keys):
        return super().forward(keys) * self.scale + self._shift + self.dim


class Cluttered(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = heterps.Embedding(2, name="item", device="cpu")
        self.first, self.second = nn.Linear(2, 2), torch.compile(nn.Linear(2, 2), backend="eager")
        self.second.weight = self.first.weight
        self.norm = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.listed, self.held = [self.item], types.SimpleNamespace(tables={"item": self.item})
        self.closure, self.method = lambda keys: self.item(keys), self.item.forward
        self.item.register_forward_hook(self.doubled)
        self.optimizer, self.comm = heterps.Optimizer(self), self.item.comm
        self.cached = self.first(self.item(KEYS))
        self.compile(backend="eager")

    def doubled(self, module, args, out):
        return out * (1 if self.training else 2)

    def forward(self, keys):
        ways = self.item, self.listed[0], self.held.tables["item"], self.closure, self.method
        return sum(way(keys) for way in ways)


def test_every_way_to_a_table_leads_to_its_stand_in_and_none_to_the_model():
    model = Cluttered()
    copied = with_stand_ins(model, Ones, lambda tensor: tensor.detach().clone()).eval()
    assert copied(KEYS).tolist() == [[9, 9]] * 2
    assert all(module.training for module in model.modules())
    assert not any(module.training for module in copied.modules())
    assert copied.first.weight is copied.second.weight
    assert copied.first.weight.data_ptr() != model.first.weight.data_ptr()
    assert torch.equal(copied.norm.weight, model.norm.weight)
    assert {"first.bias", "second.bias"} <= copied.state_dict().keys()
    tables = weakref.ref(model.comm)
    del model
    gc.collect()
    assert tables() is None


def test_a_subclass_of_a_table_module_keeps_its_forward_and_can_be_pickled():
    model = Scaled()
    copied = with_stand_ins(model, Ones, lambda tensor: tensor)
    assert copied.scale is model.scale
    assert vars(copied).keys() - vars(nn.Module()) == {"width", "name", "dim", "_shift"}
    torch.save(copied, file := io.BytesIO())
    for each in copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert not isinstance(each, TableModule)
        assert each(KEYS).tolist() == [[6, 6]] * 2
        assert list(each.state_dict()) == ["scale"]
    model.width = 5
    with pytest.raises(heterps.StateError, match="needs the name 'width'; rename"):
        with_stand_ins(model, Ones, lambda tensor: tensor)
