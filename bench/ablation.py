"""`python -m bench.ablation`: what each term of the objective buys, by training without it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from torch import Tensor
from typer import Option

import cvae_fast as cf
from bench import interventions, yale
from bench.models import Runs, trained
from cvae_fast.data.dataset import Data, Split
from cvae_fast.data.pixels import as_floats
from cvae_fast.models.interface import ConceptModel

Trial = tuple[Data, Callable[[ConceptModel], dict[str, float]]]


@contextmanager
def without(term: str) -> Iterator[None]:
    forward = cf.CausalVAE.forward

    def zeroed(*arguments: Any, **options: Any) -> dict[str, Tensor]:
        return {name: value * (name != term) for name, value in forward(*arguments, **options).items()}

    replacements: dict[str, Any] = {
        "prior": patch("cvae_fast.train.unlabelled._likeliest", lambda model, values, errors: values),
        "gauges": patch("cvae_fast.train.read_unlabelled", lambda data: None),
    }
    with replacements.get(term, patch.object(cf.CausalVAE, "forward", zeroed)):
        yield


def scene_trial(name: str, labelled: float) -> Trial:
    scene = interventions.SCENES[name]
    data, truth = interventions.scene_data(scene, labelled)
    (images, values), effects = Split(data.test.images, truth).sample(512), {effect for _, effect in scene.edges}

    shuffled = values.clone()
    for i in (i for i, own in enumerate(scene.concepts) if own in effects):
        shuffled[:, i] = values[:, i].roll(37 * i)
    unusual, own = scene.render(shuffled.numpy()), slice(len(data.concepts))

    def errors(model: ConceptModel) -> dict[str, float]:
        """The last is the encoder's, on true pictures in which the effects are set."""
        each = interventions.error_ratios(model, scene, images, values).items()
        causes, own_effects = ([x for concept, x in each if (concept in effects) == side] for side in (False, True))
        misread = ((model.encode(unusual) - shuffled[:, own]).abs().mean(0) / values[:, own].std(0)).mean().item()
        return {"causes": float(np.mean(causes)), "effects": float(np.mean(own_effects)), "reading": misread}

    return data, errors


def yale_trial(folder: Path) -> Trial:
    data = yale.load(folder)
    return data, partial(yale.error_ratios, data=data)


def main(
    faces: Annotated[Path | None, Option(help="Yale B's folder, for the terms that serve photographs.")] = None,
    term: Annotated[list[str] | None, Option(help="Repeatable; by default all.")] = None,
    steps: int = 1000,
    seed: int = 0,
    runs: Runs = Path("runs"),
) -> None:
    """Each term is tried on the kind of set that it is meant for."""
    trials = {
        "pendulum-1": (partial(scene_trial, "pendulum", 1), ["reconstruction", "label", "gate_rate", "consistency"]),
        "pendulum-0.005": (partial(scene_trial, "pendulum", 0.005), ["prior", "gauges"]),
        "flow-24": (partial(scene_trial, "flow", 24), ["prior"]),
        "studio-1": (partial(scene_trial, "studio", 1), ["denoising"]),
    }
    if faces:
        trials["yale"] = partial(yale_trial, faces), ["kl_extra", "leakage"]
    print("| set | without | errors | PSNR |\n|---|---|---|--:|")
    for name, (prepare, terms) in trials.items():
        if not (chosen := [each for each in terms if each in (term or terms)]):
            continue
        data, errors = prepare()
        images = as_floats(data.test.sample(512)[0])
        for each in ("nothing", *chosen):
            zeroed = "nothing" if each == "denoising" else each  # which is trained afterwards, and changes nothing else
            with without(zeroed):
                model = trained(data, seed, runs / f"ablation-{name}-{zeroed}-{steps}-{seed}", steps=steps)
            if each == "denoising" and isinstance(model, cf.CausalVAE):
                model.editor.subtle.zero_()
            with torch.no_grad():
                psnr = cf.metrics.psnr(model.decode(model.infer(images)), images)
            cells = ", ".join(f"{title} {ratio:.3f}" for title, ratio in errors(model).items())
            print(f"| {name} | {each} | {cells} | {psnr:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
