"""Label sheets, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cvae_fast.errors import InputError, raise_together

_UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_TRUTH = {"yes": 1, "no": 0, "true": 1, "false": 0, "y": 1, "n": 0}
_DELIMITERS = ("\t", ";", ",", "|", " ")
# Digits in groups of three, such as 1,234.5 and 1.234,5.
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{point}\d*)?"


def read_table(path: Path) -> pd.DataFrame:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return parse_table(path.open("rb"), path)


def parse_table(file: IO[bytes], path: str | Path) -> pd.DataFrame:
    """The cells as text, under their header and indexed by line number. Titles and blank rows are left out."""
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig") as stream:
            text = stream.read()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    rows = _rows(text, _delimiter(text[:100_000]), path)
    if len(rows) < 2:
        raise InputError(f"{path} needs a header and rows of values")
    width = _usual_width(rows)
    # A title fills one cell. A header may lack the first name, over a column of file names or row numbers.
    start = next((line for line, cells in rows.items() if sum(map(bool, cells)) >= max(min(2, width), width - 1)), 0)
    start = start or next(iter(rows))
    header, body = rows[start], {line: cells for line, cells in rows.items() if line > start}
    header = [""] * (len(header) == width - 1) + header
    if all(re.fullmatch(r"[-+.,\d]+", name) for name in header[1:] or header):
        raise InputError(f"{path}: line {start} should be a header that names the columns")
    raise_together(
        [
            f"{path}: line {line} has {len(cells)} cells, but the header has {len(header)}"
            for line, cells in body.items()
            if len(cells) > len(header)
        ]
    )
    for cells in body.values():
        cells += [""] * (len(header) - len(cells))
    table = pd.DataFrame([*body.values()], index=pd.Index(list(body), name="line"), columns=header, dtype=object)
    return table.loc[:, [bool(name) or any(table.iloc[:, i]) for i, name in enumerate(header)]]


def _rows(text: str, delimiter: str, path: str | Path) -> dict[int, list[str]]:
    """The rows that hold something, by line number, without their trailing empty cells."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), {}
    try:
        for row in reader:
            cells = [*map(str.strip, row)]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise InputError(f"{path}: line {reader.line_num}: {error}") from None
    return rows


def _delimiter(sample: str) -> str:
    """The first that most lines hold. A comma comes late because it may be a decimal point."""
    lines = [re.sub(r'"[^"]*"', "", line) for line in sample.splitlines() if line.strip()]
    return next((mark for mark in _DELIMITERS if 2 * sum(mark in line for line in lines) > len(lines)), ",")


def _usual_width(rows: dict[int, list[str]]) -> int:
    """The widest that many rows are; rows with unknown last cells are narrower."""
    counts = Counter(map(len, rows.values()))
    return max(width for width, count in counts.items() if count >= max(counts.values()) / 20)


def numbers_of(table: pd.DataFrame) -> NDArray[np.float64]:
    """`[N,n]`, with NaN where a value is unknown. Raises one error for all the cells that are not numbers."""
    columns, problems = np.empty(table.shape), []
    for i, (name, column) in enumerate(table.items()):
        with suppress(ValueError, TypeError):  # most columns are plain numbers
            if column.dtype.kind not in "mM":
                columns[:, i] = pd.to_numeric(column).to_numpy(dtype=np.float64, na_value=np.nan)
                continue
        # Labels repeat, so each distinct cell is read once.
        codes, distinct = pd.factorize(column.astype(object).fillna(""))
        text = pd.Series(distinct, dtype=object).astype(str).str.strip().str.lower()
        numbers = _parse(text, str(name))
        columns[:, i] = numbers[codes]
        wrong = (np.isnan(numbers) & ~text.isin(_UNKNOWN).to_numpy())[codes]
        if wrong.any():
            place, more = f"{table.index.name or 'row'} {table.index[wrong][0]}", wrong.sum() - 1
            also = f" (and {more} more)" if more else ""
            problems.append(f"column {name!r}, {place}: {column[wrong].iloc[0]!r} is not a number{also}")
    raise_together(problems)
    return columns


def _parse(text: "pd.Series[str]", name: str) -> NDArray[np.float64]:
    numbers = np.array(pd.to_numeric(text, errors="coerce"), dtype=np.float64)
    if not (np.isnan(numbers) & ~text.isin(_UNKNOWN)).any():
        return numbers
    text = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"(?<=\d)[\s'’](?=\d{3})", "", regex=True)
    with_comma = text[text.str.fullmatch(r"[+-]?[\d.]*,[\d,.]+(?:e[+-]?\d+)?")]
    if len(with_comma):
        if not with_comma.str.fullmatch(_GROUPED.format(group=",", point=r"\.")).all():
            # A decimal comma. A point beside it may only group digits; any other is left to fail as text.
            grouped = text.str.fullmatch(_GROUPED.format(group=r"\.", point=","))
            text = text.mask(grouped, text.str.replace(".", "")).str.replace(",", ".")
        elif text.str.contains(r"\.|,.*,").any():
            text = text.str.replace(",", "")
        else:
            raise InputError(
                f"column {name!r}: the comma in {with_comma.iloc[0]!r} may mark decimals or thousands; "
                "save the numbers with a decimal point and no grouping"
            )
    return np.array(pd.to_numeric(text, errors="coerce").fillna(text.map(_TRUTH)), dtype=np.float64)
