"""A trained model with every module, pooling and form of input, for comparing with its copies."""

import torch
from torch import nn
from torch.utils._pytree import tree_map

import heterps
from heterps import TableConfig

UNKNOWN, PADDING = 77, -1
KNOWN = torch.tensor([-(2**63), -(2**53) - 1, -2, 0, 1, 2**31, 2**53, 2**53 + 1, 2**63 - 1])
# Some have no row, and are next to one that has.
KEYS = torch.cat((KNOWN, torch.tensor([UNKNOWN, PADDING, 1 - 2**63, 2**53 + 2, 2**63 - 2])))
FEATURES = ["tags", "other", "user", "history", "ad", "item", "never", "slot"]


class EveryForm(nn.Module):
    def __init__(self, device):
        super().__init__()
        init, ctr = heterps.Uniform(-1, 1), heterps.rules.Ctr(embedx_threshold=0)
        both = {"features": ["item", "history"], "pooling": "mean"}
        tables = [
            TableConfig("user", 3, init=init, pooling="mean", unknown_key=2**53 + 1),
            TableConfig("ad", 2, rule=ctr, pooling="cvm", unknown_key=1),
            TableConfig("item", 3, init=init, padding_key=PADDING, unknown_key=-(2**63), **both),
            TableConfig("never", 3, admit_after=10**6),
            TableConfig("slot", 2, rule=ctr, unknown_key=UNKNOWN),
            TableConfig("tags", 3, init=init),
        ]
        self.bags = heterps.EmbeddingBagCollection(tables, device=device)
        own = TableConfig("tags2", 4, features=["tags"], init=init, dtype=torch.float16)
        shared = TableConfig("item", 3, features=["history"])
        self.sequences = heterps.EmbeddingCollection([shared, own], share=self.bags)
        self.user = heterps.Embedding(3, name="user", share=self.bags)

        optimizer, keys = heterps.Optimizer(self), KNOWN.to(device)
        for _ in range(2):
            batch = dict.fromkeys(FEATURES, keys) | {"user": keys.clamp(min=0)}
            pooled = self.bags(batch, click=keys % 2).values()
            (pooled.sum() + self.sequences(batch)["tags"].values().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        self.eval()

    def forward(self, columns, keys, lengths, weights):
        outputs = [self.user(columns["item"])]
        for batch in columns, heterps.SparseBatch(FEATURES, keys, lengths.flatten(), weights):
            rows = self.sequences(batch)
            outputs += [self.bags(batch).values(), rows["history"].values()]
            outputs += [rows["tags"].to_padded(2), rows["history"].lengths()]
        return outputs


def inputs(samples, device="cpu", longest=4, width=3):
    generator = torch.Generator().manual_seed(samples)

    def keys(*shape):
        return KEYS[torch.randint(len(KEYS), shape, generator=generator)].to(device)

    def ragged(bags):
        lengths = torch.randint(longest + 1, (bags,), generator=generator)
        count = int(lengths.sum())
        return keys(count), lengths.to(device), torch.rand(count, generator=generator).to(device)

    tags, lengths, weights = ragged(samples)
    columns = {
        "tags": (tags, lengths.int(), weights),
        "other": keys(samples),
        "user": keys(samples).int(),
        "history": ragged(samples)[:2],
        "ad": ragged(samples),
        "item": keys(samples, width),
        "never": keys(samples),
        "slot": keys(samples).view(torch.uint64),
    }
    packed, lengths, weights = ragged(len(FEATURES) * samples)
    return columns, packed, lengths.view(len(FEATURES), samples), weights


def other_sizes(device="cpu"):
    yield from (inputs(40, device, width=5), inputs(1, device, width=1), inputs(0, device))
    yield inputs(3, device, longest=0, width=0)


def dynamic_sizes(example):
    """All but the number of features."""
    sizes = tree_map(lambda tensor: [torch.export.Dim.DYNAMIC] * tensor.dim(), example)
    sizes[2][0] = torch.export.Dim.STATIC
    return sizes
