"""Runs examples/retrieval on generated data, and checks its scores against plain computations."""

import argparse
import collections
import gzip
import importlib
import json
import math
import sys
from pathlib import Path

import pytest
import torch
from manual import ROOT
from samples import run_shell

import heterps

pytestmark = [pytest.mark.xdist_group("docs"), pytest.mark.usefixtures("one_thread")]

FOLDER = ROOT / "examples/retrieval"
MODELS = {"sasrec": "SASRec", "two_tower": "TwoTower"}
QUICK = "--dim 32 --length 8 --negatives 64 --batch-size 256 --lr 0.01 --table-lr 0.02 --dropout 0"

each_example = pytest.mark.parametrize("example", MODELS)


@pytest.fixture
def module(monkeypatch):
    """Imports one of the examples' files."""
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def train(shell):
    """Gives an example's report on some lines, which are left in `sequences.txt`."""

    def run(example, lines, flags, device="cpu", launcher="python"):
        Path("sequences.txt").write_text("\n".join(lines))
        command = f"{launcher} {FOLDER}/{example}.py sequences.txt {QUICK} --device {device}"
        return json.loads(shell(f"{command} {flags} 2>log.txt || ! cat log.txt"))

    return run


def loaded(module, example, report, device="cpu"):
    options = argparse.Namespace(**report["settings"])
    model = getattr(module(example), MODELS[example])(options, torch.device(device))
    heterps.load(options.out, model)
    return model.eval().requires_grad_(False)


def plain_scores(lines, held_out, scores_after):
    """HR@10 and NDCG@10 of each user's item at `held_out`, given every item's score by name."""
    ranks = []
    for _, *items in map(str.split, lines):
        if len(items) >= 3:
            seen, scores = items[:held_out], scores_after(items[:held_out])
            best = sorted(scores.keys() - set(seen), key=scores.get, reverse=True)[:10]
            ranks.append(best.index(items[held_out]) if items[held_out] in best else math.inf)
    return {
        "HR@10": sum(rank < 10 for rank in ranks) / len(ranks),
        "NDCG@10": sum(1 / math.log2(rank + 2) for rank in ranks) / len(ranks),
    }


def scorer(model, lines):
    """Scores all of the lines' items for one history, with no batches and no `top_k`."""
    names = sorted({name for line in lines for name in line.split()[1:]})
    rows, found = model.items.comm.find("item", heterps.hash_keys(names))
    assert found.all()
    assert model.items.comm.size("item") == len(names)

    def scores_after(seen):
        vector = model(heterps.hash_keys(seen)[None].to(rows.device))[0]
        return dict(zip(names, (rows @ vector).tolist(), strict=True))

    return scores_after


@pytest.mark.slow
@pytest.mark.usefixtures("servers")
@each_example
def test_an_example_beats_popularity_and_its_best_epoch_is_scored_saved_and_served(
    example, device, module, train, shell
):
    lines = list(module("sequences").generate(users=600))
    report = train(example, lines, "--patience 1", device)
    counts = collections.Counter(item for line in lines for item in line.split()[1:-1])
    assert report["test"]["NDCG@10"] > 4 * plain_scores(lines, -1, lambda _: counts)["NDCG@10"]
    assert report["test"]["HR@10"] > 0.6
    assert Path("log.txt").read_text().count("Epoch") == report["best_epoch"] + 1

    model = loaded(module, example, report, device)
    for stage, held_out in ("validation", -2), ("test", -1):
        expected = plain_scores(lines, held_out, scorer(model, lines))
        assert report[stage] == pytest.approx(expected, abs=1e-3)  # Rounding may swap a pair.

    run_shell(shell, f"heterps serve model --device {device}")
    by_length = sorted(map(str.split, lines), key=len)
    for user, *items in by_length[0], by_length[-1]:  # Either side of --length.
        printed = shell(f"python {FOLDER}/recommend.py $(cat url) sequences.txt {user}").split()
        seen = heterps.hash_keys(items)[None].to(device)
        scores, keys = model.items.comm.top_k("item", model(seen), 10, exclude=seen)
        assert list(map(int, printed[::2])) == keys[0].tolist()
        assert list(map(float, printed[1::2])) == pytest.approx(scores[0].tolist(), abs=1e-3)


