"""Tables, and the display of objects as tables: in text, or in a notebook as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass, replace

from neonish.terminal import printable

#: A display shows the start and the end of a longer table, and the start of a longer cell.
MOST_ROWS, WIDEST_CELL = 20, 60
_GAP, _NEWLINE = "...", "\n"
_SIDES = {"<": "left", ">": "right"}


@dataclass(frozen=True)
class Table:
    """`align` has "<" or ">" for each column. A `total` is a last row, set off by rules."""

    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    total: Sequence[str] | None = None

    def __str__(self) -> str:
        cells = [list(map(printable, row)) for row in self._all_rows()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, row, self.align, widths)).rstrip() for row in cells
        ]
        if self.total:
            rule = "-" * len(lines[0])
            lines = [lines[0], rule, *lines[1:-1], rule, lines[-1]]
        return "\n".join(lines)

    def html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align: {_SIDES[side]}">{_escaped(cell)}</{tag}>'
                for cell, side in zip(row, self.align, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        foot = f"<tfoot>{line(self.total, 'th')}</tfoot>" if self.total else ""
        return f"<table><thead>{line(self.titles, 'th')}</thead><tbody>{body}</tbody>{foot}</table>"

    def shortened(self) -> Table:
        rows, half = list(self.rows), MOST_ROWS // 2
        if len(rows) > MOST_ROWS:
            rows[half:-half] = [[_GAP] * len(self.titles)]
        return replace(self, rows=[list(map(_clipped, row)) for row in rows])

    def _all_rows(self) -> list[Sequence[str]]:
        return [self.titles, *self.rows, *([self.total] if self.total else [])]


class Displayed:
    """Gives a class a short `repr`, and the same as HTML, from its tables and paragraphs."""

    def _display_parts(self) -> Sequence[Table | str]:
        raise NotImplementedError

    def _short_parts(self) -> list[Table | str]:
        return [b.shortened() if isinstance(b, Table) else b for b in self._display_parts()]

    def __repr__(self) -> str:
        return as_text(self._short_parts())

    def _repr_html_(self) -> str:
        parts = (
            block.html() if isinstance(block, Table) else f"<pre>{_escaped(block, _NEWLINE)}</pre>"
            for block in self._short_parts()
        )
        # Without these classes, MathJax would typeset whatever stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_text(blocks: Sequence[Table | str], separator: str = "\n\n") -> str:
    return separator.join(printable(block, _NEWLINE) for block in blocks)


def _escaped(text: str, keep: str = "") -> str:
    return html.escape(printable(text, keep))


def _clipped(cell: str) -> str:
    return cell if len(cell) <= WIDEST_CELL else cell[: WIDEST_CELL - len(_GAP)] + _GAP
