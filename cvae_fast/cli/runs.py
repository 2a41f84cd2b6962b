"""Opens a run, and reads data and settings in its terms."""

import sys
from collections.abc import Sequence
from pathlib import Path

from cvae_fast.cli import parsing
from cvae_fast.data.dataset import Data
from cvae_fast.data.loading import load_data, load_scene
from cvae_fast.errors import InputError
from cvae_fast.models.interface import ConceptModel
from cvae_fast.models.original.method import AuthorsMethod
from cvae_fast.runs import folder
from cvae_fast.train.devices import choose_device


def open_model(run: Path, device: str, scene: str | None) -> ConceptModel:
    if run.is_file() and run.suffix in (".pt", ".pth"):
        if scene is None:
            raise InputError(f"{run} does not say which scene it is of: give --scene pendulum or --scene flow")
        return AuthorsMethod.from_checkpoint(run, scene).to(choose_device(device))
    model = folder.load(run, choose_device(device))
    if scene:
        raise InputError("--scene is only for the authors' .pt checkpoints; a run folder knows its own concepts")
    return model


def settings_for(model: ConceptModel, texts: Sequence[str] | None) -> list[dict[str, float]]:
    settings = parsing.settings(texts or (), model.variables)
    for name, low, high in zip(model.concepts, model.units.low.tolist(), model.units.high.tolist(), strict=True):
        margin = 1e-6 * (high - low)
        if outside := [x[name] for x in settings if name in x and not low - margin <= x[name] <= high + margin]:
            print(
                f"warning: {name} = {outside[0]:g} is outside the training range, {low:g} to {high:g}", file=sys.stderr
            )
    return settings


def data_for(model: ConceptModel, run: Path, source: str | None, labels: Path | None) -> Data:
    """With the preparation and the kinds that the model's own had."""
    origin, kinds = (
        model.origin.get("data"),
        {x.name: "categorical" if x.in_words else "continuous" for x in model.variables},
    )
    if source is not None:
        return load_data(source, labels, model.concepts, model.preparation, kinds)
    if not origin:
        raise InputError(f"{run} does not record where its data is: name the data too")
    if "scene" in origin:
        return load_scene(origin["scene"], model.concepts, model.preparation)
    return load_data(Path(origin["source"]), labels or origin["labels"], model.concepts, model.preparation, kinds)
