"""The project's Markdown pages, taken apart."""

import functools
import itertools
import re
from collections import Counter
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.conftest import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "examples/README.md", "benchmarks/README.md")
    for path in sorted(ROOT.glob(pattern))
]


class Block(NamedTuple):
    first_line: int
    text: str


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page, kind):
    return [
        child for token in _tokens(page) for child in token.children or () if child.type == kind
    ]


def blocks(page, language):
    fences = (token for token in _tokens(page) if token.type == "fence")
    return [Block(fence.map[0] + 2, fence.content) for fence in fences if fence.info == language]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def links(page):
    images = [image.attrs["src"] for image in _inline(page, "image")]
    return [link.attrs["href"] for link in _inline(page, "link_open")] + images


def anchors(page):
    """Those that GitHub gives the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for opening, heading in itertools.pairwise(tokens):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return found
