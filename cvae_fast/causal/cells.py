"""What the cells of one column say: numbers, as people type them, or words."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cvae_fast.causal.variables import TRUTH, Numbers
from cvae_fast.errors import InputError

_UNKNOWN = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "?", "*", "-"}
# Digits in groups of three, such as 1,234.5 and 1.234,5.
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{point}\d*)?"
_STAND_INS = (-99999, -9999, -999, -99, 999, 9999, 99999)
_FEW_WORDS = 12


class Cells(NamedTuple):
    numbers: Numbers  # NaN where unknown; for words, their places in `words`
    words: tuple[str, ...] = ()


def read_cells(column: "pd.Series[Any]", discrete: bool, trusted: bool, beside_commas: bool) -> Cells:
    """If the user has called the column `discrete`, it may mix words with numbers. One whose kind they have
    given at all is `trusted` to hold neither misspellings nor stand-ins for unknown values."""
    if column.dtype.kind == "M":
        return Cells(np.array((column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds(), np.float64))
    if column.dtype.kind in "biuf":
        cells = Cells(column.to_numpy(np.float64, na_value=np.nan))
    else:
        if not trusted:
            _check_points(column, beside_commas)
        # Labels repeat, so each distinct cell is read once.
        codes, distinct = pd.factorize(column.astype(object).where(column.notna(), ""))
        cells = _read_distinct(column, codes, pd.Series(distinct, dtype=object), discrete, trusted)
        cells = cells._replace(numbers=cells.numbers[codes])
    if not cells.words and not trusted:
        _check_stand_ins(column, cells.numbers)
    return cells


def is_unknown(cell: object) -> bool:
    return str(cell).strip().lower() in _UNKNOWN


def is_text(cell: object) -> bool:
    """Whether it is known, and holds more than the marks of a number."""
    return isinstance(cell, str) and cell.lower() not in _UNKNOWN and not re.fullmatch(r"[-+−.,'’\s\deE]+", cell)


def _read_distinct(
    column: "pd.Series[Any]", codes: Any, cells: "pd.Series[Any]", discrete: bool, trusted: bool
) -> Cells:
    with suppress(ValueError, TypeError):  # most columns are plain numbers
        return Cells(cells.where(cells != "", np.nan).to_numpy().astype(np.float64))
    words = cells.map(lambda cell: unicodedata.normalize("NFC", str(cell).strip()))
    text = words.str.lower()
    known = ~text.isin(_UNKNOWN - ({"-"} if "+" in text.values else set())).to_numpy()
    numbers = _parse(text.where(known, ""), str(column.name))
    if not (wrong := np.isnan(numbers) & known).any():
        return Cells(numbers)
    counts, numeric = np.bincount(codes), ~np.isnan(numbers) & ~text.isin(["y", "n"]).to_numpy()
    if not discrete and (trusted or counts[numeric].sum() >= counts[wrong].sum() or have_units(words[wrong].tolist())):
        rows = wrong[codes]
        also = f" (and {rows.sum() - 1} more)" if rows.sum() > 1 else ""
        raise InputError(
            f"{_place(column, rows)}: {column[rows].iloc[0]!r} is not a number{also}; "
            "write a number, leave it empty if it is unknown, or give the column the kind categorical"
        )
    if not trusted:
        _check_spellings(column.name, words[known])
    order = map(str, column.cat.categories) if isinstance(column.dtype, pd.CategoricalDtype) else ()
    present = set(words[known])
    levels = tuple(dict.fromkeys([*(x for x in order if x in present), *sorted(present, key=_natural)]))
    return Cells(words.map({word: i for i, word in enumerate(levels)}).to_numpy(np.float64), levels)


def _parse(text: "pd.Series[str]", name: str) -> Numbers:
    text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(r"(?<=\d)[\s'’](?=\d{3})", "", regex=True)
    with_comma = text[text.str.fullmatch(r"[+-]?[\d.]*,[\d,.]+(?:e[+-]?\d+)?")]
    dotted = text.str.fullmatch(_GROUPED.format(group=r"\.", point=","))
    if len(with_comma) and with_comma.str.fullmatch(_GROUPED.format(group=",", point=r"\.")).all():
        if not text.str.contains(r"\.|,.*,").any():
            raise _ambiguous(name, "comma", with_comma.iloc[0])
        text = text.str.replace(",", "")
    elif len(with_comma) or text[dotted].str.contains(r"\..*\.").any():
        # A point beside a decimal comma may only group digits; any other is left to fail as text.
        text = text.mask(dotted, text.str.replace(".", "")).str.replace(",", ".")
    return np.array(pd.to_numeric(text, errors="coerce").fillna(text.map(TRUTH)), dtype=np.float64)


def _check_points(column: "pd.Series[Any]", beside_commas: bool) -> None:
    """2.194 may be two thousand if it stands beside 987, or beside a column with decimal commas."""
    grouped, plain = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}"), re.compile(r"[+-]?\d{1,3}")
    example, largest = "", 0
    for cell in column.dropna().unique():
        if isinstance(cell, str) and grouped.fullmatch(cell):
            example = cell
        elif plain.fullmatch(str(cell)):
            largest = max(largest, abs(int(cell)))
        elif str(cell).lower() not in _UNKNOWN:
            return
    if example and (beside_commas or largest >= 100):
        raise _ambiguous(column.name, "point", example)


def has_decimal_commas(table: pd.DataFrame) -> bool:
    cells = table.iloc[:20].to_numpy().ravel()
    return any(isinstance(x, str) and re.fullmatch(r"[+-]?[\d.]+,(\d{1,2}|\d{4,})", x) for x in cells)


def _ambiguous(name: object, mark: str, example: str) -> InputError:
    return InputError(
        f"column {name!r}: the {mark} in {example!r} may mark decimals or thousands; "
        "save the numbers with a decimal point and no grouping"
    )


def _check_stand_ins(column: "pd.Series[Any]", numbers: Numbers) -> None:
    suspects = np.isin(numbers, _STAND_INS)
    if not suspects.any() or len(rest := np.unique(numbers[~suspects & ~np.isnan(numbers)])) < 2:
        return
    # Alone below zero, or further out than the other values spread.
    reach = rest[-1] - rest[0]
    rows = suspects & ((numbers < (0 if rest[0] >= 0 else rest[0] - reach)) | (numbers > rest[-1] + 2 * reach))
    if rows.any():
        raise InputError(
            f"{_place(column, rows)}: {numbers[rows][0]:g} looks like a mark for an unknown value; "
            "leave such cells empty or, if it is real, give the column's kind"
        )


def have_units(words: Collection[str]) -> bool:
    """Whether they are numbers such as 12 cm or $3.50, and too many to be classes. File names are not."""
    pattern = re.compile(r"[^\w\s]?\s*[+-]?\d+(?:[.,]\d+)*\s*(?:[^\d.]\D{0,7})?")
    return len(words) > _FEW_WORDS and sum(pattern.fullmatch(word) is not None for word in words) > 0.9 * len(words)


def _check_spellings(name: object, words: "pd.Series[str]") -> None:
    spellings = defaultdict[str, set[str]](set)
    for word in words[words.str.len() > 1]:
        spellings[unicodedata.normalize("NFKC", word).casefold().rstrip(".")].add(word)
    for alike in spellings.values():
        if len(alike) > 1:
            raise InputError(
                f"column {name!r} has both {' and '.join(map(repr, sorted(alike)))}; "
                "spell them alike or, if they differ, give the column's kind"
            )


def _natural(word: str) -> list[str]:
    """Sorts class2 before class10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", word)]


def _place(column: "pd.Series[Any]", rows: Any) -> str:
    return f"column {column.name!r}, {column.index.name or 'row'} {column.index[rows][0]}"
