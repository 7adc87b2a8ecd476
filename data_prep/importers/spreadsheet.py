"""CSV files as spreadsheets export them: any delimiter, any column order, optional title lines."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, open_text, translate_read_errors
from sgg.data_prep.validation.problems import Problems

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20
Layout = tuple[str, list[int], int]  # delimiter, column indices, line count through the header


def _normalise_header(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell).casefold()


def _detect_header(head: list[str], spellings: list[list[str]]) -> Layout | None:
    """Return the layout of the first line of `head` that has a spelling of every column."""
    for line_number, line in enumerate(head, 1):
        for delimiter in DELIMITERS:
            cells = list(map(_normalise_header, next(csv.reader([line], delimiter=delimiter), [])))
            matches = [[cells.index(n) for n in names if n in cells] for names in spellings]
            if all(matches):
                return delimiter, [indices[0] for indices in matches], line_number
    return None


def _detect_headerless_layout(
    file: File, head: list[str], columns: Mapping[str, str], row_pattern: str | None
) -> Layout:
    lines = [line for line in head if line.strip(f'{DELIMITERS}" \r\n')]
    for delimiter in DELIMITERS if row_pattern and lines else "":
        cells = [cell.strip() for cell in next(csv.reader(lines[:1], delimiter=delimiter))]
        if re.fullmatch(f"{row_pattern}\0*", "\0".join(cells)):
            return delimiter, list(range(len(columns))), 0
    preview = f"It starts: {lines[0].strip()[:80]!r}" if lines else "It is empty."
    raise InputError(f"{file} has no header with the columns {', '.join(columns)}. {preview}")


def read_rows(
    file: File, columns: Mapping[str, str], problems: Problems, row_pattern: str | None = None
) -> Iterator[tuple[str, list[str]]]:
    """Yield the error context and the cells of `columns` for each non-empty row of `file`.

    Args:
        columns: For each column name, its header spellings in order of preference: lower-case,
            without spaces, and separated by `|`.
        problems: Receives an error for each invalid row.
        row_pattern: A file with no header is read in the order of `columns` if the cells of its
            first row, joined by NUL, match this pattern.
    """
    spellings = [names.split("|") for names in columns.values()]
    with translate_read_errors(file), open_text(file, "rt") as text:
        try:
            head = list(islice(text, MAX_HEADER_LINE))
            layout = _detect_header(head, spellings)
            layout = layout or _detect_headerless_layout(file, head, columns, row_pattern)
            delimiter, indices, offset = layout
            title_rows = csv.reader(head[: max(offset - 1, 0)], delimiter=delimiter)
            for line_number, row in enumerate(title_rows, 1):
                if len(row) > max(indices) and all(row[index].strip() for index in indices):
                    raise InputError(
                        f"{file}, line {line_number}: a row is above the header. Move it below."
                    )
            lines = chain(head[offset:], text)
            for row in (rows := csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
                cells = [row[index].strip() if index < len(row) else "" for index in indices]
                context = f"{file}, line {offset + rows.line_num}"
                if any("\n" in cell for cell in cells):
                    message = f"{context}: a cell that ends here is multi-line. Close its quote."
                    problems.add_record_error(InputError(message))
                elif not all(cells):
                    if any(cell.strip() for cell in row):
                        name = list(columns)[cells.index("")]
                        message = f"{context}: its {name} is empty. Fill it in, or remove the row."
                        problems.add_record_error(InputError(message))
                elif not all(_normalise_header(cells[i]) in spellings[i] for i in (0, -1)):
                    yield context, cells  # not a repeated header
        except csv.Error as error:
            raise InputError(f"{file} is not CSV: {error}. Save it as CSV in UTF-8.") from None
