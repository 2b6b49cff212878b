from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import loaded, refusal, report, succeed, vectors

import heterps
from heterps import TableConfig, rules

WEIGHT = torch.arange(60.0).view(20, 3)

SAVERS = {
    "npy": lambda weight, file: np.save(file, weight.numpy()),
    "npy by columns": lambda weight, file: np.save(file, np.asfortranarray(weight.double())),
    "safetensors": lambda weight, file: file.write(safetensors.torch.save({"weight": weight})),
    "tensor": torch.save,
    "parameter": lambda weight, file: torch.save(torch.nn.Parameter(weight.bfloat16()), file),
    "old": lambda weight, file: torch.save(weight, file, _use_new_zipfile_serialization=False),
}


def sizes(path):
    return {table["name"]: table["rows"] for table in report("inspect", path)["tables"]}


@pytest.mark.parametrize("kind", SAVERS)
def test_row_i_gets_key_i(kind, small_pieces):
    with open("t.bin", "wb") as file:
        SAVERS[kind](WEIGHT, file)
    if kind == "old" and torch.__version__ >= "2.16":  # torch.load itself refuses it there.
        assert "from before torch 1.6" in refusal("import", "t.bin", "a")
        torch.save(torch.load("t.bin", weights_only=False), "t.bin")
    succeed("import", "t.bin", "a")
    assert torch.equal(vectors(loaded("a", TableConfig("t", 3)), range(20)), WEIGHT)


def test_an_embedding_trains_on_as_it_would_have():
    dense = torch.nn.Embedding(6, 4, padding_idx=0)
    torch.save({"model": {"emb.weight": dense.weight, "bias": torch.ones(1)}, "epoch": 3}, "m.pt")
    done = succeed("import", "m.pt", "a", "--name", "item", "--padding-key", 0)
    assert "left out the tensors 'model.bias'" in done.err
    assert sizes("a") == {"item": 5}
    imported = heterps.Embedding(
        4, name="item", rule=rules.SGD(lr=0.1), padding_key=0, device="cpu"
    )
    heterps.load("a", imported)
    for module, optimizer in (
        (dense, torch.optim.SGD(dense.parameters(), 0.1)),
        (imported, heterps.Optimizer(imported)),
    ):
        module(torch.tensor([0, 2, 2, 5])).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(imported(torch.arange(6)), dense(torch.arange(6)))


def test_torchrec_names_give_the_tables():
    state = {
        "sparse.ebc.embedding_bags.user.weight": WEIGHT,
        "embeddings.item.weight": WEIGHT[:5, :2].half(),
        "over.0.weight": torch.ones(2, 2),
    }
    safetensors.torch.save_file(state, "m.safetensors")
    assert "'over.0.weight'" in succeed("import", "m.safetensors", "a").err
    comm = loaded("a", TableConfig("user", 3), TableConfig("item", 2))
    assert torch.equal(vectors(comm, range(20), "user"), WEIGHT)
    assert torch.equal(vectors(comm, range(5), "item"), WEIGHT[:5, :2])
    assert "are for one matrix" in refusal("import", "m.safetensors", "b", "--name", "x")


def test_among_other_matrices_the_user_chooses():
    torch.save({"user.weight": WEIGHT, "item.weight": WEIGHT[:4], "top.weight": WEIGHT}, "m.pt")
    assert "choose the tables with --tensor" in refusal("import", "m.pt", "a")
    assert "no tensor 'x'" in refusal("import", "m.pt", "a", "--tensor", "x")
    succeed("import", "m.pt", "a", "--tensor", "user.weight", "--tensor", "item.weight")
    assert sizes("a") == {"user": 20, "item": 4}


@pytest.mark.parametrize("file", ["keys.npy", "keys.txt"])
def test_keys_come_from_a_file(file):
    np.save("t.npy", WEIGHT[:3].numpy())
    np.save("keys.npy", np.array([2**64 - 1, 2**64 - 2, 16], np.uint64))
    Path("keys.txt").write_text(f"{2**64 - 1}\n-2\n\n0x10\n")
    succeed("import", "t.npy", "a", "--keys", file)
    assert torch.equal(vectors(loaded("a", TableConfig("t", 3)), [-1, -2, 16]), WEIGHT[:3])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("1\n2\n", "k has 2 keys, and t.npy has 3 rows"),
        ("1\n2\n1\n", "k, line 3: key 1 is also at k, line 1"),
        ("1\n2.5\n3\n", "k, line 2: '2.5' is not a key"),
        ("1\n2\n3 4\n", "k, line 3: it has several fields"),
    ],
)
def test_bad_keys_are_refused(text, problem):
    np.save("t.npy", WEIGHT[:3].numpy())
    Path("k").write_text(text)
    assert problem in refusal("import", "t.npy", "a", "--keys", "k")


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (torch.tensor([[1.0], [torch.nan]]), "m.pt, row 1: the vector of key 1 has a NaN"),
        (torch.ones(3), "[rows, dim]"),
        (torch.ones(3, 2, dtype=torch.int8), "tensor of floats"),
        (torch.ones(3, 2, device="meta"), "plain, dense tensor"),
        (torch.ones(3, 0), "its dim is 0"),
        ({"epoch": 3}, "holds no matrix"),
        (torch.nn.Embedding(3, 2), "only running its code could rebuild"),
    ],
)
def test_what_is_no_weight_matrix_is_refused(value, problem):
    torch.save(value, "m.pt")
    assert problem in refusal("import", "m.pt", "a")


@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_that_is_cut_short_is_refused(kind):
    with open("t.bin", "wb") as file:
        SAVERS[kind](WEIGHT, file)
        file.truncate(file.tell() - 30)
    assert "t.bin cannot be read" in refusal("import", "t.bin", "a")
