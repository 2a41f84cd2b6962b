"""What a user should distrust in a run, and the checks that find it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cvae_fast.causal.graph import doubt_about, edge_records
from cvae_fast.causal.variables import Binary, Categorical
from cvae_fast.errors import listed
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.edits import deviations

_LEAST_PSNR, _FEWEST_EDITS = 20, 10


class Check(NamedTuple):
    claim: str  # what holds if it passes
    tried: int  # on how many concepts or edges it could be made
    doubts: list[str]


class Limit(NamedTuple):
    """On one score of each concept. The `doubt` is a format over its `name`, that `value` and its other scores."""

    key: str
    passes: Callable[[float], bool]
    claim: str
    doubt: str


_LIMITS = (
    Limit(
        "relative_error",
        lambda x: x <= 0.3,
        "Numbers are read to within 0.3 deviations of their labels, on average.",
        "{name} is read poorly: off by {error:.3g} on average, with a deviation of {deviation:.3g}.",
    ),
    Limit(
        "class_f1",
        lambda x: x >= 0.75,
        "Classes are read with an F1 of at least 0.75.",
        "{name} is read poorly: its F1 is {value:.2f}, and {accuracy:.0%} are right.",
    ),
    Limit(
        "edits",
        lambda x: x >= _FEWEST_EDITS,
        f"At least {_FEWEST_EDITS} edits of each concept were scored.",
        "Too few edits of {name} could be scored to trust them: {value}.",
    ),
    Limit(
        "judge_skill",
        lambda x: x >= 0.5,
        "The judge reads real pictures with a skill of at least 0.5.",
        "The judge can hardly read {name} in real pictures (skill {value:.2f}), so its edits are not verified.",
    ),
    Limit(
        "least_obeyed",
        lambda x: x >= 0.7,
        "Edits are obeyed to at least 0.7, for each level that was tried often enough.",
        "Setting {setting} is not obeyed well: it scores {value:.2f}, where no edit scores 0 and a perfect one 1.",
    ),
    Limit(
        "effectiveness",
        lambda x: x <= 0.3,
        "A concept and its effects land within 0.3 deviations of their targets.",
        "When {name} is set, it and its effects land {value:.2f} deviations from their targets.",
    ),
    Limit(
        "minimality",
        lambda x: x <= 0.3,
        "No concept that it does not cause moves by more than 0.3 deviations.",
        "Setting {name} moves {disturbs}, which it does not cause, by {value:.2f} deviations in the judge's eyes.",
    ),
    Limit(
        "error_ratio",
        lambda x: x <= 0.4,
        "Where the true result is known, the error is at most 0.4 of that of no edit.",
        "Setting {name} misses the true picture: the error is {value:.2f} of that of no edit.",
    ),
    Limit(
        "sharpness",
        lambda x: x >= 0.5,
        "Edits keep at least half of the fine detail.",
        "Setting {name} blurs the picture: {value:.2f} of the fine detail is left where it changes.",
    ),
    Limit(
        "sharpness",
        lambda x: x <= 2,
        "Edits at most double the fine detail.",
        "Setting {name} adds noise: there is {value:.1f} times the fine detail where the picture changes.",
    ),
    Limit(
        "seams",
        lambda x: x <= 0.08,
        "Edits add at most 0.08 to the share of straight seams.",
        "Setting {name} leaves blocks or seams: their share of the edges grows by {value:.2f}.",
    ),
    Limit(
        "novelty",
        lambda x: x <= 1.3,
        "Edited patches are at most 1.3 times as far from real ones as they were.",
        "Setting {name} leaves patches unlike any real picture, such as ghosts or blots: {value:.2f} times as far off.",
    ),
)


def doubts(model: ConceptModel, scores: dict[str, Any]) -> list[str]:
    """Plain sentences, each naming its concept or edge."""
    return [doubt for check in checks(model, scores) for doubt in check.doubts]


def checks(model: ConceptModel, scores: dict[str, Any]) -> Iterator[Check]:
    edges, concepts = edge_records(model.graph), [*_with_derived(model, scores)]
    yield Check(
        "No edge is uncertain, and the data support each that was given.",
        sum(edge["uncertain"] is not None for edge in edges),
        [
            f"The edge {edge['cause']} → {edge['effect']}: "
            + (f"it was given, and is {doubt}." if edge["given"] else f"{doubt}. If you know, require or forbid it.")
            for edge in edges
            if (doubt := doubt_about(edge))
        ],
    )
    unlabelled = [own["name"] for own in concepts if own["error"] is None]
    yield Check(
        "Each concept has held-out labels.",
        len(concepts),
        [f"{name} has no held-out labels, so nothing shows that it is read correctly." for name in unlabelled],
    )
    for key, passes, claim, doubt in _LIMITS:
        tried = [own for own in concepts if own[key] is not None]
        yield Check(claim, len(tried), [doubt.format(**own, value=own[key]) for own in tried if not passes(own[key])])
    rough = f"Pictures are reconstructed only roughly, at {scores['psnr']:.1f} dB, which limits every edit of "
    yield Check(
        f"Pictures are reconstructed at {_LEAST_PSNR} dB or more.",
        1,
        [] if scores["psnr"] >= _LEAST_PSNR else [f"{rough}{listed(model.concepts)}."],
    )


def _with_derived(model: ConceptModel, scores: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for variable, deviation in zip(model.variables, deviations(model).tolist(), strict=True):
        name, is_class = variable.name, isinstance(variable, (Binary, Categorical))
        own = scores["concepts"][name]
        settings = {name: own["obeyed"]} | {f"{name} to {level}": x for level, x in own["obeyed_by_level"].items()}
        worst = min(settings, key=settings.__getitem__)
        yield own | {
            "name": name,
            "deviation": deviation,
            "relative_error": None if is_class or own["error"] is None else own["error"] / deviation,
            "class_f1": own["f1"] if is_class else None,
            "setting": worst,
            "least_obeyed": settings[worst],
        }
