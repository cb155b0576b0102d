"""Tables as Markdown and as LaTeX. Every cell is escaped, so that it stays text."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field

from rich import filesize

_HEADER_WIDTH = 12
_LATEX = {
    **{special: f"\\{special}" for special in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    # After a row's \\, LaTeX would read a bracket or a star as an option.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
}


class Bold(str):
    """A cell that is shown in bold."""

    is_bold = True


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def without_empty_columns(self) -> "Table":
        """Leave out the columns in which every cell is n/a."""
        kept = [
            column
            for column in range(len(self.header))
            if not self.rows or any(row[column] != "n/a" for row in self.rows)
        ]
        header, *rows = ([row[column] for column in kept] for row in (self.header, *self.rows))
        return Table(self.title, header, rows, self.notes)


def markdown(tables: list[Table]) -> str:
    def cell(words: str) -> str:
        return f"**{markdown_text(words)}**" if isinstance(words, Bold) else markdown_text(words)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(cell, cells))} |"

    blocks = []
    for table in tables:
        rule = "|---|" + "---:|" * (len(table.header) - 1)
        body = "\n".join([line(table.header), rule, *map(line, table.rows)])
        blocks += [f"## {markdown_text(table.title)}", body, *map(markdown_text, table.notes)]
    return "\n\n".join(blocks) + "\n"


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_|\[\]$~]", r"\\\g<0>", text.replace("\n", " "))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def latex(tables: list[Table]) -> str:
    """Write the tables as LaTeX that needs no package."""

    def text(words: str) -> str:
        escaped = "".join(_LATEX.get(character, character) for character in words)
        escaped = re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)  # a negative number's minus
        return rf"\textbf{{{escaped}}}" if isinstance(words, Bold) else escaped

    def line(cells: list[str], cell: Callable[[str], str] = text) -> str:
        return " & ".join(map(cell, cells)) + r" \\"

    def stacked(words: str) -> str:
        parts = textwrap.wrap(words, _HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
        joined = r"\\".join(map(text, parts))
        return rf"\shortstack[r]{{\strut {joined}}}" if len(parts) > 1 else joined

    lines = []
    for table in tables:
        lines += [
            r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{text(' '.join([f'{table.title}.', *table.notes]))}}}",
            r"\smallskip\centerline{%",  # a wide table goes into both margins, and not off the page
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            *(r"\hline", line(table.header, stacked), r"\hline"),
            *map(line, table.rows),
            r"\hline",
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


def byte_size(count: float) -> str:
    return re.sub("bytes?", "B", filesize.decimal(round(count)))
