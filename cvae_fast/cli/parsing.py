"""What users type for names, edges, prior knowledge and settings."""

import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cvae_fast.errors import InputError, position_of

MOST_FRAMES = 200


def names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


def edge(text: str, concepts: Sequence[str]) -> tuple[str, str]:
    """CAUSE:EFFECT, where a name may itself hold a colon."""
    pairs = [(text[:i].strip(), text[i + 1 :].strip()) for i, mark in enumerate(text) if mark == ":"]
    if not pairs:
        raise InputError(f"an edge is written CAUSE:EFFECT, got {text!r}")
    return next((pair for pair in pairs if set(pair) <= set(concepts)), pairs[0])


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


def settings(texts: Sequence[str], concepts: Sequence[str]) -> list[dict[str, float]]:
    """One setting for each frame. Ranges run together."""
    columns: dict[str, list[float]] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.rpartition("="))
        if not equals:
            raise InputError(f"--set takes NAME=VALUE or NAME=FROM:TO:COUNT, got {text!r}")
        position_of(name, concepts)
        if name in columns:
            raise InputError(f"{name!r} is set twice")
        columns[name] = _values(value, name)
    frames = max(map(len, columns.values()))
    if any(len(values) not in (1, frames) for values in columns.values()):
        raise InputError("ranges that run together need the same count")
    return [{name: values[i % len(values)] for name, values in columns.items()} for i in range(frames)]


def _values(text: str, name: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(":")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise InputError(f"the value for {name!r} must be a number or FROM:TO:COUNT, got {text!r}")
    if len(numbers) == 3 and numbers[2] not in range(2, MOST_FRAMES + 1):
        raise InputError(f"the count for {name!r} must be a whole number from 2 to {MOST_FRAMES}")
    return numbers if len(numbers) == 1 else np.linspace(numbers[0], numbers[1], int(numbers[2])).tolist()
