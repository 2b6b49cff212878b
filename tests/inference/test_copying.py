"""`with_stand_ins` copies what real models hold, and leaves the model alone."""

import dataclasses
import functools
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


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    table: object


class Cluttered(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = heterps.Embedding(2, name="item", device="cpu")
        self.first, self.second = nn.Linear(2, 2), torch.compile(nn.Linear(2, 2), backend="eager")
        self.second.weight = self.first.weight
        self.norm = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.listed, self.held = [self.item], types.SimpleNamespace(tables={"item": self.item})
        self.closure, self.method = lambda keys: self.item(keys), self.item.forward
        self.defaults = lambda keys, first=self.item, *, second=self.item: (
            first(keys) + second(keys)
        )
        self.deep = types.SimpleNamespace(all=[types.SimpleNamespace(one=Slotted(self.item))])
        self.keyed, self.weak = {self.item: "item"}, [weakref.proxy(self.item)]
        self.find, self.remembering = self.item.comm.find, functools.cache(self.item.forward)
        self.plain = types.SimpleNamespace(sizes=[Slotted(2)])
        self.item.register_forward_hook(self.doubled)
        self.optimizer, self.comm = heterps.Optimizer(self), self.item.comm
        self.cached = self.first(self.item(KEYS))
        self.compile(backend="eager")

    def doubled(self, module, args, out):
        return out * (1 if self.training else 2)

    def forward(self, keys):
        ways = self.item, self.listed[0], self.held.tables["item"], self.closure, self.method
        ways += self.defaults, self.deep.all[0].one.table, *self.keyed, *self.weak
        return sum(way(keys) for way in ways)


def test_every_way_to_a_table_leads_to_its_stand_in_and_none_to_the_model():
    model = Cluttered()
    copied = with_stand_ins(model, Ones, lambda tensor: tensor.detach().clone()).eval()
    assert copied(KEYS).tolist() == [[19, 19]] * 2
    assert copied.plain is model.plain
    for left_out in copied.find, copied.remembering:
        with pytest.raises(heterps.StateError, match="leads to the live model; call"):
            left_out(KEYS)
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


HELD = {}


def look_up(keys):
    return HELD["item"](keys)


def test_a_forward_that_names_the_live_model_is_refused_and_other_methods_may(monkeypatch):
    class Model(nn.Module):
        activation = nn.ReLU()

        def forward(self, keys):
            return self.activation(self.HELD(keys))

        def by_global(self, keys):
            return look_up(keys)

        def by_class(self, keys):
            return self.dropout(keys)

    model = Model()
    model.HELD, model.drop = heterps.Embedding(2, name="item", device="cpu"), nn.Dropout()
    monkeypatch.setitem(HELD, "item", model.HELD)
    Model.dropout = model.drop
    assert not heterps.for_inference(model)(KEYS).any()
    Model.forward = lambda self, keys: self.by_global(keys)
    with pytest.raises(heterps.StateError, match="through the global HELD in look_up; make"):
        heterps.for_inference(model)
    Model.forward = Model.by_class
    with pytest.raises(heterps.StateError, match=r"through Model\.dropout; make"):
        heterps.for_inference(model)


@pytest.mark.parametrize("use", [lambda t: t(KEYS), lambda t: t.comm.pull_sparse("item", KEYS)])
def test_a_save_that_reaches_a_live_table_is_refused_before_it_makes_a_row(use, tmp_path):
    model = nn.Sequential(heterps.Embedding(2, name="item", device="cpu"))
    hidden = torch.utils.data.Subset(model, [0])  # No dataset is searched.
    model.forward = lambda keys: use(hidden[0])
    with pytest.raises(ValueError, match="reaches a live table, which cannot be recorded; make"):
        heterps.save(tmp_path / "saved", model, example=(KEYS,))
    assert model[0].comm.size("item") == 0


def test_a_hash_table_is_neither_copied_nor_traced_and_goes_on_working(tmp_path):
    model = nn.Sequential(heterps.Embedding(2, name="item", device="cpu"))
    model.table = table = heterps.HashTable(heterps.TableConfig("seen", 2), device="cpu")
    assert not heterps.for_inference(model)(KEYS).any()  # Its forward does not use it.
    model.forward = lambda keys: model.table.pull(keys)
    with pytest.raises(heterps.StateError, match="has no HashTable; keep the rows"):
        heterps.for_inference(model)(KEYS)
    with pytest.raises(ValueError, match="has no HashTable; keep the rows"):
        heterps.save(tmp_path, model, example=(KEYS[:1],))
    hidden = torch.utils.data.Subset(table, [])  # No dataset is searched.
    model.forward = lambda keys: hidden.dataset.pull(keys)
    with pytest.raises(ValueError, match="live table's lookup cannot be traced"):
        heterps.save(tmp_path, model, example=(KEYS[:1],))
    with pytest.raises(heterps.StateError, match="live table's lookup cannot be traced"):
        torch.export.export(model, (KEYS,))
    assert len(table) == 0
    assert torch.equal(table.pull(KEYS), table.export()[1])


class ByType(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = Scaled()
        self.bags = heterps.EmbeddingBagCollection([heterps.TableConfig("item", 2)], share=self.one)
        self.each = heterps.EmbeddingCollection([heterps.TableConfig("item", 2)], share=self.one)
        self.plain = heterps.Embedding(2, name="item", share=self.one)

    def forward(self, keys):
        found = []
        for module in self.children():
            if isinstance(module, heterps.Embedding):
                found.append(module(keys) * (2 if isinstance(module, Scaled) else 1))
            if isinstance(module, heterps.EmbeddingBagCollection):
                found.append(module({"item": keys})["item"])
            if isinstance(module, (heterps.EmbeddingCollection, nn.Linear)):
                found.append(module({"item": keys})["item"].values())
        return torch.cat(found, 1).view(len(keys), 4 * 2)  # pytest's assert would reach all tests.


def test_a_forward_that_asks_for_its_modules_types_finds_its_tables(tmp_path):
    model = ByType()
    model(KEYS)
    copied, expected = heterps.for_inference(model), model.eval()(KEYS)
    for each in (
        heterps.for_inference(copied),
        torch.compile(copied, fullgraph=True, backend="eager"),
        *(torch.export.export(copied, (KEYS,), strict=strict).module() for strict in (False, True)),
    ):
        torch.testing.assert_close(each(KEYS), expected)
    model.copied = nn.Sequential(copied)  # Its modules are dense ones to a save.
    heterps.save(tmp_path / "saved", model, example=(KEYS,))


def test_a_forward_that_searches_its_table_is_refused_with_the_remedy(tmp_path):
    class Searching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.items = heterps.Embedding(4, name="item", device="cpu")

        def forward(self, keys):
            return self.items.comm.top_k("item", self.items(keys), 2)[0]

    model, keys = Searching(), torch.arange(3)
    with pytest.raises(heterps.StateError, match="let forward return the queries"):
        heterps.for_inference(model)(keys)
    with pytest.raises(ValueError, match="let forward return the queries"):
        heterps.save(tmp_path, model, example=(keys,))
