import re
from pathlib import Path


def test_the_readmes_example_prints_what_it_says(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.S)
    exec(example, {})
    assert capsys.readouterr().out == example.rsplit("# ", 1)[1]
