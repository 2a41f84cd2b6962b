"""The kinds of concept. In tensors a number stands for itself, and a word for its place in `levels`."""

import math
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cvae_fast.errors import InputError, listed

Level = str | int | float
Numbers = NDArray[np.float64]

MOST_LEVELS = 1000
TRUTH = {"yes": 1, "no": 0, "true": 1, "false": 0, "y": 1, "n": 0}
_WIDEST_CODE = 48


@dataclass(frozen=True)
class Variable:
    name: str
    levels: tuple[Level, ...] = ()
    kind: ClassVar[str]

    @cached_property
    def numbers(self) -> Numbers:
        """What stands for each level, in rising order."""
        return np.array(range(len(self.levels)) if self.in_words else self.levels, dtype=np.float64)

    @property
    def in_words(self) -> bool:
        return bool(self.levels) and isinstance(self.levels[0], str)

    def number_of(self, value: Any) -> float:
        """From a level, a number or a number as text."""
        with suppress(TypeError, ValueError):
            return float(value)
        raise InputError(f"the value for {self.name!r} must be a number, got {value!r}")

    def settable(self, numbers: Numbers) -> Numbers:
        """The values that the concept takes when it is set to `numbers`."""
        return numbers

    def nearest(self, numbers: Numbers) -> Numbers:
        return numbers

    def shown(self, numbers: Numbers) -> NDArray[Any]:
        """As a table's column has them."""
        return numbers

    def text_of(self, number: float) -> str:
        return f"{number:.{4 if abs(number) < 1e4 else 5 + int(math.log10(abs(number)))}g}"

    def sweep(self, low: float, high: float, count: int) -> Numbers:
        """At most `count` values that span the concept's range."""
        return np.linspace(low, high, count)

    def random(self, low: float, high: float, count: int, rng: np.random.Generator) -> Numbers:
        return rng.uniform(low, high, count)

    def errors(self, values: Numbers, truth: Numbers) -> Numbers:
        return np.abs(values - truth)

    def record(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "levels": list(self.levels)}


class Continuous(Variable):
    kind = "continuous"


