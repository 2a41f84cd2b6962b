"""What made a run and its report, from what the run records."""

from typing import Any

from cvae_fast.data.dataset import Data
from cvae_fast.models.interface import ConceptModel
from cvae_fast.runs.folder import stamp

_UNRECORDED = "not recorded"
_JUDGES = {"default": "a small network, fitted apart from the model", "yours": "your own"}


def facts_of(model: ConceptModel, data: Data, scores: dict[str, Any]) -> dict[str, str]:
    origin, (channels, height, width) = model.origin, model.image_shape
    made, training = origin.get("made"), dict(origin.get("training", {}))
    seed = training.pop("seed", _UNRECORDED)
    chosen = [f"{key.replace('_', ' ')} {value}" for key, value in training.items() if value is not None]
    chosen += [f"your own {name}" for name in origin.get("own_modules", ())]
    judge = _JUDGES[scores["judge"]] + ", on the simulator's pictures" * bool(
        data.scene and scores["judge"] == "default"
    )
    return {
        "Trained on": f"{_source(origin.get('data'))}; digest {origin.get('digest', _UNRECORDED)[:12]}",
        "Scored on": f"{scores['test_images']:,} held-out of {sum(map(len, data.splits)):,} pictures, at "
        f"{width} × {height} with {channels} channel{'s' * (channels > 1)}, from {_source(data.origin)}",
        "Command": (made["command"] or "cf.fit, from Python") if made else _UNRECORDED,
        "Method": ", ".join([origin.get("method", _UNRECORDED), *chosen]),
        "Seed": str(seed),
        "Prior knowledge": _knowledge(model),
        "Judge": judge,
        "Training": _stamped(made) if made else f"date and version {_UNRECORDED}",
        "This report": _stamped(stamp()),
    }


def _source(origin: dict[str, Any] | None) -> str:
    if not origin:
        return "data that was given in Python"
    if "scene" in origin:
        return f"the built-in scene {origin['scene']}"
    return origin["source"] + f", with the labels in {origin['labels']}" * bool(origin["labels"])


def _knowledge(model: ConceptModel) -> str:
    if (stated := model.origin.get("knowledge")) is None:
        given = [f"{cause} → {effect}" for cause, effect, edge in model.graph.edges(data=True) if edge["given"]]
        return f"{', '.join(given)}; any more was {_UNRECORDED}" if given else _UNRECORDED
    parts = []
    for key, items in stated.items():
        inner, outer = (", ", " before ") if key == "tiers" else (" → ", ", ")
        parts.append(
            f"{key} {outer.join(x if isinstance(x, str) else inner.join(x) for x in items) or 'without edges'}"
        )
    return "; ".join(parts) or "none"


def _stamped(made: dict[str, str]) -> str:
    return f"{made['date']}, by cvae-fast {made['version']}"
