"""The README and the pages of docs/, as prose and fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

_FENCED = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.M)


class Block(NamedTuple):
    language: str
    text: str


def text_of(page):
    return (ROOT / page).read_text()


def blocks_in(text):
    return [Block(*match) for match in _FENCED.findall(text)]


def prose_in(text):
    return _FENCED.sub("", text)
