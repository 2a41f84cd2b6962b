"""The errors that are about what the user gave us. The command line prints them as one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

_MOST_LISTED = 10


class InputError(ValueError):
    """Data, a name or an option cannot be used."""


class TrainingError(RuntimeError):
    """Training could not go on. If it had ended, `model` is its result."""

    def __init__(self, message: str, model: object = None) -> None:
        super().__init__(message)
        self.model = model


def listed(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f"{separator}and {rest} more" if rest > 0 else "")


def raise_together(problems: Sequence[str]) -> None:
    if problems:
        raise InputError(listed([*dict.fromkeys(problems)], "; "))


def position_of(name: str, concepts: Sequence[str]) -> int:
    if name not in concepts:
        raise InputError(f"unknown concept {name!r}; the concepts are {', '.join(concepts)}")
    return concepts.index(name)


def check_choice(name: str, value: str, literal: object) -> None:
    """`literal` is the `Literal` type that lists the choices."""
    if value not in get_args(literal):
        raise InputError(f"{name} must be one of {', '.join(get_args(literal))}, got {value!r}")


@contextmanager
def needing(extra: str, file: object) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(f'to read {file}, install cvae-fast with its extra: pip install ".[{extra}]"') from None


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise InputError(f"seed must be from 0 to 2**63 - 1, got {seed}")