@pytest.mark.slow
@each_example
def test_two_ranks_agree_with_one(example, device, module, train):
    lines = list(module("sequences").generate(users=300, items=100))
    # One item past whole batches: the last leaves a rank with nothing, and is mostly padding.
    missing = (1 - sum(len(line.split()) - 4 for line in lines)) % 256
    lines += [f"more{user} item1 item2 item3 item4" for user in range(missing)]
    one = train(example, lines, "--epochs 2 --out one", device)
    two = train(example, lines, "--epochs 2 --out two", device, "torchrun --nproc-per-node 2")
    assert two["settings"]["ranks"] == 2
    for name in "validation", "test":
        assert two[name] == pytest.approx(one[name], abs=0.005)
    seen = ["item1", "item2", "item5"]
    scores = [scorer(loaded(module, example, report), lines)(seen) for report in (one, two)]
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


@pytest.mark.slow
@each_example
def test_held_out_items_are_ranked_but_do_not_shape_training(example, module, train):
    lines = list(module("sequences").generate(users=100, items=50))
    others = [f"{line.rsplit(maxsplit=1)[0]} new{number}" for number, line in enumerate(lines)]
    reports = [
        train(example, text, f"--epochs 2 --out {out}")
        for out, text in {"one": lines, "other": others}.items()
    ]
    assert [report["best_epoch"] for report in reports] == [2, 2]
    one, other = (
        scorer(loaded(module, example, report), text)(["item1", "item2"])
        for report, text in zip(reports, (lines, others), strict=True)
    )
    assert {name: other[name] for name in one} == pytest.approx(one, abs=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("servers")
@each_example
def test_short_lines_repeats_and_fewer_than_ten_items(example, module, train, shell):
    lines = ["ann a b c d", "bob b a b a", "cy c a é", "dee f", "eve", "flo a b"]
    report = train(example, lines, "--epochs 2")
    assert (report["users"], report["items"]) == (3, 6)
    assert report["test"]["HR@10"] == pytest.approx(2 / 3)  # Bob has seen his last item.
    expected = plain_scores(lines, -1, scorer(loaded(module, example, report), lines))
    assert report["test"] == pytest.approx(expected)

    run_shell(shell, "heterps serve model --device cpu")
    printed = shell(f"python {FOLDER}/recommend.py $(cat url) sequences.txt dee").split()
    assert sorted(map(int, printed[::2])) == sorted(heterps.hash_keys(list("abcdé")).tolist())


def test_the_sampled_softmax_estimates_the_whole_one_from_skewed_negatives(module):
    table = heterps.Embedding(4, name="item", init=heterps.Normal(0, 1), device="cpu")
    queries, keys = torch.randn(5, 4), torch.arange(5)
    chances = torch.tensor([10, 6, 2, 1, 1]) / 20
    negatives = keys.repeat_interleave((20 * chances).round().long())  # Just as often as expected.
    losses = module("experiment").sampled_softmax(
        queries, keys, table, lambda: (negatives, chances[negatives].log())
    )
    whole = torch.nn.functional.cross_entropy(queries @ table(keys).T, keys, reduction="none")
    torch.testing.assert_close(losses, whole)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", b"u 7 07 x\nv x"),
        ("windows.txt", b"\xef\xbb\xbfu\t7  07\tx \r\n\r\n v x\r\n"),
        ("packed.gz", gzip.compress(b"u 7 07 x\nv x\n", mtime=0)),
    ],
    ids=["plain", "windows", "gzipped"],
)
def test_a_file_is_read_however_it_is_spaced_or_packed(name, content, module, tmp_path):
    (tmp_path / name).write_bytes(content)
    users = module("sequences").read(tmp_path / name)
    keys = heterps.hash_keys(["7", "07", "x"]).tolist()
    assert {user: items.tolist() for user, items in users.items()} == {"u": keys, "v": keys[2:]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty", b"", "no user has three items"),
        ("commas", b"u,a,b,c,d\n", "separated by spaces or tabs"),
        ("pairs", b"u a\n\nu b\n", "line 3 repeats the user 'u'"),
        ("short", b"u a b c\n", "nothing is left to train on"),
        ("wide", "u a b c d".encode("utf-16"), "not UTF-8"),
        ("cut.gz", gzip.compress(b"u a b c d", mtime=0)[:-9], "ended before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_form_is_refused_with_the_cause(name, content, cause, module, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        module("sequences").Sequences(tmp_path / name)
