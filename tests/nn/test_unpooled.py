import pytest
import torch
from helpers import assert_same_bits, jagged, rows_of
from oracle import OracleTable

import heterps
from heterps import EmbeddingBagCollection, EmbeddingCollection, SparseBatch, TableConfig, rules

pytestmark = pytest.mark.usefixtures("row_order")


def stacked(oracle, keys):
    return torch.stack([oracle.leaf(key) for key in keys.tolist()])


@pytest.mark.parametrize("packed", [False, True], ids=["mapping", "packed"])
@pytest.mark.parametrize("dims", [(4, 4), (3, 16)])
def test_rows_by_feature_match_the_oracle(device, dims, packed):
    configs = [
        TableConfig("a", dims[0], rule=rules.Adam(), padding_key=-5),
        TableConfig("b", dims[1], pooling="mean"),
    ]
    module = EmbeddingCollection(configs, device=device)
    optimizer, oracles = heterps.Optimizer(module), {c.name: OracleTable(c) for c in configs}
    for _ in range(2):
        columns = {feature: jagged(9, 5, 8, device) for feature in ("b", "unused", "a")}
        keys, lengths = (torch.cat(parts) for parts in zip(*columns.values(), strict=True))
        out = module(SparseBatch(list(columns), keys, lengths) if packed else columns)
        loss = expected_loss = 0
        for feature, oracle in oracles.items():
            expected = stacked(oracle, columns[feature][0])
            grad = torch.randn(expected.shape)
            torch.testing.assert_close(out[feature].values().cpu(), expected.float())
            assert_same_bits(out[feature].lengths(), columns[feature][1])
            loss += (out[feature].values() * grad.to(device)).sum()
            expected_loss += (expected * grad).sum()
        if dims[0] == dims[1]:
            assert_same_bits(out.values(), torch.cat((out["b"].values(), out["a"].values())))
        else:
            with pytest.raises(ValueError, match="dims differ"):
                out.values()
        loss.backward()
        expected_loss.backward()
        optimizer.step()
        for name, oracle in oracles.items():
            oracle.step()
            oracle.assert_matches(*rows_of(module, name))


def test_to_padded_cuts_and_fills(device):
    config = TableConfig("t", 1, features=["a", "b"], rule=rules.SGD(lr=1))
    module, keys = EmbeddingCollection([config], device=device), torch.arange(1, 8)
    module.comm.build_ps("t", keys, keys[:, None].float())
    out = module({"a": keys[:3], "b": (keys[3:], torch.tensor([3, 0, 1]))})
    assert out["a"].to_padded(2)[..., 0].tolist() == [[1, 0], [2, 0], [3, 0]]
    assert out["b"].to_padded(2)[..., 0].tolist() == [[4, 5], [0, 0], [7, 0]]
    out["b"].to_padded(2).sum().backward()
    heterps.Optimizer(module).step()
    assert rows_of(module, "t")[1][:, 0].tolist() == [1, 2, 3, 3, 4, 6, 6]
    empty = module(SparseBatch(["a", "b"], keys[:0], torch.zeros(4, dtype=torch.int32)))
    assert_same_bits(empty["b"].to_padded(3), torch.zeros(2, 3, 1))
    assert empty["b"].values().shape == (0, 1)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)])
def test_embedding_trains_as_torchs_does(device, shape):
    module = heterps.Embedding(3, name="t", device=device, rule=rules.SGD(lr=0.1))
    dense = torch.nn.Embedding.from_pretrained(module.comm.pull_sparse("t", torch.arange(6)), False)
    keys = torch.randint(6, shape, device=device)
    assert_same_bits(module(keys), dense(keys))
    for each in (module, dense):
        each(keys).exp().sum().backward()
    heterps.Optimizer(module, torch.optim.SGD(dense.parameters(), lr=0.1)).step()
    torch.testing.assert_close(rows_of(module, "t")[1], dense.weight.detach().cpu())


def test_a_shared_table_gets_one_update(device):
    config = TableConfig("item", 4, pooling="mean", rule=rules.Adam(lr=0.1))
    pooled = EmbeddingBagCollection([config], device=device)
    tables = [TableConfig("item", 4, features=["history"]), TableConfig("own", 4)]
    sequence = EmbeddingCollection(tables, share=pooled)
    optimizer, oracle = (
        heterps.Optimizer(torch.nn.ModuleList([pooled, sequence])),
        OracleTable(config),
    )
    assert sequence.comm is pooled.comm
    assert [group["name"] for group in optimizer.param_groups] == ["item", "own"]
    for _ in range(3):
        (keys, lengths), history = jagged(8, 3, 6, device), jagged(8, 3, 6, device)
        rows = sequence({"history": history, "own": history})["history"].values()
        (pooled({"item": (keys, lengths)}).values().exp().sum() - rows.sum() / 7).backward()
        bags = oracle.pool(keys.tolist(), lengths.tolist())
        (bags.exp().sum() - stacked(oracle, history[0]).sum() / 7).backward()
        optimizer.step()
        oracle.step()
    oracle.assert_matches(*rows_of(sequence, "item"))


def test_a_shared_table_must_agree_and_other_names_must_differ(device):
    first = heterps.Embedding(4, name="t", device=device)
    with pytest.raises(ValueError, match="dim=8 differs"):
        heterps.Embedding(8, name="t", share=first)
    with pytest.raises(ValueError, match=r"rule=SGD.* differs"):
        heterps.Embedding(4, name="t", share=first, rule=rules.SGD())
    with pytest.raises(ValueError, match="'t' appears twice"):
        heterps.Optimizer(torch.nn.Sequential(first, heterps.Embedding(4, name="t", device=device)))
