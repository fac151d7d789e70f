"""The pages of the manual, and the blocks of code in them."""

import re
from pathlib import Path
from typing import NamedTuple

from programs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^(?:<!-- test: (.*) -->\n)? *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


class Block(NamedTuple):
    page: Path
    #: That of its first line of code.
    line: int
    language: str
    code: str
    #: What a comment `<!-- test: ... -->` right above it says.
    how: str | None

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start(3)) + 1, found[2], found[3], found[1])
        for found in _FENCE.finditer(text)
    ]


def blocks_in(language):
    return [block for page in PAGES for block in blocks_of(page) if block.language == language]


def prose_of(page):
    return _FENCE.sub("", page.read_text())


def rows_of(name):
    """For each row of a page's tables, for each cell, what stands in backticks."""
    lines = prose_of(ROOT / "docs" / name).splitlines()
    return [
        [re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:-1]]
        for line in lines
        if line.startswith("|")
    ]
