"""Table rendering for the terminal, Markdown, LaTeX and CSV, with escaping for each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby, zip_longest

from rich.cells import cell_len

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, both `[` and `*` would be parsed as arguments
        "*": "{*}",
        "“": "``",
        "”": "''",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)
UNSUPPORTED_BY_PDFLATEX = re.compile(r"[^\x20-\x7eÀ-Ïà-ïÑ-Öñ-öØ-Ýø-ýß]")
FULL_WIDTH_COLUMNS = 7  # from this count, a LaTeX table spans both columns of a page


class TableFormat(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    LATEX = "latex"
    CSV = "csv"


Cell = str | tuple[str, ...]  # the lines after the first are in smaller type


def format_metric(key: str, value: float | None, digits: int = 2) -> str:
    """Return `value` in percent, except for the rank PRank."""
    return "n/a" if value is None else f"{value if key == 'PRank' else 100 * value:.{digits}f}"


def get_lines(content: Cell) -> tuple[str, ...]:
    return (content,) if isinstance(content, str) else content


def _transpose_lines(row: Sequence[Cell]) -> list[tuple[str, ...]]:
    """Return the non-empty text lines of a row of multi-line cells."""
    return list(filter(any, zip_longest(*map(get_lines, row), fillvalue="")))


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    notes: list[str]
    text_columns: int = 1  # the remaining columns are numeric, and right-aligned
    groups: Sequence[str] = ()  # an upper heading for each column; equal neighbours are merged

    def render(self, format: TableFormat = TableFormat.MARKDOWN) -> str:
        """Return the caption, the table and the notes as text in `format`."""
        return getattr(self, f"_render_{format}")()

    @property
    def spans(self) -> list[tuple[str, int]]:
        return [(name, len(list(run))) for name, run in groupby(self.groups)]

    def _flatten_cells(self) -> list[list[str]]:
        """Return the header and the rows, with each cell on one line."""
        header: Sequence[Cell] = list(zip(self.groups, self.header, strict=False)) or self.header
        rows = [header, *self.rows]
        return [[" ".join(filter(None, get_lines(cell))) for cell in row] for row in rows]

    def _align_columns(self, rows: list[list[str]]) -> list[list[str]]:
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

        def pad_text(index: int, text: str) -> str:
            padding = " " * (widths[index] - cell_len(text))
            return text + padding if index < self.text_columns else padding + text

        return [[pad_text(index, text) for index, text in enumerate(row)] for row in rows]

    def _render_terminal(self) -> str:
        body = [
            [re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text) for text in line]
            for row in self.rows
            for line in _transpose_lines(row)
        ]
        header, *body = self._align_columns([self.header, *body])
        widths, headings = iter(map(cell_len, header)), []
        for name, count in self.spans:
            width = sum(next(widths) + 2 for _ in range(count)) - 2
            headings.append(f" {name} ".center(width, "─") if name else " " * width)
        lines = [headings, header, ["─" * cell_len(text) for text in header], *body]
        table = "\n".join("  ".join(line).rstrip() for line in lines if line)
        return "\n\n".join(filter(None, [self.caption, table, "\n".join(self.notes)]))

    def _render_markdown(self) -> str:
        def escape_text(text: str) -> str:
            # An underscore inside a word is plain text already, and so is a bracketed range.
            return re.sub(r"([\\`*<>|&~$]|\](?=[(\[:])|\b_|_\b|^#)", r"\\\1", text)

        header, *rows = self._align_columns(
            [list(map(escape_text, row)) for row in self._flatten_cells()]
        )
        rule = [
            "-" * (cell_len(text) - 1) + ("-" if index < self.text_columns else ":")
            for index, text in enumerate(header)
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        return "\n\n".join([escape_text(self.caption), table, *map(escape_text, self.notes)])

    def _render_latex(self) -> str:
        def format_line(cells: Sequence[str]) -> str:
            return " & ".join(cells) + r" \\"

        headings, rules, start = [], "", 1
        for name, count in self.spans:
            headings.append(rf"\multicolumn{{{count}}}{{c}}{{{_escape_latex(name)}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + count - 1}}}" if name else ""
            start += count
        body = []
        for row in self.rows:
            first, *rest = _transpose_lines(row)
            body.append(format_line(list(map(_escape_latex, first))))
            for line in rest:
                body.append(
                    format_line([rf"{{\scriptsize {_escape_latex(text)}}}" for text in line])
                )
            body += [r"\addlinespace"] * bool(rest and row is not self.rows[-1])
        is_wide = len(self.header) >= FULL_WIDTH_COLUMNS
        environment = "table*" if is_wide else "table"
        alignment = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        lines = [
            rf"\begin{{{environment}}}",
            r"\centering" + is_wide * r"\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{_escape_latex(' '.join([f'{self.caption}.', *self.notes]))}}}",
            r"\providecommand{\resizebox}[3]{#3}% With graphicx, a wide table shrinks to fit.",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *([format_line(headings), rules] if headings else []),
            format_line(list(map(_escape_latex, self.header))),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{environment}}}",
        ]
        return "\n".join(lines)

    def _render_csv(self) -> str:
        def escape_formula(text: str) -> str:
            """Prevent a spreadsheet from evaluating `text` as a formula."""
            return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text

        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(escape_formula, row) for row in self._flatten_cells()
        )
        return text.getvalue().rstrip("\n")


def _escape_latex(text: str) -> str:
    """Escape `text`. Under pdfLaTeX, an unsupported character is shown as its code point."""

    def add_fallback(match: re.Match[str]) -> str:
        char, code = match[0], f"{{[}}U+{ord(match[0]):04X}]"
        return rf"\ifdefined\Umathchar {char}\else {code}\fi{{}}" if char.isprintable() else code

    return UNSUPPORTED_BY_PDFLATEX.sub(add_fallback, text.translate(LATEX_ESCAPES))
