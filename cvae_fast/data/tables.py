"""Label sheets, as people and spreadsheets save them."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import pandas as pd

from cvae_fast.causal.kinds import IDENTIFIER
from cvae_fast.data.pixels import SUFFIXES
from cvae_fast.errors import InputError, listed, needing, raise_together
from cvae_fast.files import unguarded

TEXT_SHEETS, OTHER_SHEETS = (".csv", ".tsv"), (".xlsx", ".jsonl", ".parquet")
_DELIMITERS = ["\t", ";", ",", "|"]
_SNIFFED_LINES = 60
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)

Rows = dict[int, list[Any]]  # by line number


def read_table(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return parse_table(path.open("rb"), path)


def parse_table(file: IO[bytes], path: str | Path) -> pd.DataFrame:
    """The cells under their header, indexed by line number. Titles and blank rows are left out."""
    with file:
        content, suffix = file.read(), Path(path).suffix.lower()
    if suffix in (".jsonl", ".parquet"):
        table = (_json_lines if suffix == ".jsonl" else _parquet)(content, path)
    else:
        table = _under_header(_workbook_rows(content, path) if suffix == ".xlsx" else _text_rows(content, path), path)
    if table.empty:
        raise InputError(f"{path} holds no rows of values")
    for _, column in table.items():
        if isinstance(last := column.iloc[-1], str) and _SUMMARY.fullmatch(last) and (column == last).sum() == 1:
            raise InputError(f"{path}: line {table.index[-1]} summarises the others; remove it")
    return table


def _text_of(content: bytes, path: str | Path) -> str:
    from bs4 import UnicodeDammit  # here, since only sheets need it

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup if content else ""
    if text is None or "\0" in text:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as CSV UTF-8 or as .xlsx")
    return text


def _parquet(content: bytes, path: str | Path) -> pd.DataFrame:
    with needing("parquet", path):
        try:
            table = pd.read_parquet(io.BytesIO(content))
        except (ValueError, OSError) as error:
            raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    table = table.reset_index(drop=table.index.name is None)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _json_lines(content: bytes, path: str | Path) -> pd.DataFrame:
    records = {}
    for line, text in enumerate(io.StringIO(_text_of(content, path), newline=None), 1):
        if text.strip():
            with suppress(ValueError):
                records[line] = json.loads(text)
            if not isinstance(records.get(line), dict):
                raise InputError(f"{path}: line {line} is not one JSON object")
    return pd.DataFrame([*records.values()], index=pd.Index([*records], name="line"))


def _workbook_rows(content: bytes, path: str | Path) -> Rows:
    """Of the one worksheet that holds a table."""
    try:
        sheets = pd.read_excel(io.BytesIO(content), None, header=None, dtype=object, engine="openpyxl", na_filter=False)
    except (ValueError, KeyError, OSError, SyntaxError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None
    longest = max(map(len, sheets.values()))
    tables = [str(name) for name, sheet in sheets.items() if len(sheet) >= min(longest, max(20, longest // 10))]
    if len(tables) > 1:
        raise InputError(f"{path} has several tables ({listed(tables)}); save the one with the labels alone")
    rows = sheets[tables[0]].to_numpy().tolist()
    return {line: [x.strip() if isinstance(x, str) else x for x in row] for line, row in enumerate(rows, 1)}


def _text_rows(content: bytes, path: str | Path) -> Rows:
    import clevercsv  # here, since only sheets need it

    text = io.StringIO(_text_of(content, path), newline=None).read()
    sample = "\n".join([line for line in text.split("\n", 4 * _SNIFFED_LINES)[:-1] if line.strip()][:_SNIFFED_LINES])
    dialect = clevercsv.Detector().detect(sample or text or ",", _DELIMITERS)
    delimiter = (dialect and dialect.delimiter) or " "
    return {line: cells for line, cells in _split(text, delimiter, path) if not cells[0].startswith("```")}


def _split(text: str, delimiter: str, path: str | Path) -> Iterator[tuple[int, list[str]]]:
    reader, line, width = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1, 2
    try:
        for row in reader:
            if row:
                # A quoted cell may span lines, but not ones that look like rows.
                for cell in row if reader.line_num > line else ():
                    if 0 < cell.strip().count("\n") * (width - 1) <= cell.count(delimiter) and re.search(r"\d", cell):
                        raise csv.Error
                yield line, [unguarded(cell.strip()) for cell in row]
                width = max(width, len(row))
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"{path}: line {line} opens a quote that it does not close") from None


def _under_header(rows: Rows, path: str | Path) -> pd.DataFrame:
    for cells in rows.values():
        while cells and cells[-1] == "":
            cells.pop()
    rows = {line: cells for line, cells in rows.items() if cells}
    if len(rows) < 2:
        raise InputError(f"{path} needs a header and rows of values")
    filled = Counter(len(cells) - cells.count("") for cells in rows.values())
    usual = max(count for count, lines in filled.items() if lines >= max(filled.values()) / 4)
    # A title fills fewer cells than the rows do. A header may lack one name.
    start = next(line for line, cells in rows.items() if len(cells) - cells.count("") >= max(min(2, usual), usual - 1))
    header, body = [*map(str, rows[start])], {line: cells for line, cells in rows.items() if line > start}
    if not body or all(re.fullmatch(r"[-+.,\d]+", name) for name in header[1:] or header):
        raise InputError(f"{path}: line {start} should be a header that names the columns")
    longer = {line: cells for line, cells in body.items() if len(cells) > len(header)}
    if 20 * len(longer) < len(body) or any(len(cells) > len(header) + 1 for cells in longer.values()):
        raise_together(
            [f"{path}: line {i} has {len(x)} cells, but the header has {len(header)}" for i, x in longer.items()]
        )
    if longer:
        header = ["", *header] if _first_lacks_name(header, [*body.values()], len(longer), path) else [*header, ""]
    for cells in body.values():
        cells += [""] * (len(header) - len(cells))
    table = pd.DataFrame([*body.values()], index=pd.Index(list(body), name="line"), columns=header, dtype=object)
    return table.loc[:, [bool(name) or bool((table.iloc[:, i] != "").any()) for i, name in enumerate(header)]]


def _first_lacks_name(header: list[str], rows: list[list[Any]], longer: int, path: str | Path) -> bool:
    """Whether the column without a name is the first, as in CelebA's and R's tables, or the last, as notes are."""
    first, second = ([str(cells[i]) for cells in rows if len(cells) > i] for i in (0, 1))
    files, named = [x[0].lower().endswith(SUFFIXES) for x in (first, second)], IDENTIFIER.fullmatch(header[0])
    notes = not any(re.fullmatch(r"[-+.,\d]+", str(cells[-1])) for cells in rows if len(cells) > len(header))
    if any(files) and named:
        is_first = files[1]
    else:
        is_first = not named and len(set(first)) == len(first) and (files[0] or not any("." in x for x in first))
    if (is_first and 2 * longer > len(rows)) or (not is_first and notes):
        return is_first
    raise InputError(f"{path}: rows have one more cell than the header has names; name every column")
