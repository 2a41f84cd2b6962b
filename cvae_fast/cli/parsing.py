"""What users type for names, edges, prior knowledge and settings."""

import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cvae_fast.causal.variables import Variable
from cvae_fast.errors import InputError, position_of

MOST_FRAMES = 200


def names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def edge(text: str, concepts: Sequence[str]) -> tuple[str, str]:
    """CAUSE:EFFECT, where a name may itself hold a colon."""
    if ":" not in text:
        raise InputError(f"an edge is written CAUSE:EFFECT, got {text!r}")
    return _pair(text, ":", lambda cause, effect: cause in concepts and effect in concepts)


def prior_knowledge(
    concepts: Sequence[str],
    require: list[str] | None,
    forbid: list[str] | None,
    tiers: list[str] | None,
    graph: str | None,
    file: Path | None,
) -> dict[str, Any]:
    """Keywords for `discover` and `fit`: the file's entries, then the flags'."""
    entries = _read_prior(file) if file else {}
    for key, flags in (("require", require), ("forbid", forbid), ("tiers", tiers), ("graph", names(graph))):
        if flags is not None:
            entries[key] = entries.get(key, []) + flags

    def parsed(key: str, item: str | list[str]) -> Any:
        return item if isinstance(item, list) else names(item) if key == "tiers" else edge(item, concepts)

    return {key: [parsed(key, item) for item in items] for key, items in entries.items()}


def _read_prior(file: Path) -> dict[str, list[Any]]:
    try:
        entries = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{file} is not a TOML file: {error}") from None
    for key, items in entries.items():
        if key not in ("require", "forbid", "tiers", "graph"):
            raise InputError(f"{file}: unknown key {key!r}; the keys are require, forbid, tiers and graph")
        if not isinstance(items, list) or not all(isinstance(item, (str, list)) for item in items):
            raise InputError(f'{file}: {key} must be a list such as ["a:b"]')
    return entries


def settings(texts: Sequence[str], variables: Sequence[Variable]) -> list[dict[str, float]]:
    """One setting for each frame. Ranges run together."""
    columns, concepts = dict[str, list[float]](), [variable.name for variable in variables]
    for text in texts:
        if "=" not in text:
            raise InputError(f"--set takes NAME=VALUE or NAME=FROM:TO:COUNT, got {text!r}")
        name, value = _pair(text, "=", lambda name, _: name in concepts)
        if name in columns:
            raise InputError(f"{name!r} is set twice")
        columns[name] = _values(value, variables[position_of(name, concepts)])
    frames = max(map(len, columns.values()), default=1)
    if any(len(values) not in (1, frames) for values in columns.values()):
        raise InputError("ranges that run together need the same count")
    return [{name: values[i % len(values)] for name, values in columns.items()} for i in range(frames)]


def _values(text: str, variable: Variable) -> list[float]:
    """A value, a list of them with commas, or a range, which for a discrete concept passes only its levels."""
    parts, name = text.split(":"), variable.name
    if len(parts) == 1 or text in variable.levels:
        listing = variable.levels and text not in variable.levels
        numbers = np.array([*map(variable.number_of, text.split(",") if listing else [text])])
    elif len(parts) != 3:
        raise InputError(f"the value for {name!r} must be a number or FROM:TO:COUNT, got {text!r}")
    elif not parts[2].strip().isdecimal() or not 2 <= int(parts[2]) <= MOST_FRAMES:
        raise InputError(f"the count for {name!r} must be a whole number from 2 to {MOST_FRAMES}")
    else:
        numbers = np.array([*map(variable.number_of, parts[:2])], dtype=np.float64)
    if not np.isfinite(numbers).all():
        raise InputError(f"the value for {name!r} is not a finite number")
    numbers = variable.settable(numbers)
    if len(parts) == 3 and text not in variable.levels:
        numbers = variable.nearest(np.linspace(numbers[0], numbers[1], int(parts[2])))
    return numbers.tolist()


def kinds(texts: Sequence[str] | None) -> dict[str, str | list[str]]:
    """NAME=KIND, or NAME=LOWEST<NEXT<... for words in order."""
    for text in texts or ():
        if "=" not in text:
            raise InputError(f"--kind takes NAME=KIND, got {text!r}")
    pairs = (map(str.strip, text.rsplit("=", 1)) for text in texts or ())
    return {name: [x.strip() for x in kind.split("<")] if "<" in kind else kind for name, kind in pairs}


def weights(texts: Sequence[str] | None) -> dict[str, float]:
    try:
        return {name.strip(): float(weight) for name, weight in (text.split("=") for text in texts or ())}
    except ValueError:
        raise InputError(f"--loss-weight takes TERM=NUMBER, got {' '.join(texts or ())!r}") from None


def mention(left_out: Sequence[str]) -> None:
    for name in left_out:
        print(f"left out the column {name!r}, which names or numbers the rows, or never varies", file=sys.stderr)


def _pair(text: str, mark: str, fits: Callable[[str, str], bool]) -> tuple[str, str]:
    """The two sides of `mark`, which they may themselves hold."""
    pairs = [(text[:i].strip(), text[i + 1 :].strip()) for i, letter in enumerate(text) if letter == mark]
    return next((pair for pair in pairs if fits(*pair)), pairs[0])
