"""A sheet of an Excel workbook, as the text that the reader of tables takes."""

import csv
import tempfile
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import openpyxl

from gpukde.backend.notices import warn
from gpukde.cli.sources import Dialect, columns_named


def _rows(sheet: Any) -> Any:
    # Some programs write a wrong size, which would hide rows.
    sheet.reset_dimensions()
    return sheet.iter_rows(values_only=True)


def _candidates(sheets: list, name: str | None, title: str) -> list:
    if name is not None:
        if not (found := columns_named([sheet.title for sheet in sheets], name)):
            raise ValueError(f"{title} has no sheet {name!r}; it has {', '.join(repr(each.title) for each in sheets)}.")
        return [sheets[found[0]]]
    filled = [sheet for sheet in sheets if any(cell is not None for row in _rows(sheet) for cell in row)]
    if not filled:
        raise ValueError(f"{title} is empty.")
    return [sheet for sheet in filled if sheet.sheet_state == "visible"] or filled


def sheet_as_text(path: Path, title: str, dialect: Dialect, scratch: Path) -> Path:
    """The sheet that was named, or else the first with any cells, with tabs between them."""

    def spelled(cell: Any) -> Any:
        return str(cell).replace(".", ",") if isinstance(cell, float) and dialect.decimal == "," else cell

    try:
        # Its warnings are of styles and extensions, which do not touch the cells.
        with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            sheet, *others = _candidates(book.worksheets, dialect.sheet, title)
            rows = list(_rows(sheet))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise ValueError(f"{title} is not a whole Excel workbook, or has a password: {error}.") from None
    if others:
        warn(f"{title} has several sheets, and only {sheet.title!r} is read. Pick one with --sheet.")
    # Margins of empty columns are no part of the table.
    used = sorted({k for row in rows for k, cell in enumerate(row) if cell is not None})
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as text:
        csv.writer(text, "excel-tab").writerows(
            [spelled(row[k]) if k < len(row) else None for k in used] for row in rows
        )
    return Path(text.name)
