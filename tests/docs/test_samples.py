"""Every fenced block of the README and the docs is run, or is known not to be code."""

import gzip
import os
import random
import re
import shutil
from pathlib import Path

import jobs
import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from manual import PAGES, ROOT, blocks_in, text_of
from safetensors.torch import save_file
from samples import LEFT_TO_CI, SCRIPT, SUBSTITUTIONS, run_python, run_shell

import heterps

pytestmark = [pytest.mark.xdist_group("docs"), pytest.mark.usefixtures("one_thread")]

BLOCKS = {page: blocks_in(text_of(page)) for page in PAGES}

# test_migrating.py runs all of this page's blocks, and checks more than what they print.
RUN_ELSEWHERE = "docs/migrating.md"

# The first word of each block that is no code: formulas, a message, and a folder's listing.
NOT_CODE = {
    "docs/architecture.md": ["forward", "table_seed"],
    "docs/click-logs.md": ["clicks.csv,"],
    "docs/columns.md": ["tomorrow.csv,"],
    "docs/format.md": ["manifest.json"],
    "docs/ranks.md": ["heterps:"],
    "docs/scaling.md": ["step"],
}


def write_logs(*names):
    for name in names:
        draw = random.Random(name).randrange
        rows = (f"{draw(2)},{draw(50)},{draw(20)}\n" for _ in range(300))
        text = f"click,user,item\n1,alice,11\n{''.join(rows)}".encode()
        Path(name).parent.mkdir(exist_ok=True)
        if name.endswith(".gz"):
            Path(name).write_bytes(gzip.compress(text))
        else:
            pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.BufferReader(text)), name)


def saved_items(path, keys):
    comm = heterps.HeterComm([heterps.TableConfig("item", 32)], device="cpu")
    comm.pull_sparse("item", torch.tensor(keys))
    heterps.save(path, comm)
    return comm


def write_checkpoints_and_weights():
    comm = saved_items("base", [0xFF03])
    for number in (1, 2):
        comm.pull_sparse("item", torch.tensor([number]))
        heterps.save_delta(f"delta{number}", comm)
    heterps.save("full", comm)
    torch.save({"emb.weight": torch.rand(3, 2), "top.weight": torch.rand(1, 2)}, "model.pt")
    save_file({"embedding_bags.user.weight": torch.rand(3, 2)}, "torchrec.safetensors")
    np.save("vectors.npy", np.ones((3, 2), np.float32))
    Path("ids.txt").write_text("7\n-1\n9\n")


def write_sequences():
    Path("examples").symlink_to(ROOT / "examples")
    Path("beauty.txt.gz").write_bytes(gzip.compress(b"1 1 2 3 4 5\n2 6 7 4 8\n"))


# What makes the files that a page's samples name.
FILES = {
    "README.md": lambda: write_logs("clicks.csv.gz"),
    "docs/columns.md": lambda: Path("shop.csv").write_text(
        "action,user,price,tags,history,time\nbuy,7,3,a|b,1 2,0\ncart,8,4,b,2,1\nview,9,5,,,2\n"
    ),
    "docs/commands.md": write_checkpoints_and_weights,
    "docs/erasing.md": lambda: write_logs("monday.gz"),
    "docs/retrieval.md": write_sequences,
    "docs/serving.md": lambda: saved_items("model", [11, 12]),
    "docs/small-rows.md": lambda: saved_items("model", [11, 12]),
    "docs/trainer.md": lambda: write_logs(
        *(f"{name}.csv.gz" for name in ("train", "valid", "test", "tomorrow")),
        *("monday.gz", "tuesday.gz", "logs/day_0.parquet", "logs/day_1.parquet"),
    ),
}


def lacking(block):
    """What this machine lacks to run it."""
    if '"cuda"' in block.text and not torch.cuda.is_available():
        return "a GPU"
    if "mpirun " in block.text and not jobs.has_mpi():
        return "Open MPI"
    if "curl " in block.text and not (shutil.which("curl") or os.environ.get("HETERPS_TEST_ALL")):
        pytest.skip("needs curl")
    return None


def code_of(page):
    return [block for block in BLOCKS[page] if block.language != "text"]


def case_of(page):
    return pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md"))


@pytest.mark.usefixtures("servers")
@pytest.mark.parametrize(
    "page", [case_of(page) for page in PAGES if code_of(page) and page != RUN_ELSEWHERE]
)
def test_the_samples_of_a_page_run_in_order_and_print_what_they_say(page, shell):
    FILES.get(page, lambda: None)()
    lacks, unrun = set(), set()
    for block in code_of(page):
        if script := block.language in ("python", "toml") and SCRIPT.match(block.text):
            Path(script[1]).write_text(block.text)
            unrun.add(script[1])
            continue
        assert block.language in ("python", "sh"), f"nothing runs {block}"
        if lack := lacking(block):
            lacks.add(lack)
        elif block.language == "python":
            run_python(block.text)
        else:
            run_shell(shell, block.text)
        unrun -= set(re.sub("#.*", "", block.text).split())
    assert not unrun
    if lacks:
        pytest.skip(f"a sample needs {' and '.join(sorted(lacks))}")


def test_no_other_block_passes_for_text():
    texts = {
        page: [block.text.split()[0] for block in blocks if block.language == "text"]
        for page, blocks in BLOCKS.items()
    }
    assert {page: words for page, words in texts.items() if words} == NOT_CODE


def test_ci_runs_the_lines_that_install_or_test():
    scripts = "".join(script.read_text() for script in (ROOT / ".ci").iterdir())
    commands = re.sub(r" --quiet| *#.*", "", scripts)
    lines = [
        line for page in PAGES for block in code_of(page) for line in LEFT_TO_CI.findall(block.text)
    ]
    assert "make test" in lines
    assert [
        line for line in lines if not re.search(rf"\b{re.escape(line)}\)?$", commands, re.M)
    ] == []


@pytest.mark.parametrize("pattern", SUBSTITUTIONS)
def test_a_substitution_is_still_needed(pattern):
    assert any(re.search(pattern, block.text, re.M) for page in PAGES for block in code_of(page))


def test_the_refusal_of_a_row_is_the_one_shown(shell):
    Path("clicks.csv").write_text("click,user\n1,7\n0,1.23E+18\n")
    (shown,) = (block.text for block in BLOCKS["docs/click-logs.md"] if block.language == "text")
    assert " ".join(shown.split()) in shell("! heterps train clicks.csv 2>&1")


def test_the_refusal_of_a_changed_column_is_the_one_shown(shell):
    Path("today.csv").write_text("click,day\n1,2024-03-04\n")
    Path("tomorrow.csv").write_text("click,day\n1,3/4/2024\n")
    (shown,) = (block.text for block in BLOCKS["docs/columns.md"] if block.language == "text")
    assert " ".join(shown.split()) in shell("! heterps train today.csv --test tomorrow.csv 2>&1")


def test_a_checkpoint_has_the_files_that_its_page_lists(tmp_path):
    model = heterps.Embedding(2, name="item", device="cpu")
    model(torch.arange(3))
    heterps.save(tmp_path, model, heterps.Optimizer(model), example=(torch.arange(3),))
    names = {re.sub("[0-9a-f]{32}", "<id>/", path.name) for path in tmp_path.rglob("*")}
    of_a_server = {"receipts.safetensors", "writer.lock", "writes.log"}
    assert names | of_a_server == set(BLOCKS["docs/format.md"][0].text.split()) - {"..."}
