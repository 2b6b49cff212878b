"""Runs the examples of docs/migrating.md, and checks what the page says of them."""

import importlib.util
import math
import os
import re

import pytest
import torch
from helpers import assert_same_bits, copied_state, rows_of, table_state
from manual import blocks_in, text_of
from samples import run_python, run_shell

import heterps

pytestmark = pytest.mark.xdist_group("docs")

PAGE = text_of("docs/migrating.md")
SECTIONS = {
    title: blocks_in(text)
    for title, text in re.findall(r"^## From (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M)
}

needs_torchrec = pytest.mark.skipif(
    not (importlib.util.find_spec("torchrec") or os.environ.get("HETERPS_TEST_ALL")),
    reason="needs torchrec",
)


@pytest.fixture
def run(shell):
    """Runs a section's blocks, compares what they print with their comments, and gives names."""

    def run(title, edit=lambda code: code):
        for language, code in SECTIONS[title]:
            names = run_shell(shell, code) if language == "sh" else run_python(edit(code))
        return names

    return run


def moved_keys(module, table, weight):
    """The keys below len(weight) whose rows are not those of the matrix."""
    keys = torch.arange(len(weight))
    return keys[(module.comm.find(table, keys)[0] != weight).any(1)].tolist()


def test_the_page_has_no_example_but_those_below():
    languages = {title: [language for language, _ in blocks] for title, blocks in SECTIONS.items()}
    assert languages == {
        "`nn.Embedding`": ["python"],
        "TorchRec": ["python"],
        "Paddle": ["sh", "python"],
    }
    assert PAGE.count("```") == 2 * 4


def test_an_embedding_is_carried_over_and_takes_the_step_that_torch_would(run):
    names = run("`nn.Embedding`")
    old, new = names["old"], names["new"]
    assert rows_of(new, "item")[0].tolist() == [*range(1, 1000), 2**62]
    assert moved_keys(new, "item", old.weight) == [3]

    torch.manual_seed(0)
    exec(SECTIONS["`nn.Embedding`"][0][1].split("# After")[0], untouched := {})
    untouched["model"](torch.tensor([3])).sum().backward()
    torch.optim.Adagrad(untouched["model"].parameters(), lr=0.05).step()
    torch.testing.assert_close(new(torch.tensor(3)), untouched["old"].weight[3])


@needs_torchrec
def test_a_dlrm_is_carried_over_and_trains_the_rows_of_its_batch(run):
    names = run("TorchRec")
    new, bags = names["new"], names["old"].embedding_bags
    assert moved_keys(new, "user", bags["user"].weight) == [7, 9]
    assert moved_keys(new, "item", bags["item"].weight) == [11, 12, 40, 41]
    assert not [name for name in names["model"].state_dict() if "embedding_bags" in name]


@needs_torchrec
def test_a_table_of_means_in_half_precision_stays_one(run):
    def edit(code):
        code = code.replace("500, 8,", "500, 8, data_type=torchrec.DataType.FP16,")
        return code.split("model.sparse_arch")[0]

    names = run("TorchRec", edit)
    rows = names["old"].embedding_bags["item"].weight.detach()
    assert [table.dtype for table in names["tables"]] == [torch.float32, torch.float16]
    history = names["new"](names["batch"][1])["history"]
    torch.testing.assert_close(history[0], rows[[12, 40, 41]].float().mean(0))


@needs_torchrec
def test_a_dlrm_with_no_weights_to_keep_starts_on_the_meta_device(run):
    def edit(code):
        code = code.replace("(configs)", "(configs, device=torch.device('meta'))")
        return re.sub(r"^(before|for|    new|print)\b.*\n", "", code, flags=re.M)

    names = run("TorchRec", edit)
    assert all(weight.is_meta for weight in names["old"].parameters())
    assert not any(parameter.is_meta for parameter in names["model"].parameters())
    assert rows_of(names["new"], "item")[0].tolist() == [11, 12, 40, 41]
    assert table_state(names["new"], "item")["row_state"].gt(0).all()


@needs_torchrec
def test_the_saved_state_of_a_dlrm_gives_the_same_tables(run, shell):
    names = run("TorchRec", lambda code: code.split("model.sparse_arch")[0])
    torch.save(names["model"].state_dict(), "dlrm.pt")
    shell("heterps import dlrm.pt ckpt")
    imported = heterps.EmbeddingBagCollection(names["tables"], device="cpu")
    heterps.load("ckpt", imported)
    assert imported.comm.size("item") == 500
    assert_same_bits(copied_state(imported), copied_state(names["new"]))


def test_a_paddle_model_keeps_its_statistics_and_trains_on(run):
    names = run("Paddle")
    emb, out = names["emb"], names["out"]
    expected = [math.log(3 + 40 + 1), math.log(2 + 1) - math.log(44), 0.02 - 0.002, 0.5, 0.25]
    assert out["history"][0].tolist() == pytest.approx(expected)
    assert table_state(emb, "user")["clicks"].tolist() == [[121, 10]]
    items = table_state(emb, "item")
    assert items["keys"].tolist() == [2002, 2003]
    assert items["clicks"].tolist() == [[3 + 2, 0 + 2], [40 + 1, 2 + 1]]

    # The step starts from the file's sums of squares: 0.8 for embed_w, and 0.05 for embedx.
    step = emb.comm.find("user", torch.tensor([1001]))[0][0] - out["user"][0, 2:].detach()
    torch.manual_seed(0)
    top = torch.nn.Linear(15, 1)
    gradient = (top(out.values()).sigmoid() - 1)[0] * top.weight[0, 2:5]
    rates = 0.05 * (3 / (3 + torch.tensor([0.8, 0.05, 0.05]))).sqrt()
    torch.testing.assert_close(step, -rates * gradient, rtol=1e-4, atol=0)
