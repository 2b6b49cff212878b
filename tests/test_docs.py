import re
from pathlib import Path

import jobs
import pytest

import heterps


def examples(page):
    return re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.S)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/checkpoints.md", "docs/ctr.md", "docs/tiers.md"]
)
def test_an_example_prints_what_it_says(page, capsys, tmp_path, monkeypatch):
    (example,) = examples(page)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert capsys.readouterr().out == example.rsplit("# ", 1)[1]


@pytest.mark.parametrize("page", ["ranks", "allreduce"])
def test_an_example_for_many_ranks_prints_what_it_says(tmp_path, page):
    (script := tmp_path / "train.py").write_text(example := examples(f"docs/{page}.md")[0])
    done = jobs.launch("torchrun", 2, script)
    assert done.returncode == 0, done.stderr
    assert example.endswith(f"# {done.stdout.strip()}, on two ranks\n")


def test_the_example_of_a_topology_has_the_path_that_it_says():
    *making, asking = examples("docs/ranks.md")[1].splitlines()
    exec("\n".join(making), names := {"heterps": heterps})
    assert repr(eval(asking, names)) == asking.split("# ")[1]
