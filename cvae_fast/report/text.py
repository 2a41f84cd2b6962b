"""Fits users' names, in any script, into drawings."""

import unicodedata
from functools import cache

from matplotlib import font_manager, rcParams

_MOST_LINES = 8


def width_of(text: str) -> float:
    """In average Latin letters."""
    return sum(1.8 if unicodedata.east_asian_width(x) in "WF" else 1.3 if x.isupper() or x in "mw" else 1 for x in text)


def wrapped(text: str, width: int) -> list[str]:
    """Lines that end between words where they can. Only a very long text loses any, from its middle."""
    lines = [""]
    for letter in " ".join(text.split()):
        if width_of(line := lines[-1] + letter) <= width:
            lines[-1] = line
        else:
            end = max(map(line.rfind, " _-/")) + 1
            end = end if end > len(line) / 3 else len(line) - 1
            lines[-1:] = line[:end], line[end:]
    lines = [line.strip() for line in lines if line]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 3], "…", *lines[-2:]]


def fonts_for(text: str) -> list[str]:
    """matplotlib's font, and then any installed ones that have the letters which it lacks."""
    families, manager = [*rcParams["font.family"]], font_manager.fontManager
    missing = {ord(x) for x in text if x.isprintable()} - _letters_in(manager.findfont(font_manager.FontProperties()))
    for file in sorted(font_manager.findSystemFonts(), key=lambda x: ("Regular" not in x, x)) if missing else ():
        if missing and missing & _letters_in(file):
            manager.addfont(file)  # matplotlib's own list lacks any that were installed after its first use
            families.append(font_manager.get_font(file).family_name)
            missing -= _letters_in(file)
    return families


@cache
def _letters_in(file: str) -> frozenset[int]:
    try:
        font = font_manager.get_font(file)
        return frozenset(font.get_charmap() if font.scalable else ())
    except (OSError, RuntimeError):  # not a font that FreeType reads
        return frozenset()