class Discrete(Variable):
    def codes(self) -> Tensor:
        """`[levels,width]`: the vector that networks read for each level."""
        raise NotImplementedError

    def counterfactual(self, level: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """The chance of each level `[B,levels]` once the log-probabilities `before` have become `after`, with
        the noise that gave `level` `[B]`."""
        raise NotImplementedError

    def number_of(self, value: Any) -> float:
        if not isinstance(value, str):
            return super().number_of(value)
        word = unicodedata.normalize("NFC", value.strip())
        if word in self.levels:
            return self.levels.index(word)
        if self.levels == (0, 1) and word.lower() in TRUTH:
            return TRUTH[word.lower()]
        with suppress(ValueError):
            if not self.in_words:
                return float(word)
        raise self._not_a_level(value)

    def positions(self, numbers: Numbers) -> NDArray[np.intp]:
        """Of the nearest levels."""
        return np.searchsorted((self.numbers[1:] + self.numbers[:-1]) / 2, numbers)

    def nearest(self, numbers: Numbers) -> Numbers:
        return self.numbers[self.positions(numbers)]

    def settable(self, numbers: Numbers) -> Numbers:
        nearest = self.nearest(numbers)
        if (refused := self._refused(numbers) & ~np.isclose(numbers, nearest, rtol=2e-7, atol=0)).any():
            raise self._not_a_level(numbers[refused][0].item())
        return nearest

    def shown(self, numbers: Numbers) -> NDArray[Any]:
        levels, unknown = np.array(self.levels)[self.positions(numbers)], np.isnan(numbers)
        return np.where(unknown, np.array(None if self.in_words else np.nan), levels) if unknown.any() else levels

    def text_of(self, number: float) -> str:
        return str(self.levels[self.positions(np.array([number]))[0]])

    def sweep(self, low: float, high: float, count: int) -> Numbers:
        return self.numbers[np.linspace(0, len(self.levels) - 1, min(count, len(self.levels))).round().astype(int)]

    def random(self, low: float, high: float, count: int, rng: np.random.Generator) -> Numbers:
        return rng.choice(self.numbers, count)

    def _refused(self, numbers: Numbers) -> NDArray[np.bool_]:
        """Where the nearest level cannot be what was meant."""
        return np.ones(numbers.shape, dtype=bool)

    def _not_a_level(self, value: object) -> InputError:
        return InputError(
            f"{value!r} is not a level of {self.name!r}; its levels are {listed([*map(str, self.levels)])}"
        )


class Ordered(Discrete):
    """Its noise is a uniform number, and its level the first whose cumulative probability exceeds that."""

    kind = "ordered"

    def codes(self) -> Tensor:
        steps = torch.linspace(0, len(self.levels) - 1, min(len(self.levels) - 1, _WIDEST_CODE) + 1)
        passed = (torch.arange(len(self.levels))[:, None] - steps[:-1]) / steps.diff()
        return (2 * passed.clamp(0, 1) - 1) / (len(steps) - 1) ** 0.25

    def counterfactual(self, level: Tensor, before: Tensor, after: Tensor) -> Tensor:
        old, new = (torch.nn.functional.pad(x.exp().cumsum(1), (1, 0)) for x in (before, after))
        low, high = old.gather(1, level[:, None]), old.gather(1, level[:, None] + 1)
        return new.clamp(low, high).diff(dim=1) / (high - low)

    def _refused(self, numbers: Numbers) -> NDArray[np.bool_]:
        return (numbers < self.numbers[0]) | (numbers > self.numbers[-1])


class Binary(Ordered):
    kind = "binary"

    def _refused(self, numbers: Numbers) -> NDArray[np.bool_]:
        return super()._refused(numbers) | (numbers == self.numbers.mean())


class Categorical(Discrete):
    """Its noise is a Gumbel number for each level, and its level the one with the largest logit plus noise."""

    kind = "categorical"

    def codes(self) -> Tensor:
        count = len(self.levels)
        if count <= _WIDEST_CODE:
            return torch.eye(count) * count**0.25
        # Random signs are nearly orthogonal, and keep the networks as narrow for a thousand levels as for fifty.
        signs = np.random.RandomState(0).choice([-1.0, 1.0], (count, _WIDEST_CODE))
        return torch.tensor(signs, dtype=torch.float32) / _WIDEST_CODE**0.25

    def counterfactual(self, level: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """With D(r) = Σₖ max(pₖr, qₖ), P(i → j) = qⱼ∫dr/D² from qᵢ/pᵢ to qⱼ/pⱼ, and D is linear between such knots."""
        knots, order = (after - before).exp().sort(1)
        p, q = before.exp().gather(1, order), after.exp().gather(1, order)
        totals = knots * p.cumsum(1) + (1 - q.cumsum(1)).clamp(min=0)
        pieces = knots.diff(dim=1) / (totals[:, 1:] * totals[:, :-1])
        own = order.argsort(1).gather(1, level[:, None])
        later = torch.arange(pieces.shape[1], device=own.device) >= own
        moved = q * torch.nn.functional.pad((pieces * later).cumsum(1), (1, 0))
        return torch.empty_like(p).scatter_(1, order, moved.scatter(1, own, (knots / totals).gather(1, own)))

    def errors(self, values: Numbers, truth: Numbers) -> Numbers:
        return (values != truth).astype(np.float64)


KINDS: dict[str, type[Variable]] = {kind.kind: kind for kind in (Continuous, Binary, Ordered, Categorical)}


def from_record(record: dict[str, Any]) -> Variable:
    return KINDS[record["kind"]](record["name"], tuple(record["levels"]))


def levels_of(variables: list[Variable]) -> dict[str, list[Level]]:
    return {variable.name: list(variable.levels) for variable in variables if variable.levels}
