"""Text that is safe to show: names from data and files cannot send escape codes to a terminal."""

from __future__ import annotations

import re
import sys
from typing import Any, TextIO

# Control characters, line separators, bidirectional overrides, and the surrogates that stand for
# the bytes of a file name that is not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def in_notebook() -> bool:
    """True if output goes to a Jupyter cell, which can redraw a line as a terminal does."""
    return type(sys.stdout).__module__.startswith("ipykernel.")


def printable(text: object, keep: str = "") -> str:
    r"""The text with its control characters spelt out, as `\x1b`, except for those in `keep`."""
    return _UNSAFE.sub(lambda m: m[0] if m[0] in keep else ascii(m[0])[1:-1], str(text))


class PrintableStream:
    """A text stream that passes everything through `printable`, except newlines and tabs.

    What the stream's encoding lacks is spelt out too, as Python does on standard error.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        rest = text.lstrip("\r")  # which a progress bar starts with, to redraw its line
        shown = text[: len(text) - len(rest)] + printable(rest, keep="\n\t")
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
