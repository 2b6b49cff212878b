"""A small model and its data, with heterps's table or with an nn.Embedding twin."""

import torch
from torch import nn

import heterps

KEYS, RATE, BATCH = torch.arange(60), 0.1, 8
TABLE = {
    "rule": heterps.rules.Adagrad(RATE, initial_accumulator=0.1),
    "init": heterps.Uniform(-1, 1),
}


def embedding(ours):
    if ours:
        return heterps.Embedding(4, name="item", **TABLE)
    first = heterps.HashTable(heterps.TableConfig("item", 4, **TABLE), device="cpu").pull(KEYS)
    return nn.Embedding.from_pretrained(first, freeze=False)


def network(ours):
    table = embedding(ours)
    torch.manual_seed(0)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(12, 1), nn.Flatten(0))


def optimizer_for(model, parameters=None):
    dense = torch.optim.Adagrad(
        parameters or model.parameters(), lr=RATE, initial_accumulator_value=0.1
    )
    is_ours = any(isinstance(module, heterps.Embedding) for module in model.modules())
    return heterps.Optimizer(model, dense=dense) if is_ours else dense


def loader(ranks=1):
    """Each step has the same samples at any world size. Every key is among them."""
    generator = torch.Generator().manual_seed(0)
    keys = (torch.randperm(96, generator=generator) % len(KEYS)).view(-1, 3)
    samples = torch.utils.data.TensorDataset(keys, torch.rand(len(keys), generator=generator))
    return torch.utils.data.DataLoader(samples, BATCH // ranks)


def weights(state, prefix=""):
    """From a state_dict, by the twin's names."""
    state = {name.removeprefix(prefix): tensor.cpu() for name, tensor in state.items()}
    if "0.weight" not in state:
        assert torch.equal(state["0.tables.item.keys"], KEYS)
        state["0.weight"] = state["0.tables.item.vector"]
    return {name: state[name].float() for name in ("0.weight", "2.weight", "2.bias")}
